"""The one rule for intervals: against a plain second implementation, closed forms and known truths."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import genbound_jax as gb
from benchmarks import coverage, simulation
from benchmarks.measuring import as_on_an_accelerator
from benchmarks.tuning_learners import TUNING_LEARNERS
from genbound_jax.counting import source, stream
from genbound_jax.membership import run_losses
from genbound_jax.uncertainty.intervals import wilson_interval
from genbound_jax.uncertainty.runs import overlap
from genbound_jax.uncertainty.spread import Sampling, error_of

pytestmark = pytest.mark.usefixtures("quick_compilation")


def half(interval):
    return np.ptp(interval) / 2


def hard_samples(design, pool_size, rate=0.3):
    """The losses of a learner that errs on some samples whenever it did not train on them."""
    is_hard = np.random.default_rng(0).random(pool_size) < rate
    return gb.stored_losses(is_hard[design.units][:, None] & (design.masks[..., None] != np.arange(2)))


def standard_error(report, name):
    """That of a mean of independent blocks, from a report's own table."""
    by_block = np.mean(report.pairing.tables[name], 1)
    return np.sqrt(by_block.var(1, ddof=1).mean() / by_block.size)


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(2, 5), st.integers(2, 9), st.floats(0, 1))
def test_an_error_is_positive_scales_with_the_figure_and_grows_with_the_overlap(
    seed, k1, groups, rows, share
):
    table = np.random.default_rng(seed).normal(size=(k1, groups, rows))
    sampling = Sampling(k1, rows, rows, share)
    error = error_of(table, sampling, one_sample=0.1)
    assert error.margin > 0 and error.degrees >= 1
    assert error_of(7 - 3 * table, sampling, one_sample=0.3).margin == pytest.approx(3 * error.margin)
    shared = error_of(table, sampling._replace(overlap=1.0), one_sample=0.1)
    assert shared.standard_error >= error.standard_error * (1 - 1e-9)


@pytest.mark.parametrize("source_of_error", ["rows", "losses", "runs", "supersamples"])
def test_each_source_of_error_is_found_at_its_size(source_of_error):
    k1, groups, rows = shape = 400, 20, 50
    varies = {"rows": (k1, 1, rows), "losses": shape, "runs": (k1, groups, 1), "supersamples": (k1, 1, 1)}
    values = np.random.default_rng(0).normal(size=varies[source_of_error])
    # With so large a base, no measured sample matters to another's loss.
    error = error_of(np.broadcast_to(values, shape), Sampling(k1, rows, 10**9, 0.0), one_sample=1e-9)
    assert error.standard_error == pytest.approx(values.size**-0.5, rel=0.1)


@pytest.mark.parametrize("m", [1, 2, 3])
def test_the_spread_of_the_rows_is_the_jackknife_of_a_u_statistic(m):
    rows, rng = 16, np.random.default_rng(m)
    hardness = rng.random((m, rows)) / m
    test = np.broadcast_to(sum(np.ix_(*hardness)), (4, *[rows] * m))
    masks = gb.draw_design(0, pool_size=2 * rows, n=rows, k1=1, k2=4).masks[0]
    report = gb.estimate(masks, gb.stored_losses(train=0 * test, test=test), grid=2)

    tuples = np.array(list(itertools.permutations(range(rows), m)))
    losses = test[0][tuple(tuples.T)]
    without = np.array([losses[(tuples != row).all(1)].mean() for row in range(rows)])
    assert standard_error(report, "test_risk") == pytest.approx(np.sqrt((rows - 1) * without.var()), rel=0.05)


def test_few_tuples_for_each_row_do_not_widen_the_interval():
    """Each pair has noise of its own, which all the pairs of a row average away and a few of them do not."""
    rows, rng = 3000, np.random.default_rng(0)
    design = gb.draw_design(0, pool_size=10**6, n=rows, k1=4, k2=4)
    outputs = np.broadcast_to(rng.random((4, 1, rows, 1)), (4, 4, rows, 2))
    losses = gb.tuple_losses(lambda x: (1000 * x[0] * x[1]) % 1 < x.mean(), outputs, m=2)
    report = gb.estimate(design, losses, tuples=2**18)
    assert standard_error(report, "test_risk") == pytest.approx(np.sqrt(1 / 12 / (4 * rows)), rel=0.25)


