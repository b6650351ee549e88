"""Sweeps with `jit=False`: any Python, and scikit-learn's estimators."""

import importlib
import os
import threading

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import genbound_jax as gb
from genbound_jax.storage.folder_store import FolderStore

Y = np.arange(40) % 2
X = np.random.default_rng(0).normal(size=(40, 3)) + Y[:, None]
DESIGN = gb.draw_design(0, pool_size=40, n=8, k1=2, k2=4)


@pytest.fixture(autouse=True)
def one_worker():
    with joblib.parallel_config(n_jobs=1):
        yield


def looped(fit, predict, data=(X, Y), key=0, **options):
    return gb.sweep(key, fit, predict, data, DESIGN, jit=False, **options)


def test_an_estimator_equals_a_loop_with_the_runs_seeds():
    _, seeds = looped(lambda seed, train: seed, lambda seed, samples: samples[1], summarize=int)
    assert len(np.unique(seeds)) == 8 and seeds.min() >= 0 and seeds.max() < 2**31
    forest = ExtraTreesClassifier(2)
    found = looped(forest, "predict_proba")
    for run in np.ndindex(2, 4):
        train = DESIGN.train_indices[run]
        fitted = ExtraTreesClassifier(2, random_state=seeds[run]).fit(X[train], Y[train])
        np.testing.assert_array_equal(
            found[run].reshape(16, 2), fitted.predict_proba(X[DESIGN.indices[run[0]].ravel()])
        )
    assert not hasattr(forest, "classes_") and (looped(forest, "predict_proba", key=1) != found).any()
    fixed = ExtraTreesClassifier(2, random_state=3)
    np.testing.assert_array_equal(looped(fixed, None), looped(fixed, None, key=1))


def test_a_class_that_a_run_never_saw_keeps_its_column():
    labels = np.array(["b", "c"])[Y]
    labels[DESIGN.indices[0, 0, 0]] = "a"
    chances = looped(DecisionTreeClassifier(), "predict_proba", (X, labels))
    predicted = looped(DecisionTreeClassifier(), None, (X, labels))
    assert (np.array(["a", "b", "c"])[chances.argmax(-1)] == predicted).all()
    assert chances[0, :2, 0, 0, 0].sum() == 1


def test_frames_text_and_sparse_matrices_keep_their_types(tmp_path):
    names = pd.Series(np.array(["no", "yes, très"])[Y], index=np.arange(40)[::-1], dtype="category")
    frame = pd.DataFrame({"colour": np.array(["red", "blue"])[Y], "size": X[:, 0]}, index=names.index)
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["colour"]))
    for number, (model, x) in enumerate(
        [
            (make_pipeline(encoder, DecisionTreeClassifier()), frame),
            (make_pipeline(CountVectorizer(), MultinomialNB()), [f"so {each}" for each in frame.colour]),
            (DecisionTreeClassifier(), scipy.sparse.coo_matrix(np.eye(2)[Y])),
        ]
    ):
        for data in ((x, names), [x.copy(), names.copy()]):
            found = looped(model, None, data, out=tmp_path / str(number))
            assert (found == names.to_numpy()[DESIGN.indices][:, None]).all()
    frame.loc[:, "colour"] = "red"
    with pytest.raises(ValueError, match="other data"):
        looped(make_pipeline(encoder, DecisionTreeClassifier()), None, (frame, names), out=tmp_path / "0")


def test_a_learner_that_writes_to_its_data_spoils_nothing():
    def fit(seed, train):
        train[:] = 0

    def predict(state, samples):
        samples += 1
        return samples

    assert (looped(fit, predict, X) == X[DESIGN.indices][:, None] + 1).all()


