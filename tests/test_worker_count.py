"""The first run of a Python learner decides how many train at once, and how long the rest will take."""

import os
import sys
import types

import joblib
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import genbound_jax as gb
from genbound_jax.training import progress, resources, schedule, workers
from genbound_jax.training.estimators import functions_of
from genbound_jax.training.isolation import contents_of
from genbound_jax.training.python_run import Learner
from genbound_jax.training.resources import Usage

GIB = 2**30
DESIGN = gb.draw_design(0, pool_size=20, n=4, k1=1, k2=4)
needs_two_cores = pytest.mark.skipif(joblib.cpu_count() < 2, reason="one core has one worker")


def in_this_process(fit):
    """Whether each run was trained here."""
    outputs = gb.sweep(0, fit, lambda _, x: np.full(8, os.getpid()), np.zeros(20), DESIGN, jit=False)
    return (outputs[0, :, 0, 0] == os.getpid()).tolist()


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (Usage(GIB // 4, 0, False), 16),
        (Usage(3 * GIB, 0, False), 2),
        (Usage(3 * GIB, 2 * GIB, False), 3),
        (Usage(20 * GIB, 0, False), 1),
        (Usage(GIB // 4, 0, True), 1),
    ],
)
def test_workers_fill_four_fifths_of_the_free_memory_and_never_share_a_gpu(first, expected, monkeypatch):
    monkeypatch.setattr(resources, "free_bytes", lambda: 10 * GIB)
    assert resources.worker_count(first, 16) == expected


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CONTROL_GROUPS", tmp_path)
    for name, text in {"max": "max", "current": "700", "stat": "anon 5\ninactive_file 200"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert resources.free_bytes() > 10**6
    (tmp_path / "memory.max").write_text("1000")
    assert resources.free_bytes() == 500


def test_asking_about_a_gpu_is_not_using_it(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.delitem(sys.modules, "jax._src.xla_bridge")
    monkeypatch.setattr(resources, "_has_opened_a_gpu", lambda: True)
    for is_started in (False, True):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda is_started=is_started: is_started)
        assert resources.uses_gpu() == is_started


@pytest.mark.slow
@needs_two_cores
def test_after_a_run_that_needs_much_memory_the_rest_train_here(monkeypatch):
    def large(seed, train):
        return np.ones(GIB // 2, np.uint8).sum()

    monkeypatch.setattr(resources, "free_bytes", lambda: GIB)
    assert in_this_process(large) == [False, True, True, True]
    assert not any(in_this_process(lambda seed, train: 0))
    with joblib.parallel_config(n_jobs=2):
        assert not any(in_this_process(large))


@pytest.mark.slow
@needs_two_cores
def test_after_a_run_on_a_gpu_the_rest_train_here():
    caller = os.getpid()

    def on_a_mock_gpu(seed, train):
        if os.getpid() != caller:
            resources.uses_gpu = lambda: True

    assert in_this_process(on_a_mock_gpu) == [False, True, True, True]
    assert not any(in_this_process(lambda seed, train: 0))


def test_a_learner_that_cannot_be_sent_or_has_no_room_in_a_worker_trains_here(monkeypatch):
    with open(os.devnull, "w") as log:
        assert all(in_this_process(lambda seed, train: print(seed, file=log)))
    model = np.zeros(2**16)
    monkeypatch.setattr(resources, "free_bytes", lambda: 2**20)
    assert all(in_this_process(lambda seed, train: model.sum()))


class OwnModel(LogisticRegression):
    pass


@pytest.mark.parametrize(
    ("model", "is_known"),
    [
        (GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), {}, cv=KFold()), True),
        (make_pipeline(FunctionTransformer(np.log1p), LogisticRegression()), True),
        (make_pipeline(FunctionTransformer(lambda x: x), LogisticRegression()), False),
        (GridSearchCV(make_pipeline(LogisticRegression()), {"logisticregression": [OwnModel()]}), False),
    ],
)
def test_only_scikit_learns_own_code_is_tried_here_first(model, is_known):
    fit, predict = functions_of(model, None, (np.ones((4, 1)), np.arange(4) % 2), None)
    assert workers._is_known(contents_of(Learner(fit, None, predict))) == is_known


@pytest.mark.slow
@needs_two_cores
def test_quick_fits_stay_here_until_workers_pay_and_give_the_same_outputs(monkeypatch):
    sent, send = [], workers.Workers.outcomes

    def watched(self, runs, count, *, is_probe):
        sent.append(is_probe)
        return send(self, runs, count, is_probe=is_probe)

    def sweep():
        data = np.random.default_rng(0).normal(size=(20, 3)), np.arange(20) % 2
        design = gb.draw_design(0, pool_size=20, n=10, k1=1, k2=4)
        return gb.sweep(0, LogisticRegression(), "predict_proba", data, design, jit=False)

    monkeypatch.setattr(workers.Workers, "outcomes", watched)
    monkeypatch.setattr(schedule, "_seconds_here", 0.0)
    here = sweep()
    assert not sent
    monkeypatch.setattr(schedule, "_WORKERS_PAY_FROM_SECONDS", schedule._seconds_here + 1e-9)
    np.testing.assert_array_equal(sweep(), here)
    assert sent == [True, False]  # The second run showed a worker's memory, and the others went together.


def test_a_back_end_that_hands_over_no_single_runs_is_refused():
    with joblib.parallel_config("multiprocessing", n_jobs=2), pytest.raises(ValueError, match="'loky'"):
        in_this_process(lambda seed, train: 0)


def test_outputs_past_the_limit_are_refused_after_one_run():
    seeds, design = [], gb.draw_design(0, pool_size=20, n=4, k1=200, k2=200)
    learner = lambda seed, train: seeds.append(seed), lambda _, x: np.zeros((8, 10**6), bool)
    with joblib.parallel_config(n_jobs=1), pytest.raises(ValueError, match="256 GiB"):
        gb.sweep(0, *learner, np.zeros(20), design, jit=False)
    assert len(seeds) == 1


def test_a_forecast_counts_every_training_and_speaks_once_of_the_time(capsys, monkeypatch):
    clock = iter([0, 10, 190])
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    forecast = progress.Forecast(None, progress.Workload(new=4, stored=4, repeated=1))
    for added in (0, 1, 1):
        forecast.note(added, 90)
    assert capsys.readouterr().err.splitlines() == [
        "This study will do 5 trainings: 4 new runs, and 1 stored run again, to check that the learner is "
        "the same. The folder already has 4 runs.",
        "The first run took 3 minutes. At that speed the other 3 will take about 4 minutes.",
    ]
