"""One self-contained HTML page of results."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from genbound_jax.exports import captions, ranking
from genbound_jax.exports.cards import cards
from genbound_jax.exports.charts import Chart, charts
from genbound_jax.exports.conclusion import Conclusion
from genbound_jax.exports.differences import COMPARED, CORRECTION, Differences
from genbound_jax.exports.digits import Digits, full_number, p_number
from genbound_jax.exports.privacy import without_folders
from genbound_jax.exports.results import Results
from genbound_jax.exports.short_table import bound_column, measure_digits, short_table
from genbound_jax.report import Report, quoting, series
from genbound_jax.report.leakage import NO_GUARANTEE
from genbound_jax.report.printed import CAUTION
from genbound_jax.report.shared_notes import marks_of, shared_notes
from genbound_jax.report.titles import bound_title, shown
from genbound_jax.report.values import sample_verdict

# What the template calls by its own name.
_HELPERS = (
    *(bound_title, cards, full_number, marks_of, p_number, sample_verdict),
    *(quoting.tracked_information, ranking.fails_constant, ranking.is_sound),
)


class _Section(NamedTuple):
    """What the page says of one measure."""

    title: str
    conclusion: Conclusion
    rankings: list[ranking.Ranking]
    digits: Digits
    charts: list[Chart]


def _section(
    block: series.MeasureBlock, differences: Differences, bounds: Sequence[str], name: series.Labeller
) -> _Section:
    rankings = ranking.rankings(block.reports, differences)
    last = [report for each in rankings for report in each.reports]
    digits = measure_digits(last, [bound for bound in bounds if not quoting.is_sgld(bound)])
    conclusion = Conclusion(block.reports, rankings, name, digits)
    # Learners stand as in the table. The settings of one learner are easier to read in their own order.
    order = list(map(name, last if series.varies(last, "name") else block.reports))
    in_order = sorted(block.reports, key=lambda report: order.index(name(report)))
    return _Section(block.title, conclusion, rankings, digits, charts(in_order, bounds, name))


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


def page(results: Results, bounds: Sequence[str], differences: Differences) -> str:
    """The page. Every value is escaped, and its policy forbids scripts and network requests."""
    reports, last = results.reports, series.last_epochs(results.reports)
    learner = series.learner_labeller(reports)

    def name(report: Report) -> str:
        return learner(report) or "unnamed"

    sections = [_section(block, differences, bounds, name) for block in series.into_blocks(reports)]
    has_rivals = any(len(each.reports) > 1 for section in sections for each in section.rankings)
    counted = [bound for bound in bounds if not quoting.is_sgld(bound)]
    described = dict(zip(map(id, reports), results.samples, strict=False))
    table = short_table(reports, bounds, None)

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.globals |= {helper.__name__: helper for helper in _HELPERS}
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        subject=_subject(results),
        caution=CAUTION,
        correction=CORRECTION,
        no_guarantee=NO_GUARANTEE,
        # With the last epochs first, their notes get the letters that they have in the paper's table.
        notes=shared_notes(sorted(reports, key=lambda report: not any(report is each for each in last))),
        routine_notes=shared_notes(reports, "routine"),
        sections=sections,
        has_learners=table.has_learners,
        has_rivals=has_rivals,
        bound_columns=[bound_column(last, bound) for bound in counted[:1]],
        methods=captions.methods_paragraph(table, results.versions, has_tests=differences.has_tests),
        citation=captions.CITATION,
        compared=COMPARED,
        name=name,
        label=series.report_labeller(reports),
        reports=reports,
        last=last,
        shows_samples=any(results.samples)
        or any(each.samples and each.samples.descriptions for each in last),
        described=lambda report: described.get(id(report), ()),
        settings=_settings(results),
    )
