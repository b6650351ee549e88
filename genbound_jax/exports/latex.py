"""The table for a paper, as a LaTeX float that fits one of two columns.

Each of its parts has a line for each learner and n, in a section for each measure.
"""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anyascii import anyascii

from genbound_jax.exports.captions import caption
from genbound_jax.exports.columns import Column, Entry, column_parts, measure_digits
from genbound_jax.exports.differences import Baseline
from genbound_jax.exports.latex_text import latex_text
from genbound_jax.report import Report, series
from genbound_jax.report.shared_notes import marks_of, shared_notes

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


class _Line(NamedTuple):
    """One learner at one n, with the title of its measure and the letters of its serious notes."""

    section: str
    learner: str
    n: int
    marks: str
    entries: list[Entry]


def _lines(reports: Sequence[Report], bounds: Sequence[str], columns: Sequence[Column]) -> Iterator[_Line]:
    """The lines of one part. A report that has nothing for its columns is left out."""
    learner, notes = series.learner_labeller(reports), shared_notes(reports)
    for title, members in series.into_blocks(reports):
        digits = measure_digits(members, bounds)
        section = title + (digits.unit() if columns[0].has_unit else "")
        for label, own in series.grouped(members, learner).items():
            for report in sorted(own, key=lambda report: report.n):
                entries = [column.entry(report, digits) for column in columns]
                if any(entry.text for entry in entries):
                    yield _Line(section, label or "unnamed", report.n, marks_of(report, notes), entries)


def _points(text: str) -> float:
    """At most how wide a text is set. A character of another script may become several letters."""
    return sum(_WIDTHS.get(each, _OTHER_WIDTH * max(len(anyascii(each)), 1)) for each in text)


def _heading_lines(column: Column) -> list[str]:
    title = column.title.replace("_", " ")
    return [*textwrap.wrap(title, _HEADING_CHARACTERS, break_on_hyphens=False), column.subtitle]


def _learner_column(lines: Sequence[_Line]) -> list[str]:
    """Its heading, and then its entries. A lone hyper-parameter is named once, in the heading."""
    settings = [line.learner.split(" = ") for line in lines]
    if all(len(setting) == 2 and setting[0] == settings[0][0] for setting in settings):
        return [settings[0][0], *(value for _, value in settings)]
    return ["Learner", *(line.learner for line in lines)]


def _has_room_for(names: Sequence[str], columns: Sequence[Column], lines: Sequence[_Line]) -> bool:
    """Whether the learners' names fit in a column. If not, each stands above its own lines."""
    widths = [max(map(_points, names)), max(_points(f"{line.n}{line.marks}") for line in lines)]
    for place, column in enumerate(columns):
        entries = [_points(line.entries[place].text) for line in lines]
        intervals = [_INTERVAL_SCALE * _points(line.entries[place].interval) for line in lines]
        widths.append(max(*entries, *intervals, *map(_points, _heading_lines(column))))
    return sum(widths) + _SEPARATION * len(widths) <= _COLUMN


def _heading(column: Column) -> str:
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


# A line of the table as LaTeX, after the headings of its part, its measure and its learner.
_Headed = tuple[str, str, str, str]


def _headed(columns: Sequence[Column], lines: Sequence[_Line], *, has_learners: bool) -> Iterator[_Headed]:
    names = _learner_column(lines)
    in_column = has_learners and _has_room_for(names, columns, lines)
    # Each is a list of one cell, or of none where the names stand above their lines.
    above_names, *name_cells = ([latex_text(name)] if in_column else [] for name in names)
    headings = [*above_names, "$n$", *map(_heading, columns)]
    alignment = ("l" if in_column else "") + "r" * (1 + len(columns))
    preamble = rf"@{{\extracolsep{{\fill}}}}{alignment}@{{\hspace{{3pt}}}}"
    begin = rf"\medskip\begin{{tabular*}}{{\boundswidth}}{{{preamble}}}"
    top = "\n".join([begin, r"\toprule", _row(headings)])
    for line, name_cell in zip(lines, name_cells, strict=True):
        section = "\\midrule\n" + _across(rf"\textbf{{{latex_text(line.section)}}}", len(headings))
        learner = _across(rf"\textit{{{latex_text(line.learner)}}}", len(headings))
        notes = rf"\textsuperscript{{{line.marks}}}" if line.marks else ""
        keys = [*name_cell, f"${line.n}${notes}"]
        source = _row([*keys, *map(_cell, line.entries)])
        if any(entry.interval for entry in line.entries):
            source += "\n" + _row([""] * len(keys) + list(map(_interval_cell, line.entries)))
        yield top, section, learner if has_learners and not in_column else "", source


def _source(row: _Headed, before: _Headed | None) -> list[str]:
    """A row's lines, with those of its headings that the row before it lacks."""
    kept = max(depth for depth in range(4) if row[:depth] == before[:depth]) if before else 0
    end_of_part = _END if before and not kept else ""
    return "\n".join(filter(None, [end_of_part, *row[kept:]])).splitlines()


def _floats(rows: Sequence[_Headed], room: int) -> Iterator[list[str]]:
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
    last = series.last_epochs(reports)
    has_learners = series.varies(last, series.learner_labeller(last))
    tests = dict(zip(map(id, reports), baseline.tests, strict=True)) if baseline else {}
    rows: list[_Headed] = []
    cells = ""
    for columns in column_parts(last, bounds, tests):
        if lines := list(_lines(last, bounds, columns)):
            rows += _headed(columns, lines, has_learners=has_learners)
            cells += "".join(entry.text + entry.marks for line in lines for entry in line.entries)

    words = caption(last, bounds, cells, baseline.label(reports) if baseline else None)
    with_whole_ranges = re.sub(r"(\[\S+,) ", r"\1~", latex_text(words))
    text = re.sub(r"; n (is|counts) ", r"; $n$ \1 ", with_whole_ranges)
    source, heading = [_START], rf"\caption{{{text}}}" + "\n\\label{tab:bounds}"
    for body in _floats(rows, room=_LINES_A_FLOAT - len(words) // _CAPTION_CHARACTERS):
        source += [r"\begin{table}[tbp]", heading, _TYPE, *body, _END, r"\end{table}"]
        heading = r"\caption{The previous table, continued.}"
    return "\n".join([*source, r"\endgroup", ""])
