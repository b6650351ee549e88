import copy
import dataclasses
import json

import numpy as np
import plain
import pytest
from helpers import draw_masks

import genbound_jax as gb
from benchmarks import enumerated
from genbound_jax.counting.means import Recipe
from genbound_jax.uncertainty.subset import TupleSubset


@pytest.mark.parametrize(
    ("k2", "antithetic", "expected"),
    [(30, False, 0.245), (100, False, 0.127), (200, False, 0.089), (30, True, 0.245)],
)
def test_on_noise_the_floor_is_the_bound_and_the_limit_is_near_zero(k2, antithetic, expected):
    masks = gb.draw_design(0, pool_size=4000, n=2000, k1=1, k2=k2, antithetic=antithetic).masks
    report = gb.estimate(masks, gb.stored_losses(np.random.default_rng(0).random((1, k2, 2000, 2)) < 0.3))
    root = report.bounds["square_root"]
    assert root.gap == pytest.approx(expected, rel=0.05) and root.floor == pytest.approx(root.gap, rel=0.1)
    assert root.interval[0] < 0.005 and root.limit < root.gap / 4
    for name in ("miller_madow", "jackknife"):
        assert abs(report.information_estimates[name]["difference"]) < report.information["difference"] / 3


def test_rare_errors_that_reveal_nothing_keep_zero_in_the_interval():
    masks = draw_masks(3000, 1, 40)
    report = gb.estimate(masks, gb.stored_losses(np.random.default_rng(0).random((1, 40, 3000, 2)) < 0.002))
    assert all(bound.interval[0] < 1e-3 for bound in report.bounds.values())


def test_a_real_leak_stands_clear_of_its_floor_in_any_order_of_runs():
    masks = draw_masks(300, 1, 100)
    train, test = np.random.default_rng(0).random((2, 1, 100, 300)) < np.reshape([0.02, 0.5], (2, 1, 1, 1))
    order = np.r_[0:100:2, 1:100:2]
    report, moved = (
        gb.estimate(masks[:, runs], gb.stored_losses(train=train[:, runs], test=test[:, runs]))
        for runs in (np.arange(100), order)
    )
    assert report.bounds["fast_rate"].floor == pytest.approx(moved.bounds["fast_rate"].floor)
    assert report.gap_interval == pytest.approx(moved.gap_interval)
    assert not any("floor" in note for note in report.notes)
    assert all(bound.floor < bound.gap / 3 and bound.interval[0] > 0.4 for bound in report.bounds.values())


def test_the_floor_keeps_the_pairing():
    """Losses that are equal within each antithetic pair carry no information, and no floor either."""
    losses = (np.random.default_rng(0).random((1, 10, 50, 2)) < 0.3).repeat(2, 1)
    bound = gb.estimate(draw_masks(50, 1, 20), gb.stored_losses(losses)).bounds["square_root"]
    assert bound.gap == bound.floor == 0


@pytest.mark.parametrize("grid", [None, 2])
@pytest.mark.parametrize(("pool", "k2"), [("none", 6), ("none", 70), ("supersamples", 33), ("all", 33)])
def test_replicates_equal_plain_recounts(grid, pool, k2):
    rng, masks, others = np.random.default_rng(k2), draw_masks(5, 2, k2), draw_masks(5, 2, k2, seed=1)
    losses = rng.random((2, 2, k2, 5, 5)) < np.reshape([0.2, 0.5], (2, 1, 1, 1, 1))
    tuples = [(3, 0), (0, 1), (3, 4), (2, 1), (0, 4)]
    first, second = np.transpose(tuples)
    recipe = Recipe(pool, False, grid)
    subset = TupleSubset(first, losses[..., first, second].astype(np.float32), masks == 1, recipe)

    def recount(masks, losses):
        numbers = plain.report(masks, *losses, pool, tuples)
        risks = {"train": numbers["train_risk"], "test": numbers["test_risk"]}
        return risks | {kind: numbers[kind] for kind in ("difference", "pair", "minus", "plus")}

    shuffled = subset.shuffled([others == 1])
    swapped = np.where((masks != others)[..., None], losses[::-1], losses)
    for name, value in recount(others, swapped).items():
        assert shuffled[name][0] == pytest.approx(value, abs=1e-6), name

    order = np.array([rng.permutation(k2) for _ in masks])
    changes, whole, kept = subset.without_runs([order[:, :2]]), recount(masks, losses), order[:, 2:]
    for name, value in recount(masks[[[0], [1]], kept], losses[:, [[0], [1]], kept]).items():
        assert changes[name][0] == pytest.approx(value - whole[name], abs=1e-6), name


@pytest.mark.slow
@pytest.mark.parametrize("k1", [1, 5])
def test_intervals_cover_known_truth(k1):
    covered, _ = enumerated.study(enumerated.LEARNERS["nearest neighbour"], k1=k1, k2=30, repeats=60, size=12)
    assert min(covered.values()) >= 0.9


@pytest.mark.slow
def test_rare_errors_in_few_tables_are_not_taken_for_a_leak():
    covered, _ = enumerated.study(enumerated.LEARNERS["rare errors"], k1=5, k2=30, repeats=60)
    assert min(covered.values()) >= 0.93


def test_rows_add_up_and_name_the_memorised_one():
    masks, test = draw_masks(6, 2, 8), np.zeros((2, 8, 6, 6))
    test[1, :, 4] = 1
    report = gb.estimate(masks, gb.stored_losses(train=0 * test, test=test))
    assert report.rows.most_memorised(1) == [(1, 4)]
    assert report.rows.information.sum() == pytest.approx(report.information["difference"])
    assert report.rows.gap[1, 4] == pytest.approx(report.gap)


def test_a_report_is_immutable_and_survives_json():
    masks = draw_masks(6, 2, 8)
    report = gb.estimate(masks, gb.stored_losses(np.random.default_rng(0).random((2, 8, 6, 2)) < 0.4))
    assert (
        gb.Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False)))
        == report
        == copy.deepcopy(report)
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.gap = 0
    with pytest.raises(TypeError):
        report.bounds["fast_rate"] = None
    with pytest.raises(ValueError, match="read-only"):
        report.rows.gap[0, 0] = 1
    assert f"{report.bounds['fast_rate'].gap:.4f}" in str(report)
