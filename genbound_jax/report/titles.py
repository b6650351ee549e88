"""The names of losses, bounds and values as a paper would print them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from genbound_jax.report.values import Report, Setting

_BOUND_TITLES = {
    "square_root": "Square-root",
    "binary_kl": "Binary KL",
    "fast_rate": "Fast-rate",
    "variance": "Variance",
    "sgld_square_root": "SGLD square-root",
    "sgld_kl": "SGLD KL",
    "sgld_square_root_estimate": "Estimated SGLD square-root",
    "sgld_kl_estimate": "Estimated SGLD KL",
}
_LOSS_TITLES = {
    "zero_one": "0/1 error",
    "cross_entropy": "Cross-entropy",
    "squared_error": "Squared error",
    "pair": "Pair error",
    "triplet": "Triplet error",
    "npair": "N-pair error",
    "quadruplet": "Quadruplet error",
    "triplet_order": "Triplet order error",
    "quadruplet_order": "Quadruplet order error",
    "recall_error": "Recall error",
    "retrieval": "Retrieval error",
    "info_nce": "InfoNCE loss",
    "auc": "Pairwise ranking error",
    "auc_error": "1 - AUC",
    "listwise": "Listwise ranking error",
    "clip": "CLIP matching error",
    "one_minus_probability": "1 - probability of the true class",
    "stored": "Stored loss",
    "custom": "Custom loss",
}


def shown(value: Setting | None) -> str:
    """A value as a label. Floats keep six digits, and a function without a name is "custom"."""
    if value is None:
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value).replace("<lambda>", "custom")


def listed(words: Sequence[str]) -> str:
    """Words as a sentence lists them.

    >>> listed(["a", "b", "c"])
    'a, b and c'
    """
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def range_text(report: Report) -> str:
    """The range of a report's loss, such as "[0, 5]"."""
    return "[{:.4g}, {:.4g}]".format(*report.loss_range)


def bound_title(name: str) -> str:
    """The title of a bound. One that has none keeps its name."""
    return _BOUND_TITLES.get(name, name)


def loss_title(loss: str) -> str:
    """The title of a loss, with its options. A mixture, or a user's function, keeps its name.

    >>> loss_title("zero_one"), loss_title("recall_error(k=5)"), loss_title("<lambda>")
    ('0/1 error', 'Recall error (k=5)', 'Custom loss')
    """
    parts = re.fullmatch(r"(\w+)(\([^()]*\))?", shown(loss))
    if parts is None:
        return shown(loss)
    name, options = parts.groups()
    return " ".join(filter(None, [_LOSS_TITLES.get(name, name), options]))


def measure_title(report: Report) -> str:
    """The name that the user gave to a report's measure, or else the title of its loss."""
    if report.measure and report.measure != report.loss:
        return report.measure
    return loss_title(report.loss)
