"""The measured gap and its bounds, against n or anything else that differs among reports."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.axes import Axes

from genbound_jax.core.catalog import BUILT_IN, LEADING_BOUND
from genbound_jax.plots.curves import Curve, CurvePlot, Marks, reach_zero
from genbound_jax.plots.names import literal, told_apart
from genbound_jax.plots.style import Look, add_legend, bound_look, plain_axis
from genbound_jax.report import Report, quoting
from genbound_jax.report.quoting import bound_title

THREE_BOUNDS = ("square_root", "binary_kl", "fast_rate")


def gap_curve(*, intervals: bool = True) -> Curve:
    """The measured gap."""

    def marks(report: Report) -> Marks:
        return Marks(report.gap, report.gap_interval if intervals else None)

    return Curve("Measured gap", Look("black", "o", "--"), marks)


def bound_curves(
    reports: Sequence[Report],
    names: Sequence[str],
    *,
    intervals: bool = True,
    plug_ins: bool = True,
    floors: bool = False,
) -> list[Curve]:
    """For each bound its limits, or its plug-in values where no report has a limit.

    Args:
        reports: all that will be drawn.
        names: the bounds.
        intervals: show the confidence intervals.
        plug_ins: show the plug-in value beside every limit, and not only where a limit is missing.
        floors: show what the bound reads when the masks are shuffled.
    """

    def curve(place: int, name: str) -> Curve:
        has_limits = quoting.has_limits(reports, name)

        def marks(report: Report) -> Marks:
            bound = quoting.standing_bound(report, name)
            if bound is None:
                return Marks()
            is_hollow = has_limits and (plug_ins or bound.limit is None)
            return Marks(
                value=bound.limit if has_limits else bound.gap,
                interval=bound.interval if intervals else None,
                plug_in=bound.gap if is_hollow else None,
                floor=bound.floor if floors else None,
            )

        kind = " limit" if has_limits else "" if quoting.is_sgld(name) else " plug-in"
        return Curve(bound_title(name) + kind, bound_look(name, place), marks)

    return [curve(place, name) for place, name in enumerate(names)]


def _default_bounds(reports: Sequence[Report], plot: CurvePlot) -> list[str]:
    core = [LEADING_BOUND] if plot.has_several_learners else list(THREE_BOUNDS)
    # SGLD's square-root bound can be thousands of times the gap. Its KL bound stays within the loss's range.
    names = quoting.bound_names(reports)
    return core + [name for name in names if name not in BUILT_IN and not name.startswith("sgld_square_root")]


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
    plot = CurvePlot([reports], x)
    names = quoting.chosen_bounds(reports, _default_bounds(reports, plot) if bounds is None else bounds)
    curves = bound_curves(reports, names, intervals=intervals, floors=floors)
    curves.append(gap_curve(intervals=intervals))

    ax = plain_axis(ax)
    ax.margins(x=0.12)  # Marks stand beside their x.
    plot.draw(ax, reports, curves)
    ax.set_ylabel("Generalization gap")
    reach_zero(ax)
    add_legend(ax, plot.learner_keys() + plot.curve_keys(curves), reports)
    return ax
