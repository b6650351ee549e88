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
