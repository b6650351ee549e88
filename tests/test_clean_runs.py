"""Every run of a Python learner starts clean, in this process and in workers."""

import contextlib
import copy
import functools
import importlib
import itertools
import os
import random
import sys
import time

import jax
import joblib
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.stats
import sklearn
from helpers import finish, start

import genbound_jax as gb

X = np.arange(20.0)
DESIGN = gb.draw_design(0, pool_size=20, n=4, k1=1, k2=6)


def states(fit, workers=1, data=X, **options):
    """The number, or the numbers, that each run's `fit` returns."""
    with joblib.parallel_config(n_jobs=workers):
        arguments = fit, lambda state, samples: np.full((8, np.size(state)), state), data, DESIGN
        return gb.sweep(0, *arguments, jit=False, **options)[0, :, 0, 0]


def drawing():
    """A `fit` that draws from every kind of generator, and those that it holds."""
    own = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
    law = scipy.stats.uniform()
    return lambda seed, train: [
        random.random(),
        np.random.rand(),
        law.rvs(),
        *(each.random() for each in own),
    ], own


def test_every_generator_is_seeded_for_each_run_and_restored():
    fit, own = drawing()
    untouched = copy.deepcopy([random.random.__self__, np.random.rand.__self__, *own])
    first = states(fit)
    assert [each.random() for each in (random, np.random, *own)] == [each.random() for each in untouched]
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(states(fit), first)


def test_pytorch_is_seeded_and_a_global_network_is_refused():
    torch = pytest.importorskip("torch")
    net, before = torch.nn.Linear(1, 1), torch.get_rng_state()
    first = states(lambda seed, train: torch.rand(1).item())
    assert len(np.unique(first)) == 6 and torch.equal(torch.get_rng_state(), before)
    np.testing.assert_array_equal(states(lambda seed, train: torch.rand(1).item()), first)

    def trained(model):
        model.bias.data += 1
        return model

    def constant_outputs(fit):
        with joblib.parallel_config(n_jobs=1):
            return gb.sweep(0, fit, lambda model, samples: samples > 0, X, DESIGN, jit=False)

    constant_outputs(lambda seed, train: trained(copy.deepcopy(net)))
    with pytest.raises(ValueError, match=r"net._parameters\['bias'\].*inside `fit`"):
        constant_outputs(lambda seed, train: trained(net))


def carrying_learners():
    weights, previous, seeds = np.zeros(1), {}, itertools.count()
    load = functools.cache(lambda: np.zeros(1))

    def warm(seed, train):
        start, previous["mean"] = previous.get("mean", 0), train.mean()
        return start

    return {
        "weights": lambda seed, train: np.add(weights, train.mean(), out=weights),
        "load": lambda seed, train: np.add(load(), train.mean(), out=load()),
        "previous": warm,
        "seeds": lambda seed, train: next(seeds),
    }


@pytest.mark.parametrize("name", carrying_learners())
def test_state_that_outlives_a_run_is_refused_before_any_is_stored(name, tmp_path):
    with pytest.raises(ValueError, match=f"Training changes fit -> {name}"):
        states(carrying_learners()[name], out=tmp_path)
    assert not list(tmp_path.glob("runs/*"))


def test_a_global_that_each_run_resets_is_no_leak():
    weights = np.zeros(1)

    def fit(seed, train):
        weights[:] = train.mean()
        return weights

    np.testing.assert_array_equal(states(fit)[:, 0], X[DESIGN.train_indices[0]].mean(1))


@pytest.mark.parametrize(
    ("pool", "arrays_of"),
    [
        (list, list),
        (lambda rows: [{"x": (row,)} for row in rows], lambda samples: [each["x"][0] for each in samples]),
        (lambda rows: pd.Series(list(rows)).to_numpy(), list),
        (lambda rows: pd.Series(list(rows)), list),
        (lambda rows: pd.DataFrame({"x": list(rows), "y": 0}), lambda frame: list(frame.x)),
    ],
)
def test_samples_are_copied_wherever_they_lie(pool, arrays_of):
    def fit(seed, train):
        for sample in arrays_of(train):
            sample += 1
        return np.max(arrays_of(train))

    rows = np.zeros((20, 2))
    assert (states(fit, data=pool(rows)) == 1).all() and not rows.any()


