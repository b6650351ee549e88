"""Similarities keep their order far from the origin, and a risk that ties decide says so."""

import itertools
import re

import numpy as np
import pytest
from helpers import draw_masks
from scipy.spatial.distance import cdist

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

N = 12
MASKS = draw_masks(N, 1, 2)[0]
LABELS = np.arange(2 * N).reshape(N, 2) // 2 % 3
RNG = np.random.default_rng(0)
NEAR = np.eye(4)[LABELS] + 0.6 * RNG.normal(size=(N, 2, 4))
SIDES = np.where(np.arange(N) < N // 2, 1, -1)[:, None, None]


def report(loss, outputs, *labels, **options):
    every_run = np.broadcast_to(outputs, (2, *outputs.shape))
    return gb.estimate(MASKS, gb.tuple_losses(loss, every_run, *labels, **options))


def halves(embeddings, distance):
    """The similarities in 64 bits, and the labels, of both halves. Each is held out in one of the runs."""
    for columns in MASKS:
        vectors = embeddings[np.arange(N), columns].astype(float)
        if distance == "cosine":
            unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            yield 1 - cdist(unit, unit, "sqeuclidean") / 2, LABELS[:, 0]
        else:
            yield vectors @ vectors.T if distance == "dot" else -cdist(vectors, vectors), LABELS[:, 0]


@pytest.mark.parametrize(
    ("distance", "embeddings"),
    [
        ("cosine", NEAR + 1e5),
        ("cosine", (NEAR + 3e3).astype(np.float32)),
        ("cosine", NEAR + 1e4 * SIDES),
        ("euclidean", NEAR + 1e5 * SIDES),
        ("dot", NEAR + 1e7),
    ],
    ids=["cosine", "float32", "two cones", "two clusters", "dot"],
)
def test_recall_far_from_the_origin(distance, embeddings):
    misses = [
        labels[np.where(np.eye(N), -np.inf, similarities).argmax(1)] != labels
        for similarities, labels in halves(embeddings, distance)
    ]
    found = report("recall_error", embeddings, LABELS, distance=distance)
    assert 0 < found.test_risk == pytest.approx(np.mean(misses))


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "m", "threshold"), [("pair", 2, 1 - 4e-9), ("triplet", 3, 1e-9)])
def test_a_threshold_on_cosines_that_are_nearly_one(loss, m, threshold):
    errors = []
    for similarities, y in halves(NEAR + 1e4, "cosine"):
        for first, second, *rest in itertools.permutations(range(N), m):
            passes = similarities[first, second] - similarities[first, rest].sum() >= threshold
            errors.append(passes != (y[first] == y[second] and y[first] not in y[rest]))
    assert report(loss, NEAR + 1e4, LABELS, thresholds=threshold).test_risk == pytest.approx(np.mean(errors))


def test_a_vector_of_zeros_is_far_from_crowded_ones():
    embeddings = np.eye(4)[LABELS] + 1e4 + 0.01 * NEAR
    embeddings[0] = 0
    assert report("recall_error", embeddings, LABELS).test_risk == pytest.approx(1 / N)


def twice(vectors):
    return np.concatenate([vectors[:9], vectors[:3]])[:, [0, 0]]


@pytest.mark.parametrize(
    ("loss", "outputs", "cause"),
    [
        ("recall_error", NEAR[..., :1], "every cosine is 1 or -1"),
        (
            "retrieval",
            np.stack([twice(NEAR)] * 2, 2),
            "About 100% of the risk .* 25% of the samples .* duplicates",
        ),
        ("auc", np.minimum(LABELS, 1.0), "About 100% of the risk .* auc_error"),
        ("recall_error", np.eye(N)[:, None].repeat(2, 1), "few different values"),
    ],
    ids=["one column", "duplicates", "scores", "orthogonal"],
)
def test_a_risk_that_ties_decide_names_their_cause(loss, outputs, cause):
    assert re.search(cause, " ".join(report(loss, outputs, LABELS).notes))


def test_ties_that_decide_nothing_get_no_note():
    collapsed = np.eye(4)[LABELS]
    collapsed[0] = [0.4, 1, 0, 0]
    found = report("recall_error", collapsed, LABELS)
    assert found.test_risk > 0 and "ties" not in " ".join(found.notes)
