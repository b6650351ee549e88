"""The runs that a loss is measured on, and how outputs and labels are laid out over them."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Int, Shaped

from genbound_jax.losses.findings import Findings, Truth
from genbound_jax.report import Note
from genbound_jax.support.arrays import (
    MAX_ROWS,
    ArrayInput,
    as_array,
    as_masks,
    as_numbers,
    check_count,
    namespace,
)

AS_MEMBERS = " If your masks say which samples each run trained on, give them as `members`."


class MaskedRuns:
    """The masks of one estimate. Losses take their shapes from it, and never change it.

    Attributes:
        masks: shape (k1, k2, n).
        n: the number of rows. With a base, more samples than that train.
        more_rows: the remedy for having too few.
        run_shape: the run axes as the user has them, (k2,) or (k1, k2).
        traced: whether the estimate must be a pure JAX function.
        sound: false if traced masks are such that others would have been refused.
        notes: what a reader of the report should know about the masks.
        positions: for an unpaired design, the place of each row's sample among those given.
    """

    unpaired = False
    more_rows = "use more rows, which are most where n is half of the pool"
    sound: Truth = True
    notes: tuple[Note, ...] = ()
    positions: Int[np.ndarray, " n"]

    def __init__(self, masks: ArrayInput, *, traced: bool) -> None:
        given = as_masks(masks)
        self._start(given.reshape(-1, *given.shape[-2:]), given.shape[:-1], traced=traced)
        findings = Findings()
        findings.require(
            (self.masks != self.masks[:, :1]).any(),
            "All runs of a supersample share one mask, so nothing can show what a mask changes. "
            "Train each run on a mask of its own." + AS_MEMBERS,
        )
        self.sound = findings.sound

    def _start(self, masks: Bool[np.ndarray, "k1 k2 n"], run_shape: tuple[int, ...], *, traced: bool) -> None:
        self.masks, self.run_shape = masks, run_shape
        self.k1, self.k2, self.n = self.masks.shape
        self.traced = traced

    def check_m(self, m: int) -> None:
        """Refuses a size of tuples that these runs cannot measure."""
        if m > self.n:
            raise ValueError(
                f"A tuple of m = {m} needs {m} distinct rows, but the runs have {self.n:,}. Lower m, or "
                f"{self.more_rows}."
            )

    def by_column(self, array: Shaped[np.ndarray, "..."], name: str) -> Shaped[np.ndarray, "k1 k2 n 2 ..."]:
        """Outputs with both run axes and a column axis. If flat, sample 2i + c is row i, column c."""
        paired, flat = (*self.run_shape, self.n, 2), (*self.run_shape, 2 * self.n)
        for lead in (paired, flat):
            if array.shape[: len(lead)] == lead:
                return array.reshape(self.k1, self.k2, self.n, 2, *array.shape[len(lead) :])
        looks_unpaired = array.shape[: len(paired) - 1] == paired[:-1]
        raise ValueError(
            f"{name} has shape {array.shape}, but masks of shape {paired[:-1]} need it to start with "
            f"{paired} or {flat}: every run's output on both samples of every row."
            + (AS_MEMBERS if looks_unpaired else "")
        )

    def labels(self, value: ArrayInput) -> Shaped[np.ndarray, "k1 n 2 *tags"]:
        """The labels of each supersample, with the values and type given. A sample may have a vector."""
        labels, k1, n = as_array(value, "labels"), self.k1, self.n
        layouts = ((n, 2), (2 * n,), (k1, n, 2), (k1, 2 * n))
        if labels.shape in layouts:
            tags: tuple[int, ...] = ()
        elif labels.shape[:-1] in layouts and labels.size:
            tags = labels.shape[-1:]
        else:
            raise ValueError(
                f"labels has shape {labels.shape}, but the masks need {(n, 2)} or {(k1, n, 2)}, "
                f"or {2 * n} labels a supersample in the flat layout. A vector of labels is a further axis."
                + (AS_MEMBERS if labels.shape == (n,) else "")
            )
        return namespace(labels).broadcast_to(labels.reshape(-1, n, 2, *tags), (k1, n, 2, *tags))


def _in_both_columns(array: Shaped[np.ndarray, "runs n *rest"]) -> Shaped[np.ndarray, "runs n 2 *rest"]:
    """Rows that hold each sample twice, without a copy."""
    return np.broadcast_to(array[:, :, None], (*array.shape[:2], 2, *array.shape[2:]))


def _one_a_sample(value: ArrayInput, samples: int) -> Shaped[np.ndarray, "samples *tags"]:
    labels = as_array(value, "labels")
    if labels.shape[:1] != (samples,) or labels.ndim > 2:
        raise ValueError(
            f"labels has shape {labels.shape}, but needs {(samples,)}: one label, or one vector of labels, "
            "for each sample."
        )
    return labels


class OneModel(MaskedRuns):
    """One trained model on n held-out samples, as one run whose rows hold each sample twice.

    Outputs have shape (n, ...), and labels (n,). Both halves are the same samples.
    """

    more_rows = "use more samples"

    def __init__(self, n: int) -> None:
        check_count("The number of samples", n, 1, MAX_ROWS)
        self._start(np.zeros((1, 1, n), bool), (), traced=False)

    def check_m(self, m: int) -> None:
        if m > self.n:
            raise ValueError(f"A tuple needs m = {m} different samples, but there are {self.n}. Lower m.")

    def by_column(self, array: Shaped[np.ndarray, "..."], name: str) -> Shaped[np.ndarray, "k1 k2 n 2 ..."]:
        if array.shape[:1] != (self.n,):
            raise ValueError(
                f"{name} has shape {array.shape}, but needs the {self.n} samples on its first axis."
            )
        return _in_both_columns(array[None])[None]

    def labels(self, value: ArrayInput) -> Shaped[np.ndarray, "k1 n 2 *tags"]:
        return _in_both_columns(_one_a_sample(value, self.n)[None])


class Memberships(MaskedRuns):
    """An unpaired design: each run trained on some of the samples, and left the others out.

    It is measured as one supersample whose rows hold a sample twice. The mask bit is 1 where it was left out.
    Only the samples that are in some run and out of another are measured.
    """

    unpaired = True

    def __init__(self, members: ArrayInput) -> None:
        given = as_numbers(members, "members")
        if given.ndim != 2 or len(given) < 2:
            raise ValueError(
                f"members must have shape (runs, samples), with at least 2 runs, but has {given.shape}."
            )
        wrong = (given != 0) & (given != 1)
        if wrong.any():
            raise ValueError(
                f"members must be 1 where a run trained on a sample and else 0, but holds {given[wrong][0]}."
            )
        self._shape = given.shape
        self.positions = np.flatnonzero(given.any(0) & ~given.all(0))
        if not len(self.positions):
            raise ValueError(
                "No sample is in one run and out of another, so membership shows nothing. "
                "Give runs that trained on different subsets."
            )
        super().__init__(given[:, self.positions] == 0, traced=False)
        if left_out := given.shape[1] - self.n:
            text = (
                f"{left_out:,} of {given.shape[1]:,} samples are in every run or in none, and were left out. "
                "To measure them, add runs with other subsets."
            )
            self.notes = (Note(text, "left_out"),)

    def check_m(self, m: int) -> None:
        if m != 1:
            raise ValueError(
                f"With `members` a loss takes one sample, but m is {m}. Larger tuples need a paired design."
            )

    def _twice(self, array: Shaped[np.ndarray, "runs samples ..."]) -> Shaped[np.ndarray, "runs n 2 ..."]:
        kept = array if self.n == self._shape[1] else array[:, self.positions]
        return _in_both_columns(kept)

    def by_column(self, array: Shaped[np.ndarray, "..."], name: str) -> Shaped[np.ndarray, "k1 k2 n 2 ..."]:
        if array.shape[:2] != self._shape:
            remedy = "Transpose it." if array.shape[:2] == self._shape[::-1] else "Give every run's output."
            raise ValueError(
                f"{name} has shape {array.shape}, but must start with {self._shape}, like members. {remedy}"
            )
        return self._twice(array)[None]

    def labels(self, value: ArrayInput) -> Shaped[np.ndarray, "k1 n 2 *tags"]:
        return self._twice(_one_a_sample(value, self._shape[1])[None])
