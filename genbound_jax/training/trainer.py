"""What every kind of learner gives a sweep or a study. This module does not import JAX."""

from __future__ import annotations

import abc
from collections.abc import Collection, Generator, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from genbound_jax.runs.record import Fingerprint
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.store import Store

if TYPE_CHECKING:
    from jaxtyping import Bool, Int, PyTree, Shaped

    from genbound_jax.support.arrays import AnyArray


class Result(NamedTuple):
    """One run's results at each of its stages."""

    outputs: PyTree[Shaped[AnyArray, "*runs stages rows 2 ..."]]
    summary: PyTree[Shaped[AnyArray, "*runs stages ..."]]
    diverged: Bool[AnyArray, "*runs stages"]


class Trainer(abc.ABC):
    """A learner with its key and data. It fills a store, and knows nothing of folders.

    It stores each array of a `Result` under its path, such as `outputs.logits`. A learner without epochs
    has no axis of stages there.

    Attributes:
        is_traced: whether JAX traces the learner. Its fingerprint then shows all that it computes, and JAX
            holds the accelerator while it trains.
        data: the samples, as the learner gets them.
        seconds_per_run: the time that each further run will add, if the trainer knows it.
    """

    is_traced: ClassVar[bool] = False
    data: PyTree
    seconds_per_run: float | None = None

    @abc.abstractmethod
    def fill(self, store: Store) -> Generator[int, None, None]:
        """Trains the runs that the store lacks, and yields how many have finished since it last did."""

    @abc.abstractmethod
    def restore(self, arrays: Arrays) -> Result:
        """What a store holds, in the learner's own structure."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> Fingerprint:
        """A digest of what the learner does, which is the same in every process."""

    @abc.abstractmethod
    def samples_at(self, positions: Int[np.ndarray, " count"]) -> PyTree:
        """Some of the data, in the form of which a folder keeps a digest."""

    @property
    def method(self) -> str | None:
        """The method of an estimator whose output is the run's only one."""
        return None

    def give_outputs_like(self, stored_names: Collection[str]) -> None:  # noqa: B027
        """Where the learner has a choice of outputs, it gives those of some stored runs from now on."""

    def with_other_rounding(self) -> Trainer:
        """A trainer whose results differ from this one's as much as two machines' rounding may make them."""
        return self

    def files_read(self) -> Mapping[str, str]:
        """By path, the digest of each file that its runs have read so far."""
        return {}

    def file_digests(self, paths: Collection[str]) -> Mapping[str, str]:
        """The digests that files have now, for paths that `files_read` once gave."""
        return {}
