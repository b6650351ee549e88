"""Each sample's losses and tests: beside SciPy and plain loops, on noise, and on flipped labels."""

import itertools

import numpy as np
import plain
import pytest
import runs_by_hand
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_digits

import genbound_jax as gb
from genbound_jax.counting import planning, source
from genbound_jax.membership import run_losses, significance
from genbound_jax.report.per_sample import Samples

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


def rank_among_rows(design, by_sample):
    """Each sample's z with its own mask bits, ranked among all samples' z with those of each other row."""
    z = {}
    for index, places in by_sample.items():
        where = np.argwhere(design.indices == index)
        changes = np.nan_to_num(np.concatenate([means[::2] - means[1::2] for _, means in places]))
        for shift in range(N):
            roles = np.concatenate([design.masks[i, ::2, (row + shift) % N] ^ c for i, row, c in where])
            z[index, shift] = changes @ (2.0 * roles - 1) / max(np.sqrt(changes @ changes), 1e-30)
    null = np.abs([value for (_, shift), value in z.items() if shift])
    ranks = {i: (1 + (null >= z[i, 0] - 1e-6).sum()) / (1 + 2 * len(null)) for i in by_sample}
    return {i: rank if z[i, 0] > 1e-6 else 1 for i, rank in ranks.items()}


def test_errors_get_the_sign_test_or_without_pairs_fishers():
    rng = np.random.default_rng(0)
    train, test = rng.random((2, K1, K2, N)) < np.reshape([0.2, 0.6], (2, 1, 1, 1))
    samples = gb.estimate(drawn(), gb.stored_losses(train=train, test=test)).samples
    expected = losses_by_run(drawn(), train, test)
    ranks = rank_among_rows(drawn(), expected)
    for index, row in samples.to_frame().iterrows():
        d = pair_differences(expected[index])
        roles, means = np.concatenate(expected[index], 1)
        own = stats.binom.sf((d > 0).sum() - 1, (d != 0).sum(), 0.5)
        assert row.p_value == pytest.approx(max(own, ranks[index]))
        assert [row.train_loss, row.test_loss] == pytest.approx([means[roles == r].mean() for r in (0, 1)])

    members = rng.random((24, 30)) < 0.7
    errors = rng.random(members.shape) < np.where(members, 0.1, 0.5)
    samples = gb.estimate(members=members, losses=gb.stored_losses(errors)).samples
    for index, p_value in zip(samples.index, samples.p_value, strict=True):
        inside, wrong = members[:, index], errors[:, index]
        table = [[(role & loss).sum() for loss in (~wrong, wrong)] for role in (inside, ~inside)]
        assert p_value == pytest.approx(stats.fisher_exact(table, "greater").pvalue)
    assert samples.q_value == pytest.approx(stats.false_discovery_control(samples.p_value))


@pytest.mark.slow
def test_a_mixture_with_valid_pairs_equals_plain_loops(monkeypatch):
    monkeypatch.setattr(run_losses, "_BLOCK_LOSSES", 100)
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
    partners_gap = (pairs[1][valid[1] > 0].sum() - pairs[0][valid[0] > 0].sum()) / valid.sum()
    mixed = {
        i: [
            (r, np.where(np.isnan(b), a, 0.25 * a + 0.75 * (b - r * partners_gap)))
            for (r, a), (_, b) in zip(one[i], two[i], strict=True)
        ]
        for i in samples.index
    }
    ranks = rank_among_rows(design, mixed)
    for index, p_value in zip(samples.index, samples.p_value, strict=True):
        own = tail_bound(pair_differences(mixed[index]))
        assert p_value == pytest.approx(max(own, ranks[index]), rel=1e-4)
    assert samples.test_loss - samples.train_loss == pytest.approx(samples.memorisation)
    assert samples.train_loss.mean() == pytest.approx(1 + 2 * (0.25 * 0.5 + 0.75 * 0.25), abs=0.03)


