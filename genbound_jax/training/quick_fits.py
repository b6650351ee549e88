"""Small scikit-learn models are all fitted before workers would have started, so they are fitted here."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
import types
from collections.abc import Iterator, Mapping

from threadpoolctl import ThreadpoolController

from genbound_jax.training.estimator_methods import OneMethod, SeveralMethods, is_estimator
from genbound_jax.training.estimators import EstimatorFit
from genbound_jax.training.python_run import Learner

# Each worker takes seconds to import scikit-learn. Two of them gain that back on so many seconds of fits.
WORKERS_PAY_FROM_SECONDS = 5.0
# The very first fit is slow, so fits are timed for this long before the rest is forecast.
_TIMED_SECONDS = 0.1
_KNOWN_LIBRARIES = ("sklearn", "scipy", "numpy", "builtins")
# How long this process has fitted in place of workers, over all learners. Once they take over it is infinite.
_seconds_here = 0.0


def _is_known(value: object) -> bool:
    """Whether a value holds no code but scikit-learn's, which leaves no GPU in use."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_known, value.values() if isinstance(value, Mapping) else value))
    owner = value if isinstance(value, type | types.FunctionType | types.MethodType) else type(value)
    if str(owner.__module__).partition(".")[0] not in _KNOWN_LIBRARIES:
        return False
    return isinstance(value, type) or not is_estimator(value) or _is_known(vars(value))


class QuickFits:
    """Times one learner's runs in this process, and says when workers would pay."""

    def __init__(self) -> None:
        self._libraries = ThreadpoolController()
        self._seconds: list[float] = []

    @classmethod
    def of(cls, learner: Learner) -> QuickFits | None:
        """None if the learner should go to workers at once."""
        if not isinstance(learner.init, EstimatorFit) or _seconds_here >= WORKERS_PAY_FROM_SECONDS:
            return None
        is_plain = isinstance(learner.predict, OneMethod | SeveralMethods) and learner.summarize is None
        return cls() if is_plain and _is_known(learner.init.estimator) else None

    @contextlib.contextmanager
    def one_run(self) -> Iterator[None]:
        """Gives the libraries one thread, as in a worker, so that no rounding depends on where a run is.

        It counts CPU time, since a busy machine is as slow to start workers as it is to fit.
        """
        global _seconds_here
        start = time.process_time()
        with self._libraries.limit(limits=1):
            yield
        self._seconds.append(time.process_time() - start)
        _seconds_here += self._seconds[-1]

    def go_on(self, runs_left: int) -> bool:
        """Whether the next run should be trained here too."""
        global _seconds_here
        forecast = runs_left * statistics.median(self._seconds) if sum(self._seconds) > _TIMED_SECONDS else 0
        if _seconds_here + forecast >= WORKERS_PAY_FROM_SECONDS:
            _seconds_here = math.inf
        return _seconds_here < math.inf
