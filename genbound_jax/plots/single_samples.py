"""Which samples and rows a learner memorised."""

from __future__ import annotations

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from genbound_jax.plots.style import BLUE, VERMILION, add_legend, plain_axis
from genbound_jax.report import Report
from genbound_jax.report.per_sample import FALSE_DISCOVERY_RATE, Samples


def _ring_flagged(ax: Axes, samples: Samples) -> Artist:
    flagged = samples.flagged()
    count = len(flagged) or ("too few runs to tell" if samples.method == "mirror" else "none")
    label = f"Beyond chance (q \N{LESS-THAN OR EQUAL TO} {FALSE_DISCOVERY_RATE}): {count}"
    return ax.scatter(
        flagged.memorisation, flagged.information, 30, "none", edgecolors=VERMILION, label=label
    )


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
