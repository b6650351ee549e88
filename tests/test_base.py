"""Training sets of more than half of the pool: their designs, their runs, and their bounds."""

import copy
import itertools
import pickle

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import genbound_jax as gb
from genbound_jax.design import check_tuples_fit, prefix

pytestmark = pytest.mark.usefixtures("quick_compilation")
POSITIONS = np.arange(30.0)
TRIPLES = np.arange(30) // 3


def assert_sound(design, pool, n):
    """Each run trains on the base and on one sample of each row, and the deal is as even as can be."""
    indices, masks, base, train = map(np.asarray, (*design, design.base, design.train_indices))
    assert design.n == n and design.row_count == pool - n
    for supersample, mask in np.ndindex(masks.shape[:2]):
        chosen = indices[supersample, np.arange(pool - n), masks[supersample, mask]]
        assert sorted(train[supersample, mask]) == sorted([*chosen, *base[supersample]])
        assert sorted([*train[supersample, mask], *design.test_indices[supersample, mask]]) == [*range(pool)]
    for k1 in range(1, len(masks) + 1):
        assert np.ptp(np.bincount(indices[:k1].ravel(), minlength=pool)) <= 1


@settings(max_examples=40)
@given(st.integers(3, 60), st.integers(1, 7), st.data())
def test_runs_train_on_the_base_and_a_larger_design_extends_a_smaller(pool, k1, data):
    n = data.draw(st.integers(pool // 2 + 1, pool - 1))
    design = gb.draw_design(pool, pool_size=pool, n=n, k1=k1, k2=2)
    assert_sound(design, pool, n)
    larger = gb.draw_design(pool, pool_size=pool, n=n, k1=k1 + 2, k2=6)
    np.testing.assert_equal(prefix(larger, k1, 2)._asdict(), design._asdict())


def test_a_traced_design_is_dealt_in_the_same_way():
    draw = jax.jit(lambda seed: gb.functional.draw_design(seed, pool_size=23, n=0.85, k1=4, k2=2))
    assert_sound(jax.tree.map(np.asarray, draw(1)), 23, 19)


@pytest.mark.parametrize("pool", [10, 99, 100, 569, 1001])
def test_five_supersamples_examine_every_sample_at_a_share_of_nine_tenths(pool):
    design = gb.draw_design(0, pool_size=pool, n=0.9, k2=2)
    assert design.n == pool * 9 // 10 and len(np.unique(design.indices)) == pool


def test_a_design_up_to_half_is_that_of_earlier_releases():
    design = gb.draw_design(7, pool_size=9, n=0.5, k1=2, k2=2)
    assert design._asdict().keys() == {"indices", "masks"} and design.base.shape == (2, 0)
    assert design.indices.ravel().tolist() == [5, 4, 6, 1, 7, 0, 2, 3, 7, 4, 5, 0, 1, 6, 3, 8]
    assert design.masks[:, 0].ravel().tolist() == [1, 0, 0, 0, 1, 0, 1, 0]


def test_the_rows_stand_anywhere_in_the_training_set():
    design = gb.draw_design(0, pool_size=12, n=10, k1=600, k2=2, include=[5])
    assert (design.indices == 5).any((1, 2)).all()
    for of_rows in (design.indices[:, 0], np.full((600, 1), 5)):
        _, _, places = np.nonzero((design.train_indices[..., None] == of_rows[:, None, None]).any(-1))
        assert chisquare(np.bincount(places, minlength=10)).pvalue > 0.01


def test_the_base_is_made_of_whole_groups():
    design = gb.draw_design(0, pool_size=30, n=0.8, k1=3, k2=4, groups=TRIPLES)
    assert (design.n, design.row_count, design.train_indices.shape) == (8, 2, (3, 4, 24))
    for run in np.ndindex(3, 4):
        train, held_out = design.train_indices[run], design.test_indices[run]
        assert sorted([*train, *held_out]) == [*range(30)]
        assert not set(TRIPLES[train]) & set(TRIPLES[held_out])


def test_a_design_keeps_its_base_wherever_it_goes():
    design = gb.draw_design(0, pool_size=30, n=25, k1=2, k2=4)
    copies = [
        pickle.loads(pickle.dumps(design)),
        copy.deepcopy(design),
        design._replace(masks=design.masks),
        jax.jit(lambda each: each)(design),
    ]
    for each in copies:
        np.testing.assert_array_equal(each.train_indices, design.train_indices)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"n": 30}, "n of at most 29"),
        ({"n": 1.0}, "share between 0 and 1"),
        ({"n": 2.5}, "share between 0 and 1"),
        ({"n": float("nan")}, "share between 0 and 1"),
        ({"n": 0.01}, "less than one"),
        ({"include": range(7)}, "n of at most 26"),
    ],
)
def test_sizes_that_cannot_be_drawn(change, cause):
    with pytest.raises(ValueError, match=cause):
        gb.draw_design(0, **{"pool_size": 30, "n": 0.9} | change)


