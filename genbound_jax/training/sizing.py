"""How many runs a device trains at a time, and how many of those side by side in one `vmap`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import psutil
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.stages import Compiled

from genbound_jax import devices
from genbound_jax.support.jaxprs import all_equations, has_operation

# These figures are fixed, so that a folder resumes with the same programs on another machine.
_CACHE_BYTES = 5 * 2**18  # What one core keeps at hand.
_LARGE_RESULT_BYTES = 2**16  # Starting an operation costs little beside computing so much.
_CPU_CHUNK_BYTES = 2**30
_CPU_CHUNK_RUNS = 32
_UNKNOWN_STEPS = 100  # Of a loop whose length is not in the program.
# The compiler's figure leaves out the libraries' work space, and gaps between allocations.
_USABLE_SHARE = 0.8
_UNKNOWN_MEMORY_BYTES = 2**33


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


def _result_bytes(equation: JaxprEqn) -> int:
    arrays = [value.aval for value in equation.outvars if isinstance(value.aval, jax.core.ShapedArray)]
    return sum(array.size * array.dtype.itemsize for array in arrays)


def _mean_result_bytes(run: Jaxpr) -> float:
    """The mean size of an operation's result, where one inside a loop counts once for each step."""

    @functools.cache
    def totals(program: Jaxpr) -> tuple[int, int]:
        operations = result_bytes = 0
        for equation in program.eqns:
            inner = [totals(body) for body in jaxprs_in_params(equation.params)]
            steps = _UNKNOWN_STEPS if equation.primitive.name == "while" else equation.params.get("length")
            for count, size in inner or [(1, _result_bytes(equation))]:
                operations += (steps or 1) * count
                result_bytes += (steps or 1) * size
        return operations, result_bytes

    operations, result_bytes = totals(run)
    return result_bytes / max(operations, 1)


def has_convolutions(run: Jaxpr) -> bool:
    """Whether a program convolves anywhere."""
    return has_operation(run, "conv_general_dilated")


def cached_width(run: Jaxpr) -> int:
    """How many runs side by side are fastest on a CPU.

    A `vmap` shares the cost of starting each operation, which pays only while the operations are small, and
    while the state of all its runs' loops, such as weights and moments, stays in one core's cache. It never
    pays for a convolution, which it turns into a grouped one.
    """
    if has_convolutions(run):
        return 1
    loop_bytes = [
        _result_bytes(each) for each in all_equations(run) if each.primitive.name in ("while", "scan")
    ]
    in_cache = _CACHE_BYTES // max([1, *loop_bytes])
    until_large = int(_LARGE_RESULT_BYTES / max(_mean_result_bytes(run), 1))
    return max(min(in_cache, until_large), 1)


def most_on_a_cpu(run: Jaxpr) -> int:
    """Few enough runs that a chunk ends soon. All values of a run bound its peak, and take no compiling."""
    chunks_at_once = jax.local_device_count() * devices.threads_a_device()
    room = min(_CPU_CHUNK_BYTES, psutil.virtual_memory().total // (2 * chunks_at_once))
    all_values = sum(map(_result_bytes, all_equations(run)))
    return min(room // max(all_values, 1), _CPU_CHUNK_RUNS)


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
    return figures.get("bytes_limit", _UNKNOWN_MEMORY_BYTES) - figures.get("bytes_in_use", 0)


def most_on_an_accelerator(compile_for: Callable[[int], Compiled]) -> int:
    """As many runs as fit, by the compiled program's own peak."""
    try:
        with devices.memory_errors(""):
            return int(_USABLE_SHARE * free_bytes() / run_bytes(compile_for))
    except MemoryError:  # Compiling tries out kernels, on arrays of the real sizes.
        return 1


def evened(most: int, runs: int) -> int:
    """A chunk of at most `most` of so many runs, such that the last is not mostly padding."""
    return Chunk.of(runs, devices.least_over_hosts(most)).width
