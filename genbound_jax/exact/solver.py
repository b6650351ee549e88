"""Every risk, information and bound of a finite learning problem, by enumeration in float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.core import formulas
from genbound_jax.core.catalog import FURTHER_TERMS, CoreTerms, Risks, gap_bounds, interpolating_bound
from genbound_jax.core.numerics import relative_entropy
from genbound_jax.core.tables import KINDS, Joint, Tables
from genbound_jax.exact.problem import Problem, digits, parse_problem
from genbound_jax.support.arrays import ArrayInput, ranks

Law = Float[np.ndarray, "supersamples masks hypotheses"]


def _product_of_marginals(joint: Float[np.ndarray, "*batch x y"]) -> Float[np.ndarray, "*batch x y"]:
    return joint.sum(-1, keepdims=True) * joint.sum(-2, keepdims=True)


def _information(joint: Float[np.ndarray, "*batch x y"]) -> Float[np.ndarray, "*batch"]:
    return _exact_zero(relative_entropy(joint, _product_of_marginals(joint)).sum((-2, -1)))


def _exact_zero(information: Float[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch"]:
    """Drops rounding noise, which a square root would raise to 1e-8."""
    return np.where(information < 1e-14, 0.0, information)


def _total_variation(joint: Float[np.ndarray, "*batch x y"]) -> Float[np.ndarray, "*batch"]:
    return abs(joint - _product_of_marginals(joint)).sum((-2, -1)) / 2


def _keep_rows(law: Law, rows: tuple[int, ...], n: int, base: int) -> Law:
    """Sums the middle axis, of n digits in `base`, over all rows but `rows`, which keep their order."""
    split = law.reshape(len(law), *[base] * n, -1)
    kept_axes = [0, *(row + 1 for row in rows), n + 1]
    return np.einsum(split, range(n + 2), kept_axes).reshape(len(law), base ** len(rows), -1)


def _tally(codes: Int[np.ndarray, "..."], weights: Float[np.ndarray, "..."], *shape: int) -> np.ndarray:
    codes, weights = np.broadcast_arrays(codes, weights)
    return np.bincount(codes.ravel(), weights.ravel(), math.prod(shape)).reshape(shape)


def _dense_ranks(values: Float[np.ndarray, "rows columns"]) -> Int[np.ndarray, "rows columns"]:
    order = values.argsort(1)
    ordered = np.take_along_axis(values, order, 1)
    result = np.empty_like(order)
    is_new = np.diff(ordered, prepend=ordered[:, :1]) != 0
    np.put_along_axis(result, order, is_new.cumsum(1), 1)
    return result


def _tuple_terms(problem: Problem, law: Law, rows: tuple[int, ...]) -> dict[str, float]:
    """What one ordered tuple contributes to the prediction-based bounds."""
    m, size, levels = problem.m, len(problem.levels), problem.levels
    joint = _keep_rows(law, rows, problem.n, 2)
    local, which = np.unique(problem.supersamples[:, rows], axis=0, return_inverse=True)
    which = which.ravel()
    # The level of the loss for each distinct content of the rows, choice of columns and hypothesis.
    losses = problem.level_table.T[problem.select(local)]
    s = (np.arange(2**m) >= 2 ** (m - 1)).astype(int)[:, None]
    minus, plus = np.where(s, losses[:, ::-1], losses), np.where(s, losses, losses[:, ::-1])
    mass = np.zeros(losses.shape)
    np.add.at(mass, which, joint * problem.weights[:, None, None])

    tables = Tables(_tally((s * size + minus) * size + plus, mass, 2, size, size), levels)
    terms = CoreTerms.of(tables)._asdict() | {name: term(tables) for name, term in FURTHER_TERMS.items()}
    terms |= {"train": tables.loss_sum(0), "test": tables.loss_sum(1)}
    patterns = np.unique(losses.swapaxes(1, 2).reshape(-1, 2**m), axis=0, return_inverse=True)[1]
    codes = patterns.reshape(len(local), 1, -1) * 2**m + np.arange(2**m)[:, None]
    terms["all_losses"] = _information(_tally(codes, mass, patterns.max() + 1, 2**m))

    given = {}
    differences = ranks(np.round(levels[plus] - levels[minus], 12))
    for kind, outcome in zip(KINDS, (differences, minus * size + plus, minus, plus), strict=True):
        codes = _dense_ranks(outcome.reshape(len(local), -1)).reshape(outcome.shape)
        width, count = codes.max() + 1, len(joint)
        cells = (s * width + codes[which]) * count + np.arange(count)[:, None, None]
        given[kind] = _exact_zero(Joint(_tally(cells, joint, 2, width, count)).information)
    conditional = CoreTerms.of_informations(**given)._asdict()
    conditional["single_loss"] = formulas.single_loss(given["minus"], given["plus"])
    terms |= {f"conditional_{name}": problem.weights @ value for name, value in conditional.items()}
    return terms | {"counts": tables.counts}


def _subset_bounds(problem: Problem, law: Law, k: int, train_risk: float) -> dict[str, Any]:
    """The hypothesis-based results, over subsets of km rows."""
    n = problem.n
    sample_law = problem.mu[digits(len(problem.mu), n)].prod(1)[None, :, None] * problem.algorithm
    subsets, roots = [], []
    for rows in itertools.combinations(range(n), k * problem.m):
        with_masks = _keep_rows(law, rows, n, 2)
        given = _information(with_masks)
        roots.append(problem.weights @ formulas.cmi_square_root(given, k))
        subset = {
            "cmi": problem.weights @ given,
            "cmi_total_variation": problem.weights @ _total_variation(with_masks),
        }
        if not problem.fixed:
            with_samples = _keep_rows(sample_law, rows, n, len(problem.mu))[0]
            subset["input_output"] = _information(with_samples)
            subset["input_output_total_variation"] = _total_variation(with_samples)
        subsets.append({"rows": list(rows)} | _floats(subset))
    mean = {name: np.mean([subset[name] for subset in subsets]) for name in subsets[0] if name != "rows"}
    gaps = {
        "cmi_square_root": np.mean(roots),
        "cmi_binary_kl": formulas.cmi_binary_kl(train_risk, mean["cmi"], k),
        "cmi_fast_rate": formulas.cmi_fast_rate(train_risk, mean["cmi"], k),
        "cmi_wasserstein": formulas.cmi_wasserstein(mean["cmi_total_variation"]),
    }
    if problem.m == k == 1:
        gaps["cmi_linear"] = formulas.cmi_linear(train_risk, mean["cmi"])
    if not problem.fixed:
        each = np.array([subset["input_output"] for subset in subsets])
        gaps |= {
            "input_output_square_root": formulas.input_output_square_root(each, k).mean(),
            "input_output_kl": formulas.input_output_kl(train_risk, mean["input_output"], k),
            "input_output_wasserstein": formulas.input_output_wasserstein(
                mean["input_output_total_variation"]
            ),
        }
    return {"information": _floats(mean), "bounds": _with_risks(gaps, train_risk), "subsets": subsets}


def _mean_square_risk(problem: Problem, law: Law, tuples: list[tuple[int, ...]]) -> float:
    """The expected square of the training risk."""
    base = len(problem.mu)
    sequences, places = digits(base, problem.n), base ** np.arange(problem.m)[::-1]
    losses = problem.levels[problem.level_table.T]
    risks = np.sum([losses[sequences[:, rows] @ places] for rows in tuples], 0) / len(tuples)
    of_each_run = risks[problem.select(problem.supersamples)]
    return problem.weights @ (law * of_each_run**2).sum((1, 2))


def _floats(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


def _with_risks(gaps: Mapping[str, float], train_risk: float) -> dict[str, dict[str, float]]:
    return {name: _floats({"gap": gap, "risk": min(train_risk + gap, 1)}) for name, gap in gaps.items()}


def solve_exact(problem: Mapping[str, Any], *, supersample: ArrayInput | None = None) -> dict[str, Any]:
    """True risks, every information and every bound of a finite problem, ready for JSON.

    Args:
        problem: `n`; `m`; `mu`, the probability of each sample value; `loss_table`, indexed by hypothesis
            and then by the m values in lexicographic order; and `algorithm_table`, indexed by the n training
            values in lexicographic order and then by hypothesis.
        supersample: n rows of 2 sample values to hold fixed. By default the supersample is random.

    >>> memoriser = dict(n=1, m=1, mu=[0.5, 0.5], loss_table=[[0, 1], [1, 0]], algorithm_table=np.eye(2))
    >>> result = solve_exact(memoriser)
    >>> result["gap"], round(result["bounds"]["fast_rate"]["gap"], 9)
    (0.5, 0.5)
    """
    finite = parse_problem(problem, supersample)
    n, m = finite.n, finite.m
    law = finite.algorithm[finite.select(finite.supersamples)] / 2**n
    tuples = list(itertools.permutations(range(n), m))
    terms = [_tuple_terms(finite, law, rows) for rows in tuples]
    pooled = Tables(np.mean([term.pop("counts") for term in terms], 0), finite.levels)
    mean = {name: float(np.mean([term[name] for term in terms])) for name in terms[0]}
    mean["train_square"] = float(_mean_square_risk(finite, law, tuples))
    train = mean["train"] = min(mean["train"], 1.0)
    risks = Risks(train, mean["test"], mean["train_square"])
    core = CoreTerms._make(mean[name] for name in CoreTerms._fields)
    given = CoreTerms._make(mean[f"conditional_{name}"] for name in CoreTerms._fields)
    binary = bool(np.isin(finite.levels, (0, 1)).all())

    gaps = gap_bounds(risks, core, binary=binary, further=True)
    gaps |= interpolating_bound(risks, core, binary=binary)
    gaps |= {name: mean[name] for name in FURTHER_TERMS}
    gaps["all_losses"] = formulas.square_root(np.array([term["all_losses"] for term in terms])).mean()
    conditional = gap_bounds(risks, given, binary=binary) | {"single_loss": mean["conditional_single_loss"]}
    gaps |= {f"conditional_{name}": gap for name, gap in conditional.items()}
    informations = (*KINDS, "least", "all_losses", *(f"conditional_{kind}" for kind in KINDS))
    return {
        "format": 1,
        "n": n,
        "m": m,
        "train_risk": train,
        "test_risk": mean["test"],
        "gap": mean["test"] - train,
        "mean_square_train_risk": mean["train_square"],
        "information": {name: mean[name] for name in informations}
        | _floats({f"pooled_{kind}": getattr(pooled, kind).information for kind in KINDS}),
        "bounds": _with_risks(gaps, train),
        "by_k": {str(k): _subset_bounds(finite, law, k, train) for k in range(1, n // m + 1)},
        "tuples": [{"rows": list(rows)} | _floats(term) for rows, term in zip(tuples, terms, strict=True)],
    }
