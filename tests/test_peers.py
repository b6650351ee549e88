"""Each named loss that scikit-learn or SciPy has too gives their number, for every shape that it accepts."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist
from scipy.special import expit, log_softmax, softmax
from scipy.stats import kendalltau, somersd
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestNeighbors

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

N = 20
SEEDS = st.integers(0, 2**32 - 1)
# Two runs that swap their halves, so that the mean training and test risks are both that of all samples.
SWAPPING = np.array([[0] * N, [1] * N])


def risk(*loss, **options):
    return gb.certify(gb.tuple_losses(*loss, **options)).risk


def risk_in_a_run(loss, outputs, labels=None, **options):
    """For a gallery of all other samples, which `certify` refuses. Both columns hold the same samples."""
    both = np.broadcast_to(outputs[:, None], (2, N, 2, *outputs.shape[1:]))
    labels = None if labels is None else np.stack([labels, labels], 1)
    return gb.estimate(SWAPPING, gb.tuple_losses(loss, both, labels, **options)).test_risk


def classifier(seed, count):
    """Labels of unequally large classes, and logits."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(
        np.r_[np.arange(count), rng.choice(count, N - count, p=softmax(np.arange(count)))]
    )
    return labels, rng.normal(size=(N, count)) + np.eye(count)[labels] - 0.5


def class_shapes(logits):
    """Every accepted way to give a number for each class, as (outputs, their name)."""
    chances = softmax(logits, 1)
    shapes = [(logits, None), (chances, None), (log_softmax(logits, 1), None), (logits[:, None], None)]
    shapes += [(logits, "logits"), (chances, "probabilities"), ({"predict_proba": chances}, None)]
    if logits.shape[1] == 2:
        margin = logits[:, 1] - logits[:, 0]
        for one, name in (margin, "logits"), (expit(margin), "probabilities"), (margin, "decision_function"):
            shapes += [(one, name), (one[:, None], name)]
    return shapes


@settings(max_examples=4)
@given(SEEDS, st.sampled_from([2, 5]))
def test_the_losses_of_a_classifier(seed, count):
    labels, logits = classifier(seed, count)
    error, entropy = (
        metrics.zero_one_loss(labels, logits.argmax(1)),
        metrics.log_loss(labels, softmax(logits, 1)),
    )
    for (outputs, output), truth in zip(class_shapes(logits), itertools.cycle([labels, labels[:, None]])):
        assert risk("zero_one", outputs, truth, output=output) == pytest.approx(error)
        found = risk("cross_entropy", outputs, truth, output=output, loss_range=(0, 16))
        assert found == pytest.approx(entropy, abs=1e-5)
    best = logits.argmax(1)
    for predicted in best, best[:, None], best * 1.0, np.eye(count, dtype=int)[best]:
        assert risk("zero_one", predicted, labels) == pytest.approx(error)


@settings(max_examples=3)
@given(SEEDS)
def test_squared_error(seed):
    predicted, targets = np.random.default_rng(seed).random((2, N, 3))
    each = metrics.mean_squared_error(targets, predicted, multioutput="raw_values")
    assert risk("squared_error", predicted, targets, loss_range=(0, 3)) == pytest.approx(each.sum(), abs=1e-6)
    for one, other in itertools.product([0, slice(1)], repeat=2):
        found = risk("squared_error", predicted[:, one], targets[:, other], loss_range=(0, 1))
        assert found == pytest.approx(each[0], abs=1e-6)
    bits = targets[:, 0] > 0.5
    brier = risk("squared_error", predicted[:, 0], bits, output="probabilities", loss_range=(0, 1))
    assert brier == pytest.approx(metrics.brier_score_loss(bits, predicted[:, 0]), abs=1e-6)


