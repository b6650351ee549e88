"""Five Gaussian classes in five dimensions, with fresh samples for every supersample."""

from __future__ import annotations

import functools

import numpy as np
from jaxtyping import Float, Int

from genbound_jax.design import Design, Provenance, draw_design
from genbound_jax.support.arrays import check_sizes
from genbound_jax.tasks import anchors
from genbound_jax.tasks.features import Workspace
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.task import Setup, Task, flip_labels

CLASSES, DIMENSIONS, SPREAD = 5, 5, 0.25
Data = tuple[Float[np.ndarray, "samples 5"], Int[np.ndarray, " samples"]]


class Synthetic(Task):
    """The class centres are distinct vertices of the unit hypercube."""

    name = "synthetic"

    def __init__(self, flags: ResolvedFlags) -> None:
        super().__init__(flags)
        self._data = functools.cache(self.draw)

    def draw(self, n: int) -> Data:
        """The samples of all supersamples at one n, in the order of their rows."""
        seed, count = self.flags.seed, self.flags.k1 * 2 * n
        vertices = np.random.default_rng([seed, 2]).choice(2**DIMENSIONS, CLASSES, replace=False)
        centres = (vertices[:, None] >> np.arange(DIMENSIONS)) & 1
        rng = np.random.default_rng([seed, 3, n])
        labels = rng.integers(CLASSES, size=count)
        features = rng.normal(centres[labels], SPREAD).astype(np.float32)
        return features, flip_labels(labels, CLASSES, self.flags.label_noise, [seed, 1, n])

    def sizes(self) -> tuple[int, ...]:
        if shares := [n for n in self.flags.n if not isinstance(n, int)]:
            raise ValueError(
                f"The synthetic task draws fresh samples, so `n` must be a count, not {shares[0]}."
            )
        return tuple(map(int, self.flags.n))

    def design(self, n: int) -> Design:
        """The data holds the supersamples one after another, and neighbours share a row."""
        k1 = self.flags.k1
        check_sizes(k1, self.flags.k2, n)
        masks = draw_design(self.flags.seed, pool_size=2 * n, n=n, **self.flags.runs).masks
        indices = np.arange(k1 * n * 2, dtype=np.int32).reshape(k1, n, 2)
        return Design(indices, masks, Provenance(indices.size))

    def data(self, n: int) -> Data:
        return self._data(n)

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        size = flags.k1 * 2 * anchors.padded_rows(n)
        data = tuple(np.resize(array, (size, *array.shape[1:])) for array in self._data(n))
        return anchors.anchor_setup(data, CLASSES, n, m, flags)
