"""Risks over valid tuples, and the losses that metric learning and retrieval report."""

import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from helpers import ROOT, draw_masks, finish, start
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

MASKS = draw_masks(6, 2, 4)
RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=(2, 6, 2))
VIEWS = np.eye(3)[LABELS][:, None, :, :, None] + RNG.normal(size=(2, 4, 6, 2, 2, 3))
EMBEDDINGS = VIEWS[..., 0, :]
DISTANCES = {
    "cosine": lambda a, b: 1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b),
    "euclidean": lambda a, b: np.linalg.norm(a - b),
    "dot": lambda a, b: -a @ b,
}


def is_triplet(y):
    return (y[0] == y[1]) & (y[0] != y[2])


def expected(loss, where, outputs, m, pool="none"):
    losses = plain.dense_losses(lambda i, j, r, c: loss(outputs[i, j, r, c], LABELS[i, r, c]), MASKS, m)
    valid = plain.dense_losses(lambda i, j, r, c: where(LABELS[i, r, c]), MASKS, m)
    return pytest.approx(plain.valid_report(MASKS, losses, valid, pool), abs=1e-5)


def numbers(*loss, **options):
    return plain.numbers(gb.estimate(MASKS, gb.tuple_losses(*loss, **options)))


@pytest.mark.parametrize(("distance", "margin"), [("cosine", 0.0), ("euclidean", 0.3), ("dot", 0.5)])
def test_the_order_of_triplets(distance, margin):
    d = DISTANCES[distance]
    truth = expected(lambda e, y: d(e[0], e[1]) + margin >= d(e[0], e[2]), is_triplet, EMBEDDINGS, 3)
    # Far from the origin, float32 could not tell these vectors apart.
    moved = EMBEDDINGS + (1e9 if distance == "euclidean" else 0)
    assert numbers("triplet_order", moved, LABELS, distance=distance, margin=margin) == truth


@pytest.mark.slow
def test_the_order_of_quadruplets():
    d = DISTANCES["euclidean"]
    truth = expected(
        lambda e, y: d(e[0], e[1]) + 0.2 >= d(e[2], e[3]),
        lambda y: y[0] == y[1] and len({y[0], y[2], y[3]}) == 3,
        EMBEDDINGS,
        4,
    )
    assert numbers("quadruplet_order", EMBEDDINGS, LABELS, distance="euclidean", margin=0.2) == truth


@pytest.mark.parametrize(("m", "k"), [(4, 1), (None, 2)])
def test_recall_by_label(m, k):
    def missed(e, y):
        nearest = np.argsort([DISTANCES["cosine"](e[0], other) for other in e[1:]])[:k]
        return y[0] not in y[1:][nearest]

    truth = expected(missed, lambda y: y[0] in y[1:], EMBEDDINGS, m or 6)
    assert numbers("recall_error", EMBEDDINGS, LABELS, m=m, k=k) == truth


@pytest.mark.slow
def test_recall_and_info_nce_of_two_views():
    def missed(v, y):
        return 0 not in np.argsort([DISTANCES["dot"](v[0, 0], other) for other in v[:, 1]])[:2]

    assert numbers("retrieval", VIEWS, m=4, k=2, distance="dot") == expected(missed, lambda y: True, VIEWS, 4)

    def info_nce(i, j, rows, columns):
        v = VIEWS[i, j, rows, columns]
        logits = np.array([1 - DISTANCES["cosine"](v[0, 0], other) for other in v[:, 1]]) / 0.5
        return logsumexp(logits) - logits[0]

    train, test = plain.dense_losses(info_nce, MASKS, 3)
    report = gb.estimate(MASKS, gb.tuple_losses("info_nce", VIEWS, m=3, temperature=0.5), grid=2)
    assert report.loss_range == pytest.approx((np.log(1 + 2 * np.exp(-4)), np.log(1 + 2 * np.exp(4))))
    stored = gb.estimate(
        MASKS, gb.stored_losses(train=train, test=test, loss_range=report.loss_range), grid=2
    )
    assert plain.numbers(report) == pytest.approx(plain.numbers(stored), abs=1e-4)
    assert report.loss == "info_nce(temperature=0.5)"


@pytest.mark.slow
def test_a_thresholded_loss_by_distance_on_both_routes(monkeypatch):
    d = DISTANCES["euclidean"]
    truth = expected(lambda e, y: (d(e[0], e[1]) <= 2) != (y[0] == y[1]), lambda y: True, EMBEDDINGS, 2)
    assert numbers("pair", EMBEDDINGS, LABELS, distance="euclidean", thresholds=-2) == truth
    monkeypatch.setattr("genbound_jax.counting.planning.SHORTCUT_FROM", 0)
    assert numbers("pair", EMBEDDINGS, LABELS, distance="euclidean", thresholds=-2) == truth


