"""What turns up while a loss is bound to its runs: notes, and requirements that traced values fail."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool

from genbound_jax.report import Note
from genbound_jax.support.arrays import AnyArray, is_traced

Truth = bool | np.bool_ | Bool[AnyArray, ""]


class Findings:
    """The findings of one call, which that call starts empty and returns with its result.

    Attributes:
        sound: false if a requirement on traced values does not hold.
        notes: what a reader of the result should know. A note never quotes a label or a sample.
    """

    def __init__(self) -> None:
        self.sound: Truth = True
        self.notes: list[Note] = []

    def require(self, holds: Truth, complaint: str | Callable[[], str]) -> None:
        """Raises the complaint unless `holds`. A traced value cannot raise, so it makes the result NaN.

        A complaint that quotes values is a function, since traced ones cannot be quoted.
        """
        if is_traced(holds):
            self.sound = holds & self.sound
        elif not holds:
            raise ValueError(complaint if isinstance(complaint, str) else complaint())

    def note(self, kind: str, text: str) -> None:
        """Adds a note, once."""
        if text not in self.notes:
            self.notes.append(Note(text, kind))
