"""Training all runs of a design at once, and SGLD with its information."""
