"""The exact terms of the bounds that read only a tuple's losses (Section 4 of the paper)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.core import formulas
from genbound_jax.core.bound import NamedBounds, own_terms
from genbound_jax.core.catalog import CoreTerms
from genbound_jax.core.tables import KINDS, Joint, Tables
from genbound_jax.exact.laws import MaskLaw, information_of, keep_rows, tally, without_rounding_noise
from genbound_jax.exact.problem import Problem, digits
from genbound_jax.support.arrays import ranks


class _Outcomes(NamedTuple):
    """All that can happen to one tuple of rows. A content is the 2m sample values in those rows.

    Attributes:
        law: for each supersample, the probability of the tuple's m mask bits with each hypothesis.
        content_of: the number of each supersample's content.
        mass: the probability of each content with the mask bits and the hypothesis.
        train: the level of the training loss.
        s: the first row's mask bit.
        minus: the level of the loss of the tuple that starts with column 0.
        plus: the same for column 1.
    """

    law: Float[np.ndarray, "supersamples bits hypotheses"]
    content_of: Int[np.ndarray, " supersamples"]
    mass: Float[np.ndarray, "contents bits hypotheses"]
    train: Int[np.ndarray, "contents bits hypotheses"]
    s: Int[np.ndarray, "bits 1"]
    minus: Int[np.ndarray, "contents bits hypotheses"]
    plus: Int[np.ndarray, "contents bits hypotheses"]


def _outcomes(problem: Problem, law: MaskLaw, rows: tuple[int, ...]) -> _Outcomes:
    of_tuple = keep_rows(law, rows, problem.n, 2)
    contents, content_of = np.unique(problem.supersamples[:, rows], axis=0, return_inverse=True)
    content_of = content_of.ravel()
    train = problem.level_table.T[problem.select(contents)]
    test = train[:, ::-1]  # Reversing the order of all masks complements each one.
    s = digits(2, problem.m)[:, :1]
    mass = np.zeros(train.shape)
    np.add.at(mass, content_of, of_tuple * problem.weights[:, None, None])
    return _Outcomes(of_tuple, content_of, mass, train, s, np.where(s, test, train), np.where(s, train, test))


def _all_losses_information(outcomes: _Outcomes) -> float:
    """I(all 2^m losses; all m mask bits), of Theorem 4.1."""
    contents, bit_patterns, _ = outcomes.train.shape
    all_losses = outcomes.train.swapaxes(1, 2).reshape(-1, bit_patterns)
    distinct, pattern_of = np.unique(all_losses, axis=0, return_inverse=True)
    cells = pattern_of.reshape(contents, 1, -1) * bit_patterns + np.arange(bit_patterns)[:, None]
    return float(information_of(tally(cells, outcomes.mass, (len(distinct), bit_patterns))))


def _ranks_in_each_row(values: Int[np.ndarray, "rows columns"]) -> Int[np.ndarray, "rows columns"]:
    order = values.argsort(1)
    ordered = np.take_along_axis(values, order, 1)
    is_new = np.diff(ordered, prepend=ordered[:, :1]) != 0
    result = np.empty_like(order)
    np.put_along_axis(result, order, is_new.cumsum(1), 1)
    return result


def _information_given_supersample(
    outcomes: _Outcomes, variable: Int[np.ndarray, "contents bits hypotheses"]
) -> Float[np.ndarray, " supersamples"]:
    """I(variable; s) within each supersample."""
    # One content has few of the variable's values. Numbering them anew keeps the tables small.
    codes = _ranks_in_each_row(variable.reshape(len(variable), -1)).reshape(variable.shape)
    values = codes.max() + 1
    supersamples = len(outcomes.law)
    cell_in_table = outcomes.s * values + codes[outcomes.content_of]
    cells = cell_in_table * supersamples + np.arange(supersamples)[:, None, None]
    joint = Joint(tally(cells, outcomes.law, (2, values, supersamples)))
    return without_rounding_noise(joint.information)


def _conditional_terms(problem: Problem, outcomes: _Outcomes) -> dict[str, float]:
    """The means over supersamples of the terms within each."""
    levels, minus, plus = problem.levels, outcomes.minus, outcomes.plus
    difference = ranks(np.round(levels[plus] - levels[minus], 12))
    pair = minus * len(levels) + plus
    informations = {
        kind: _information_given_supersample(outcomes, variable)
        for kind, variable in zip(KINDS, (difference, pair, minus, plus), strict=True)
    }
    terms = CoreTerms.of_informations(**informations)._asdict()
    terms["single_loss"] = formulas.single_loss(informations["minus"], informations["plus"])
    return {f"conditional_{name}": problem.weights @ values for name, values in terms.items()}


def tuple_terms(
    problem: Problem, law: MaskLaw, rows: tuple[int, ...], bounds: NamedBounds
) -> tuple[dict[str, float], Tables]:
    """One ordered tuple's risks and terms by name, and its table of probabilities over all supersamples."""
    outcomes = _outcomes(problem, law, rows)
    size = len(problem.levels)
    cells = (outcomes.s * size + outcomes.minus) * size + outcomes.plus
    tables = Tables(tally(cells, outcomes.mass, (2, size, size)), problem.levels)

    terms = CoreTerms.of(tables)._asdict()
    terms |= own_terms(bounds, tables)
    terms |= {"train": tables.loss_sum(0), "test": tables.loss_sum(1)}
    terms["all_losses"] = _all_losses_information(outcomes)
    terms |= _conditional_terms(problem, outcomes)
    return {name: float(value) for name, value in terms.items()}, tables


def mean_square_risk(problem: Problem, law: MaskLaw, tuples: list[tuple[int, ...]]) -> float:
    """The expected square of the training risk, which Theorem 4.7 needs."""
    base = len(problem.mu)
    training_sets = digits(base, problem.n)
    place_values = base ** np.arange(problem.m)[::-1]
    losses = problem.levels[problem.level_table.T]
    risks = np.sum([losses[training_sets[:, rows] @ place_values] for rows in tuples], 0) / len(tuples)
    of_each_run = risks[problem.select(problem.supersamples)]
    return float(problem.weights @ (law * of_each_run**2).sum((1, 2)))