@pytest.mark.slow
def test_the_auc_has_the_standard_error_of_delong():
    rng, design = np.random.default_rng(0), gb.draw_design(0, pool_size=10**6, n=32, k1=20, k2=40)
    labels = rng.random((20, 32, 2)) < 0.3
    scores = labels + rng.normal(size=labels.shape)
    outputs = np.broadcast_to(scores[:, None], (20, 40, 32, 2))
    report = gb.estimate(design, gb.tuple_losses("auc_error", outputs, labels))
    wrong = scores[labels][:, None] < scores[~labels]
    delong = np.sqrt(sum(wrong.mean(axis).var() / wrong.shape[1 - axis] for axis in (0, 1)))
    assert standard_error(report, "test_risk") == pytest.approx(delong, rel=0.2)


def test_an_interval_allows_for_a_small_sample_of_tuples():
    design = gb.draw_design(0, pool_size=200, n=100, k1=1, k2=4)
    train, test = np.random.default_rng(0).random((2, 1, 1, 100, 100)).repeat(4, 2) < 0.5
    report = gb.estimate(design, gb.stored_losses(train=train, test=test), tuples=200)
    assert half(report.test_risk_interval) == pytest.approx(1.96 * np.sqrt(0.25 / 200), rel=0.3)
    assert half(report.gap_interval) == pytest.approx(1.96 * report.gap_sampling_error, rel=0.1)


def test_wilsons_interval_is_that_of_a_count():
    margin = stats.norm.ppf(0.975) * np.sqrt(0.03 * 0.97 / 100)
    assert wilson_interval(0.03, margin) == pytest.approx(
        stats.binomtest(3, 100).proportion_ci(method="wilson")
    )


