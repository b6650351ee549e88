"""Every bound that count tables give: terms to average over tuples, and bounds of those means."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from genbound_jax.core import formulas
from genbound_jax.core.bound import Bound, NamedBounds, Term
from genbound_jax.core.numerics import Values, sqrt
from genbound_jax.core.tables import PerTable, Tables
from genbound_jax.support.arrays import namespace

# Usually the tightest. It is the bound that is quoted where there is room for one, and sets a report's grid.
LEADING_BOUND = "fast_rate"
# Means over tuples: both risks as "train" and "test", the mean over runs of the squared training risk as
# "train_square", the core terms, and other terms under their keys in `Bound.sources`.
NamedMeans = dict[str, Values]
RISKS = ("train", "test")


class CoreTerms(NamedTuple):
    """What the core bounds need of each tuple, or the means of that over tuples.

    The first four are informations with the mask bit. `least` is min(pair, minus + plus), and
    `square_root` is sqrt(2 difference).
    """

    difference: Values
    pair: Values
    minus: Values
    plus: Values
    least: Values
    square_root: Values

    @classmethod
    def of_informations(cls, difference: Values, pair: Values, minus: Values, plus: Values) -> CoreTerms:
        """The terms of tuples with these informations."""
        least = namespace(pair).minimum(pair, minus + plus)
        return cls(difference, pair, minus, plus, least, formulas.square_root(difference))

    @classmethod
    def of(cls, tables: Tables) -> CoreTerms:
        """The terms of each table."""
        joints = (tables.difference, tables.pair, tables.minus, tables.plus)
        return cls.of_informations(*(joint.information for joint in joints))

    @classmethod
    def of_unpaired(cls, tables: Tables) -> CoreTerms:
        """The terms of samples that are paired with themselves, from J = I_minus = I_plus.

        Pinsker's inequality gives sqrt(2 J), and 2 J takes the place of I_pair and of I_difference.
        """
        each = tables.minus.information
        return cls(2 * each, 2 * each, each, each, 2 * each, formulas.square_root(each))


def _moment(tables: Tables) -> PerTable:
    return tables.difference.second_moment


def _information(tables: Tables) -> PerTable:
    return tables.difference.information


def _solved(tables: Tables) -> PerTable:
    """The largest g with g <= sqrt(2 (v + g) I), which is I + sqrt(I^2 + 2 v I)."""
    information = _information(tables)
    return information + sqrt(information**2 + 2 * _moment(tables) * information)


# The mean over tuples of each of these is itself a bound on the gap. With v the second moment of the
# difference, those named f_ are Wang and Mao's (2024), and those named cs_ follow from Cauchy and Schwarz.
_TERMS_THAT_BOUND: dict[str, Term] = {
    "single_loss": lambda t: formulas.single_loss(t.minus.information, t.plus.information),
    "wasserstein_difference": lambda t: t.difference.wasserstein,
    "wasserstein_single": lambda t: t.minus.wasserstein + t.plus.wasserstein,
    "f_information": lambda t: sqrt(2 * (_moment(t) + abs(t.gap)) * _information(t)),
    "f_information_l1": lambda t: sqrt(2 * (_moment(t) + t.difference.l1) * _information(t)),
    "f_information_solved": _solved,
    "f_hellinger": lambda t: sqrt((4 * _moment(t) + 2 * abs(t.gap)) * t.difference.hellinger),
    "f_jensen_shannon": lambda t: 2 * sqrt((4 * _moment(t) + abs(t.gap)) * t.difference.jensen_shannon),
    "cs_information": lambda t: sqrt(2 * _moment(t) * _information(t)),
    "cs_hellinger": lambda t: 2 * sqrt(_moment(t) * t.difference.hellinger),
    "cs_jensen_shannon": lambda t: 2 * sqrt(_moment(t) * t.difference.jensen_shannon),
    "cs_chi_square": lambda t: sqrt(_moment(t) * t.difference.chi_square),
}


def _of_sum(formula: Callable[[Values, Values], Values], *informations: str) -> Bound:
    """`formula(train_risk, J)`, where J is the sum of the means of some core terms."""
    terms = {name: name for name in informations}
    return Bound(terms, lambda train_risk, means: formula(train_risk, sum(means.values())))


def _variance(train_risk: Values, means: Mapping[str, Values]) -> Values:
    return formulas.variance(train_risk, means["square"], means["information"])


def _interpolating(train_risk: Values, means: Mapping[str, Values]) -> Values:
    return formulas.interpolating(means["information"])


# Every estimate has these.
_CORE_BOUNDS = {
    "square_root": Bound.mean_of("square_root"),
    "binary_kl": _of_sum(formulas.binary_kl, "pair"),
    "fast_rate": _of_sum(formulas.fast_rate, "least"),
    "variance": Bound({"square": "train_square", "information": "least"}, _variance),
}
CORE = tuple(_CORE_BOUNDS)
# `bounds="all"` adds these. The terms "all_losses" and "f_cmi" are of variables too wide for a count table,
# and only some passes give them.
FURTHER: NamedBounds = (
    ("two_sided_fast_rate", _of_sum(formulas.two_sided_fast_rate, "difference")),
    ("single_fast_rate", _of_sum(formulas.fast_rate, "minus", "plus")),
    ("binary_js", _of_sum(formulas.binary_js, "minus", "plus")),
    ("interpolating", Bound({"information": "difference"}, _interpolating)),
    *((name, Bound.mean_of(name)) for name in ("all_losses", "f_cmi")),
    *((name, Bound.mean_of(term)) for name, term in _TERMS_THAT_BOUND.items()),
)
BUILT_IN = frozenset({*CORE, *dict(FURTHER)})
NAMED_TERMS = (*CoreTerms._fields, "train_square")


def _applies(name: str, train_risk: Values, binary: bool) -> bool:
    """Whether a bound's conditions are known to hold. A traced training risk is never known to be 0."""
    if name == "interpolating":
        return binary and namespace(train_risk) is np and train_risk == 0
    return binary or name != "variance"


def applicable(besides: NamedBounds, means: NamedMeans, *, binary: bool) -> NamedBounds:
    """The core bounds and those `besides` them, as far as they apply and their terms are among the means."""
    return tuple(
        (name, bound)
        for name, bound in (*_CORE_BOUNDS.items(), *besides)
        if _applies(name, means["train"], binary) and set(bound.sources(name).values()) <= set(means)
    )


def gap_bounds(bounds: NamedBounds, means: NamedMeans) -> dict[str, Values]:
    """The value of each bound at these means."""
    gaps = {}
    for name, bound in bounds:
        own_means = {label: means[key] for label, key in bound.sources(name).items()}
        gaps[name] = bound.formula(means["train"], own_means)
    return gaps


def table_bounds(tables: Tables) -> dict[str, PerTable]:
    """For each tuple, every bound on its gap that its own table gives. Average them over tuples.

    Args:
        tables: from `count_tables`.

    Returns:
        The bounds by name, each with the shape of the tables' batch.

    >>> from genbound_jax.bounds import count_tables
    >>> tables = count_tables(np.array([0, 1]), train=np.zeros(2), test=np.ones(2))
    >>> float(table_bounds(tables)["cs_chi_square"])
    1.0
    """
    further = {name: term(tables) for name, term in _TERMS_THAT_BOUND.items()}
    return {"square_root": formulas.square_root(_information(tables)), **further}