def test_a_failure_names_its_run_and_keeps_the_others(tmp_path, monkeypatch):
    def fit(seed, train):
        if os.environ.get("FAIL") and np.array_equal(train, DESIGN.train_indices[1, 1]):
            raise ZeroDivisionError("no luck")
        return seed

    def call(**options):
        return looped(fit, lambda seed, samples: samples + seed, np.arange(40), **options)

    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(RuntimeError, match=r"(?s)run 5 \(supersample 1, mask 1, seed \d+\).*no luck.*in fit"):
        call(out=tmp_path)
    assert FolderStore(tmp_path).finished().sum() == 5
    monkeypatch.delenv("FAIL")
    np.testing.assert_array_equal(call(out=tmp_path), call())


@pytest.mark.parametrize(
    ("fit", "data"),
    [
        (Ridge(), (X, Y)),
        (lambda key, train: Ridge().fit(*train), (X, Y)),
        (lambda key, train: np.random.default_rng(key).normal(), (X, Y)),
        (lambda key, train: np.linalg.lstsq(*train)[0], (X, Y)),
        (lambda key, train: 1.0 if train[1][0] else 0.0, (X, Y)),
        (lambda key, train: 0.0, (X, Y.astype(str))),
    ],
)
def test_without_jit_false_the_remedy_is_named(fit, data):
    with pytest.raises(ValueError, match="`jit=False`"):
        gb.sweep(0, fit, lambda state, samples: samples[0], data, DESIGN)


@pytest.mark.parametrize(
    ("fit", "predict", "data", "cause"),
    [
        (Ridge, None, (X, Y), r"Give Ridge\(\)"),
        (Ridge(), "predict_proba", (X, Y), "no method predict_proba"),
        (Ridge(), None, (X, Y[:39]), "39, 40"),
        (Ridge(), None, {"x": X, "y": Y}, r"\(x, y\)"),
        (lambda seed, train: seed, None, X, "`predict` must be a function"),
        (lambda seed, train: seed, lambda seed, x: seed, X, "one output for each of the 16"),
        (lambda seed, train: seed % 3 + 1, lambda width, x: x[:, :width], X, r"same arrays, but run \d"),
    ],
)
def test_bad_learners(fit, predict, data, cause):
    with pytest.raises(ValueError, match=cause):
        looped(fit, predict, data)


@pytest.mark.slow
def test_one_worker_two_workers_and_a_dask_cluster_agree(tmp_path):
    from distributed import Client, LocalCluster

    def fit(seed, train):  # In NumPy, so that four workers need not import scikit-learn.
        return np.linalg.lstsq(*train)[0] + np.random.default_rng(seed).normal(size=3)

    def call(name):
        options = {"summarize": lambda _: os.getpid(), "out": tmp_path / name}
        return looped(fit, lambda weights, samples: samples[0] @ weights, **options)

    expected, _ = call("one")
    with joblib.parallel_config(n_jobs=2):
        results = [call("two")]
    # Dask serves HTTP even with no dashboard, and on every interface unless it is given an address.
    private = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=0, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=private
    ) as cluster:
        cluster.new_spec["options"] |= private
        cluster.scale(2)
        with Client(cluster) as client, joblib.parallel_config(backend="dask"):
            client.wait_for_workers(2)
            results.append(call("dask"))
    for outputs, processes in results:
        np.testing.assert_array_equal(outputs, expected)
        assert os.getpid() not in processes


@pytest.mark.slow
def test_workers_see_a_module_as_it_is_now(tmp_path, monkeypatch):
    (tmp_path / "my_learner.py").write_text("RATE = 1\ndef fit(seed, train):\n    return RATE\n")
    monkeypatch.syspath_prepend(tmp_path)
    module, lock = importlib.import_module("my_learner"), threading.Lock()
    with joblib.parallel_config(n_jobs=2):
        for module.RATE in (2, 3):
            assert (looped(module.fit, lambda rate, x: 0 * x + rate, Y) == module.RATE).all()
        with pytest.raises(RuntimeError, match="n_jobs=1"):
            looped(lambda seed, train: lock.locked(), lambda state, x: x, Y)