def test_a_constant_embedding_is_always_wrong_and_a_tiny_one_refused():
    with pytest.raises(ValueError, match="Rescale"):
        numbers("triplet_order", 1e-25 * EMBEDDINGS, LABELS, distance="euclidean")
    report = gb.estimate(MASKS, gb.tuple_losses("triplet_order", np.ones_like(EMBEDDINGS), LABELS))
    assert (report.train_risk, report.test_risk) == pytest.approx((1, 1))


@pytest.mark.slow
def test_auc_error_is_one_less_that_of_scikit_learn():
    roc_auc_score = pytest.importorskip("sklearn.metrics").roc_auc_score
    labels = np.array(["no", "yes"])[np.arange(6) // 4].repeat(2).reshape(6, 2)
    # Ties, and probabilities too small to show in their complement.
    second = np.array([[0.5, 1e-20], [0.9, 1e-30], [0.2, 0.6], [0.5, 0.1], [0.5, 1e-25], [0.7, 0.6]])
    # Each run has the first column of these where its mask says that it trained.
    by_run = np.where(MASKS[..., None] == 1, second[:, ::-1], second)
    report = gb.estimate(MASKS, gb.tuple_losses("auc_error", np.stack([1 - by_run, by_run], -1), labels))
    assert report.train_risk == pytest.approx(1 - roc_auc_score(labels[:, 0], second[:, 0]))
    assert report.test_risk == pytest.approx(1 - roc_auc_score(labels[:, 1], second[:, 1]))


def far_apart(e, y):
    """NaN where the labels differ, which must never reach a result."""
    return jnp.where(y[0] == y[1], e[0] @ e[1] < 0.5, jnp.nan)


def same(y):
    return y[0] == y[1]


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["none", "all"])
def test_a_loss_of_ones_own_over_valid_pairs(pool):
    truth = expected(lambda e, y: e[0] @ e[1] < 0.5, same, EMBEDDINGS, 2, pool)
    report = gb.estimate(MASKS, gb.tuple_losses(far_apart, EMBEDDINGS, LABELS, m=2, where=same), pool=pool)
    assert plain.numbers(report) == truth
    assert report.rows.gap.sum() == pytest.approx(report.gap)


@pytest.mark.slow
def test_traced_mixtures_divide_each_part_by_its_own_share():
    def mixed(embeddings, labels):
        whole = gb.tuple_losses(lambda e: e[0, 0] > 0, embeddings, m=1)
        return gb.mixture((0.75, gb.tuple_losses("triplet_order", embeddings, labels)), (0.25, whole))

    eager = gb.estimate(MASKS, mixed(EMBEDDINGS, LABELS))
    triplets = numbers("triplet_order", EMBEDDINGS, LABELS)["test_risk"]
    assert eager.test_risk == pytest.approx(
        0.75 * triplets + 0.25 * (EMBEDDINGS[..., 0] > 0)[MASKS[..., None] != np.arange(2)].mean()
    )
    traced = jax.jit(lambda labels: gb.functional.estimate(MASKS, mixed(EMBEDDINGS, labels)))
    assert plain.numbers(traced(LABELS)) == pytest.approx(plain.numbers(eager), abs=1e-5)
    assert np.isnan(traced(0 * LABELS).gap)


@pytest.mark.slow
@settings(max_examples=3)
@given(st.integers(0, 10**6))
def test_no_bound_is_below_the_true_gap_of_an_enumerated_problem(seed):
    """Every supersample of n = 2 from three equally likely samples, and every mask. A table learns."""
    rng = np.random.default_rng(seed)
    label, pairs = np.array([0, 0, 1]), list(itertools.product(range(3), repeat=2))
    table = rng.random((3, 3, 3, 3)) < rng.random()  # By the training set, then by the pair.
    for a, b in pairs:
        table[a, b, [a, b], [b, a]] &= rng.random() < 0.3
    valid = [(a, b) for a, b in pairs if label[a] != label[b]]
    train_risk = np.mean([table[a, b, [a, b], [b, a]].mean() for a, b in valid])
    test_risk = np.mean([table[:, :, a, b].mean() for a, b in valid])

    z = np.array(list(itertools.product(range(3), repeat=4))).reshape(-1, 2, 2)
    masks = np.broadcast_to(list(itertools.product((0, 1), repeat=2)), (81, 4, 2))
    train, test = plain.dense_losses(
        lambda i, j, r, c: table[(*z[i, [0, 1], masks[i, j]], *z[i, r, c])], masks, 2
    )
    losses = gb.stored_losses(train=train, test=test, labels=label[z], where=lambda y: y[0] != y[1])
    report = gb.estimate(masks, losses, bounds="all")
    assert (report.train_risk, report.test_risk) == pytest.approx((train_risk, test_risk))
    assert min(bound.gap for bound in report.bounds.values()) >= test_risk - train_risk - 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("plug_in_only", [None], ids=["with limits"])
