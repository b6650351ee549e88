"""No hand-set constant or rule of the limits can be removed unnoticed.

These tests only notice a change. Whether it is a good one is for `benchmarks.ablation` to say. After a good
one, `python tests/test_constants.py` records the new figures.
"""

import dataclasses
import functools
import json
from unittest import mock

import numpy as np
import pytest
from helpers import SAMPLES

import genbound_jax as gb
from benchmarks.ablation import REMOVALS, Removal
from genbound_jax.estimation import estimate
from genbound_jax.uncertainty.assessment import assess
from genbound_jax.uncertainty.constants import CONSTANTS

RECORDED = SAMPLES / "limits.json"
TOLERANCE = 0.005


def report_of(train_rates, test_rates, *, k1=1, k2=20, n=200, steady_share=0, pool_size=10**6, seed=0):
    """Errors are independent, at rates that depend on a row's hardness. Some rows may always lose 1/2."""
    rng, design = np.random.default_rng(seed), gb.draw_design(0, pool_size=pool_size, n=n, k1=k1, k2=k2)
    hardness = np.linspace(0, 1, n)
    losses = [rng.random((k1, k2, n)) < rates(hardness) for rates in (train_rates, test_rates)]
    if steady_share:
        losses = [np.where(hardness < steady_share, 0.5, each) for each in losses]
    return gb.estimate(design, gb.stored_losses(train=losses[0], test=losses[1]), grid=3)


def rare_noise(seed):
    return report_of(lambda x: 0.02, lambda x: 0.02, k1=5, k2=30, n=12, seed=seed)


CASES = {
    "noise": lambda: report_of(lambda x: 0.3, lambda x: 0.3),
    "a weak leak": lambda: report_of(lambda x: 0.3 * x, lambda x: 0.45 * x, n=2000),
    "a leak in few rows": lambda: report_of(lambda x: 0.1, lambda x: 0.1 + 0.7 * x**12, k1=5),
    "a leak in few small supersamples": lambda: report_of(lambda x: 0.1, lambda x: 0.9 * x**4, k1=5, n=12),
    "rare errors": lambda: report_of(lambda x: 0, lambda x: 0.3 * x**30, n=2000),
    "steady and unsteady rows": lambda: report_of(lambda x: 0.4, lambda x: 0.6, steady_share=0.5, n=400),
    # Some rules act only on unlucky runs, and these seeds give such runs.
    "rare noise that looks like a leak": lambda: rare_noise(seed=5),
    "rare noise that the clusters miss": lambda: rare_noise(seed=10),
}


@functools.cache
def arguments_of(case):
    with mock.patch.object(estimate, "assess", wraps=assess) as recorded:
        CASES[case]()
    return recorded.call_args.args


def figures_of(case, removal):
    found = removal.assess(*arguments_of(case))
    return {name: [limit, *found.interval(name)] for name, limit in found.limits.items()}


def is_as_recorded(case, removal):
    recorded = json.loads(RECORDED.read_text())[case]
    figures = figures_of(case, removal)
    return all(figures[name] == pytest.approx(recorded[name], rel=TOLERANCE, abs=1e-6) for name in recorded)


@pytest.mark.parametrize("case", CASES)
def test_limits_and_intervals_are_as_recorded(case):
    assert is_as_recorded(case, Removal()), figures_of(case, Removal())


@pytest.mark.parametrize("name", REMOVALS)
def test_a_recorded_figure_moves_without_each_constant_and_rule(name):
    assert not all(is_as_recorded(case, REMOVALS[name]) for case in CASES)


def test_every_constant_has_a_removal_or_a_test_below():
    removed = {name for removal in REMOVALS.values() for name in removal.constants or ()}
    others = {"fit_correlation", "least_masks", "least_tables", "least_rows", "rows_a_place"}
    others |= {"choice_error", "choice_leak", "choice_root"}
    assert removed | others == dataclasses.asdict(CONSTANTS).keys()


