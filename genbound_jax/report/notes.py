"""Notes: what a reader should know about a result, and how much each of them matters."""

from __future__ import annotations

import re
from typing import Literal, Self

Severity = Literal["serious", "routine"]

# These kinds give advice, or say where figures came from. Any other kind undermines its result's figures.
_ROUTINE_KINDS = {
    # What would give limits, or narrower intervals.
    "few_masks",
    "few_tuples",
    "more_masks",
    "more_supersamples",
    "more_data",
    "more_tuples",
    # What the intervals are for.
    "one_supersample",
    "no_indices",
    "old_report",
    # Which runs, samples and files were measured.
    "origin",
    "prefix",
    "left_out",
    "no_logits",
    "passed_over",
    "queries",
    "alike_samples",
    # Further figures.
    "sgld",
    "unbalanced",
    "slightly_clipped",
    "coarse_grid",
    "grid",
    "floor",
}


class Note(str):
    """A sentence or two about a result. It never quotes a label or a sample, since results are shared.

    Attributes:
        kind: a short name for what it is about. Notes of one kind have the same severity.

    >>> Note("3 of 8 runs diverged.", "diverged").severity
    'serious'
    """

    kind: str

    def __new__(cls, text: str, kind: str = "other") -> Self:
        note = super().__new__(cls, text)
        note.kind = kind
        return note

    @property
    def severity(self) -> Severity:
        """A serious note undermines the figures, so every view of them shows it."""
        return "routine" if self.kind in _ROUTINE_KINDS else "serious"

    @property
    def is_serious(self) -> bool:
        """Whether its severity is "serious"."""
        return self.severity == "serious"

    @property
    def finding(self) -> str:
        """Its first sentence, which says what was found."""
        return re.split(r"(?<=\.) (?=[A-Z`])", self, maxsplit=1)[0]


# Formats 1 to 3 kept a note's text alone. By kind, how each routine note starts.
_OPENINGS = {
    "few_masks": r"No limits( or intervals)?: \d|One pair of masks gives no interval",
    "few_tuples": r"No limits: they need",
    "more_masks": r"The limit of \w+ is estimated at",
    "one_supersample": r"The intervals are for this one supersample|With k1 = 1 the intervals",
    "no_indices": r"The intervals are for supersamples that share no",
    "overlap": r"The supersamples share \d+% of their samples",
    "origin": r"These runs are those of",
    "prefix": r"Only the first \d+ x \d+ of",
    "left_out": r"[\d,]+ of [\d,]+ samples are in every run or in none",
    "no_logits": r"\d+ of \d+ runs, such as .* have no logits",
    "passed_over": r"These files were passed over",
    "queries": r"The logits are of up to \d+ queries",
    "sgld": r"SGLD's valid form",
    "slightly_clipped": r"(0\.\d+|[\d.]+e-\d+)% of the losses were clipped",
    "grid": r"Use `grid=2`|The losses are not 0/1",
    "floor": r"The floor is most of the bound",
}
# Three notes quoted labels. Each pattern is replaced by the words beside it.
_QUOTATIONS = {
    r"(?<=values that no label takes): .*(?=\. They all count as errors)": "",
    r"(?<=ranked by the alphabet, lowest first): .*(?=\. If that is not their order)": "",
    r"(?<=^A higher score was taken to mean ).*(?=\. scikit-learn sorts)": "the higher of the two labels",
}


def recognised_note(text: str) -> Note:
    """A note that was stored as text alone, with its kind and without the labels that it quoted."""
    for quotation, replacement in _QUOTATIONS.items():
        text = re.sub(quotation, replacement, text, flags=re.DOTALL)
    for kind, opening in _OPENINGS.items():
        if re.match(opening, text):
            return Note(text, kind)
    return Note(text)
