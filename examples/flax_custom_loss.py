"""A Flax regressor with a loss over five samples. Afterwards: genbound report best_of_five"""

import flax.linen as nn
import jax
import numpy as np
import optax

import genbound_jax as gb

gb.use_all_cores()
rng = np.random.default_rng(0)
x = rng.normal(size=(1000, 6))
y = np.sin(x[:, 0]) + x[:, 1] + 0.3 * rng.normal(size=1000)
model, optimizer = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(1)]), optax.adam(0.01)


def predict(params, samples):
    return model.apply(params, samples[0])[:, 0]


def fit(key, train):
    def step(_, carry):
        params, state = carry
        gradient = jax.grad(lambda params: ((predict(params, train) - train[1]) ** 2).mean())(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state

    params = model.init(key, train[0])
    return jax.lax.fori_loop(0, 200, step, (params, optimizer.init(params)))[0]


def misses_the_best(scores, targets):  # One tuple: both have shape (5,).
    return scores.argmax() != targets.argmax()


design = gb.draw_design(0, pool_size=len(x), n=60, k1=3, k2=40)
scores = gb.sweep(jax.random.key(0), fit, predict, (x, y), design)
print(report := gb.estimate(design, gb.tuple_losses(misses_the_best, scores, y[design.indices], m=5)))
gb.save_reports("best_of_five", [report])
