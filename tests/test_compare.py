"""Paired comparisons."""

import dataclasses
import itertools

import numpy as np
import pytest
from helpers import SAMPLES
from scipy import stats

import genbound_jax as gb
from genbound_jax.core.catalog import CORE
from genbound_jax.report import Note

K2, N = 20, 50


def design(pool_size=10**8, k1=5, key=0):
    return gb.draw_design(key, pool_size=pool_size, n=N, k1=k1, k2=K2)


def learner(runs, rate, seed=0, **options):
    """No training errors, and test errors whose rate differs much between rows."""
    k1 = len(runs.masks if isinstance(runs, gb.Design) else runs)
    hardness = 0.7 * np.random.default_rng(100).integers(2, size=(k1, 1, N))
    test = np.random.default_rng(seed).random((k1, K2, N)) < rate + hardness
    return gb.estimate(runs, gb.stored_losses(train=test & False, test=test), seed=seed, **options), test


@pytest.fixture(scope="module")
def one_report():
    return learner(design(), 0.2)[0]


@pytest.mark.slow
@pytest.mark.parametrize("k1", [1, 5])
@pytest.mark.parametrize("name", ["test_risk", "gap"])
def test_a_difference_has_the_interval_that_the_differences_of_the_losses_have(k1, name):
    runs, rng = design(300, k1), np.random.default_rng(0)
    first, second = rng.random((2, 2, k1, K2, N)) < rng.random((2, 2, k1, 1, N))
    a, b = (gb.estimate(runs, gb.stored_losses(train=train, test=test)) for train, test in (first, second))
    train, test = 1.0 * first - second
    losses = gb.stored_losses(train=train * (name == "gap"), test=test, loss_range=(-1, 1))
    expected, found = gb.estimate(runs, losses), gb.compare(a, b)[name]
    assert found.difference == pytest.approx(expected.gap, abs=1e-6)
    assert found.interval == pytest.approx(expected.gap_interval, abs=1e-5)


def test_p_is_below_5_percent_just_where_the_interval_leaves_out_0(one_report):
    margin = gb.compare(one_report, one_report)["gap"].interval[1]
    moved = dataclasses.replace(one_report, gap=one_report.gap + margin)
    assert gb.compare(moved, one_report)["gap"].p_value == pytest.approx(0.05)


def test_pairing_finds_what_overlapping_intervals_hide_also_from_disk(tmp_path):
    a, b = learner(design(), 0.2, name="<a>")[0], learner(design(), 0.13, seed=1, params={"rate": 0.1})[0]
    gb.save_reports(tmp_path, [a, b])
    found, reverse = gb.compare(*gb.load_reports(tmp_path)), gb.compare(b, a)
    assert found == gb.compare(a, b) and list(found) == ["test_risk", "gap", *CORE]
    for name in CORE:
        difference, (low, high), p_value = found[name]
        assert a.bounds[name].interval[0] < b.bounds[name].interval[1] and low > 0 and p_value < 0.05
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


def test_without_limits_only_the_risk_and_the_gap_are_compared():
    report, _ = learner(design(), 0.2)
    bounds = {name: dataclasses.replace(bound, limit=None) for name, bound in report.bounds.items()}
    assert list(gb.compare(report, dataclasses.replace(report, bounds=bounds))) == ["test_risk", "gap"]


def test_the_design_of_either_report_tells_the_overlap(one_report):
    alone, other = (learner(design().masks, 0.2, seed=seed)[0] for seed in (0, 1))
    whole = learner(design(), 0.2, seed=1)[0]
    assert gb.compare(one_report, other)["gap"] == gb.compare(one_report, whole)["gap"]
    assert np.ptp(gb.compare(alone, other)["gap"].interval) > np.ptp(
        gb.compare(one_report, other)["gap"].interval
    )


def test_serious_notes_of_the_reports_show_in_the_table(one_report):
    note = Note("3 of 100 runs diverged.", "diverged")
    found = gb.compare(dataclasses.replace(one_report, name="bad", notes=(note,)), one_report)
    assert found.table().count("bad: 3 of 100 runs diverged.") == repr(found).count("diverged") == 1


def as_stored_by_format_3(report, test):
    """With a jackknife over supersamples, or over pairs of masks in the order that they were drawn in."""
    order = np.random.default_rng(0).permutation(K2 // 2)
    units = test.mean((1, 2)) if report.k1 > 1 else test.reshape(K2 // 2, -1).mean(1)[order]
    changes = {"gap": ((units.mean() - units) / (len(units) - 1)).tolist()}
    pairing = {"masks": report.pairing.masks, "changes": changes, "errors": {"gap": 0.0}}
    return gb.Report.from_dict(report.to_dict() | {"format": 3, "pairing": pairing}), units


@pytest.mark.parametrize("k1", [1, 5])
def test_older_reports_are_compared_by_their_jackknife_also_with_new_ones(k1):
    new = [learner(design(k1=k1), rate, seed) for seed, rate in enumerate([0.2, 0.19])]
    (a, first), (b, second) = (as_stored_by_format_3(*each) for each in new)
    for found in (gb.compare(a, b), gb.compare(a, new[1][0])):
        assert found["gap"].p_value == pytest.approx(stats.ttest_rel(first, second).pvalue, rel=1e-3)
        assert ("too small for new data" in found.notes[-1]) == (k1 == 1)


@pytest.mark.parametrize("folder", ["format2", "format3"])
def test_stored_reports_can_be_compared(folder):
    report = gb.load_reports(SAMPLES / folder)[0]
    assert gb.compare(report, report)["gap"].p_value == 1
