"""Each sample's losses and tests: beside SciPy and plain loops, on noise, and on flipped labels."""

import itertools

import numpy as np
import plain
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_digits

import genbound_jax as gb
from genbound_jax.counting import planning
from genbound_jax.uncertainty import memorisation, significance

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")
seeds = st.integers(0, 10**6)
K1, K2, N = 2, 12, 14


def drawn(seed=0, **options):
    return gb.draw_design(seed, pool_size=36, n=N, k1=K1, k2=K2, **options)


def losses_by_run(design, train, test, valid=None):
    """For each sample, the roles and its mean loss in each run of each supersample that holds it."""
    found = {}
    valid = np.ones((2, *train.shape), bool) if valid is None else valid
    for i, row, column in np.ndindex(design.indices.shape):
        roles = design.masks[i, :, row] ^ column
        tuples = [rows for rows in itertools.permutations(range(N), train.ndim - 2) if rows[0] == row]
        means = []
        for j, role in enumerate(roles):
            each = [(train, test)[role][(i, j, *rows)] for rows in tuples if valid[(role, i, j, *rows)]]
            means.append(np.mean(each) if each else np.nan)
        found.setdefault(design.indices[i, row, column], []).append((roles, np.array(means)))
    return found


def pair_differences(places):
    each = [(means * (2.0 * roles - 1)).reshape(-1, 2).sum(1) for roles, means in places]
    return np.nan_to_num(np.concatenate(each))


def tail_bound(d):
    return min(3.18 * stats.norm.sf(d.sum() / np.sqrt((d**2).sum())), 1) if d.any() else 1


def test_errors_get_the_sign_test_or_without_pairs_fishers():
    rng = np.random.default_rng(0)
    train, test = rng.random((2, K1, K2, N)) < np.reshape([0.2, 0.6], (2, 1, 1, 1))
    samples = gb.estimate(drawn(), gb.stored_losses(train=train, test=test)).samples
    expected = losses_by_run(drawn(), train, test)
    for index, row in samples.to_frame().iterrows():
        d = pair_differences(expected[index])
        roles, means = np.concatenate(expected[index], 1)
        assert row.p_value == pytest.approx(stats.binom.sf((d > 0).sum() - 1, (d != 0).sum(), 0.5))
        assert [row.train_loss, row.test_loss] == pytest.approx([means[roles == r].mean() for r in (0, 1)])
    assert samples.q_value == pytest.approx(stats.false_discovery_control(samples.p_value))

    members = rng.random((24, 30)) < 0.7
    errors = rng.random(members.shape) < np.where(members, 0.1, 0.5)
    samples = gb.estimate(members=members, losses=gb.stored_losses(errors)).samples
    for index, p_value in zip(samples.index, samples.p_value, strict=True):
        inside, wrong = members[:, index], errors[:, index]
        table = [[(role & loss).sum() for loss in (~wrong, wrong)] for role in (inside, ~inside)]
        assert p_value == pytest.approx(stats.fisher_exact(table, "greater").pvalue)


@pytest.mark.slow
def test_a_mixture_with_valid_pairs_equals_plain_loops(monkeypatch):
    monkeypatch.setattr(memorisation, "_BLOCK_LOSSES", 100)
    design, rng = drawn(), np.random.default_rng(1)
    labels = rng.integers(6, size=36)[design.indices]
    valid = plain.dense_losses(lambda i, j, r, c: len(set(labels[i, r, c])) == 1, design.masks, 2)
    singles, pairs = (rng.random((2, K1, K2, *[N] * m)) for m in (1, 2))
    pairs[0] *= 0.5
    scale = {"loss_range": (1, 3)}
    first = gb.stored_losses(train=1 + 2 * singles[0], test=1 + 2 * singles[1], **scale)
    second = gb.stored_losses(
        train=1 + 2 * pairs[0], test=1 + 2 * pairs[1], labels=labels, where=lambda y: y[0] == y[1], **scale
    )
    samples = gb.estimate(design, gb.mixture((0.25, first), (0.75, second)), grid=2).samples
    one, two = losses_by_run(design, *singles), losses_by_run(design, *pairs, valid)
    for index, p_value in zip(samples.index, samples.p_value, strict=True):
        mixed = [(r, 0.25 * a + 0.75 * b) for (r, a), (_, b) in zip(one[index], two[index], strict=True)]
        assert p_value == pytest.approx(tail_bound(pair_differences(mixed)), rel=1e-4)
    assert samples.test_loss - samples.train_loss == pytest.approx(samples.memorisation)
    assert samples.train_loss.mean() == pytest.approx(1 + 2 * (0.25 * 0.5 + 0.75 * 0.25), abs=0.03)


@pytest.mark.slow
def test_a_pass_that_stays_on_the_devices_gives_the_same_tests(monkeypatch):
    design, rng = drawn(), np.random.default_rng(2)
    losses = gb.tuple_losses("pair", rng.normal(size=(K1, K2, N, 2, 3)), rng.integers(2, size=(N, 2)))
    streamed = gb.estimate(design, losses).samples
    monkeypatch.setattr(planning, "SHORTCUT_FROM", 0)
    assert gb.estimate(design, losses).samples.p_value == pytest.approx(streamed.p_value, rel=1e-5)
    assert streamed.p_value.min() < 0.5


def assert_valid(p_values):
    """P(p <= a) <= a for every a, over equally likely outcomes."""
    assert ((p_values[:, None] <= p_values).mean(0) <= p_values + 1e-9).all()


