"""Choosing where the runs of a Python learner are trained, and how many at a time.

The first run is trained alone. What it needs of the memory and of a GPU gives the number of workers. A run
that writes a file which another could write too, such as `best.pt`, counts only if it was trained alone.
Before all that, `quick_fits` may keep the runs in this process.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence

from genbound_jax.training import resources
from genbound_jax.training.agreement import output_distance
from genbound_jax.training.file_ledger import FileLedger, file_digest, leak_through, set_aside
from genbound_jax.training.isolation import Outcome
from genbound_jax.training.python_run import PythonRun
from genbound_jax.training.workers import Workers

RunPlace = tuple[int, int]
# The first run may fill a cache. If the second writes files too, they all will.
_MOST_PROBES = 2


class Schedule:
    """Trains some runs of one learner.

    Args:
        run_at: the run at a place of the design.

    Attributes:
        runs_at_once: how many runs are trained at a time from now on.
    """

    def __init__(self, workers: Workers, files: FileLedger, run_at: Callable[[RunPlace], PythonRun]) -> None:
        self._workers, self._files, self._run_at = workers, files, run_at
        self._first: Outcome | None = None
        self._has_seen_writes = self._wants_usage = False
        self.runs_at_once = 1

    def _train_alone(self, run: PythonRun) -> Outcome:
        is_probe = self._first is None or self._has_seen_writes or self._wants_usage
        outcome = self._workers.train_alone(run, is_probe=is_probe)
        self._wants_usage = False
        self._has_seen_writes |= bool(outcome.files.written)
        self._files.note_writes(outcome.files)
        return outcome

    def _check_inheritance(self, outcome: Outcome, suspects: list[str]) -> None:
        """Trains again, and refuses the learner if its outputs depend on what other runs left in files."""
        run, files = self._run_at(outcome.run), outcome.files
        if all(files.inputs[path].is_certain for path in suspects):
            contents = list(map(file_digest, suspects))
            with set_aside(suspects):
                without = self._train_alone(run)
                is_cache = files.written.isdisjoint(suspects) and list(map(file_digest, suspects)) == contents
            if not without.failure:
                if not is_cache and output_distance(without.arrays, outcome.arrays):
                    raise leak_through(suspects[0])
                if self._first or is_cache:  # Before any other run, the files had nothing to pass on.
                    self._files.clear(suspects)
                return

        rewritten = [path for path in suspects if path in files.written]
        self._files.allow_if_written_once(set(suspects) - set(rewritten))
        if not rewritten:
            return
        if self._first is None:
            self._train_alone(run.opposite())
        first = self._first or outcome
        again = self._train_alone(self._run_at(first.run))
        if again.failure or output_distance(again.arrays, first.arrays):
            raise leak_through(rewritten[0])
        self._files.clear(rewritten)

    def _alone(self, place: RunPlace) -> Outcome:
        outcome = self._train_alone(self._run_at(place))
        if not outcome.failure:
            if suspects := self._files.suspects(outcome.files):
                self._check_inheritance(outcome, suspects)
            self._files.record(outcome.files)
            self._first = self._first or outcome
        return outcome

    def _together(self, pending: dict[RunPlace, None]) -> Iterator[Outcome]:
        """Trains runs at once, until one needs the files to itself. Those under way are left to finish."""
        must_stop = False
        places = itertools.takewhile(lambda _: not must_stop, list(pending))
        outcomes = self._workers.train_together(map(self._run_at, places), self.runs_at_once)
        with contextlib.closing(outcomes):
            for outcome in outcomes:
                if outcome.files.written or self._files.suspects(outcome.files):
                    must_stop = True
                    self._files.note_writes(outcome.files)
                elif not (must_stop and outcome.failure):
                    self._files.record(outcome.files)
                    del pending[outcome.run]
                    yield outcome
        self._has_seen_writes |= must_stop

    def _while_quick(self, pending: dict[RunPlace, None]) -> Iterator[Outcome]:
        """Trains runs in this process, until workers would pay."""
        while pending and self._workers.quick_fits:
            outcome = self._alone(next(iter(pending)))
            del pending[outcome.run]
            if not self._workers.quick_fits.go_on(len(pending)):
                self._workers.quick_fits = None
                self._wants_usage, self.runs_at_once = True, self._workers.most
            yield outcome

    def _count(self, probe: Outcome) -> int:
        if self._workers.count_was_chosen or probe.usage is None:
            return self._workers.most
        return resources.worker_count(probe.usage, self._workers.most)

    def outcomes(self, places: Sequence[RunPlace]) -> Generator[Outcome, None, None]:
        """The runs in the order in which they finish. Nothing more starts until the first has been taken."""
        pending = dict.fromkeys(places)
        yield from self._while_quick(pending)
        for place in list(pending)[:_MOST_PROBES]:
            probe = self._alone(place)
            del pending[place]
            self.runs_at_once = 1 if probe.files.written else self._count(probe)
            yield probe
            if not probe.files.written:
                break
        if pending and self.runs_at_once > 1:
            yield from self._together(pending)
        self.runs_at_once = 1
        if pending:
            self._workers.leave_to_this_process()
        yield from map(self._alone, pending)
