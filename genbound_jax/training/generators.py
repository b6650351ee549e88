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
Generator: TypeAlias = Any


def global_generators() -> list[Generator]:
    """The generators behind `random.random`, `np.random.rand` and, if it is imported, `torch.rand`."""
    found = [random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]
    return [*found, sys.modules["torch"].default_generator] if "torch" in sys.modules else found


def is_generator(value: object) -> bool:
    """Whether a value is a generator that can be seeded."""
    kinds = [random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator]
    kinds += [sys.modules["torch"].Generator] if "torch" in sys.modules else []
    return issubclass(type(value), tuple(kinds)) and not issubclass(type(value), random.SystemRandom)


def state_of(generator: Generator) -> object:
    """A copy of a generator's state."""
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        return getattr(generator, "bit_generator", generator).state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        getattr(generator, "bit_generator", generator).state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, np.random.RandomState):
        _set_state(generator, state_of(np.random.RandomState(type(generator._bit_generator)(seed))))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def seed_all(own: Sequence[Generator], entropy: np.random.SeedSequence) -> None:
    """Gives each global generator, and each of the learner's `own`, a stream of its own."""
    python_seed, numpy_seed, torch_seed, *own_seeds = entropy.generate_state(3 + len(own)).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(torch_seed)  # This also seeds every accelerator's generator.
    for generator, seed in zip(own, own_seeds, strict=True):
        _seed(generator, seed)


@contextlib.contextmanager
def restored(own: Sequence[Generator]) -> Iterator[None]:
    """Afterwards the global generators, and these, go on from where they were before."""
    every = [*global_generators(), *own]
    if "torch" in sys.modules:
        every += sys.modules["torch"].cuda.default_generators  # There are none until CUDA has started.
    states = [state_of(generator) for generator in every]
    try:
        yield
    finally:
        for generator, state in zip(every, states, strict=True):
            _set_state(generator, state)
