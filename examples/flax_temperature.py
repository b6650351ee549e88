"""A Flax NNX encoder over temperature x n. The page, the figure and the table end up in temperature/."""

import optax
from flax import nnx
from sklearn.datasets import load_digits

import genbound_jax as gb


def fit(key, train, temperature):  # One compiled program serves every temperature.
    def loss(model):
        return gb.objectives.supervised_contrastive(model(train[0]), train[1], temperature=temperature)

    def step(_, state):
        model, optimizer = state
        optimizer.update(model, nnx.grad(loss)(model))
        return state

    rngs = nnx.Rngs(key)
    model = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 8, rngs=rngs))
    return nnx.fori_loop(0, 50, step, (model, nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)))[0]


gb.use_all_cores()
x, y = load_digits(return_X_y=True)
encoder, grid = {"encoder": (fit, lambda model, batch: model(batch[0]))}, {"temperature": [0.05, 0.2, 1.0]}
reports = gb.study(0, encoder, (x / 16, y), loss="pair", n=[50, 100], params=grid, k2=20, out="temperature")
gb.plots.plot_bounds(reports, x="temperature").figure.savefig("temperature/temperature.pdf")
print(*gb.export_reports("temperature"), sep="\n")
