"""Each second way to count, beside the way that would be taken without it. It stays only if it gains."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np

import genbound_jax as gb
from benchmarks.counting import estimator, random_runs
from benchmarks.measuring import show
from genbound_jax.counting import planning, source, stream

Work = Callable[[], object]


def _cpu_seconds(work: Work) -> tuple[float, float]:
    """Those of a first call, which compiles, and of a second."""
    jax.clear_caches()
    clock = [time.process_time()]
    for _ in range(2):
        work()
        clock.append(time.process_time())
    return clock[1] - clock[0], clock[2] - clock[1]


def _compare(name: str, work: Work, without: contextlib.AbstractContextManager[object]) -> None:
    first, second = _cpu_seconds(work)
    with without:
        first_without, second_without = _cpu_seconds(work)
    show(name, first, "s of CPU time")
    show("  without that route", first_without / first, "times as long")
    show("  the same in a second call", second_without / second, "times as long")


def _real_losses(n: int, k2: int) -> Work:
    masks, _, _ = random_runs(n, k2)
    train, test = np.random.default_rng(0).random((2, k2, n, n))
    return lambda: gb.estimate(masks, gb.stored_losses(train=train, test=test))


def routes() -> None:
    """Whole reports. Those in NumPy are nearly the largest that it takes."""
    compiled = mock.patch.object(stream, "ON_HOST_UP_TO", 0)
    _compare("0/1 losses in NumPy: pairs of n = 600, 200 runs", estimator("auc", 2, 600, 200), compiled)
    _compare("real losses in NumPy: pairs of n = 200, 200 runs", _real_losses(200, 200), compiled)
    streamed = mock.patch.object(source, "RESIDENT_FROM", math.inf)
    _compare("on the devices: pairs of n = 3,000, 40 runs", estimator("auc", 2, 3000, 40), streamed)
    general = mock.patch.object(planning, "SHORTCUT_FROM", math.inf)
    _compare("by blocks: pairs of n = 2,000, 40 runs", estimator("pair", 2, 2000, 40, 16), general)
    _compare("by tails: m = 4 and n = 50, 40 runs", estimator("npair", 4, 50, 40, 16), general)
