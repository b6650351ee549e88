"""Stored runs are reused only for the learner and the data that made them."""

import functools
import io
import itertools
import os
import shutil
import types

import edited_learners
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
import released_learners
from helpers import ROOT, SAMPLES, finish, snapshot, start
from hypothesis import given
from hypothesis import strategies as st
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb
from genbound_jax.training import estimator_methods, estimators
from genbound_jax.training.agreement import array_distance
from genbound_jax.training.digests import digest

pytestmark = pytest.mark.usefixtures("plug_in_only")
X, Y = released_learners.X, released_learners.Y
DESIGN = released_learners.design(4)


@pytest.fixture(autouse=True)
def one_worker():
    with joblib.parallel_config(n_jobs=1):
        yield


def chunks(folder):
    return {path: content for path, content in snapshot(folder).items() if path.parent.name == "runs"}


def looped(fit, out, **options):
    return gb.sweep(0, fit, lambda state, samples: samples * state, X, DESIGN, jit=False, out=out, **options)


def study(learners, out, data=(X, Y), key=0, **options):
    return gb.study(key, learners, data, out=out, **{"loss": "zero_one", "n": 6, "k1": 2, "k2": 2} | options)


@pytest.mark.filterwarnings("error:.*digest alone")
@pytest.mark.parametrize("name", edited_learners.EDITS)
def test_an_edit_is_refused_by_name_and_the_unedited_learner_resumes(name, tmp_path):
    first = edited_learners.sweep(name, tmp_path / "out")
    stored = snapshot(tmp_path / "out")
    with pytest.raises(ValueError, match="were made with") as refusal:
        edited_learners.sweep(name, tmp_path / "out", edited=True)
    assert edited_learners.EDITS[name][1] in str(refusal.value)
    np.testing.assert_array_equal(edited_learners.sweep(name, tmp_path / "out"), first)
    assert snapshot(tmp_path / "out") == stored


@pytest.mark.slow
def test_every_unedited_learner_resumes_in_another_process(tmp_path):
    for number, name in enumerate(edited_learners.EDITS):
        edited_learners.sweep(name, tmp_path / str(number) / "out")
    stored = chunks(tmp_path)
    finish(start(ROOT / "tests" / "edited_learners.py", tmp_path, module=None, env={"PYTHONHASHSEED": "7"}))
    assert chunks(tmp_path) == stored and len(stored) >= 60


def test_resuming_trains_one_run_for_each_setting_at_the_smallest_n(tmp_path, genbound):
    sizes = []

    def fit(seed, train, shift):
        sizes.append(len(train[0]))
        return shift

    def trained(**options):
        sizes.clear()
        learner = fit, lambda shift, samples: samples[0][:, 0] > shift
        study(learner, tmp_path, jit=False, n=[8, 6], params={"shift": [0, 1]}, **options)
        return sorted(sizes)

    assert trained() == [6] * 8 + [8] * 8
    assert trained() == [6, 6] and trained(trust_runs=True) == []
    genbound("estimate", tmp_path)
    assert not sizes


def test_a_learner_that_never_repeats_is_judged_by_its_digest_and_told(tmp_path):
    def noisy(scale):
        return lambda seed, train: scale * int.from_bytes(os.urandom(6))

    first = looped(noisy(1), tmp_path)
    with pytest.warns(UserWarning, match="digest alone, since the learner gives other outputs each time"):
        np.testing.assert_array_equal(looped(noisy(1), tmp_path), first)
    with pytest.raises(ValueError, match="-> scale"):
        looped(noisy(2), tmp_path)


def test_trusting_a_harmless_edit_leaves_later_ones_checked(tmp_path, monkeypatch):
    def quiet(seed, train):
        return float(os.environ["RATE"])

    def talking(seed, train):
        print(seed)
        return float(os.environ["RATE"])

    monkeypatch.setenv("RATE", "1")
    looped(quiet, tmp_path)
    looped(talking, tmp_path, trust_runs=True)
    looped(talking, tmp_path)
    looped(talking, tmp_path, trust_runs=True)
    monkeypatch.setenv("RATE", "2")
    with pytest.raises(ValueError, match="an environment variable"):
        looped(talking, tmp_path)


def test_a_learner_that_fills_a_cache_resumes_in_the_same_process(tmp_path):
    cache, calls = {}, {"count": 0}

    def fit(seed, train):
        calls["count"] += 1
        return cache.setdefault("rate", 2.0)

    np.testing.assert_array_equal(looped(fit, tmp_path), looped(fit, tmp_path))
    cache["rate"] = 3.0
    with pytest.raises(ValueError, match="cache"):
        looped(fit, tmp_path)


@given(st.sampled_from(["f4", "f8"]), st.floats(-20, 20), st.integers(0, 100))
def test_rounding_is_no_difference_at_any_scale_but_a_hundredth_is(dtype, exponent, seed):
    outputs = (10**exponent * np.random.default_rng(seed).normal(size=20)).astype(dtype)
    changed = outputs.copy()
    changed[seed % 20] += np.ptp(outputs) / 100
    assert array_distance(outputs, np.nextafter(outputs, np.inf)) == 0 < array_distance(outputs, changed)
    changed[seed % 20] = np.nan
    assert array_distance(changed, changed) == 0 < array_distance(outputs, changed)


def test_looking_at_a_learner_changes_nothing(tmp_path):
    class Growing(dict):
        def __getattr__(self, name):
            return self.setdefault(name, Growing())

    class Logger:
        def __init__(self, file):
            self.file = file

        def __getstate__(self):
            self.file.close()

    with (tmp_path / "log").open("w") as file:
        held = [file, io.TextIOWrapper(io.BytesIO()), Growing(), Logger(file), iter([1]), (v for v in [2])]
        digest(lambda: held)
        assert file.write("a") and held[1].write("b") and not held[2] and [*held[4], *held[5]] == [1, 2]


