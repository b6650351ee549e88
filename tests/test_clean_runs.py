"""Every run of a Python learner starts clean, in this process and in workers."""

import contextlib
import copy
import importlib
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
from genbound_jax.training import global_state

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


def test_pytorch_is_seeded_and_a_global_network_starts_each_run_as_it_was():
    torch = pytest.importorskip("torch")
    net, before = torch.nn.Linear(1, 1), torch.get_rng_state()
    first = states(lambda seed, train: torch.rand(1).item())
    assert len(np.unique(first)) == 6 and torch.equal(torch.get_rng_state(), before)
    np.testing.assert_array_equal(states(lambda seed, train: torch.rand(1).item()), first)

    def trained(seed, train):
        net.bias.data += 1
        return net.bias.item()

    bias = net.bias.item()
    np.testing.assert_allclose(states(trained), bias + 1, rtol=1e-6)
    assert net.bias.item() == bias


# Each defines a `fit` that counts its calls, in a place that outlives it. Every run must see its first call.
COUNTERS = {
    "dict": "SEEN = {}\ndef fit(*_): SEEN[len(SEEN)] = 0; return len(SEEN)",
    "array": "W = np.zeros(1)\ndef fit(*_): return np.add(W, 1, out=W)",
    "number": "N = 0\ndef fit(*_):\n  global N\n  N += 1\n  return N",
    "new global": "def fit(*_): globals()['N'] = globals().get('N', 0) + 1; return N",
    "list that is read": "L = []\ndef fit(*_): L.append(0); return len(L)",
    "two names": "A = B = []\ndef fit(*_): A.append(0); return len(B)",
    "attribute": "def fit(*_): fit.n = getattr(fit, 'n', 0) + 1; return fit.n",
    "default": "def fit(*_, seen=[]): seen.append(0); return len(seen)",
    "closure": "def f(n):\n  def g(*_): nonlocal n; n += 1; return n\n  return g\nfit = f(0)",
    "class": "class C:\n  L = [0]\n  def f(self): self.L[0] += 1; return C.L[0]\nfit = lambda *_: C().f()",
    "new in a class": "class C: pass\ndef fit(*_): C.n = getattr(C, 'n', 0) + 1; return C.n",
    "object": "class C:\n  n = 0\n  def __call__(self, *_): self.n += 1; return self.n\nfit = C()",
    "partial": "def f(box, *_): box[0] += 1; return box[0]\nfit = functools.partial(f, [0])",
    "cache": "@functools.cache\ndef load(): return [0]\ndef fit(*_): load()[0] += 1; return load()[0]",
    "decorated": "L = [0]\n@np.errstate(all='ignore')\ndef fit(*_): L[0] += 1; return L[0]",
    "counter": "COUNT = itertools.count(1)\ndef fit(*_): return next(COUNT)",
    "environment": "def fit(*_): os.environ['CALLS'] += 'x'; return len(os.environ['CALLS'])",
    "beside a lock": "LOCK, L = threading.Lock(), [0]\ndef fit(*_):\n  with LOCK: L[0] += 1\n  return L[0]",
    "large": "W = np.zeros(2**21)\ndef fit(*_): W[5] += 1; return W[5]",
    "other module": "import kept\ndef fit(*_): kept.L[0] += 1; return kept.L[0]",
    "module handed on": "import kept\ndef f(m): m.L[0] += 1; return m.L[0]\nfit = lambda *_: f(kept)",
    "imported inside": "def fit(*_):\n  from kept import L\n  L[0] += 1\n  return L[0]",
    "imported by a call": "def fit(*_): L = importlib.import_module('kept').L; L[0] += 1; return L[0]",
}


