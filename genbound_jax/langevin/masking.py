"""Tracking when a wrapper shows `sgld` another tree than the one that the gradient samples have.

`optax.masked` and `optax.multi_transform` put a `MaskedNode` for each parameter that is not SGLD's, and
`nnx.Optimizer` strips the box from each variable. Neither does the same to the samples.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PyTree, UInt32

from genbound_jax.langevin.digest import digest

LeafPath = tuple[str, ...]


class FrozenWatch(NamedTuple):
    """A watch on the masked parameters, which must stay frozen for the valid form to be a bound.

    Attributes:
        digest: of their values when last seen. It is odd, and 0 before they are first seen.
        moved: whether it ever changed.
    """

    digest: UInt32[Array, ""]
    moved: Bool[Array, ""]


def _is_masked(node: PyTree) -> bool:
    return isinstance(node, optax.MaskedNode)


def same_structure(first: PyTree, second: PyTree) -> bool:
    """Whether two pytrees differ in their leaves alone."""
    structure: object = jax.tree.structure(first)
    return structure == jax.tree.structure(second)


def _by_path(tree: PyTree) -> dict[LeafPath, Array | optax.MaskedNode]:
    """Paths are plain names, so that a module's attribute matches the key of its state."""
    return {
        tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_masked)
    }


def _partition(tree: PyTree, gradient: PyTree) -> tuple[list[Array], list[Array]] | None:
    """The leaves of `tree` that the gradient has, and those that it masks. None if the two do not match."""
    if same_structure(tree, gradient):
        return jax.tree.leaves(tree), []
    remaining = _by_path(tree)
    own, masked = [], set()
    for path, leaf in _by_path(gradient).items():
        boxed = (*path, "value")
        if _is_masked(leaf):
            masked.add(path)
        elif path in remaining or boxed in remaining:
            own.append(remaining.pop(path if path in remaining else boxed))
        else:
            return None
    for path in remaining:
        if not any(path[:length] in masked for length in range(len(path) + 1)):
            return None
    return jax.tree.leaves(own), jax.tree.leaves(list(remaining.values()))


def own_samples(name: str, samples: PyTree, gradient: PyTree) -> PyTree:
    """The checked samples of SGLD's own parameters, in the gradient's structure."""
    parts = _partition(samples, gradient)
    leaves = parts[0] if parts else []
    leading = jnp.shape(leaves[0])[:1] if leaves else ()
    expected = [(*leading, *jnp.shape(leaf)) for leaf in jax.tree.leaves(gradient)]
    if not leading or [jnp.shape(leaf) for leaf in leaves] != expected:
        raise ValueError(
            f"{name} must be a pytree like the gradient with one more leading axis, but has shapes "
            f"{jax.tree.map(jnp.shape, samples)} against {jax.tree.map(jnp.shape, gradient)}."
        )
    if leading[0] < 2:
        raise ValueError(f"A covariance needs at least 2 samples, but {name} has {leading[0]}.")
    if any(jnp.iscomplexobj(leaf) for leaf in leaves):
        raise ValueError(f"{name} is complex, but SGLD's noise is real. Use real parameters for both parts.")
    return jax.tree.unflatten(jax.tree.structure(gradient), leaves)


def start_watch(params: PyTree) -> FrozenWatch | None:
    """A watch that has seen nothing yet, or None if no parameter is masked."""
    if not any(_is_masked(node) for node in jax.tree.leaves(params, is_leaf=_is_masked)):
        return None
    return FrozenWatch(jnp.zeros((), jnp.uint32), jnp.zeros((), bool))


def watch(others: FrozenWatch, all_params: PyTree, gradient: PyTree) -> FrozenWatch:
    """The watch after another look at the parameters that `gradient` masks."""
    parts = _partition(all_params, gradient)
    if parts is None:
        raise ValueError("The params of gradient_samples must be a pytree like the optimizer's parameters.")
    _, masked = parts
    now = digest(masked) | 1
    changed = (others.digest != 0) & (others.digest != now)
    return FrozenWatch(now, others.moved | changed)
