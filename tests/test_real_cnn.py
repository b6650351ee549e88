"""A study of a convolutional network on real digits, against a plain loop over the same runs."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import genbound_jax as gb


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for features, stride in ((8, 1), (16, 2)):
            x = nn.Conv(features, (3, 3), stride, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(2)(x.reshape(len(x), -1))


MODEL, STEPS = Network(), 12


def init(key, train):
    return MODEL.init(key, train[0][:1], False)


def step(variables, train):
    def loss(params):
        logits, updated = MODEL.apply(variables | {"params": params}, train[0], True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, train[1]).mean(), updated

    gradient, updated = jax.grad(loss, has_aux=True)(variables["params"])
    return {"params": jax.tree.map(lambda w, g: w - 0.03 * g, variables["params"], gradient), **updated}


def fit(key, train):
    return jax.lax.fori_loop(0, STEPS, lambda _, variables: step(variables, train), init(key, train))


def predict(variables, samples):
    return MODEL.apply(variables, samples[0], False)


@pytest.mark.slow
@pytest.mark.data
def test_a_study_with_batch_normalisation_equals_a_plain_loop(real_data):
    digits = np.load(real_data / "data" / "mnist_4_9.npz")
    x, y = digits["image"][:400].astype(np.float32) / 255, (digits["label"][:400] == 9).astype(np.int32)
    sizes = {"n": 32, "k1": 2, "k2": 4}
    design = gb.draw_design(0, pool_size=len(x), **sizes)

    jitted_init, jitted_step, jitted_predict = map(jax.jit, (init, step, predict))
    logits = np.empty((2, 4, 32, 2, 2), np.float32)
    for i, j in np.ndindex(2, 4):
        train = x[design.train_indices[i, j]], y[design.train_indices[i, j]]
        variables = jitted_init(jax.random.fold_in(jax.random.fold_in(jax.random.key(0), i), j), train)
        for _ in range(STEPS):
            variables = jitted_step(variables, train)
        logits[i, j] = jitted_predict(variables, (x[design.indices[i].ravel()],)).reshape(32, 2, 2)
    np.testing.assert_allclose(gb.sweep(0, fit, predict, (x, y), design), logits, atol=0.01)

    (report,) = gb.study(0, (fit, predict), (x, y), loss="zero_one", **sizes)
    plain = gb.estimate(design, gb.tuple_losses("zero_one", logits, y[design.indices]))
    assert report.gap > 0.05
    assert (report.train_risk, report.test_risk) == pytest.approx((plain.train_risk, plain.test_risk))
    assert report.bounds["fast_rate"].gap == pytest.approx(plain.bounds["fast_rate"].gap)
