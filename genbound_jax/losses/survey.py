"""A quick look at a few runs' outputs, in 64 bits: can float32 order them, and do they tie?"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.counting.planning import few_tuples
from genbound_jax.counting.source import Source
from genbound_jax.losses.findings import Findings
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.options import Distance
from genbound_jax.losses.similarity import point_among, unit_length
from genbound_jax.support.arrays import is_traced

_RUNS, _ANCHORS, _TARGETS = 8, 32, 1024
# As shares of the size of the products: about 200 times float32's rounding, and 500 times float64's.
_NARROW, _EQUAL = 2e-5, 1e-13
# So many of a run's anchors with a narrow lead mean that rounding would decide about one in a thousand.
_NARROW_SHARE = 0.15
# Fewer ties than this cannot be a large part of any risk that is worth reporting.
_TIED_SHARE = 0.01
# Ties are measured on so many tuples, and noted if they make up this part of the risk.
_TUPLES, _LARGE_PART = 512, 0.1


def _some_halves(
    outputs: Shaped[np.ndarray, "k1 k2 n 2 ..."], codes: Int[np.ndarray, "k1 n 2"] | None, masked: MaskedRuns
) -> Iterator[tuple[Float[np.ndarray, "rows ..."], Int[np.ndarray, " rows"]]]:
    """The finite outputs and the labels of a few halves. Without labels, each row is its own class."""
    rows, runs = np.arange(masked.n), masked.k1 * masked.k2
    for turn, run in enumerate(np.linspace(0, runs - 1, min(runs, _RUNS)).astype(int)):
        supersample, mask = divmod(run, masked.k2)
        columns = masked.masks[supersample, mask] ^ (turn % 2)
        half = outputs[supersample, mask][rows, columns].astype(float)
        labels = rows if codes is None else codes[supersample][rows, columns]
        finite = np.isfinite(half).reshape(masked.n, -1).all(1)
        if finite.sum() > 2:
            yield half[finite], labels[finite]


def _repeated_share(vectors: Float[np.ndarray, "rows d"]) -> float:
    """The share of vectors that equal an earlier one. A random projection tells all others apart."""
    direction = np.random.default_rng(0).normal(size=vectors.shape[1])
    projections = np.einsum("rd,d->r", vectors, direction)
    return 1 - len(np.unique(projections)) / len(vectors)


def _narrow_and_tied(
    anchors: Float[np.ndarray, "anchors d"],
    targets: Float[np.ndarray, "targets d"],
    matches: Bool[np.ndarray, "anchors targets"],
    others: Bool[np.ndarray, "anchors targets"],
    distance: Distance,
) -> tuple[float, float]:
    """The shares of the anchors whose nearest match leads or trails only narrowly, and of tied similarities.

    Rounding is in proportion to the size of the products behind a similarity.
    """
    if distance != "dot":
        point = point_among(targets[None])[0]
        anchors, targets = anchors - point, targets - point
    anchor_squares, target_squares = (anchors**2).sum(1), (targets**2).sum(1)
    similarities = anchors @ targets.T
    if distance == "dot":
        size_in_32_bits = np.sqrt(anchor_squares * np.median(target_squares))
    else:  # Minus half the squared distances, which for unit vectors is the cosine less 1.
        similarities -= (anchor_squares[:, None] + target_squares) / 2
        size_in_32_bits = 1 if distance == "cosine" else anchor_squares
    rounding_here = _EQUAL * (anchor_squares + np.median(target_squares))

    nearest_match = similarities.max(1, where=matches, initial=-np.inf)
    nearest_other = similarities.max(1, where=others, initial=-np.inf)
    lead = abs(nearest_match - nearest_other)
    is_narrow = (lead > rounding_here) & (lead < _NARROW * size_in_32_bits)
    is_tied = np.diff(np.sort(similarities), axis=1) <= rounding_here[:, None]
    return is_narrow.sum() / max(np.isfinite(lead).sum(), 1), is_tied.mean()


def _tie_cause(repeated: float, tied: float, *, is_one_number: bool) -> str | None:
    if is_one_number:
        return "Each embedding is one number, so every cosine is 1 or -1. Use `distance='euclidean'`."
    if repeated > _TIED_SHARE:
        return (
            f"About {repeated:.0%} of the samples have the same output as an earlier one. Either the data "
            "holds duplicates, which you can remove, or the model maps different samples to one point."
        )
    if tied > _TIED_SHARE:
        return "The similarities take few different values, as those of sparse or rounded embeddings do."
    return None


def survey_vectors(
    vectors: Shaped[np.ndarray, "k1 k2 n 2 *views d"],
    codes: Int[np.ndarray, "k1 n 2"] | None,
    distance: Distance,
    masked: MaskedRuns,
) -> tuple[bool, str | None]:
    """The survey of embeddings, or without labels of two views. Traced values cannot be looked at.

    Returns:
        Whether products in float32 would lose the order of the similarities; and if many outputs tie, the
        likely cause and its remedy.
    """
    if is_traced(vectors, codes, masked.masks):
        return False, None
    shares = []
    for half, labels in _some_halves(vectors, codes, masked):
        chosen = np.linspace(0, len(half) - 1, min(len(half), _TARGETS)).astype(int)
        asking = chosen[:: max(len(chosen) // _ANCHORS, 1)]
        matches = labels[asking, None] == labels[chosen]
        others = ~matches
        if codes is not None:
            matches &= asking[:, None] != chosen
        with np.errstate(all="ignore"):
            half = unit_length(half).values if distance == "cosine" else half
            anchors, targets = (half[:, 0], half[:, 1]) if codes is None else (half, half)
            narrow_and_tied = _narrow_and_tied(anchors[asking], targets[chosen], matches, others, distance)
            shares.append((*narrow_and_tied, _repeated_share(targets)))
    if not shares:
        return False, None
    narrow, tied, repeated = np.transpose(shares)
    is_one_number = distance == "cosine" and vectors.shape[-1] == 1
    cause = _tie_cause(repeated.mean(), tied.mean(), is_one_number=is_one_number)
    return bool(max(narrow) > _NARROW_SHARE), cause


def cause_of_tied_scores(scores: Shaped[np.ndarray, "k1 k2 n 2"], masked: MaskedRuns) -> str | None:
    """If many scores tie, a sentence that says so, and the remedy."""
    if is_traced(scores, masked.masks):
        return None
    repeated = [_repeated_share(half[:, None]) for half, _ in _some_halves(scores, None, masked)]
    if not repeated or np.mean(repeated) <= _TIED_SHARE:
        return None
    return (
        f"About {np.mean(repeated):.0%} of the samples have the same score as an earlier one. "
        "Give finer scores, or use the auc_error loss, which counts a tie as half an error."
    )


def note_ties(source: Source, lenient: Source, cause: str, findings: Findings) -> None:
    """Notes if the same loss with every tie counted as right is much lower, on a few tuples."""
    few = few_tuples(source, None, np.random.default_rng(0), _TUPLES)
    with_ties = source.dense(few).sum(dtype=float)
    without_ties = lenient.dense(few).sum(dtype=float)
    if with_ties - without_ties > _LARGE_PART * with_ties:
        part = 1 - without_ties / with_ties
        findings.note("ties", f"About {part:.0%} of the risk comes from ties, which count as errors. {cause}")
