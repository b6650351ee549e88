"""The limits, against laws whose true bounds are known, and the parts of their fit."""

import itertools

import numpy as np
import pytest
from scipy.special import rel_entr

import genbound_jax as gb
from benchmarks import enumerated
from benchmarks.truth import bounds_of
from genbound_jax.core.catalog import CORE
from genbound_jax.uncertainty.correction import fitted_tuples

K1, K2, N = 2, 40, 600
# Rows of three kinds, each with a sample's error rate in training and held out: easy, noisy and leaking.
KINDS = np.arange(N) % 6 // 2
RATES = np.array([[0.02, 0.02], [0.3, 0.3], [0.1, 0.35]])


def design(antithetic=True, k2=K2):
    return gb.draw_design(0, pool_size=10**6, n=N, k1=K1, k2=k2, antithetic=antithetic)


def errors(rates, seed=0):
    """Independent training and test errors, for rates of shape (..., n, 2)."""
    drawn = np.random.default_rng(seed).random((K1, K2, N, 2)) < rates
    return {"train": drawn[..., 0], "test": drawn[..., 1]}


def information(first, second):
    """Between a fair bit and a variable with these two laws."""
    middle = (first + second) / 2
    return (rel_entr(first, middle).sum() + rel_entr(second, middle).sum()) / 2


def true_terms(*laws):
    """I_pair, min(I_pair, I_minus + I_plus) and sqrt(2 I_difference) of a mix of (train, test) laws."""
    at_zero = np.mean([np.outer(train, test) for train, test in laws], 0)
    offsets = range(1 - len(at_zero), len(at_zero))
    differences = np.array([at_zero.trace(offset) for offset in offsets])
    pair, single = information(at_zero, at_zero.T), information(at_zero.sum(1), at_zero.sum(0))
    return np.array([pair, min(pair, 2 * single), np.sqrt(2 * information(differences, differences[::-1]))])


def coin(rates):
    return [np.array([1 - rate, rate]) for rate in rates]


TERMS = np.mean([true_terms(coin(rates)) for rates in RATES], 0)


def assert_near(report, terms, rel):
    """Each limit is near its true value, and in its interval. Returns the true values."""
    pair, least, root = terms
    truth = {
        "binary_kl": gb.bounds.binary_kl(report.train_risk, pair),
        "fast_rate": gb.bounds.fast_rate(report.train_risk, least),
        "square_root": root,
    }
    for name, value in truth.items():
        bound = report.bounds[name]
        assert bound.limit == pytest.approx(value, rel=2 * rel if name == "square_root" else rel), name
        assert bound.interval[0] <= value <= bound.interval[1], name
    return truth


@pytest.mark.parametrize(
    ("antithetic", "estimator"), [(True, "plugin"), (False, "plugin"), (False, "reference")]
)
def test_limits_find_the_true_bounds_where_the_plug_in_is_far_off(antithetic, estimator):
    report = gb.estimate(design(antithetic), gb.stored_losses(**errors(RATES[KINDS])), estimator=estimator)
    for name, value in assert_near(report, TERMS, rel=0.1).items():
        assert report.bounds[name].gap > 1.3 * value
    assert report.information_estimates["limit"]["pair"] == pytest.approx(TERMS[0], rel=0.15)


@pytest.mark.parametrize("pool", ["supersamples", "all"])
def test_pooled_limits_are_those_of_the_pooled_laws(pool):
    rates = RATES[np.array([KINDS, (KINDS + 1) % 3])][:, None]
    report = gb.estimate(design(), gb.stored_losses(**errors(rates)), pool=pool)
    mixed = [RATES] if pool == "all" else itertools.combinations(RATES, 2)
    assert_near(report, np.mean([true_terms(*map(coin, each)) for each in mixed], 0), rel=0.1)


def test_a_mixture_of_0_1_and_real_losses():
    """Losses at 1/8 and 5/8 are each split evenly between two of the five levels."""
    rates, shares = (0.2, 0.5), np.array([[1, 1, 0, 0, 0], [0, 0, 1, 1, 0]]) / 2
    real = {role: 1 / 8 + wrong / 2 for role, wrong in errors(rates, seed=1).items()}
    losses = gb.mixture((0.75, gb.stored_losses(**errors(RATES[KINDS]))), (0.25, gb.stored_losses(**real)))
    report = gb.estimate(design(), losses, grid=5)
    assert_near(report, 0.75 * TERMS + 0.25 * true_terms([law @ shares for law in coin(rates)]), rel=0.1)


def test_further_bounds_and_users_terms_have_limits():
    own = {
        "own_information": lambda tables: 10 * tables.pair.information,
        "a_little_low": lambda tables: 0.98 * tables.gap,
        "too_low": lambda tables: tables.gap / 4,
        "undefined": lambda tables: tables.gap * np.nan,
    }
    losses = gb.stored_losses(**errors(RATES[KINDS]))
    report = gb.estimate(design(), losses, bounds="all", custom_bounds=own)
    laws = np.array([[np.outer(*coin(rates)), np.outer(*coin(rates)).T] for rates in RATES])
    truth = gb.bounds.table_bounds(gb.bounds.Tables(np.moveaxis(laws, 0, -1), np.array([0.0, 1.0])))
    for name, values in (truth | {"own_information": 10 * TERMS[0]}).items():
        bound, true = report.bounds[name], np.mean(values)
        assert abs(bound.limit - true) < 0.35 * abs(bound.gap - true) + 0.02 * true, name
        assert bound.interval[0] <= true <= bound.interval[1], name
    low = report.bounds["a_little_low"].limit
    assert low == pytest.approx(0.98 * report.gap, rel=0.15) and report.bounds["too_low"].withheld
    assert {name for name, bound in report.bounds.items() if bound.limit is None} == {
        "too_low",
        "undefined",
        "all_losses",
    }


