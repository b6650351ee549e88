"""How near the limits come to the truth with 40 masks. `benchmarks.coverage` tries their intervals."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from jaxtyping import Float

from benchmarks.learners import CASES
from benchmarks.truth import BOUNDS, SIZES, Trained, train
from genbound_jax.exports.text import print_table

K2 = 40
ByBound = Float[np.ndarray, " bounds"]
# The limit's mean error may be this share of the truth, or else this share of the plug-in's.
_OF_TRUTH, _OF_PLUG_IN = np.array([0.08, 0.08, 0.12]), np.array([1 / 4, 1 / 4, 1 / 3])
_PURE_NOISE = 0.03


class Score(NamedTuple):
    """A case's means over blocks. `masks` is the k2 at which the plug-in is as accurate as the limit."""

    truth: ByBound
    plug_in: ByBound
    limit: ByBound
    deviation: ByBound
    masks: list[str]

    @property
    def is_accurate(self) -> bool:
        """Whether every limit's mean error meets its target."""
        allowed = np.maximum(_OF_TRUTH * self.truth, _OF_PLUG_IN * abs(self.plug_in - self.truth))
        allowed = np.where(self.truth == 0, np.minimum(allowed, _PURE_NOISE), allowed)
        return bool((abs(self.limit - self.truth) <= allowed).all())


def _masks_needed(trained: Trained, error: ByBound) -> list[str]:
    """Where the plug-in's root mean square error falls to `error`, between the sizes that were measured."""
    sizes = SIZES[:-1]
    values = [trained.plug_in(k2)[:, : len(BOUNDS)] for k2 in sizes]
    errors = np.array([np.sqrt(((each - trained.truth()) ** 2).mean(0)) for each in values])
    falling = np.minimum.accumulate(errors).T
    needed = []
    for wanted, curve in zip(error, falling, strict=True):
        masks = np.exp(np.interp(-np.log(wanted), -np.log(curve), np.log(sizes)))
        if wanted >= curve[0] or wanted < curve[-1]:
            needed.append(f"<= {sizes[0]}" if wanted >= curve[0] else f"> {sizes[-1]}")
        else:
            needed.append(f"{round(masks, -1):.0f}")
    return needed


def score(trained: Trained, blocks: int) -> Score:
    """Estimates each of some disjoint blocks of masks."""
    figures = []
    for block in range(blocks):
        bounds = trained.report(slice(block * K2, (block + 1) * K2), seed=block).bounds
        figures.append([(bounds[name].gap, bounds[name].limit) for name in BOUNDS])
    plug_in, limit = np.moveaxis(np.array(figures), 2, 0)
    truth = trained.truth()
    masks = _masks_needed(trained, np.sqrt(((limit - truth) ** 2).mean(0)))
    return Score(truth, plug_in.mean(0), limit.mean(0), limit.std(0), masks)


def main(data: Path, cache: Path | None = None, blocks: int = 40) -> None:
    """Prints a table for each bound. The method was chosen on these learners.

    Args:
        data: a folder with mnist_4_9.npz and cifar10_4000.npz, each holding `image` and `label`.
        cache: a folder in which to keep the trained runs.
        blocks: how many blocks of 40 masks to estimate, up to 120.
    """
    names, scores = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for case in CASES:
            trained = train(case, data, cache or Path(scratch))
            test_risk = trained.plug_in(SIZES[-1])[0, -1]
            names.append([case.learner, case.loss, str(case.m), f"{test_risk:.1%}"])
            scores.append(score(trained, blocks))
    for place, bound in enumerate(BOUNDS):
        rows = []
        for name, each in zip(names, scores, strict=True):
            values = (f"{figure[place]:.4f}" for figure in each[:4])
            rows.append([*name, *values, each.masks[place]])
        header = ["true", "plug-in", "limit", "its sd", "plug-in's masks"]
        print_table([bound, "loss", "m", "test risk", *header], rows)
    missed = [" ".join(name[:2]) for name, each in zip(names, scores, strict=True) if not each.is_accurate]
    print(f"Mean errors that miss their target: {', '.join(missed) or 'none'}.")


if __name__ == "__main__":
    tyro.cli(main)
