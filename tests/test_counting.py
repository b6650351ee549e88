"""Every route to a report equals the plain implementation, and no bound falls below the gap."""

import itertools
import math
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from helpers import draw_masks, leaky_embeddings
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import genbound_jax as gb
from genbound_jax import devices
from genbound_jax.core.catalog import FURTHER
from genbound_jax.counting import packing, planning, stream, tuples
from genbound_jax.counting.means import Recipe
from genbound_jax.losses.thresholds import balanced_threshold, threshold_by_sorting

seeds = st.integers(0, 10**6)


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


def same(report, expected):
    assert plain.numbers(report) == pytest.approx(expected, abs=2e-6)


def random_losses(seed, masks, m):
    rng = np.random.default_rng(seed)
    shape = (*masks.shape, *masks.shape[-1:] * (m - 1))
    return [
        rng.random(shape) < rng.choice([0, 0.02, 0.3, 0.9, 1]) * rng.random(shape[2:]) ** rng.integers(2)
        for _ in range(2)
    ]


@pytest.mark.usefixtures("plug_in_only")
@pytest.mark.parametrize(
    ("m", "n", "k1", "k2"),
    [(1, 131, 2, 2), (2, 7, 2, 33), *slow((1, 3, 1, 300), (3, 5, 1, 300), (4, 5, 3, 2), (5, 5, 1, 33))],
)
@settings(max_examples=4)
@given(seeds)
def test_stored_losses_equal_the_plain_count(m, n, k1, k2, seed):
    masks = draw_masks(n, k1, k2, seed)
    train, test = random_losses(seed, masks, m)
    same(
        gb.estimate(masks, gb.stored_losses(train=train, test=test), tuples="all"),
        plain.report(masks, train, test),
    )


@pytest.mark.parametrize(("m", "n", "k2"), [(5, 5, 2), *slow((1, 9, 2), (2, 6, 34), (3, 4, 300), (4, 5, 6))])
@settings(max_examples=12)
@given(seeds)
def test_no_bound_is_below_the_gap_with_antithetic_masks(m, n, k2, seed):
    masks = draw_masks(n, 2, k2, seed)
    train, test = random_losses(seed, masks, m)
    options = {
        "pool": ("none", "supersamples", "all", "none", "none")[m - 1],
        "bounds": "all" if m < 4 else "core",
    }
    report = gb.estimate(
        masks, gb.stored_losses(train=train, test=test), tuples=50 if m == 4 else "all", **options
    )
    for name, bound in report.bounds.items():
        assert bound.gap >= report.gap and report.test_risk - 1e-9 <= bound.risk <= 1, name
        centre = bound.gap if bound.limit is None else bound.limit
        assert bound.interval is None or bound.interval[0] <= centre <= bound.interval[1]


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
@settings(max_examples=10)
@given(seeds)
def test_the_reference_estimator_needs_no_balance(seed):
    masks = np.random.default_rng(seed).random((1, 7, 5)) < 0.3
    train, test = random_losses(seed, masks, 1)
    report = gb.estimate(masks, gb.stored_losses(train=train, test=test), estimator="reference", bounds="all")
    assert min(bound.gap for bound in report.bounds.values()) >= report.gap


@pytest.mark.usefixtures("plug_in_only")
@pytest.mark.parametrize("pool", ["supersamples", "all"])
def test_pooling_and_a_given_list(pool):
    masks = draw_masks(6, 3, 10)
    train, test = np.random.default_rng(0).random((2, 3, 10, 6, 6)) < np.reshape([0.1, 0.4], (2, 1, 1, 1, 1))
    losses, chosen = gb.stored_losses(train=train, test=test), [(5, 0), (1, 2), (5, 0), (5, 3)]
    same(gb.estimate(masks, losses, pool=pool), plain.report(masks, train, test, pool))
    same(gb.estimate(masks, losses, pool=pool, tuples=chosen), plain.report(masks, train, test, pool, chosen))