@settings(max_examples=25)
@given(seeds)
def test_every_test_is_valid_over_all_assignments_of_roles(seed):
    rng = np.random.default_rng(seed)
    held_out = np.array(list(itertools.product([False, True], repeat=8)))
    losses = np.tile((rng.random(8) ** 3).round(rng.integers(3)), (256, 1))
    losses[:, 0] = rng.choice([np.nan, 0.3])
    assert_valid(significance.fisher_test(significance.split_counts(losses, held_out)))

    # Two supersamples of four runs, one of which has higher losses throughout.
    by_place = (losses + np.repeat([0, 5], 4)).reshape(256, 2, 4)
    counts = significance.split_counts(by_place, held_out.reshape(256, 2, 4), held_out.mean(1)[:, None])
    assert_valid(significance.fisher_test(significance.SplitCounts(*np.sum(counts, -1))))

    first, second = rng.random((2, 8)) ** rng.choice([1, 9])
    ours, partners, roles = (
        np.append(first, second),
        np.append(second, first),
        np.hstack([held_out, ~held_out]),
    )
    assert_valid(significance.symmetry_test(significance.paired_sums(ours, partners, roles)))
    assert_valid(significance.sign_test(significance.paired_sums(ours.round(), partners.round(), roles)))


@pytest.mark.slow
def test_pairs_are_used_though_one_run_has_lost_its_partner():
    """A loss that follows another row's bit is opposite within a pair, which would mislead Fisher's test."""
    design = gb.draw_design(0, pool_size=400, n=200, k1=1, k2=14)
    losses = np.roll(design.masks, 1, 2)[..., None].repeat(2, 3)
    twelve, thirteen = (
        gb.estimate(design.masks[:, :k2], gb.stored_losses(losses[:, :k2])).samples for k2 in (12, 13)
    )
    np.testing.assert_array_equal(thirteen.p_value, twelve.p_value)
    assert twelve.p_value.min() == pytest.approx(2**-6)


@pytest.mark.parametrize("runs", ["pairs", "independent", "members"])
def test_a_samples_information_is_about_its_losses_and_not_the_grid(runs):
    design, rng = (
        gb.draw_design(0, pool_size=40, n=20, k1=1, k2=40, antithetic=runs == "pairs"),
        np.random.default_rng(0),
    )
    given_runs, held_out = {"masks": design}, design.masks[..., None] != np.arange(2)
    is_memorised = design.indices[:, None] < 20
    if runs == "members":
        held_out, is_memorised = rng.random((40, 40)) < 0.25, np.arange(40) < 20
        given_runs = {"members": ~held_out}
    values = 2 + 4 * (held_out & is_memorised) + rng.normal(0, 0.3, held_out.shape)
    losses = gb.stored_losses(values, loss_range=(0, 50))
    grids = (2, 3) if runs == "pairs" else (2,)
    samples, *others = (gb.estimate(losses=losses, grid=grid, **given_runs).samples for grid in grids)
    assert samples.information[:20] == pytest.approx(np.log(2)) and samples.information[20:].mean() < 0.04
    assert samples.train_loss == pytest.approx(2, abs=0.3) and samples.test_loss[:20] == pytest.approx(
        6, abs=0.4
    )
    assert set(range(20)) <= set(samples.flagged().index) and len(samples.flagged()) <= 23
    for other in others:
        np.testing.assert_array_equal(other.information, samples.information)


def test_rounding_alone_is_no_evidence():
    test = np.random.default_rng(0).random((1, 40, 20), np.float32)[:, :1].repeat(40, 1)
    losses = gb.stored_losses(train=np.nextafter(test, 0), test=test)
    masks = gb.draw_design(0, pool_size=40, n=20, k1=1, k2=40).masks
    assert (gb.estimate(masks, losses, grid=2).samples.p_value == 1).all()


@pytest.mark.parametrize("antithetic", [True, False])
def test_pure_noise_is_seldom_flagged(antithetic):
    flagged = 0
    for seed in range(40):
        design = gb.draw_design(seed, pool_size=60, n=20, k1=1, k2=40, antithetic=antithetic)
        errors = np.random.default_rng(seed).random((1, 40, 20, 2)) < 0.4
        flagged += len(gb.estimate(design, gb.stored_losses(errors)).samples.flagged()) > 0
    assert flagged <= stats.binom.ppf(0.99, 40, 0.05)


def test_flipped_digits_are_flagged():
    pixels, clean = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    flipped = rng.random(len(clean)) < 0.1
    labels = (clean + flipped * rng.integers(1, 10, len(clean))) % 10
    design = gb.draw_design(0, pool_size=len(labels), n=250, k1=1, k2=40)
    rows = pixels[design.indices.ravel()]
    distances = (rows**2).sum(1) - 2 * rows @ rows.T
    trained = (design.masks[0, :, :, None] == np.arange(2)).reshape(40, 1, 500)
    predictions = labels[design.indices.ravel()][np.where(trained, distances, np.inf).argmin(-1)]
    report = gb.estimate(design, gb.tuple_losses("zero_one", predictions[None], labels[design.indices]))
    examined = report.samples.index[flipped[report.samples.index]]
    assert np.isin(examined, report.samples.flagged().index).mean() >= 0.95
    assert f"{len(report.samples.flagged())} of the 500 examined" in repr(report)
