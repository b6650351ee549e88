"""The built-in losses. All that is particular to one of them is here, in its record."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from genbound_jax.core.numerics import Values, total
from genbound_jax.counting.source import Cost, Source, TileRows
from genbound_jax.losses import pointwise, shortcuts
from genbound_jax.losses.binding import Binding
from genbound_jax.losses.computed import FastRoute, OfOneTuple, TileKernel
from genbound_jax.losses.halves import Halves
from genbound_jax.losses.options import Options
from genbound_jax.losses.outputs import Reads
from genbound_jax.losses.similarity import similarity, with_first_row
from genbound_jax.losses.thresholds import Scored, Scorer
from genbound_jax.losses.where import Where
from genbound_jax.support.arrays import check_choice, check_count, ranks

# The size of each class of a half, at one of its n places, and 0 at the others.
ClassSizes = Int[np.ndarray, "*halves n"]


class Needs(NamedTuple):
    """What a half's labels must offer a loss at m: in words, and as a test of the sizes of its classes."""

    words: str
    test: Callable[[ClassSizes, int], Bool[np.ndarray, "*halves"]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Builtin:
    """One built-in loss.

    Attributes:
        reads: each sample's output. "classes" is logits or a predicted label, and is compared with the
            label. "chances" is logits or probabilities, and "values" a prediction of the label's numbers.
            "scores" is one number, "embeddings" a vector and "views" two vectors, and "losses" the loss
            itself. The last two need no labels.
            Kernels get labels as ranks, and vectors in the form that `similarity.py` takes.
        takes: the `Options` that it can be given. Kernels find them in their half.
        least_m: the least m that it allows, at k = 1.
        most_m: the largest.
        kernel: the loss of a tile of tuples.
        loses_ties: the kernel counts a tie as an error, unless its options are `lenient`.
        of_samples: in the kernel's place, the losses of all single samples.
        unbounded: it has no largest value, so the user must declare its range.
        scorer: in the kernel's place, a score and whether each tuple is related. The loss is 1 where a
            threshold on the score says otherwise. With "views" it is the even mixture of m = 1 and m = 2.
        subtracted: from m, how many similarities the scorer subtracts from the first one.
        where: which tuples are valid, if not all. Its risk is the mean over those.
        gallery: the samples after the first are a set, in no order. By default m is then the number
            of rows.
        by_class_pairs: it also takes a score for each of more than two classes, one against one.
        ends: its least and largest value, from m and the options.
        needs: what the labels must offer for it to mean anything.
        constant_risk: on some labels, the risk of the best constant output, which a learner has to beat.
        cost: from n, m and the length of an output; None for that of fetching each tuple's outputs.
        fast_route: a quicker way over all tuples, which a test must hold equal to the kernel.
    """

    name: str
    reads: Reads
    takes: tuple[str, ...] = ()
    least_m: int
    most_m: float = math.inf
    kernel: TileKernel | None = None
    loses_ties: bool = False
    of_samples: Callable[[Binding], Source] | None = None
    unbounded: bool = False
    scorer: Scorer | None = None
    subtracted: Callable[[int], int] = lambda m: 0
    where: Where | None = None
    gallery: bool = False
    by_class_pairs: bool = False
    ends: Callable[[int, Options], tuple[float, float]] = lambda m, options: (0.0, 1.0)
    needs: Needs | None = None
    constant_risk: Callable[[Binding], float | None] | None = None
    cost: Callable[[int, int, int], Cost | None] = lambda n, m, d: None
    fast_route: FastRoute | None = None

    @property
    def needs_labels(self) -> bool:
        """Whether it compares the outputs with labels."""
        return self.reads not in ("views", "losses")

    @property
    def takes_range(self) -> bool:
        """Whether the user may declare its range, and have it clipped."""
        return self.unbounded or self.reads == "losses"

    def allows(self, m: int) -> bool:
        """Whether this is a loss of m samples."""
        return self.least_m <= m <= self.most_m

    def fewest(self, options: Options) -> int:
        """The least m with these options. With fewer samples, nothing could be missed among the nearest k."""
        return self.least_m + options.k - 1

    def checked_m(self, m: int | None, options: Options | None = None) -> int | None:
        """The m asked for, or the only one allowed. None stands for all rows."""
        if m is None and self.gallery:
            return None
        if m is None and self.least_m != self.most_m:
            raise ValueError(
                f"The {self.name} loss takes any m of at least {self.least_m}. Say which, with `m`."
            )
        m = self.least_m if m is None else m
        options = options or Options()
        check_count(f"For the {options.named(self.name)} loss, m", m, self.fewest(options), self.most_m)
        return int(m)


def npair_related(labels: Values) -> Bool[Array, "*batch"]:
    """The second sample has the first one's label, and no later sample does. `labels` is (*batch, m)."""
    same = labels[..., 1:] == labels[..., :1]
    return same[..., 0] & ~same[..., 1:].any(-1)


def _quadruplet_related(labels: Values) -> Bool[Array, "*batch"]:
    """y_1 = y_2, and y_1, y_3 and y_4 all differ."""
    return npair_related(labels) & (labels[..., 2] != labels[..., 3])


def _has_match(labels: Int[Array, " m"]) -> Bool[Array, ""]:
    return (labels[1:] == labels[0]).any()


def _labels_differ(labels: Int[Array, " 2"]) -> Bool[Array, ""]:
    return labels[0] != labels[1]


def _to_first(half: Halves, tuples: TileRows, others: TileRows) -> Float[Array, "lines width others"]:
    """s_1k, for the rows k of `others`."""
    return with_first_row(half.outputs, half.outputs, tuples, others, half.options)


def _to_first_view(half: Halves, tuples: TileRows, others: TileRows) -> Float[Array, "lines width others"]:
    """The similarities of the first row's first view with the second views of `others`."""
    return with_first_row(half.outputs[:, 0], half.outputs[:, 1], tuples, others, half.options)


def _between(half: Halves, tuples: TileRows, one: int, other: int) -> Float[Array, "lines width"]:
    """The similarity of the samples at two places of each tuple."""
    vectors = half.outputs
    return similarity(vectors[tuples[..., one]], vectors[tuples[..., other]], half.options)


def _fails(half: Halves, first: Array, second: Array | float) -> Bool[Array, "..."]:
    """Whether the first, which should be the larger, is not. If a tie passed, a constant would be perfect."""
    return first < second if half.options.lenient else first <= second


def _npair(half: Halves, tuples: TileRows) -> Scored:
    """s_12 less the sum of s_1k over k >= 3. At m = 2 it is the pair score s_12."""
    similarities = _to_first(half, tuples, tuples[..., 1:])
    negatives = jnp.moveaxis(similarities[..., 1:], -1, 0)
    return similarities[..., 0] - total(negatives), npair_related(half.labels[tuples])


def _quadruplet(half: Halves, tuples: TileRows) -> Scored:
    """s_12 - s_34."""
    near = _to_first(half, tuples, tuples[..., 1:2])[..., 0]
    return near - _between(half, tuples, 2, 3), _quadruplet_related(half.labels[tuples])


def _triplet_order(half: Halves, tuples: TileRows) -> Bool[Array, "lines width"]:
    """s_12 does not beat s_13 by more than the margin."""
    similarities = _to_first(half, tuples, tuples[..., 1:])
    return _fails(half, similarities[..., 0] - similarities[..., 1], half.options.margin)


def _quadruplet_order(half: Halves, tuples: TileRows) -> Bool[Array, "lines width"]:
    """s_12 does not beat s_34 by more than the margin. Both are computed alike, so that a tie is one."""
    lead = _between(half, tuples, 0, 1) - _between(half, tuples, 2, 3)
    return _fails(half, lead, half.options.margin)


def _recall_error(half: Halves, tuples: TileRows) -> Bool[Array, "lines width"]:
    """At least k samples with other labels are as near to the first as the nearest with its own."""
    similarities = _to_first(half, tuples, tuples[..., 1:])
    labels = half.labels[tuples]
    same = labels[..., 1:] == labels[..., :1]
    nearest_match = jnp.where(same, similarities, -jnp.inf).max(-1, keepdims=True)
    in_the_way = ~same & _fails(half, nearest_match, similarities)
    return in_the_way.sum(-1) >= half.options.k


def _across_views(half: Halves, tuples: TileRows) -> Scored:
    """The first row's first view with the last row's second view, which match when the rows are one."""
    return _to_first_view(half, tuples, tuples[..., -1:])[..., 0], tuples[..., 0] == tuples[..., -1]


def _retrieval(half: Halves, tuples: TileRows) -> Bool[Array, "lines width"]:
    """At least k other second views are as near to the first sample's first view as its own."""
    similarities = _to_first_view(half, tuples, tuples)
    own, others = similarities[..., 0], similarities[..., 1:]
    if half.options.k == 1:  # A maximum is faster than a count.
        return _fails(half, own, others.max(-1))
    return _fails(half, own[..., None], others).sum(-1) >= half.options.k


def _info_nce_ends(m: int, options: Options) -> tuple[float, float]:
    """Where the own view has cosine 1 and all others -1, and the other way round."""
    lead, others = 2 / options.temperature, math.log(m - 1)
    return float(np.logaddexp(0, others - lead)), float(np.logaddexp(0, others + lead))


def _info_nce(half: Halves, tuples: TileRows) -> Float[Array, "lines width"]:
    """The cross-entropy of picking the first sample's own second view among the m."""
    logits = _to_first_view(half, tuples, tuples) / half.options.temperature
    losses = jax.nn.softplus(jax.nn.logsumexp(logits[..., 1:], -1) - logits[..., 0])
    return losses.clip(*_info_nce_ends(tuples.shape[-1], half.options))  # Only rounding passes the ends.


def _misordered(half: Halves, tuples: TileRows) -> Bool[Array, "lines width m m"]:
    """For each two samples of a tuple, whether the first has the higher label but not the higher score."""
    scores, labels = half.outputs[tuples], half.labels[tuples]
    is_higher = labels[..., :, None] > labels[..., None, :]
    return is_higher & _fails(half, scores[..., :, None], scores[..., None, :])


def _auc(half: Halves, tuples: TileRows) -> Bool[Array, "lines width"]:
    """The sample with the higher label does not have the higher score."""
    return _misordered(half, tuples).any((-2, -1))


def _listwise(half: Halves, tuples: TileRows) -> Float[Array, "lines width"]:
    """The share of the tuple's pairs that are misordered."""
    return jnp.minimum(_misordered(half, tuples).sum((-2, -1)) / math.comb(tuples.shape[-1], 2), 1)


def _auc_error(scores: Float[Array, " 2"], labels: Int[Array, " 2"]) -> Float[Array, ""]:
    """Like `_auc` for two different labels, with a tie at one half."""
    is_misordered = (scores[0] > scores[1]) != (labels[0] > labels[1])
    return jnp.where(scores[0] == scores[1], 0.5, is_misordered)


def _related_share(codes: Int[np.ndarray, " samples"], m: int) -> float:
    """The share of the tuples whose first two samples have one label, which no later sample has."""
    sizes, count = np.bincount(codes), len(codes)
    chances = sizes / count * (sizes - 1) / (count - 1)
    for drawn in range(2, m):
        chances *= (count - sizes - (drawn - 2)).clip(0) / (count - drawn)
    return float(chances.sum())


def _risk_of_one_answer(binding: Binding) -> float | None:
    """Constant embeddings call all tuples related, or none. Under a `where` their shares are not known."""
    if binding.given.where:
        return None
    by_supersample = ranks(binding.labels).reshape(binding.masked.k1, -1)
    related = float(np.mean([_related_share(codes, binding.m) for codes in by_supersample]))
    return min(related, 1 - related)


def _classes(sizes: ClassSizes) -> Values:
    return (sizes > 0).sum(-1)


def _has_positive_and_negatives(sizes: ClassSizes, m: int) -> Values:
    others = sizes.shape[-1] - sizes
    return ((sizes >= 2) & (others >= max(m - 2, 1))).any(-1)


def _has_quadruplet(sizes: ClassSizes, m: int) -> Values:
    return (sizes >= 2).any(-1) & (_classes(sizes) >= 3)


_RELATED = Needs("two samples with one label, and enough with other labels", _has_positive_and_negatives)
_THREE_CLASSES = Needs("three different labels, one of them twice", _has_quadruplet)
_MATCH = Needs(
    "two samples with one label, and one with another",
    lambda sizes, m: _has_positive_and_negatives(sizes, 3),
)
_RANKABLE = Needs("two different labels to rank", lambda sizes, m: _classes(sizes) >= 2)


def _cost_of_similarities(n: int, m: int, d: int) -> Cost | None:
    by_matrix_product = n <= 256 * (m - 1)
    return Cost(2 * m, 5.0 * m + d / 32) if by_matrix_product else None


def _cost_of_ranking(n: int, m: int, d: int) -> Cost:
    return Cost(m * m, 8.0 * m + m * m)


_single = functools.partial(Builtin, least_m=1, most_m=1)
_embeddings = functools.partial(Builtin, reads="embeddings", takes=("distance",))
_npair_family = functools.partial(
    _embeddings,
    scorer=_npair,
    subtracted=lambda m: m - 2,
    needs=_RELATED,
    constant_risk=_risk_of_one_answer,
    cost=_cost_of_similarities,
)
_ordering = functools.partial(_embeddings, takes=("distance", "margin"), loses_ties=True)
_ranking = functools.partial(Builtin, reads="scores", least_m=2, needs=_RANKABLE, cost=_cost_of_ranking)
_views = functools.partial(Builtin, reads="views", least_m=2, cost=_cost_of_similarities)

BUILTINS = [
    _single(
        name="zero_one",
        reads="classes",
        of_samples=pointwise.zero_one,
        constant_risk=pointwise.risk_of_commonest_class,
    ),
    _single(
        name="cross_entropy",
        reads="chances",
        of_samples=pointwise.cross_entropy,
        unbounded=True,
        constant_risk=pointwise.risk_of_class_shares,
    ),
    _single(
        name="squared_error",
        reads="values",
        of_samples=pointwise.squared_error,
        unbounded=True,
        constant_risk=pointwise.risk_of_mean_target,
    ),
    _single(name="precomputed", reads="losses", of_samples=pointwise.precomputed),
    _npair_family(name="pair", least_m=2, most_m=2, fast_route=shortcuts.all_pairs),
    _npair_family(name="triplet", least_m=3, most_m=3, fast_route=shortcuts.all_tails),
    _npair_family(name="npair", least_m=3, fast_route=shortcuts.all_tails),
    _embeddings(
        name="quadruplet",
        least_m=4,
        most_m=4,
        scorer=_quadruplet,
        subtracted=lambda m: 1,
        needs=_THREE_CLASSES,
        fast_route=functools.partial(shortcuts.all_tails, quadruplet=True),
    ),
    _ordering(
        name="triplet_order",
        least_m=3,
        most_m=3,
        kernel=_triplet_order,
        where=npair_related,
        needs=_RELATED,
        cost=_cost_of_similarities,
    ),
    _ordering(
        name="quadruplet_order",
        least_m=4,
        most_m=4,
        kernel=_quadruplet_order,
        where=_quadruplet_related,
        needs=_THREE_CLASSES,
    ),
    _embeddings(
        name="recall_error",
        takes=("distance", "k"),
        least_m=3,
        kernel=_recall_error,
        loses_ties=True,
        where=_has_match,
        gallery=True,
        needs=_MATCH,
        cost=_cost_of_similarities,
    ),
    _ranking(name="auc", most_m=2, kernel=_auc, loses_ties=True),
    _ranking(name="listwise", kernel=_listwise, loses_ties=True),
    _ranking(
        name="auc_error",
        most_m=2,
        kernel=OfOneTuple(_auc_error),
        where=_labels_differ,
        by_class_pairs=True,
        constant_risk=lambda binding: 0.5,
    ),
    _views(name="clip", takes=("distance",), most_m=2, scorer=_across_views),
    _views(name="retrieval", takes=("distance", "k"), kernel=_retrieval, loses_ties=True, gallery=True),
    _views(name="info_nce", takes=("temperature",), kernel=_info_nce, ends=_info_nce_ends, gallery=True),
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


def default_sizes(name: str, usual: Sequence[int]) -> tuple[int, ...]:
    """The values of m for a loss that is named without one: the `usual` ones that it allows, or its least.

    >>> default_sizes("triplet", (1, 2)), default_sizes("npair", (1, 2, 3, 4))
    ((3,), (3, 4))
    """
    record = builtin(name)
    return tuple(filter(record.allows, usual)) or (record.least_m,)
