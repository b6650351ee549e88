"""A frozen backbone's features, computed once for all runs and kept in the run folder."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from genbound_jax import devices
from genbound_jax.report import FORMAT
from genbound_jax.storage.files import read_npz, write_npz
from genbound_jax.studies.task import Workspace, fingerprint
from genbound_jax.support.scratch import allocate

_BLOCK = 256


def frozen_features(
    backbone: Callable[[PyTree, PyTree], Float[jax.Array, "batch width"]],
    variables: PyTree,
    inputs: Callable[[Int[np.ndarray, " batch"]], PyTree],
    size: int,
    workspace: Workspace,
) -> Float[np.ndarray, "size width"]:
    """`backbone(variables, inputs(positions))` for the samples in use, a batch at a time; zeros elsewhere."""
    variables, shape = devices.replicate(variables), (jax.device_count(), 8 if devices.on_cpu() else 64)

    def compute(positions: Int[np.ndarray, " block"]) -> Float[np.ndarray, "block width"]:
        parts = []
        batch_size = math.prod(shape)
        for batch in np.resize(positions, (math.ceil(len(positions) / batch_size), batch_size)):
            items = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), inputs(batch))
            parts.append(devices.to_host(devices.spread(backbone, variables, items)).reshape(len(batch), -1))
        return np.concatenate(parts)[: len(positions)]

    features = None
    for start in range(0, len(workspace.used), _BLOCK):
        workspace.progress("Features", start, len(workspace.used))
        positions = workspace.used[start : start + _BLOCK]
        path, block = workspace.folder / "features" / f"{fingerprint(positions)}.npz", None
        with contextlib.suppress(ValueError, KeyError):  # A missing or damaged block is computed again.
            block = read_npz(path)["features"]
        if not devices.least_over_hosts(block is not None) or block is None:
            block = compute(positions)
            devices.on_first_host(functools.partial(write_npz, path, {"format": FORMAT, "features": block}))
        features = allocate((size, block.shape[1]), np.float32) if features is None else features
        features[positions] = block
    workspace.progress("Features", len(workspace.used), len(workspace.used))
    assert features is not None
    return features
