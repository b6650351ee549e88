"""Figures of reports. Each function draws on a matplotlib axis, or on a new one, and returns it."""

from genbound_jax.plots.on_axes import plot_bounds, plot_masks, plot_rows, plot_samples

__all__ = ["plot_bounds", "plot_masks", "plot_rows", "plot_samples"]