def test_a_digest_ignores_docstrings_variable_names_and_our_own_names(tmp_path, monkeypatch):
    def of(source):
        module = types.ModuleType("notebook")
        exec("from genbound_jax import Design, draw_design\n" + source, vars(module))
        return digest(module.fit)

    plain = "def fit(seed):\n  a = Design, draw_design\n  print(a)"
    before = of(plain)
    study(GaussianNB(), tmp_path)
    ours = [estimators.EstimatorFit, estimator_methods.SeveralMethods, gb.Design, gb.draw_design]
    for each in ours:
        monkeypatch.setattr(each, "__module__", "genbound_jax.elsewhere")
    assert of('def fit(seed):\n  "Fits."\n  b = Design, draw_design\n  print(b)') == before
    study(GaussianNB(), tmp_path)


def test_a_study_holds_one_data_set_and_one_learner_under_each_name(tmp_path):
    def threshold(level):
        return lambda key, train: level * train[0].mean(), lambda mean, samples: samples[0][:, 0] > mean

    near = {"near": KNeighborsClassifier(1)}
    study(near | {"jax": threshold(1.0)}, tmp_path, params={"p": [1]})
    stored = snapshot(tmp_path)
    for learners, options, cause in (
        ({"new": GaussianNB()}, {"data": (-X, Y)}, "other data"),
        ({"new": GaussianNB()}, {"key": 1}, "another key"),
        ({"near": KNeighborsClassifier(3)}, {"n": 8, "params": {"p": [1]}}, "estimator.n_neighbors"),
        ({"near": KNeighborsClassifier(3)}, {"params": {"p": [2]}}, "estimator.n_neighbors"),
        ({"near": GaussianNB()}, {}, "another learner called near"),
        ({"jax": threshold(2.0)}, {"n": 8}, "its traced program"),
    ):
        with pytest.raises(ValueError, match=cause):
            study(learners, tmp_path, **options)
    assert snapshot(tmp_path) == stored
    reports = study(near | {"jax": threshold(1.0), "new": GaussianNB()}, tmp_path, n=8, params={"p": [2]})
    reports += study({"other": GaussianNB()}, None, data=(X.astype(float), jnp.asarray(Y)))
    assert len({report.data_digest for report in reports} - {None}) == 1
    assert study({"new": GaussianNB()}, tmp_path, n=8, labels=1 - Y)[0].data_digest != reports[0].data_digest


@pytest.mark.parametrize("jit", [True, False])
def test_a_float_among_whole_numbers_reuses_their_runs(jit, tmp_path):
    learner = lambda key, train, level: train[0].mean() / level, lambda mean, samples: samples[0][:, 0] > mean
    study(learner, tmp_path, params={"level": [1, 10]}, jit=jit)
    stored = chunks(tmp_path)
    study(learner, tmp_path, params={"level": [0.1, 1, 10]}, jit=jit)
    assert stored.items() < chunks(tmp_path).items()


@pytest.mark.parametrize("name", released_learners.CALLS)
def test_a_folder_of_format_1_resumes_untouched_and_refuses_changes(name, tmp_path):
    folder = shutil.copytree(SAMPLES / "sweeps" / "format1" / name, tmp_path / "old")
    call, stored, stored_chunks = released_learners.CALLS[name], snapshot(folder), chunks(folder)
    for change, cause in (({"rate": 0.14}, "another learner"), ({"x": X[:, ::-1] * [1, 1, 2]}, "other data")):
        with pytest.raises(ValueError, match=cause):
            call(folder, **change)
    assert snapshot(folder) == stored

    extended, fresh = call(folder, k2=4), call(tmp_path / "new", k2=4)
    if name == "study":
        extended, fresh = ([report.gap for report in reports] for reports in (extended, fresh))
    np.testing.assert_allclose(extended, fresh, atol=1e-5)
    assert stored_chunks.items() < chunks(folder).items()
    assert np.load(next(folder.rglob("design.npz")))["format"] == 3
    with pytest.raises(ValueError, match="what changed"):
        call(folder, rate=0.14)


@pytest.mark.slow
def test_a_released_sweep_with_sgld_resumes_and_refuses_changes(tmp_path):
    call = released_learners.with_sgld
    folder = shutil.copytree(SAMPLES / "sweeps" / "format2" / "with_sgld", tmp_path / "old")
    stored_chunks = chunks(folder)
    with pytest.raises(ValueError, match="another learner"):
        call(folder, rate=0.14)
    extended, fresh = call(folder, k2=4), call(None, k2=4)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), extended, fresh)
    assert stored_chunks.items() < chunks(folder).items()
    with pytest.raises(ValueError, match="what changed: its traced program"):
        call(folder, covariance="diagonal")


def test_a_study_of_format_1_keeps_its_data_and_its_names(tmp_path):
    call = functools.partial(released_learners.study, tmp_path)
    shutil.copytree(SAMPLES / "sweeps" / "format1" / "study", tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="other data"):
        call(name="new", x=-X)
    with pytest.raises(ValueError, match="another learner"):
        call(n=8, rate=0.14)
    assert [report.n for report in itertools.chain(call(n=8), call(name="new"))] == [8, 6]


@pytest.mark.parametrize("version", [1, 2])
def test_the_command_opens_each_format(version, genbound):
    folder = SAMPLES / "sweeps" / f"format{version}" / "study"
    (stored,) = gb.load_reports(folder)
    assert f'"gap": {stored.gap}' in genbound("estimate", folder, "--json").out
