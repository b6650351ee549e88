"""What the page shows of single samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from genbound_jax.exports.results import SHOWN_SAMPLES, Sample
from genbound_jax.report import Report, RowShares
from genbound_jax.report.per_sample import FALSE_DISCOVERY_RATE, Samples

_MOST_LISTED = 100


class Card(NamedTuple):
    """A sample, or in a report from before single samples were scored, a row."""

    samples: list[Sample]
    headline: str
    details: list[str]
    is_flagged: bool = False


def _row_cards(rows: RowShares, described: Sequence[Sample]) -> list[Card]:
    samples: dict[tuple[int, ...], list[Sample]] = {}
    for sample in described:
        samples.setdefault(tuple(sample.get("row", ())), []).append(sample)
    nats = rows.information * rows.information.size
    places = [place for place in rows.most_memorised(SHOWN_SAMPLES) if nats[place] > 0]
    return [
        Card(samples.get(place, []), f"{nats[place]:.3f} nats", ["supersample {}, row {}".format(*place)])
        for place in places
    ]


def _sample_card(samples: Samples, place: int, sample: Sample) -> Card:
    details, is_flagged = [], False
    if samples.train_loss is not None and samples.test_loss is not None:
        details.append(f"training loss {samples.train_loss[place]:.3g}")
        details.append(f"held-out loss {samples.test_loss[place]:.3g}")
    if samples.p_value is not None and samples.q_value is not None:
        # The mirror statistic's q-values do not come from the p-values.
        p_value = "" if samples.method == "mirror" else f"p = {samples.p_value[place]:.2g}, "
        details.append(f"{p_value}q = {samples.q_value[place]:.2g}")
        is_flagged = bool(samples.q_value[place] <= FALSE_DISCOVERY_RATE)
    details.append(f"{samples.information[place]:.3f} nats, {samples.runs[place]} runs")
    return Card([sample], f"memorisation {samples.memorisation[place]:.3g}", details, is_flagged)


def cards(report: Report, described: Sequence[Sample]) -> list[Card]:
    """The most memorised samples. They have labels and pictures only where the results describe them."""
    if report.samples is None:
        return _row_cards(report.rows, described) if report.rows else []
    texts = report.samples.descriptions or {}
    known = {sample["index"]: sample for sample in described}
    top = report.samples.most_memorised(SHOWN_SAMPLES)
    return [
        _sample_card(top, place, known.get(index, Sample(index=index, label=texts.get(index, ""))))
        for place, index in enumerate(top.index.tolist())
        if top.memorisation[place] > 0
    ]


def flagged_list(report: Report) -> str:
    """The positions of the samples that pass, the most memorised first."""
    if report.samples is None or report.samples.q_value is None:
        return ""
    indices = report.samples.flagged().index.tolist()
    named = ", ".join(f"#{index}" for index in indices[:_MOST_LISTED])
    others = len(indices) - _MOST_LISTED
    return f"{named}, and {others:,} more in the CSV file of samples" if others > 0 else named
