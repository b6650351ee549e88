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
from genbound_jax.models.initial import Variables
from genbound_jax.report import FORMAT
from genbound_jax.storage.files import read_npz, write_npz
from genbound_jax.support.scratch import allocate
from genbound_jax.tasks.task import Workspace, fingerprint
from genbound_jax.training.progress import progress_bar

_BLOCK = 256  # The samples of one file.


def frozen_features(
    backbone: Callable[[Variables, PyTree], Float[jax.Array, "batch width"]],
    variables: Variables,
    inputs: Callable[[Int[np.ndarray, " batch"]], PyTree],
    size: int,
    workspace: Workspace,
) -> Float[np.ndarray, "size width"]:
    """`backbone(variables, inputs(positions))` for the samples in use, a batch at a time; zeros elsewhere."""
    variables = devices.replicate(variables)
    by_device = (jax.device_count(), 8 if devices.on_cpu() else 64)

    def compute(positions: Int[np.ndarray, " block"]) -> Float[np.ndarray, "block width"]:
        parts = []
        batch_size = math.prod(by_device)
        for batch in np.resize(positions, (math.ceil(len(positions) / batch_size), batch_size)):
            items = jax.tree.map(lambda leaf: leaf.reshape(*by_device, *leaf.shape[1:]), inputs(batch))
            found = devices.to_host(devices.spread(backbone, variables, items))
            parts.append(found.reshape(len(batch), -1))
        return np.concatenate(parts)[: len(positions)]

    def block_at(positions: Int[np.ndarray, " block"]) -> Float[np.ndarray, "block width"]:
        path = workspace.folder / "features" / f"{fingerprint(positions, np.array(workspace.files))}.npz"
        block = None
        with contextlib.suppress(ValueError, KeyError):  # A missing or damaged block is computed again.
            block = read_npz(path)["features"]
        all_hosts_have_it = devices.least_over_hosts(block is not None)
        if block is None or not all_hosts_have_it:
            block = compute(positions)
            devices.on_first_host(functools.partial(write_npz, path, {"format": FORMAT, "features": block}))
        return block

    features = None
    with progress_bar(workspace.shows_progress, 0, len(workspace.used), "Features") as advance:
        for start in range(0, len(workspace.used), _BLOCK):
            positions = workspace.used[start : start + _BLOCK]
            block = block_at(positions)
            if features is None:
                features = allocate((size, block.shape[1]), np.float32)
            features[positions] = block
            advance(len(positions))
    assert features is not None
    return features
