"""What counting needs from a loss: its values on tiles of tuples, in every run."""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, Shaped

from genbound_jax import devices
from genbound_jax.core.numerics import Values
from genbound_jax.counting import tuples as streams
from genbound_jax.counting.tuples import Tile, Tiling, Tuples, ValidShares
from genbound_jax.support.arrays import AnyArray, check_m, namespace, power_of_two, round_up

TileRows = Int[Array, "lines width m"]
# The same for one tile on each device, and their losses by role: booleans, or floats on the scale of [0, 1].
DeviceTuples = Int[np.ndarray, "devices lines width m"]
SpreadLosses = Shaped[AnyArray, "devices runs roles lines width"]
# For each role, which places of a tuple take the held-out sample of their row.
Roles = tuple[tuple[int, ...], ...]
# From so many tuples on, it pays to compile a program that keeps the whole pass on the devices.
RESIDENT_FROM = 2**20
# The share of valid tuples is estimated from so many of them, or from tuples with so many rows in all.
_ENOUGH_VALID, _MOST_ENTRIES = 200, 2**27
# Finding the valid tuples can take longer than counting them, so up to so many of their rows are kept.
_KEPT_ENTRIES = 2**22
NONE_VALID = (
    "None of the tuples that were tried is valid in any run, so there is no risk to measure. "
    "Check `where` and the labels, or raise n or `tuples`."
)


class StreamedRoute(NamedTuple):
    """A way to list tiles on the host, and about how many tuples they hold."""

    tiles: Callable[[], Iterable[Tile]]
    size: float

    def batches(self) -> Iterator[tuple[list[Tile], Tile]]:
        """The tiles, one to a device, as a list and stacked. The last stack is filled up with copies."""
        tiles, size = iter(self.tiles()), jax.device_count()
        while some := list(itertools.islice(tiles, size)):
            first, valid, where, _ = zip(*some, *some[:1] * (size - len(some)), strict=True)
            yield some, Tile(np.stack(first), np.stack(valid), np.stack(where))


class ResidentRoute(NamedTuple):
    """Tiles of `tile_size` entries that the devices make, and the function from `Tile.where` to losses.

    Those may be words, which hold the 0/1 losses of up to 32 runs each.
    """

    tilings: Callable[[], Iterable[Tiling]]
    losses: Partial
    tile_size: int


Route = StreamedRoute | ResidentRoute


class Shortcut(NamedTuple):
    """A faster route over all tuples. Each of its entries stands for `multiplicity` tuples of equal loss."""

    route: ResidentRoute
    nanoseconds: float
    multiplicity: int = 1


class Cost(NamedTuple):
    """What one tuple of one run takes, roughly. These are fixed figures, the same on every machine.

    Attributes:
        floats: the numbers held at once. It sizes the tiles.
        nanoseconds: the time of one CPU core. It decides between all tuples and a sample.
    """

    floats: int = 1
    nanoseconds: float = 10.0


@dataclasses.dataclass(frozen=True)
class LossRange:
    """The declared range of a loss, which is mapped to [0, 1]."""

    low: float = 0.0
    high: float = 1.0
    clip: bool = False

    def __post_init__(self) -> None:
        if not -np.inf < self.low < self.high < np.inf:
            raise ValueError(f"A loss range needs finite low < high, but is ({self.low}, {self.high}).")

    @property
    def span(self) -> float:
        """The length of the range."""
        return self.high - self.low

    def is_end(self, losses: Values, end: float) -> Values:
        """Which losses equal `end`, as their own type rounds it or as float32 did before it was widened."""
        equal = losses == end
        with np.errstate(over="ignore"):
            single = float(np.float32(end))
        if single != end and abs(single - end) < 1e-6 * self.span:
            equal |= losses == single
        return equal

    def to_unit(self, losses: Values) -> Values:
        """Rescales. The ends map to exactly 0 and 1, NaN stays NaN, and what is outside stays outside."""
        if losses.dtype == bool and (self.low, self.high) == (0, 1):
            return losses
        xp = namespace(losses)
        wide = losses.astype(float if xp is np else xp.promote_types(losses.dtype, np.float32))
        unit = (wide - self.low) / self.span
        inside = (wide >= self.low) & (wide <= self.high)
        unit = xp.where(inside & (unit > 1), 1, unit)
        unit = xp.where(self.is_end(losses, self.low), 0, unit)
        return xp.where(self.is_end(losses, self.high), 1, unit)

    def check(self, least: float, most: float, where: str = "") -> None:
        """Refuses rescaled losses whose extremes are NaN, or outside [0, 1] and not to be clipped."""
        if np.isnan(least) or np.isnan(most):
            raise ValueError(f"A loss is NaN{where}. Give a diverged run the worst loss, or train it again.")
        if not self.clip and (least < 0 or most > 1):
            value = self.low + self.span * (least if least < 0 else most)
            raise ValueError(
                f"Losses must lie in the range [{self.low:g}, {self.high:g}], but one is {value:.8g}{where}. "
                "Declare their range with `loss_range`, or ask for clipping with `clip=True`."
            )