@settings(max_examples=2)
@given(SEEDS)
def test_the_auc_of_two_classes(seed):
    labels, logits = classifier(seed, 2)
    margin = logits[:, 1] - logits[:, 0]
    expected = 1 - metrics.roc_auc_score(labels, margin)
    for outputs, output in [*class_shapes(logits), (margin, None), (logits, "scores")]:
        assert risk("auc_error", outputs, labels, output=output) == pytest.approx(expected)
    tied = margin.round()
    assert risk("auc_error", tied, labels) == pytest.approx(1 - metrics.roc_auc_score(labels, tied))


@settings(max_examples=2)
@given(SEEDS)
def test_the_auc_of_several_classes_is_one_against_one(seed):
    labels, logits = classifier(seed, 3)
    expected = 1 - metrics.roc_auc_score(labels, softmax(logits, 1), multi_class="ovo")
    for outputs, output in class_shapes(logits):
        assert risk("auc_error", outputs, labels, output=output) == pytest.approx(expected)
    tied = np.random.default_rng(seed).multinomial(4, softmax(logits, 1)) / 4
    expected = 1 - metrics.roc_auc_score(labels, tied, multi_class="ovo")
    assert risk("auc_error", tied, labels) == pytest.approx(expected)


@pytest.mark.slow
def test_a_study_ranks_a_classifier_by_its_probabilities_and_a_regressor_by_its_predictions():
    rng = np.random.default_rng(0)
    labels = np.tile([0, 2, 1], 16)
    x = rng.normal(size=(48, 1)) + np.array([0, 2, 0.5])[labels, None]
    learners = {"classifier": LogisticRegression(), "regressor": Ridge()}
    reports = gb.study(0, learners, (x, labels), loss="auc_error", n=24, k1=1, k2=2)
    assert [report.outputs for report in reports] == [
        "probabilities, for each pair of classes",
        "predictions, higher for a higher label",
    ]


@pytest.mark.slow
@settings(max_examples=3)
@given(SEEDS)
def test_the_ranking_of_grades(seed):
    rng = np.random.default_rng(seed)
    scores, targets, grades = rng.normal(size=N), rng.normal(size=N), np.arange(N) % 4
    for rounded in scores, scores.round():
        found = risk("auc_error", rounded, grades, output="scores")
        assert found == pytest.approx((1 - somersd(grades, rounded).statistic) / 2)
    discordant = (1 - kendalltau(targets, scores).statistic) / 2
    assert risk("auc", scores, targets) == pytest.approx(discordant)
    assert risk("listwise", scores[:, None], targets, m=3) == pytest.approx(discordant)


@pytest.mark.slow
@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
@settings(max_examples=3)
@given(seed=SEEDS)
def test_the_losses_on_embeddings(seed, distance):
    labels = np.arange(N) % 3
    vectors, partners = np.random.default_rng(seed).normal(size=(2, N, 3)) + np.eye(3)[labels]
    threshold, farthest = (0.3, 0.7) if distance == "cosine" else (2, 2)
    errors = metrics.zero_one_loss(pdist(labels[:, None]) == 0, pdist(vectors, distance) <= farthest)
    assert risk("pair", vectors, labels, distance=distance, thresholds=threshold) == pytest.approx(errors)

    nearest = NearestNeighbors(metric=distance).fit(vectors).kneighbors(n_neighbors=2, return_distance=False)
    missed = (labels[nearest] != labels[:, None]).all(1).mean()
    assert risk_in_a_run("recall_error", vectors, labels, distance=distance, k=2) == pytest.approx(missed)

    views, similarities = np.stack([vectors, partners], 1), -cdist(vectors, partners, distance)
    recall = metrics.top_k_accuracy_score(np.arange(N), similarities, k=3)
    assert risk_in_a_run("retrieval", views, distance=distance, k=3) == pytest.approx(1 - recall)
    if distance == "cosine":
        entropy = metrics.log_loss(np.arange(N), softmax(similarities / 0.5, 1))
        assert risk_in_a_run("info_nce", views, temperature=0.5) == pytest.approx(entropy, abs=1e-5)
