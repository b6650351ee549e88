"""Choosing where the runs of a Python learner are trained, and how many at a time.

The first run is trained alone. What it needs of the memory and of a GPU gives the number of workers. A run
that writes a file which another could write too, such as `best.pt`, counts only if it was trained alone.
Before all that, small scikit-learn models are fitted in this process, until workers would pay.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Generator, Iterator

from threadpoolctl import ThreadpoolController

from genbound_jax.storage.store import RunPlace
from genbound_jax.training import resources
from genbound_jax.training.agreement import output_distance
from genbound_jax.training.file_ledger import FileLedger, file_digest, leak_through, set_aside
from genbound_jax.training.isolation import Isolation, Outcome
from genbound_jax.training.python_run import PythonRun
from genbound_jax.training.workers import Workers

# The first run may fill a cache. If the second writes files too, they all will.
_MOST_PROBES = 2
# Each worker takes seconds to import scikit-learn. Two of them gain that back on so many seconds of fits.
_WORKERS_PAY_FROM_SECONDS = 5.0
# The very first fit is slow, so fits are timed for this long before the rest is forecast.
_TIMED_SECONDS = 0.1
# How long this process has fitted in place of workers, over all learners. Once they take over it is infinite.
_seconds_here = 0.0


@dataclasses.dataclass
class Schedule:
    """Trains some runs of one learner.

    Attributes:
        here: trains them in this process.
        run_at: the run at a place of the design.
        pending: the places of the runs that have not finished. Only an `OrderedDict` finds its first quickly
            once many have been deleted.
        runs_at_once: how many runs are trained at a time from now on.
    """

    here: Isolation
    workers: Workers
    files: FileLedger
    run_at: Callable[[RunPlace], PythonRun]
    pending: dict[RunPlace, None]
    runs_at_once: int = 1
    _first: Outcome | None = None
    _has_seen_writes: bool = False
    _is_quick: bool = False

    def _train_alone(self, run: PythonRun, *, is_probe: bool = False) -> Outcome:
        is_probe = is_probe or self._first is None or self._has_seen_writes
        if self.workers.packed and not self._is_quick:
            (outcome,) = self.workers.outcomes([run], max(self.workers.most, 2), is_probe=is_probe)
        else:
            outcome = self.here.outcome(run, is_probe=is_probe)
        self._has_seen_writes |= bool(outcome.files.written)
        self.files.note_writes(outcome.files)
        return outcome

    def _check_inheritance(self, outcome: Outcome, suspects: list[str]) -> None:
        """Trains again, and refuses the learner if its outputs depend on what other runs left in files."""
        run, files = self.run_at(outcome.place), outcome.files
        if all(files.inputs[path].is_certain for path in suspects):
            contents = list(map(file_digest, suspects))
            with set_aside(suspects):
                without = self._train_alone(run)
                is_cache = files.written.isdisjoint(suspects) and list(map(file_digest, suspects)) == contents
            if not without.failure:
                if not is_cache and output_distance(without.arrays, outcome.arrays):
                    raise leak_through(suspects[0])
                if self._first or is_cache:  # Before any other run, the files had nothing to pass on.
                    self.files.clear(suspects)
                return

        rewritten = [path for path in suspects if path in files.written]
        self.files.allow_if_written_once(set(suspects) - set(rewritten))
        if not rewritten:
            return
        if self._first is None:
            self._train_alone(run.opposite())
        first = self._first or outcome
        again = self._train_alone(self.run_at(first.place))
        if again.failure or output_distance(again.arrays, first.arrays):
            raise leak_through(rewritten[0])
        self.files.clear(rewritten)

    def _accepted(self, outcome: Outcome) -> Outcome:
        if outcome.failure:  # Nothing of it is stored, so a file that only it has read may be mended.
            raise outcome.failure
        self.files.record(outcome.files)
        self._first = self._first or outcome
        del self.pending[outcome.place]
        return outcome

    def _next_alone(self, *, is_probe: bool = False) -> Outcome:
        outcome = self._train_alone(self.run_at(next(iter(self.pending))), is_probe=is_probe)
        if not outcome.failure and (suspects := self.files.suspects(outcome.files)):
            self._check_inheritance(outcome, suspects)
        return self._accepted(outcome)

    def _together(self) -> Iterator[Outcome]:
        """Trains runs at once, until one needs the files to itself. Those under way are left to finish."""
        must_stop = False
        places = itertools.takewhile(lambda _: not must_stop, list(self.pending))
        outcomes = self.workers.outcomes(map(self.run_at, places), self.runs_at_once, is_probe=False)
        with contextlib.closing(outcomes):
            for outcome in outcomes:
                if outcome.files.written or self.files.suspects(outcome.files):
                    must_stop = self._has_seen_writes = True
                    self.files.note_writes(outcome.files)
                elif not (must_stop and outcome.failure):
                    yield self._accepted(outcome)

    def _while_quick(self) -> Iterator[Outcome]:
        """Trains runs in this process, until workers would pay.

        It counts CPU time, since a busy machine is as slow to start workers as it is to fit.
        """
        global _seconds_here
        libraries, seconds = ThreadpoolController(), []
        self._is_quick = True
        while self.pending and self._is_quick:
            start = time.process_time()
            with libraries.limit(limits=1):  # As in a worker, so that no rounding depends on where a run is.
                outcome = self._next_alone()
            seconds.append(time.process_time() - start)
            _seconds_here += seconds[-1]
            forecast = len(self.pending) * statistics.median(seconds) if sum(seconds) > _TIMED_SECONDS else 0
            if _seconds_here + forecast >= _WORKERS_PAY_FROM_SECONDS:
                _seconds_here = math.inf
                self._is_quick, self.runs_at_once = False, self.workers.most
            yield outcome

    def _count(self, probe: Outcome) -> int:
        if probe.files.written or not self.workers.packed:
            return 1
        if self.workers.count_was_chosen or probe.usage is None:
            return self.workers.most
        return resources.worker_count(probe.usage, self.workers.most)

    def outcomes(self) -> Generator[Outcome, None, None]:
        """The runs in the order in which they finish. Nothing more starts until the first has been taken."""
        if self.workers.are_optional and _seconds_here < _WORKERS_PAY_FROM_SECONDS:
            yield from self._while_quick()
        for _ in range(min(_MOST_PROBES, len(self.pending))):
            probe = self._next_alone(is_probe=True)
            self.runs_at_once = self._count(probe)
            yield probe
            if not probe.files.written:
                break
        if self.pending and self.runs_at_once > 1:
            yield from self._together()
        self.runs_at_once = 1
        while self.pending:
            self.workers.leave_to_this_process()
            yield self._next_alone()
