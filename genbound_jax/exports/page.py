"""One self-contained HTML page of results."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from genbound_jax.core.catalog import LEADING_BOUND
from genbound_jax.exports import ranking
from genbound_jax.exports.captions import methods_paragraph
from genbound_jax.exports.charts import Chart, charts
from genbound_jax.exports.conclusion import Conclusion
from genbound_jax.exports.differences import COMPARED, CORRECTION, Differences
from genbound_jax.exports.digits import Digits, full_number, measure_digits, p_number
from genbound_jax.exports.privacy import without_folders
from genbound_jax.exports.results import Results, Sample, worth_showing
from genbound_jax.exports.short_table import bound_column
from genbound_jax.report import Report, quoting, series
from genbound_jax.report.leakage import NO_GUARANTEE
from genbound_jax.report.per_sample import FALSE_DISCOVERY_RATE
from genbound_jax.report.quoting import bound_title
from genbound_jax.report.series import shown
from genbound_jax.report.shared_notes import marks_of, shared_notes
from genbound_jax.report.tabular import CAUTION
from genbound_jax.report.values import sample_verdict

# What the template calls by its own name.
_HELPERS = (
    *(bound_title, full_number, marks_of, p_number, sample_verdict),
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
    digits = measure_digits(last, bounds)
    conclusion = Conclusion(block.reports, rankings, name, digits)
    # Learners stand as in the table. The settings of one learner are easier to read in their own order.
    order = list(map(name, last if series.varies(last, "name") else block.reports))
    in_order = sorted(block.reports, key=lambda report: order.index(name(report)))
    return _Section(block.title, conclusion, rankings, digits, charts(in_order, bounds, name))


def _cards(report: Report, described: Sequence[Sample]) -> list[dict[str, object]]:
    """The samples that are worth showing, each with its scores and with whatever was stored of it."""
    if report.samples is None:  # It is from before single samples were scored.
        return list(map(dict, described))
    known = {sample["index"]: sample for sample in described}
    scores = report.samples.to_frame().loc[worth_showing(report.samples)].reset_index()
    texts = report.samples.descriptions or {}
    cards = scores.assign(label=[texts.get(index, "") for index in scores["index"]]).to_dict("records")
    return [{**card, **known.get(card["index"], {})} for card in cards]


def _settings(results: Results) -> dict[str, str]:
    settings = {}
    for name, stored in {**results.config, **results.versions}.items():
        value = without_folders(stored)
        if value is not None and value != []:
            settings[name] = shown(", ".join(map(str, value)) if isinstance(value, list) else str(value))
    return settings


def page(results: Results, bounds: Sequence[str], differences: Differences) -> str:
    """The page. Every value is escaped, and its policy forbids scripts and network requests."""
    reports, last = results.reports, series.last_epochs(results.reports)
    learner = series.learner_labeller(reports)

    def name(report: Report) -> str:
        return learner(report) or "unnamed"

    sections = [_section(block, differences, bounds, name) for block in series.into_blocks(reports)]
    has_rivals = any(len(each.reports) > 1 for section in sections for each in section.rankings)
    quoted = LEADING_BOUND if LEADING_BOUND in bounds or not bounds else bounds[0]
    shared_name = "" if series.varies(reports, "name") else shown(reports[0].name)
    has_labels = any(report.samples and report.samples.descriptions for report in last)
    described = dict(zip(map(id, reports), results.samples, strict=False))
    version = results.versions.get("genbound-jax", "")

    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    strict = jinja2.StrictUndefined
    template = jinja2.Template(
        source, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=strict
    )
    return template.render(
        {helper.__name__: helper for helper in _HELPERS},
        subject=results.config.get("task") or shared_name,
        caution=CAUTION,
        level=FALSE_DISCOVERY_RATE,
        correction=CORRECTION,
        no_guarantee=NO_GUARANTEE,
        # With the last epochs first, their notes get the letters that they have in the paper's table.
        notes=shared_notes(sorted(reports, key=lambda report: not any(report is each for each in last))),
        routine_notes=shared_notes(reports, "routine"),
        sections=sections,
        has_learners=len(set(map(learner, reports))) > 1,
        has_rivals=has_rivals,
        bound_column=bound_column(last, quoted),
        methods=methods_paragraph(reports, bounds, version, has_tests=differences.has_tests),
        compared=COMPARED,
        name=name,
        label=series.report_labeller(reports),
        reports=reports,
        last=last,
        shows_samples=has_labels or any(results.samples),
        cards=lambda report: _cards(report, described.get(id(report), ())),
        settings=_settings(results),
    )