@pytest.mark.parametrize(("k2", "n", "has_limit"), [(16, 32, True), (14, 32, False), (16, 31, False)])
def test_limits_need_16_masks_and_32_tables(k2, n, has_limit):
    report = report_of(lambda x: 0.1, lambda x: 0.4, k2=k2, n=n)
    assert (report.bounds["fast_rate"].limit is not None) == has_limit


@pytest.mark.parametrize(
    ("pool_size", "n", "m", "remedy"),
    [
        (100, 90, 1, None),
        (100, 91, 1, "n = 91 gives 9. Use n of at most 90."),
        (100, 9, 1, "Use n of at least 10."),
        (100, 89, 4, "Use n of at most 88."),
        (18, 9, 1, "at least 20 samples, and the pool has 18."),
    ],
)
def test_useful_intervals_need_ten_rows_and_three_for_each_place(pool_size, n, m, remedy):
    design = gb.draw_design(0, pool_size=pool_size, n=n, k1=1, k2=4)
    train, test = np.random.default_rng(0).random((2, 1, 4, *[design.row_count] * m)) < 0.3
    notes = gb.estimate(design, gb.stored_losses(train=train, test=test)).notes
    assert [note.endswith(remedy) for note in notes if note.kind == "few_rows"] == [True] * bool(remedy)


def report_of_one_rule(n, m, k2=8, runs_differ=0.0, antithetic=True):
    """A tuple fails if it has a hard sample, in every run but for chance."""
    rng = np.random.default_rng(0)
    design = gb.draw_design(0, pool_size=200, n=n, k2=k2, antithetic=antithetic)
    is_hard = (rng.random(200) < 0.3)[design.indices][:, None]
    by_chance = rng.random((*design.masks.shape, 2)) < runs_differ
    outputs = (is_hard ^ by_chance)[..., None].astype(np.float32)
    return gb.estimate(design, gb.tuple_losses(lambda hard, _: hard.max() > 0, outputs, design.indices, m=m))


@pytest.mark.parametrize(
    ("n", "m", "runs_differ", "antithetic", "widened"),
    [
        (180, 1, 0, True, True),
        (180, 2, 0, True, True),
        (180, 2, 0, False, True),
        (180, 1, 0.2, True, False),
        (180, 2, 0.2, True, False),
        (100, 1, 0, True, False),
    ],
)
def test_equal_runs_on_a_large_base_widen_the_gaps_interval(n, m, runs_differ, antithetic, widened):
    report = report_of_one_rule(n, m, runs_differ=runs_differ, antithetic=antithetic)
    of_test_risk = m * 0.7 ** (m - 1) * np.sqrt(0.3 * 0.7 / 200)
    assert report.pairing.errors["gap"] == pytest.approx(widened * 0.75 * 160 / 180 * of_test_risk, rel=0.6)
    assert report.gap_interval[1] >= report.gap + 1.96 * report.pairing.errors["gap"]


@pytest.mark.parametrize("k2", [8, 16])
def test_equal_runs_leave_room_for_the_information_of_a_hidden_gap(k2):
    report = report_of_one_rule(180, 1, k2)
    hidden_gap = 1.96 * report.pairing.errors["gap"]
    assert report.bounds["fast_rate"].gap == 0
    assert report.bounds["fast_rate"].interval[1] >= gb.bounds.fast_rate(report.train_risk, hidden_gap / 4)


def test_half_of_the_fits_variance_cancels_between_two_reports():
    report = CASES["a weak leak"]()
    fit_error = report.pairing.errors["fast_rate"]
    _, margin = gb.compare(report, report)["fast_rate"].interval
    assert fit_error > 0 and margin == pytest.approx(1.96 * fit_error, rel=0.03)


if __name__ == "__main__":
    RECORDED.write_text(json.dumps({case: figures_of(case, Removal()) for case in CASES}, indent=1) + "\n")
