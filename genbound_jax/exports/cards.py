"""What the page shows of single samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from genbound_jax.exports.results import Sample, worth_showing
from genbound_jax.report import Report
from genbound_jax.report.per_sample import FALSE_DISCOVERY_RATE, Samples


class Card(NamedTuple):
    """A sample with its scores. Reports from before single samples were scored have none."""

    sample: Sample
    memorisation: float | None = None
    details: Sequence[str] = ()
    is_flagged: bool = False


def _card(samples: Samples, place: int, sample: Sample) -> Card:
    details, is_flagged = [], False
    if samples.train_loss is not None and samples.test_loss is not None:
        details.append(f"training loss {samples.train_loss[place]:.3g}")
        details.append(f"held-out loss {samples.test_loss[place]:.3g}")
    if samples.q_value is not None:
        details.append(f"q = {samples.q_value[place]:.2g}, {samples.runs[place]} runs")
        is_flagged = bool(samples.q_value[place] <= FALSE_DISCOVERY_RATE)
    return Card(sample, float(samples.memorisation[place]), details, is_flagged)


def cards(report: Report, described: Sequence[Sample]) -> list[Card]:
    """The samples that are worth showing. They have names, labels and pictures only if those were stored."""
    samples = report.samples
    if samples is None:
        return [Card(sample) for sample in described]
    texts = samples.descriptions or {}
    known = {sample["index"]: sample for sample in described}
    places = {index: place for place, index in enumerate(samples.index.tolist())}
    return [
        _card(samples, places[index], known.get(index, Sample(index=index, label=texts.get(index, ""))))
        for index in worth_showing(samples)
    ]
