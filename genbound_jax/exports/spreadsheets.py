"""Reports as CSV files, with every fact that the table and its caption have."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence

from genbound_jax.exports.collection import identifying_columns, serious_notes, sgld_figures
from genbound_jax.exports.differences import COMPARED, Baseline
from genbound_jax.report import Bound, Report
from genbound_jax.report.per_sample import FALSE_DISCOVERY_RATE
from genbound_jax.report.quoting import is_sgld
from genbound_jax.report.titles import shown

Fields = dict[str, object]
_SIZES = ("loss", "m", "n", "epoch")
_RISKS = ("k1", "k2", "tuples", "train_risk", "test_risk", "gap")
_HOW_MEASURED = (
    *("clipped", "sampled", "valid_share", "pool", "estimator"),
    *("per_group", "keep_ratio", "included", "diverged_runs"),
)
_SCORES = ("index", "memorisation", "information", "runs", "train_loss", "test_loss", "p_value", "q_value")


def _inert(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + shown(cell) if is_formula else shown(cell)


def _csv(lines: Sequence[Mapping[str, object]]) -> str:
    header = list(dict.fromkeys(name for line in lines for name in line))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_inert, header))
    writer.writerows([_inert(line.get(name)) for name in header] for line in lines)
    return file.getvalue()


def _fields(report: Report, names: Sequence[str]) -> Fields:
    return {name: getattr(report, name) for name in names}


def _measure_fields(report: Report) -> Fields:
    low, high = report.loss_range
    return {"measure": report.measure, "loss_low": low, "loss_high": high}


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
        fields[f"{name}_difference_low"], fields[f"{name}_difference_high"] = paired.interval
        fields[f"{name}_p_value"], fields[f"{name}_holm_p_value"] = paired.p_value, holm_p_value
    return fields


def _learner_fields(reports: Sequence[Report], taken: Sequence[str]) -> list[Fields]:
    columns = identifying_columns(reports, taken)
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _bound_lines(report: Report, baseline: Baseline | None) -> list[Fields]:
    gap_low, gap_high = report.gap_interval or (None, None)
    start = _fields(report, _SIZES + _RISKS)
    end = {"gap_low": gap_low, "gap_high": gap_high, **_measure_fields(report)}
    end |= _fields(report, _HOW_MEASURED) | sgld_figures(report)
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
    learners = _learner_fields(reports, taken)
    return _csv(
        [line | learner for lines, learner in zip(by_report, learners, strict=True) for line in lines]
    )


def samples_csv(reports: Sequence[Report]) -> str:
    """One line for each sample of each report. `flagged` says whether its q-value is at most 0.05."""
    of_report = (*_SIZES, "measure", "loss_low", "loss_high", "pool_size", "unexamined", "notes")
    learners = _learner_fields(reports, taken=(*of_report, *_SCORES, "flagged"))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_inert, [*learners[0], *_SIZES, *_SCORES, "flagged", *of_report[len(_SIZES) :]]))
    for report, learner in zip(reports, learners, strict=True):
        if not report.samples:
            continue
        start = [_inert(value) for value in (learner | _fields(report, _SIZES)).values()]
        end = [*map(_inert, _measure_fields(report).values()), report.pool_size, report.unexamined]
        end.append(_inert(" ".join(note.finding for note in report.notes if note.is_serious)))
        scores = [getattr(report.samples, name) for name in _SCORES]
        q_values = report.samples.q_value
        scores.append(None if q_values is None else q_values <= FALSE_DISCOVERY_RATE)
        columns = [[None] * len(report.samples) if each is None else each.tolist() for each in scores]
        writer.writerows([*start, *values, *end] for values in zip(*columns, strict=True))
    return file.getvalue()