@pytest.mark.slow
def test_workers_draw_and_refuse_as_this_process_does():
    np.testing.assert_array_equal(states(drawing()[0], 2), states(drawing()[0], 1))
    with pytest.raises(ValueError, match="Training changes fit -> weights"):
        states(carrying_learners()["weights"], 2)


@pytest.mark.slow
def test_workers_follow_the_environment_the_folder_and_the_modules(tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "settings.py").write_text("RATE = 0")
    (tmp_path / "with_lock.py").write_text(
        "import threading\nLOCK, RATE = threading.Lock(), 0\nclass Config: rate = 0\n"
        "def rates():\n  with LOCK: return [RATE, Config().rate]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    folder, with_lock = __import__("folder.settings"), importlib.import_module("with_lock")

    def from_outside(seed, train):
        with open("rate.txt") as file:
            return [float(os.environ["RATE"]), float(file.read()), folder.settings.RATE]

    def from_modules(seed, train):
        import only_in_workers

        return [only_in_workers.RATE, *with_lock.rates()]

    for rate in (1, 22):
        (tmp_path / str(rate)).mkdir()
        (tmp_path / str(rate) / "rate.txt").write_text(str(rate))
        monkeypatch.chdir(tmp_path / str(rate))
        monkeypatch.setenv("RATE", str(rate))
        folder.settings.RATE = rate
        assert (states(from_outside, 2) == rate).all()
    for rate in (1, 22):
        (tmp_path / "only_in_workers.py").write_text(f"RATE = {rate}")
        with_lock.RATE = with_lock.Config.rate = rate
        assert (states(from_modules, 2) == rate).all()


@pytest.mark.slow
def test_the_settings_of_libraries_reach_workers_that_import_them_late():
    def fit(seed, train):
        jnp, learn = importlib.import_module("jax.numpy"), importlib.import_module("sklearn")
        return [jnp.zeros(1).itemsize, learn.get_config()["working_memory"]]

    with jax.enable_x64(True), sklearn.config_context(working_memory=8):
        assert (states(fit, 2) == 8).all()
    assert (states(fit, 2) == [4, 1024]).all()


@pytest.mark.slow
def test_pytorch_has_its_dtype_and_its_seed_in_workers():
    torch = pytest.importorskip("torch")

    def fit(seed, train):
        return importlib.import_module("torch").rand(1).item()

    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_array_equal(states(fit, 2), states(fit, 1))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_a_killed_sweep_leaves_no_workers():
    script = """
import os, time, joblib, numpy as np, genbound_jax as gb
def fit(seed, train):
    os.write(1, b"training\\n")
    time.sleep(120)
with joblib.parallel_config(n_jobs=2):
    gb.sweep(0, fit, print, np.zeros(8), gb.draw_design(0, pool_size=8, n=2, k1=1, k2=2), jit=False)
"""
    with start("-c", script, module=None) as process:
        assert process.stdout.readline() == process.stdout.readline() == "training\n"
        children = psutil.Process(process.pid).children()
        process.kill()

    def running(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while any(map(running, children)) and time.monotonic() < deadline:
        time.sleep(0.1)
    left = list(filter(running, children))
    for child in left:
        child.kill()
    assert len(children) >= 2 and not left


@pytest.mark.slow
def test_python_learners_train_before_any_backend_of_jax_starts(tmp_path):
    script = """
import sys, joblib, numpy as np, genbound_jax as gb
from jax._src import xla_bridge
def fit(seed, train, rate=0):
    assert not xla_bridge.backends_are_initialized()
learner, data = (fit, lambda state, samples: samples[1]), (np.zeros(20), np.arange(20) % 2)
with joblib.parallel_config(n_jobs=1):
    for _ in range(2):
        gb.sweep(0, *learner, data, gb.draw_design(0, pool_size=20, n=4, k1=1, k2=2), jit=False, out="sweep")
    assert not xla_bridge.backends_are_initialized()
    options = dict(loss="zero_one", n=[4, 5], k1=1, k2=2, params={"rate": [0.1, 1]})
    print(len(gb.study(0, learner, data, jit=False, out="study", **options)))
"""
    path = os.pathsep.join(sys.path)
    assert finish(start("-c", script, module=None, cwd=tmp_path, env={"PYTHONPATH": path}))[0] == "4\n"
