"""One self-contained HTML page of results."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from genbound_jax.core.catalog import CORE
from genbound_jax.exports.figures import masks_figure, render
from genbound_jax.exports.findings import findings, learner_pairs, p_text
from genbound_jax.exports.results import SHOWN_SAMPLES, Results, RowSamples, Sample
from genbound_jax.report import Report, RowShares, series


class _Card(NamedTuple):
    """A sample, or in a report from before single samples were scored, a row."""

    samples: list[Sample]
    figure: str
    details: str


class _Section(NamedTuple):
    name: str
    notes: Sequence[str]
    cards: list[_Card]


def _row_cards(rows: RowShares, described: Sequence[RowSamples]) -> list[_Card]:
    samples = {(entry["supersample"], entry["row"]): entry["samples"] for entry in described}
    information = rows.information * rows.information.size
    return [
        _Card(
            samples.get(place, []), f"{information[place]:.3f} nats", "supersample {}, row {}".format(*place)
        )
        for place in rows.most_memorised(SHOWN_SAMPLES)
        if information[place] > 0
    ]


def _cards(report: Report, described: Sequence[RowSamples]) -> list[_Card]:
    if report.samples is None:
        return _row_cards(report.rows, described) if report.rows else []
    known = {sample["index"]: sample for entry in described for sample in entry["samples"]}
    top, cards = report.samples.most_memorised(SHOWN_SAMPLES), []
    for place, index in enumerate(top.index.tolist()):
        if top.memorisation[place] > 0:
            sample = known.get(index, Sample(index=index, label=""))
            details = f"{top.information[place]:.3f} nats, {top.runs[place]} runs"
            cards.append(_Card([sample], f"memorisation {top.memorisation[place]:.2f}", details))
    return cards


def _inline(figure: Figure) -> str:
    return base64.b64encode(render(figure, "png")).decode()


def page(results: Results, figure: Figure) -> str:
    """The page. Every value is escaped, and its policy forbids scripts and network requests."""
    reports, last = results.reports, series.last_epochs(results.reports)
    described = dict(zip(map(id, reports), results.samples, strict=False))
    sections = [
        _Section(series.cell_name(report, last), report.notes, _cards(report, described.get(id(report), ())))
        for report in last
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"p_text": p_text, "bound_title": series.bound_title}
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    learner = series.learner_labeller(reports)
    return template.render(
        results=results,
        subject=results.config.get("task") or (None if series.varies(reports, "name") else reports[0].name),
        findings=findings(reports),
        figure=_inline(figure),
        masks_figure=last[-1].by_masks and _inline(masks_figure(last[-1])),
        names=series.bound_names(reports),
        learner=learner if any(map(learner, reports)) else None,
        epochs=series.varies(reports, "epoch"),
        pairs=learner_pairs(reports),
        compared=[name for name in series.bound_names(reports) if name in CORE],
        cells=sections,
    )