def test_a_sample_of_rare_valid_tuples_is_within_its_error():
    masks, rng = draw_masks(120, 1, 16), np.random.default_rng(1)
    labels = rng.integers(40, size=(120, 2))
    hard = rng.random((120, 120)) ** 2
    train, test = rng.random((2, 1, 16, 120, 120)) < np.reshape([0.2, 1], (2, 1, 1, 1, 1)) * hard
    losses = gb.stored_losses(train=train, test=test, labels=labels, where=same)
    full = gb.estimate(masks, losses, tuples="all")
    samples = [gb.estimate(masks, losses, tuples=100, seed=seed) for seed in range(10)]
    assert all(80 < each.tuples * each.valid_share < 125 for each in samples)
    for name, bound in full.bounds.items():
        assert bound.floor < bound.gap and bound.interval[0] <= bound.limit <= bound.interval[1]
        scores = [(each.bounds[name].gap - bound.gap) / each.bounds[name].sampling_error for each in samples]
        assert 0.3 < np.sqrt(np.mean(np.square(scores))) < 1.5, name
    # Floors and limits are those of the loss that is 0 on other tuples, over the valid share.
    halves = [labels[np.arange(120), masks ^ role] for role in (0, 1)]
    train, test = (
        loss & (y[..., None] == y[..., None, :]) for loss, y in zip((train, test), halves, strict=True)
    )
    for pool in ("none", "all"):
        ours = gb.estimate(masks, losses, pool=pool).bounds["square_root"]
        zeroed = gb.estimate(masks, gb.stored_losses(train=train, test=test), pool=pool).bounds["square_root"]
        assert ours.gap * full.valid_share == pytest.approx(zeroed.gap, rel=1e-5)
        assert ours.limit * full.valid_share == pytest.approx(zeroed.limit, rel=0.1)
        assert pool == "all" or ours.floor * full.valid_share == pytest.approx(zeroed.floor, rel=0.1)


def test_a_changed_condition_is_seen():
    wanted = [0]
    losses = gb.stored_losses(EMBEDDINGS[..., 0] > 0, labels=LABELS, where=lambda y: y[0] == wanted[0])
    for wanted[0] in range(2):
        assert gb.estimate(MASKS, losses).valid_share == pytest.approx((wanted[0] == LABELS).mean())


@pytest.mark.parametrize(
    ("where", "labels", "cause"),
    [
        (lambda y: y[0] > 5, LABELS, "None of the tuples"),
        (lambda y: y[0] == y[2], LABELS, "asks for more"),
        (lambda y: y[0] == y[1] and y[0] > 0, LABELS, "in place of and"),
        (lambda y: len(set(y)) == 1, LABELS, "in place of and"),
        (lambda y: y == y[0], LABELS, "one boolean"),
        (lambda y: y[0] != "b", np.array(["a", "b", "c"])[LABELS], "names their values"),
        (same, None, "Give `labels`"),
        (LABELS == 0, LABELS, "must be a function"),
    ],
)
def test_bad_conditions(where, labels, cause):
    with pytest.raises(ValueError, match=cause):
        gb.estimate(MASKS, gb.tuple_losses(lambda e: e[0, 0] > 0, EMBEDDINGS, labels, m=2, where=where))


def test_options_on_the_command(genbound, tmp_path):
    path = tmp_path / "runs.npz"
    np.savez(path, masks=MASKS, embeddings=EMBEDDINGS, labels=LABELS)
    flags = ("--loss", "triplet_order", "--distance", "dot", "--margin", 0.5)
    report = gb.Report.from_dict(json.loads(genbound("estimate", path, *flags, "--json").out))
    assert report == gb.estimate(
        MASKS, gb.tuple_losses("triplet_order", EMBEDDINGS, LABELS, distance="dot", margin=0.5)
    )
    for flags, cause in [
        (("--margin", 1), "pair loss has no --margin"),
        (("--loss", "triplet_order", "--margin", "nan"), "--margin must be"),
        (("--loss", "recall_error", "--k", 5), "needs 7 distinct rows"),
    ]:
        assert cause in genbound("estimate", path, *flags, status=2).err
    refused = genbound("run", "synthetic", "--m", 2, "--k", 2, "--out", tmp_path / "run", status=2)
    assert "has no --k" in refused.err and not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.data
def test_the_example_on_pretrained_embeddings(real_data):
    pytest.importorskip("transformers")
    captions = real_data / "data" / "coco_captions" / "captions.jsonl"
    out, _ = finish(
        start(
            ROOT / "examples" / "retrieval_head.py",
            captions,
            module=None,
            env={"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        )
    )
    trained, held_out = map(float, re.findall(r"([\d.]+)% (?:trained on|held out)", out))
    assert "retrieval(k=5)" in out and trained > held_out > 80  # Chance is 5.
