"""Figures of reports. Each function draws on a matplotlib axis, or on a new one, and returns it."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from genbound_jax.plots.drawing import BLUE, BoundsPlot, Look, bound_look, plain_axis
from genbound_jax.report import Report
from genbound_jax.report.series import bound_title
from genbound_jax.support.arrays import check_choice

__all__ = ["plot_bounds", "plot_masks", "plot_rows", "plot_samples"]


def plot_bounds(
    reports: Sequence[Report],
    ax: Axes | None = None,
    *,
    x: str = "n",
    bounds: Sequence[str] | None = None,
    intervals: bool = True,
    floors: bool = False,
) -> Axes:
    """The gap and each bound's limit, with the plug-in value as a hollow mark.

    Args:
        reports: one for each x of each learner. Learners differ in `name` or `params`, and get a colour each.
        ax: where to draw.
        x: "n", "m", "epoch", "k1", "k2", "name", "loss", or any hyper-parameter in `params`.
        bounds: by default three core bounds for one learner, and "fast_rate" for several.
        intervals: draw the 95% intervals as bars.
        floors: draw the floors as dotted lines.

    >>> import genbound_jax as gb
    >>> losses = gb.stored_losses([[[0, 1]], [[1, 0]]])
    >>> reports = [gb.estimate([[0], [1]], losses, params={"width": width}) for width in (8, 16)]
    >>> plot_bounds(reports, x="width").get_xlabel()
    'width'
    """
    reports = list(reports)
    plot = BoundsPlot([reports], x, bounds, intervals=intervals, floors=floors)
    ax = plain_axis(ax)
    plot.draw(ax, reports)
    ax.legend(handles=plot.legend_keys(), frameon=False, fontsize="small")
    return ax


def plot_masks(
    report: Report, ax: Axes | None = None, *, bounds: Sequence[str] = ("square_root", "fast_rate")
) -> Axes:
    """Plug-in bounds against the number of masks, each with its limit and that limit's interval.

    >>> import numpy as np, genbound_jax as gb
    >>> masks = gb.draw_design(0, pool_size=80, n=40, k1=1, k2=20).masks
    >>> losses = gb.stored_losses(np.random.default_rng(0).random((1, 20, 40, 2)) < 0.2)
    >>> plot_masks(gb.estimate(masks, losses)).get_xlabel()
    'Masks $k_2$'
    """
    if report.by_masks is None:
        raise ValueError(
            "This report has no bounds at fewer masks. Estimate it again, with k2 of at least 4."
        )
    for name in bounds:
        check_choice("bound", name, report.by_masks.bounds)
    ax, keys = plain_axis(ax), []
    for place, name in enumerate(bounds):
        look, bound = bound_look(name, place), report.bounds[name]
        plug_in = report.by_masks.bounds[name]
        ax.plot(report.by_masks.k2, plug_in, color=look.colour, marker=look.marker, ms=4, mfc="white")
        keys.append(look.key(f"{bound_title(name)} plug-in", hollow=True))
        if bound.limit is not None:
            ax.axhline(bound.limit, color=look.colour, linestyle="--", linewidth=1.3)
            keys.append(Look(look.colour, "", "--").key(f"{bound_title(name)} limit"))
        if bound.interval:
            ax.axhspan(*bound.interval, color=look.colour, alpha=0.12, linewidth=0)
    ax.axhline(report.gap, color="black", linewidth=1.3)
    keys.append(Look("black", "").key("Measured gap"))
    ax.set_xticks(report.by_masks.k2)
    ax.set(xlabel="Masks $k_2$", ylabel="Generalization gap")
    ax.set_ylim(bottom=min(0, 1.05 * report.gap))
    ax.legend(handles=keys, frameon=False, fontsize="small")
    return ax


def plot_samples(report: Report, ax: Axes | None = None, *, named: int = 5) -> Axes:
    """Each sample's information against its memorisation. The `named` most memorised show their index.

    >>> import genbound_jax as gb
    >>> report = gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))
    >>> plot_samples(report).get_ylabel()
    'Information (nats)'
    """
    if report.samples is None:
        raise ValueError("This report has no scores of single samples. Estimate it again.")
    ax, samples, top = plain_axis(ax), report.samples, report.samples.most_memorised(named)
    opacity = min(max(10 / len(samples) ** 0.5, 0.1), 0.7)
    ax.scatter(samples.memorisation, samples.information, 12, BLUE, alpha=opacity, lw=0, rasterized=True)
    # The top samples often share a point, so their names stand in a column.
    for place, index in enumerate(top.index.tolist()):
        ax.annotate(
            f"#{index}",
            (top.memorisation[place], top.information[place]),
            (0.55, 0.96 - 0.07 * place),
            textcoords="axes fraction",
            fontsize="small",
            arrowprops={"arrowstyle": "-", "color": "grey", "linewidth": 0.5, "relpos": (1, 0.5)},
        )
    ax.set(xlabel="Memorisation: loss held out, less loss trained on", ylabel="Information (nats)")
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
    ax = plain_axis(ax)
    ax.hist(report.rows.information.ravel() * report.rows.information.size, bins=30, color=BLUE)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Information about the row's mask bit (nats)", ylabel="Rows")
    return ax
