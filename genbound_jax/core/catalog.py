"""Every bound that count tables give: terms to average over tuples, and bounds of those means."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from genbound_jax.core import formulas
from genbound_jax.core.numerics import Values, sqrt
from genbound_jax.core.tables import PerTable, Tables
from genbound_jax.support.arrays import namespace

Term = Callable[[Tables], PerTable]
CORE = ("square_root", "binary_kl", "fast_rate", "variance")
# Usually the tightest. It is the bound that is quoted where there is room for one, and sets a report's grid.
LEADING_BOUND = "fast_rate"


class Risks(NamedTuple):
    """The mean training and test loss, and the mean over runs of the squared training risk."""

    train: Values
    test: Values
    train_square: Values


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

    def informations(self) -> dict[str, Values]:
        """The four informations, as a report names them."""
        return {"difference": self.difference, "pair": self.pair, "minus": self.minus, "plus": self.plus}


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
FURTHER_TERMS: dict[str, Term] = {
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
_OF_MEANS = (*CORE, "two_sided_fast_rate", "single_fast_rate", "binary_js", "interpolating")
# Bounds whose variables are too wide for a count table.
WIDE = ("all_losses", "f_cmi")
RESERVED = frozenset({*CoreTerms._fields, *Risks._fields, *_OF_MEANS, *FURTHER_TERMS, *WIDE, "counts", "gap"})


def gap_bounds(risks: Risks, mean: CoreTerms, *, binary: bool, further: bool = False) -> dict[str, Values]:
    """The bounds that follow from the risks and the means of the core terms. `binary` losses are 0 or 1."""
    gaps = {
        "square_root": mean.square_root,
        "binary_kl": formulas.binary_kl(risks.train, mean.pair),
        "fast_rate": formulas.fast_rate(risks.train, mean.least),
    }
    if binary:
        gaps["variance"] = formulas.variance(risks.train, risks.train_square, mean.least)
    if further:
        single = mean.minus + mean.plus
        gaps["two_sided_fast_rate"] = formulas.two_sided_fast_rate(risks.train, mean.difference)
        gaps["single_fast_rate"] = formulas.fast_rate(risks.train, single)
        gaps["binary_js"] = formulas.binary_js(risks.train, single)
    return gaps


def interpolating_bound(risks: Risks, mean: CoreTerms, *, binary: bool) -> dict[str, Values]:
    """Theorem 4.3 where it is known to apply, which a traced training risk never is."""
    if binary and namespace(risks.train) is np and risks.train == 0:
        return {"interpolating": formulas.interpolating(mean.difference)}
    return {}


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
    further = {name: term(tables) for name, term in FURTHER_TERMS.items()}
    return {"square_root": formulas.square_root(_information(tables)), **further}
