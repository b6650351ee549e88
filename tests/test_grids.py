"""By default each bound of a real-valued loss is the tighter of two grids', and is still a bound."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import draw_masks
from hypothesis import given, settings
from hypothesis import strategies as st

import genbound_jax as gb
from genbound_jax.core.tables import on_two_levels
from genbound_jax.counting import eager

pytestmark = pytest.mark.usefixtures("quick_compilation")
MASKS = draw_masks(12, 3, 16)
NOISE = np.random.default_rng(0).random((2, 3, 16, 12))
# Both losses of a row move together with its bit, so their difference on a fine grid reveals nothing.
TOGETHER = np.where(MASKS, 0.5, 0.0)


def gaps(report):
    return {name: float(bound.gap) for name, bound in report.bounds.items()}


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(2, 9))
def test_a_fine_table_gives_the_table_of_two_levels(seed, grid):
    s, train, test = np.random.default_rng(seed).random((3, 7, 4))
    fine, coarse = (gb.bounds.count_tables(s < 0.5, train, test, grid=each) for each in (grid, 2))
    np.testing.assert_allclose(on_two_levels(fine.counts), coarse.counts, atol=1e-12)


@pytest.mark.usefixtures("plug_in_only")
@pytest.mark.parametrize(
    "options",
    [
        {"bounds": "all", "pool": "all"},
        pytest.param({"bounds": "all"}, marks=pytest.mark.slow),
        pytest.param({"pool": "supersamples", "estimator": "reference"}, marks=pytest.mark.slow),
    ],
)
def test_each_bound_is_the_tighter_of_both_grids_from_one_pass(options, monkeypatch):
    losses = gb.stored_losses(train=2 + NOISE[0], test=4 + NOISE[1], loss_range=(0, 8))
    explicit = {grid: gb.estimate(MASKS, losses, grid=grid, **options) for grid in (2, 5)}
    passes, count = [], eager.count
    monkeypatch.setattr(eager, "count", lambda *arguments: passes.append(1) or count(*arguments))
    default = gb.estimate(MASKS, losses, **options)
    assert len(passes) == 1 and default.grid == 2
    assert default.information == pytest.approx(explicit[2].information, abs=1e-6)
    np.testing.assert_allclose(default.rows.information, explicit[2].rows.information, atol=1e-7)
    for name, bound in default.bounds.items():
        assert [explicit[grid].bounds[name].grid for grid in (2, 5)] == [2, 5]
        assert bound.gap == pytest.approx(min(gaps(each)[name] for each in explicit.values()), abs=1e-4)
        assert default.gap <= bound.gap == pytest.approx(gaps(explicit[bound.grid])[name], abs=1e-4)


@pytest.mark.slow
def test_a_core_bound_on_the_fine_grid_has_that_grids_uncertainty():
    losses = gb.stored_losses(train=TOGETHER, test=TOGETHER)
    default, fine, coarse = (gb.estimate(MASKS, losses, grid=grid) for grid in (None, 5, 2))
    assert fine.bounds["square_root"].gap == 0 < 0.3 < coarse.bounds["square_root"].gap
    for name, other in (("square_root", fine), ("fast_rate", coarse)):
        ours, theirs = (jax.tree.leaves(dataclasses.asdict(each.bounds[name])) for each in (default, other))
        assert ours == pytest.approx(theirs, abs=1e-4)
        assert default.by_masks.bounds[name] == pytest.approx(other.by_masks.bounds[name], abs=1e-4)
        np.testing.assert_allclose(default.pairing.tables[name], other.pairing.tables[name], atol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_a_value_below_the_gap_is_never_chosen_as_the_tighter():
    masks = np.broadcast_to(np.arange(16)[:, None] < 4, MASKS.shape)
    losses = gb.stored_losses(train=np.zeros(masks.shape), test=np.full(masks.shape, 0.5))
    default, coarse = gb.estimate(masks, losses), gb.estimate(masks, losses, grid=2)
    assert coarse.bounds["fast_rate"].gap < default.gap == 0.5
    assert default.grid == 5 and min(gaps(default).values()) >= 0.5


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_the_traced_estimate_chooses_alike_in_a_mixture_with_a_binary_loss():
    def losses(train, test):
        errors = gb.stored_losses(train=NOISE[0] < 0.1, test=NOISE[1] < 0.2)
        return gb.mixture((0.1, errors), (0.9, gb.stored_losses(train=train, test=test)))

    traced = jax.jit(lambda *both: gb.functional.estimate(MASKS, losses(*both)))
    for both, grid in (((TOGETHER, TOGETHER), 5), ((NOISE[0] / 4, NOISE[1]), 2)):
        report = gb.estimate(MASKS, losses(*both))
        assert report.bounds["square_root"].grid == grid
        assert gaps(traced(*both)) == pytest.approx(gaps(report), abs=1e-5)
