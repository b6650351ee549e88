"""Figures of reports. Each function draws on a matplotlib axis, or on a new one, and returns it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from genbound_jax.arrays import check_choice
from genbound_jax.report import Report

__all__ = ["plot_bounds", "plot_rows"]

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
_STYLES = {
    "square_root": ("Square-root", "#E69F00", "s"),
    "binary_kl": ("Binary KL", "#009E73", "^"),
    "fast_rate": ("Fast-rate", "#0072B2", "D"),
    "variance": ("Variance", "#CC79A7", "v"),
}
_AXES = {"n": "Training set size $n$", "m": "Samples in a loss $m$", "epoch": "Epoch"}


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics, nor leave out of a legend."""
    shown = f" {text}" if text.startswith("_") else text
    return shown.replace("$", r"\$")


def _axis(ax: Axes | None) -> Axes:
    if ax is None:
        import matplotlib.pyplot

        ax = matplotlib.pyplot.subplots(figsize=(4.5, 3.3), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", linewidth=0.4, alpha=0.5)
    return ax


def _series(
    ax: Axes,
    x: Sequence[float],
    y: Sequence[float],
    intervals: Sequence[tuple[float, float] | None],
    shift: float,
    **style: Any,
) -> None:
    """A line with its intervals, moved sideways by `shift` points so that those of others stay apart."""
    ax.plot(x, y, markersize=4, **style)
    low, high = np.array([interval or (np.nan, np.nan) for interval in intervals]).T
    bars = ax.vlines(x, low, high, color=style["color"], alpha=0.45, linewidth=1.8)
    bars.set_transform(ax.transData + ScaledTranslation(shift / 72, 0, ax.figure.dpi_scale_trans))


def plot_bounds(
    reports: Sequence[Report],
    ax: Axes | None = None,
    *,
    x: str = "n",
    bounds: Sequence[str] = ("square_root", "binary_kl", "fast_rate"),
    intervals: bool = True,
    floors: bool = True,
) -> Axes:
    """The gap and its bounds against "n", "m" or "epoch". Bars are intervals; dotted lines, floors.

    >>> import genbound_jax as gb
    >>> report = gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))
    >>> plot_bounds([report]).get_ylabel()
    'Generalization gap'
    """
    check_choice("x", x, _AXES)
    places = sorted(getattr(report, x) or 0 for report in reports)
    if not places or len(set(places)) < len(places):
        raise ValueError(
            f"Give one report for each {x}, but they have {x} = {places}. Select some, or change x."
        )
    reports, ax = sorted(reports, key=lambda report: getattr(report, x) or 0), _axis(ax)
    for index, name in enumerate(bounds):
        for report in reports:
            check_choice("bound", name, report.bounds)
        label, colour, marker = _STYLES.get(name, (literal(name), f"C{(index + 3) % 10}", "x"))
        each = [report.bounds[name] for report in reports]
        spans = [bound.interval if intervals else None for bound in each]
        gaps, shift = [bound.gap for bound in each], 2.4 * (index // 2 + 1) * (-1) ** (index + 1)
        _series(ax, places, gaps, spans, shift, color=colour, marker=marker, label=label)
        if floors:
            ax.plot(
                places,
                np.array([bound.floor for bound in each], float),
                ":",
                color=colour,
                marker="_",
                linewidth=1,
            )
    spans = [report.gap_interval if intervals else None for report in reports]
    _series(
        ax,
        places,
        [report.gap for report in reports],
        spans,
        0,
        color="black",
        marker="o",
        label="Measured gap",
    )
    if floors:
        ax.plot([], [], ":", color="grey", label="Floor")
    if x == "n" and places[-1] >= 10 * places[0]:
        ax.set_xscale("log")
        ax.xaxis.set_minor_locator(NullLocator())
    if len(places) <= 10:
        ax.set_xticks(places, list(map(str, places)))
    ax.set(xlabel=_AXES[x], ylabel="Generalization gap")
    ax.set_ylim(bottom=min(0, *(report.gap for report in reports)))
    ax.legend(frameon=False, fontsize="small")
    return ax


def plot_rows(report: Report, ax: Axes | None = None) -> Axes:
    """A histogram of the information of single rows. A long tail means that a few samples are memorised.

    >>> import genbound_jax as gb
    >>> report = gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))
    >>> plot_rows(report).get_ylabel()
    'Rows'
    """
    if report.rows is None:
        raise ValueError("This report has no row scores. Estimate it again.")
    ax = _axis(ax)
    ax.hist(report.rows.information.ravel() * report.rows.information.size, bins=30, color="#0072B2")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Information about the row's mask bit (nats)", ylabel="Rows")
    return ax
