"""The short table in LaTeX, as a float that fits one column of a two-column paper."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anyascii import anyascii

from genbound_jax.exports.captions import caption
from genbound_jax.exports.differences import Baseline
from genbound_jax.exports.latex_text import latex_text
from genbound_jax.exports.short_table import ColumnSpec, Entry, TablePart, short_table
from genbound_jax.report import Report

# In points: the column of LaTeX's two-column article, and the least space between the table's columns.
_COLUMN, _SEPARATION = 229.0, 3.0
# The widths of characters in 8-point Computer Modern, rounded up. Other usual fonts are narrower.
_WIDTHS = {" ": 2.9} | dict.fromkeys("ijl.,:;[]'!", 2.4) | dict.fromkeys("frst()-", 3.4)
_WIDTHS |= dict.fromkeys("0123456789acegoz/*", 4.3) | dict.fromkeys("bdhknpquvxy", 4.8)
_WIDTHS |= dict.fromkeys("mw%&", 7.1) | dict.fromkeys("MW", 8.8)
_OTHER_WIDTH, _INTERVAL_SCALE = 6.7, 0.95
_HEADING_CHARACTERS = 12
# So many lines of source fit a page, and so many characters of the caption take the room of one.
_LINES_A_FLOAT, _CAPTION_CHARACTERS = 54, 38

_START = r"""% Needs \usepackage{booktabs}. Use it with \input, in the text or inside a float of your own.
\par\begingroup
\ifinner % Inside your float, the caption becomes a note.
  \renewenvironment{table}[1][]{\noindent\minipage{\linewidth}}{\endminipage}
  \def\caption#1{{\footnotesize\leftskip0pt\rightskip0pt\parfillskip0pt plus1fil #1\par}}\def\label#1{}
\fi
\def\boundswidth{\ifdim\linewidth<234pt\linewidth\else234pt\fi}"""
_END = "\\bottomrule\n\\end{tabular*}\\par"
_TYPE = r"\centering\fontsize{8}{9.5}\selectfont\setlength{\tabcolsep}{1.5pt}"


def _points(text: str) -> float:
    """At most how wide a text is set. A character of another script may become several letters."""
    return sum(_WIDTHS.get(each, _OTHER_WIDTH * max(len(anyascii(each)), 1)) for each in text)


def _heading_lines(column: ColumnSpec) -> list[str]:
    title = column.title.replace("_", " ")
    return [*textwrap.wrap(title, _HEADING_CHARACTERS, break_on_hyphens=False), column.subtitle]


def _learner_column(part: TablePart) -> tuple[str, dict[str, str]]:
    """Its heading, and each learner's entry. A lone hyper-parameter is named once, in the heading."""
    labels = [line.learner for line in part.lines]
    settings = [label.split(" = ") for label in labels]
    if all(len(setting) == 2 and setting[0] == settings[0][0] for setting in settings):
        return settings[0][0], {label: value for label, (_, value) in zip(labels, settings, strict=True)}
    return "Learner", {label: label for label in labels}


def _has_room_for_learners(part: TablePart) -> bool:
    """Whether the learners' names fit in a column. If not, each stands above its own lines."""
    heading, names = _learner_column(part)
    widths = [
        max(map(_points, [heading, *names.values()])),
        max(_points(f"{line.n}{line.marks}") for line in part.lines),
    ]
    for place, column in enumerate(part.columns):
        entries = [_points(line.entries[place].text) for line in part.lines]
        intervals = [_INTERVAL_SCALE * _points(line.entries[place].interval) for line in part.lines]
        widths.append(max(*entries, *intervals, *map(_points, _heading_lines(column))))
    return sum(widths) + _SEPARATION * len(widths) <= _COLUMN


def _heading(column: ColumnSpec) -> str:
    lines = ["$p$" if line == "p" else latex_text(line) for line in _heading_lines(column)]
    if len(lines) == 1:
        return lines[0]
    return r"\begin{tabular}[b]{@{}r@{}}" + r"\\{}".join(lines) + r"\end{tabular}"


def _figure(text: str) -> str:
    is_number = re.search("[a-z]", text) is None
    return f"${text.replace('<', '{<}')}$" if is_number else latex_text(text)


def _cell(entry: Entry) -> str:
    marks = rf"\rlap{{\textsuperscript{{{latex_text(entry.marks)}}}}}" if entry.marks else ""
    return _figure(entry.text) + marks if entry.text else "--"


