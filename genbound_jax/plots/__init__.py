"""Figures of reports. Each function draws on a matplotlib axis, or on a new one, and returns it."""

from genbound_jax.plots.against_masks import plot_masks
from genbound_jax.plots.gaps import plot_bounds
from genbound_jax.plots.single_samples import plot_rows, plot_samples

__all__ = ["plot_bounds", "plot_masks", "plot_rows", "plot_samples"]
