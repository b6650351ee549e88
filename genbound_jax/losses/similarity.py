"""The form in which embeddings are held, and their similarities by the way that is cheapest for a tile.

A similarity is the product of two vectors, or minus their Euclidean distance. Broken vectors are set to zero.

The usual form is float32, at unit length for the cosine and about a point among them for distances. A
product in float32 has seven digits, which do not order vectors that are close together and far from the
origin. `Options.precise` gives those another form, with twice the digits.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from genbound_jax.core.numerics import ratio, sqrt
from genbound_jax.counting.source import TileRows
from genbound_jax.losses.halves import Cleaned, kernel_dtype, without_broken
from genbound_jax.losses.options import Options
from genbound_jax.support.arrays import AnyArray, is_broken, is_traced, namespace

_POINT_FROM = 9  # How many vectors of a run give the point among them.
# Unit vectors whose squared distance is this near to 2 are orthogonal, but for rounding.
_ORTHOGONAL_WITHIN = 1e-6


def _not_finite(vectors: Shaped[AnyArray, "*batch d"]) -> Bool[np.ndarray, "*batch"]:
    return (is_broken(vectors) | namespace(vectors).isneginf(vectors)).any(-1)


def _traced_unit_length(vectors: Shaped[jax.Array, "*batch d"]) -> Cleaned:
    """The vectors are first scaled by their largest entry, so that their squares cannot overflow."""
    broken = _not_finite(vectors)
    finite = jnp.where(broken[..., None], 0, vectors).astype(jnp.promote_types(vectors.dtype, jnp.float32))
    largest = jax.lax.stop_gradient(abs(finite).max(-1, keepdims=True))
    scaled = ratio(finite, largest)
    lengths = sqrt((scaled**2).sum(-1, keepdims=True))
    return Cleaned(ratio(scaled, lengths), broken)


def unit_length(vectors: Shaped[np.ndarray, "*batch d"]) -> Cleaned:
    """Vectors of length 1 or 0, and which of them were not finite."""
    if is_traced(vectors):
        return _traced_unit_length(vectors)  # type: ignore[arg-type]
    lengths = np.sqrt(np.einsum("...d,...d->...", vectors, vectors, dtype=float))
    broken = ~np.isfinite(lengths)
    if vectors.dtype.kind in "iu":
        broken |= is_broken(vectors).any(-1)
    factors = ratio(1, lengths).astype(np.result_type(vectors, np.float32))
    return Cleaned(vectors * factors[..., None], broken)


def point_among(vectors: Float[np.ndarray, "runs *samples d"]) -> Float[np.ndarray, "runs *#samples d"]:
    """A point among each run's vectors.

    Each of its coordinates is one of theirs, so about it whole numbers stay whole, and ties stay ties.
    """
    xp = namespace(vectors)
    runs, *samples, d = vectors.shape
    some = vectors.reshape(runs, -1, d)[:, :_POINT_FROM]
    ordered = xp.sort(xp.where(xp.isfinite(some), some, 0), axis=1)
    middle = ordered[:, ordered.shape[1] // 2]
    return middle.reshape(runs, *[1] * len(samples), d)


def _too_long(vectors: Float[np.ndarray, "*batch d"]) -> Bool[np.ndarray, "*batch"]:
    """Which vectors are so long that their products might not be finite."""
    fits = (vectors**2).sum(-1) < np.finfo(vectors.dtype).max / 8
    return ~fits


def _ordinary_form(vectors: Shaped[np.ndarray, "runs *samples d"], options: Options) -> Cleaned:
    if options.distance == "cosine":
        values, broken = unit_length(vectors)
        return Cleaned(values.astype(np.float32, copy=False), broken)
    values = vectors.astype(namespace(vectors).promote_types(vectors.dtype, np.float32))
    if options.distance == "euclidean":
        values = values - point_among(values)
    values = values.astype(kernel_dtype(np.result_type(vectors.dtype, np.float32)))
    return Cleaned(values, _not_finite(vectors) | _too_long(values))


def _rounded_and_rest(vectors: Float[np.ndarray, "*batch d"]) -> Float[np.ndarray, "*batch 2*d"]:
    """Each number as float32 rounds it, followed by what that rounding dropped."""
    rounded = vectors.astype(np.float32)
    return np.concatenate([rounded, vectors - rounded], -1, dtype=np.float32)


def _precise_form(vectors: Shaped[np.ndarray, "runs *samples d"], options: Options) -> Cleaned:
    wide = vectors.astype(float)
    if options.distance == "cosine":
        unit, broken = unit_length(wide)
        has_direction = unit.any(-1, keepdims=True)
        return Cleaned(
            _rounded_and_rest(np.where(has_direction, unit, np.nan)), broken | _not_finite(vectors)
        )
    point = point_among(wide)
    centred = wide - point
    if options.distance == "euclidean":
        values = _rounded_and_rest(centred)
    else:
        along_point = (centred * point).sum(-1, keepdims=True)
        values = np.concatenate([centred, along_point], -1, dtype=np.float32)
    return Cleaned(values, _not_finite(vectors) | _too_long(centred.astype(np.float32)))


def cleaned_vectors(samples: Shaped[np.ndarray, "runs a b *views d"], options: Options) -> Cleaned:
    """The vectors of each run's samples as kernels take them, and which samples have a broken one."""
    form = _precise_form if options.precise else _ordinary_form
    with np.errstate(all="ignore"):
        return without_broken(*form(samples, options))


