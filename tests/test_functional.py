"""The traced route: equal to the eager one, and at home inside JAX's transformations."""

import collections
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, draw_masks, leaky_embeddings
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec
from scipy import stats

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("quick_compilation", "plug_in_only")
MASKS = draw_masks(12, 2, 8)
EMBEDDINGS, LABELS, _ = leaky_embeddings(MASKS)
EMBEDDINGS = EMBEDDINGS.astype(np.float32)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4)).astype(np.float32)
Y = (X[:, :3] + RNG.normal(size=(60, 3))).argmax(1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def soft_margin(outputs, labels):
    return jax.nn.sigmoid(outputs[0] @ outputs[1] * jnp.where(labels[0] == labels[1], -1, 1))


def views(embeddings):
    return embeddings.reshape(*embeddings.shape[:4], 2, 2)


def same_numbers(traced, report):
    assert traced.bounds.keys() <= report.bounds.keys() and "fast_rate" in traced.bounds
    risks = [report.train_risk, report.test_risk, report.gap]
    np.testing.assert_allclose(traced[:3], risks, atol=1e-6)
    assert traced.information == pytest.approx(dict(report.information), abs=2e-6)
    for name, bound in traced.bounds.items():
        np.testing.assert_allclose(bound, [report.bounds[name].gap, report.bounds[name].risk], atol=1e-5)


def fit(key, train, rate):
    gradient = jax.grad(lambda weights: gb.objectives.cross_entropy(train[0] @ weights, train[1]))
    start = jax.random.normal(key, (4, 3)) / 4
    return jax.lax.fori_loop(0, 5, lambda _, weights: weights - rate * gradient(weights), start)


def experiment(route, design, rate, seed, loss="triplet", m=3):
    outputs = route.sweep(
        seed, lambda key, train: fit(key, train, rate), lambda w, samples: samples[0] @ w, (X, Y), design
    )
    labels = jnp.asarray(Y)[design.indices]
    return route.estimate(design.masks, gb.tuple_losses(loss, outputs, labels, m=m), tuples="all")


def draw(seed):
    return gb.functional.draw_design(seed, pool_size=60, n=12, k1=2, k2=8)


def from_masks_to_bounds(rate, seed, loss="triplet", m=3):
    return experiment(gb.functional, draw(seed), rate, seed, loss, m)


@pytest.mark.parametrize(("loss", "m"), [("zero_one", 1), ("pair", 2), ("triplet", 3), ("quadruplet", 4)])
@pytest.mark.slow
def test_a_grid_of_experiments_compiles_once_and_equals_the_eager_route(loss, m):
    grid = jax.jit(jax.vmap(lambda rate, seed: from_masks_to_bounds(rate, seed, loss, m)))
    with compilations() as programs:
        grid(np.float32([0.0, 0.1]), np.array([1, 2]))
        results = grid(np.float32([0.5, 2.0]), np.array([3, 4]))
    assert len(programs) == 1 and np.ptp(results.information["pair"]) > 0
    report = experiment(gb, jax.tree.map(np.asarray, draw(4)), 2.0, 4, loss, m)
    same_numbers(jax.tree.map(lambda values: values[1], results), report)
    assert results.bounds.keys() == report.bounds.keys()


SOME_TUPLES = np.array(list(itertools.permutations(range(12), 3)))[::7]
CASES = {
    "auc": (lambda e: gb.tuple_losses("auc", e[..., 0], LABELS), {"pool": "all"}),
    "listwise": (lambda e: gb.tuple_losses("listwise", e[..., 0], LABELS, m=3), {"tuples": SOME_TUPLES}),
    "npair": (lambda e: gb.tuple_losses("npair", e, LABELS, m=4), {"estimator": "reference"}),
    "clip": (lambda e: gb.tuple_losses("clip", views(e)), {"pool": "supersamples"}),
    "retrieval": (lambda e: gb.tuple_losses("retrieval", views(e), m=3), {}),
    "a function": (lambda e: gb.tuple_losses(soft_margin, e, LABELS, m=2), {"bounds": "all", "grid": 3}),
    "stored by role": (
        lambda e: gb.stored_losses(
            train=e[..., 0, :1] > e[..., None, :, 0, 1], test=e[..., 1, :1] > e[..., None, :, 1, 1]
        ),
        {"custom_bounds": {"mine": lambda tables: tables.difference.l1}},
    ),
    "a mixture": (
        lambda e: gb.mixture(
            (0.25, gb.stored_losses(e[..., 0], loss_range=(0, 1), clip=True)),
            (0.75, gb.tuple_losses("triplet", e, LABELS)),
        ),
        {"tuples": SOME_TUPLES},
    ),
}


@pytest.mark.parametrize("name", [name if name == "auc" else slow(name) for name in CASES])
def test_every_kind_of_loss_equals_the_eager_route(name):
    losses, options = CASES[name]
    traced = jax.jit(lambda masks, e: gb.functional.estimate(masks, losses(e), **options))(MASKS, EMBEDDINGS)
    same_numbers(traced, gb.estimate(MASKS, losses(EMBEDDINGS), **options))


@pytest.mark.slow
def test_what_the_eager_route_refuses_is_nan():
    @jax.jit
    @jax.vmap
    def result(scale, labels):
        stored = gb.stored_losses(scale * jnp.ones((2, 8, 12, 2)))
        ranked = gb.tuple_losses("auc", EMBEDDINGS[..., 0], labels)
        return gb.functional.estimate(MASKS, gb.mixture((0.5, stored), (0.5, ranked)))

    results = result(np.array([1, 2, np.nan, 1]), np.stack([LABELS] * 3 + [0 * LABELS]))
    for values in jax.tree.leaves(results):
        assert np.isnan(values).tolist() == [False, True, True, True]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_an_eager_function_under_a_trace_names_this_module(transform):
    calls = [
        lambda x: gb.estimate(MASKS, gb.stored_losses(x * jnp.ones((2, 8, 12, 2)))),
        lambda x: gb.sweep(0, lambda key, train: x, jnp.add, X, gb.draw_design(0, pool_size=60, n=5)),
        lambda x: gb.draw_design(x.astype(int), pool_size=60, n=5),
    ]
    for call in calls[:2] if transform is jax.grad else calls:
        with pytest.raises(ValueError, match=r"gb\.functional\."):
            transform(call)(jnp.ones(1) if transform is jax.vmap else 1.0)


def finite_difference(function, point, index, step=1e-6):
    moved = [function(*np.add(point, sign * step * np.eye(len(point))[index])) for sign in (1, -1)]
    return (moved[0] - moved[1]) / (2 * step)


FORMULAS = [
    name for name in gb.bounds.__all__ if "table" not in name.lower() and name not in ("Bound", "Joint")
]


@pytest.mark.parametrize("name", FORMULAS)
def test_gradients_of_the_formulas_equal_finite_differences(name):
    formula = getattr(gb.bounds, name)
    count = sum(each.default is each.empty for each in inspect.signature(formula).parameters.values())
    points = np.array([[0.1, 0.05, 0.03], [0.02, 0.0002, 0.2], [0.4, 0.17, 0.001]])[:, :count]
    with jax.enable_x64():
        gradients = jax.jit(jax.vmap(jax.grad(lambda point: formula(*point))))(points)
    expected = [
        [finite_difference(formula, point, index, 1e-7) for index in range(count)] for point in points
    ]
    np.testing.assert_allclose(gradients, expected, rtol=1e-4, atol=1e-6)


def test_gradients_are_finite_at_zero_and_zero_where_a_bound_is_vacuous():
    for formula in (gb.bounds.fast_rate, gb.bounds.binary_kl):
        slopes = jax.jit(jax.vmap(jax.grad(formula, (0, 1))))(np.array([0, 0, 0.1]), np.array([0, 0.1, 0]))
        assert np.isfinite(slopes).all()
    assert jax.grad(gb.bounds.binary_kl, 1)(0.3, 0.69) == 0


@pytest.mark.slow
def test_the_gradient_of_every_bound_reaches_a_loss():
    def gaps(scale):
        losses = gb.tuple_losses(soft_margin, scale * EMBEDDINGS.astype(float), LABELS, m=2)
        result = gb.functional.estimate(MASKS, losses, bounds="all", grid=2)
        return jnp.stack([result.gap, *(bound.gap for bound in result.bounds.values())])

    with jax.enable_x64():
        expected = np.asarray(finite_difference(jax.jit(gaps), [0.7], 0))
        weights = np.random.default_rng(0).uniform(1, 2, len(expected)) / expected
        np.testing.assert_allclose(
            jax.jit(jax.grad(lambda scale: weights @ gaps(scale)))(0.7), weights @ expected, rtol=1e-4
        )
    assert len(expected) > 15 and (abs(expected) > 1e-3).all()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow
def test_the_pipeline_lowers_for_accelerators(platform):
    export = jax.export.export(jax.jit(jax.vmap(from_masks_to_bounds)), platforms=[platform])
    exported = export(np.ones(2, np.float32), np.arange(2))
    assert exported.platforms == (platform,) and "callback" not in exported.mlir_module()


@pytest.mark.slow
def test_seeds_spread_over_devices():
    seeds, split = np.arange(jax.device_count()), PartitionSpec("seeds")
    gaps = jax.vmap(lambda seed: from_masks_to_bounds(1.0, seed, "pair", 2).bounds["fast_rate"].gap)
    spread = jax.shard_map(gaps, mesh=Mesh(jax.devices(), ["seeds"]), in_specs=split, out_specs=split)
    np.testing.assert_allclose(jax.jit(spread)(seeds), jax.jit(gaps)(seeds), rtol=1e-5)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_tuples():
    def temporary_bytes(n):
        def gap(masks, scores):
            losses = gb.tuple_losses(lambda three: three[0] > three[1] + three[2], scores, m=3)
            return gb.functional.estimate(masks, losses).bounds["fast_rate"].gap

        compiled = jax.jit(gap).lower(np.zeros((8, n), bool), np.zeros((8, n, 2))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(400) < 1.5 * temporary_bytes(40)  # For a thousand times the tuples.


def test_traced_designs_are_disjoint_balanced_and_extend():
    design = jax.tree.map(np.asarray, draw(0))
    assert all(len(np.unique(supersample)) == 24 for supersample in design.indices)
    assert (design.masks[:, ::2] != design.masks[:, 1::2]).all()
    assert len(np.unique(design.masks.reshape(16, -1), axis=0)) == 16
    larger = gb.functional.draw_design(0, pool_size=60, n=12, k1=3, k2=10)
    np.testing.assert_array_equal(larger.indices[:2], design.indices)
    np.testing.assert_array_equal(larger.masks[:2, :8], design.masks)


def test_sampled_tuples_are_distinct_rows_and_uniform():
    tuples = jax.jit(lambda key: gb.functional.sample_tuples(key, n=5, m=3, count=12_000))(jax.random.key(0))
    counts = collections.Counter(map(tuple, tuples.tolist()))
    assert counts.keys() == set(itertools.permutations(range(5), 3))
    assert stats.chisquare(list(counts.values()), ddof=4).pvalue > 0.001


TRACED_INFORMATION = jax.jit(gb.functional.mutual_information)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(-2, 2), st.sampled_from([0.5, 7.0, 1e9])), min_size=12, max_size=12))
def test_mutual_information_equals_its_definition(pairs):
    def entropy(values):
        return stats.entropy(list(collections.Counter(values).values()))

    x, y = map(np.array, zip(*pairs, strict=True))
    expected = entropy(x) + entropy(y) - entropy(pairs)
    assert gb.functional.mutual_information(x, y) == pytest.approx(expected, abs=1e-12)
    assert TRACED_INFORMATION(x, y) == pytest.approx(expected, abs=1e-6)


def test_tables_and_joints_pass_through_jit_and_vmap():
    s, train, test = RNG.integers(2, size=(3, 5, 20))
    tables = jax.jit(jax.vmap(gb.bounds.count_tables))(s, train, test)
    expected = gb.bounds.count_tables(s.T, train.T, test.T)
    np.testing.assert_array_equal(tables.counts, expected.counts)
    joints = jax.jit(jax.vmap(lambda each: each.difference))(tables)
    np.testing.assert_allclose(joints.wasserstein, expected.difference.wasserstein, atol=1e-6)
