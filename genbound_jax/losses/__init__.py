"""The losses that are measured: the built-in ones, functions of one tuple, and stored arrays."""