def test_too_few_rows_for_a_tuple_are_told_an_n_that_does():
    with pytest.raises(ValueError, match="n of at most 25"):
        check_tuples_fit(gb.draw_design(0, pool_size=30, n=0.9), 5)
    check_tuples_fit(gb.draw_design(0, pool_size=30, n=25), 5)
    with pytest.raises(ValueError, match="at least 32 samples"):
        check_tuples_fit(gb.draw_design(0, pool_size=30, n=0.9), 16)


def test_a_base_that_does_not_fit_its_rows_is_refused():
    design = gb.draw_design(0, pool_size=30, n=25, k1=2, k2=2)
    broken = {
        "for each of its 1 supersamples": design._replace(indices=design.indices[:1], masks=design.masks[:1]),
        "must arrange its 3 rows": design._replace(
            indices=design.indices[:, :3], masks=design.masks[..., :3]
        ),
        "and in its base": design._replace(indices=design.indices[::-1]),
    }
    for cause, each in broken.items():
        with pytest.raises(ValueError, match=cause):
            gb.sweep(0, lambda key, x: x.sum(), lambda state, x: x, POSITIONS, each)


def _seen(sweep, design, **options):
    """What each run was given to train on, to hold out and to predict on."""
    fit, predict = lambda key, *halves: halves, lambda halves, samples: samples
    return sweep(0, fit, predict, POSITIONS, design, held_out=True, summarize=lambda each: each, **options)


def _seen_in_epochs(design, **options):
    def sweep(key, init, predict, *data_and_design, **options):
        train_epoch = lambda key, state, *halves: halves  # noqa: E731
        return gb.sweep_epochs(key, init, train_epoch, predict, *data_and_design, epochs=[1], **options)[1]

    return _seen(sweep, design, **options)


ROUTES = {
    "jax": lambda design, out: _seen(gb.sweep, design, out=out),
    "python": lambda design, out: _seen(gb.sweep, design, jit=False, out=out),
    "jax epochs": lambda design, out: _seen_in_epochs(design),
    "python epochs": lambda design, out: _seen_in_epochs(design, jit=False),
    "functional": lambda design, out: jax.jit(lambda each: _seen(gb.functional.sweep, each))(design),
}


@pytest.mark.parametrize("groups", [None, TRIPLES], ids=["samples", "groups"])
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_trains_on_what_the_design_says(route, groups, tmp_path):
    design = gb.draw_design(0, pool_size=30, n=0.8, k1=2, k2=2, groups=groups)
    with joblib.parallel_config(n_jobs=1):
        measured, (train, held_out) = ROUTES[route](design, tmp_path)
    np.testing.assert_array_equal(train, design.train_indices)
    np.testing.assert_array_equal(held_out, design.test_indices)
    np.testing.assert_array_equal(measured[:, 1], design.indices)


def test_a_stored_run_is_not_reused_after_a_sample_of_the_base_has_changed(tmp_path):
    design = gb.draw_design(0, pool_size=30, n=25, k1=1, k2=2)
    learner = lambda key, x: x.sum(), lambda total, x: x + total
    gb.sweep(0, *learner, POSITIONS, design, out=tmp_path)
    with pytest.raises(ValueError, match="other data"):
        gb.sweep(0, *learner, POSITIONS + (design.base[0, 0] == POSITIONS), design, out=tmp_path)


def test_jobs_train_on_the_base(genbound, tmp_path):
    genbound("design", "--pool-size", 30, "--n", 0.8, "--k1", 2, "--k2", 2, "--out", tmp_path)
    design = gb.draw_design(0, pool_size=30, n=24, k1=2, k2=2)
    for job, train in zip(gb.load_jobs(tmp_path), design.train_indices.reshape(4, 24), strict=True):
        np.testing.assert_array_equal(job.train_indices, train)
        job.save(losses=~np.isin(job.indices, train))
    genbound("estimate", tmp_path, "--out", tmp_path)
    (report,) = gb.load_reports(tmp_path)
    assert (report.n, report.row_count, report.gap) == (24, 6, 1)


