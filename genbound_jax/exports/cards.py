"""What the page shows of single samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from genbound_jax.exports.results import SHOWN_SAMPLES, RowSamples, Sample
from genbound_jax.report import Report, RowShares
from genbound_jax.report.per_sample import FALSE_DISCOVERY_RATE, Samples

_PASSING = f"q \N{LESS-THAN OR EQUAL TO} {FALSE_DISCOVERY_RATE}"
_MOST_LISTED = 100


class Card(NamedTuple):
    """A sample, or in a report from before single samples were scored, a row."""

    samples: list[Sample]
    headline: str
    details: list[str]
    is_flagged: bool = False


def _row_cards(rows: RowShares, described: Sequence[RowSamples]) -> list[Card]:
    samples = {(entry["supersample"], entry["row"]): entry["samples"] for entry in described}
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
        details.append(f"p = {samples.p_value[place]:.2g}, q = {samples.q_value[place]:.2g}")
        is_flagged = bool(samples.q_value[place] <= FALSE_DISCOVERY_RATE)
    details.append(f"{samples.information[place]:.3f} nats, {samples.runs[place]} runs")
    return Card([sample], f"memorisation {samples.memorisation[place]:.3g}", details, is_flagged)


def cards(report: Report, described: Sequence[RowSamples]) -> list[Card]:
    """The most memorised samples. They have labels and pictures only where the results describe them."""
    if report.samples is None:
        return _row_cards(report.rows, described) if report.rows else []
    known = {sample["index"]: sample for entry in described for sample in entry["samples"]}
    top = report.samples.most_memorised(SHOWN_SAMPLES)
    return [
        _sample_card(top, place, known.get(index, Sample(index=index, label="")))
        for place, index in enumerate(top.index.tolist())
        if top.memorisation[place] > 0
    ]


def sample_verdict(report: Report) -> str:
    """How many samples are memorised beyond chance, and how many were never examined."""
    samples = report.samples
    if samples is None or samples.q_value is None:
        return "This report was stored without tests of single samples, so its ranking may be chance."
    flagged = len(samples.flagged())
    count = f"{flagged:,}" if flagged else "None"
    verb = "are" if flagged > 1 else "is"
    found = f"{count} of the {len(samples):,} examined samples {verb} memorised beyond chance ({_PASSING})."
    if report.unexamined is None or report.pool_size is None:
        return found
    if report.unexamined == 0:
        return f"{found} Every sample of the pool was examined."
    return f"{found} {report.unexamined:,} of the pool's {report.pool_size:,} samples were never examined."


def flagged_list(report: Report) -> str:
    """The positions of the samples that pass, the most memorised first."""
    if report.samples is None or report.samples.q_value is None:
        return ""
    indices = report.samples.flagged().index.tolist()
    named = ", ".join(f"#{index}" for index in indices[:_MOST_LISTED])
    others = len(indices) - _MOST_LISTED
    return f"{named}, and {others:,} more in the CSV file of samples" if others > 0 else named
