"""Sweeps with `out`: resumed, extended, refused, and read by the command."""

import functools
import json
import sys
import types
import warnings

import filelock
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from helpers import ROOT, finish, snapshot, start

import genbound_jax as gb
from genbound_jax.storage.folder_store import FolderStore
from genbound_jax.training.digests import digest

pytestmark = pytest.mark.usefixtures("plug_in_only")
RNG = np.random.default_rng(0)
Y = np.arange(40) % 3
X = (np.eye(3)[Y] + RNG.normal(size=(40, 3))).astype(np.float32)
SHRINK = 0.5


def design(k1=2, k2=4, key=0, n=8):
    return gb.draw_design(key, pool_size=40, n=n, k1=k1, k2=k2)


def jax_fit(key, train):
    return SHRINK * train[0].T @ jnp.eye(3)[train[1]] + jax.random.normal(key, (3, 3))


def numpy_fit(seed, train):
    return SHRINK * train[0].T @ np.eye(3)[train[1]] + np.random.default_rng(seed).normal(size=(3, 3))


def predict(weights, samples):
    return samples[0] @ weights


@pytest.fixture(params=["mapped", "looped"])
def sweep(request, one_worker):
    def call(key=0, data=(X, Y), design=design(), predict=predict, **options):  # noqa: B008
        fit = jax_fit if request.param == "mapped" else numpy_fit
        return gb.sweep(key, fit, predict, data, design, jit=fit is jax_fit, chunk_size=1, **options)

    return call


@pytest.fixture
def one_worker():
    with joblib.parallel_config(n_jobs=1):
        yield


def test_other_sizes_reuse_what_is_there(sweep, tmp_path):
    expected, stored = sweep(design=design(3, 6)), {}
    for k1, k2, new in ((1, 4, 4), (1, 4, 0), (2, 2, 2), (1, 6, 2), (3, 6, 10), (2, 4, 0)):
        before = FolderStore(tmp_path).finished().sum() if stored else 0
        np.testing.assert_array_equal(sweep(design=design(k1, k2), out=tmp_path), expected[:k1, :k2])
        assert FolderStore(tmp_path).finished().sum() - before == new
        assert stored.items() <= snapshot(tmp_path / "runs").items()
        stored = snapshot(tmp_path / "runs")


def test_other_origins_are_refused_untouched_unless_trusted(sweep, tmp_path, monkeypatch, request):
    first, stored, changed = sweep(out=tmp_path), snapshot(tmp_path), X.copy()
    changed[design().indices[1, 0, 0], 0] += 1
    for change, cause in (
        ({"key": 1}, "another key"),
        ({"data": (changed, Y)}, "other data"),
        ({"predict": lambda weights, samples: -samples[0] @ weights}, "another learner"),
        ({"design": design(key=1), "trust_runs": True}, "another design"),
        ({"design": design(n=9)}, "another design"),
    ):
        with pytest.raises(ValueError, match=cause):
            sweep(out=tmp_path, **change)
    monkeypatch.setitem(globals(), "SHRINK", 0.6)
    with pytest.raises(ValueError, match=r"another learner.*`trust_runs=True`"):
        sweep(out=tmp_path)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="in use"):
        sweep(out=tmp_path, trust_runs=True)
    assert snapshot(tmp_path) == stored
    np.testing.assert_array_equal(sweep(out=tmp_path, trust_runs=True), first)
    with warnings.catch_warnings(record=True, action="always") as said:
        np.testing.assert_array_equal(sweep(out=tmp_path), first)
    told = any("`trust_runs=True` has kept them" in str(each.message) for each in said)
    assert told == (request.node.callspec.id == "looped")
    with pytest.raises(ValueError, match="same arrays"):
        sweep(out=tmp_path, design=design(k2=6), predict=lambda w, s: s[0] @ w[0], trust_runs=True)


def test_damage_is_named_and_mended(sweep, tmp_path):
    expected = sweep(out=tmp_path)
    (tmp_path / "runs" / "chunk-0-2.npz").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="chunk-0-2.npz is damaged"):
        np.testing.assert_array_equal(sweep(out=tmp_path), expected)
    (tmp_path / "design.npz").unlink()
    with pytest.raises(ValueError, match="missing or damaged"):
        sweep(out=tmp_path)
    np.testing.assert_array_equal(sweep(out=tmp_path, trust_runs=True), expected)


def test_the_command_measures_a_sweep(sweep, genbound, tmp_path):
    logits, labels = sweep(out=tmp_path / "lone"), Y[design().indices]
    sweep(out=tmp_path / "named", predict=lambda *both: {"embeddings": predict(*both)})
    assert "--loss" in genbound("estimate", tmp_path / "lone", status=2).err
    for folder, loss, flags in (("lone", "zero_one", ("--loss", "zero_one")), ("named", "pair", ())):
        found = json.loads(genbound("estimate", tmp_path / folder, "--json", *flags).out)
        assert gb.Report.from_dict(found) == gb.estimate(design(), gb.tuple_losses(loss, logits, labels))


