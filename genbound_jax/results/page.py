"""One self-contained HTML page of results."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
from matplotlib.figure import Figure

from genbound_jax.report import Report
from genbound_jax.results import text
from genbound_jax.results.figures import render
from genbound_jax.storage.results import SHOWN_ROWS, Results


def _memorised(report: Report, described: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if report.rows is None:
        return []
    samples = {(entry["supersample"], entry["row"]): entry["samples"] for entry in described}
    information, gap = report.rows.information, report.rows.gap
    return [
        {
            "supersample": place[0],
            "row": place[1],
            "information": information[place] * information.size,
            "gap": gap[place] * gap.size,
            "samples": samples.get(place, []),
        }
        for place in report.rows.most_memorised(SHOWN_ROWS)
        if information[place] > 0
    ]


def page(results: Results, figure: Figure) -> str:
    """The page. Every value is escaped, and its policy forbids scripts and network requests."""
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    reports, epochs = results.reports, text.shows_epochs(results.reports)
    last = max(report.epoch or 0 for report in reports)
    described = [*results.samples, *[()] * len(reports)]
    return (
        jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        .from_string(template)
        .render(
            results=results,
            figure=base64.b64encode(render(figure, "png")).decode(),
            names=text.bound_names(reports),
            epochs=epochs,
            cells=[
                {
                    "name": text.cell_name(report, epochs),
                    "notes": report.notes,
                    "rows": _memorised(report, samples),
                }
                for report, samples in zip(reports, described, strict=False)
                if (report.epoch or 0) == last
            ],
        )
    )
