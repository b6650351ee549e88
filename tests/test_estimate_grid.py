"""A grid that the user's own `vmap` trained gives the reports of a study, and SGLD's bounds in pure JAX."""

import copy
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import compilations, leaky_embeddings

import genbound_jax as gb
from genbound_jax.langevin.information import SGLDInformation

pytestmark = pytest.mark.usefixtures("quick_compilation")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 6)).astype(np.float32)
Y = (X[:, 0] + RNG.normal(size=40) > 0).astype(int)
DESIGN = gb.draw_design(0, pool_size=40, n=28, k1=2, k2=8)  # It has a base.
LABELS = Y[DESIGN.indices]
LOSSES = RNG.integers(2, size=(2, 3, *DESIGN.masks.shape, 2))
PARAMS = {"depth": ["low", "high"], "rate": jnp.array([0.1, 0.2, 0.4])}


def fit(key, train, held_out, noise):
    def loss(w, batch):
        return optax.sigmoid_binary_cross_entropy(batch[0] @ w, batch[1]).mean()

    optimizer, w = gb.sgld(2.0, noise_std=noise, key=key), jnp.zeros(6)
    samples = gb.gradient_samples(loss, w, train, held_out)
    return optimizer.update(jax.grad(loss)(w, train), optimizer.init(w), w, **samples)


def predict(state, samples):
    return samples[0] @ state[0] > 0


def sweep(noise):
    learner = functools.partial(fit, noise=noise)
    return gb.functional.sweep(
        0, learner, predict, (X, Y), DESIGN, held_out=True, summarize=gb.sgld_information
    )


def roughly(value):
    return pytest.approx(value, rel=1e-5) if isinstance(value, float) else value


@pytest.mark.slow
def test_vmap_gives_the_reports_of_the_same_study():
    params = {"noise": [0.25, 1.0]}
    studied = gb.study(0, {"sgld": (fit, predict)}, (X, Y), loss="zero_one", n=28, k1=2, k2=8, params=params)
    outputs, information = jax.jit(jax.vmap(sweep))(jnp.array(params["noise"]))
    reports = gb.estimate_grid(
        DESIGN, gb.tuple_losses("zero_one", outputs, LABELS), params=params, name="sgld"
    )
    reports = gb.with_sgld_bounds(reports, information)
    assert isinstance(reports, gb.Reports) and reports[0].bounds["fast_rate"].interval
    for ours, theirs in zip(reports, studied, strict=True):
        assert ours.to_dict() == jax.tree.map(roughly, theirs.to_dict())
    assert str(gb.compare(*reports)) == str(gb.compare(*studied))


def test_a_grid_knows_its_data_unless_that_is_in_doubt(plug_in_only):
    design = gb.draw_design(0, pool_size=40, n=8, k1=1, k2=2)

    def losses(x, y):
        outputs = gb.functional.sweep(0, lambda key, train: 0.0, lambda _, rows: rows[1], (x, y), design)
        return gb.tuple_losses("zero_one", outputs[None], y[design.indices])

    def digest(losses):
        return gb.estimate_grid(design, losses, params={"rate": [1]})[0].data_digest

    first, relabelled = losses(X, Y), losses(X, 1 - Y)
    assert len({digest(first), digest(relabelled)} - {None}) == 2
    assert digest(losses(-X, Y)) is None


def test_each_point_has_the_report_of_its_own_losses(plug_in_only):
    def mixed(losses):
        by_role = gb.stored_losses(train=losses[..., 0], test=losses[..., 1])
        return gb.mixture(
            (0.25, by_role), (0.75, gb.tuple_losses("zero_one", {"predictions": losses}, LABELS))
        )

    reports = gb.estimate_grid(copy.deepcopy(DESIGN), mixed(LOSSES), params=PARAMS, pool="all")
    settings = [{"depth": depth, "rate": rate} for depth in ("low", "high") for rate in (0.1, 0.2, 0.4)]
    for report, params, losses in zip(reports, settings, itertools.chain(*LOSSES), strict=True):
        assert report == gb.estimate(DESIGN, mixed(losses), params=params, pool="all")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["function", "thresholds", "one threshold"])
