"""One loss on the runs of one estimate: what the user gave, and what its labels mean on those runs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Int, Shaped

from genbound_jax import devices
from genbound_jax.counting.source import LossRange, Source
from genbound_jax.losses.findings import Findings
from genbound_jax.losses.labels import as_written_numbers, listed, places_among, ranks_of_text
from genbound_jax.losses.masked_runs import MaskedRuns
from genbound_jax.losses.options import Options
from genbound_jax.losses.outputs import Output
from genbound_jax.losses.where import Condition, Restricted, Where, in_some_valid_tuple, try_on_host
from genbound_jax.reading.labels import declared_order
from genbound_jax.support.arrays import ArrayInput, is_text, is_traced, namespace, ranks
from genbound_jax.support.precision import check_survives, integers_fit

if TYPE_CHECKING:
    import pandas

# A user's loss: from the outputs of one tuple, and perhaps its labels, to one number.
TupleFunction = Callable[..., ArrayLike]
# PyTorch and Hugging Face give this label to padding.
_PADDING = -100
_WITHOUT_PADDING = "`where=lambda labels: (labels != -100).all()`"
FOR_TOKENS = (
    "To certify a tagger, flatten sentences and tokens into one axis, leave padding out with "
    f"{_WITHOUT_PADDING}, and give each token's sentence as `groups`. Over many runs, return each "
    "sentence's mean loss on its real tokens, and measure it with `loss='precomputed'`."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Given:
    """The checked arguments of one loss, with the rows of outputs and labels in one order.

    Attributes:
        loss: a name, or the user's function.
        output: what the loss reads, or stored losses.
        labels: as the user gave them, if any.
        index: the names of their rows, if either came from pandas.
        classes: the label of each column of the outputs, if they were named.
        m: the size of a tuple. None stands for all rows.
        where: the user's own condition, if any.
        loss_range: the declared range. It is None if the loss needs one and got none.
        options: those of a built-in loss.
        own_thresholds: the user's thresholds, if any.
    """

    loss: str | TupleFunction
    output: Output
    labels: ArrayInput | None = None
    index: pandas.Index | None = None
    classes: Shaped[np.ndarray, " classes"] | None = None
    m: int | None = 1
    where: Where | None = None
    loss_range: LossRange | None = None
    options: Options = dataclasses.field(default_factory=Options)
    own_thresholds: ArrayInput | None = None


class Binding(Findings):
    """What was given, on some runs. Each step that reads the outputs takes it, and leaves its findings here.

    Labels are checked when they are first read, and checks pass over the samples that `where` leaves out.

    Attributes:
        m: the size of a tuple on these runs.
        classes: those that were given, or else those in the header of a table.
        read_as: in a few words, how the outputs were read. It stays None for stored losses and a function.
    """

    def __init__(self, given: Given, masked: MaskedRuns, m: int) -> None:
        super().__init__()
        masked.check_m(m)
        self.given, self.masked, self.m = given, masked, m
        self.output, self.classes = given.output, given.classes
        self.read_as: str | None = None
        self._order = declared_order(given.labels)

    @property
    def is_ordered(self) -> bool:
        """Whether the labels came with an order of their own."""
        return self._order is not None

    @functools.cached_property
    def _unchecked_labels(self) -> Shaped[np.ndarray, "k1 n 2 *tags"]:
        return self.masked.labels(self.given.labels)

    @functools.cached_property
    def labels(self) -> Shaped[np.ndarray, "k1 n 2 *tags"]:
        """The labels of every supersample. A sample may have a vector of them."""
        labels = self._unchecked_labels
        if labels.dtype.kind == "f":
            missing = ~namespace(labels).isfinite(labels).reshape(*labels.shape[:3], -1).all(-1)
            self.require(
                ~self.among_counted(missing).any(),
                "labels holds NaN or infinity. Give every sample a label, or leave those out by `where`.",
            )
        return labels

    @functools.cached_property
    def is_counted(self) -> Bool[np.ndarray, "k1 n 2"]:
        """Which samples `where` does not leave out of every tuple."""
        if self.given.where is None:
            return np.ones((self.masked.k1, self.masked.n, 2), bool)
        return in_some_valid_tuple(self.given.where, self._for_a_function, self.m)

    def among_counted(self, flags: Bool[np.ndarray, "k1 *k2 n 2"]) -> Bool[np.ndarray, "k1 *k2 n 2"]:
        """The flags, cleared for the other samples."""
        if self.given.where is None or (not is_traced(flags) and not flags.any()):
            return flags
        return flags & (self.is_counted if flags.ndim == 3 else self.is_counted[:, None])

    def check_padding(self) -> None:
        """Refuses to count the label -100, if no other is negative and `classes` does not name it."""
        labels = self.labels.reshape(*self.labels.shape[:3], -1)
        if labels.dtype.kind not in "if" or (self.classes is not None and _PADDING in self.classes.tolist()):
            return
        is_padding = self.among_counted((labels == _PADDING).any(-1))
        has_negatives = ((labels < 0) & (labels != _PADDING)).any(-1)
        self.require(
            ~is_padding.any() | self.among_counted(has_negatives).any(),
            f"Some labels are {_PADDING}, which marks padding, and would be counted. Leave those samples "
            f"out with {_WITHOUT_PADDING}. For tokens, give `certify` each one's sentence as `groups`. "
            f"If {_PADDING} is a true label, renumber the labels.",
        )

    def single(self) -> Shaped[np.ndarray, "k1 n 2"]:
        """One label for each sample, as a built-in loss needs."""
        tags = self.labels.shape[3:]
        if tags not in ((), (1,)):
            raise ValueError(
                f"The {self.given.loss} loss needs one label for each sample, but each has {tags[0]}. "
                f"Give the class itself, not a one-hot vector, or write a loss of your own. {FOR_TOKENS}"
            )
        self.check_padding()
        return self.labels.reshape(self.labels.shape[:3])

    def columns(self, count: int) -> Int[np.ndarray, "k1 n 2"]:
        """The column of each label among `count`: its place in `classes`, or else the label itself.

        A sample that `where` leaves out may have -1.
        """
        labels = self.single()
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
        self.require(~self.among_counted(columns < 0).any(), complaint)
        return columns

    def two_columns(self) -> Int[np.ndarray, "k1 n 2"]:
        """Codes that are higher for the second of two classes: by `classes`, or in sorted order."""
        if self.classes is not None:
            return self.columns(2)
        labels = self.single()
        codes, xp = ranks(labels), namespace(labels)
        lowest = xp.where(self.is_counted, codes, codes.max()).min()
        highest = xp.where(self.is_counted, codes, 0).max()
        self.require(
            ((codes == lowest) | (codes == highest) | ~self.is_counted).all(),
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
            self.require(
                (places >= 0).all(),
                lambda: f"Some of {listed(values)} are not among the ordered categories {listed(order)}.",
            )
            return places
        if not is_text(values):
            return ranks(values)
        numbers = as_written_numbers(values)
        if numbers is None:
            self.note(
                "label_order",
                "The labels are text, so they are ranked by the alphabet, with A lowest. If that is not "
                "their order, give numbers or an ordered Categorical.",
            )
        return ranks(values if numbers is None else numbers)

    @functools.cached_property
    def _for_a_function(self) -> Shaped[np.ndarray, "k1 n 2 ..."]:
        """The labels as `where` gets them: as they are if JAX can hold them, and else as their ranks."""
        labels = self._unchecked_labels
        if is_text(labels):
            return self.rank(labels) if self.is_ordered else ranks_of_text(labels)
        if labels.dtype.kind not in "biuf" or not integers_fit(labels):
            self.note(
                "label_ranks",
                f"JAX cannot hold these {labels.dtype} labels, so the loss got their ranks. If it does "
                "arithmetic with them, give small numbers.",
            )
            return ranks(labels)
        check_survives(labels, "labels")
        return labels

    def for_a_loss(self) -> Shaped[np.ndarray, "k1 n 2 ..."]:
        """The same for a user's loss. Text that names a column becomes its number, so that it can index."""
        if is_text(self.labels) and self.classes is not None:
            columns = places_among(self.labels, self.classes)
            unknown = np.asarray((columns < 0).reshape(*columns.shape[:3], -1).any(-1))
            if not self.among_counted(unknown).any():
                return columns
        return self._for_a_function

    @functools.cached_property
    def conditions(self) -> tuple[Condition, ...]:
        """The user's `where`, if there is one, once it has been tried on the labels."""
        where = self.given.where
        if where is None:
            return ()
        if not is_traced(self.labels) and not self.masked.traced:
            try_on_host(where, self.m, self.labels, self._for_a_function, is_ordered=self.is_ordered)
        return (Condition(devices.fresh(where), self._for_a_function),)

    def restricted(self, source: Source, *own: Condition) -> Source:
        """A loss on the tuples that meet its `own` conditions and the user's."""
        conditions = (*own, *self.conditions)
        return Restricted(source, conditions, self.masked) if conditions else source
