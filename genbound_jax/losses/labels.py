"""What labels mean to a loss: their order, their columns, and whether they leave it anything to measure."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from genbound_jax.core.information import places_in_group
from genbound_jax.losses.findings import Findings
from genbound_jax.losses.halves import codes_by_role
from genbound_jax.losses.left_out import Where, in_some_valid_tuple
from genbound_jax.losses.masked_runs import MaskedRuns, OneModel
from genbound_jax.reading.labels import declared_order
from genbound_jax.reading.parts import as_pandas, is_table
from genbound_jax.support.arrays import ArrayInput, as_array, is_text, is_traced, namespace, ranks
from genbound_jax.support.precision import check_survives, integers_fit

# The size of each class of a half, at one of its n places, and 0 at the others.
ClassSizes = Int[np.ndarray, "*halves n"]
# PyTorch and Hugging Face give this label to padding.
_PADDING = -100
_WITHOUT_PADDING = "`where=lambda labels: (labels != -100).all()`"
FOR_TOKENS = (
    "To certify a tagger, flatten sentences and tokens into one axis, leave padding out with "
    f"{_WITHOUT_PADDING}, and give each token's sentence as `groups`. Over many runs, return each "
    "sentence's mean loss on its real tokens, and measure it with `loss='precomputed'`."
)


def listed(values: Shaped[np.ndarray, "..."]) -> str:
    """The first few distinct values, for a message."""
    if is_traced(values):
        return "traced"
    distinct = np.unique(values).tolist()
    shown = ", ".join(map(repr, distinct[:6]))
    return shown if len(distinct) <= 6 else f"{shown}, ..."


def as_written_numbers(labels: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"] | None:
    """The numbers that text labels spell, if all of them do."""
    try:
        numbers = labels.astype(float)
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() else None


def places_among(
    values: Shaped[np.ndarray, "*shape"], known: Shaped[np.ndarray, " count"]
) -> Int[np.ndarray, "*shape"]:
    """The place of each value among the `known` ones, or -1.

    >>> places_among(np.array(["b", "z", "c"]), np.array(["c", "b"])).tolist()
    [1, -1, 0]
    """
    if is_text(values) != is_text(known):
        return np.full(values.shape, -1, np.int32)
    if is_text(values):
        values, known = values.astype(str), known.astype(str)
    xp = namespace(values)
    order = np.argsort(known)
    nearest = xp.searchsorted(known[order], values).clip(max=len(known) - 1)
    places = xp.asarray(order)[nearest]
    return xp.where(xp.asarray(known)[places] == values, places, -1).astype(np.int32)


def checked_classes(classes: ArrayInput | None) -> Shaped[np.ndarray, " classes"] | None:
    """The label of each column of an output, if the user named them."""
    if classes is None:
        return None
    array = as_array(classes, "classes")
    if is_traced(array) or array.ndim != 1 or not 0 < len(array) == len(np.unique(array)):
        raise ValueError(f"`classes` must list the label of each column once, but is {classes!r:.60}.")
    return array


def classes_in_header(
    outputs: ArrayInput, labels: Shaped[np.ndarray, "..."]
) -> Shaped[np.ndarray, " classes"] | None:
    """The classes after which the columns of a table, or of each run's table, are named, if they are."""
    tables = outputs if isinstance(outputs, list) else [outputs]
    if is_traced(labels) or not tables or not all(map(is_table, tables)):
        return None
    headers = [np.array(list(map(str, as_pandas(table).columns))) for table in tables]
    names = headers[0] if is_text(labels) else as_written_numbers(headers[0])
    if names is None or np.isin(names, labels).sum() < 2:
        return None
    if not all(np.array_equal(header, headers[0]) for header in headers):
        raise ValueError("The runs' tables have different columns. Give each the same classes in one order.")
    return None if np.array_equal(names, np.arange(len(names))) else checked_classes(names)


