"""A learner's output as a typed value: its numbers, and the kind that its name gives them.

`tuple_losses`, `study` and the commands all choose through `choose_output`, so they cannot disagree.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from jaxtyping import PyTree

from genbound_jax.support.arrays import ArrayInput

# What a built-in loss needs of each sample.
Reads = Literal["classes", "chances", "values", "scores", "embeddings", "views", "losses"]
# What an output holds. Predictions are predicted labels or numbers. Margins are a decision function's
# scores, with one for each class, or of two classes only that of the second.
Kind = Literal["predictions", "logits", "probabilities", "margins", "scores", "embeddings", "losses"]

# The keys of an input file, or of a dict of outputs.
OUTPUT_NAMES: dict[str, Kind] = {
    "logits": "logits",
    "probabilities": "probabilities",
    "predictions": "predictions",
    "scores": "scores",
    "embeddings": "embeddings",
    "losses": "losses",
}
# A study keeps an estimator's outputs under the names of its methods.
ESTIMATOR_METHODS: dict[str, Kind] = {
    "predict": "predictions",
    "predict_proba": "probabilities",
    "predict_log_proba": "logits",
    "decision_function": "margins",
    "transform": "embeddings",
}
_KIND_OF_KEY = OUTPUT_NAMES | ESTIMATOR_METHODS
# What `output` may call an array. As a key, "labels" holds the true ones.
OUTPUT_KINDS: dict[str, Kind] = {"labels": "predictions"} | _KIND_OF_KEY  # type: ignore[assignment]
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
_NOT_LOSSES = ("predictions", "logits", "probabilities", "margins", "scores", "embeddings")
# What each can read if the user asks for it. The others take any numbers that are no losses.
_TAKES: dict[Reads, tuple[str, ...]] = {
    "classes": ("predictions", "logits", "probabilities", "margins", "scores"),
    "chances": _BY_CLASS,
    "losses": ("losses", "predictions", "scores"),
}


class Output(NamedTuple):
    """The array that a loss reads. Its kind is None if it came without a name that tells."""

    values: ArrayInput
    kind: Kind | None = None

    @property
    def words(self) -> str:
        """Its kind, for a reader."""
        return "a decision function's scores" if self.kind == "margins" else str(self.kind)


def has_class_columns(name: str) -> bool:
    """Whether the output that this name asks for may have a column for each class."""
    return any(_KIND_OF_KEY.get(key) in _BY_CLASS for key in _names_of(name))


def names_for(
    reads: Reads, classes: int | None, *, ordered: bool = False, output: str | None = None
) -> tuple[str, ...]:
    """The names of the outputs that can serve a loss, the best first.

    Args:
        reads: what the loss needs of each sample.
        classes: how many classes a classifier has.
        ordered: whether the labels declare an order.
        output: the user's name for the output to read.

    >>> names_for("chances", 3, output="probabilities"), names_for("scores", 3, ordered=True)
    (('probabilities', 'predict_proba'), ('scores', 'predict'))
    """
    if output is not None:
        return _names_of(output)
    if reads != "scores" or (classes or 0) <= 2:
        return _BEST_FIRST[reads]
    if ordered:  # Of several grades, the only single score is the predicted grade.
        return ("scores", "predict")
    # The last serves a regressor, whose labels are numbers and no classes.
    return ("scores", "probabilities", "logits", "predict_proba", "decision_function", "predict")


def _names_of(output: str) -> tuple[str, ...]:
    """The keys that can hold what a user asked for. The name of a kind stands for its methods too."""
    if output not in OUTPUT_KINDS or output in ESTIMATOR_METHODS:
        return (output,)
    kinds = ("scores", "margins") if output == "scores" else (OUTPUT_KINDS[output],)
    return tuple(key for key, kind in _KIND_OF_KEY.items() if kind in kinds)


def named_output(outputs: PyTree[ArrayInput], output: str) -> Output:
    """What `output` names: an entry of a dict, or else the kind of the only array.

    >>> named_output([0.9], "probabilities"), named_output({"head": [2.0], "trunk": [1.0]}, "head")
    (Output(values=[0.9], kind='probabilities'), Output(values=[2.0], kind=None))
    """
    if not isinstance(output, str):
        raise ValueError(f"`output` must be a name, such as 'logits', but is {output!r:.60}.")
    entries = _entries(outputs)
    if entries is None and output in OUTPUT_KINDS:
        return Output(outputs, OUTPUT_KINDS[output])
    if entries is None:
        raise ValueError(
            f"For one array, `output` says what it holds, but is {output!r}. Choose from labels, "
            f"{', '.join(OUTPUT_NAMES)}."
        )
    for key in _names_of(output):
        if key in entries:
            return Output(entries[key], _KIND_OF_KEY.get(key))
    if output in OUTPUT_KINDS and len(entries) == 1 and not entries.keys() & OUTPUT_KINDS.keys():
        (values,) = entries.values()
        return Output(values, OUTPUT_KINDS[output])
    raise ValueError(f"There is no output {output!r}. The outputs are {', '.join(map(str, entries))}.")


def _entries(outputs: PyTree[ArrayInput]) -> Mapping[str, ArrayInput] | None:
    """The outputs by name, if they have names."""
    if hasattr(outputs, "_asdict"):
        return outputs._asdict()
    return outputs if isinstance(outputs, Mapping) else None


def choose_output(outputs: PyTree[ArrayInput], loss: str, wanted: tuple[str, ...]) -> Output:
    """The output that a built-in loss reads if the user names none: the only one, or the first `wanted`.

    >>> choose_output({"embeddings": [1.0], "logits": [2.0]}, "zero_one", names_for("classes", None))
    Output(values=[2.0], kind='logits')
    """
    entries = _entries(outputs)
    if entries is None:
        return Output(outputs)
    for key in wanted:
        if key in entries:
            return Output(entries[key], _KIND_OF_KEY[key])
    if len(entries) == 1 and not entries.keys() & OUTPUT_NAMES.keys():
        ((key, values),) = entries.items()
        return Output(values, _KIND_OF_KEY.get(key))
    of_estimator = entries.keys() & ESTIMATOR_METHODS.keys()
    offered = [name for name in wanted if (name in ESTIMATOR_METHODS) == bool(of_estimator)] or wanted
    raise ValueError(
        f"The key {' or '.join(offered)} is missing, and the {loss} loss needs it. "
        f"The outputs are {', '.join(map(str, entries)) or 'none'}."
    )


def check_kind(output: Output, loss: str, reads: Reads) -> None:
    """Refuses an output whose name says that the loss cannot read it."""
    if output.kind not in (None, *_TAKES.get(reads, _NOT_LOSSES)):
        wanted = [name for name in _BEST_FIRST[reads] if name in OUTPUT_NAMES]
        raise ValueError(f"The {loss} loss reads {' or '.join(wanted)}, but the outputs are {output.words}.")
