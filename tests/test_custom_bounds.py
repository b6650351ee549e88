"""A user's `Bound`, in the eager estimate, the traced one and the exact solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import genbound_jax as gb
from genbound_jax.bounds import Bound

pytestmark = pytest.mark.usefixtures("quick_compilation")
MASKS = gb.draw_design(0, pool_size=40, n=20, k1=2, k2=40).masks
TRAINED = MASKS[..., None] == np.arange(2)
WRONG = np.random.default_rng(0).random(TRAINED.shape) < np.where(TRAINED, 0.1, 0.5)
# Each has the formula of the library's bound that it is named after.
TWINS = {
    "my binary_js": Bound(
        terms={"minus": lambda t: t.minus.information, "plus": lambda t: t.plus.information},
        formula=lambda train_risk, means: gb.bounds.binary_js(train_risk, sum(means.values())),
    ),
    "my fast_rate": Bound(
        {"j": "least"}, lambda train_risk, means: gb.bounds.fast_rate(train_risk, means["j"])
    ),
    "my square_root": lambda tables: jnp.sqrt(2 * tables.difference.information),
}


def assert_twins_agree(gap_of):
    for name in TWINS:
        assert gap_of(name) == pytest.approx(gap_of(name.removeprefix("my ")), rel=1e-5)


def test_a_twin_of_a_bound_has_its_value_in_a_report():
    bounds = gb.estimate(MASKS, gb.stored_losses(WRONG), bounds="all", custom_bounds=TWINS).bounds
    assert_twins_agree(lambda name: bounds[name].gap)
    assert bounds["my fast_rate"].limit == pytest.approx(bounds["fast_rate"].limit)
    assert bounds["my binary_js"].limit < bounds["my binary_js"].gap


@pytest.mark.slow
def test_a_twin_has_its_value_under_jit_with_real_losses():
    def bounds(losses):
        return gb.functional.estimate(
            MASKS, gb.stored_losses(losses), bounds="all", custom_bounds=TWINS
        ).bounds

    found = jax.jit(bounds)(0.7 * WRONG)
    assert_twins_agree(lambda name: float(found[name].gap))


def test_a_twin_has_its_exact_value():
    algorithm = np.random.default_rng(0).dirichlet([0.3, 0.3], 4)
    problem = {"n": 2, "m": 1, "mu": [0.4, 0.6], "loss_table": [[0, 1], [1, 0]], "algorithm_table": algorithm}
    bounds = gb.solve_exact(problem, custom_bounds=TWINS)["bounds"]
    assert_twins_agree(lambda name: bounds[name]["gap"])


@pytest.mark.parametrize(
    ("custom_bounds", "complaint"),
    [
        ([TWINS["my fast_rate"]], "must be a dict"),
        ({"fast_rate": TWINS["my fast_rate"]}, "a new one, but has 'fast_rate'"),
        ({"mine": 0.5}, "'mine' must be a function of the tables, or a gb.bounds.Bound"),
        ({"mine": Bound({"i": "pairs"}, max)}, "one of difference, pair.* but is 'pairs'"),
        ({"mine": Bound({"i": lambda t: t.gap.sum()}, max)}, "one number for each table"),
        ({"mine": Bound({"i": "pair"}, lambda train_risk, means: None)}, "must return one number"),
    ],
)
def test_what_is_no_bound_is_refused(custom_bounds, complaint):
    with pytest.raises(ValueError, match=complaint):
        gb.estimate(MASKS, gb.stored_losses(WRONG), custom_bounds=custom_bounds)