@pytest.mark.slow
def test_a_pass_that_stays_on_the_devices_gives_the_same_tests_and_leakage(monkeypatch):
    design, rng = drawn(), np.random.default_rng(2)
    losses = gb.tuple_losses("pair", rng.normal(size=(K1, K2, N, 2, 3)), rng.integers(2, size=(N, 2)))
    streamed = gb.estimate(design, losses)
    monkeypatch.setattr(planning, "SHORTCUT_FROM", 0)
    resident = gb.estimate(design, losses)
    assert resident.samples.p_value == pytest.approx(streamed.samples.p_value, rel=1e-5)
    assert resident.leakage == streamed.leakage and streamed.samples.p_value.min() < 0.5


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_the_leakage_of_a_pass_on_the_devices_comes_from_all_its_tuples(monkeypatch):
    """Each sample's loss in a run is then known exactly, whatever few tuples the tests take."""
    monkeypatch.setattr(source, "RESIDENT_FROM", 0)
    monkeypatch.setattr(run_losses, "_MOST_A_ROW", 16)
    design, rng = gb.draw_design(0, pool_size=1200, n=600, k1=1, k2=4), np.random.default_rng(0)
    trained = design.masks[..., None] == np.arange(2)
    outputs = rng.integers(8, size=trained.shape) + ~trained
    found = gb.estimate(design, gb.tuple_losses(lambda x: x[0] + x[1] > 7, outputs, m=2), tuples="all")
    means = np.zeros(outputs.shape)
    for role in (trained, ~trained):
        half = outputs[role].reshape(4, 600)
        errors = (half[:, :, None] + half[:, None] > 7).sum(-1) - (2 * half > 7)
        means[role] = errors.ravel() / 599
    expected = runs_by_hand.leakage(design.masks, means, m=2)
    assert found.leakage.auc == pytest.approx(expected.auc) and expected.auc > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("m", [2, 3])
def test_a_sample_is_tested_with_the_partners_of_both_halves(m):
    design, rng = gb.draw_design(0, pool_size=12, n=6, k1=1, k2=K2), np.random.default_rng(m)
    outputs, labels = rng.random((1, K2, 6, 2), np.float32), rng.integers(2, size=(6, 2))
    outputs[design.masks[..., None] == np.arange(2)] /= 2

    def loss(values, _):
        return values[0] * values[-1]

    def is_valid(labels):
        return labels[0] == labels[1]

    losses = gb.tuple_losses(loss, outputs, labels, m=m, where=is_valid, loss_range=(0, 1))
    samples = gb.estimate(design, losses, grid=2).samples
    expected = np.zeros((1, K2, 6, 2))
    for run, row, column in np.ndindex(K2, 6, 2):
        found = []
        for rest, half in itertools.product(itertools.permutations({*range(6)} - {row}, m - 1), (0, 1)):
            place = [row, *rest], [column, *design.masks[0, run, list(rest)] ^ half]
            found += [loss(outputs[0, run][place], None)] * int(is_valid(labels[place]))
        expected[0, run, row, column] = np.mean(found)
    by_hand = runs_by_hand.flags(design.masks, expected).p_value[design.indices.ravel().argsort()]
    assert samples.p_value == pytest.approx(by_hand, rel=1e-4) and by_hand.min() < 0.1


