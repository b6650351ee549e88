"""One self-contained HTML page of results."""

from __future__ import annotations

import base64
from importlib import resources

import jinja2

from genbound_jax.exports import captions, cards
from genbound_jax.exports.differences import COMPARED
from genbound_jax.exports.digits import full_number, p_text
from genbound_jax.exports.figures import masks_picture
from genbound_jax.exports.findings import conclusions
from genbound_jax.exports.privacy import without_folders
from genbound_jax.exports.results import Results
from genbound_jax.exports.short_table import ShortTable
from genbound_jax.report import quoting, series
from genbound_jax.report.leakage import NO_GUARANTEE
from genbound_jax.report.printed import CAUTION
from genbound_jax.report.shared_notes import marks_of, shared_notes
from genbound_jax.report.titles import bound_title, shown
from genbound_jax.report.values import outputs_sentence, sample_verdict


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "bound_title": bound_title,
        "flagged_list": cards.flagged_list,
        "number": full_number,
        "outputs_sentence": outputs_sentence,
        "p_text": p_text,
        "sample_verdict": sample_verdict,
        "tracked_information": quoting.tracked_information,
    }
    return environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))


def _settings(results: Results) -> dict[str, str]:
    settings = {}
    for name, stored in {**results.config, **results.versions}.items():
        value = without_folders(stored)
        if value is not None and value != []:
            settings[name] = shown(", ".join(map(str, value)) if isinstance(value, list) else str(value))
    return settings


def _subject(results: Results) -> str:
    if task := results.config.get("task"):
        return str(task)
    return "" if series.varies(results.reports, "name") else shown(results.reports[0].name)


def page(results: Results, table: ShortTable, picture: bytes) -> str:
    """The page. Every value is escaped, and its policy forbids scripts and network requests.

    Args:
        results: what to show.
        table: their short table.
        picture: their figure, as a PNG file.
    """
    reports, last = results.reports, series.last_epochs(results.reports)
    described = dict(zip(map(id, reports), results.samples, strict=False))
    # With the last epochs first, their notes get the letters that they have in the table.
    notes = shared_notes(sorted(reports, key=lambda report: not any(report is each for each in last)))
    found = conclusions(reports)
    has_tests = any(contrast.tests for conclusion in found for contrast in conclusion.contrasts)
    return _template().render(
        subject=_subject(results),
        caution=CAUTION,
        no_guarantee=NO_GUARANTEE,
        serious_notes=notes,
        marks=lambda report: marks_of(report, notes),
        routine_notes=shared_notes(reports, "routine"),
        conclusions=found,
        has_tests=has_tests,
        picture=picture,
        table=table,
        caption=captions.caption(table, with_notes=False),
        methods=captions.methods_paragraph(table, results.versions, has_tests=has_tests),
        citation=captions.CITATION,
        compared=COMPARED,
        learner=series.learner_labeller(reports),
        label=series.report_labeller(reports),
        reports=reports,
        last=last,
        shows_samples=any(results.samples)
        or any(each.samples and each.samples.descriptions for each in last),
        cards=lambda report: cards.cards(report, described.get(id(report), ())),
        masks_picture=masks_picture(last[-1]) if last[-1].by_masks else None,
        settings=_settings(results),
    )