def test_sglds_information_is_shared_among_all_n_samples():
    def loss(w, x):
        return ((w - x) ** 2).mean() / 2

    def fit(key, train, held_out):
        optimizer = gb.sgld(0.1, noise_std=0.01, key=key)
        tracking = gb.gradient_samples(loss, 0.0, train, held_out)
        update, state = optimizer.update(jax.grad(loss)(0.0, train), optimizer.init(0.0), 0.0, **tracking)
        return optax.apply_updates(jnp.zeros(()), update), state

    x = np.random.default_rng(0).normal(size=100)
    learner = fit, lambda state, samples: samples > state[0]
    (report,) = gb.study(0, {"sgld": learner}, x, labels=x > 0, loss="zero_one", k1=2, k2=4)
    nats = report.sgld["valid"]["mean"]
    assert report.bounds["sgld_square_root"].gap == pytest.approx(np.sqrt(nats / (2 * 90)))


@pytest.mark.parametrize("m", [1, 2])
def test_an_enumerated_learner_with_a_base_has_its_exact_gap_and_bounds(m):
    """Samples are fair bits, and three train: two of the rows and one of the base. Their order matters."""
    rng = np.random.default_rng(m)
    hypothesis_of = rng.permutation(8).reshape(2, 2, 2) % 5
    loss_table = rng.integers(2, size=(5, 2**m))
    problem = {"m": m, "mu": [0.5, 0.5], "loss_table": loss_table}

    # One supersample for each pool of five bits and each order of the training set, with all four masks.
    cases = list(itertools.product(itertools.product(range(2), repeat=5), itertools.permutations(range(3))))
    pools, orders = map(np.array, zip(*cases, strict=True))
    positions = np.arange(pools.size).reshape(pools.shape)
    design = gb.draw_design(0, pool_size=5, n=3, k1=len(cases), k2=4)._replace(
        indices=positions[:, :4].reshape(-1, 2, 2),
        masks=np.tile([[0, 0], [1, 1], [0, 1], [1, 0]], (len(cases), 1, 1)),
        base=positions[:, 4:],
        order=orders,
    )
    outputs = gb.sweep(
        0,
        lambda key, bits: jnp.asarray(hypothesis_of)[tuple(bits)],
        lambda hypothesis, bits: jnp.stack([jnp.full_like(bits, hypothesis), bits], 1),
        pools.ravel(),
        design,
    )
    by_hypothesis = jnp.asarray(loss_table).reshape(5, *[2] * m)
    losses = gb.tuple_losses(lambda out: by_hypothesis[out[0, 0], *out[:, 1]] == 1, outputs, m=m)
    report = gb.estimate(design, losses, tuples="all")

    # The risks are those of the learner on three samples.
    whole = gb.solve_exact(problem | {"n": 3, "algorithm_table": np.eye(5)[hypothesis_of.ravel()]})
    assert report.n == 3 and abs(whole["gap"]) > 0.01
    assert (report.train_risk, report.test_risk) == pytest.approx((whole["train_risk"], whole["test_risk"]))

    # The informations are those of a learner of two samples, given the base and the order.
    parts = []
    for base, order in itertools.product(range(2), itertools.permutations(range(3))):
        trained = [np.array([*rows, base])[list(order)] for rows in itertools.product(range(2), repeat=2)]
        algorithm = np.eye(5)[hypothesis_of[tuple(np.transpose(trained))]]
        parts.append(gb.solve_exact(problem | {"n": 2, "algorithm_table": algorithm}))
    exact = {
        kind: np.mean([each[f"conditional_{kind}"] for part in parts for each in part["tuples"]])
        for kind in ("difference", "pair", "minus", "plus", "least")
    }
    exact_bounds = {
        "square_root": np.mean([part["bounds"]["conditional_square_root"]["gap"] for part in parts]),
        "binary_kl": gb.bounds.binary_kl(whole["train_risk"], exact["pair"]),
        "fast_rate": gb.bounds.fast_rate(whole["train_risk"], exact.pop("least")),
    }
    assert report.information == pytest.approx(exact, abs=1e-6)
    assert {name: report.bounds[name].gap for name in exact_bounds} == pytest.approx(exact_bounds, abs=1e-5)
    assert all(bound.gap >= whole["gap"] for bound in report.bounds.values())
