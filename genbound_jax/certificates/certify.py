"""`certify`: one model's losses on held-out samples in, a confidence bound on its risk out."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import Int

from genbound_jax import devices
from genbound_jax.certificates.caveats import groups_note, notes_of
from genbound_jax.certificates.certificate import Certificate
from genbound_jax.certificates.confidence import approximate_margin, two_sided
from genbound_jax.certificates.evidence import Evidence, HeldOut, gather
from genbound_jax.losses.masked_runs import OneModel
from genbound_jax.losses.recipe import BoundLoss, TupleLosses, Weighted
from genbound_jax.plugin.point import checked_losses
from genbound_jax.reading.alignment import are_in_one_order
from genbound_jax.reading.labels import group_numbers
from genbound_jax.support.arrays import ArrayInput, as_array, check_count


def _check_confidence(confidence: object) -> None:
    if not isinstance(confidence, numbers.Real) or not 0.5 <= float(confidence) < 1:
        raise ValueError(
            f"`confidence` must be at least 0.5 and below 1, such as 0.95, but is {confidence!r:.60}."
        )


def _check_comparable(losses: TupleLosses, against: TupleLosses) -> None:
    remedy = "Give both models' outputs on the same samples, in the same order."
    if losses.samples != against.samples:
        raise ValueError(
            f"One model has {losses.samples:,} samples and the other {against.samples:,}. {remedy}"
        )
    if not are_in_one_order(losses.index, against.index):
        raise ValueError(
            f"The indexes of the two models' outputs differ. {remedy} `.loc[first.index]` puts them so."
        )
    if differences := losses.differences(against):
        raise ValueError(
            f"Two models must be compared by one loss, but theirs differ in {', '.join(differences)}. "
            "Give both the same."
        )
    for (_, part), (_, other_part) in zip(losses.parts, against.parts, strict=True):
        _check_comparable(part, other_part)
    if losses.labels is None or against.labels is None:
        return
    first, second = (as_array(model.labels, "labels").ravel() for model in (losses, against))
    if not np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f"):
        raise ValueError(f"The two models have different labels. {remedy}")


def _check_same_tuples(first: BoundLoss, second: BoundLoss) -> None:
    """One name can stand for two losses, as "auc_error" does for one score and for one a class."""

    def outline(loss: BoundLoss) -> list[tuple[float, int]]:
        return [(weight, source.m) for weight, source in loss.parts]

    if outline(first) != outline(second):
        raise ValueError(
            "Two models must be compared by one loss, but their outputs give it different tuples. Give both "
            "the same kind of output."
        )


def _check_not_leave_one_out(parts: Sequence[Weighted]) -> None:
    if any(source.by_first_row for _, source in parts):
        raise ValueError(
            "With all other samples as each query's gallery, every loss depends on every sample, so nothing "
            "can be certified. Give `m`, a query and its gallery, far below the number of samples. If the "
            "gallery is a fixed part of your model, certify each query's own loss against it with "
            "`stored_losses`."
        )


def _held_out(losses: TupleLosses, bound: BoundLoss, units: Int[np.ndarray, " n"]) -> HeldOut:
    """The samples, with each one's class if the loss is 1 - AUC over all pairs of two classes."""
    if losses.loss != "auc_error" or losses.where is not None or len(bound.parts) > 1:
        return HeldOut(units, None)
    classes, codes = np.unique(as_array(losses.labels, "labels"), return_inverse=True)
    if len(classes) != 2:
        return HeldOut(units, None)
    return HeldOut(units, codes.ravel() == 1, has_only_two_classes=classes.dtype == bool)