@pytest.mark.parametrize("loss", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("m", [1, 2])
def test_a_constant_loss_has_intervals_of_some_width(loss, m):
    design = gb.draw_design(0, pool_size=200, n=0.9, k2=4)
    losses = np.full((5, 4, *[20] * m), loss)
    report = gb.estimate(design, gb.stored_losses(train=losses, test=losses))
    low, high = report.test_risk_interval
    assert 0 <= low <= loss <= high <= 1 and high - low > 0.003 and half(report.gap_interval) > 0.001
    if loss == 0:
        assert high == pytest.approx(1 - 0.05 ** (m / 200), rel=0.02)


def test_the_width_does_not_jump_at_half_of_the_pool():
    designs = [gb.draw_design(0, pool_size=200, n=n, k2=4) for n in (80, 99, 100, 101, 140, 180)]
    margins = [half(gb.estimate(design, hard_samples(design, 200)).gap_interval) for design in designs]
    of_the_pool = 1.96 * np.sqrt(0.3 * 0.7 / 200)
    assert min(margins) > of_the_pool and max(margins) < 1.8 * of_the_pool


def test_one_supersample_speaks_of_new_data_too():
    design = gb.draw_design(0, pool_size=200, n=100, k1=1, k2=16)
    report = gb.estimate(design, hard_samples(design, 200))
    # The bound is the share of the rows that hold a hard sample.
    assert 1 < half(report.bounds["fast_rate"].interval) / (1.96 * np.sqrt(0.51 * 0.49 / 100)) < 1.8
    for interval in (report.gap_interval, report.test_risk_interval):
        assert 1 < half(interval) / (1.96 * np.sqrt(0.3 * 0.7 / 200)) < 1.8


def test_what_may_have_lost_its_groups_or_its_indices_is_taken_to_overlap_fully():
    design = gb.draw_design(0, pool_size=600, n=30, k2=4, groups=np.arange(600) // 8)
    sets = [set(each.ravel()) for each in design.units]
    assert overlap(design.units) == pytest.approx(
        np.mean([len(a & b) / 60 for a, b in itertools.combinations(sets, 2)])
    )

    fresh = gb.Design(np.arange(300).reshape(5, 30, 2), design.masks)
    given = [design, gb.Design(design.indices, design.masks), design.masks, fresh]
    whole, rebuilt, alone, apart = (gb.estimate(runs, hard_samples(design, 75)) for runs in given)
    assert rebuilt.gap_interval == alone.gap_interval
    assert 2 * half(apart.gap_interval) < half(alone.gap_interval) > half(whole.gap_interval)
    has_note = ["no_indices" in [note.kind for note in each.notes] for each in (whole, rebuilt, alone, apart)]
    assert has_note == [False, True, True, False]


def test_too_few_rows_for_a_tuple_are_refused_with_the_n_that_would_do():
    design = gb.draw_design(0, pool_size=50, n=48, k1=1, k2=4)
    with pytest.raises(ValueError, match="Use n of at most 47"):
        gb.estimate(design, gb.tuple_losses(lambda x: x.mean(), np.zeros((1, 4, 2, 2)), m=3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["members", "independent masks", "pooled over supersamples", "pooled over all"]
)
def test_other_runs_and_estimators_cover_a_known_truth(kind):
    """A sample's chance of an error is uniform when it is held out, and a third of that in training."""
    rng, covered = np.random.default_rng(0), []
    for key in range(30):
        chances = rng.random(120)
        if kind == "members":
            members = rng.random((8, 120)) < 0.7
            losses = rng.random(members.shape) < chances / np.where(members, 3, 1)
            report = gb.estimate(members=members, losses=gb.stored_losses(losses))
        else:
            design = gb.draw_design(key, pool_size=120, n=40, k1=2, k2=8, antithetic="pooled" in kind)
            rates = chances[design.indices][:, None] / np.where(design.masks[..., None] == np.arange(2), 3, 1)
            pool = kind.split()[-1] if "pooled" in kind else "none"
            report = gb.estimate(design, gb.stored_losses(rng.random(rates.shape) < rates), pool=pool)
        checks = [(report.test_risk_interval, 1 / 2), (report.gap_interval, 1 / 3)]
        covered += [low <= truth <= high and high - low < 0.3 for (low, high), truth in checks]
    assert np.mean(covered) >= 0.9


@pytest.mark.slow
def test_the_benchmark_runs_and_a_nearest_neighbour_is_covered(monkeypatch, capsys):
    monkeypatch.setattr(simulation, "_ROWS_FOR_RISKS", 4000)
    monkeypatch.setattr(simulation, "_TRUE_MASKS", 32)
    learner = TUNING_LEARNERS["nearest neighbour"]
    outcomes = list(
        coverage.outcomes_of("neighbour", learner, range(20), coverage.BESIDE_CROSS_VALIDATION, None)
    )
    ours = [each for each in outcomes if each.figure in ("test_risk", "gap")]
    assert np.mean([each.low <= each.truth <= each.high for each in ours]) >= 0.85
    coverage.show(outcomes)
    coverage.show_beside_cross_validation(outcomes)
    assert "Nadeau and Bengio" in capsys.readouterr().out


def numbers(value):
    """All the numbers in a stored report."""
    if isinstance(value, dict | list):
        items = [value[name] for name in sorted(value)] if isinstance(value, dict) else value
        return [number for item in items for number in numbers(item)]
    return [] if isinstance(value, str) else [value]


@pytest.mark.slow
@pytest.mark.parametrize(("tuples", "a_row"), [("all", 256), ("all", 16), (3000, 256), (3000, 16)])
def test_a_whole_report_is_the_same_on_the_route_of_an_accelerator(tuples, a_row, monkeypatch):
    rng, design = np.random.default_rng(0), gb.draw_design(0, pool_size=100, n=20, k1=2, k2=16)
    outputs = rng.integers(8, size=(2, 16, 20, 2)) + 3.0 * (design.masks[..., None] != np.arange(2))
    losses = gb.tuple_losses(lambda x: x[0] > x[1] + x[2], outputs, m=3)
    monkeypatch.setattr(run_losses, "_MOST_A_ROW", a_row)
    expected = gb.estimate(design, losses, tuples=tuples)
    monkeypatch.setattr(source, "RESIDENT_FROM", 0)
    monkeypatch.setattr(stream, "ON_HOST_UP_TO", 0)
    with as_on_an_accelerator():
        found = gb.estimate(design, losses, tuples=tuples)
    assert expected.leakage and expected.samples.p_value.min() < 0.05
    assert numbers(found.to_dict()) == pytest.approx(numbers(expected.to_dict()), abs=2e-5)
