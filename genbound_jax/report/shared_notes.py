"""The notes of several reports, each said once for all the reports that have it."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from typing import NamedTuple

from genbound_jax.report import series
from genbound_jax.report.notes import Note, Severity
from genbound_jax.report.values import Report

# A number that is no part of a name.
_FIGURE = re.compile(r"(?<![\w.-])(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?%?)(?!\w|\.\d)")
_MOST_NAMED = 4


class SharedNote(NamedTuple):
    """One note of one or more reports.

    Attributes:
        note: its text. A figure in which the reports differ is given as a range.
        reports: those that have it.
        subject: words that tell them from the other reports. It is empty if there are no others.
        mark: a letter that stands for it in a table.
    """

    note: Note
    reports: list[Report]
    subject: str
    mark: str

    def named(self) -> str:
        """The note after the words that say whom it is about."""
        return f"{self.subject}: {self.note}" if self.subject else str(self.note)

    def caution(self) -> str:
        """Only what it found, for a figure or a paragraph."""
        subject = f" ({self.subject})" if self.subject else ""
        return f"Caution{subject}: {self.note.finding}"

    def marked(self) -> str:
        """The note as it stands below a table."""
        return f"Note {self.mark}: {self.note}"


def _span(figures: Sequence[str]) -> str:
    ordered = sorted(figures, key=lambda figure: float(figure.replace(",", "").removesuffix("%")))
    least, most = ordered[0], ordered[-1]
    return least if least == most else f"{least} to {most}"


def _merged(notes: Sequence[Note]) -> Note:
    """One note for several that differ only in their figures.

    >>> _merged([Note("12 of 20 runs diverged."), Note("3 of 20 runs diverged.")])
    '3 to 12 of 20 runs diverged.'
    """
    pieces = zip(*map(_FIGURE.split, notes), strict=True)
    # Words and figures take turns.
    merged = [_span(alike) if place % 2 else alike[0] for place, alike in enumerate(pieces)]
    return Note("".join(merged), notes[0].kind)


def _subject(own: Sequence[Report], reports: Sequence[Report]) -> str:
    """The shortest labels that fit the reports in `own` and no others."""
    ids = set(map(id, own))
    others = [report for report in reports if id(report) not in ids]
    if not others:
        return ""
    places = {id(report): place for place, report in enumerate(reports, 1)}
    labellers: list[series.Labeller] = [
        series.learner_labeller(reports),
        series.measure_labeller(reports),
        series.size_label,
        series.report_labeller(reports),
        lambda report: f"report {places[id(report)]}",
    ]
    for label in labellers:
        labels = list(series.grouped(own, label))
        if all(labels) and set(labels).isdisjoint(map(label, others)):
            break
    labels = series.at_most(_MOST_NAMED, labels)
    return "; ".join(labels) if any("," in each for each in labels) else series.listed(labels)


def _letters(place: int) -> str:
    rounds, letter = divmod(place, len(string.ascii_lowercase))
    return string.ascii_lowercase[letter] * (rounds + 1)


def shared_notes(reports: Sequence[Report], severity: Severity = "serious") -> list[SharedNote]:
    """The reports' notes of one severity. Those that differ only in their figures become one."""
    alike: dict[tuple[str, ...], list[tuple[Report, Note]]] = {}
    for report in reports:
        for note in report.notes:
            if note.severity == severity:
                words = _FIGURE.split(note)[::2]
                alike.setdefault((note.kind, *words), []).append((report, note))
    shared = []
    for place, found in enumerate(alike.values()):
        own = [report for report, _ in found]
        note = _merged([note for _, note in found])
        shared.append(SharedNote(note, own, _subject(own, reports), _letters(place)))
    return shared


def marks_of(report: Report, shared: Sequence[SharedNote]) -> str:
    """The letters of the notes that a report has, such as "a,c"."""
    return ",".join(each.mark for each in shared if any(report is own for own in each.reports))