def _how_read(bound: Sequence[BoundLoss]) -> str | None:
    readings = list(dict.fromkeys(loss.outputs for loss in bound))
    return readings[0] if len(readings) == 1 else f"{readings[0]}, against {readings[1]}"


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
    groups: ArrayInput | Literal[False] | None = None,
    seed: int = 0,
) -> Certificate:
    """Bounds the risk of one trained model, from its outputs on samples that it has never seen.

    The model, the loss and any threshold must be fixed before these samples are looked at. The bound allows
    for tuples that share samples. It counts all tuples if that is quick, and else random rounds of them.

    The bound follows from the kind of loss, and never from the losses that were seen. A loss counts as 0/1
    only if its values are booleans, so return booleans where you can. It then gets `clopper_pearson` for
    single samples, and `binomial_shortfall` for all tuples or a two-class AUC. Tuples that labels choose,
    and those of grouped samples, get `chernoff`. Other losses, and differences, get `betting`.

    The sample may lack a rare grade, so a certificate of "auc_error" is for the classes that the sample has,
    unless the labels are booleans. Copies of samples show only in outputs that are real numbers, and get
    only a routine note if the model can give different samples equal outputs, as a few trees do.

    Args:
        losses: from `tuple_losses`, `stored_losses` or `mixture`, with outputs of shape (n, ...) and labels
            of shape (n,). A loss with a threshold needs `thresholds`.
        against: the same loss, with the same options, for a second model on the same samples. Every figure is
            then for the first model's risk less the second's, so an upper bound below 0 shows that the first
            is better.
        confidence: the probability with which the bounds hold. To choose among M models on these samples,
            use 1 - 0.05 / M for each.
        groups: shape (n,); the patient, speaker or other group of each sample. The groups must be
            independent, and the samples within one need not be. A Series is aligned with the index of
            the labels or outputs. False says that the samples are independent, whatever that index suggests.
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
        _check_comparable(losses, against)
    n = losses.samples
    index = next((model.index for model in models if model.index is not None), None)
    numbered = None if groups is None or groups is False else group_numbers(groups, n, index)
    group_count = None if numbered is None else int(numbered.max()) + 1

    bound = [model.bound_to(OneModel(n)) for model in models]
    parts = bound[0].parts
    _check_same_tuples(bound[0], bound[-1])
    _check_not_leave_one_out(parts)
    held_out = _held_out(losses, bound[0], np.arange(n) if numbered is None else numbered)
    alike_parts = zip(*(loss.parts for loss in bound), strict=True)
    evidence = [gather([source for _, source in alike], held_out, seed) for alike in alike_parts]

    # Each part of a mixture may fail with an equal share of the probability.
    delta = (1 - confidence) / len(evidence)
    weights = np.array([weight for weight, _ in parts])
    loss_range = parts[0].source.loss_range
    low, high = (loss_range.low, loss_range.high) if against is None else (-loss_range.span, loss_range.span)
    on_unit_scale = weights @ np.array([_bounds(each, delta) for each in evidence])
    risk, upper, *interval = (low + (high - low) * on_unit_scale).tolist()

    approximate = None
    influences = [each.tally.influence for each in evidence]
    if margin := approximate_margin(weights, influences, confidence, group_count):
        approximate = max(risk - (high - low) * margin, low), min(risk + (high - low) * margin, high)
    clipped_share = float(weights @ [each.tally.clipped for each in evidence])
    notes = notes_of(models, bound, clipped_share, numbered)
    if groups is None and (hint := groups_note(losses)):
        notes += (hint,)
    return Certificate(
        risk=risk,
        upper=upper,
        interval=(interval[0], interval[1]),
        approximate_interval=approximate,
        effective_samples=min(each.effective_samples for each in evidence),
        confidence=float(confidence),
        loss=losses.name,
        outputs=_how_read(bound),
        loss_range=(loss_range.low, loss_range.high),
        clipped=loss_range.clip,
        m=max(source.m for _, source in parts),
        n=n,
        groups=group_count,
        tuples=sum(each.tally.tuples for each in evidence),
        sampled=any(each.tally.sampled for each in evidence),
        method=" and ".join(dict.fromkeys(each.upper_bound.__name__ for each in evidence)),
        is_difference=against is not None,
        at_these_labels=any(each.at_these_labels for each in evidence),
        notes=notes,
    )