class Validity(NamedTuple):
    """Which tuples are valid: as a source whose loss is 1 on them, and as a quick test of many tuples."""

    source: Source
    shares: ValidShares


class ValidRates(NamedTuple):
    """Of all tuples, the share that is valid in an average half, and that which is valid in any."""

    valid: float = 1.0
    ever_valid: float = 1.0


class Source(abc.ABC):
    """A loss over m samples, bound to the outputs and masks of k1 x k2 runs.

    Attributes:
        diverged: for each run, whether any output was not finite.
        predictions: for a classifier, each row's two predicted classes as one code.
        validity: for a risk over valid tuples, which those are. The loss of all others is 0.
        by_first_row: all tuples that start with one row have one loss, so n of them stand for all.
        on_devices: the devices hold all that gives its losses, so a pass can stay there.
    """

    cost: Cost = Cost()
    predictions: Int[np.ndarray, "k1 k2 n"] | None = None
    validity: Validity | None = None
    by_first_row = on_devices = False

    def __init__(self, shape: tuple[int, ...], m: int, loss_range: LossRange) -> None:
        self.k1, self.k2, self.n = shape
        check_m(m, self.n)
        self.m, self.loss_range = m, loss_range
        self.diverged: Bool[AnyArray, "k1 k2"] = np.zeros((self.k1, self.k2), bool)

    @abc.abstractmethod
    def traced(self) -> Partial:
        """A pure JAX function from `TileRows` to each run's training and test losses."""

    @abc.abstractmethod
    def losses(self, tuples: DeviceTuples) -> SpreadLosses:
        """The same for one tile on each device."""

    def losses_and_validity(self, tuples: DeviceTuples) -> tuple[SpreadLosses, SpreadLosses | None]:
        """Those, and for a risk over valid tuples whether each is valid, in the same shape."""
        return self.losses(tuples), None

    @property
    def distinct_tuples(self) -> int:
        """The number of tuples that stand for all."""
        return self.n if self.by_first_row else math.perm(self.n, self.m)

    @functools.cached_property
    def shares(self) -> ValidRates:
        """From ever larger samples, until enough valid tuples were seen. No seed of the user's moves it."""
        if self.validity is None:
            return ValidRates()
        rng = np.random.default_rng(0)
        most = min(self.distinct_tuples, _MOST_ENTRIES // self.m)
        count = min(2**12, most)
        while True:
            valid, ever_valid = 0.0, 0
            for shares in map(self.validity.shares, streams.all_or_sample(rng, self.n, self.m, count)):
                valid += float(shares.sum(dtype=float))
                ever_valid += int(np.count_nonzero(shares))
            if ever_valid >= _ENOUGH_VALID or count == most:
                break
            count = min(8 * count, most)
        if not ever_valid:
            raise ValueError(NONE_VALID)
        return ValidRates(valid / count, ever_valid / count)

    def shortcut(self) -> Shortcut | None:
        """A faster route over all tuples, if this loss has one."""
        return None

    def with_roles(self, roles: Roles) -> Source | None:
        """The loss with these mixtures of training and held-out samples as its roles, if it is known."""
        return None

    def mixed(self) -> Source | None:
        """With all 2^m mixtures of training and held-out samples as its roles, if those losses are known."""
        return self if self.m == 1 else self.with_roles(tuple(itertools.product((0, 1), repeat=self.m)))

    def crossed(self) -> Source | None:
        """With each tuple's first sample in its role and the others in the opposite one, if that is known."""
        others = self.m - 1
        return self.with_roles(((0, *[1] * others), (1, *[0] * others)))

    def tile_size(self, levels: int) -> int:
        """The most tuples in a tile: a power of two that bounds the inputs, the losses and the tables."""
        runs, tables = self.k1 * self.k2, self.k1 * levels**2
        if devices.on_cpu():
            size = min(2**12, 2**21 // runs, 2**22 // tables)
        else:  # Enough to keep the device busy, within about a gigabyte.
            size = min(2**18, 2**26 // (runs * levels), 2**24 // tables)
        size = min(size, 2**22 // self.cost.floats)
        return power_of_two((size + 1) / 2)  # This rounds the size down.

    def _tile_shape(self, count: float, levels: int) -> tuple[int, int]:
        """The lines and width of a tile. Shapes are few, so programs are shared."""
        size = self.tile_size(levels)
        # Where a few tiles hold every row, narrower ones would save less than their own program costs.
        is_shared = self.m > 1 and self.n <= 256 and size >= 2**12
        width = 32 if is_shared else min(32, size, power_of_two(count / self.n))
        lines = min(size // width, max(128, power_of_two(count / width)))
        # Padding costs as much as real tuples do, so 17 a row get lines of 20 and not of 32.
        return lines, width if is_shared else min(width, round_up(math.ceil(count / self.n), 4))

    def route(self, blocks: Callable[[], Iterable[Tuples]], count: int, levels: int) -> StreamedRoute:
        """The route that the host leads, for any `count` tuples that come sorted by first row."""
        size = count * self.shares.ever_valid
        lines, width = self._tile_shape(size, levels)

        def tiles() -> Iterator[Tile]:
            if self.validity is None:
                return streams.tile(blocks(), lines, width)
            return streams.screened_tiles(self.validity.shares, blocks(), self.n, lines, width)

        if self.validity and size * self.m <= _KEPT_ENTRIES:
            return StreamedRoute(functools.cache(lambda: list(tiles())), size)
        return StreamedRoute(tiles, size)

    def resident_route(self, levels: int) -> ResidentRoute | None:
        """The route over all tuples that stays on the devices, if there is one and it pays."""
        if not self.on_devices or self.by_first_row or self.distinct_tuples < RESIDENT_FROM:
            return None
        size = self.tile_size(levels)
        tiling = streams.tiling_of_all(self.n, self.m, size)
        return ResidentRoute(lambda: [tiling], self.traced(), size) if tiling else None

    def every_tuple(self) -> Iterator[Tuples]:
        """The `distinct_tuples`, sorted by first row."""
        return streams.rotations(self.n) if self.by_first_row else streams.all_tuples(self.n, self.m)

    def unclipped(self, tuples: Tuples) -> Shaped[np.ndarray, "2 k1 k2 count"]:
        """The checked losses of a few tuples, sorted by first row, on the host. Booleans stay booleans."""
        lines, width = self._tile_shape(len(tuples), 2)
        route = StreamedRoute(lambda: streams.tile([tuples], lines, width), len(tuples))
        parts = []
        for tiles, batch in route.batches():
            by_device = devices.to_host(self.losses(batch.where))
            parts += [losses[:, :, tile.valid] for tile, losses in zip(tiles, by_device, strict=False)]
        losses = np.concatenate(parts, -1)
        if losses.dtype != bool:
            self.loss_range.check(losses.min(), losses.max())
        return losses.swapaxes(0, 1).reshape(2, self.k1, self.k2, -1)

    def dense(self, tuples: Tuples) -> Bool[np.ndarray, "2 k1 k2 count"] | Float[np.ndarray, "2 k1 k2 count"]:
        """The same, moved into [0, 1]."""
        losses = self.unclipped(tuples)
        return losses if losses.dtype == bool else losses.clip(0, 1).astype(np.float32)
