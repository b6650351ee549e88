"""Count tables, information and the bounds that follow. Everything here is pure, and can be traced."""