def _precise_similarity(
    one: Float[Array, "*batch width"], other: Float[Array, "*batch width"], options: Options
) -> Float[Array, "*batch"]:
    """The similarity less a constant, whose digits would crowd out those that differ.

    For unit vectors u and v, cos(u, v) - 1 = -|u - v|^2 / 2.
    For a = c + x and b = c + y, a.b - c.c = x.y + c.x + c.y, and a vector's last entry is its c.x.
    """
    if options.distance == "dot":
        return (one[..., :-1] * other[..., :-1]).sum(-1) + (one[..., -1] + other[..., -1])
    rounded, rest = jnp.split(one - other, 2, axis=-1)
    squares = ((rounded + rest) ** 2).sum(-1)
    if options.distance == "euclidean":
        return -sqrt(squares)
    # A vector of length 0 is held as NaN, and has cosine 0 with all others.
    is_orthogonal = jnp.isnan(squares) | (abs(squares - 2) < _ORTHOGONAL_WITHIN)
    return jnp.where(is_orthogonal, -1, -squares / 2)


def similarity(
    one: Float[Array, "*batch d"], other: Float[Array, "*batch d"], options: Options
) -> Float[Array, "*batch"]:
    """The similarity of each vector with its counterpart."""
    if options.precise:
        return _precise_similarity(one, other, options)
    if options.distance == "euclidean":
        return -sqrt(((one - other) ** 2).sum(-1))
    return (one * other).sum(-1)


def all_similarities(
    anchors: Float[Array, "anchors d"], targets: Float[Array, "*targets d"], options: Options
) -> Float[Array, "anchors *targets"]:
    """The similarity of every anchor with one target, or with each of several, by a matrix product.

    Distances come from |a - b|^2 = |a|^2 + |b|^2 - 2 a.b.
    """
    assert not options.precise, "A matrix product would lose the further digits."
    products = jnp.matmul(anchors, targets.T, precision="highest")
    if options.distance != "euclidean":
        return products
    of_anchors = (anchors**2).sum(-1, keepdims=targets.ndim == 2)
    squares = of_anchors + (targets**2).sum(-1) - 2 * products
    return -sqrt(jnp.maximum(squares, 0))


def with_first_row(
    anchors: Float[Array, "rows d"],
    targets: Float[Array, "rows d"],
    tuples: TileRows,
    others: Int[Array, "lines width k"],
    options: Options,
) -> Float[Array, "lines width k"]:
    """The similarity of the anchor of each line's first row with the targets of `others`."""
    is_small = len(anchors) < len(tuples) and len(targets) <= 256
    if is_small and not options.precise:
        return all_similarities(anchors, targets, options)[tuples[:, :1, :1], others]
    anchors = anchors[tuples[:, 0, 0]]
    if options.precise or len(targets) > 16 * others[0].size:
        return similarity(anchors[:, None, None], targets[others], options)
    # A matrix product with every row is cheaper than fetching this many vectors one by one.
    return jax.vmap(lambda line, rows: line[rows])(all_similarities(anchors, targets, options), others)
