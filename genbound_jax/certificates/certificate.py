"""The result of `certify`, and the sentences that say what it guarantees."""

from __future__ import annotations

import dataclasses
import math
import textwrap

from genbound_jax.report import Note
from genbound_jax.report.tabular import CAUTION

_DIGITS = 4
_WIDTH = 100
_CONDITION = "This holds only if these samples were not used to train or to choose {}."


def _rounded_up(value: float) -> str:
    """A printed bound must still be one."""
    return f"{math.ceil(round(value * 10**_DIGITS, 6)) / 10**_DIGITS:.{_DIGITS}f}"


def _rounded_down(value: float) -> str:
    return f"{math.floor(round(value * 10**_DIGITS, 6)) / 10**_DIGITS:.{_DIGITS}f}"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH)


def _interval(ends: tuple[float, float]) -> str:
    return f"[{_rounded_down(ends[0])}, {_rounded_up(ends[1])}]"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Certificate:
    """Confidence bounds on the risk of one trained model, or on the difference between the risks of two.

    Attributes:
        risk: the mean loss on the held-out samples, in the units of the loss.
        upper: a bound that lies above the true risk with probability at least `confidence`.
        interval: a two-sided confidence interval for the true risk, at the same confidence.
        approximate_interval: the usual large-sample interval, which for the AUC is DeLong's. It is narrower,
            and guarantees nothing. It is None if the losses show no variance.
        effective_samples: the number of independent samples that the tuples are worth.
        confidence: the probability with which `upper`, or `interval`, holds.
        loss: the name of the loss.
        outputs: how the outputs were read, such as "logits". It is None for stored losses and your own loss.
        loss_range: the least and the largest loss.
        clipped: whether losses outside that range were moved to its ends.
        m: the number of samples in a tuple.
        n: the number of held-out samples.
        groups: the number of groups that they came in, if they did.
        tuples: the number of tuples that were counted.
        sampled: whether those were random rounds of disjoint tuples, and not all tuples.
        method: the name of the confidence bound.
        is_difference: whether all figures are for the first model's risk less the second's.
        at_these_labels: whether the risk is that of tuples with the same mix of labels as these.
        notes: anything else that a reader should know. Each has a `kind` and a `severity`, as in a report.

    >>> import numpy as np, genbound_jax as gb
    >>> found = gb.certify(gb.stored_losses(np.zeros(100, bool)))
    >>> found.risk, round(found.upper, 4), found.method
    (0.0, 0.0295, 'clopper_pearson')
    """

    risk: float
    upper: float
    interval: tuple[float, float]
    approximate_interval: tuple[float, float] | None
    effective_samples: float
    confidence: float
    loss: str
    outputs: str | None
    loss_range: tuple[float, float]
    clipped: bool
    m: int
    n: int
    groups: int | None
    tuples: int
    sampled: bool
    method: str
    is_difference: bool
    at_these_labels: bool
    notes: tuple[Note, ...]

    def _guarantee(self) -> str:
        claim = "the first model's risk less the second's" if self.is_difference else "the model's risk"
        population = "new groups of these sizes" if self.groups else "new samples"
        scope = " from the same distribution"
        if self.at_these_labels:
            scope += ", with the same mix of labels as these tuples,"
        return (
            f"With {100 * self.confidence:g}% confidence, {claim} on {population}{scope} is at most "
            f"{_rounded_up(self.upper)}."
        )

    def _title(self) -> str:
        low, high = self.loss_range
        clipping = f" clipped to [{low:g}, {high:g}]" if self.clipped else ""
        groups = f" in {self.groups:,} groups" if self.groups else ""
        tuples = f"{self.tuples:,} sampled tuples" if self.sampled else f"{self.tuples:,} tuples"
        return f"{self.loss} loss{clipping}, m = {self.m}: {self.n:,} held-out samples{groups}, {tuples}"

    def _figures(self) -> dict[str, str]:
        level = f"{100 * self.confidence:g}%"
        figures = {
            "measured difference" if self.is_difference else "measured risk": f"{self.risk:.{_DIGITS}f}",
            f"{level} upper bound": _rounded_up(self.upper),
            f"{level} interval": _interval(self.interval),
        }
        if self.approximate_interval:
            figures["approximate interval"] = (
                f"{_interval(self.approximate_interval)}, for large samples; no guarantee"
            )
        figures["effective samples"] = f"{self.effective_samples:,.0f}"
        if self.outputs:
            figures["outputs read as"] = self.outputs
        return figures

    def __repr__(self) -> str:
        condition = _CONDITION.format("either model" if self.is_difference else "the model")
        serious = [f"Note: {note}" for note in self.notes if note.is_serious]
        above = [CAUTION, *serious] if serious else []
        below = [
            self._guarantee(),
            condition,
            *(f"Note: {note}" for note in self.notes if not note.is_serious),
        ]
        lines = [f"{name:21}{figure}" for name, figure in self._figures().items()]
        return "\n".join([self._title(), *map(_wrapped, above), *lines, *map(_wrapped, below)])
