"""What every kind of learner gives a sweep. This module does not import JAX."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from genbound_jax.storage.files import Arrays
from genbound_jax.storage.store import Store

if TYPE_CHECKING:
    from jaxtyping import Bool, PyTree, Shaped

    from genbound_jax.support.arrays import AnyArray


class Result(NamedTuple):
    """One run's results at each of its stages."""

    outputs: PyTree[Shaped[AnyArray, "*runs stages n 2 ..."]]
    summary: PyTree[Shaped[AnyArray, "*runs stages ..."]]
    diverged: Bool[AnyArray, "*runs stages"]


class Trainer(Protocol):
    """A learner with its key and data.

    It stores each array of a `Result` under its path, such as `outputs.logits`. A learner without epochs
    has no axis of stages there.
    """

    @property
    def data(self) -> PyTree:
        """The samples, as the learner gets them."""

    def digest(self) -> str:
        """A digest of what the learner does, which is the same in every process."""

    def fill(self, store: Store) -> Generator[int, None, None]:
        """Trains the runs that the store lacks, and yields how many have finished since it last did."""

    def restore(self, arrays: Arrays) -> Result:
        """What a store holds, in the learner's own structure."""
