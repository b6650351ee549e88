"""Which of a learner's outputs a loss reads, and what its numbers mean.

`tuple_losses`, `study` and the commands all choose through `choose_output`, so they cannot disagree.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, PyTree, Shaped

from genbound_jax.support.arrays import ArrayInput, namespace

# What a built-in loss needs of each sample.
Reads = Literal["classes", "chances", "values", "scores", "embeddings", "views", "losses"]
# What an output holds. A margin is as a logit, but of two classes there is only that of the second.
Meaning = Literal["logits", "probabilities", "margins", "predictions", "scores", "embeddings", "losses"]

# The keys of an input file, or of a dict of outputs.
OUTPUT_NAMES: dict[str, Meaning] = {
    "logits": "logits",
    "probabilities": "probabilities",
    "predictions": "predictions",
    "scores": "scores",
    "embeddings": "embeddings",
    "losses": "losses",
}
# A study keeps an estimator's outputs under the names of its methods.
ESTIMATOR_METHODS: dict[str, Meaning] = {
    "predict": "predictions",
    "predict_proba": "probabilities",
    "predict_log_proba": "logits",
    "decision_function": "margins",
    "transform": "embeddings",
}
_MEANINGS = OUTPUT_NAMES | ESTIMATOR_METHODS
_BY_CLASS = ("logits", "probabilities", "margins")
_BEST_FIRST: dict[Reads, tuple[str, ...]] = {
    "classes": ("logits", "predictions", "probabilities", "predict"),
    "chances": ("logits", "probabilities", "predict_proba", "predict_log_proba"),
    "values": ("predictions", "scores", "predict"),
    "scores": ("scores", "logits", "probabilities", "decision_function", "predict_proba", "predict"),
    "embeddings": ("embeddings", "transform"),
    "views": ("embeddings", "transform"),
    "losses": ("losses",),
}
# Probabilities in half precision sum to 1 only this nearly.
_SUM_TOLERANCE = 1e-2


class Output(NamedTuple):
    """The array that a loss reads. If it came without a name, only its shape and values tell its meaning."""

    values: ArrayInput
    meaning: Meaning | None = None

    @property
    def has_class_columns(self) -> bool:
        """Whether it is known to have a column for each class."""
        return self.meaning in _BY_CLASS


def has_class_columns(name: str) -> bool:
    """Whether an output of this name has a column for each class."""
    return _MEANINGS.get(name) in _BY_CLASS


def names_for(reads: Reads, classes: int | None) -> tuple[str, ...]:
    """The names of the outputs that can serve a loss, the best first. `classes` counts the classes."""
    if reads == "scores" and (classes or 0) > 2:
        return ("scores", "predict")  # With more than two classes, the only single score is the prediction.
    return _BEST_FIRST[reads]


def _named_output(outputs: Mapping[str, ArrayInput], name: str) -> Output:
    """One output of a dict, with the meaning of its name."""
    return Output(outputs[name], _MEANINGS.get(name))


def choose_output(outputs: PyTree[ArrayInput], loss: str, reads: Reads, classes: int | None) -> Output:
    """The output that a built-in loss reads: the only one, or the best of a dict.

    >>> choose_output({"embeddings": [1.0], "logits": [2.0]}, "zero_one", "classes", None)
    Output(values=[2.0], meaning='logits')
    """
    if hasattr(outputs, "_asdict"):
        outputs = outputs._asdict()
    if not isinstance(outputs, Mapping):
        return Output(outputs)
    wanted = names_for(reads, classes)
    for name in wanted:
        if name in outputs:
            return _named_output(outputs, name)
    if len(outputs) == 1 and not outputs.keys() & OUTPUT_NAMES.keys():
        (chosen_method,) = outputs
        return _named_output(outputs, chosen_method)
    of_estimator = outputs.keys() & ESTIMATOR_METHODS.keys()
    offered = [name for name in wanted if (name in ESTIMATOR_METHODS) == bool(of_estimator)]
    raise ValueError(
        f"The key {' or '.join(offered)} is missing, and the {loss} loss needs it. "
        f"The outputs are {', '.join(map(str, outputs)) or 'none'}."
    )


def are_probabilities(columns: Shaped[np.ndarray, "*samples classes"]) -> Bool[np.ndarray, ""]:
    """Whether each sample's columns are at least 0 and sum to 1, but for the samples with NaN."""
    xp = namespace(columns)
    with np.errstate(invalid="ignore"):
        sums = columns.sum(-1, dtype=xp.promote_types(columns.dtype, np.float32))
        is_distribution = (columns.min(-1) >= 0) & (abs(sums - 1) < _SUM_TOLERANCE)
    return (is_distribution | xp.isnan(sums)).all()


def both_logits(second: Shaped[np.ndarray, "*samples"]) -> Shaped[np.ndarray, "*samples 2"]:
    """The logits (0, z) of two classes, from the margin z of the second."""
    xp = namespace(second)
    return xp.stack([xp.zeros_like(second), second], -1)
