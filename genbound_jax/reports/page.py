"""One self-contained HTML page of results."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from genbound_jax import series
from genbound_jax.core.catalog import CORE
from genbound_jax.report import Report
from genbound_jax.reports.figures import masks_figure, render
from genbound_jax.reports.findings import findings, learner_pairs, p_text
from genbound_jax.reports.results import SHOWN_ROWS, Results, RowSamples, Sample


class _Row(NamedTuple):
    supersample: int
    row: int
    information: float
    gap: float
    samples: list[Sample]


class _Section(NamedTuple):
    name: str
    notes: Sequence[str]
    rows: list[_Row]


def _memorised(report: Report, described: Sequence[RowSamples]) -> list[_Row]:
    if report.rows is None:
        return []
    samples = {(entry["supersample"], entry["row"]): entry["samples"] for entry in described}
    information = report.rows.information * report.rows.information.size
    gap = report.rows.gap * report.rows.gap.size
    places = [place for place in report.rows.most_memorised(SHOWN_ROWS) if information[place] > 0]
    return [_Row(*place, information[place], gap[place], samples.get(place, [])) for place in places]


def _inline(figure: Figure) -> str:
    return base64.b64encode(render(figure, "png")).decode()


def page(results: Results, figure: Figure) -> str:
    """The page. Every value is escaped, and its policy forbids scripts and network requests."""
    reports, last = results.reports, series.last_epochs(results.reports)
    described = dict(zip(map(id, reports), results.samples, strict=False))
    sections = [
        _Section(
            series.cell_name(report, last), report.notes, _memorised(report, described.get(id(report), ()))
        )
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
