"""Seeding the generators of random numbers that a Python learner may draw from, and restoring them.

These are the global generators of `random`, NumPy and PyTorch, and any generator object that the learner
reads. This module imports neither JAX nor PyTorch.
"""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

# A generator of `random`, NumPy or PyTorch. They share no base class.
RandomSource: TypeAlias = Any


def global_generators() -> list[RandomSource]:
    """The generators behind `random.random`, `np.random.rand` and, if it is imported, `torch.rand`."""
    found = [random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
    return [*found, sys.modules["torch"].default_generator] if "torch" in sys.modules else found


def is_generator(value: object) -> bool:
    """Whether a value is a generator that can be seeded."""
    kinds = [random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator]
    kinds += [sys.modules["torch"].Generator] if "torch" in sys.modules else []
    return issubclass(type(value), tuple(kinds)) and not issubclass(type(value), random.SystemRandom)


def _core(generator: RandomSource) -> RandomSource:
    """A NumPy `Generator` keeps all its state in its bit generator."""
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def state_of(generator: RandomSource) -> object:
    """A copy of a generator's state."""
    generator = _core(generator)
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _whole_state(generator: RandomSource) -> object:
    """That of a bit generator includes the seeds from which it spawns others."""
    core = _core(generator)
    return core.__getstate__() if isinstance(core, np.random.BitGenerator) else state_of(core)


def _set_state(generator: RandomSource, state: Any) -> None:
    generator = _core(generator)
    if isinstance(generator, np.random.BitGenerator):
        generator.__setstate__(state)  # type: ignore[attr-defined]
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: RandomSource, seed: int) -> None:
    generator = _core(generator)
    if isinstance(generator, np.random.BitGenerator):
        _set_state(generator, _whole_state(type(generator)(seed)))
    elif isinstance(generator, np.random.RandomState):
        fresh = np.random.RandomState(type(generator._bit_generator)(seed))
        _set_state(generator, state_of(fresh))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def seed_all(own: Sequence[RandomSource], entropy: np.random.SeedSequence) -> None:
    """Gives each global generator, and each of the learner's `own`, a stream of its own."""
    python_seed, numpy_seed, torch_seed, *own_seeds = entropy.generate_state(3 + len(own)).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(torch_seed)  # This also seeds every accelerator's generator.
    for generator, seed in zip(own, own_seeds, strict=True):
        _seed(generator, seed)


@contextlib.contextmanager
def restored(own: Sequence[RandomSource]) -> Iterator[None]:
    """Afterwards the global generators, and these, go on from where they were before."""
    every = [*global_generators(), *own]
    if "torch" in sys.modules:
        every += sys.modules["torch"].cuda.default_generators  # There are none until CUDA has started.
    states = [_whole_state(generator) for generator in every]
    try:
        yield
    finally:
        for generator, state in zip(every, states, strict=True):
            _set_state(generator, state)
