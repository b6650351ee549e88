"""Whole studies: from Python, and `genbound run` with several values."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from helpers import compilations, snapshot
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

Y = np.arange(40) % 2
X = (np.random.default_rng(0).normal(size=(40, 3)) + Y[:, None]).astype(np.float32)
SIZES = {"n": 8, "k1": 2, "k2": 4}
DESIGN = gb.draw_design(0, pool_size=40, **SIZES)
MODELS = {"near / far": KNeighborsClassifier(), "guess": DummyClassifier(strategy="uniform")}


@pytest.fixture(autouse=True)
def one_worker():
    with joblib.parallel_config(n_jobs=1):
        yield


def fit(key, train, noise=0.0, steps=1, width=3):
    def step(_, weights):
        return (
            weights
            + train[0].T @ (jnp.eye(2)[train[1]] - 0.5) * (jnp.arange(3) < jnp.ones(width).sum())[:, None]
        )

    return jax.lax.fori_loop(0, steps, step, noise * jax.random.normal(key, (3, 2)))


def predict(weights, samples):
    return samples[0] @ weights


def study(learners, data=(X, Y), **options):
    return gb.study(0, learners, data, **{"loss": "zero_one"} | SIZES | options)


@pytest.mark.slow
def test_a_study_equals_its_sweeps_and_floats_do_not_compile_again():
    study((fit, predict))  # Compiles the measuring.
    with compilations() as programs:
        reports = study((fit, predict), params={"noise": [0.0, 3.0], "steps": np.array([2, 5])})
    assert len(programs) == 2 and len({report.gap for report in reports}) > 1
    values = [{"noise": noise, "steps": steps} for noise in (0.0, 3.0) for steps in (2, 5)]
    for report, params in zip(reports, values, strict=True):
        logits = gb.sweep(0, lambda *both, params=params: fit(*both, **params), predict, (X, Y), DESIGN)
        losses = gb.tuple_losses("zero_one", logits, Y[DESIGN.indices])
        by_hand = gb.estimate(DESIGN, losses, name="fit", params=params)
        assert report == dataclasses.replace(by_hand, data_digest=report.data_digest)


@pytest.mark.slow
def test_a_width_compiles_again_and_a_rate_beside_it_does_not():
    study((fit, predict))
    with compilations() as programs:
        reports = study((fit, predict), params={"width": [1, 2], "noise": [0.1, 0.2, 9.0]})
    assert len(programs) == 2 and reports[0].rows != reports[3].rows != reports[5].rows


def test_a_folder_grows_and_the_command_reads_it(genbound, tmp_path):
    def call(neighbours, models=MODELS, **options):
        data = (X, np.array(["é", "z z"])[Y])
        return study(models, data, params={"n_neighbors": neighbours}, out=tmp_path, **options)

    first = call([1])
    runs = {path: kept for path, kept in snapshot(tmp_path).items() if path.parent.name == "runs"}
    reports = call([1, 3])
    assert runs.items() <= snapshot(tmp_path).items() and [reports[0], reports[2]] == first
    assert [(report.name, report.params.get("n_neighbors"), report.train_risk > 0) for report in reports] == [
        ("near / far", 1, False),
        ("near / far", 3, True),
        ("guess", None, True),
    ]
    measured = json.loads(genbound("estimate", tmp_path, "--json").out)["cells"]
    assert gb.load_reports(tmp_path) == reports
    assert [gb.Report.from_dict(cell) for cell in measured] == [reports[2], *reports[:2]]

    stored = snapshot(tmp_path)
    with pytest.raises(ValueError, match=r"guess,n=8 were made with another learner"):
        call([1, 5], MODELS | {"guess": DummyClassifier()}, k2=6)
    with pytest.raises(ValueError, match="not made by a sweep"):
        gb.sweep(0, fit, predict, (X, Y), DESIGN, out=tmp_path)
    assert "holds a study" in genbound("run", "synthetic", "--out", tmp_path, status=2).err
    assert snapshot(tmp_path) == stored


@pytest.mark.slow
def test_a_ranking_loss_gets_scores_from_an_estimator():
    models = {
        "a": KNeighborsClassifier(3),
        "b": (KNeighborsClassifier(3), lambda model, data: model.predict_proba(data[0])[:, 1]),
    }
    chosen, by_hand = study(models, loss="auc", k1=1)
    assert dataclasses.replace(chosen, name="b", outputs=by_hand.outputs) == by_hand


@pytest.mark.slow
def test_the_command_remembers_the_options_of_a_loss(genbound, tmp_path):
    (report,) = study(PCA(2), loss="recall_error", m=4, k=np.int64(2), distance="euclidean", out=tmp_path)
    assert gb.Report.from_dict(json.loads(genbound("estimate", tmp_path, "--json").out)) == report


@pytest.mark.slow
def test_epochs_a_loss_of_ones_own_and_options():
    def train_epoch(seed, state, train, rate):
        return state + rate

    learner = (lambda seed, train: 0.0, train_epoch, lambda state, x: 0 * x + state)
    options = {"loss": lambda outputs: outputs[0], "m": 1, "loss_range": (0, 10), "grid": 3, "jit": False}
    reports = study(learner, X[:, 0], params={"rate": {"slow": 1, "fast": 3}}, epochs=[1, 2], **options)
    assert [(report.params["rate"], report.epoch, report.grid) for report in reports] == [
        (rate, epoch, 3) for rate in ("slow", "fast") for epoch in (1, 2)
    ]
    assert [report.test_risk for report in reports] == pytest.approx([1, 2, 3, 6])


@pytest.mark.parametrize(
    ("learners", "options", "cause"),
    [
        (MODELS, {"params": {"depth": [1]}}, "No learner takes depth"),
        (MODELS, {"params": {"p": [1, 1]}}, "read differently"),
        (MODELS, {"params": {"weights": [lambda d: d, lambda d: 1 / d]}}, "as a dict"),
        (MODELS, {"n_neighbors": 3}, "go in `params`"),
        (MODELS, {"n": [8, 40]}, "must be held out"),
        (MODELS, {"loss": "triplet"}, "no method transform"),
        (MODELS, {"pool": "every"}, "Unknown pool"),
        (MODELS, {"labels": Y[:9]}, "each of the 40"),
        (MODELS, {"epochs": [1]}, "goes with"),
        (list(MODELS.values()), {}, "need names"),
        ({"a": LogisticRegression(), "A": LogisticRegression()}, {}, "more than case"),
        ((fit, predict), {"data": X}, "needs labels"),
        (
            (lambda key, train, c: LogisticRegression(tol=c).fit(*train), predict),
            {"params": {"c": 1.0}},
            "jit=False",
        ),
    ],
)
def test_bad_studies_end_before_anything_is_written(learners, options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        study(learners, out=tmp_path / "study", **options)
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_several_learning_rates_join_a_run_and_compile_once(genbound, tmp_path):
    def run(*rates, folder="run", more=(), status=0):
        sizes = ("--n", 20, "--m", 2, "--k1", 2, "--k2", 6, "--epochs", 20, "--chunk-size", 2)
        return genbound(
            "run",
            *sizes,
            *more,
            "--learning-rate",
            *rates,
            "synthetic",
            "--out",
            tmp_path / folder,
            status=status,
        ).err

    run(0.01)
    with compilations() as programs:
        assert "24 to train and 12 reused" in run(0.001, 0.01, 0.1)
    assert not programs
    reports = gb.load_reports(tmp_path / "run")
    assert [(report.name, dict(report.params)) for report in reports] == [
        ("synthetic", {"learning_rate": rate}) for rate in (0.001, 0.01, 0.1)
    ]
    run(0.1, folder="alone")
    assert gb.load_reports(tmp_path / "alone") == [dataclasses.replace(reports[2], name=None, params={})]
    assert len({report.gap for report in reports}) == 3
    measured = json.loads(genbound("estimate", tmp_path / "run", "--json").out)["cells"]
    assert [gb.Report.from_dict(cell) for cell in measured] == reports

    stored = snapshot(tmp_path)
    assert "other settings (seed" in run(0.2, 0.3, more=("--seed", 1), status=2)
    assert "positive" in run(0.2, 0, status=2) and snapshot(tmp_path) == stored
    assert "0 to train" in run(0.1)


@pytest.mark.parametrize(
    ("outputs", "measure", "complaint"),
    [
        (lambda x: np.full((len(x), 3), 0.2), {"loss": "cross_entropy", "loss_range": (0, 5)}, "Say which"),
        (lambda x: 50 * x, {"loss": "cross_entropy", "loss_range": (0, 5)}, "clip"),
        (lambda x: x[:, 0], {"loss": "zero_one"}, "fractional"),
        (lambda x: x[:, 0], {"loss": "pair"}, "one vector"),
        (lambda x: x, {"loss": "auc"}, "one score"),
        (lambda x: x, {"loss": "precomputed"}, "one number for each sample"),
        (lambda x: {"logits": x}, {"loss": "pair"}, "embeddings is missing"),
    ],
)
def test_outputs_that_cannot_be_measured_are_refused_after_one_training(outputs, measure, complaint):
    seeds, data = [], (np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % 3)
    learner = (lambda seed, train: seeds.append(seed), lambda _, samples: outputs(samples[0]))
    with joblib.parallel_config(n_jobs=1), pytest.raises(ValueError, match=complaint):
        gb.study(0, learner, data, n=20, jit=False, **measure)
    assert len(seeds) == 1


@pytest.mark.parametrize(
    ("measure", "complaint"),
    [
        ({"loss": "pair"}, "one vector"),
        ({"loss": "squared_error"}, "losses span"),
        ({"loss": "squared_error", "where": lambda labels: labels[0] > 0}, "losses span"),
    ],
)
def test_a_jax_learners_outputs_are_refused_after_its_first_chunk(measure, complaint, tmp_path):
    learner = lambda key, train: train[0].mean(), lambda mean, samples: samples[0][:, 0] - mean
    with pytest.raises(ValueError, match=complaint):
        study(learner, k2=40, chunk_size=1, out=tmp_path, **measure)
    (chunk,) = tmp_path.glob("*/runs/*")
    assert len(np.load(chunk)["runs"]) < 80


@pytest.mark.parametrize("jit", [True, False])
def test_a_first_run_that_never_answers_does_not_stop_the_study(jit):
    places, signs = np.arange(40), 2 * Y - 1
    first = DESIGN.train_indices[0, 0]

    def is_alive(key, train):
        return (train[0] != first).any()

    def predict(alive, samples):
        return alive * samples[1]

    (report,) = gb.study(0, (is_alive, predict), (places, signs), loss="zero_one", jit=jit, **SIZES)
    assert report.test_risk == 1 / 8 and "strays" in [note.kind for note in report.notes]


def test_runs_whose_design_is_lost_are_not_said_to_be_absent(genbound, tmp_path):
    gb.sweep(0, DummyClassifier(), "predict", (X, Y), DESIGN, jit=False, out=tmp_path)
    (tmp_path / "design.npz").unlink()
    with pytest.raises(ValueError, match=r"no file .*design\.npz"):
        gb.load_outputs(tmp_path)
    assert "design.npz" in genbound("estimate", tmp_path, status=2).err
