"""Every bound that count tables give: terms to average over tuples, and bounds of those means."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from genbound_jax.bounds import _formulas as formulas
from genbound_jax.bounds._numerics import Values, namespace
from genbound_jax.bounds._tables import KINDS, Batch, Tables

Term = Callable[[Tables], Batch]
CORE = ("square_root", "binary_kl", "fast_rate", "variance")


def _moment(tables: Tables) -> Batch:
    return tables.difference.second_moment


def _information(tables: Tables) -> Batch:
    return tables.difference.information


def _single(tables: Tables) -> Batch:
    return tables.minus.information + tables.plus.information


CORE_TERMS: dict[str, Term] = {
    "difference": _information,
    "pair": lambda t: t.pair.information,
    "minus": lambda t: t.minus.information,
    "plus": lambda t: t.plus.information,
    "least": lambda t: namespace(t.counts).minimum(t.pair.information, _single(t)),
    "square_root": lambda t: formulas.square_root(_information(t)),
}

# The mean over tuples of each of these is itself a bound on the gap.
FURTHER_TERMS: dict[str, Term] = {
    "single_loss": lambda t: formulas.single_loss(t.minus.information, t.plus.information),
    "wasserstein_difference": lambda t: t.difference.wasserstein,
    "wasserstein_single": lambda t: t.minus.wasserstein + t.plus.wasserstein,
    "f_information": lambda t: (2 * (_moment(t) + abs(t.gap)) * _information(t)) ** 0.5,
    "f_information_l1": lambda t: (2 * (_moment(t) + t.difference.l1) * _information(t)) ** 0.5,
    "f_information_solved": lambda t: (
        _information(t) + (_information(t) ** 2 + 2 * _moment(t) * _information(t)) ** 0.5
    ),
    "f_hellinger": lambda t: ((4 * _moment(t) + 2 * abs(t.gap)) * t.difference.hellinger) ** 0.5,
    "f_jensen_shannon": lambda t: 2 * ((4 * _moment(t) + abs(t.gap)) * t.difference.jensen_shannon) ** 0.5,
    "cs_information": lambda t: (2 * _moment(t) * _information(t)) ** 0.5,
    "cs_hellinger": lambda t: 2 * (_moment(t) * t.difference.hellinger) ** 0.5,
    "cs_jensen_shannon": lambda t: 2 * (_moment(t) * t.difference.jensen_shannon) ** 0.5,
    "cs_chi_square": lambda t: (_moment(t) * t.difference.chi_square) ** 0.5,
}


class _OfMeans(NamedTuple):
    gap: Callable[[Mapping[str, Values]], Values]
    binary_only: bool = False


_OF_MEANS = {
    "square_root": _OfMeans(lambda mean: mean["square_root"]),
    "binary_kl": _OfMeans(lambda mean: formulas.binary_kl(mean["train"], mean["pair"])),
    "fast_rate": _OfMeans(lambda mean: formulas.fast_rate(mean["train"], mean["least"])),
    "variance": _OfMeans(
        lambda mean: formulas.variance(mean["train"], mean["train_square"], mean["least"]), binary_only=True
    ),
    "two_sided_fast_rate": _OfMeans(
        lambda mean: formulas.two_sided_fast_rate(mean["train"], mean["difference"])
    ),
    "single_fast_rate": _OfMeans(
        lambda mean: formulas.fast_rate(mean["train"], mean["minus"] + mean["plus"])
    ),
    "binary_js": _OfMeans(lambda mean: formulas.binary_js(mean["train"], mean["minus"] + mean["plus"])),
}
RESERVED = frozenset({*CORE_TERMS, *KINDS, *_OF_MEANS, "train", "test", "train_square", "interpolating"})


def gap_bounds(mean: Mapping[str, Values], *, binary: bool, further: bool = False) -> dict[str, Values]:
    """The bounds that follow from the means of `CORE_TERMS`, "train" and "train_square"."""
    names: Iterable[str] = _OF_MEANS if further else CORE
    gaps = {name: _OF_MEANS[name].gap(mean) for name in names if binary or not _OF_MEANS[name].binary_only}
    if further and binary and mean["train"] == 0:
        gaps["interpolating"] = formulas.interpolating(mean["difference"])
    return gaps


def table_bounds(tables: Tables) -> dict[str, Batch]:
    """For each tuple, every bound on its gap that its own table gives. Average them over tuples."""
    terms = {"square_root": CORE_TERMS["square_root"], **FURTHER_TERMS}
    return {name: term(tables) for name, term in terms.items()}
