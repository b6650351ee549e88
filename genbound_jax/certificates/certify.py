"""`certify`: one model's losses on held-out samples in, a confidence bound on its risk out."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from genbound_jax import devices
from genbound_jax.certificates.certificate import Certificate
from genbound_jax.certificates.confidence import two_sided
from genbound_jax.certificates.evidence import Evidence, HeldOut, gather
from genbound_jax.losses.describe import TupleLosses, Weighted
from genbound_jax.losses.masked_runs import OneModel
from genbound_jax.plugin.point import checked_losses
from genbound_jax.reading.grouping import group_numbers
from genbound_jax.support.arrays import ArrayInput, as_array, check_count


def _check_confidence(confidence: object) -> None:
    if not isinstance(confidence, numbers.Real) or not 0.5 <= float(confidence) < 1:
        raise ValueError(
            f"`confidence` must be at least 0.5 and below 1, such as 0.95, but is {confidence!r:.60}."
        )


def _check_same_samples(losses: TupleLosses, against: TupleLosses) -> None:
    remedy = "Give both models' outputs on the same samples, in the same order."
    if losses.samples != against.samples:
        raise ValueError(
            f"One model has {losses.samples:,} samples and the other {against.samples:,}. {remedy}"
        )
    if losses.labels is None or against.labels is None:
        return
    if not np.array_equal(as_array(losses.labels, "labels"), as_array(against.labels, "labels")):
        raise ValueError(f"The two models have different labels. {remedy}")


def _check_same_loss(models: Sequence[TupleLosses], parts: Sequence[Sequence[Weighted]]) -> None:
    def outline(own_parts: Sequence[Weighted]) -> list[tuple[float, int, float, float]]:
        return [(weight, each.m, each.loss_range.low, each.loss_range.high) for weight, each in own_parts]

    named = {model.builtin.name for model in models if model.builtin}
    if len(named) > 1 or outline(parts[0]) != outline(parts[-1]):
        raise ValueError(
            f"Two models must be compared by one loss, with one m and one range, but {models[0].name} and "
            f"{models[-1].name} differ in one of those. Give both the same."
        )


def _check_not_leave_one_out(parts: Sequence[Weighted]) -> None:
    if any(source.by_first_row for _, source in parts):
        raise ValueError(
            "With all other samples as each query's gallery, every loss depends on every sample, so nothing "
            "can be certified. Give `m`, a query and its gallery, far below the number of samples. If the "
            "gallery is a fixed part of your model, certify each query's own loss against it with "
            "`stored_losses`."
        )


def _two_classes(losses: TupleLosses) -> Bool[np.ndarray, " n"] | None:
    """Each sample's class, if the loss is 1 - AUC over all pairs of two classes."""
    if losses.builtin is None or losses.builtin.name != "auc_error" or losses.where is not None:
        return None
    classes, codes = np.unique(as_array(losses.labels, "labels"), return_inverse=True)
    return codes.ravel() == 1 if len(classes) == 2 else None


def _bounds(evidence: Evidence, delta: float) -> tuple[float, float, float, float]:
    """The mean loss, its upper bound and both ends of its interval, on the scale of [0, 1]."""
    arguments = evidence.tally.losses, evidence.effective_samples, delta
    upper = evidence.upper_bound(*arguments)
    return evidence.tally.losses.mean, upper, *two_sided(evidence.upper_bound, *arguments)


def certify(
    losses: TupleLosses,
    *,
    against: TupleLosses | None = None,
    confidence: float = 0.95,
    groups: ArrayInput | None = None,
    seed: int = 0,
) -> Certificate:
    """Bounds the risk of one trained model, from its outputs on samples that it has never seen.

    The model, the loss and any threshold must be fixed before these samples are looked at. The bound allows
    for tuples that share samples. It counts all tuples if that is quick, and else random rounds of them.

    Args:
        losses: from `tuple_losses`, `stored_losses` or `mixture`, with outputs of shape (n, ...) and labels
            of shape (n,). A loss with a threshold needs `thresholds`.
        against: the same loss for a second model, on the same samples. Every figure is then for the first
            model's risk less the second's, so an upper bound below 0 shows that the first is better.
        confidence: the probability with which the bounds hold. To choose among M models on these samples,
            use 1 - 0.05 / M for each.
        groups: shape (n,); the patient, speaker or other group of each sample. The groups must be
            independent, and the samples within one need not be.
        seed: for the rounds, where tuples are too many to count. Choose it without looking at the result.

    Returns:
        A `Certificate`, which prints what it guarantees.

    >>> import genbound_jax as gb
    >>> labels = np.arange(600) % 3
    >>> embeddings = np.eye(3)[labels] + 0.3 * np.random.default_rng(0).normal(size=(600, 3))
    >>> found = certify(gb.tuple_losses("pair", embeddings, labels, thresholds=0.5))
    >>> found.effective_samples, found.risk < found.upper < found.risk + 0.05
    (300, True)
    """
    devices.check_untraced("certify")
    _check_confidence(confidence)
    check_count("The seed", seed, 0)
    models = list(map(checked_losses, [losses] if against is None else [losses, against]))
    if against is not None:
        _check_same_samples(losses, against)
    n = losses.samples
    units = np.arange(n) if groups is None else group_numbers(groups, n)
    held_out = HeldOut(units, _two_classes(losses))

    one_model = OneModel(n)
    parts = [model.bind(one_model) for model in models]
    _check_same_loss(models, parts)
    _check_not_leave_one_out(parts[0])
    sources_of_parts = [[source for _, source in alike] for alike in zip(*parts, strict=True)]
    evidence = [gather(sources, held_out, seed) for sources in sources_of_parts]

    # Each part of a mixture may fail with an equal share of the probability.
    delta = (1 - confidence) / len(evidence)
    weights = np.array([weight for weight, _ in parts[0]])
    on_unit_scale = weights @ np.array([_bounds(each, delta) for each in evidence])
    loss_range = parts[0][0].source.loss_range
    if against is None:
        in_units = loss_range.low + loss_range.span * on_unit_scale
    else:
        in_units = loss_range.span * (2 * on_unit_scale - 1)
    risk, upper, *interval = in_units.tolist()

    notes = list(map(str, one_model.notes))
    if any(np.any(source.diverged) for sources in sources_of_parts for source in sources):
        notes.append("Some outputs are not finite. Every tuple with such an output counts as the worst loss.")
    return Certificate(
        risk=risk,
        upper=upper,
        interval=(interval[0], interval[1]),
        effective_samples=min(each.effective_samples for each in evidence),
        confidence=float(confidence),
        loss=losses.name,
        loss_range=(loss_range.low, loss_range.high),
        clipped=loss_range.clip,
        m=max(source.m for _, source in parts[0]),
        n=n,
        groups=None if groups is None else int(units.max()) + 1,
        tuples=sum(each.tally.tuples for each in evidence),
        sampled=any(each.sampled for each in evidence),
        method=" and ".join(dict.fromkeys(each.upper_bound.__name__ for each in evidence)),
        is_difference=against is not None,
        at_these_labels=any(each.at_these_labels for each in evidence),
        notes=tuple(notes),
    )
