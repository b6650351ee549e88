"""Losses that are measured: their formulas for one tuple, and their thresholds."""
