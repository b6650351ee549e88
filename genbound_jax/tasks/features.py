"""A frozen backbone's features, computed once for all runs and kept in the run folder under a digest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree, Shaped

from genbound_jax import devices
from genbound_jax.models.initial import Variables
from genbound_jax.report import FORMAT
from genbound_jax.storage.files import read_json, read_npz, write_npz
from genbound_jax.support.scratch import allocate
from genbound_jax.training.progress import progress_bar

_BLOCK = 256  # The samples of one file.
_Backbone = Callable[[Variables, PyTree], Float[jax.Array, "batch width"]]
_Inputs = Callable[[Int[np.ndarray, " batch"]], PyTree]
_Features = Float[np.ndarray, "samples width"]


def fingerprint(*arrays: Shaped[np.ndarray, "..."]) -> str:
    """A short digest of arrays, so that a folder is not resumed with other data."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def checkpoint_digest(folder: Path, variables: PyTree) -> str:
    """A digest of a checkpoint's configuration and of its weights as they were loaded."""
    config = json.dumps(read_json(folder / "config.json"), sort_keys=True)
    return fingerprint(np.array(config), *jax.tree.leaves(variables))


@dataclasses.dataclass
class Workspace:
    """Where a task computes its features once for all cells.

    Attributes:
        folder: the run folder.
        used: the samples that any cell needs.
        files: the digests of the task's `files`, from which the features are computed.
    """

    folder: Path
    used: Int[np.ndarray, " samples"]
    files: tuple[str, ...] = ()
    _features: _Features | None = None

    def features(self, backbone: _Backbone, variables: Variables, inputs: _Inputs, size: int) -> _Features:
        """`backbone(variables, inputs(positions))` for the samples in use, and zeros for the others."""
        if self._features is not None:
            return self._features
        variables = devices.replicate(variables)
        by_device = (jax.device_count(), 8 if devices.on_cpu() else 64)

        def compute(positions: Int[np.ndarray, " block"]) -> _Features:
            parts = []
            batch_size = math.prod(by_device)
            for batch in np.resize(positions, (math.ceil(len(positions) / batch_size), batch_size)):
                items = jax.tree.map(lambda leaf: leaf.reshape(*by_device, *leaf.shape[1:]), inputs(batch))
                found = devices.to_host(devices.spread(backbone, variables, items))
                parts.append(found.reshape(len(batch), -1))
            return np.concatenate(parts)[: len(positions)]

        def block_at(positions: Int[np.ndarray, " block"]) -> _Features:
            path = self.folder / "features" / f"{fingerprint(positions, np.array(self.files))}.npz"
            block = None
            with contextlib.suppress(ValueError, KeyError):  # A missing or damaged block is computed again.
                block = read_npz(path)["features"]
            all_hosts_have_it = devices.least_over_hosts(block is not None)
            if block is None or not all_hosts_have_it:
                block = compute(positions)
                stored = {"format": np.array(FORMAT), "features": block}
                devices.on_first_host(functools.partial(write_npz, path, stored))
            return block

        with progress_bar(jax.process_index() == 0, 0, len(self.used), "Features") as advance:
            for positions in np.split(self.used, range(_BLOCK, len(self.used), _BLOCK)):
                block = block_at(positions)
                if positions[0] == self.used[0]:
                    features = allocate((size, block.shape[1]), np.float32)
                features[positions] = block
                advance(len(positions))
        self._features = features
        return features
