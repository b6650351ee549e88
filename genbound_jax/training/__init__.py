"""Training all runs of a design at once."""