class Labelling:
    """The labels of every supersample, with all that the user has said about them.

    Args:
        labels: as the user gave them.
        masked: the runs that they must fit.
        m: the size of a tuple.
        classes: the label of each column of the outputs, if known.
        where: the user's condition, if any. Checks pass over the samples that it leaves out.
        findings: where checks of the labels, and of outputs against them, leave what they find.

    Attributes:
        values: shape (k1, n, 2), or (k1, n, 2, tags) for a vector of labels a sample.
    """

    def __init__(
        self,
        labels: ArrayInput,
        masked: MaskedRuns,
        m: int,
        classes: Shaped[np.ndarray, " classes"] | None = None,
        where: Where | None = None,
        *,
        findings: Findings,
    ) -> None:
        self.values, self.classes = masked.labels(labels), classes
        self._order = declared_order(labels)
        self.findings, self.m, self.where = findings, m, where
        if self.values.dtype.kind == "f":
            is_finite = namespace(self.values).isfinite(self.values)
            missing = ~is_finite.reshape(*self.values.shape[:3], -1).all(-1)
            findings.require(
                ~self.among_counted(missing).any(),
                "labels holds NaN or infinity. Give every sample a label, or leave those out by `where`.",
            )

    @property
    def is_ordered(self) -> bool:
        """Whether the labels came with an order of their own."""
        return self._order is not None

    @functools.cached_property
    def _is_counted(self) -> Bool[np.ndarray, "k1 n 2"]:
        assert self.where, "Without a condition every sample counts."
        return in_some_valid_tuple(self.where, self.for_a_function, self.m)

    def among_counted(self, flags: Bool[np.ndarray, "k1 *k2 n 2"]) -> Bool[np.ndarray, "k1 *k2 n 2"]:
        """The flags, cleared for the samples that `where` leaves out of every tuple."""
        if self.where is None or (not is_traced(flags) and not flags.any()):
            return flags
        return flags & (self._is_counted if flags.ndim == 3 else self._is_counted[:, None])

    def check_padding(self) -> None:
        """Refuses to count the label -100, if no other is negative and `classes` does not name it."""
        labels = self.values.reshape(*self.values.shape[:3], -1)
        if labels.dtype.kind not in "if" or (self.classes is not None and _PADDING in self.classes.tolist()):
            return
        is_padding = self.among_counted((labels == _PADDING).any(-1))
        has_negatives = ((labels < 0) & (labels != _PADDING)).any(-1)
        self.findings.require(
            ~is_padding.any() | self.among_counted(has_negatives).any(),
            f"Some labels are {_PADDING}, which marks padding, and would be counted. Leave those samples "
            f"out with {_WITHOUT_PADDING}. For tokens, give `certify` each one's sentence as `groups`. "
            f"If {_PADDING} is a true label, renumber the labels.",
        )

    def single(self, loss: str) -> Shaped[np.ndarray, "k1 n 2"]:
        """One label for each sample, as a built-in loss needs."""
        if self.values.shape[3:] not in ((), (1,)):
            raise ValueError(
                f"The {loss} loss needs one label for each sample, but each has {self.values.shape[3]}. "
                f"Give the class itself, not a one-hot vector, or write a loss of your own. {FOR_TOKENS}"
            )
        self.check_padding()
        return self.values.reshape(self.values.shape[:3])

    def columns(self, loss: str, count: int) -> Int[np.ndarray, "k1 n 2"]:
        """The column of each label among `count`: its place in `classes`, or else the label itself.

        A sample that `where` leaves out may have -1.
        """
        labels = self.single(loss)
        if self.classes is not None and len(self.classes) != count:
            raise ValueError(
                f"The outputs have {count} columns, but `classes` names {len(self.classes)}. "
                "Give one column for each class."
            )

        def complaint() -> str:
            if self.classes is not None:
                return (
                    f"The columns are for the classes {listed(self.classes)}, but the labels are "
                    f"{listed(labels)}. Name the classes alike in both."
                )
            return (
                f"With columns for {count} classes, labels must be class numbers from 0 to "
                f"{count - 1}, but they are {listed(labels)}. Name each column's label with `classes`, "
                "or leave samples without a class out by `where`."
            )

        columns = places_among(labels, np.arange(count) if self.classes is None else self.classes)
        self.findings.require(~self.among_counted(columns < 0).any(), complaint)
        return columns

    def two_columns(self, loss: str) -> Int[np.ndarray, "k1 n 2"]:
        """Codes that are higher for the second of two classes: by `classes`, or in sorted order."""
        if self.classes is not None:
            return self.columns(loss, 2)
        labels = self.single(loss)
        codes, xp = ranks(labels), namespace(labels)
        counted = self.among_counted(np.ones(codes.shape, bool))
        lowest = xp.where(counted, codes, codes.max()).min()
        highest = xp.where(counted, codes, 0).max()
        self.findings.require(
            ((codes == lowest) | (codes == highest) | ~counted).all(),
            lambda: (
                f"scores has two columns, one for each class, but the labels are {listed(labels)}. "
                "Give one score a sample, or labels of two classes."
            ),
        )
        return codes

    def rank(self, values: Shaped[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
        """The ranks of true or predicted labels: by their declared order, as numbers, or by the alphabet."""
        if (order := self._order) is not None:
            places = places_among(values, order)
            self.findings.require(
                (places >= 0).all(),
                lambda: f"Some of {listed(values)} are not among the ordered categories {listed(order)}.",
            )
            return places
        if not is_text(values):
            return ranks(values)
        numbers = as_written_numbers(values)
        if numbers is None:
            self.findings.note(
                "label_order",
                "The labels are text, so they are ranked by the alphabet, with A lowest. If that is not "
                "their order, give numbers or an ordered Categorical.",
            )
        return ranks(values if numbers is None else numbers)

    def note_other_sorting(self) -> None:
        """One score for two classes is often scikit-learn's, which is for the class that it sorts last."""
        if is_traced(self.values) or not (is_text(self.values) or self.is_ordered):
            return
        distinct = np.unique(self.values)
        if len(distinct) == 2 and np.diff(self.rank(distinct)) < 0:
            self.findings.note(
                "label_order",
                "A higher score was taken to mean the label that comes later in their order. scikit-learn "
                "sorts these two labels the other way round. If the scores are an estimator's, give its "
                "`classes`.",
            )

    @functools.cached_property
    def for_a_function(self) -> Shaped[np.ndarray, "k1 n 2 ..."]:
        """The labels as `where` gets them: as they are if JAX can hold them, and else as their ranks."""
        labels = self.values
        if is_text(labels):
            return self._ranks_of_text()
        if labels.dtype.kind not in "biuf" or not integers_fit(labels):
            self.findings.note(
                "label_ranks",
                f"JAX cannot hold these {labels.dtype} labels, so the loss got their ranks. If it does "
                "arithmetic with them, give small numbers.",
            )
            return ranks(labels)
        check_survives(labels, "labels")
        return labels

    def for_a_loss(self) -> Shaped[np.ndarray, "k1 n 2 ..."]:
        """The same for a user's loss. Text that names a column becomes its number, so that it can index."""
        if self.classes is not None and is_text(self.values):
            columns = places_among(self.values, self.classes)
            unknown = np.asarray((columns < 0).reshape(*columns.shape[:3], -1).any(-1))
            if not self.among_counted(unknown).any():
                return columns
        return self.for_a_function

    def _ranks_of_text(self) -> Int[np.ndarray, "k1 n 2 ..."]:
        if self.is_ordered:
            return self.rank(self.values)
        numbers, spellings = as_written_numbers(self.values), ranks(self.values)
        if numbers is None:
            return spellings
        # "1" and "1.0" stay different labels.
        return ranks(ranks(numbers).astype(np.int64) * self.values.size + spellings)


class Needs(NamedTuple):
    """What a half's labels must offer a loss at m: in words, and as a test of the sizes of its classes."""

    words: str
    test: Callable[[ClassSizes, int], Bool[np.ndarray, "*halves"]]


def _class_sizes(labels: Int[np.ndarray, "*halves n"]) -> ClassSizes:
    xp = namespace(labels)
    places = places_in_group(xp.sort(labels))
    is_last = xp.roll(places, -1, -1) == 0
    return xp.where(is_last, places + 1, 0)


def check_needs(
    loss: str,
    needs: Needs,
    m: int,
    codes: Int[np.ndarray, "k1 n 2"],
    masked: MaskedRuns,
    findings: Findings,
    *,
    refuse: bool = True,
) -> None:
    """Refuses labels with which no half of any run has what the loss needs, and notes if some lack it."""
    runs = masked.k1 * masked.k2
    offered = needs.test(_class_sizes(codes_by_role(codes, masked)), m)
    cause = f"The {loss} loss at m = {m} needs {needs.words}"
    is_one_model = isinstance(masked, OneModel)

    def complaint() -> str:
        lack = (
            f"that is not among the {masked.n} samples"
            if is_one_model
            else f"no half of the {masked.n} rows has that"
        )
        return (
            f"{cause}, but {lack}, so it would measure nothing. Check the labels, choose another loss, or "
            f"{masked.more_rows}."
        )

    if refuse:
        findings.require(offered.any(), complaint)
    if not masked.traced and not offered.all():
        lack = (
            "The samples lack"
            if is_one_model
            else f"In {(~offered.all(1)).sum()} of {runs} runs a half lacks"
        )
        findings.note(
            "needs",
            f"{cause}. {lack} that, so the loss says little about the model. Check the labels, or "
            f"{masked.more_rows}.",
        )