def test_further_points_compile_nothing(kind):
    embeddings, labels, thresholds = zip(
        *[leaky_embeddings(DESIGN.masks, seed) for seed in range(4)], strict=True
    )
    embeddings, thresholds = jnp.array(np.stack(embeddings)), np.stack(thresholds)

    def losses(outputs, thresholds):
        if kind == "function":
            return gb.tuple_losses(lambda pair: jax.nn.sigmoid(pair[0] @ pair[1]), outputs, m=2)
        return gb.tuple_losses(
            "pair", outputs, labels[0], thresholds=thresholds if kind == "thresholds" else 0.5
        )

    last = gb.estimate(DESIGN, losses(embeddings[3], thresholds[3]), params={"seed": 3})
    with compilations() as programs:
        reports = gb.estimate_grid(
            copy.deepcopy(DESIGN), losses(embeddings, thresholds), params={"seed": range(4)}
        )
    assert not programs and reports[3] == last and reports[2].gap != last.gap


@pytest.mark.parametrize(
    ("losses", "params", "cause"),
    [
        (LOSSES, dict(reversed(PARAMS.items())), "rate has 3 values and axis 0 has 2"),
        (LOSSES, {"depth": [1, 2]}, "(?s)losses has shape.*This was at {'depth': 1}"),
        (LOSSES[0, 0], {"depth": [1, 2]}, "losses has shape"),
        (LOSSES[0], {"rate": [1, 1, 2]}, "read differently"),
        (LOSSES[0], {"n": [1, 2, 3]}, "cannot be called"),
        (LOSSES[0], [1, 2, 3], "must be a dict"),
        (LOSSES[0, :2] + np.arange(2).reshape(2, 1, 1, 1, 1), {"rate": [1, 2]}, "(?s)range.*{'rate': 2}"),
    ],
)
def test_a_grid_that_does_not_fit_is_refused(plug_in_only, losses, params, cause):
    with pytest.raises(ValueError, match=cause):
        gb.estimate_grid(DESIGN, gb.stored_losses(losses), params=params)


def tracked(valid, is_estimate=False):
    return SGLDInformation(*[valid] * 5, is_estimate=np.full(np.shape(valid), is_estimate))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["a range", "a threshold"])
def test_the_pure_sgld_bounds_are_a_reports_inside_and_after_a_vmap(plug_in_only, kind):
    embeddings, labels, _ = leaky_embeddings(DESIGN.masks)
    losses = gb.stored_losses(3.0 * LOSSES[0, 0] - 1, loss_range=(-1, 2))
    if kind == "a threshold":
        losses = gb.tuple_losses("pair", embeddings, labels)
    nats = RNG.uniform(0, 3, (3, 2, 8)).astype(np.float32)

    def pure(nats):
        return gb.with_sgld_bounds(gb.functional.estimate(DESIGN, losses), tracked(nats))

    inside = jax.jit(jax.vmap(pure))(nats)
    plain = jax.jit(jax.vmap(lambda _: gb.functional.estimate(DESIGN, losses)))(nats)
    after = gb.with_sgld_bounds(plain, tracked(nats))
    reports = gb.with_sgld_bounds([gb.estimate(DESIGN, losses)] * 3, tracked(nats))
    for name, result in itertools.product(("sgld_square_root", "sgld_kl"), (inside, after)):
        expected = [(report.bounds[name].gap, report.bounds[name].risk) for report in reports]
        np.testing.assert_allclose(np.transpose(result.bounds[name]), expected, rtol=1e-4)

    for unbounded in (tracked(nats, is_estimate=True), tracked(nats * np.nan), tracked(nats * np.inf)):
        bounds = gb.with_sgld_bounds(plain, unbounded).bounds
        assert np.isnan([bounds["sgld_kl"], bounds["sgld_square_root"]]).all()
    for result in (plain, reports):
        with pytest.raises(ValueError, match="The information has shape"):
            gb.with_sgld_bounds(result, tracked(nats[0]))


@pytest.mark.slow
def test_an_sgld_bound_has_a_gradient_in_the_noise():
    def bound(noise):
        outputs, information = sweep(noise)
        result = gb.functional.estimate(DESIGN, gb.tuple_losses("zero_one", outputs, LABELS))
        return gb.with_sgld_bounds(result, information).bounds["sgld_square_root"].gap

    both = jax.jit(jax.value_and_grad(bound))
    difference = (both(1.01)[0] - both(0.99)[0]) / 0.02
    assert both(1.0)[1] == pytest.approx(float(difference), rel=1e-3)


def test_sgld_bounds_refuse_what_is_no_estimate_or_no_information(plug_in_only):
    report = gb.estimate(DESIGN, gb.stored_losses(LOSSES[0, 0]))
    with pytest.raises(ValueError, match="summarize"):
        gb.with_sgld_bounds(report, np.ones((2, 8)))
    with pytest.raises(ValueError, match="but is a dict"):
        gb.with_sgld_bounds(dataclasses.asdict(report), tracked(np.ones((2, 8))))
