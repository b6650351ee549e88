"""The one pass over the tuples: each tile is counted over runs, and only sums are kept."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from genbound_jax import devices
from genbound_jax.arrays import power_of_two
from genbound_jax.bounds._catalog import Term
from genbound_jax.bounds._numerics import total
from genbound_jax.bounds._tables import Tables, count_tables
from genbound_jax.estimation import packing
from genbound_jax.estimation.source import Route, Source
from genbound_jax.estimation.tuples import Tile

# Terms that need more than a count table, computed on the host for a batch of tiles.
HostTerms = Callable[[Tile], dict[str, Float[np.ndarray, "devices k1 lines width"]]]
# A tile's losses, the runs with s = 0 and with s = 1 on each of its lines, and its valid entries.
Item = tuple[Array, UInt32[Array, "2 k1 words lines"], Bool[Array, "lines width"]]
_STRIP_TABLES = 2**15


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How losses become terms. `grid` is None for 0/1 losses."""

    terms: tuple[tuple[str, Term], ...]
    pool: str
    reference: bool
    grid: int | None

    def tables(self, counts: Float[Any, "2 levels levels *batch"]) -> Tables:
        """Tables on this recipe's grid."""
        return Tables(counts, np.linspace(0, 1, self.grid or 2), self.reference)

    def apply(
        self, counts: Float[Any, "2 levels levels k1 *tuples"]
    ) -> dict[str, Float[Any, "groups *tuples"]]:
        """Every term, within each supersample or with supersamples pooled into one group."""
        if self.pool != "none":
            counts = total(counts.__array_namespace__().moveaxis(counts, 3, 0))[:, :, :, None]
        tables = self.tables(counts)
        terms = {name: term(tables) for name, term in self.terms}
        for name, values in terms.items():
            if np.shape(values) != counts.shape[3:]:
                raise ValueError(f"The bound {name!r} must return one number for each table.")
        return terms


class Counted(NamedTuple):
    """Means over tuples. `rows` holds each first row's part of them: the information and both risks."""

    means: dict[str, Float[np.ndarray, " groups"]]
    rows: dict[str, Float[np.ndarray, "k1 n"]]
    run_risks: Float[np.ndarray, "k1 k2"]


class NotBinary(Exception):
    """A loss that was taken to be 0/1 turned out to have other values."""


@dataclasses.dataclass(frozen=True)
class _CountTile:
    recipe: Recipe
    k1: int
    k2: int

    def __call__(self, _: None, item: Item) -> dict[str, Any]:
        """Large tiles of words are counted in strips that fit a CPU's cache, which is three times as fast."""
        losses, sides, valid = item
        strips = math.gcd(len(valid), power_of_two(self.k1 * valid.size / _STRIP_TABLES))
        if strips <= 2 or losses.dtype != jnp.uint32 or not devices.on_cpu():
            return self._count(item)

        def strip(start: Array) -> dict[str, Any]:
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=lines)
            return self._count((cut(losses, axis=2), cut(sides, axis=3), cut(valid)))

        lines = len(valid) // strips
        result = jax.lax.map(strip, np.arange(0, len(valid), lines))
        runs = result.pop("runs").sum(0)
        return jax.tree.map(lambda parts: jnp.concatenate(parts, -1), result) | {"runs": runs}

    def _count(self, item: Item) -> dict[str, Any]:
        losses, sides, valid = item
        losses = losses.reshape(self.k1, -1, *losses.shape[1:])
        result: dict[str, Any] = {}
        if losses.dtype not in (bool, jnp.uint32):
            result["extremes"] = (losses.min(), losses.max(), jnp.isnan(losses).any())
            result["fractional"] = ((losses != 0) & (losses != 1)).any()
        if self.recipe.grid:
            train, test = losses[:, :, 0].swapaxes(0, 1), losses[:, :, 1].swapaxes(0, 1)
            s = packing.unpack(sides[1], self.k2).swapaxes(0, 1)[..., None]
            counts = count_tables(s, train, test, grid=self.recipe.grid).counts
            result["runs"] = jnp.where(valid, train, 0).sum((2, 3)).T
        else:
            words = losses if losses.dtype == jnp.uint32 else packing.pack(losses != 0)
            train, test = words[:, :, 0], words[:, :, 1]
            counts = packing.count_cells(sides[..., None], train, test).astype(jnp.float32)
            result["runs"] = packing.count_by_run(
                jnp.where(valid, train, 0).reshape(*train.shape[:2], -1), self.k2
            )
        tables = self.recipe.tables(counts)
        per_tuple = {
            "rows": {
                "information": tables.difference.information,
                "train": tables.loss_sum(0),
                "test": tables.loss_sum(1),
            },
            "terms": {"counts": counts} if self.recipe.pool == "all" else self.recipe.apply(counts),
        }
        return result | jax.tree.map(lambda values: jnp.where(valid, values, 0).sum(-1), per_tuple)


def count(
    source: Source,
    route: Route,
    masks: Bool[np.ndarray, "k1 k2 n"],
    recipe: Recipe,
    host_terms: HostTerms | None = None,
) -> Counted:
    """Streams the route's tiles through the devices, adding up in float64 on the host."""
    k1, k2, n = masks.shape
    kernel = _CountTile(recipe, k1, k2)
    sides = np.stack([packing.pack(~masks), packing.pack(masks)])
    sums: dict[str, Any] = collections.defaultdict(float)
    rows = {name: np.zeros((n, k1)) for name in ("information", "train", "test")}
    run_sums, tuples = np.zeros((k1, k2)), 0
    in_flight: collections.deque[tuple[Tile, Any]] = collections.deque()

    def collect() -> None:
        batch, pending = in_flight.popleft()
        result = devices.to_host(pending)
        if "extremes" in result:
            least, most, missing = result["extremes"]
            source.loss_range.check(np.nan if missing.any() else least.min(), most.max())
            if result["fractional"].any() and not recipe.grid:
                raise NotBinary
        for name, values in result["terms"].items():
            sums[name] += values.sum((0, -1), dtype=float)
        for name, values in result["rows"].items():
            np.add.at(rows[name], batch.first, values.swapaxes(1, 2).astype(float))
        run_sums[...] += result["runs"].sum(0, dtype=float)

    for batch in route.batches():
        item = (route.losses(batch.where), np.moveaxis(sides[..., batch.first], 3, 0), batch.valid)
        in_flight.append((batch, devices.spread(kernel, None, item)))
        tuples += int(np.count_nonzero(batch.valid))
        for name, values in (host_terms(batch) if host_terms else {}).items():
            within = (values * batch.valid[:, None]).sum((0, 2, 3))
            sums[name] += within if recipe.pool == "none" else within.mean(keepdims=True)
        if len(in_flight) > 2:
            collect()
    while in_flight:
        collect()
    means = {name: values / tuples for name, values in sums.items()}
    if recipe.pool == "all":
        means |= recipe.apply(means.pop("counts"))
    # Whole counts are added before they are divided, so the risks of 0/1 losses are exact.
    means |= {role: rows[role].sum(0) / (tuples * k2) for role in ("train", "test")}
    shares = {name: values.T / tuples / (1 if name == "information" else k2) for name, values in rows.items()}
    return Counted(means, shares, run_sums / tuples)