def _interval_cell(entry: Entry) -> str:
    return rf"{{\fontsize{{7}}{{9.5}}\selectfont{_figure(entry.interval)}}}" if entry.interval else ""


def _row(cells: Sequence[str]) -> str:
    line = " & ".join(cells)
    # After the end of a row, LaTeX would take either character for an argument.
    return ("{}" if line.startswith(("[", "*")) else "") + line + r" \\"


def _across(text: str, columns: int) -> str:
    """A row of text that wraps, and has no say in the widths of the columns."""
    box = rf"\rlap{{\parbox[t]{{\boundswidth}}{{\raggedright\strut{{}}{text}\strut}}}}"
    return _row([rf"\multicolumn{{{columns}}}{{@{{}}l}}{{{box}}}"])


class _BodyRow(NamedTuple):
    """A line of the table, below the headings of its part, its measure and its learner."""

    above: tuple[str, str, str]
    line: str


def _body_rows(part: TablePart, *, has_learners: bool) -> Iterator[_BodyRow]:
    in_column = has_learners and _has_room_for_learners(part)
    learner_heading, names = _learner_column(part)
    headings = [*([latex_text(learner_heading)] if in_column else []), "$n$", *map(_heading, part.columns)]
    alignment = ("l" if in_column else "") + "r" * (1 + len(part.columns))
    preamble = rf"@{{\extracolsep{{\fill}}}}{alignment}@{{\hspace{{3pt}}}}"
    begin = rf"\medskip\begin{{tabular*}}{{\boundswidth}}{{{preamble}}}"
    top = "\n".join([begin, r"\toprule", _row(headings)])
    for line in part.lines:
        section = "\\midrule\n" + _across(rf"\textbf{{{latex_text(line.section)}}}", len(headings))
        name = latex_text(names[line.learner] if in_column else line.learner)
        learner = _across(rf"\textit{{{name}}}", len(headings)) if has_learners and not in_column else ""
        notes = rf"\textsuperscript{{{line.marks}}}" if line.marks else ""
        keys = [*([name] if in_column else []), f"${line.n}${notes}"]
        source = _row([*keys, *map(_cell, line.entries)])
        if any(entry.interval for entry in line.entries):
            source += "\n" + _row([""] * len(keys) + list(map(_interval_cell, line.entries)))
        yield _BodyRow((top, section, learner), source)


def _source(row: _BodyRow, before: _BodyRow | None) -> list[str]:
    """A row's lines, with those of its headings that the row before it lacks."""
    kept = max(depth for depth in range(4) if row.above[:depth] == before.above[:depth]) if before else 0
    end_of_part = _END if before and not kept else ""
    return "\n".join(filter(None, [end_of_part, *row.above[kept:], row.line])).splitlines()


def _floats(rows: Sequence[_BodyRow], room: int) -> Iterator[list[str]]:
    """The source of each float, the first in `room` lines. A long table goes on under its headings again."""
    source = _source(rows[0], None)
    for before, row in itertools.pairwise(rows):
        if len(source) + len(_source(row, before)) > room:
            yield source
            source, room = _source(row, None), _LINES_A_FLOAT
        else:
            source += _source(row, before)
    yield source


def latex_table(reports: Sequence[Report], bounds: Sequence[str], baseline: Baseline | None) -> str:
    """A `table` float with its caption, in ASCII. It needs the booktabs package and no other."""
    parts = short_table(reports, bounds, baseline)
    words = caption(reports, bounds, parts, baseline.label(reports) if baseline else None)
    with_whole_ranges = re.sub(r"(\[\S+,) ", r"\1~", latex_text(words))
    text = re.sub(r"; n (is|counts) ", r"; $n$ \1 ", with_whole_ranges)
    has_learners = len({line.learner for line in parts[0].lines}) > 1
    rows = [row for part in parts for row in _body_rows(part, has_learners=has_learners)]
    source, heading = [_START], rf"\caption{{{text}}}" + "\n\\label{tab:bounds}"
    for body in _floats(rows, room=_LINES_A_FLOAT - len(words) // _CAPTION_CHARACTERS):
        source += [r"\begin{table}[tbp]", heading, _TYPE, *body, _END, r"\end{table}"]
        heading = r"\caption{The previous table, continued.}"
    return "\n".join([*source, r"\endgroup", ""])
