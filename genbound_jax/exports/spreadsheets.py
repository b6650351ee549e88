"""Reports as CSV files, with every fact that the table and its caption have."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence

import numpy as np

from genbound_jax.exports.collection import (
    Fields,
    further_figures,
    interval_fields,
    learner_fields,
    serious_notes,
)
from genbound_jax.exports.differences import COMPARED, Baseline
from genbound_jax.report import Bound, Report
from genbound_jax.report.per_sample import Samples
from genbound_jax.report.quoting import is_sgld
from genbound_jax.report.titles import shown

_SIZES = ("loss", "m", "n", "epoch")
_RISKS = ("k1", "k2", "tuples", "train_risk", "test_risk", "gap")
_HOW_MEASURED = (
    *("clipped", "sampled", "valid_share", "pool", "estimator"),
    *("per_group", "keep_ratio", "included", "diverged_runs"),
)
_SCORES = ("index", "memorisation", "information", "runs", "train_loss", "test_loss", "p_value", "q_value")


def _as_text(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + text if is_formula else text


def _inert(cell: object) -> object:
    return _as_text(shown(cell)) if isinstance(cell, str) else cell


def _csv(lines: Sequence[Mapping[str, object]]) -> str:
    header = list(dict.fromkeys(name for line in lines for name in line))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_inert, header))
    writer.writerows([_inert(line.get(name)) for name in header] for line in lines)
    return file.getvalue()


def _fields(report: Report, names: Sequence[str]) -> Fields:
    return {name: getattr(report, name) for name in names}


def _bound_fields(name: str, bound: Bound) -> Fields:
    low, high = bound.interval or (None, None)
    gap, risk = (None, None) if bound.withheld else (bound.gap, bound.risk)
    return {
        "bound": name,
        "bound_gap": gap,
        "bound_risk": risk,
        "floor": bound.floor,
        "low": low,
        "high": high,
        "vacuous": bound.vacuous,
        "limit": bound.limit,
    }


def _baseline_fields(report: Report, baseline: Baseline) -> Fields:
    fields: Fields = {"baseline": baseline.label}
    tests = baseline.tests_of(report)
    for name in filter(tests.__contains__, COMPARED):
        paired, holm_p_value = tests[name]
        fields[f"{name}_difference"] = paired.difference
        fields |= interval_fields(f"{name}_difference", paired.interval)
        fields[f"{name}_p_value"], fields[f"{name}_holm_p_value"] = paired.p_value, holm_p_value
    return fields


def _bound_lines(report: Report, baseline: Baseline | None) -> list[Fields]:
    start = _fields(report, _SIZES + _RISKS)
    end = further_figures(report) | _fields(report, ("measure", *_HOW_MEASURED))
    if baseline:
        end |= _baseline_fields(report, baseline)
    lines = []
    for name, bound in report.bounds.items():
        grid = None if is_sgld(name) else bound.grid or report.grid
        counting = {"grid": grid, "withheld": bound.withheld, "notes": serious_notes(report)}
        lines.append(start | _bound_fields(name, bound) | end | counting)
    return lines


def bounds_csv(reports: Sequence[Report], baseline: Baseline | None = None) -> str:
    """One line for each bound of each report."""
    by_report = [_bound_lines(report, baseline) for report in reports]
    taken = [name for lines in by_report for line in lines[:1] for name in line]
    learners = learner_fields(reports, taken)
    return _csv(
        [line | learner for lines, learner in zip(by_report, learners, strict=True) for line in lines]
    )


def _sample_columns(samples: Samples) -> dict[str, list[object]]:
    scores = {name: getattr(samples, name) for name in _SCORES}
    scores["flagged"] = None if samples.q_value is None else np.isin(samples.index, samples.flagged().index)
    return {name: [None] * len(samples) if each is None else each.tolist() for name, each in scores.items()}


def _about_samples(report: Report) -> Fields:
    """Of a note only the first sentence is given, since every line has it."""
    measure = {"measure": report.measure} | interval_fields("loss", report.loss_range)
    findings = " ".join(note.finding for note in report.notes if note.is_serious)
    return measure | _fields(report, ("pool_size", "unexamined")) | {"notes": findings}


def samples_csv(reports: Sequence[Report]) -> str:
    """One line for each sample of each report. `flagged` says whether its q-value is at most 0.05."""
    of_samples, of_report = [*_SCORES, "flagged"], list(_about_samples(reports[0]))
    learners = learner_fields(reports, taken=(*_SIZES, *of_samples, *of_report, "description"))
    has_descriptions = any(report.samples and report.samples.descriptions for report in reports)
    last_heading = ["description"] if has_descriptions else []
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_inert, [*learners[0], *_SIZES, *of_samples, *of_report, *last_heading]))
    for report, learner in zip(reports, learners, strict=True):
        if not report.samples:
            continue
        start = [_inert(value) for value in (learner | _fields(report, _SIZES)).values()]
        end = [_inert(value) for value in _about_samples(report).values()]
        texts = {index: _as_text(text) for index, text in (report.samples.descriptions or {}).items()}
        for index, *scores in zip(*_sample_columns(report.samples).values(), strict=True):
            description = [texts.get(index)] if has_descriptions else []
            writer.writerow([*start, index, *scores, *end, *description])
    return file.getvalue()
