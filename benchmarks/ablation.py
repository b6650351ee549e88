"""What each hand-set constant and rule of the limits buys: the same reports, with each removed in turn.

All the learners here are tuning learners. `benchmarks.new_coverage` has the figure for new ones.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import tyro
from jaxtyping import Float

from benchmarks import coverage, known_rates
from benchmarks.learners import CASES
from benchmarks.truth import BOUNDS, train
from genbound_jax.exports.text import print_table
from genbound_jax.uncertainty import assessment, clustering, correction, intervals, widening
from genbound_jax.uncertainty.constants import CONSTANTS
from genbound_jax.uncertainty.limits import limit_terms, limit_values


class Removal(NamedTuple):
    """Other values of some constants, or a function that stands in for a rule."""

    constants: dict[str, float] | None = None
    rule: tuple[object, str, Callable[..., object]] | None = None

    def patched(self) -> contextlib.AbstractContextManager[object]:
        """A context in which the rule is replaced."""
        return mock.patch.object(*self.rule) if self.rule else contextlib.nullcontext()


def _unchanged(first: object, *_: object) -> object:
    return first


OF_THE_FIT = {
    "components: 1": Removal({"components": 1}),
    "rounds: 0": Removal({"rounds": 0}),
    "cluster_levels: 2": Removal({"cluster_levels": 2}),
    "pseudo_count: 1e-6": Removal({"pseudo_count": 1e-6}),
    "quiet_leak": Removal({"quiet_leak": 0.0}),
    "starts without a leak": Removal(rule=(clustering, "_without_leak", _unchanged)),
    "weakening the clusters": Removal(rule=(correction, "_dependence_kept", lambda *_: 1.0)),
    "weight of own tables": Removal(rule=(correction, "_own_weight", lambda *_: 0.0)),
}
OF_THE_INTERVALS = {
    "fit_error": Removal({"fit_error": 0.0}),
    "root_error": Removal({"root_error": 0.0}),
    "root_power": Removal({"root_power": 0.0}),
    "level: 0.975": Removal({"level": 0.975}),
    "slope_start": Removal({"slope_start": 0.0}),
    "margin_of_the_rows": Removal(rule=(widening, "margin_of_the_rows", lambda *_: 0.0)),
    "zero_unless_clear": Removal(rule=(widening, "zero_unless_clear", _unchanged)),
    "with_information_scale": Removal(rule=(widening, "with_information_scale", _unchanged)),
    "above_the_gap": Removal(rule=(widening, "above_the_gap", lambda ends, gap: (max(ends[0], 0), ends[1]))),
}
_NOTHING = {"nothing": Removal()}
# For each bound, the true value, the limit, and both ends of its interval.
Outcome = Float[np.ndarray, "bounds 4"]


class _Recorder:
    """Keeps the arguments of the last steps of a report, so that they can be redone without the others."""

    def __init__(self) -> None:
        self._arguments: dict[str, tuple[Any, ...]] = {}

    def recording(self, module: object, name: str) -> contextlib.AbstractContextManager[object]:
        """A context in which a function's arguments are kept, with a generator as it was before the call."""
        function = getattr(module, name)

        def record(first: object, *rest: object) -> object:
            kept = copy.deepcopy(first) if isinstance(first, np.random.Generator) else first
            self._arguments[name] = (kept, *rest)
            return function(first, *rest)

        return mock.patch.object(module, name, record)

    def outcomes(self, truth: list[float], removals: dict[str, Removal]) -> dict[str, Outcome]:
        """The last report's figures after each removal."""
        rng, part, layout, without_units, _ = self._arguments["correct"]
        measured, sources, fitted, _ = self._arguments["limit_sources"]
        *_, shuffled, gap, _ = self._arguments["limit_errors"]
        found: dict[str, Outcome] = {}
        for name, removal in removals.items():
            constants = dataclasses.replace(CONSTANTS, **removal.constants or {})  # type: ignore[arg-type]
            with removal.patched():
                own = fitted
                if name in OF_THE_FIT:
                    own = correction.correct(copy.deepcopy(rng), part, layout, without_units, constants)
                of_limits = intervals.limit_sources(measured, sources, own, constants)
                errors = intervals.limit_errors(measured, layout, own, of_limits, shuffled, gap, constants)
            if name in OF_THE_FIT or not found:
                limits = limit_values(measured, limit_terms(measured.core, own.bias, own), own)
            found[name] = np.column_stack(
                [truth, [(limits[bound], *errors[bound].interval) for bound in BOUNDS]]
            )
        return found


