"""How many runs a device trains at a time, and how many of those side by side in one `vmap`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.extend
from jax.extend.core import Jaxpr, JaxprEqn
from jax.stages import Compiled

from genbound_jax import devices

# Fixed figures, so that a folder resumes with the same programs on another machine.
_CACHE_BYTES, _CPU_BYTES, _CPU_RUNS = 5 * 2**18, 2**30, 32
# The compiler's figure leaves out the libraries' work space, and gaps between allocations.
_USABLE = 0.8


class Chunk(NamedTuple):
    """A device trains `groups` of `width` runs, one group after another."""

    groups: int
    width: int

    @classmethod
    def of(cls, runs: int, widest: int) -> Chunk:
        """The fewest equal groups that hold so many runs."""
        groups = math.ceil(runs / max(widest, 1))
        return cls(groups, math.ceil(runs / groups))

    @property
    def runs(self) -> int:
        """The runs in all groups."""
        return self.groups * self.width


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from _equations(inner)


def _result_bytes(equation: JaxprEqn) -> int:
    arrays = [value.aval for value in equation.outvars if isinstance(value.aval, jax.core.ShapedArray)]
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def cached_width(run: Jaxpr) -> int:
    """How many runs keep the state of their loops, such as weights and moments, in one core's cache."""
    loops = [equation for equation in _equations(run) if equation.primitive.name in ("while", "scan")]
    return _CACHE_BYTES // max([1, *map(_result_bytes, loops)])


def most_on_a_cpu(run: Jaxpr) -> int:
    """Few enough runs that a chunk ends soon. All values of a run bound its peak, and take no compiling."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**33
    room = min(_CPU_BYTES, memory // (2 * jax.local_device_count()))
    return min(room // sum(map(_result_bytes, _equations(run))), _CPU_RUNS)


def peak_bytes(program: Compiled) -> int:
    """What a program needs on a device besides its arguments."""
    sizes = program.memory_analysis()
    assert sizes is not None
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes


def run_bytes(compile_for: Callable[[int], Compiled]) -> int:
    """The memory of one run among others. It takes two to make `vmap` change the program."""
    return max(peak_bytes(compile_for(2)) // 2, 1)


def free_bytes() -> int:
    """What an accelerator has left, once the data is on it."""
    figures = jax.local_devices()[0].memory_stats() or {}
    return figures.get("bytes_limit", 2**33) - figures.get("bytes_in_use", 0)


def most_on_an_accelerator(compile_for: Callable[[int], Compiled]) -> int:
    """As many runs as fit, by the compiled program's own peak."""
    try:
        with devices.memory_errors(""):
            return int(_USABLE * free_bytes() / run_bytes(compile_for))
    except MemoryError:  # Compiling tries out kernels, on arrays of the real sizes.
        return 1


def evened(most: int, runs: int) -> int:
    """A chunk of at most `most` of so many runs, such that the last is not mostly padding."""
    return Chunk.of(runs, devices.least_over_hosts(most)).width
