"""A user's `Bound`, in the eager estimate, the traced one and the exact solver."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import genbound_jax as gb
from genbound_jax.bounds import Bound
from genbound_jax.core.catalog import BUILT_IN
from genbound_jax.report import quoting

pytestmark = pytest.mark.usefixtures("quick_compilation")
MASKS = gb.draw_design(0, pool_size=40, n=20, k1=2, k2=40).masks
TRAINED = MASKS[..., None] == np.arange(2)
WRONG = np.random.default_rng(0).random(TRAINED.shape) < np.where(TRAINED, 0.1, 0.5)


def information(t):
    return t.difference.information


def moment(t):
    return t.difference.second_moment


def least(t):
    return jnp.minimum(t.pair.information, both_sides(t))


def both_sides(t):
    return t.minus.information + t.plus.information


def of_mean(formula, term):
    return Bound({"i": term}, lambda train_risk, means: formula(train_risk, means["i"]))


# Each is the library's bound of that name, written with public names alone.
WRITTEN_AGAIN = {
    "square_root": lambda t: jnp.sqrt(2 * information(t)),
    "binary_kl": of_mean(gb.bounds.binary_kl, lambda t: t.pair.information),
    "fast_rate": of_mean(gb.bounds.fast_rate, least),
    "variance": Bound(
        {"square": "train_square", "j": least},
        lambda train_risk, means: gb.bounds.variance(train_risk, means["square"], means["j"]),
    ),
    "two_sided_fast_rate": of_mean(gb.bounds.two_sided_fast_rate, information),
    "single_fast_rate": of_mean(gb.bounds.fast_rate, both_sides),
    "binary_js": of_mean(gb.bounds.binary_js, both_sides),
    "interpolating": of_mean(lambda train_risk, mean: mean / math.log(2), information),
    "single_loss": lambda t: (t.minus.information / 2) ** 0.5 + (t.plus.information / 2) ** 0.5,
    "wasserstein_difference": lambda t: t.difference.wasserstein,
    "wasserstein_single": lambda t: t.minus.wasserstein + t.plus.wasserstein,
    "f_information": lambda t: (2 * (moment(t) + abs(t.gap)) * information(t)) ** 0.5,
    "f_information_l1": lambda t: (2 * (moment(t) + t.difference.l1) * information(t)) ** 0.5,
    "f_information_solved": lambda t: (
        information(t) + (information(t) * (information(t) + 2 * moment(t))) ** 0.5
    ),
    "f_hellinger": lambda t: ((4 * moment(t) + 2 * abs(t.gap)) * t.difference.hellinger) ** 0.5,
    "f_jensen_shannon": lambda t: 2 * ((4 * moment(t) + abs(t.gap)) * t.difference.jensen_shannon) ** 0.5,
    "cs_information": lambda t: (2 * moment(t) * information(t)) ** 0.5,
    "cs_hellinger": lambda t: 2 * (moment(t) * t.difference.hellinger) ** 0.5,
    "cs_jensen_shannon": lambda t: 2 * (moment(t) * t.difference.jensen_shannon) ** 0.5,
    "cs_chi_square": lambda t: (moment(t) * t.difference.chi_square) ** 0.5,
}
TWINS = {f"my {name}": WRITTEN_AGAIN[name] for name in ("binary_js", "fast_rate", "square_root")}


def assert_twins_agree(gap_of):
    for name in TWINS:
        assert gap_of(name) == pytest.approx(gap_of(name.removeprefix("my ")), rel=1e-5)


def drawn_losses(m, k2, train_rate, scale=1):
    design = gb.draw_design(0, pool_size=1000, n=40 if m == 1 else 8, k1=2, k2=k2)
    rng, tuples = np.random.default_rng(m), [design.row_count] * m
    train, test = rng.random((2, 2, k2, *tuples)) / rng.random((2, 1, *tuples))
    return design, gb.stored_losses(train=scale * (train < train_rate), test=scale * (test < 0.6))


def figures(report, name):
    bound = report.bounds[name]
    return [bound.gap, bound.limit or 0, *bound.interval, bound.floor, *report.by_masks.bounds[name]]


def test_every_bound_of_the_count_tables_has_a_twin():
    assert BUILT_IN - WRITTEN_AGAIN.keys() == {"all_losses", "f_cmi"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("m", "k2", "train_rate", "scale", "pool"),
    [
        (1, 20, 0.2, 1, "none"),
        (3, 20, 0.2, 1, "none"),
        (1, 20, 0, 1, "none"),
        (3, 20, 0, 1, "supersamples"),
        (1, 8, 0.2, 1, "none"),
        (1, 20, 0.2, 0.1, "none"),
        (1, 20, 0.2, 1, "all"),
    ],
)
def test_a_twin_has_the_value_the_limit_and_the_interval_of_its_bound(m, k2, train_rate, scale, pool):
    twins = {f"my {name}": twin for name, twin in WRITTEN_AGAIN.items()}
    report = gb.estimate(
        *drawn_losses(m, k2, train_rate, scale), bounds="all", custom_bounds=twins, pool=pool
    )
    names = WRITTEN_AGAIN.keys() & report.bounds.keys()
    assert len(names) == 18 + (scale == 1) + (train_rate == 0)
    for name in names:
        assert figures(report, f"my {name}") == pytest.approx(figures(report, name), rel=1e-3), name


def test_a_formula_of_plain_numbers_is_compared_stored_and_exported_like_any_bound(tmp_path):
    def formula(train_risk, means):
        return min(math.sqrt(2 * means["i"]), 1 - train_risk)

    own = {"mine": Bound({"i": "difference"}, formula)}
    a, b = (gb.estimate(*drawn_losses(1, 20, rate), custom_bounds=own, name=str(rate)) for rate in (0, 0.5))
    low, high = a.bounds["mine"].interval
    assert a.gap < low < a.bounds["mine"].limit < high < 1
    gb.save_reports(tmp_path, [a, b])
    difference, (low, _), p_value = gb.compare(*gb.load_reports(tmp_path))["mine"]
    assert difference == a.bounds["mine"].limit - b.bounds["mine"].limit and low > 0 and p_value < 0.01
    assert quoting.chosen_bounds([a, b], None) == ["fast_rate", "mine"]


@pytest.mark.slow
@pytest.mark.parametrize("k2", [8, 40])
def test_with_independent_masks_only_a_false_bound_of_a_memoriser_is_withheld(k2):
    design = gb.draw_design(0, pool_size=1000, n=50, k2=k2, antithetic=False)
    losses = gb.stored_losses(train=np.zeros(design.masks.shape), test=np.ones(design.masks.shape))
    own = {"true": WRITTEN_AGAIN["fast_rate"], "false": information}
    bounds = gb.estimate(design, losses, bounds="all", custom_bounds=own).bounds
    assert [name for name, bound in bounds.items() if bound.withheld] == ["false"]
    assert bounds["true"].gap == pytest.approx(1, abs=1e-5)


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
