"""What each hand-set constant and rule of the limits buys: the same reports, with each removed in turn.

All the learners here are tuning learners. `benchmarks.coverage` has the figures for new ones.
"""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import tyro
from jaxtyping import Float

from benchmarks import known_rates
from benchmarks.learners import CASES
from benchmarks.truth import BOUNDS, train
from genbound_jax.estimation import estimate
from genbound_jax.exports.text import print_table
from genbound_jax.uncertainty import assessment, clustering, correction, intervals
from genbound_jax.uncertainty.constants import CONSTANTS


class Removal(NamedTuple):
    """Other values of some constants, or a function that stands in for a rule."""

    constants: dict[str, float] | None = None
    rule: tuple[object, str, Callable[..., object]] | None = None

    def assess(self, *arguments: object) -> assessment.Uncertainty:
        """The uncertainty of a report without it, from the arguments that `assess` was given."""
        constants = dataclasses.replace(CONSTANTS, **self.constants or {})  # type: ignore[arg-type]
        with mock.patch.object(*self.rule) if self.rule else contextlib.nullcontext():
            return assessment.assess(*arguments, constants=constants)  # type: ignore[arg-type, misc]


def _unchanged(first: object, *_: object) -> object:
    return first


REMOVALS = {
    "components: 1": Removal({"components": 1}),
    "rounds: 0": Removal({"rounds": 0}),
    "cluster_levels: 2": Removal({"cluster_levels": 2}),
    "pseudo_count: 1e-6": Removal({"pseudo_count": 1e-6}),
    "quiet_leak": Removal({"quiet_leak": 0.0}),
    "starts without a leak": Removal(rule=(clustering, "_without_leak", _unchanged)),
    "weakening the clusters": Removal(rule=(correction, "_dependence_kept", lambda *_: 1.0)),
    "weight of own tables": Removal(rule=(correction, "_own_weight", lambda *_: 0.0)),
    "fit_error": Removal({"fit_error": 0.0}),
    "root_error": Removal({"root_error": 0.0}),
    "clear of the floor": Removal(
        rule=(intervals, "of_limits", lambda *given: intervals.of_bounds(*given[:4]))
    ),
}
# For each report and bound: the true value, the limit, and both ends of its interval.
Outcomes = Float[np.ndarray, "reports bounds 4"]


def _studies(data: Path, cache: Path, blocks: int) -> Iterator[tuple[str, dict[str, float]]]:
    """Makes one report at a time, and yields its study's name and its true bounds."""
    for case in CASES:
        trained = train(case, data, cache)
        truth = dict(zip(BOUNDS, trained.truth(), strict=True))
        for block in range(blocks):
            trained.report(slice(40 * block, 40 * (block + 1)), seed=block)
            yield f"{case.learner}, {case.loss}", truth
    for name in known_rates.RATES:
        for block in range(blocks):
            yield name, known_rates.report(name, seed=block)[1]


def _error_and_coverage(outcomes: Outcomes) -> Float[np.ndarray, "2 bounds"]:
    """The limits' root mean square error, and the coverage of their intervals."""
    truth, limit, low, high = np.moveaxis(outcomes, -1, 0)
    error = np.sqrt(((limit - truth) ** 2).mean(0))
    return np.array([error, ((low - 1e-6 <= truth) & (truth <= high + 1e-6)).mean(0)])


def main(data: Path, cache: Path | None = None, blocks: int = 10) -> None:
    """Prints a row for each removal. Its error is a multiple of that with nothing removed.

    Args:
        data: a folder with mnist_4_9.npz and cifar10_4000.npz, each holding `image` and `label`.
        cache: a folder in which to keep the trained runs.
        blocks: the number of reports for each learner.
    """
    outcomes: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(estimate, "assess", wraps=assessment.assess) as recorded,
    ):
        for study, truth in _studies(data, cache or Path(scratch), blocks):
            for name, removal in ({"nothing": Removal()} | REMOVALS).items():
                found = removal.assess(*recorded.call_args.args)
                figures = [(found.limits[bound], *found.figures[bound].interval) for bound in truth]
                outcomes[name][study].append(np.column_stack([list(truth.values()), figures]))
            recorded.reset_mock()

    scores = {
        name: np.hstack([_error_and_coverage(np.array(each)) for each in by_study.values()])
        for name, by_study in outcomes.items()
    }
    rows = [
        [
            name,
            f"{np.mean(errors / scores['nothing'][0]):.2f}",
            f"{covered.mean():.1%}",
            f"{covered.min():.0%}",
        ]
        for name, (errors, covered) in scores.items()
    ]
    print_table(["removed", "error", "coverage", "least coverage"], rows)


if __name__ == "__main__":
    tyro.cli(main)
