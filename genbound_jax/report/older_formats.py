"""What reports of formats 1 to 3 did not store, worked out from what they did."""

from __future__ import annotations

import re

from genbound_jax.report.notes import Note

# These formats kept a note's text alone. By kind, how each routine note starts.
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


def thresholds_by_name(loss: str) -> int:
    """Reports that were stored without `thresholds` have only the name of their loss to tell by."""
    return sum(word in ("pair", "triplet", "npair", "quadruplet", "clip") for word in loss.split())
