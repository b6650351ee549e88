"""How far to trust plug-in values: floors, limits, intervals, paired tests and tests of single samples."""