def test_a_sweep_and_other_folders_keep_apart(sweep, genbound, tmp_path):
    flags = ("design", "--pool-size", 40, "--n", 8, "--k1", 2, "--k2", 4, "--out")
    genbound(*flags, tmp_path / "jobs")
    with pytest.raises(ValueError, match="not made by a sweep"):
        sweep(out=tmp_path / "jobs", trust_runs=True)
    sweep(out=tmp_path / "sweep")
    assert "Choose another" in genbound(*flags, tmp_path / "sweep", status=2).err


@pytest.mark.parametrize("jit", [True, False])
def test_epochs_and_summaries_come_back_as_they_were(jit, one_worker, genbound, tmp_path):
    def stages(epochs=(0, 2), **options):
        return gb.sweep_epochs(
            0,
            lambda key, train, held_out: 0 * train[0][0],
            lambda key, state, train, held_out: state + train[0].sum(0),
            lambda state, samples: {"scores": samples[0] @ state, "more": (samples[1], samples[1] > 0)},
            (X, Y),
            design(),
            epochs=epochs,
            held_out=True,
            summarize=lambda state: state.astype(jnp.bfloat16),
            jit=jit,
            **options,
        )

    expected = stages()
    np.testing.assert_allclose(
        expected[2][1].astype(float), 2 * X[design().train_indices].sum(2), rtol=0.01, atol=1e-6
    )
    for _ in range(2):
        jax.tree.map(
            functools.partial(np.testing.assert_array_equal, strict=True), stages(out=tmp_path), expected
        )
    with pytest.raises(ValueError, match=r"epochs \[0, 2\], not \[0, 3\]"):
        stages((0, 3), out=tmp_path, trust_runs=True)
    assert [cell["epoch"] for cell in json.loads(genbound("estimate", tmp_path, "--json").out)["cells"]] == [
        0,
        2,
    ]


def test_fresh_samples_may_grow_with_k1_and_bound_arrays_may_not_change(tmp_path):
    def call(k1, shift):
        data, drawn = gb.sample_design(
            0, lambda key, count: jax.random.normal(key, (count,)), n=4, k1=k1, k2=2
        )
        fit = jax.tree_util.Partial(lambda shift, key, x: x.mean() + shift.sum(), shift)
        return gb.sweep(0, fit, lambda mean, x: x - mean, data, drawn, out=tmp_path, chunk_size=1)

    np.testing.assert_array_equal(call(1, np.ones(3)), call(2, np.ones(3))[:1])
    with pytest.raises(ValueError, match="another learner"):
        call(2, np.arange(3.0))


def test_progress_shows_where_it_is_watched_or_asked_for(sweep, capsys, monkeypatch):
    def shown(**options):
        sweep(**options)
        return capsys.readouterr().err

    assert not shown() and "8/8" in shown(progress=True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "0/8" in shown() and not shown(progress=False)


SOURCE = """
import functools, threading
import numpy as np
RATE, CONFIG, TABLE, LOCK = 0.1, {"depth": 2, "kinds": {"a", "b"}}, np.arange(3), threading.Lock()
class Model:
    width = 3
    def __init__(self, bias): self.bias = bias
    @property
    def size(self): return self.width * 7
    def __call__(self, x): return [RATE * each + self.size for each in x]
@functools.cache
def helper(x, power=4): return helper(x - 1) if x else TABLE ** power
def make(scale):
    return lambda seed, x: (MODEL(x), helper(2), scale, CONFIG, LOCK)
MODEL, fit = Model(5), make(6)
"""


def test_a_digest_sees_what_a_learner_reads_and_nothing_else():
    def of(source):
        module = types.ModuleType("notebook")
        exec(source, vars(module))
        return digest(module.fit)

    assert of(SOURCE) == of("\n\n# Moved down.\nUNUSED = 1" + SOURCE)
    changes = [
        ("0.1", "0.2"),
        ('h": 2', 'h": 3'),
        ('"b"', '"c"'),
        ("arange(3)", "ones(3)"),
        ("h = 3", "h = 4"),
    ]
    changes += [("* 7", "* 8"), ("=4", "=5"), ("(5)", "(0)"), ("(6)", "(0)"), ("+ self", "- self")]
    assert len({of(SOURCE), *(of(SOURCE.replace(*change)) for change in changes)}) == len(changes) + 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mapped", "looped"])
def test_ten_kills_change_nothing_and_lose_no_stored_run(kind, tmp_path):
    finish(start(ROOT / "tests" / "killed_sweep.py", kind, tmp_path, module=None))
    np.testing.assert_array_equal(np.load(tmp_path / "resumed.npy"), np.load(tmp_path / "whole.npy"))
