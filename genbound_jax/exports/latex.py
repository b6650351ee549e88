"""Reports as a table for a paper."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from genbound_jax.report import Bound, Report, series

_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_LOSS_TITLES = {"zero_one": "0/1", "npair": "N-pair", "auc": "AUC", "clip": "CLIP"}
_BOUNDS_A_BLOCK = 4
Describe = Callable[[Report], str]


def _escaped(text: str) -> str:
    return text.translate(_ESCAPES)


def _decimals(reports: Sequence[Report]) -> int:
    """Enough for two digits of the least bound, and three of the largest."""
    sizes = [series.quoted(bound) for report in reports for bound in report.bounds.values()]
    sizes = [size for size in sizes if 0 < size < math.inf] or [1.0]
    if min(sizes) >= 1:
        return max(2 - math.floor(math.log10(min(sizes))), 0)
    return min(max(1 - math.floor(math.log10(min(sizes))), 3), 5)


class _Figures:
    """Cells with one number of decimals."""

    def __init__(self, decimals: int) -> None:
        self._decimals = decimals

    def number(self, value: float) -> str:
        return f"${value:z.{self._decimals}f}$"

    def interval(self, ends: tuple[float, float] | None) -> str:
        if ends is None:
            return ""
        low, high = (f"{end:z.{self._decimals}f}" for end in ends)
        return rf"{{\scriptsize$[{low}, {high}]$}}"

    def bound(self, bound: Bound | None) -> str:
        if bound is None:
            return "--"
        plug_in = "vacuous" if bound.vacuous else self.number(bound.gap)
        return (
            f"({plug_in})"
            if bound.limit is None
            else rf"{self.number(bound.limit)} {{\scriptsize({plug_in})}}"
        )


def _descriptions(reports: Sequence[Report]) -> dict[str, Describe]:
    """By their heading, the columns that say what a report is of."""
    columns: dict[str, Describe] = {"Learner": lambda report: _escaped(report.name or "")}
    for key in series.param_names(reports):
        columns[_escaped(key) + " " * (key in ("Learner", "Loss", "Epoch"))] = _setting(key)
    return columns | {
        "Loss": lambda report: _LOSS_TITLES.get(report.loss, _escaped(report.loss)),
        "$m$": lambda report: str(report.m),
        "$n$": lambda report: str(report.n),
        "Epoch": lambda report: series.shown(report.epoch),
        r"$k_1 \times k_2$": lambda report: rf"${report.k1} \times {report.k2}$",
    }


def _setting(key: str) -> Describe:
    return lambda report: _escaped(series.shown(report.params.get(key)))


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _block(
    reports: Sequence[Report], columns: dict[str, Describe], names: Sequence[str], width: int
) -> list[str]:
    """A header, and two lines a report: its figures, and their intervals."""
    figures = _Figures(_decimals(reports))
    titles = [_escaped(series.bound_title(name)) for name in names]
    padding = [""] * (width - len(names))
    lines = [_line([*columns, "Train", "Gap", *titles, *padding]), r"\midrule"]
    for report in reports:
        described = [describe(report) for describe in columns.values()]
        bounds = [report.bounds.get(name) for name in names]
        risks = map(figures.number, (report.train_risk, report.gap))
        lines.append(_line([*described, *risks, *map(figures.bound, bounds), *padding]))
        intervals = [report.gap_interval, *(bound.interval if bound else None for bound in bounds)]
        if any(intervals):
            blanks = [""] * (len(columns) + 1)
            lines.append(_line([*blanks, *map(figures.interval, intervals), *padding]) + "[2pt]")
    return lines


def latex_table(reports: Sequence[Report]) -> str:
    """A tabular environment that needs the booktabs package. What all reports share stands once, below it."""
    columns, shared = {}, []
    for heading, describe in _descriptions(reports).items():
        values = set(map(describe, reports))
        if len(values) > 1:
            columns[heading] = describe
        elif values != {""}:
            shared.append(f"{heading}: {values.pop()}")
    names = series.bound_names(reports)
    width = min(len(names), _BOUNDS_A_BLOCK)
    lines = [r"\toprule"]
    for start in range(0, len(names), _BOUNDS_A_BLOCK):
        lines += [*_block(reports, columns, names[start : start + _BOUNDS_A_BLOCK], width), r"\midrule"]
    lines[-1] = r"\bottomrule"
    legend = r"Bounds on the gap: estimated limit (plug-in value) [95\% interval]."
    for note in filter(None, ["; ".join(shared), legend]):
        lines.append(rf"\multicolumn{{{len(columns) + 2 + width}}}{{@{{}}l@{{}}}}{{\scriptsize {note}}} \\")
    start_line = rf"\begin{{tabular}}{{@{{}}{'l' * len(columns)}{'c' * (2 + width)}@{{}}}}"
    return "\n".join(
        [r"{\footnotesize\setlength{\tabcolsep}{2pt}%", start_line, *lines, r"\end{tabular}}", ""]
    )