@pytest.fixture
def module_with(tmp_path, monkeypatch):
    """Imports some source as a module of the user's."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kept.py").write_text("L = [0]")

    def load(source):
        start = "import functools, importlib, itertools, os, threading\nimport numpy as np\n"
        (tmp_path / "learning.py").write_text(start + source)
        return importlib.import_module("learning")

    yield load
    for name in ("kept", "learning"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", COUNTERS)
def test_what_a_run_leaves_behind_reaches_neither_the_next_nor_the_caller(name, module_with, monkeypatch):
    monkeypatch.setenv("CALLS", "")
    fit = module_with(COUNTERS[name]).fit
    assert (states(fit) == 1).all()
    assert fit(0, X) == 1 and fit(0, X) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attribute", "class", "cache", "beside a lock", "imported inside"])
def test_nor_does_it_in_workers(name, module_with):
    assert (states(module_with(COUNTERS[name]).fit, 2) == 1).all()


@pytest.mark.slow
def test_a_worker_that_imports_a_module_keeps_its_markers_and_gets_what_is_read_by_name(module_with):
    module = module_with(
        "LOCK, UNSET, RATE = threading.Lock(), object(), 0\n"
        "def fit(*_, given=UNSET):\n  with LOCK: return [given is UNSET, globals()['RATE']]"
    )
    module.RATE = 1
    assert (states(module.fit, 2) == 1).all()


@pytest.mark.slow
def test_such_a_worker_gets_markers_wherever_they_lie_and_a_classs_tuples_and_arrays(module_with):
    module = module_with(
        "LOCK, MODE, UNSET = threading.Lock(), 0, object()\n"
        "RATES = {UNSET: 1}\n"
        "class Settings: widths = scale = None\n"
        "def fit(*_, given=UNSET):\n"
        "  with LOCK: return [RATES[given], MODE is given, *Settings.widths, *Settings.scale]"
    )
    module.MODE, module.Settings.widths, module.Settings.scale = module.UNSET, (1,), np.ones(1)
    assert (states(module.fit, 2) == 1).all()


@pytest.mark.slow
def test_such_a_worker_gets_whatever_a_class_or_a_default_was_set_to(module_with):
    module = module_with(
        "import enum, types\n"
        "from sklearn.base import BaseEstimator\n"
        "class Mode(enum.Enum): A, B = 0, 1\n"
        "LOCK, MODE = threading.Lock(), Mode.A\n"
        "class Model(BaseEstimator):\n"
        "  _private, mode, options = 0, Mode.A, types.SimpleNamespace(rate=0)\n"
        "  def depth(self): return 0\n"
        "  @property\n"
        "  def is_b(self): return self.mode is Mode.B\n"
        "def fit(seed, train, rate=0, *, width=0):\n"
        "  with LOCK: model = Model()\n"
        "  return [rate, width, model._private, model.is_b, model.options.rate, model.depth()]"
    )
    model = module.Model
    module.fit.__defaults__, module.fit.__kwdefaults__ = (1,), {"width": 1}
    model._private, model.mode, model.options.rate, model.depth = 1, module.Mode.B, 1, lambda self: 1
    assert (states(module.fit, 2) == 1).all()


@pytest.mark.slow
def test_such_a_worker_gets_a_default_that_is_a_global(module_with):
    module = module_with(
        "from dataclasses import dataclass, field\n"
        "class Unset: pass\n"
        "LOCK, CONFIG, UNSET, SHAPE = threading.Lock(), {'rate': 0}, Unset(), (1,)\n"
        "@dataclass\n"
        "class Model:\n  shape: tuple = SHAPE\n  layers: list = field(default_factory=list)\n"
        "def fit(seed, train, config=CONFIG, *, given=UNSET):\n"
        "  with LOCK: return [config['rate'], given is UNSET, Model().layers == []]"
    )
    module.CONFIG["rate"] = 1
    assert (states(module.fit, 2) == 1).all()


def test_threads_take_turns(module_with):
    fit = module_with("import time\nL = [0]\ndef fit(*_): L[0] += 1; time.sleep(0.01); return L[0]").fit
    with joblib.parallel_config(backend="threading"):
        assert (states(fit, 3) == 1).all()


def test_a_class_stays_the_one_that_pickle_knows(module_with):
    source = "import pickle\nclass M: w = 3\ndef fit(*_): return pickle.loads(pickle.dumps(M())).w"
    assert (states(module_with(source).fit) == 3).all()


def test_a_list_that_is_only_appended_to_reaches_the_caller():
    sizes = []
    states(lambda seed, train: sizes.append(len(train)) or 0)
    assert sizes == [4] * 6


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "S = {'lock': threading.Lock(), 'sum': 0}\ndef fit(_, x): S['sum'] += x[0] + 1; return S['sum']",
            "S\\[",
        ),
        ("G = (n for n in range(99))\ndef fit(*_): return next(G)", "an iterator"),
    ],
)
def test_state_that_cannot_be_copied_is_refused_before_any_run_is_stored(
    source, cause, module_with, tmp_path
):
    with pytest.raises(ValueError, match=f"Training changes {cause}.*inside `fit`"):
        states(module_with(source).fit, out=tmp_path / "out")
    assert not list(tmp_path.glob("out/runs/*"))


def test_a_logger_that_cannot_be_copied_is_no_leak_and_the_folder_resumes(module_with, tmp_path):
    source = "LOG = {'lock': threading.Lock(), 'calls': 0}\ndef fit(_, x): LOG['calls'] += 1; return x.sum()"
    fit = module_with(source).fit
    for _ in range(2):
        np.testing.assert_array_equal(
            states(fit, out=tmp_path / "out")[:, 0], X[DESIGN.train_indices[0]].sum(1)
        )


def test_a_large_value_that_is_only_read_is_copied_once():
    table = np.zeros(2**21)
    address = table.ctypes.data
    assert states(lambda seed, train: table.ctypes.data == address)[:, 0].tolist() == [False] + [True] * 5


def test_a_model_too_large_to_copy_may_be_read_but_not_trained_in_place(monkeypatch):
    monkeypatch.setattr("genbound_jax.training.resources.free_bytes", lambda: 2**20)
    weights = np.zeros(2**18)
    address = weights.ctypes.data
    assert states(lambda seed, train: weights.ctypes.data == address).all()
    with pytest.raises(ValueError, match=r"Training changes weights.*too large"):
        states(lambda seed, train: np.add(weights, train.mean(), out=weights)[0])


def test_generators_that_a_run_spawns_do_not_depend_on_earlier_runs():
    parent = np.random.default_rng(0)
    first = states(lambda seed, train: parent.spawn(1)[0].random())
    assert len(np.unique(first)) == 6 and parent.bit_generator.seed_seq.n_children_spawned == 0
    parent.spawn(3)
    np.testing.assert_array_equal(states(lambda seed, train: parent.spawn(1)[0].random()), first)


def test_settings_that_a_run_changes_end_with_it():
    def fit(seed, train):
        found = [
            jax.config.jax_enable_x64,
            sklearn.get_config()["assume_finite"],
            np.geterr()["over"] == "raise",
        ]
        jax.config.update("jax_enable_x64", True)
        sklearn.set_config(assume_finite=True)
        np.seterr(over="raise")
        return found

    assert not states(fit).any() and not jax.config.jax_enable_x64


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
def test_workers_draw_as_this_process_does():
    np.testing.assert_array_equal(states(drawing()[0], 2), states(drawing()[0], 1))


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
def test_pytorch_has_its_settings_and_its_seed_in_workers():
    torch = pytest.importorskip("torch")

    def importing(seed, train):
        return importlib.import_module("torch").rand(1, device="cpu").item()

    def reproducible(seed, train):
        torch.backends.cudnn.benchmark = False
        is_medium = torch.get_float32_matmul_precision() == "medium"
        return [torch.empty(1).is_meta, is_medium, not torch.backends.cudnn.allow_tf32]

    with global_state.settings_applied({}):
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.allow_tf32 = False
        np.testing.assert_array_equal(states(importing, 2), states(importing, 1))
        assert states(reproducible, 2).all()
    assert not states(reproducible, 2).any() and not states(reproducible, 1).any()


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
        assert process.stdout.readline() == "training\n"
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
