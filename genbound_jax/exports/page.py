"""One self-contained HTML page of results.

Its charts are given as places in per cent. The browser draws them, in its own width, colours and fonts.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import LogLocator, MaxNLocator

from genbound_jax.core.catalog import LEADING_BOUND
from genbound_jax.exports.captions import methods_paragraph
from genbound_jax.exports.columns import bound_column, full_number, p_number
from genbound_jax.exports.conclusion import Conclusion, fails_constant, is_sound
from genbound_jax.exports.differences import COMPARED, CORRECTION, Differences
from genbound_jax.exports.results import Results, Sample, worth_showing
from genbound_jax.plots.column import Panel, panel_rows
from genbound_jax.plots.curves import Curve, Places
from genbound_jax.report import Report, series
from genbound_jax.report.leakage import NO_GUARANTEE
from genbound_jax.report.per_sample import FALSE_DISCOVERY_RATE
from genbound_jax.report.quoting import bound_title, tracked_information
from genbound_jax.report.shared_notes import marks_of, shared_notes
from genbound_jax.report.tabular import CAUTION
from genbound_jax.report.values import sample_verdict

# How many characters fit along the x axis of a learner's plot.
_ROOM = 14
# What the template calls by its own name.
_HELPERS = (
    *(bound_title, full_number, marks_of, p_number, sample_verdict),
    *(tracked_information, fails_constant, is_sound),
)


def _percent(scale: Normalize, value: float) -> float:
    return round(100 * float(scale(value)), 2)


class Point(NamedTuple):
    """One report's mark: along the axis of n or epochs, and along that of the values, with its interval."""

    step: float
    value: float
    interval: list[float]
    is_plug_in: bool


class Plot(NamedTuple):
    """One learner's points of each curve."""

    reports: list[Report]
    lines: list[list[Point]]


def _value_axis(reports: Sequence[Report], panel: Panel) -> tuple[Normalize, list[float]]:
    """A scale that holds every mark, and its ticks."""
    marks = [curve.marks(report) for curve in panel.curves for report in reports]
    drawn = [value for each in marks for value in (each.value, each.plug_in, *(each.interval or ()))]
    values = [value for value in drawn if value is not None]
    low, high = min(values, default=0.0), max(values, default=0.0)
    if panel.is_logarithmic(low, high):
        return LogNorm(low, high), list(LogLocator(numticks=6).tick_values(low, high))
    low, high = min(low, 0), max(high, 0) or 1
    return Normalize(low, high), list(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))


class Chart:
    """A plot for each learner, on shared axes. With one step, each plot is a single row.

    Attributes:
        ticks: the place of each label on the axis of the values.
        steps: the same for the axis of n or epochs, whose title is `step_title`.
    """

    def __init__(self, reports: Sequence[Report], panel: Panel, x: str, name: series.Labeller) -> None:
        self.title, self.curves = panel.title, panel.curves
        self._places = places = Places(reports, x)
        numbers = list(map(places, reports))
        self._along = (LogNorm if places.is_logarithmic else Normalize)(min(numbers), max(numbers))
        self._up, ticks = _value_axis(reports, panel)
        self.ticks = {f"{tick:zg}": _percent(self._up, tick) for tick in ticks if 0 <= self._up(tick) <= 1}
        self.steps = {label: _percent(self._along, at) for at, label in places.number_ticks(_ROOM).items()}
        self.step_title = x if len(places.values) > 1 else ""
        learners = series.grouped(reports, name).values()
        self.plots = [Plot(own, [list(self._line(curve, own)) for curve in self.curves]) for own in learners]

    def _line(self, curve: Curve, reports: Sequence[Report]) -> Iterator[Point]:
        for report in sorted(reports, key=self._places):
            value, interval, plug_in, _ = curve.marks(report)
            if (shown := plug_in if value is None else value) is not None:
                step = _percent(self._along, self._places(report))
                ends = [_percent(self._up, end) for end in interval or ()]
                yield Point(step, _percent(self._up, shown), ends, is_plug_in=value is None)


def _charts(conclusion: Conclusion, bounds: Sequence[str], name: series.Labeller) -> Iterator[Chart]:
    """The charts of one measure: against n after the last epoch, and against the epoch at the largest n."""
    # Learners stand as in the table. The settings of one learner are easier to read in their own order.
    ranked = [report for ranking in conclusion.rankings for report in ranking.reports]
    order = list(map(name, ranked if series.varies(ranked, "name") else conclusion.reports))
    reports = sorted(conclusion.reports, key=lambda report: order.index(name(report)))
    views = {"n": series.last_epochs(reports), "epoch": [each for each in reports if each.n == ranked[0].n]}

    def has_lines(x: str) -> bool:
        return any(series.varies(own, x) for own in series.grouped(views[x], name).values())

    for x in list(filter(has_lines, views)) or ["n"]:
        for row in panel_rows([series.MeasureBlock("", views[x])], bounds):
            yield from (Chart(row.reports, panel, x, name) for panel in row.panels)


def _cards(report: Report, shown: Mapping[int, Sample]) -> list[dict[str, object]]:
    """The samples that are worth showing, each with its scores and with whatever was stored of it."""
    if report.samples is None:  # It is from before single samples were scored.
        return list(map(dict, shown.values()))
    scores = report.samples.to_frame().loc[worth_showing(report.samples)].reset_index()
    texts = report.samples.descriptions or {}
    cards = scores.assign(label=[texts.get(index, "") for index in scores["index"]]).to_dict("records")
    return [{**card, **shown.get(card["index"], {})} for card in cards]


def _settings(results: Results) -> Iterator[tuple[str, str]]:
    for name, value in {**results.config, **results.versions}.items():
        if value is not None and value != []:
            yield name, series.shown(", ".join(map(str, value)) if isinstance(value, list) else str(value))


def page(results: Results, bounds: Sequence[str], differences: Differences) -> str:
    """The page. Every value is escaped, and its policy forbids scripts and network requests."""
    reports, last = results.reports, series.last_epochs(results.reports)
    learner = series.learner_labeller(reports)

    def name(report: Report) -> str:
        return learner(report) or "unnamed"

    sections = [Conclusion(block, differences, bounds, name) for block in series.into_blocks(reports)]
    quoted = LEADING_BOUND if LEADING_BOUND in bounds or not bounds else bounds[0]
    shared_name = "" if series.varies(reports, "name") else series.shown(reports[0].name)
    has_labels = any(report.samples and report.samples.descriptions for report in last)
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
        charts=lambda section: _charts(section, bounds, name),
        between=differences.between,
        has_learners=series.varies(reports, learner),
        has_rivals=any(section.has_rivals for section in sections),
        bound_column=bound_column(last, quoted),
        methods=methods_paragraph(last, bounds, version, has_tests=differences.has_tests),
        compared=COMPARED,
        name=name,
        label=series.report_labeller(reports),
        reports=reports,
        last=last,
        shows_samples=has_labels or any(results.samples),
        cards=lambda report: _cards(report, results.shown_of(report)),
        settings=_settings(results),
    )