@pytest.mark.usefixtures("plug_in_only")
@pytest.mark.parametrize(
    ("name", "m", "n", "k1", "k2"),
    [
        ("triplet", 3, 7, 2, 33),
        *slow(("pair", 2, 131, 1, 2), ("pair", 2, 5, 1, 300), ("quadruplet", 4, 7, 2, 2)),
        *slow(("npair", 4, 5, 1, 33), ("npair", 5, 6, 1, 2)),
    ],
)
def test_builtin_routes_equal_the_plain_losses(name, m, n, k1, k2, monkeypatch):
    masks = draw_masks(n, k1, k2)
    embeddings, labels, thresholds = leaky_embeddings(masks)
    embeddings[0, 1, 2, 0] = np.nan

    def loss(i, j, rows, columns):
        chosen = embeddings[i, j, rows, columns]
        return np.isnan(chosen).any() or plain.tuple_loss(
            name, chosen, labels[i, rows, columns], thresholds[i, j]
        )

    expected = plain.report(masks, *plain.dense_losses(loss, masks, m))
    losses = gb.tuple_losses(name, embeddings, labels, m=m, thresholds=thresholds)
    general = gb.estimate(masks, losses, tuples="all")
    monkeypatch.setattr(planning, "SHORTCUT_FROM", 0)
    shortcut = gb.estimate(masks, losses, tuples="all")
    for report in (general, shortcut):
        same(report, expected)
        assert (report.tuples, report.diverged_runs) == (math.perm(n, m), 1)
    np.testing.assert_allclose(shortcut.rows.information, general.rows.information, atol=1e-7)
    np.testing.assert_allclose(shortcut.rows.gap, general.rows.gap, atol=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
@pytest.mark.parametrize(("name", "m", "n"), [("pair", 2, 1030), ("triplet", 3, 131)])
def test_shortcuts_of_several_blocks_equal_a_function_of_one_tuple(name, m, n, monkeypatch):
    monkeypatch.setattr(planning, "SHORTCUT_FROM", 0)
    masks = draw_masks(n, 1, 2)
    embeddings, labels, _ = leaky_embeddings(masks)
    # Entries of one half and a threshold off their lattice leave rounding nothing to decide.
    embeddings = np.sign(embeddings) / 2

    def own(e, y):
        return (e[0] @ e[1] - (e[2:] @ e[0]).sum() >= 0.3) != ((y[0] == y[1]) & (y[2:] != y[0]).all())

    builtin = gb.estimate(masks, gb.tuple_losses(name, embeddings, labels, thresholds=0.3), tuples="all")
    general = gb.estimate(masks, gb.tuple_losses(own, embeddings, labels, m=m), tuples="all")
    same(builtin, plain.numbers(general))
    np.testing.assert_allclose(builtin.rows.information, general.rows.information, atol=1e-8)
    np.testing.assert_allclose(builtin.rows.gap, general.rows.gap, atol=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_ranking_and_retrieval_losses():
    masks, rng = draw_masks(5, 1, 6), np.random.default_rng(0)
    scores, labels, views = (
        rng.integers(4, size=(1, 6, 5, 2)),
        rng.integers(3, size=(5, 2)),
        rng.normal(size=(1, 6, 5, 2, 2, 3)),
    )

    def misordered(i, j, rows, columns):
        pairs = itertools.combinations(
            sorted(zip(labels[rows, columns], scores[i, j, rows, columns], strict=True)), 2
        )
        return np.mean([low[0] < high[0] and low[1] >= high[1] for low, high in pairs])

    def missed(i, j, rows, columns):
        unit = views[i, j, rows, columns] / np.linalg.norm(views[i, j, rows, columns], axis=-1, keepdims=True)
        return (unit[:, 1] @ unit[0, 0]).argmax() != 0

    same(
        gb.estimate(masks, gb.tuple_losses("auc", scores, labels)),
        plain.report(masks, *plain.dense_losses(misordered, masks, 2)),
    )
    same(
        gb.estimate(masks, gb.tuple_losses("retrieval", views, m=3)),
        plain.report(masks, *plain.dense_losses(missed, masks, 3)),
    )
    train, test = plain.dense_losses(misordered, masks, 4)
    listwise = gb.estimate(masks, gb.tuple_losses("listwise", scores, labels, m=4))
    same(listwise, plain.numbers(gb.estimate(masks, gb.stored_losses(train=train, test=test))))
    assert listwise.grid == 2 and "variance" not in listwise.bounds


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_clip_is_the_even_mixture_of_matched_and_unmatched_pairs():
    masks, views = draw_masks(6, 1, 8), np.random.default_rng(0).normal(size=(1, 8, 6, 2, 2, 3)) + 0.5
    unit = views / np.linalg.norm(views, axis=-1, keepdims=True)
    matched = gb.tuple_losses(lambda v: v[0, 0] @ v[0, 1] < 0.2, unit, m=1)
    unmatched = gb.tuple_losses(lambda v: v[0, 0] @ v[1, 1] >= 0.2, unit, m=2)
    clip = gb.estimate(masks, gb.tuple_losses("clip", views, thresholds=0.2))
    same(clip, plain.numbers(gb.estimate(masks, gb.mixture((0.5, matched), (0.5, unmatched)))))
    one, two, uneven = (
        gb.estimate(masks, each)
        for each in (matched, unmatched, gb.mixture((0.25, matched), (0.75, unmatched)))
    )
    assert uneven.information["pair"] == pytest.approx(
        0.25 * one.information["pair"] + 0.75 * two.information["pair"]
    )
    assert uneven.gap == pytest.approx(0.25 * one.gap + 0.75 * two.gap)
    assert gb.estimate(masks, gb.tuple_losses("clip", views, thresholds=1.0)).train_risk == 0.5
    separable = np.broadcast_to(np.eye(12).reshape(6, 2, 1, 12), (1, 8, 6, 2, 2, 12))
    assert gb.estimate(masks, gb.tuple_losses("clip", separable)).test_risk == 0


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_f_cmi_and_all_losses_equal_plain_information():
    masks, rng = draw_masks(4, 1, 12), np.random.default_rng(1)
    predictions, labels = rng.integers(3, size=(1, 12, 4, 2)), rng.integers(3, size=(4, 2))
    report = gb.estimate(masks, gb.tuple_losses("zero_one", predictions, labels), bounds="all")
    each = [plain.information(masks[0, :, row], list(map(tuple, predictions[0, :, row]))) for row in range(4)]
    assert report.bounds["f_cmi"].gap == pytest.approx(np.sqrt(2 * np.array(each)).mean())
    report = gb.estimate(masks, gb.tuple_losses(lambda p: p[0] < p[1], predictions, m=2), bounds="all")
    each = [
        plain.information(
            [(run[a], run[b]) for run in masks[0]],
            [tuple((run[a, :, None] < run[b]).ravel()) for run in predictions[0]],
        )
        for a, b in itertools.permutations(range(4), 2)
    ]
    assert report.bounds["all_losses"].gap == pytest.approx(np.sqrt(2 * np.array(each)).mean())


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_one_fractional_loss_outside_the_probe_is_found():
    masks = draw_masks(200, 1, 2)
    outputs = np.broadcast_to(np.arange(200)[:, None], (1, 2, 200, 2))
    report = gb.estimate(
        masks, gb.tuple_losses(lambda r: 0.5 * ((r[0] == 77) & (r[1] == 5)), outputs, m=2), tuples="all"
    )
    assert report.grid == 2 and report.train_risk == pytest.approx(0.5 / (200 * 199))
    with pytest.raises(ValueError, match="NaN"):
        gb.estimate(
            masks,
            gb.tuple_losses(lambda r: jnp.where((r[0] == 77) & (r[1] == 5), jnp.nan, 0), outputs, m=2),
            tuples="all",
        )


@pytest.mark.slow
def test_a_sample_is_within_its_stated_error_of_all_tuples():
    masks = draw_masks(30, 1, 20)
    losses = gb.tuple_losses("triplet", *leaky_embeddings(masks)[:2])
    full = gb.estimate(masks, losses, tuples="all")
    samples = [gb.estimate(masks, losses, tuples=1001, seed=seed) for seed in range(12)]
    assert samples[0].tuples == 1001 and samples[0].sampled and not full.sampled
    for name, bound in full.bounds.items():
        scores = [(each.bounds[name].gap - bound.gap) / each.bounds[name].sampling_error for each in samples]
        assert 0.3 < np.sqrt(np.mean(np.square(scores))) < 1.5, name


@pytest.mark.parametrize(("n", "m"), [(4, 4), (5, 2), (9, 3)])
def test_tuple_streams(n, m):
    everything = list(itertools.permutations(range(n), m))
    assert list(map(tuple, np.concatenate(list(tuples.all_tuples(n, m))))) == everything
    seen = Counter(
        map(tuple, np.concatenate(list(tuples.sample_tuples(np.random.default_rng(0), n, m, 20001))))
    )
    assert set(seen) == set(everything) and chisquare(list(seen.values())).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("k1", "grid"), [(1, 2), (1, 5), (3, 5), (1, 9)])
def test_every_compiled_term_equals_numpy_on_a_full_tile(k1, grid):
    """Compilers fuse sums differently at this size than in small tests, and one release did it wrongly."""
    recipe = Recipe("none", False, grid, FURTHER)
    shape = (jax.device_count(), 2, grid, grid, k1, 128, 32)
    counts = np.random.default_rng(grid).integers(1, 5, shape).astype(np.float32)
    compiled = devices.spread(lambda _, tile: recipe.apply(tile), None, counts)
    expected = jax.tree.leaves_with_path(recipe.apply(counts[0].astype(float)))
    for (name, values), ours in zip(expected, jax.tree.leaves(compiled), strict=True):
        np.testing.assert_allclose(ours[0], values, atol=1e-4, err_msg=str(name))


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_blocks_that_split_a_row_change_no_report(monkeypatch):
    masks = draw_masks(9, 2, 6)
    losses = gb.tuple_losses("triplet", *leaky_embeddings(masks)[:2])
    whole = gb.estimate(masks, losses, tuples="all")
    monkeypatch.setattr(tuples, "_BLOCK_TUPLES", 100)
    assert plain.numbers(gb.estimate(masks, losses, tuples="all")) == pytest.approx(
        plain.numbers(whole), abs=1e-6
    )
    blocks = list(tuples.sample_tuples(np.random.default_rng(0), 9, 3, 450))
    assert len(blocks) == 5 and np.array_equal(np.concatenate(blocks)[:, 0], np.repeat(np.arange(9), 50))


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only", "quick_compilation")
@settings(max_examples=5)
@given(seeds)
def test_numpy_and_the_devices_count_alike(seed):
    rng = np.random.default_rng(seed)
    m, n, k1, k2 = rng.integers([1, 4, 1, 1], [4, 12, 4, 20]).tolist()
    masks, labels = draw_masks(n, k1, 2 * k2, seed), rng.integers(3, size=(k1, n, 2))
    outputs = rng.normal(size=(*masks.shape, 2)) + (masks[..., None] != np.arange(2))
    loss = rng.choice([lambda x, _: x.sum() > 0, lambda x, _: x.mean()])
    where = rng.choice([None, lambda labels: labels[-1] > 0])
    losses = gb.tuple_losses(loss, outputs, labels, m=m, where=where, loss_range=(0, 1), clip=True)
    options = {"pool": rng.choice(["none", "supersamples", "all"]), "bounds": rng.choice(["core", "all"])}
    reports = [gb.estimate(masks, losses, **options)]
    with mock.patch.object(stream, "ON_HOST_UP_TO", 0):
        reports.append(gb.estimate(masks, losses, **options))
    assert plain.numbers(reports[0]) == pytest.approx(plain.numbers(reports[1]), abs=2e-6)
    assert reports[0].clipped == reports[1].clipped
    for figure in ("memorisation", "information", "p_value"):
        np.testing.assert_allclose(*(getattr(each.samples, figure) for each in reports), atol=1e-5)


@pytest.mark.usefixtures("plug_in_only")
def test_a_small_problem_compiles_nothing_and_one_late_fraction_puts_it_on_a_grid(monkeypatch):
    monkeypatch.setattr(devices, "spread", None)
    monkeypatch.setattr("genbound_jax.estimation.estimate.subset_size", lambda *_: 5)
    masks, (train, test) = draw_masks(30, 1, 4), np.zeros((2, 1, 4, 30, 30))
    test[0, 3, 29, 28] = 0.5
    report = gb.estimate(masks, gb.stored_losses(train=train, test=test), grid=3)
    assert report.grid == 3 and report.test_risk == pytest.approx(0.5 / (4 * 30 * 29))


@pytest.mark.parametrize("k2", [33, *slow([2], [32], [300])])
def test_packing(k2):
    bits = np.random.default_rng(k2).random((2, k2, 300)) < np.reshape([0.5, 1], (2, 1, 1))
    words = packing.pack(jnp.asarray(bits))
    np.testing.assert_array_equal(packing.pack(bits), words, strict=True)
    np.testing.assert_array_equal(packing.unpack(words, k2), bits)
    np.testing.assert_array_equal(packing.count_by_run(words, k2), bits.sum(-1))
    for width in (1, 20, 60, 150):
        lines = np.asarray(words).reshape(*words.shape[:2], -1, width)
        np.testing.assert_array_equal(packing.count_by_run(lines, k2), bits.reshape(2, k2, -1, width).sum(-1))


@pytest.mark.slow
@settings(max_examples=40)
@given(seeds)
def test_the_threshold_best_balances_the_error_rates(seed):
    rng = np.random.default_rng(seed)
    related, valid = np.arange(40) % 3 == 0, (rng.random(40) < 0.8) | (np.arange(40) < 2)
    scores = (rng.normal(size=40) + rng.choice([0, 1, 9]) * related).round(rng.integers(3)).astype(np.float32)
    threshold = float(balanced_threshold(scores, related, valid))
    assert threshold_by_sorting(scores[valid], related[valid]) == threshold
    kept, distinct = scores[valid], np.unique(scores[valid])

    def imbalance(value):
        return abs((kept[related[valid]] < value).mean() - (kept[~related[valid]] >= value).mean())

    middles = (distinct[1:] + distinct[:-1]) / 2
    assert abs(middles - threshold).min() < 1e-6
    assert imbalance(threshold) == pytest.approx(min(map(imbalance, middles)))


@pytest.mark.slow
def test_degenerate_thresholds_and_the_largest_count():
    scores, everything = np.linspace(-1, 1, 2**16, dtype=np.float32), np.ones(2**16, bool)
    assert balanced_threshold(scores, ~everything, everything) == np.inf
    assert balanced_threshold(scores, everything, everything) == -np.inf
    assert abs(balanced_threshold(scores, scores > 0, everything)) < 1e-6
    odd, traced = np.array([-np.inf, -0.0, 0, 1, 1 + 2**-23, np.inf], np.float32), jax.jit(balanced_threshold)
    for seed in range(500):
        rng = np.random.default_rng(seed)
        scores, related = rng.choice(odd, 4), rng.random(4) < 0.5
        assert threshold_by_sorting(scores, related) == traced(scores, related, everything[:4])


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_counterexample_a_threshold_refitted_on_the_held_out_half_hides_the_gap():
    masks, labels = draw_masks(8, 1, 4), np.repeat(np.arange(8) % 2, 2).reshape(8, 2)
    angles = labels * np.where(masks[..., None] == np.arange(2), 3.0, 0.1)
    losses = gb.tuple_losses("pair", np.stack([np.cos(angles), np.sin(angles)], -1), labels)
    report = gb.estimate(masks, losses)
    assert (report.train_risk, report.test_risk) == (0, pytest.approx(32 / 56))
    assert gb.estimate(1 - masks, losses).train_risk == 0
