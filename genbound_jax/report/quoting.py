"""Which bounds tables and figures show, under what title, and which of a bound's figures they quote."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from genbound_jax.core.catalog import BUILT_IN, LEADING_BOUND
from genbound_jax.report.values import Bound, Report
from genbound_jax.support.arrays import check_choice

_BOUND_TITLES = {
    "square_root": "Square-root",
    "binary_kl": "Binary KL",
    "fast_rate": "Fast-rate",
    "variance": "Variance",
    "sgld_square_root": "SGLD square-root",
    "sgld_kl": "SGLD KL",
    "sgld_square_root_estimate": "Estimated SGLD square-root",
    "sgld_kl_estimate": "Estimated SGLD KL",
}


def bound_title(name: str) -> str:
    """The title of a bound. One that has none keeps its name."""
    return _BOUND_TITLES.get(name, name)


def tracked_information(report: Report) -> Mapping[str, float] | None:
    """The "mean" and "standard_error" of SGLD's valid form of I(W; Z) in nats, if the learner tracked it."""
    return (report.sgld or {}).get("valid")


def is_sgld(name: str) -> bool:
    """Whether a bound comes from the information in SGLD's weights, and not from counting losses."""
    return name.startswith("sgld_")


def quoted(bound: Bound) -> float:
    """The figure to quote, which the interval is around: the limit, or the plug-in where there is none."""
    return bound.gap if bound.limit is None else bound.limit


def is_quoted_vacuous(report: Report, bound: Bound) -> bool:
    """Whether the quoted figure allows the largest loss, and so says nothing."""
    if bound.limit is None:
        return bound.vacuous
    return report.train_risk + bound.limit >= report.loss_range[1]


def standing_bound(report: Report, name: str) -> Bound | None:
    """A report's bound of this name, unless it has none or that one was withheld."""
    bound = report.bounds.get(name)
    return None if bound is None or bound.withheld else bound


def has_limits(reports: Iterable[Report], name: str) -> bool:
    """Whether a bound is shown by its limits, and not by its plug-in values."""
    return any(name in report.bounds and report.bounds[name].limit is not None for report in reports)


def bound_names(reports: Iterable[Report]) -> list[str]:
    """The bounds that any of the reports has, in order."""
    return list(dict.fromkeys(name for report in reports for name in report.bounds))


def chosen_bounds(reports: Sequence[Report], bounds: str | Sequence[str] | None) -> list[str]:
    """The bounds that a user named, or "all". None means the fast-rate bound, SGLD's and the user's own."""
    available = bound_names(reports)
    if bounds is None:
        return [name for name in available if name == LEADING_BOUND or name not in BUILT_IN]
    names = [bounds] if isinstance(bounds, str) else list(dict.fromkeys(bounds))
    if names == ["all"]:
        return available
    for name in names:
        check_choice("bound", name, available)
    return names
