"""No result depends on the names of unordered classes, the order of indexed rows, or the container."""

import dataclasses
import importlib.util
import json

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest

import genbound_jax as gb
from genbound_jax.losses.builtin import BUILTINS

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

N = 16
DESIGN = gb.draw_design(0, pool_size=N, n=N // 2, k1=1, k2=2)
ROW_NAMES = np.array([f"row {letter}" for letter in "qwertyuiopasdfgh"])
NUMBERS = [(7, -1, 40), (2, 0, 1)]
TEXTS = [("10", "9", "x"), ("b", "É", "Na")]


@dataclasses.dataclass(frozen=True)
class Problem:
    """A loss with each sample's output and label. An indexed object lists its rows in `order`."""

    loss: str
    outputs: np.ndarray
    labels: np.ndarray
    options: dict
    container: str = "numpy"
    order: tuple = tuple(range(N))

    def held(self, array, *, reordered=False):
        if self.container == "pandas":
            column = pd.DataFrame(array) if array.ndim == 2 else pd.Series(list(array))
            return column.set_axis(ROW_NAMES).iloc[list(self.order) if reordered else slice(None)]
        if self.container == "polars":
            return pl.DataFrame(array) if array.ndim == 2 else pl.Series(array)
        if self.container == "torch":
            return importlib.import_module("torch").tensor(array)
        return {"numpy": np.asarray, "list": np.ndarray.tolist, "jax": jnp.asarray}[self.container](array)

    def losses(self, runs=None):
        outputs = self.held(self.outputs, reordered=True)
        outputs = outputs if runs is None else [outputs] * runs
        return gb.tuple_losses(self.loss, outputs, self.held(self.labels), **self.options)


def plain_problem(record, seed):
    rng = np.random.default_rng(seed)
    count = 2 if record.name in ("auc", "listwise") else 3
    # A row's two samples have one label, so that every half has every class.
    labels = np.empty(N, int)
    labels[DESIGN.indices[0]] = np.arange(N // 2)[:, None] % count
    shape = {"values": (), "losses": (), "views": (2, 3)}.get(record.reads, (count,))
    outputs = rng.normal(size=(N, *shape)).astype(np.float32)
    options = {"m": record.least_m}
    if record.takes_range:
        options |= {"loss_range": (0, 3), "clip": True}
    if record.scorer:
        options["thresholds"] = 0.1
    return Problem(record.name, outputs, labels, options)


def renamed(problem, record, names, columns):
    """The same problem with other names for its classes, and with their columns in another order."""
    if not record.needs_labels or record.reads == "values":
        return problem
    problem = dataclasses.replace(problem, labels=np.take(names, problem.labels))
    if record.reads == "embeddings":
        return problem
    columns = [column for column in columns if column < problem.outputs.shape[1]]
    options = problem.options | {"classes": np.take(names, columns)}
    return dataclasses.replace(problem, outputs=problem.outputs[:, columns], options=options)


def figures(report):
    return list(map(float, [report.train_risk, report.test_risk, report.bounds["fast_rate"].gap]))


def by_certify(problem):
    found = gb.certify(problem.losses())
    return [found.risk, found.upper]


def by_estimate(problem):
    return figures(gb.estimate(DESIGN.masks[0], problem.losses(runs=2), grid=2))


def by_functional(problem):
    losses = problem.losses(runs=2)
    return figures(jax.jit(lambda masks: gb.functional.estimate(masks, losses, grid=2))(DESIGN.masks[0]))


def copying_learner(problem):
    """The data holds each sample's output, and the model hands it on."""

    def predict(model, samples):
        return np.asarray(samples[0], np.float32).reshape(-1, *problem.outputs.shape[1:])

    x = problem.held(problem.outputs.reshape(N, -1))
    return (lambda seed, train: 0, predict), (x, problem.held(problem.labels, reordered=True))


def by_study(problem):
    learner, data = copying_learner(problem)
    sizes = {"n": N // 2, "k1": 1, "k2": 2, "grid": 2}
    with joblib.parallel_config(n_jobs=1):
        (report,) = gb.study(
            0, {"copy": learner}, data, loss=problem.loss, jit=False, **sizes, **problem.options
        )
    return figures(report)


def by_sweep(problem):
    (fit, predict), data = copying_learner(problem)

    def with_labels(model, samples):
        return {"outputs": predict(model, samples), "labels": np.asarray(samples[1])}

    with joblib.parallel_config(n_jobs=1):
        found = gb.sweep(0, fit, with_labels, data, DESIGN, jit=False)
    losses = gb.tuple_losses(problem.loss, found["outputs"], found["labels"][:, 0], **problem.options)
    return figures(gb.estimate(DESIGN, losses, grid=2))


CONTAINERS = ["list", "jax", "pandas", "polars", *(["torch"] if importlib.util.find_spec("torch") else [])]
EVERY_LOSS = [
    pytest.param(record, id=record.name, marks=[pytest.mark.slow] * (record.name != "zero_one"))
    for record in BUILTINS
]


def disguised(problem, record, container, rng):
    choices = NUMBERS if container in ("jax", "torch") else TEXTS + NUMBERS
    changed = renamed(problem, record, choices[rng.integers(len(choices))], rng.permutation(3))
    return dataclasses.replace(changed, container=container, order=tuple(rng.permutation(N)))


@pytest.mark.parametrize("entrance", [by_certify, by_estimate, by_study, by_sweep])
@pytest.mark.parametrize("record", EVERY_LOSS)
def test_names_orders_and_containers_change_nothing(record, entrance):
    rng = np.random.default_rng(list((record.name + entrance.__name__).encode()))
    problem = plain_problem(record, rng)
    expected = entrance(problem)
    for container in CONTAINERS:
        assert entrance(disguised(problem, record, container, rng)) == pytest.approx(expected, abs=1e-5), (
            container
        )


@pytest.mark.slow
@pytest.mark.parametrize("record", EVERY_LOSS)
def test_nor_do_they_for_the_pure_function(record):
    """Each call compiles anew, so the losses take the containers in turn."""
    rng = np.random.default_rng(list(record.name.encode()))
    problem, container = plain_problem(record, rng), CONTAINERS[BUILTINS.index(record) % len(CONTAINERS)]
    found = by_functional(disguised(problem, record, container, rng))
    assert found == pytest.approx(by_estimate(problem), abs=1e-5)


@pytest.mark.parametrize("record", EVERY_LOSS)
def test_the_commands_do_not_depend_on_the_names_of_classes(record, genbound, tmp_path):
    problem = plain_problem(record, 0)
    changed = renamed(problem, record, TEXTS[0], [2, 0, 1])
    keys = {"values": "predictions", "losses": "losses", "embeddings": "embeddings", "views": "embeddings"}
    key = keys.get(record.reads, "logits")
    arrays = {name: changed.options[name] for name in changed.options.keys() & {"classes", "thresholds"}}
    arrays["labels"] = changed.labels
    flags = ["--loss", record.name, "--m", record.least_m, "--json"]
    flags += ["--loss-range", 0, 3, "--clip"] if record.takes_range else []

    np.savez(tmp_path / "one.npz", **arrays, **{key: changed.outputs})
    certificate = json.loads(genbound("certify", tmp_path / "one.npz", *flags).out)
    assert certificate["risk"] == pytest.approx(by_certify(problem)[0], abs=1e-5)
    np.savez(tmp_path / "runs.npz", masks=DESIGN.masks[0], **arrays, **{key: [changed.outputs] * 2})
    report = json.loads(genbound("estimate", tmp_path / "runs.npz", "--grid", 2, *flags).out)
    assert report["test_risk"] == pytest.approx(by_estimate(problem)[1], abs=1e-5)
