"""The built-in losses. All that is particular to one of them is here, in its record."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from genbound_jax.arrays import check_choice, check_count
from genbound_jax.core.numerics import Values, total
from genbound_jax.counting.source import Cost, TileRows
from genbound_jax.losses import shortcuts
from genbound_jax.losses.computed import FastRoute, Kernel, OfOneTuple
from genbound_jax.losses.halves import Halves
from genbound_jax.losses.labels import ClassSizes, Needs
from genbound_jax.losses.similarity import with_first_row
from genbound_jax.losses.thresholds import Scored, Scorer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Builtin:
    """One built-in loss, with values in [0, 1].

    Attributes:
        reads: each sample's output. "classes" is logits or a predicted label, and is compared with the
            label. "scores" is one number, "embeddings" a vector and "views" two vectors, which need no
            labels. Kernels get vectors at unit length, and labels as ranks.
        least_m: the least m that it allows.
        most_m: the largest.
        kernel: the loss of a tile of tuples.
        scorer: in its place, a score and whether each tuple is related. The loss is 1 where a threshold
            on the score says otherwise. With "views" it is the even mixture of m = 1 and m = 2.
        needs: what the labels must offer for it to mean anything.
        cost: from n, m and the length of an output; None for that of fetching each tuple's outputs.
        fast_route: a quicker way over all tuples, which a test must hold equal to the kernel.
    """

    name: str
    reads: Literal["classes", "scores", "embeddings", "views"]
    least_m: int
    most_m: float = math.inf
    kernel: Kernel | None = None
    scorer: Scorer | None = None
    needs: Needs | None = None
    cost: Callable[[int, int, int], Cost | None] = lambda n, m, d: None
    fast_route: FastRoute | None = None

    def allows(self, m: int) -> bool:
        """Whether this is a loss of m samples."""
        return self.least_m <= m <= self.most_m

    def checked_m(self, m: int | None) -> int:
        """The m asked for, or the only one allowed."""
        if m is None and self.least_m != self.most_m:
            raise ValueError(
                f"The {self.name} loss takes any m of at least {self.least_m}. Say which, with `m`."
            )
        m = self.least_m if m is None else m
        check_count(f"For the {self.name} loss, m", m, self.least_m, self.most_m)
        return int(m)


def npair_related(labels: Values) -> Bool[Array, "*batch"]:
    """The second sample has the first one's label, and no later sample does. `labels` is (*batch, m)."""
    same = labels[..., 1:] == labels[..., :1]
    return same[..., 0] & ~same[..., 1:].any(-1)


def _npair(half: Halves, tuples: TileRows) -> Scored:
    """s_12 less the sum of s_1k over k >= 3. At m = 2 it is the pair score s_12."""
    similarities = with_first_row(half.outputs, half.outputs, tuples, tuples[..., 1:])
    negatives = jnp.moveaxis(similarities[..., 1:], -1, 0)
    return similarities[..., 0] - total(negatives), npair_related(half.labels[tuples])


def _quadruplet(half: Halves, tuples: TileRows) -> Scored:
    """s_12 - s_34. A tuple is related if y_1 = y_2, and y_1, y_3 and y_4 all differ."""
    near = with_first_row(half.outputs, half.outputs, tuples, tuples[..., 1:2])[..., 0]
    far = (half.outputs[tuples[..., 2]] * half.outputs[tuples[..., 3]]).sum(-1)
    labels = half.labels[tuples]
    return near - far, npair_related(labels) & (labels[..., 2] != labels[..., 3])


def _across_views(half: Halves, tuples: TileRows) -> Scored:
    """The first row's first view with the last row's second view, which match when the rows are one."""
    scores = with_first_row(half.outputs[:, 0], half.outputs[:, 1], tuples, tuples[..., -1:])[..., 0]
    return scores, tuples[..., 0] == tuples[..., -1]


def _retrieval(half: Halves, tuples: TileRows) -> Bool[Array, "lines width"]:
    """The first sample's own second view does not beat all the others."""
    similarities = with_first_row(half.outputs[:, 0], half.outputs[:, 1], tuples, tuples)
    return similarities[..., 0] <= similarities[..., 1:].max(-1)


