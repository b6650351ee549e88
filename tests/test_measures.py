"""What a study measures: several losses, any labels and SGLD's bounds, also when it is measured again."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import SAMPLES, snapshot
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation", "one_worker")

Y = np.arange(40) % 2
X = (np.random.default_rng(0).normal(size=(40, 3)) + Y[:, None]).astype(np.float32)
SIZES = {"n": 10, "k1": 1, "k2": 4}
DESIGN = gb.draw_design(0, pool_size=40, **SIZES)
ENTROPY = {"loss": "cross_entropy", "loss_range": (0, 3), "clip": True}
MEASURES = {"error": "zero_one", "entropy": ENTROPY, "1 - AUC": {"loss": "auc_error", "pool": "all"}}


@pytest.fixture
def one_worker():
    with joblib.parallel_config(n_jobs=1):
        yield


@pytest.fixture
def measured_again(genbound):
    def call(folder, *flags):
        printed = json.loads(genbound("estimate", folder, "--json", *flags).out)
        return [gb.Report.from_dict(cell) for cell in printed.get("cells", [printed])]

    return call


def study(learners, data=(X, Y), **options):
    return gb.study(0, learners, data, **SIZES | options)


def runs_in(folder):
    return {path: kept for path, kept in snapshot(folder).items() if path.parent.name == "runs"}


@pytest.mark.slow
def test_further_measures_train_nothing_and_the_command_agrees(measured_again, tmp_path):
    data = (X, np.array(["10", "5"])[Y])
    (first,) = study(LogisticRegression(), data, loss="zero_one", out=tmp_path)
    runs = runs_in(tmp_path)
    with pytest.warns(UserWarning, match="moved to"):
        reports = study(LogisticRegression(), data, measures=MEASURES, out=tmp_path)
    assert runs_in(tmp_path) == runs and dataclasses.replace(first, measure="error") == reports[0]
    assert [report.measure for report in reports] == list(MEASURES)
    assert measured_again(tmp_path) == reports and reports[0].data_digest
    by_number = study(LogisticRegression(), measures=MEASURES)
    assert [report.test_risk for report in reports] == [report.test_risk for report in by_number]
    assert reports[2].test_risk < 0.3

    changed = measured_again(tmp_path, "--loss-range", 0, 5, "--pool", "none")
    assert [(each.loss_range, each.pool) for each in changed] == [((0, high), "none") for high in (1, 5, 1)]
    assert reports[0].data_digest != by_number[0].data_digest


def test_stored_outputs_are_those_of_a_plain_loop(tmp_path):
    names = np.array(["b", "c", "a"])[np.arange(40) % 3]
    (report,) = study({"bayes": GaussianNB()}, (X, names), out=tmp_path, **ENTROPY | {"loss_range": (0, 1e3)})
    (stored,) = gb.load_outputs(tmp_path)
    assert (stored.name, stored.n, stored.classes.tolist()) == ("bayes", 10, ["a", "b", "c"])
    train, test = DESIGN.train_indices[0, 1], DESIGN.test_indices[0, 1]
    chances = GaussianNB().fit(X[train], names[train]).predict_proba(X[test])
    held_out = np.arange(10), 1 - DESIGN.masks[0, 1]
    np.testing.assert_allclose(stored.outputs["predict_proba"][0, 1][held_out], chances, atol=1e-6)
    again = gb.estimate(stored.design, stored.losses("cross_entropy", loss_range=(0, 1e3), clip=True))
    assert again.test_risk == report.test_risk
    with pytest.raises(ValueError, match="holds no runs"):
        gb.load_outputs(tmp_path / "missing")


def brier(chances, labels):
    return (1 - chances[0, labels[0]]) ** 2


def test_a_loss_of_ones_own_names_its_method_and_is_not_stored(genbound, measured_again, tmp_path):
    measures = {"brier": {"loss": brier, "m": 1, "output": "predict_proba"}, "entropy": ENTROPY}
    data = (X, np.array(["10", "5"])[Y])
    own, entropy = study(LogisticRegression(), data, measures=measures, out=tmp_path)
    (by_pair,) = study((LogisticRegression(), "predict_proba"), loss=brier, m=1)
    halves = zip(DESIGN.train_indices[0], DESIGN.test_indices[0], strict=True)
    runs = [
        (Y[test], LogisticRegression().fit(X[train], Y[train]).predict_proba(X[test]))
        for train, test in halves
    ]
    expected = np.mean([(y - chances[:, 1]) ** 2 for y, chances in runs])
    assert own.test_risk == by_pair.test_risk == pytest.approx(expected, abs=1e-5)
    assert entropy.test_risk == pytest.approx(np.mean([log_loss(*run) for run in runs]), abs=1e-5)
    assert measured_again(tmp_path) == [entropy]
    assert "brier with a function of your own" in genbound("estimate", tmp_path).err


def test_a_missing_range_is_asked_for_with_the_span_of_the_first_run(tmp_path):
    with pytest.raises(ValueError, match=r"needs a `loss_range`\. These losses span [\d.e-]+ to [\d.]+"):
        study(Ridge(), loss="squared_error", out=tmp_path / "study")
    first = runs_in(tmp_path)
    (report,) = study(Ridge(), loss="squared_error", loss_range=(0, 4), out=tmp_path / "study")
    assert len(first) == 1 and first.items() < runs_in(tmp_path).items()
    assert report == study(Ridge(), loss="squared_error", loss_range=(0, 4))[0]


def test_ordered_labels_keep_their_order_in_the_folder(measured_again, tmp_path):
    grades = pd.Series(pd.Categorical.from_codes(np.arange(40) % 3, ["low", "medium", "high"], ordered=True))
    echo = (lambda seed, train: None, lambda _, samples: samples[0])
    reports = study(echo, (np.arange(40.0) % 3, grades), loss="auc_error", jit=False, out=tmp_path)
    assert reports[0].test_risk == 0 and measured_again(tmp_path) == reports


def test_labels_are_aligned_by_their_index_and_may_be_vectors():
    frame = pd.DataFrame(X, index=np.random.default_rng(1).permutation(40) + 100)
    y = pd.Series(Y, frame.index)
    aligned = study(GaussianNB(), (frame, y), loss="zero_one", labels=y.sort_index())
    assert aligned == study(GaussianNB(), (frame, y), loss="zero_one")
    echo = (lambda seed, train: None, lambda _, samples: samples[1] + 0.5)
    (report,) = study(
        echo, (X, X.round()), loss=lambda outputs, tags: (outputs - tags).mean(), m=1, jit=False
    )
    assert (report.test_risk, report.loss) == (0.5, "custom")


@pytest.mark.parametrize("kind", [np.asarray, pd.DataFrame, scipy.sparse.csr_array, np.ndarray.tolist])
def test_duplicated_samples_are_noted(kind):
    def notes(x):
        always = (lambda seed, train: None, lambda _, samples: np.ones(20, int))
        return " ".join(study(always, (kind(x), Y), loss="zero_one", jit=False)[0].notes)

    # Of the five copies, two have another label than the sample that they copy.
    assert "3 of 40 samples repeat" in notes(np.concatenate([X[:35], X[[1, 0, 3, 5, 6]]]))
    assert "repeat" not in notes(X)


def test_included_samples_are_in_every_supersample(measured_again, tmp_path):
    reports = study(GaussianNB(), loss="zero_one", k1=3, include=[7, 31], out=tmp_path)
    indices = gb.load_outputs(tmp_path)[0].design.indices
    assert np.isin(indices, [7, 31]).sum((1, 2)).tolist() == [2, 2, 2] and measured_again(tmp_path) == reports


def sample_measures(out):
    """The study in tests/samples/studies/measures."""
    grades = pd.Series(pd.Categorical.from_codes(Y, ["low", "high"], ordered=True))
    return study(GaussianNB(), (X.round(1), grades), measures=MEASURES, out=out)


def test_the_stored_sample_with_several_measures_opens(measured_again):
    folder = SAMPLES / "studies" / "measures"
    for old, new in zip(gb.load_reports(folder), measured_again(folder), strict=True):
        assert (new.measure, new.pool, new.test_risk) == (old.measure, old.pool, pytest.approx(old.test_risk))
    assert gb.load_outputs(folder)[0].label_order.tolist() == ["low", "high"]


def never(*_):
    raise AssertionError("It was trained.")


@pytest.mark.parametrize(
    ("learner", "options", "cause"),
    [
        (GaussianNB(), {}, "either one `loss`"),
        (GaussianNB(), {"loss": "zero_one", "measures": MEASURES}, "either one `loss`"),
        (GaussianNB(), {"measures": ["zero_one"]}, "a name for each"),
        (GaussianNB(), {"measures": {"a": {"k": 1}}}, "needs a loss"),
        (GaussianNB(), {"measures": {"a": {"loss": "zero_one", "range": 1}}}, "no option range"),
        (GaussianNB(), {"loss": brier, "m": 1}, "which output"),
        (LinearSVC(), ENTROPY, "no method predict_proba"),
        ((never, never), {"loss": brier, "m": 1, "data": X}, "Give `labels`"),
        ((never, never), {"loss": "zero_one", "data": (X, np.eye(2)[Y])}, "not a one-hot"),
        ((never, never), {"loss": "auc", "labels": 0 * Y}, "measure nothing"),
        ((never, never), {"loss": "zero_one", "labels": np.where(Y, np.nan, 1)}, "holds NaN"),
        (
            (lambda key, train, rate=1, held_out=None: 0, never),
            {"loss": "zero_one"},
            r"fit\(key, train, held_out",
        ),
    ],
)
def test_bad_measures_end_before_any_training(learner, options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        study(learner, out=tmp_path / "study", jit=False, **options)
    assert not (tmp_path / "study").exists()


def squared(weights, batch):
    return ((batch[0] @ weights - batch[1]) ** 2).mean()


def start(key, train, held_out, noise):
    return jnp.zeros(3), gb.sgld(0.1, noise_std=noise, key=key).init(jnp.zeros(3))


def sgld_step(key, state, train, held_out, noise):
    weights, tracked = state
    samples = gb.gradient_samples(squared, weights, train, held_out)
    optimizer = gb.sgld(0.1, noise_std=noise, key=key)
    updates, tracked = optimizer.update(jax.grad(squared)(weights, train), tracked, weights, **samples)
    return weights + updates, tracked


def one_step(key, train, held_out, noise=0.05):
    return sgld_step(key, start(key, train, held_out, noise), train, held_out, noise)


def above_half(state, samples):
    return samples[0] @ state[0] > 0.5


@pytest.mark.slow
def test_sgld_in_a_study_equals_its_sweep_and_survives_measuring_again(measured_again, tmp_path):
    learners = {"bayes": GaussianNB(), "sgld": (one_step, above_half)}
    plain, tracked = study(learners, loss="zero_one", fitted_numbers=1, out=tmp_path)
    outputs, information = gb.sweep(
        0, one_step, above_half, (X, Y), DESIGN, held_out=True, summarize=gb.sgld_information
    )
    report = gb.estimate(DESIGN, gb.tuple_losses("zero_one", outputs, Y[DESIGN.indices]))
    expected = gb.with_sgld_bounds(report, information, fitted_numbers=1)
    assert tracked.sgld["valid"]["mean"] == pytest.approx(expected.sgld["valid"]["mean"], rel=1e-5)
    assert tracked.bounds["sgld_square_root"].gap == pytest.approx(expected.bounds["sgld_square_root"].gap)
    assert plain.sgld is None and plain.data_digest == tracked.data_digest
    assert measured_again(tmp_path) == [plain, tracked]


@pytest.mark.slow
@pytest.mark.parametrize("jit", [True, False])
def test_sgld_gathers_information_from_epoch_to_epoch(jit):
    def init(key, train, held_out, noise):
        return start(key if jit else jax.random.key(key), train, held_out, noise)

    def train_epoch(key, state, train, held_out, noise):
        return sgld_step(jax.random.key(0), state, train, held_out, noise)

    options = {"loss": "zero_one", "params": {"noise": [0.05, 0.5]}, "epochs": [1, 3], "jit": jit}
    reports = study((init, train_epoch, above_half), **options)
    quiet_early, quiet_late, loud_early, loud_late = (report.sgld["valid"]["mean"] for report in reports)
    assert 0 < loud_early < quiet_early < quiet_late and loud_early < loud_late


def test_a_learner_with_the_held_out_half_must_return_its_optimizers_state():
    with pytest.raises(ValueError, match="one sgld state"):
        study((lambda key, train, held_out: (jnp.zeros(3),), above_half), loss="zero_one")
