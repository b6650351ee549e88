"""Reports as CSV files, with every fact that the table and its caption have."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from genbound_jax.exports import collection
from genbound_jax.exports.collection import Fields, fields_of, interval_fields, learner_fields
from genbound_jax.exports.differences import Baseline, Tests
from genbound_jax.exports.results import Sample
from genbound_jax.report import Bound, Report
from genbound_jax.report.per_sample import Samples
from genbound_jax.report.quoting import is_sgld
from genbound_jax.report.series import shown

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


def _bound_fields(name: str, bound: Bound) -> Fields:
    low, high = bound.interval or (None, None)
    gap, risk = (None, None) if bound.withheld else (bound.gap, bound.risk)
    plug_in: Fields = {"bound": name, "bound_gap": gap, "bound_risk": risk, "floor": bound.floor}
    return plug_in | {"low": low, "high": high, "vacuous": bound.vacuous, "limit": bound.limit}


def _difference_fields(tests: Tests) -> Fields:
    fields: Fields = {}
    for name, (paired, holm_p_value) in tests.items():
        fields[f"{name}_difference"] = paired.difference
        fields |= interval_fields(f"{name}_difference", paired.interval)
        fields[f"{name}_p_value"], fields[f"{name}_holm_p_value"] = paired.p_value, holm_p_value
    return fields


def _bound_lines(report: Report, differences: Fields) -> list[Fields]:
    start = fields_of(report, _SIZES + _RISKS)
    end = collection.further_figures(report) | fields_of(report, ("measure", *_HOW_MEASURED)) | differences
    lines = []
    for name, bound in report.bounds.items():
        grid = None if is_sgld(name) else bound.grid or report.grid
        counting = {"grid": grid, "withheld": bound.withheld, "notes": collection.serious_notes(report)}
        lines.append(start | _bound_fields(name, bound) | end | counting)
    return lines


def bounds_csv(reports: Sequence[Report], baseline: Baseline | None = None) -> str:
    """One line for each bound of each report."""
    differences: list[Fields] = [{}] * len(reports)
    if baseline:
        label: Fields = {"baseline": baseline.label(reports)}
        differences = [label | _difference_fields(tests) for tests in baseline.tests]
    by_report = list(map(_bound_lines, reports, differences))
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
    return measure | fields_of(report, ("pool_size", "unexamined")) | {"notes": findings}


def _texts(report: Report, shown: Sequence[Sample]) -> dict[str, Mapping[int, str]]:
    """The columns that are stored only on request, and only for some samples."""
    descriptions = report.samples.descriptions if report.samples else None
    names = {sample["index"]: sample["name"] for sample in shown if "name" in sample}
    return {"description": descriptions or {}, "sample_name": names}


def samples_csv(reports: Sequence[Report], shown: Sequence[Sequence[Sample]]) -> str:
    """One line for each sample of each report. `flagged` says whether its q-value is at most 0.05."""
    texts = list(map(_texts, reports, itertools.chain(shown, itertools.repeat(()))))
    on_request = [heading for heading in texts[0] if any(each[heading] for each in texts)]
    headings = [*_SIZES, *_SCORES, "flagged", *_about_samples(reports[0])]
    learners = learner_fields(reports, taken=(*headings, *texts[0]))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_inert, [*learners[0], *headings, *on_request]))
    for report, learner, own_texts in zip(reports, learners, texts, strict=True):
        if not report.samples:
            continue
        start = [_inert(value) for value in (learner | fields_of(report, _SIZES)).values()]
        end = [_inert(value) for value in _about_samples(report).values()]
        for index, *scores in zip(*_sample_columns(report.samples).values(), strict=True):
            words = [_as_text(own_texts[heading].get(index, "")) for heading in on_request]
            writer.writerow([*start, index, *scores, *end, *words])
    return file.getvalue()
