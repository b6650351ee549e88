"""Paired comparisons, and intervals for supersamples that share samples."""

import dataclasses
import itertools

import numpy as np
import pytest
from helpers import SAMPLES
from scipy import stats

import genbound_jax as gb
from benchmarks import pools
from genbound_jax.core.catalog import CORE
from genbound_jax.uncertainty.overlap import overlap

K2, N = 20, 50


def design(pool_size=10**8, k1=5, key=0):
    return gb.draw_design(key, pool_size=pool_size, n=N, k1=k1, k2=K2)


def learner(runs, rate, seed=0, **options):
    """No training errors, and test errors whose rate differs much between supersamples, or masks."""
    k1 = len(runs.masks if isinstance(runs, gb.Design) else runs)
    hardness = np.linspace(0, 0.4, k1)[:, None] if k1 > 1 else np.linspace(0, 0.6, K2 // 2).repeat(2)
    test = np.random.default_rng(seed).random((k1, K2, N)) < rate + hardness[..., None]
    return gb.estimate(
        runs, gb.stored_losses(train=np.zeros_like(test), test=test), seed=seed, **options
    ), test


@pytest.fixture(scope="module")
def one_report():
    return learner(design(), 0.2)[0]


@pytest.mark.parametrize("k1", [1, 5])
def test_the_gap_is_compared_by_a_paired_t_test(k1):
    (a, first), (b, second) = learner(design(k1=k1), 0.2), learner(design(k1=k1), 0.1, seed=1)
    units = [each.reshape(k1 if k1 > 1 else K2 // 2, -1).mean(1) for each in (first, second)]
    expected, found = stats.ttest_rel(*units), gb.compare(a, b)["gap"]
    assert found.difference == pytest.approx(a.gap - b.gap)
    assert found.p_value == pytest.approx(expected.pvalue, rel=1e-4)
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()), rel=1e-4)


@pytest.mark.parametrize("k1", [1, 5])
def test_the_test_risk_is_compared_by_a_paired_t_test_of_its_own(k1):
    runs, chances = design(k1=k1), np.random.default_rng(0).random((2, 2, k1, K2, N))
    losses = [(chances[0, 0] < 0.1, chances[0, 1] < 0.3), (chances[1, 0] < 0.3, chances[1, 1] < 0.32)]
    a, b = (gb.estimate(runs, gb.stored_losses(train=train, test=test)) for train, test in losses)
    expected = stats.ttest_rel(*(test.reshape(k1 if k1 > 1 else K2 // 2, -1).mean(1) for _, test in losses))
    found = gb.compare(a, b)["test_risk"]
    assert found.p_value == pytest.approx(expected.pvalue, rel=1e-4)
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()), rel=1e-4)


def test_pairing_finds_what_overlapping_intervals_hide_also_from_disk(tmp_path):
    a, b = learner(design(), 0.2, name="<a>")[0], learner(design(), 0.1, seed=1, params={"rate": 0.1})[0]
    gb.save_reports(tmp_path, [a, b])
    found, reverse = gb.compare(*gb.load_reports(tmp_path)), gb.compare(b, a)
    assert found == gb.compare(a, b) and list(found) == ["gap", *CORE, "test_risk"]
    for name in CORE:
        difference, (low, high), p_value = found[name]
        assert a.bounds[name].interval[0] < b.bounds[name].limit and low > 0 and p_value < 0.05
        assert difference == a.bounds[name].limit - b.bounds[name].limit
        assert np.hstack(reverse[name]) == pytest.approx([-difference, -high, -low, p_value])
    assert found.table().startswith("<a> less rate=0.1") and "&lt;a&gt;" in found._repr_html_()
    assert f"{found['fast_rate'].difference:.4f}" in repr(found)


def test_a_report_does_not_differ_from_itself():
    report, _ = learner(design(), 0.2)
    assert all(each.difference == 0 and each.p_value == 1 for each in gb.compare(report, report).values())


def test_other_training_seeds_are_rarely_called_a_difference():
    reports = [learner(design(), 0.1, seed=seed)[0] for seed in range(10)]
    comparisons = [gb.compare(a, b) for a, b in itertools.combinations(reports, 2)]
    assert np.mean([[each.p_value < 0.05 for each in found.values()] for found in comparisons]) < 0.08


def test_reports_of_different_designs_are_refused():
    report, _ = learner(design(), 0.2)
    other_samples = design()._replace(indices=design().indices + 1)
    old = gb.load_reports(SAMPLES / "format1" / "design")[0]
    for other, complaint in [
        (learner(design(key=1), 0.2)[0], "masks differ"),
        (learner(other_samples, 0.2)[0], "supersamples differ"),
        (learner(design(k1=1), 0.2)[0], "1 x 20 runs"),
        (old, "`b` has none"),
        ([report], "`b` is a list"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            gb.compare(report, other)


@pytest.mark.parametrize(
    ("ours", "theirs", "complaint"),
    [
        ({"data_digest": "1"}, {"data_digest": "2"}, "different data"),
        (
            {"loss": "zero_one"},
            {"loss": "cross_entropy"},
            "'zero_one' at m = 1 and the other 'cross_entropy'",
        ),
        ({}, {"m": 2}, "at m = 2"),
        ({}, {"valid_share": 0.5}, "over valid tuples"),
        ({"measure": "R@1"}, {"measure": "R@5"}, "'R@5'"),
        ({}, {"loss_range": (0.0, 5.0)}, "the same `loss_range`"),
        ({"data_digest": "1", "measure": "R@1"}, {}, None),
    ],
)
def test_reports_of_different_data_losses_or_ranges_are_refused(one_report, ours, theirs, complaint):
    a, b = dataclasses.replace(one_report, **ours), dataclasses.replace(one_report, **theirs)
    if complaint is None:
        assert gb.compare(a, b)["gap"].difference == 0
    else:
        with pytest.raises(ValueError, match=complaint):
            gb.compare(a, b)


def test_without_limits_only_the_gap_is_compared():
    report, _ = learner(design(), 0.2)
    bounds = {name: dataclasses.replace(bound, limit=None) for name, bound in report.bounds.items()}
    assert list(gb.compare(report, dataclasses.replace(report, bounds=bounds))) == ["gap", "test_risk"]


@pytest.mark.parametrize("pool_size", [125, 200, 1000])
def test_overlap_widens_intervals_as_nadeau_and_bengio_say(pool_size):
    shared = design(pool_size)
    sets = [set(each.ravel()) for each in shared.indices]
    share = np.mean([len(a & b) / (2 * N) for a, b in itertools.combinations(sets, 2)])
    assert overlap(shared.indices) == pytest.approx(share) and share == pytest.approx(
        2 * N / pool_size, abs=0.04
    )
    factor = np.sqrt(1 + 5 * share / (1 - share))

    def report(runs, seed):
        test = np.random.default_rng(seed).random((5, K2, N)) < 0.3
        return gb.estimate(masks=runs, losses=gb.stored_losses(train=np.zeros_like(test), test=test))

    whole, alone, other = report(shared, 0), report(shared.masks, 0), report(shared.masks, 1)
    assert np.ptp(whole.gap_interval) == pytest.approx(factor * np.ptp(alone.gap_interval))
    assert np.ptp(whole.bounds["fast_rate"].interval) > np.ptp(alone.bounds["fast_rate"].interval)
    wide, narrow = gb.compare(other, whole), gb.compare(other, alone)
    assert np.ptp(wide["gap"].interval) == pytest.approx(factor * np.ptp(narrow["gap"].interval), rel=1e-4)
    assert not wide.notes and "`indices`" in narrow.notes[0]


def test_the_gap_of_new_data_is_covered_from_a_small_pool():
    neighbour = pools.LEARNERS["nearest neighbour"]
    truth = pools.true_gap(neighbour, draws=2000)
    covered, _, uncorrected = pools.gap_coverage(neighbour, truth, 125, repeats=40, k2=4)
    assert covered >= 0.9 and uncorrected < 0.8
