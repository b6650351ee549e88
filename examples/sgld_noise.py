"""SGLD at two noise levels and two values of n. The page, the figure and the table end up in sgld/."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import genbound_jax as gb


def loss(weights, batch):
    return optax.sigmoid_binary_cross_entropy(batch[0] @ weights, batch[1]).mean()


def fit(key, train, held_out, noise):  # Asking for `held_out` gives the reports SGLD's bounds.
    optimizer = gb.sgld(0.5, noise_std=noise, key=key)

    def step(_, state):
        weights, tracked = state
        samples = gb.gradient_samples(loss, weights, train, held_out)  # For tracking, never for training.
        updates, tracked = optimizer.update(jax.grad(loss)(weights, train), tracked, weights, **samples)
        return optax.apply_updates(weights, updates), tracked

    return jax.lax.fori_loop(0, 30, step, (jnp.zeros(64), optimizer.init(jnp.zeros(64))))


def predict(state, samples):
    return samples[0] @ state[0] > 0


gb.use_all_cores()
pixels, digits = load_digits(return_X_y=True)
data = (pixels - 5) / 16, digits % 2  # Is the digit odd?
learner, grid = {"SGLD": (fit, predict)}, {"noise": [0.03, 0.1]}
reports = gb.study(0, learner, data, loss="zero_one", n=[50, 100], params=grid, k1=3, k2=20, out="sgld")
print(reports.to_frame()[["noise", "n", "gap", "sgld_information", "sgld_kl_plugin"]])
print(*gb.export_reports("sgld", bounds=["fast_rate", "sgld_kl"]), sep="\n")
