"""The Flax models of the built-in tasks, and their weights."""