def _studies(
    data: Path, cache: Path, blocks: int, refitted: int, repeats: int
) -> Iterator[tuple[str, list[float], bool]]:
    """Makes one report at a time, and yields its study's name, its true bounds and whether to refit it."""
    for case in CASES:
        trained = train(case, data, cache)
        truth = list(trained.truth())
        for block in range(blocks):
            trained.report(slice(40 * block, 40 * (block + 1)), seed=block)
            yield f"{case.learner}, {case.loss}", truth, block < refitted
    for name, learner in coverage.LEARNERS.items():
        for _, of_bounds in coverage.reports(learner, k1=5, k2=30, repeats=repeats, size=20):
            yield f"{name}, k1 = 5", [of_bounds[bound] for bound in BOUNDS], False
    for name in known_rates.RATES:
        for block in range(blocks):
            _, of_bounds = known_rates.report(name, seed=block)
            yield name, [of_bounds[bound] for bound in BOUNDS], block < refitted


def _row(ours: dict[str, list[Outcome]], with_all: dict[str, list[Outcome]]) -> list[str]:
    """The figures of one removal, each beside that of the same reports with nothing removed."""
    figures = []
    for study, outcomes in ours.items():
        truth, limit, low, high = np.moveaxis(np.array([with_all[study][: len(outcomes)], outcomes]), -1, 0)
        error = np.sqrt(((limit - truth) ** 2).mean(1))
        covered = ((low - 1e-6 <= truth) & (truth <= high + 1e-6)).mean(1)
        width = (high - low).mean(1)
        figures.append([error / width[0], covered, width / width[0]])
    errors, covered, widths = np.moveaxis(np.array(figures), (1, 2), (0, 1))
    added = (errors[1] - errors[0]).max(1)
    losses = (covered[0] - covered[1]).max(1)
    worst = losses.argmax()
    return [
        f"{errors[1].mean() / errors[0].mean():.2f}",
        f"{added.max():.2f} in {list(ours)[added.argmax()]}" if added.max() > 0 else "none",
        f"{covered[1].mean():.1%}",
        f"{covered[1].min():.0%}",
        f"{widths[1].mean():.3f}",
        f"{100 * losses[worst]:.0f} in {list(ours)[worst]}" if losses[worst] > 0 else "none",
    ]


def main(
    data: Path, cache: Path | None = None, blocks: int = 40, refitted: int = 10, repeats: int = 200
) -> None:
    """Prints a row for each removal. Errors and widths are relative to those with nothing removed.

    Args:
        data: a folder with mnist_4_9.npz and cifar10_4000.npz, each holding `image` and `label`.
        cache: a folder in which to keep the trained runs.
        blocks: the reports of 1 x 40 runs for each learner of `benchmarks.limits`.
        refitted: how many of those are fitted again without each part of the fit.
        repeats: the reports of 5 x 30 runs for each learner of `benchmarks.coverage`.
    """
    outcomes: dict[str, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    recorder = _Recorder()
    with (
        tempfile.TemporaryDirectory() as scratch,
        recorder.recording(assessment, "correct"),
        recorder.recording(intervals, "limit_sources"),
        recorder.recording(intervals, "limit_errors"),
    ):
        for study, truth, refit in _studies(data, cache or Path(scratch), blocks, refitted, repeats):
            removals = _NOTHING | OF_THE_INTERVALS | (OF_THE_FIT if refit else {})
            for name, outcome in recorder.outcomes(truth, removals).items():
                outcomes[name][study].append(outcome)
    rows = [[name, *_row(by_study, outcomes["nothing"])] for name, by_study in outcomes.items()]
    print_table(
        [
            "removed",
            "error",
            "most error added, in widths",
            "covers",
            "least",
            "width",
            "most points of coverage lost",
        ],
        rows,
    )


if __name__ == "__main__":
    tyro.cli(main)