def _misordered(scores: Float[Array, " m"], labels: Int[Array, " m"]) -> Bool[Array, "m m"]:
    # A tie is an error: otherwise a constant score would be a perfect ranking.
    return (labels[:, None] > labels) & (scores[:, None] <= scores)


def _auc(scores: Float[Array, " 2"], labels: Int[Array, " 2"]) -> Bool[Array, ""]:
    """The sample with the higher label does not have the higher score."""
    return _misordered(scores, labels).any()


def _listwise(scores: Float[Array, " m"], labels: Int[Array, " m"]) -> Float[Array, ""]:
    """The share of the tuple's pairs that are misordered."""
    return jnp.minimum(_misordered(scores, labels).sum() / math.comb(len(scores), 2), 1)


def _classes(sizes: ClassSizes) -> Values:
    return (sizes > 0).sum(-1)


def _has_positive_and_negatives(sizes: ClassSizes, m: int) -> Values:
    others = sizes.shape[-1] - sizes
    return ((sizes >= 2) & (others >= max(m - 2, 1))).any(-1)


def _has_quadruplet(sizes: ClassSizes, m: int) -> Values:
    return (sizes >= 2).any(-1) & (_classes(sizes) >= 3)


_RELATED = Needs("two samples with one label, and enough with other labels", _has_positive_and_negatives)
_THREE_CLASSES = Needs("three different labels, one of them twice", _has_quadruplet)
_RANKABLE = Needs("two different labels to rank", lambda sizes, m: _classes(sizes) >= 2)


def _cost_of_similarities(n: int, m: int, d: int) -> Cost | None:
    by_matrix_product = n <= 256 * (m - 1)
    return Cost(2 * m, 5.0 * m + d / 32) if by_matrix_product else None


def _cost_of_ranking(n: int, m: int, d: int) -> Cost:
    return Cost(m * m, 8.0 * m + m * m)


_npair_family = functools.partial(
    Builtin, reads="embeddings", scorer=_npair, needs=_RELATED, cost=_cost_of_similarities
)
_ranking = functools.partial(Builtin, reads="scores", needs=_RANKABLE, cost=_cost_of_ranking)

BUILTINS = [
    Builtin(name="zero_one", reads="classes", least_m=1, most_m=1),
    _npair_family(name="pair", least_m=2, most_m=2, fast_route=shortcuts.all_pairs),
    _npair_family(name="triplet", least_m=3, most_m=3, fast_route=shortcuts.all_tails),
    _npair_family(name="npair", least_m=3, fast_route=shortcuts.all_tails),
    Builtin(
        name="quadruplet",
        reads="embeddings",
        least_m=4,
        most_m=4,
        scorer=_quadruplet,
        needs=_THREE_CLASSES,
        fast_route=functools.partial(shortcuts.all_tails, quadruplet=True),
    ),
    _ranking(name="auc", least_m=2, most_m=2, kernel=OfOneTuple(_auc)),
    _ranking(name="listwise", least_m=2, kernel=OfOneTuple(_listwise)),
    Builtin(
        name="clip", reads="views", least_m=2, most_m=2, scorer=_across_views, cost=_cost_of_similarities
    ),
    Builtin(name="retrieval", reads="views", least_m=2, kernel=_retrieval, cost=_cost_of_similarities),
]


def builtin(name: str) -> Builtin:
    """The record of a built-in loss."""
    records = {record.name: record for record in BUILTINS}
    check_choice("loss", name, records)
    return records[name]


def suitable(m: int, *reads: str) -> list[Builtin]:
    """The losses of m samples that read one of these kinds of output. The first is the default."""
    return [record for record in BUILTINS if record.reads in reads and record.allows(m)]


def default_loss(m: int) -> str:
    """The loss of the N-pair family that takes m samples."""
    check_count("m", m, 1)
    return suitable(m, "classes", "embeddings")[0].name
