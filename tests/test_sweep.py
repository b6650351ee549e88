import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import genbound_jax as gb
from genbound_jax import devices, objectives
from genbound_jax.tasks.anchors import draw_tuples

pytestmark = pytest.mark.usefixtures("quick_compilation", "plug_in_only")
DATA = np.random.default_rng(0).normal(size=40).astype(np.float32)
DESIGN = gb.draw_design(0, pool_size=40, n=7, k1=3, k2=5, antithetic=False)


def fit(key, train):
    return train.mean() + jax.random.normal(key)


def predict(state, samples):
    return samples - state


def test_designs():
    design = gb.draw_design(jax.random.key(3), pool_size=50, n=20, k1=2, k2=6)
    larger = gb.draw_design(3, pool_size=50, n=20, k1=3, k2=10)
    assert (design.masks[:, ::2] + design.masks[:, 1::2] == 1).all()
    assert (larger.masks[:2, :6] == design.masks).all() and (larger.indices[:2] == design.indices).all()
    assert all(len(np.unique(each)) == 40 for each in design.indices)
    assert (design.train_indices[1, 2] == design.indices[1, np.arange(20), design.masks[1, 2]]).all()
    assert (design.test_indices[:, 0] == design.train_indices[:, 1]).all()
    independent = gb.draw_design(0, pool_size=4000, n=2000, k1=1, k2=5, antithetic=False).masks[0]
    assert abs(np.corrcoef(independent) - np.eye(5)).max() < 0.08 and abs(independent.mean() - 0.5) < 0.02
    data, drawn = gb.sample_design(
        0, lambda key, count: {"x": jax.random.normal(key, (count,))}, n=4, k1=3, k2=2
    )
    assert len(np.unique(data["x"][drawn.indices])) == 24


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pool_size": 7}, "n of at most 6"),
        ({"k2": 1}, "at least 2 runs"),
        ({"k2": 5}, "even"),
        ({"n": 0}, "n must"),
        ({"k2": 10**9}, "k2 must"),
        ({"k1": 2.0}, "k1 must"),
    ],
)
def test_bad_designs(change, cause):
    with pytest.raises(ValueError, match=cause):
        gb.draw_design(0, **{"pool_size": 40, "n": 7, "k1": 1, "k2": 4} | change)


@pytest.mark.parametrize("chunk_size", [None, 1, 4])
def test_a_sweep_equals_a_loop_whatever_the_chunks(chunk_size):
    key = jax.random.key(5)
    outputs = gb.sweep(key, fit, predict, DATA, DESIGN, chunk_size=chunk_size)
    for i, j in np.ndindex(3, 5):
        state = fit(jax.random.fold_in(jax.random.fold_in(key, i), j), DATA[DESIGN.train_indices[i, j]])
        np.testing.assert_allclose(outputs[i, j], DATA[DESIGN.indices[i]] - state, atol=1e-6)


def test_outputs_at_chosen_epochs_with_the_held_out_half():
    def train_epoch(key, state, train, held_out):
        return state + jnp.array([train.sum(), held_out.sum(), jax.random.normal(key)])

    def stages(epochs):
        options = {"epochs": epochs, "held_out": True, "summarize": lambda state: state}
        return gb.sweep_epochs(
            0,
            lambda *_: jnp.zeros(3),
            train_epoch,
            lambda state, x: {"y": x * state[0]},
            DATA,
            DESIGN,
            **options,
        )

    results = stages([0, 2, 5])
    for epoch, (outputs, summary) in results.items():
        np.testing.assert_allclose(summary[..., 0], epoch * DATA[DESIGN.train_indices].sum(-1), atol=1e-5)
        np.testing.assert_allclose(summary[..., 1], epoch * DATA[DESIGN.test_indices].sum(-1), atol=1e-5)
        assert outputs["y"].shape == (3, 5, 7, 2)
    np.testing.assert_array_equal(stages([5])[5][1], results[5][1])


def test_an_argmax_does_not_hide_divergence():
    with pytest.warns(RuntimeWarning, match="15 of 15 runs diverged"):
        outputs = gb.sweep(
            0,
            lambda key, x: jnp.full(2, jnp.nan),
            lambda state, x: (x[:, None] * state).argmax(1),
            DATA,
            DESIGN,
        )
    report = gb.estimate(DESIGN.masks, gb.tuple_losses("zero_one", outputs, np.zeros((7, 2), int)))
    assert (report.train_risk, report.diverged_runs) == (1, 15)


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes."),
        jax.errors.JaxRuntimeError("UNKNOWN: CUDNN_STATUS_ALLOC_FAILED"),
        ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer."),
    ],
    ids=["XLA", "cuDNN", "the fast path"],
)
def test_running_out_of_memory_halves_the_chunk(monkeypatch, error):
    expected, spread, room = gb.sweep(0, fit, predict, DATA, DESIGN), devices.spread_at_once, [2]

    def cramped(function, shared, batches):
        if batches[0].run.shape[2] > room[0]:
            raise error
        return spread(function, shared, batches)

    monkeypatch.setattr(devices, "spread_at_once", cramped)
    with pytest.warns(RuntimeWarning, match="Out of memory"):
        np.testing.assert_allclose(gb.sweep(0, fit, predict, DATA, DESIGN), expected, atol=1e-6)
    room[0] = 0
    with pytest.raises(MemoryError, match="One run"):
        gb.sweep(0, fit, predict, DATA, DESIGN, chunk_size=1)


