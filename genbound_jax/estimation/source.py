"""What the counting pass needs from a loss: its values on tiles of tuples, in every run."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree, Shaped

from genbound_jax import devices
from genbound_jax.arrays import check_m, power_of_two
from genbound_jax.estimation.tuples import Tile, Tuples, tile

# Losses by role (training, test): booleans, floats in [0, 1], or words of up to 32 runs each.
Losses = Shaped[Any, "devices runs_or_words 2 lines width"]


class Route(NamedTuple):
    """Tiles, and the function from one `Tile.where` a device to their losses."""

    tiles: Iterable[Tile]
    losses: Callable[[PyTree], Losses]

    def batches(self) -> Iterator[Tile]:
        """The tiles stacked one to a device. The last batch is filled with empty tiles."""
        tiles, size = iter(self.tiles), jax.device_count()
        while batch := [item for _, item in zip(range(size), tiles, strict=False)]:
            batch += [batch[0]._replace(valid=np.zeros_like(batch[0].valid))] * (size - len(batch))
            yield jax.tree.map(lambda *leaves: np.stack(leaves), *batch)


class Shortcut(NamedTuple):
    """A faster route over all tuples. Each of its entries stands for `multiplicity` tuples of equal loss."""

    route: Route
    nanoseconds: float
    multiplicity: int = 1


@dataclasses.dataclass(frozen=True)
class LossRange:
    """The declared range of a loss, which is mapped to [0, 1]."""

    low: float = 0.0
    high: float = 1.0
    clip: bool = False

    def __post_init__(self) -> None:
        if not -np.inf < self.low < self.high < np.inf:
            raise ValueError(f"A loss range needs finite low < high, but is ({self.low}, {self.high}).")

    def to_unit(self, losses: Shaped[Any, "*shape"]) -> Shaped[Any, "*shape"]:
        """Rescales. The ends of the range map to exactly 0 and 1, and NaN stays NaN."""
        if losses.dtype == bool and (self.low, self.high) == (0, 1):
            return losses
        xp = losses.__array_namespace__()
        losses = losses * 1.0
        unit = (losses - self.low) / (self.high - self.low)
        inside = self.clip | ((losses >= self.low) & (losses <= self.high))
        return xp.where(losses == self.high, 1, xp.where(inside, unit.clip(0, 1), unit))

    def check(self, least: float, most: float, where: str = "") -> None:
        """Refuses rescaled losses whose extremes are NaN or outside [0, 1]."""
        if np.isnan(least) or np.isnan(most):
            raise ValueError(f"A loss is NaN{where}. Give a diverged run the worst loss, or train it again.")
        if least < 0 or most > 1:
            value = self.low + (self.high - self.low) * (least if least < 0 else most)
            raise ValueError(
                f"Losses must lie in the range [{self.low:g}, {self.high:g}], but one is {value:.8g}{where}. "
                "Declare their range (loss_range, --loss-range), or ask for clipping (clip, --clip)."
            )


class Source(abc.ABC):
    """A loss over m samples, bound to the outputs and masks of k1 x k2 runs.

    Attributes:
        floats: roughly how many numbers one tuple of one run needs at once. It sizes the tiles.
        nanoseconds: roughly the CPU time for one tuple of one run. It decides between all and a sample.
        diverged: for each run, whether any output was not finite.
        predictions: for a classifier, each row's two predicted classes as one code.
    """

    floats: int = 1
    nanoseconds: float = 10.0
    predictions: Int[np.ndarray, "k1 k2 n"] | None = None

    def __init__(self, shape: tuple[int, ...], m: int, loss_range: LossRange) -> None:
        self.k1, self.k2, self.n = shape
        check_m(m, self.n)
        self.m, self.loss_range = m, loss_range
        self.diverged: Bool[Any, "k1 k2"] = np.zeros((self.k1, self.k2), bool)

    @abc.abstractmethod
    def losses(self, tuples: Int[np.ndarray, "devices lines width m"]) -> Losses:
        """Each run's training and test loss of each tuple."""

    def shortcut(self) -> Shortcut | None:
        """A faster route over all tuples, if this loss has one."""
        return None

    def mixed_losses(self) -> Callable[[Int[np.ndarray, "devices lines width m"]], Any] | None:
        """Like `losses`, for all 2^m mixtures of training and held-out samples, if those are known."""
        return self.losses if self.m == 1 else None

    def route(self, blocks: Iterable[Tuples], count: int) -> Route:
        """The general route, for any `count` tuples. Tile shapes are few, so programs are shared."""
        size = min(2**12 if devices.on_cpu() else 2**16, 2**22 // self.floats, 2**21 // (self.k1 * self.k2))
        size = power_of_two(size / 2 + 0.5)
        # Where one tile holds every row, a narrower one would save nothing and need its own program.
        width = 32 if self.n <= 128 and size >= 2**12 else min(32, size, power_of_two(count / self.n))
        lines = min(size // width, max(128, power_of_two(count / width)))
        return Route(tile(blocks, lines, width), self.losses)

    def dense(self, tuples: Tuples) -> Float[np.ndarray, "2 k1 k2 count"]:
        """The checked losses of a few tuples, sorted by first row, on the host."""
        route = self.route([tuples], len(tuples))
        parts = [
            np.moveaxis(devices.to_host(route.losses(batch.where)), 0, 2)[:, :, batch.valid]
            for batch in route.batches()
        ]
        losses = np.concatenate(parts, -1).astype(np.float32)
        self.loss_range.check(losses.min(), losses.max())
        return losses.swapaxes(0, 1).reshape(2, self.k1, self.k2, -1)
