"""The runs that a loss is measured on, and what was found wrong while it was bound to them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Shaped

from genbound_jax.arrays import AnyArray, ArrayInput, as_array, as_masks, is_traced, namespace
from genbound_jax.report import Note


class Binding:
    """The masks of one estimate. Losses take their shapes from it, and leave their findings in it.

    Attributes:
        masks: shape (k1, k2, n).
        run_shape: the run axes as the user has them, (k2,) or (k1, k2).
        traced: whether the estimate must be a pure JAX function.
        sound: false if a requirement on traced values does not hold.
        notes: what a reader of the report should know.
    """

    def __init__(self, masks: ArrayInput, *, traced: bool) -> None:
        given = as_masks(masks)
        self.masks: Bool[np.ndarray, "k1 k2 n"] = given.reshape(-1, *given.shape[-2:])
        self.run_shape = given.shape[:-1]
        self.k1, self.k2, self.n = self.masks.shape
        self.traced = traced
        self.sound: bool | np.bool_ | Bool[AnyArray, ""] = True
        self.notes: list[Note] = []

    def require(self, holds: np.bool_ | Bool[AnyArray, ""], complaint: Callable[[], str]) -> None:
        """Raises the complaint unless `holds`. A traced value cannot raise, so it makes the result NaN."""
        if is_traced(holds):
            self.sound = holds & self.sound
        elif not holds:
            raise ValueError(complaint())

    def note(self, kind: str, text: str) -> None:
        """Adds a note, once."""
        if text not in self.notes:
            self.notes.append(Note(text, kind))

    def by_column(self, array: Shaped[np.ndarray, "..."], name: str) -> Shaped[np.ndarray, "k1 k2 n 2 ..."]:
        """Outputs with both run axes and a column axis. If flat, sample 2i + c is row i, column c."""
        paired, flat = (*self.run_shape, self.n, 2), (*self.run_shape, 2 * self.n)
        for lead in (paired, flat):
            if array.shape[: len(lead)] == lead:
                return array.reshape(self.k1, self.k2, self.n, 2, *array.shape[len(lead) :])
        raise ValueError(
            f"{name} has shape {array.shape}, but masks of shape {paired[:-1]} need it to start with "
            f"{paired} or {flat}: every run's output on both samples of every row."
        )

    def labels(self, value: ArrayInput) -> Shaped[np.ndarray, "k1 n 2"]:
        """Checked labels of each supersample, with the values and type given."""
        labels, k1, n = as_array(value, "labels"), self.k1, self.n
        if labels.shape not in ((n, 2), (2 * n,), (k1, n, 2), (k1, 2 * n)):
            raise ValueError(
                f"labels has shape {labels.shape}, but the masks need {(n, 2)} or {(k1, n, 2)}, "
                f"or {2 * n} labels a supersample in the flat layout."
            )
        xp = namespace(labels)
        if labels.dtype.kind == "f":
            finite = xp.isfinite(labels).all()
            self.require(finite, lambda: "labels holds NaN or infinity. Give every sample a label.")
        return xp.broadcast_to(labels.reshape(-1, n, 2), (k1, n, 2))