@pytest.mark.parametrize(
    ("data", "predictor", "cause"),
    [
        (DATA[:20], predict, "pool_size=20"),
        ((DATA, DATA[:39]), predict, "equally many"),
        (np.arange(40) * 2**32, predict, "32 bits"),
        (DATA, lambda state, x: state, "one output"),
    ],
)
def test_bad_sweeps(data, predictor, cause):
    with pytest.raises(ValueError, match=cause):
        gb.sweep(0, fit, predictor, data, DESIGN)


@pytest.mark.parametrize("m", [2, 4])
def test_anchors_get_positives_and_negatives_among_the_real_rows(m):
    labels = np.array([2, 0, 2, 1, 0, 2, 1, 1, 1, 1])
    rows = np.asarray(draw_tuples(jax.random.uniform(jax.random.key(0), (500, 2, m)), jnp.asarray(labels), 7))
    same = labels[rows[..., 1:]] == labels[rows[..., :1]]
    assert (same == ([[True], [False]] if m == 2 else [True, False, False])).all()
    assert all(set(rows[..., place].ravel()) == set(range(7)) for place in range(m))


OBJECTIVES = {
    "cross_entropy": lambda a, b, c: objectives.cross_entropy(a, jnp.zeros(len(a), int)),
    "contrastive": lambda a, b, c: objectives.contrastive(a, b, jnp.arange(len(a)) % 2 == 0, margin=3),
    "triplet": objectives.triplet,
    "quadruplet": lambda a, b, c: objectives.quadruplet(a, b, b, c),
    "npair": lambda a, b, c: objectives.npair(a, b, jnp.stack([c, 2 * c], 1)),
    "supervised_contrastive": lambda a, b, c: objectives.supervised_contrastive(a, jnp.arange(len(a))),
    "nt_xent": lambda a, b, c: objectives.nt_xent(a, b),
    "info_nce": lambda a, b, c: objectives.info_nce(a, b),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_objectives_are_finite_at_zero_distance_and_with_no_positive(name):
    function = jax.jit(jax.value_and_grad(OBJECTIVES[name], (0, 1, 2)))
    for size in (1, 4):
        for value in (0.0, 1.0, 1e4):
            assert all(
                np.isfinite(leaf).all()
                for leaf in jax.tree.leaves(function(*[jnp.full((size, 3), value)] * 3))
            )


def test_objectives_equal_their_formulas():
    a, b, c = np.random.default_rng(0).normal(size=(3, 4, 3)).astype(np.float32)

    def d(x, y):
        return np.linalg.norm(x - y, axis=1)

    def picks(logits):
        return np.mean(np.log(np.exp(logits).sum(1)) - np.diag(logits))

    cosines = (a / d(a, 0)[:, None]) @ (b / d(b, 0)[:, None]).T
    expected = {
        "cross_entropy": np.mean(np.log(np.exp(a).sum(1)) - a[:, 0]),
        "contrastive": np.where([1, 0, 1, 0], d(a, b), np.maximum(3 - d(a, b), 0)).mean(),
        "triplet": np.maximum(d(a, b) - d(a, c) + 0.5, 0).mean(),
        "quadruplet": np.maximum(d(a, b) - d(b, c) + 0.5, 0).mean(),
        "npair": np.log(1 + np.exp(d(a, b) - d(a, c)) + np.exp(d(a, b) - d(a, 2 * c))).mean(),
        "supervised_contrastive": 0,
        "nt_xent": float(optax.losses.ntxent(jnp.vstack([a, b]), jnp.tile(jnp.arange(4), 2), 0.5)),
        "info_nce": (picks(cosines / 0.07) + picks(cosines.T / 0.07)) / 2,
    }
    assert {name: float(each(a, b, c)) for name, each in OBJECTIVES.items()} == pytest.approx(
        expected, rel=1e-5
    )
    similar = np.exp((a / d(a, 0)[:, None]) @ (a / d(a, 0)[:, None]).T / 0.5)
    by_hand = [
        -np.log(similar[i, j] / (similar[i].sum() - similar[i, i]))
        for i in range(3)
        for j in range(3)
        if i != j
    ]
    assert objectives.supervised_contrastive(a, jnp.array([0, 0, 0, 1]), temperature=0.5) == pytest.approx(
        np.mean(by_hand), rel=1e-5
    )


def test_counterexample_the_printed_npair_sign_rewards_the_wrong_order():
    anchor, near, far = jnp.zeros((1, 1)), jnp.full((1, 1), 0.1), jnp.full((1, 1), 2.0)
    right, as_printed = objectives.npair(anchor, near, far[None]), objectives.npair(anchor, far, near[None])
    assert right < np.log(2) < as_printed