@pytest.mark.parametrize("stored", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_ignored_sample_is_not_blamed_for_its_partners(stored):
    design, rng = gb.draw_design(0, pool_size=120, n=60, k1=1, k2=8), np.random.default_rng(0)
    trained = design.masks[..., None] == np.arange(2)
    outputs = 0.4 - 0.3 * (trained & (design.indices < 60)[:, None]) + 0.05 * rng.random(trained.shape)
    if stored:
        halves = [outputs[role].reshape(1, 8, 60) for role in (trained, ~trained)]
        train, test = (half[..., None] + half[..., None, :] for half in halves)
        losses = gb.stored_losses(train=train, test=test)
    else:
        losses = gb.tuple_losses(lambda pair: pair.sum(), outputs, m=2, loss_range=(0, 1))
    samples = gb.estimate(design, losses, grid=2).samples
    assert samples.memorisation[60:].min() > 0.1
    assert set(range(60)) <= set(samples.flagged().index) and len(samples.flagged()) <= 70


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
    by_role = np.where(held_out, first, second), np.where(held_out, second, first)
    assert_valid(significance.symmetry_test(significance.paired_sums(*by_role)))
    assert_valid(significance.sign_test(significance.paired_sums(*np.round(by_role))))


@given(st.lists(st.integers(-4, 9), max_size=60))
def test_the_mirrors_q_values_equal_their_definition(values):
    w = np.array(values, float)
    shares = {t: (1 + (w <= -t).sum()) / (w >= t).sum() for t in np.arange(0.5, w.max(initial=0) + 0.1, 0.5)}
    expected = [min([1, *(share for t, share in shares.items() if t <= own)]) for own in w]
    assert significance.mirror(w) == pytest.approx(expected)


@pytest.mark.parametrize("design", runs_by_hand.DESIGNS)
@pytest.mark.parametrize("k2", [8, 64])
def test_few_of_the_flagged_samples_are_false(design, k2):
    """The losses are skewed, fall with a run's size, and move with the other samples that it trained on."""
    false_shares, found = [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        masks, held_out = runs_by_hand.drawn(design, rng, k2, 300)
        planted = rng.random(held_out.shape[2:]) < 0.3
        influence = rng.standard_t(2, planted.shape) * (rng.random(planted.shape) < 0.2)
        model = (influence * ~held_out).mean((2, 3), keepdims=True)
        noise = 0.001 * rng.exponential(size=held_out.shape) ** 2
        losses = rng.normal(size=planted.shape) * model + held_out.mean((2, 3), keepdims=True) + noise
        flagged = runs_by_hand.flags(masks, losses + planted * held_out).q_value <= 0.05
        has_both_roles = (held_out.any(1) & ~held_out.all(1)).ravel()
        flagged = flagged if "members" in design else flagged[has_both_roles]
        is_ignored = ((influence == 0) & ~planted).ravel()[has_both_roles]
        false_shares.append(flagged[is_ignored].sum() / max(flagged.sum(), 1))
        found.append(flagged[planted.ravel()[has_both_roles]].mean())
    assert np.mean(false_shares) <= 0.05 + 2 * stats.sem(false_shares)
    assert np.mean(found) > (0.5 if design == "unequal members" else 0.9)


def test_the_method_follows_the_design_and_says_how_many_runs_would_do():
    def flags(k2, n):
        masks, held_out = runs_by_hand.drawn("antithetic", np.random.default_rng(0), k2, n)
        one_memorised = np.zeros(held_out.shape)
        one_memorised[..., 0, 0] = held_out[..., 0, 0]
        return runs_by_hand.flags(masks, one_memorised)

    for n in (6, 12, 200):
        needed = flags(4, n).runs_needed
        too_few, enough = flags(needed - 2, n), flags(needed, n)
        assert (too_few.method, too_few.runs_needed, too_few.q_value.min()) == ("mirror", needed, 1)
        assert (enough.method, enough.runs_needed) == ("tests", None)
        assert np.flatnonzero(enough.q_value <= 0.05).tolist() == [0]


def test_an_included_sample_is_flagged_alone_though_the_others_have_few_runs():
    design = gb.draw_design(0, pool_size=2000, n=20, k1=5, k2=8, include=[7])
    errors = (design.indices == 7)[:, None] & (design.masks[..., None] != np.arange(2))
    samples = gb.estimate(design, gb.stored_losses(errors)).samples
    assert (samples.method, samples.flagged().index.tolist()) == ("mirror", [7])


def test_the_size_of_a_run_is_not_taken_for_memorisation():
    rng = np.random.default_rng(0)
    share = rng.uniform(0.1, 0.9, (64, 1))
    members = rng.random((64, 300)) < share
    planted = np.arange(300) < 40
    losses = (
        0.6 - share * rng.uniform(0, 0.5, 300) + 0.02 * rng.random(members.shape) + 0.3 * planted * ~members
    )
    report = gb.estimate(members=members, losses=gb.stored_losses(losses), grid=2)
    assert report.samples.memorisation[40:].mean() == pytest.approx(0, abs=0.005)
    assert report.samples.memorisation[:40].mean() == pytest.approx(0.3, abs=0.01)
    assert len(report.samples.flagged()) <= 46 and planted[report.samples.flagged().index].sum() >= 36
    (note,) = (note for note in report.notes if note.kind == "run_sizes")
    assert note.is_serious and f"{report.samples.memorisation.mean():.3g}" in note


@pytest.mark.slow
def test_a_sample_needs_valid_tuples_in_only_some_parts_of_a_mixture():
    design, labels = gb.draw_design(0, pool_size=60, n=30, k1=1, k2=8), np.arange(60) % 3
    trained = design.masks[..., None] == np.arange(2)
    logits = np.random.default_rng(0).normal(size=(*trained.shape, 3))
    logits += 9 * trained[..., None] * np.eye(3)[labels[design.indices]][:, None]
    report = gb.estimate(design, gb.tuple_losses("auc_error", logits, labels[design.indices]))
    assert len(report.samples) == 60 and len(report.samples.flagged()) >= 50 and report.leakage.auc > 0.9
    assert report.samples.memorisation.mean() == pytest.approx(report.gap, abs=0.05)


def test_descriptions_follow_their_samples_and_stay_text():
    text = "<b>two\nlines\x1b[2J" + "!" * 100
    samples = Samples([4, 7], [0.1, 0.9], [0.0, 0.5], [8, 8], descriptions={"7": text})
    top = samples.most_memorised(1)
    assert top.to_frame().description.to_dict() == {7: text} and samples.to_frame().description.isna()[4]
    assert (
        len(repr(top).splitlines()) == 3
        and "\x1b" not in repr(top)
        and "&lt;b&gt;two lines" in top._repr_html_()
    )


def test_summaries_lead_with_what_stands_out():
    def samples(memorisation, q_value, **method):
        count = len(memorisation)
        columns = np.arange(count), memorisation, np.zeros(count), np.full(count, 8)
        return Samples(*columns, q_value=np.full(count, q_value), **method)

    secrets = samples([*np.linspace(0.1, 0.5, 97), 3, 4, 3.5], 0.01, method="mirror", runs_needed=28)
    assert secrets.summary().startswith("The 3 most memorised samples have a memorisation of 3 to 4")
    assert secrets.flagged(at_least=3.5).index.tolist() == [98, 99] and len(secrets.flagged()) == 100
    assert not len(secrets.flagged(0.001, at_least=3.5))
    with pytest.raises(ValueError, match="at_least"):
        secrets.flagged(at_least=np.nan)
    for count in (10, 100):
        text = samples(np.linspace(0, 1, count), 1, method="mirror", runs_needed=28).summary()
        assert "could have been flagged" in text and "28 runs" in text and "None of" not in text
    assert "None of the 100" in samples(np.linspace(0, 1, 100), 1, method="tests").summary()


@pytest.mark.slow
def test_pairs_are_used_though_one_run_has_lost_its_partner():
    """A loss that follows another row's bit is opposite within a pair, which would mislead Fisher's test."""
    design = gb.draw_design(0, pool_size=400, n=200, k1=1, k2=14)
    losses = np.roll(design.masks, 1, 2)[..., None].repeat(2, 3)
    twelve, thirteen = (
        gb.estimate(design.masks[:, :k2], gb.stored_losses(losses[:, :k2])).samples for k2 in (12, 13)
    )
    np.testing.assert_array_equal(thirteen.p_value, twelve.p_value)
    assert twelve.p_value.min() >= 2**-6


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
    assert f"{len(report.samples.flagged())} of the 500 examined" in report.samples.summary()
