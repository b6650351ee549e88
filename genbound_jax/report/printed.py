"""One report as it is printed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from genbound_jax.report.tabular import TextTable, interval_cell, number_cell

if TYPE_CHECKING:
    from genbound_jax.report.values import Bound, Report

CAUTION = "Read this before you quote these figures."
_ON_ESTIMATES = "estimate: for a bound, its limit at unlimited masks. This is the value to quote."
_ON_PLUG_INS = "plug-in: the bound on the counts of these masks, with no correction for their small number."


def _title(report: Report) -> str:
    learner = f"{report.learner}: " if report.learner else ""
    epoch = "" if report.epoch is None else f", epoch {report.epoch}"
    if report.keep_ratio is not None:
        sizes = f"{report.n:,} samples{epoch}: {report.k2} runs that each kept {report.keep_ratio:.0%}"
    else:
        tuples = "sampled tuples" if report.sampled else "tuples"
        groups = "" if report.per_group is None else f" groups of {report.per_group}"
        rows = f" ({report.row_count} rows masked)" if report.has_base else ""
        runs = f"{report.k1} x {report.k2} runs"
        sizes = f"m = {report.m}, n = {report.n}{groups}{rows}{epoch}: {runs}, {report.tuples:,} {tuples}"
    valid = "" if report.valid_share is None else f", {100 * report.valid_share:.3g}% valid"
    risks = f"training risk {report.train_risk:.4f}, test risk {report.test_risk:.4f}"
    return f"{learner}{report.loss} loss, {sizes}{valid}\n{risks}"


def _bound_cells(bound: Bound) -> list[str]:
    if bound.withheld:
        return ["", "", "", "withheld"]
    remark = "vacuous" if bound.vacuous else ""
    return [number_cell(bound.limit), interval_cell(bound.interval), number_cell(bound.gap), remark]


def figures_table(report: Report, cautions: Sequence[str]) -> TextTable:
    """The report's figures, under these lines on its serious notes."""
    rows = [["", "estimate", "95% interval", "plug-in", ""]]
    if report.test_risk_interval:
        rows.append(
            ["test risk", number_cell(report.test_risk), interval_cell(report.test_risk_interval), "", ""]
        )
    rows.append(["measured gap", number_cell(report.gap), interval_cell(report.gap_interval), "", ""])
    for name, bound in report.bounds.items():
        rows.append([name, *_bound_cells(bound)])
    has_limits = any(bound.limit is not None for bound in report.bounds.values())
    legend = [_ON_ESTIMATES, _ON_PLUG_INS] if has_limits else [_ON_PLUG_INS]
    return TextTable("\n".join([_title(report), *cautions]), rows, legend)


def outputs_sentence(report: Report) -> str:
    """How the outputs were read, if the report says so."""
    return f"The outputs were read as {report.outputs}." if report.outputs else ""


def sample_verdict(report: Report) -> str:
    """How much the most memorised samples stand out, and how many samples were never examined."""
    if report.samples is None:
        return ""
    found = report.samples.summary()
    if report.unexamined is None or report.pool_size is None:
        return found
    if report.unexamined == 0:
        return f"{found} Every sample of the pool was examined."
    return f"{found} {report.unexamined:,} of the pool's {report.pool_size:,} samples were never examined."


def short_print(report: Report) -> TextTable:
    """The figures, with the serious notes above them."""
    serious = [f"Note: {note}" for note in report.notes if note.is_serious]
    return figures_table(report, [CAUTION, *serious] if serious else [])


def with_findings(report: Report, table: TextTable) -> TextTable:
    """The table, and below it how the outputs were read, what was memorised and what leaks."""
    leakage = report.leakage.summary() if report.leakage else ""
    findings = filter(None, [outputs_sentence(report), sample_verdict(report), leakage])
    return table._replace(legend=[*table.legend, *findings])


def whole_print(report: Report) -> TextTable:
    """All that the report has to say. Its routine notes come last."""
    table = with_findings(report, short_print(report))
    routine = [f"Note: {note}" for note in report.notes if not note.is_serious]
    return table._replace(legend=[*table.legend, *routine])
