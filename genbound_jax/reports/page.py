"""One self-contained HTML page of results."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from genbound_jax.report import Report
from genbound_jax.reports import text
from genbound_jax.reports.figures import render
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


def page(results: Results, figure: Figure) -> str:
    """The page. Every value is escaped, and its policy forbids scripts and network requests."""
    reports, epochs = results.reports, text.shows_epochs(results.reports)
    last = max(report.epoch or 0 for report in reports)
    described = dict(enumerate(results.samples))
    sections = [
        _Section(text.cell_name(report, epochs), report.notes, _memorised(report, described.get(place, ())))
        for place, report in enumerate(reports)
        if (report.epoch or 0) == last
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    picture = base64.b64encode(render(figure, "png")).decode()
    return template.render(
        results=results, figure=picture, names=text.bound_names(reports), epochs=epochs, cells=sections
    )
