"""Flax models of the built-in tasks, written as any user would write them, and their checkpoints."""
