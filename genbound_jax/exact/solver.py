"""Every risk, information and bound of a finite learning problem, by enumeration in float64."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from genbound_jax.core import formulas
from genbound_jax.core.bound import NamedBounds
from genbound_jax.core.catalog import FURTHER, CoreTerms, NamedMeans, applicable, gap_bounds
from genbound_jax.core.custom import CustomBounds, checked_bounds
from genbound_jax.core.tables import KINDS, Tables
from genbound_jax.exact.hypotheses import SubsetResults, subset_results
from genbound_jax.exact.predictions import mean_square_risk, tuple_terms
from genbound_jax.exact.problem import parse_problem
from genbound_jax.support.arrays import ArrayInput

_REPORTED_INFORMATIONS = (*KINDS, "least", "all_losses", *(f"conditional_{kind}" for kind in KINDS))


def _prediction_bounds(means: NamedMeans, besides: NamedBounds, *, binary: bool) -> dict[str, float]:
    """The bounds on the gap over a random supersample, and those within supersamples."""
    gaps = gap_bounds(applicable(besides, means, binary=binary), means)
    within = means | {name: means[f"conditional_{name}"] for name in CoreTerms._fields}
    conditional = gap_bounds(applicable((), within, binary=binary), within)
    conditional["single_loss"] = means["conditional_single_loss"]
    return gaps | {f"conditional_{name}": gap for name, gap in conditional.items()}


def _with_risks(gaps: Mapping[str, float], train_risk: float) -> dict[str, dict[str, float]]:
    return {name: {"gap": float(gap), "risk": float(min(train_risk + gap, 1))} for name, gap in gaps.items()}


def _for_json(results: SubsetResults, train_risk: float) -> dict[str, object]:
    return {
        "information": results.means,
        "bounds": _with_risks(results.gaps, train_risk),
        "subsets": [{"rows": list(rows), **figures} for rows, figures in results.by_subset.items()],
    }


def solve_exact(
    problem: Mapping[str, ArrayInput],
    *,
    supersample: ArrayInput | None = None,
    custom_bounds: CustomBounds | None = None,
) -> dict[str, Any]:
    """True risks, every information and every bound of a finite problem, ready for JSON.

    Args:
        problem: `n`; `m`; `mu`, the probability of each sample value; `loss_table`, indexed by hypothesis
            and then by the m values in lexicographic order; and `algorithm_table`, indexed by the n training
            values in lexicographic order and then by hypothesis.
        supersample: n rows of 2 sample values to hold fixed. By default the supersample is random.
        custom_bounds: as for `estimate`. The true value of each is given beside the library's own.

    Returns:
        A dict with `train_risk`, `test_risk` and `gap`; the `information` and `bounds` of the tuples' losses;
        in `by_k` those of the hypothesis, over subsets of km rows; and in `tuples` each tuple's own terms.
        Informations named `conditional_` are within supersamples, and `pooled_` ones match `pool="all"`.
        The Wasserstein distances of the hypothesis use the discrete metric.

    >>> memoriser = dict(n=1, m=1, mu=[0.5, 0.5], loss_table=[[0, 1], [1, 0]], algorithm_table=np.eye(2))
    >>> result = solve_exact(memoriser)
    >>> result["gap"], round(result["bounds"]["fast_rate"]["gap"], 9)
    (0.5, 0.5)
    """
    finite = parse_problem(problem, supersample)
    besides = FURTHER + checked_bounds(custom_bounds)
    n, m = finite.n, finite.m
    law = finite.algorithm[finite.select(finite.supersamples)] / 2**n
    tuples = list(itertools.permutations(range(n), m))
    terms, tables = zip(*(tuple_terms(finite, law, rows, besides) for rows in tuples), strict=True)
    mean = {name: np.mean([each[name] for each in terms]) for name in terms[0]}
    train_risk, test_risk = min(float(mean["train"]), 1.0), float(mean["test"])

    information = {name: float(mean[name]) for name in _REPORTED_INFORMATIONS}
    pooled = Tables(np.mean([each.counts for each in tables], 0), finite.levels)
    information |= {f"pooled_{kind}": float(getattr(pooled, kind).information) for kind in KINDS}

    binary = bool(np.isin(finite.levels, (0, 1)).all())
    mean["train"], mean["train_square"] = train_risk, mean_square_risk(finite, law, tuples)
    mean["all_losses"] = formulas.square_root(np.array([each["all_losses"] for each in terms])).mean()
    gaps = _prediction_bounds(mean, besides, binary=binary)
    by_k = {k: subset_results(finite, law, k, train_risk) for k in range(1, n // m + 1)}
    return {
        "format": 1,
        "n": n,
        "m": m,
        "train_risk": train_risk,
        "test_risk": test_risk,
        "gap": test_risk - train_risk,
        "mean_square_train_risk": mean["train_square"],
        "information": information,
        "bounds": _with_risks(gaps, train_risk),
        "by_k": {str(k): _for_json(results, train_risk) for k, results in by_k.items()},
        "tuples": [{"rows": list(rows), **each} for rows, each in zip(tuples, terms, strict=True)],
    }
