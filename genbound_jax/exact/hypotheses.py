"""The exact bounds that need the law of the hypothesis W (Section 3 of the paper), over subsets of rows."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from genbound_jax.core import formulas
from genbound_jax.exact.laws import MaskLaw, information_of, keep_rows, total_variation
from genbound_jax.exact.problem import Problem, digits


class SubsetResults(NamedTuple):
    """The results over all subsets u of km rows.

    Attributes:
        by_subset: for each subset, the information and the total variation between W and its mask bits
            given the supersample ("cmi"), and between W and its samples ("input_output").
        means: the means of those over the subsets.
        gaps: the bounds on the gap.
    """

    by_subset: dict[tuple[int, ...], dict[str, float]]
    means: dict[str, float]
    gaps: dict[str, float]


def subset_results(problem: Problem, law: MaskLaw, k: int, train_risk: float) -> SubsetResults:
    """The results for one k. A fixed supersample has none about the samples, which are then not random."""
    n, values = problem.n, len(problem.mu)
    chance_of_training_set = problem.mu[digits(values, n)].prod(1)
    sample_law = chance_of_training_set[None, :, None] * problem.algorithm

    by_subset, cmi_roots = {}, []
    for rows in itertools.combinations(range(n), k * problem.m):
        with_masks = keep_rows(law, rows, n, 2)
        cmi_by_supersample = information_of(with_masks)
        cmi_roots.append(problem.weights @ formulas.cmi_square_root(cmi_by_supersample, k))
        figures = {
            "cmi": float(problem.weights @ cmi_by_supersample),
            "cmi_total_variation": float(problem.weights @ total_variation(with_masks)),
        }
        if not problem.fixed:
            with_samples = keep_rows(sample_law, rows, n, values)[0]
            figures["input_output"] = float(information_of(with_samples))
            figures["input_output_total_variation"] = float(total_variation(with_samples))
        by_subset[rows] = figures
    by_name = {name: np.array([each[name] for each in by_subset.values()]) for name in figures}
    means = {name: float(each.mean()) for name, each in by_name.items()}

    gaps = {
        "cmi_square_root": np.mean(cmi_roots),
        "cmi_binary_kl": formulas.cmi_binary_kl(train_risk, means["cmi"], k),
        "cmi_fast_rate": formulas.cmi_fast_rate(train_risk, means["cmi"], k),
        "cmi_wasserstein": formulas.cmi_wasserstein(means["cmi_total_variation"]),
    }
    if problem.m == k == 1:
        gaps["cmi_linear"] = formulas.cmi_linear(train_risk, means["cmi"])
    if not problem.fixed:
        distance = means["input_output_total_variation"]
        gaps["input_output_square_root"] = formulas.input_output_square_root(
            by_name["input_output"], k
        ).mean()
        gaps["input_output_kl"] = formulas.input_output_kl(train_risk, means["input_output"], k)
        gaps["input_output_wasserstein"] = formulas.input_output_wasserstein(distance)
    return SubsetResults(by_subset, means, gaps)
