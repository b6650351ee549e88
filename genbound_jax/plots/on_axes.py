"""The plots that users draw on their own axes: of gaps and bounds, of masks, and of samples and rows."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from genbound_jax.core.catalog import BUILT_IN, LEADING_BOUND
from genbound_jax.plots.curves import GAP, THREE_BOUNDS, CurvePlot, bound_curves, reach_zero
from genbound_jax.plots.style import (
    BLUE,
    VERMILION,
    Look,
    add_legend,
    bound_look,
    literal,
    plain_axis,
    told_apart,
)
from genbound_jax.report import Report, quoting
from genbound_jax.report.per_sample import FALSE_DISCOVERY_RATE, Samples
from genbound_jax.support.arrays import check_choice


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
            So does each measure, if there are several.
        ax: where to draw. By default, a new figure.
        x: "n", "m", "epoch", "k1", "k2", "name", "loss", "measure", or any hyper-parameter in `params`.
        bounds: by default three core bounds for one learner, and "fast_rate" for several. Reports of SGLD
            add "sgld_kl". A report that lacks one of the bounds has no mark for it.
        intervals: draw the 95% confidence intervals as bars.
        floors: draw as dotted lines what the bounds read when the masks are shuffled.

    Returns:
        The axis.

    >>> import genbound_jax as gb
    >>> losses = gb.stored_losses([[[0, 1]], [[1, 0]]])
    >>> reports = [gb.estimate([[0], [1]], losses, params={"width": width}) for width in (8, 16)]
    >>> plot_bounds(reports, x="width").get_xlabel()
    'width'
    """
    reports = told_apart(list(reports), literal, x)
    plot = CurvePlot([reports], x, bars=intervals)
    if bounds is None:
        # SGLD's square-root bound can be thousands of times the gap. Its KL bound stays in the loss's range.
        further = [name for name in quoting.bound_names(reports) if name not in BUILT_IN]
        bounds = [LEADING_BOUND] if plot.has_several_learners else list(THREE_BOUNDS)
        bounds += [name for name in further if not name.startswith("sgld_square_root")]
    curves = [*bound_curves(reports, quoting.chosen_bounds(reports, bounds), floors=floors), GAP]

    ax = plain_axis(ax)
    ax.margins(x=0.12)  # Marks stand beside their x.
    plot.draw(ax, reports, curves)
    ax.set_ylabel("Generalization gap")
    reach_zero(ax)
    add_legend(ax, plot.learner_keys() + plot.curve_keys(curves), reports)
    return ax


def plot_masks(
    report: Report, ax: Axes | None = None, *, bounds: Sequence[str] = ("square_root", "fast_rate")
) -> Axes:
    """Plug-in bounds against the number of masks, each with its limit and that limit's confidence interval.

    Args:
        report: one with k2 of at least 4.
        ax: where to draw. By default, a new figure.
        bounds: the names of the bounds to draw.

    Returns:
        The axis.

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
        bound, title = report.bounds[name], quoting.bound_title(name)
        look = bound_look(name, place)._replace(fillstyle="none")
        ax.add_line(look.drawn(report.by_masks.k2, report.by_masks.bounds[name]))
        keys.append(look.key(f"{title} plug-in"))
        if bound.limit is not None:
            ax.axhline(bound.limit, color=look.color, linestyle="--", linewidth=1.1)
            keys.append(Look(look.color, "", "--").key(f"{title} limit"))
        if bound.interval:
            ax.axhspan(*bound.interval, color=look.color, alpha=0.12, linewidth=0)
    ax.axhline(report.gap, color="black", linewidth=1.1)
    keys.append(Look("black", "").key("Measured gap"))

    ax.autoscale_view()
    ax.set_xticks(report.by_masks.k2)
    ax.set(xlabel="Masks $k_2$", ylabel="Generalization gap")
    ax.set_ylim(bottom=min(0, 1.05 * report.gap))
    add_legend(ax, keys, [report])
    return ax


def _ring_flagged(ax: Axes, samples: Samples) -> Artist:
    found = samples.flagged()
    count = len(found) or ("too few runs to tell" if samples.method == "mirror" else "none")
    label = f"Beyond chance (q \N{LESS-THAN OR EQUAL TO} {FALSE_DISCOVERY_RATE}): {count}"
    return ax.scatter(found.memorisation, found.information, 30, "none", edgecolors=VERMILION, label=label)


def _name_in_a_column(ax: Axes, top: Samples) -> None:
    """The top samples often share a point, so their names cannot stand beside them."""
    for place, index in enumerate(top.index.tolist()):
        ax.annotate(
            f"#{index}",
            xy=(top.memorisation[place], top.information[place]),
            xytext=(0.55, ax.dataLim.y1 * (0.96 - 0.09 * place)),
            textcoords=("axes fraction", "data"),
            fontsize="small",
            arrowprops={"arrowstyle": "-", "color": "grey", "linewidth": 0.5, "relpos": (1, 0.5)},
        )


def plot_samples(report: Report, ax: Axes | None = None, *, named: int = 5) -> Axes:
    """Each sample's information against its memorisation. Those with q <= 0.05 get a ring.

    Args:
        report: one with `samples`.
        ax: where to draw. By default, a new figure.
        named: how many of the most memorised samples show their index.

    Returns:
        The axis.

    >>> import genbound_jax as gb
    >>> report = gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))
    >>> plot_samples(report).get_ylabel()
    'Information (nats)'
    """
    samples = report.samples
    if samples is None:
        raise ValueError("This report has no scores of single samples. Estimate it again.")
    ax = plain_axis(ax)
    opacity = min(max(10 / max(len(samples), 1) ** 0.5, 0.1), 0.7)
    ax.scatter(samples.memorisation, samples.information, 12, BLUE, alpha=opacity, lw=0, rasterized=True)
    keys = [] if samples.q_value is None else [_ring_flagged(ax, samples)]
    _name_in_a_column(ax, samples.most_memorised(named))
    ax.set(xlabel="Memorisation: loss held out, less loss trained on", ylabel="Information (nats)")
    add_legend(ax, keys, [report])
    return ax


def plot_rows(report: Report, ax: Axes | None = None) -> Axes:
    """A histogram of the information of single rows. A long tail means that a few samples are memorised.

    Args:
        report: one with `rows`, which runs without pairs lack.
        ax: where to draw. By default, a new figure.

    Returns:
        The axis.

    >>> import genbound_jax as gb
    >>> report = gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))
    >>> plot_rows(report).get_ylabel()
    'Rows'
    """
    if report.rows is None:
        raise ValueError("This report has no row scores. Estimate it again.")
    shares = report.rows.information.ravel()
    ax = plain_axis(ax)
    ax.hist(shares * len(shares), bins=30, color=BLUE)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Information about the row's mask bit (nats)", ylabel="Rows")
    add_legend(ax, [], [report])
    return ax
