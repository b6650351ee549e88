"""Keeping the processes of several hosts in step. With one process, nothing here starts JAX."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

_Tree = TypeVar("_Tree")


def _has_other_hosts() -> bool:
    # Counting processes starts JAX, which would take a GPU's memory from a learner in another library.
    return jax.distributed.is_initialized() and jax.process_count() > 1


def _is_first_host() -> bool:
    return not _has_other_hosts() or jax.process_index() == 0


def to_host(tree: _Tree) -> _Tree:
    """The whole of a spread result as NumPy arrays, on every host."""
    if jax.process_count() == 1:
        return jax.device_get(tree)

    def gather(leaf: object) -> object:
        return multihost_utils.process_allgather(leaf, tiled=True) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(gather, tree)


def least_over_hosts(value: int) -> int:
    """The least of the hosts' values, so that hosts with different memory make the same choice."""
    if not _has_other_hosts():
        return value
    own_value = np.int32(min(value, np.iinfo(np.int32).max))
    return int(multihost_utils.process_allgather(own_value).min())


def _meet() -> None:
    if _has_other_hosts():
        multihost_utils.sync_global_devices("genbound")


@contextlib.contextmanager
def first_host_first() -> Iterator[None]:
    """The other hosts enter once host 0 has left, and so find what it downloaded or prepared."""
    _meet()  # The first meeting connects the hosts, and waits least patiently.
    if not _is_first_host():
        _meet()
    try:
        yield
    finally:
        if _is_first_host():
            _meet()


def on_first_host(action: Callable[[], object]) -> None:
    """Runs `action` on host 0 while the others wait. If it fails there, all hosts stop."""
    failure: Exception | None = None
    if _is_first_host():
        try:
            action()
        except (ValueError, OSError) as error:
            failure = error
    if _has_other_hosts() and multihost_utils.broadcast_one_to_all(np.int32(failure is not None)):
        failure = failure or ValueError("Host 0 could not use the run folder. Its message has the cause.")
    if failure:
        raise failure
