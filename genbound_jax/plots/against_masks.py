"""How a report's plug-in bounds approach their limits as masks are added."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.axes import Axes

from genbound_jax.plots.style import Look, add_legend, bound_look, plain_axis
from genbound_jax.report import Report
from genbound_jax.report.quoting import bound_title
from genbound_jax.support.arrays import check_choice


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
        bound, title = report.bounds[name], bound_title(name)
        look = bound_look(name, place)._replace(hollow=True)
        ax.add_line(look.drawn(report.by_masks.k2, report.by_masks.bounds[name]))
        keys.append(look.key(f"{title} plug-in"))
        if bound.limit is not None:
            ax.axhline(bound.limit, color=look.colour, linestyle="--", linewidth=1.1)
            keys.append(Look(look.colour, "", "--").key(f"{title} limit"))
        if bound.interval:
            ax.axhspan(*bound.interval, color=look.colour, alpha=0.12, linewidth=0)
    ax.axhline(report.gap, color="black", linewidth=1.1)
    keys.append(Look("black", "").key("Measured gap"))

    ax.autoscale_view()
    ax.set_xticks(report.by_masks.k2)
    ax.set(xlabel="Masks $k_2$", ylabel="Generalization gap")
    ax.set_ylim(bottom=min(0, 1.05 * report.gap))
    add_legend(ax, keys, [report])
    return ax