def test_limits_of_an_enumerated_learner():
    """Nearest neighbour's pair loss, whose tuples and runs are dependent, against all its 4,096 masks."""
    (losses,), (means,) = enumerated.population(enumerated.LEARNERS["nearest neighbour, m = 2"], 1)
    truth, rng, limits = bounds_of(means), np.random.default_rng(0), []
    for seed in range(12):
        half = rng.integers(len(enumerated.MASKS), size=10)
        runs = np.r_[half, len(enumerated.MASKS) - 1 - half]
        train, test = losses[:, 0, runs]
        report = gb.estimate(enumerated.MASKS[runs], gb.stored_losses(train=train, test=test), seed=seed)
        limits.append([report.bounds[name].limit for name in CORE])
    assert np.mean(limits, 0) == pytest.approx([truth[name] for name in CORE], rel=0.08)


@pytest.mark.parametrize("largest", [10, 100, 1000])
def test_steady_losses_low_in_a_wide_range_are_not_taken_for_rare_errors(largest):
    runs = design(k2=16)
    usual = np.random.default_rng(0).uniform(2, 4.5, (N, 2))
    losses = usual - 0.65 * (runs.masks[..., None] == np.arange(2))
    bound = gb.estimate(runs, gb.stored_losses(losses, loss_range=(0, largest)), grid=2).bounds["square_root"]
    assert bound.limit == pytest.approx(bound.gap, rel=0.01)  # Without noise the plug-in value is the truth.


def one_error():
    test = np.zeros((K1, K2, N), bool)
    test[0, 0, 0] = True
    return {"train": np.zeros_like(test), "test": test}


EXTREMES = {
    "no errors": (errors((0, 0)), 0),
    "all errors": (errors((1, 1)), 0),
    "memoriser": (errors((0, 1)), 1),
    "wrong only in training": (errors((1, 0)), None),
    "one error": (one_error(), None),
}


@pytest.mark.parametrize("masks", ["antithetic", "independent", "nearly constant"])
@pytest.mark.parametrize("case", EXTREMES)
def test_extreme_losses_give_ordered_finite_figures(case, masks):
    losses, expected = EXTREMES[case]
    given = design(masks == "antithetic").masks.copy()
    if masks == "nearly constant":
        given[:, 1:] = 0
    report = gb.estimate(given, gb.stored_losses(**losses))
    for name in CORE:
        bound = report.bounds[name]
        assert (
            max(report.gap, 0) <= bound.limit + 1e-9
            and bound.interval[0] <= bound.limit <= bound.interval[1] < 10
        )
    if expected is not None:
        assert report.bounds["fast_rate"].limit == pytest.approx(expected, abs=1e-5)


def test_every_figure_takes_the_units_of_the_loss():
    unit = errors(RATES[KINDS])
    small = gb.estimate(design(), gb.stored_losses(**{role: 1.0 * each for role, each in unit.items()}))
    scaled = {role: 4.0 * each - 1 for role, each in unit.items()}
    large = gb.estimate(design(), gb.stored_losses(**scaled, loss_range=(-1, 3)))

    def figures(report):
        bound, pairing = report.bounds["fast_rate"], report.pairing
        by_masks = report.by_masks.bounds["fast_rate"]
        return np.r_[
            bound.limit,
            bound.interval,
            by_masks,
            np.ravel(pairing.tables["fast_rate"]),
            pairing.errors["fast_rate"],
        ]

    assert large.test_risk_interval == pytest.approx(4 * np.array(small.test_risk_interval) - 1)
    assert figures(large) == pytest.approx(4 * figures(small), abs=1e-4)


def test_fewer_masks_read_as_a_smaller_sweep_would():
    losses = errors(RATES[KINDS])
    report = gb.estimate(design(), gb.stored_losses(**losses))
    k2, roots = report.by_masks.k2, report.by_masks.bounds["square_root"]
    assert k2 == (4, 10, 20, 30, 40) and roots[-1] == pytest.approx(report.bounds["square_root"].gap)
    for size, root in zip(k2, roots, strict=True):
        first = (each[:, :size].swapaxes(0, 1) for each in (design().masks, *losses.values()))
        tables = gb.bounds.count_tables(*first)
        assert root == pytest.approx(np.sqrt(2 * tables.difference.information).mean(), rel=0.04)


def test_the_fit_holds_a_bounded_number_of_losses():
    for k1, k2, levels in itertools.product((1, 5, 100), (16, 40, 4800), (2, 5, 17)):
        assert 32 <= k1 * fitted_tuples(k1, k2, levels) <= 8192 + k1


def test_the_seed_moves_a_limit_little_and_the_plug_in_not_at_all():
    losses = gb.stored_losses(**errors(RATES[KINDS]))
    first, again, other = (gb.estimate(design(), losses, seed=seed) for seed in (0, 0, 1))
    assert first == again
    for name, bound in first.bounds.items():
        assert bound.gap == other.bounds[name].gap
        assert 0 < abs(bound.limit - other.bounds[name].limit) < 0.04 * bound.limit
