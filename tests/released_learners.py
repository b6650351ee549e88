"""The sweeps and the study in samples/sweeps, whose `format1` was written by the release that had format 1.

To write them with the code at hand: python released_learners.py FOLDER
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb

Y = np.arange(30) % 2
X = (np.sin(np.arange(90.0) ** 2).reshape(30, 3) + Y[:, None] / 2).astype(np.float32)


def design(k2):
    return gb.draw_design(0, pool_size=30, n=6, k1=2, k2=k2)


def in_jax(out, k2=2, rate=0.1, x=X):
    def fit(key, train):
        def loss(weights):
            return ((jnp.tanh(train[0] @ weights) - train[1]) ** 2).mean()

        first = jax.random.normal(key, (3,))
        return jax.lax.fori_loop(0, 20, lambda _, weights: weights - rate * jax.grad(loss)(weights), first)

    return gb.sweep(0, fit, lambda weights, samples: samples[0] @ weights, (x, Y), design(k2), out=out)


def in_numpy(out, k2=2, rate=0.1, x=X):
    def fit(seed, train):
        return np.linalg.lstsq(*train)[0] + rate * np.random.default_rng(seed).normal(size=3)

    return gb.sweep(
        0, fit, lambda weights, samples: samples[0] @ weights, (x, Y), design(k2), jit=False, out=out
    )


def on_a_frame(out, k2=2, rate=0.1, x=X):
    forest, frame = ExtraTreesClassifier(round(30 * rate)), pd.DataFrame(x, columns=["a", "b", "c"])
    return gb.sweep(0, forest, "predict_proba", (frame, Y), design(k2), jit=False, out=out)


def study(out, k2=2, rate=0.1, x=X, name="near", n=6):
    models = {name: KNeighborsClassifier(round(30 * rate))}
    return gb.study(0, models, (x, Y), loss="auc", n=n, k1=2, k2=k2, out=out)


def with_sgld(out, k2=2, rate=0.1, **options):
    """That in `format2` was written by 0.2, whose tracking had other operations."""

    def fit(key, train, held_out):
        def loss(weights, batch):
            return ((batch[0] @ weights - batch[1]) ** 2).mean()

        optimizer, first = gb.sgld(rate, 0.1, key=key, **options), jnp.zeros(3)
        samples = gb.gradient_samples(loss, first, train, held_out)
        return optimizer.update(jax.grad(loss)(first, train), optimizer.init(first), first, **samples)

    def predict(state, samples):
        return samples[0] @ state[0]

    return gb.sweep(
        0, fit, predict, (X, Y), design(k2), held_out=True, summarize=gb.sgld_information, out=out
    )


CALLS = {call.__name__: call for call in (in_jax, in_numpy, on_a_frame, study)}

if __name__ == "__main__":
    with joblib.parallel_config(n_jobs=1):
        for name, call in CALLS.items():
            call(Path(sys.argv[1]) / name)
