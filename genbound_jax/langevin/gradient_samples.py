"""The gradient samples that `sgld` tracks, from a batch of m-tuples, and their match with its gradient.

A wrapper can show `sgld` another tree than the one that the samples have. `optax.masked` and
`optax.multi_transform` put a `MaskedNode` for each parameter that is not SGLD's, and `nnx.Optimizer` strips
the box from each variable. Neither does the same to the samples.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree, Shaped, UInt32

from genbound_jax.langevin.noise import digest
from genbound_jax.support.arrays import check_count


class Tracking(TypedDict, total=False):
    """Keyword arguments for the `update` of `sgld`. Functions pass through optax's wrappers untouched."""

    samples: Callable[[], PyTree]
    sample_scale: float
    held_out_samples: Callable[[], PyTree]
    held_out_scale: float
    all_params: Callable[[], PyTree]


def _size(name: str, batch: PyTree) -> int:
    """The number of tuples in a batch."""
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes == {()}:
        raise ValueError(f"Every array of {name} must have the tuples, equally many, on its first axis.")
    return sizes.pop()[0]


def _groups(name: str, batch: PyTree, group_size: int) -> tuple[PyTree, int]:
    """The batch in whole groups, and their number."""
    count = _size(name, batch) // group_size
    if count < 2:
        raise ValueError(
            f"A covariance needs at least 2 samples, but {name} gives {count}. Use a larger batch."
        )

    def grouped(leaf: Shaped[Array, "tuples ..."]) -> Shaped[Array, "count group_size ..."]:
        return leaf[: count * group_size].reshape(count, group_size, *leaf.shape[1:])

    return jax.tree.map(grouped, batch), count


def gradient_samples(
    loss: Callable[[PyTree, PyTree], Float[Array, ""]],
    params: PyTree,
    batch: PyTree,
    held_out: PyTree = None,
    *,
    group_size: int = 1,
    population: int | None = None,
) -> Tracking:
    """Keyword arguments for the `update` of `sgld`. The gradients are computed only on tracked steps.

    Args:
        loss: `loss(params, batch)`, the mean over a batch of tuples.
        params: the parameters before the step, with any that a mask hides from `sgld`.
        batch: this step's tuples, as arrays of shape (tuples, ...). They give the printed form.
        held_out: tuples of samples that training never sees, in the same layout. They give the valid form.
        group_size: tuples for each gradient sample. Larger groups mean fewer samples, and less memory.
        population: the number of tuples that the batch was drawn from, if drawn without replacement.

    Returns:
        A dict. Its samples are functions that return a pytree like `params`, with shape
        (tuples // group_size, ...) for a leaf of shape (...).

    >>> import jax.numpy as jnp
    >>> tracking = gradient_samples(lambda w, x: (w * x).mean(), 1.0, jnp.arange(4.0), group_size=2)
    >>> tracking["samples"]().tolist(), tracking["sample_scale"]
    ([0.5, 2.5], 0.5)
    """
    check_count("group_size", group_size, 1)
    gradients = jax.vmap(jax.grad(loss), (None, 0))
    groups, count = _groups("batch", batch, group_size)
    undrawn_share = 1.0
    if population is not None:
        size = _size("batch", batch)
        check_count("population", population, size)
        undrawn_share = 1 - size / population
    tracking = Tracking(samples=lambda: gradients(params, groups), sample_scale=undrawn_share / count)
    if held_out is None:
        return tracking

    held_out_groups, held_out_count = _groups("held_out", held_out, group_size)
    tracking["held_out_samples"] = lambda: gradients(params, held_out_groups)
    # The gradient less the held-out mean varies with both batches.
    tracking["held_out_scale"] = 1 / count + 1 / held_out_count
    # A mask hides some parameters from `update`, which must see that they stay frozen.
    tracking["all_params"] = lambda: params
    return tracking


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


def _by_path(tree: PyTree) -> dict[tuple[str, ...], Array | optax.MaskedNode]:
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
