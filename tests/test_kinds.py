"""An output is read as its name says, or in the only way that its numbers allow. Anything else is refused."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import draw_masks
from scipy.spatial.distance import pdist
from scipy.special import log_softmax, softmax

import genbound_jax as gb
from genbound_jax.losses.masked_runs import OneModel

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

N = 24
RNG = np.random.default_rng(0)
LABELS, BITS = np.arange(N) % 4, np.arange(N) % 2
LOGITS = RNG.normal(size=(N, 4)) + np.eye(4)[LABELS]
CHANCES = softmax(LOGITS, 1)
SCORES = RNG.normal(size=N) + BITS
UNIT = LOGITS / np.linalg.norm(LOGITS, axis=1, keepdims=True)
CLIPPED = {"loss_range": (0, 4.6), "clip": True}


def certified(*loss, **options):
    return gb.certify(gb.tuple_losses(*loss, **options))


def bound(*loss, **options):
    losses = gb.tuple_losses(*loss, **options)
    return losses.bound_to(OneModel(losses.samples))


def with_first_row(array, value):
    return np.vstack([np.full_like(array[:1], value), array[1:]])


def clipped_entropy(chances, labels=LABELS):
    return -np.log(chances[np.arange(len(labels)), labels].clip(np.exp(-4.6))).mean()


@pytest.mark.parametrize("output", [None, "probabilities"])
@pytest.mark.parametrize(
    "chances",
    [
        *(CHANCES.round(digits) for digits in (1, 2, 3)),
        softmax(RNG.normal(size=(N, 300)), 1).round(2).astype(np.float32),
        CHANCES.astype(np.float16),
        with_first_row(CHANCES, 0),
        np.eye(4)[LOGITS.argmax(1)] - 1e-17,
    ],
)
def test_probabilities_may_be_rounded_or_have_a_row_of_zeros(chances, output):
    found = certified("cross_entropy", chances, LABELS, output=output, **CLIPPED)
    assert found.risk == pytest.approx(clipped_entropy(chances.astype(float)), abs=1e-6)
    assert found.outputs == ("probabilities" if output else "probabilities, told from their values")


@pytest.mark.parametrize("output", [None, "probabilities"])
@pytest.mark.parametrize("percentages", [100 * CHANCES, (100 * CHANCES).round()], ids=["exact", "rounded"])
def test_percentages_are_probabilities(percentages, output):
    found = certified("cross_entropy", percentages, LABELS, output=output, **CLIPPED)
    assert found.risk == pytest.approx(clipped_entropy(percentages / 100), abs=1e-6)


@pytest.mark.parametrize("filler", [0, -100, 0.5, np.nan])
def test_rows_that_are_left_out_do_not_decide_the_kind(filler):
    is_real = np.arange(N) < 8
    chances, labels = np.where(is_real[:, None], CHANCES, filler), np.where(is_real, LABELS, -100)
    found = certified("cross_entropy", chances, labels, where=lambda y: y[0] >= 0, **CLIPPED)
    assert found.risk == pytest.approx(clipped_entropy(CHANCES[:8], LABELS[:8]))


@pytest.mark.parametrize("logits", [LOGITS, LOGITS + 20, log_softmax(LOGITS, 1), LOGITS / 100, 0 * LOGITS])
def test_numbers_that_can_only_be_logits(logits):
    found = certified("cross_entropy", logits, LABELS, **CLIPPED)
    assert found.risk == pytest.approx(clipped_entropy(softmax(logits, 1)))
    assert found.outputs == "logits, told from their values"


@pytest.mark.parametrize("loss", ["cross_entropy", "auc_error"])
@pytest.mark.parametrize(
    "numbers",
    [
        RNG.multinomial(7, CHANCES),
        1 / (1 + np.exp(-LOGITS)),
        np.where(CHANCES > 0.2, CHANCES, 0),
        with_first_row(CHANCES, -1),
        with_first_row(CHANCES, 0.5),
    ],
    ids=["votes", "sigmoids", "the best few", "a row of -1", "a row of halves"],
)
def test_numbers_with_two_readings_are_asked_about(loss, numbers):
    options = CLIPPED if loss == "cross_entropy" else {}
    with pytest.raises(ValueError, match="Say which, with `output='logits'`"):
        bound(loss, numbers, LABELS, **options)
    with pytest.raises(ValueError, match="sum to 1"):
        bound(loss, numbers, LABELS, output="probabilities", **options)


@pytest.mark.parametrize("names", [["spam", "ham"], [1, 0], [7, 3]])
@pytest.mark.parametrize("loss", ["zero_one", "auc_error"])
def test_a_tables_columns_may_be_named_after_the_classes(loss, names):
    chances, labels = softmax(LOGITS[:, :2], 1), np.take(names, BITS)
    expected = certified(loss, chances, BITS).risk
    assert certified(loss, pd.DataFrame(chances, columns=names), labels).risk == expected != 0.5
    assert certified(loss, pl.DataFrame(chances, list(map(str, names))), labels).risk == expected


def test_a_name_is_obeyed_and_a_doubtful_one_is_noted():
    found = certified("cross_entropy", CHANCES, LABELS, output="logits", **CLIPPED)
    assert found.risk == pytest.approx(clipped_entropy(softmax(CHANCES, 1)))
    assert found.outputs == "logits" and "If they are probabilities" in " ".join(found.notes)


@pytest.mark.parametrize(
    ("outputs", "output", "words"),
    [
        ({"trunk": 0 * LOGITS, "head": LOGITS}, "head", "a score for each class"),
        ({"head": LOGITS}, "logits", "logits"),
        ({"predict": 0 * LABELS, "predict_proba": CHANCES}, "probabilities", "probabilities"),
        ({"predictions": LOGITS.argmax(1), "labels": LABELS}, "labels", "predicted labels"),
        ({"decision_function": LOGITS, "predict": 0 * LABELS}, "scores", "a decision function's scores"),
    ],
)
def test_output_chooses_among_named_arrays(outputs, output, words):
    found = certified("zero_one", outputs, LABELS, output=output)
    assert (found.risk, found.outputs) == (pytest.approx(np.mean(LOGITS.argmax(1) != LABELS)), words)


@pytest.mark.parametrize(
    ("loss", "outputs", "labels", "options", "cause"),
    [
        ("zero_one", LOGITS, LABELS, {"output": "probs"}, "Choose from labels, logits"),
        ("zero_one", {"logits": LOGITS}, LABELS, {"output": "probabilities"}, "no output 'probabilities'"),
        ("zero_one", LOGITS, LABELS, {"output": "embeddings"}, "but the outputs are embeddings"),
        ("zero_one", LOGITS, LABELS, {"output": "labels"}, "not one label a sample"),
        ("zero_one", LOGITS.argsort(1), LABELS, {}, "ranking of the classes"),
        ("zero_one", SCORES, BITS, {}, "say what it is"),
        ("zero_one", SCORES[:, None], BITS, {}, "say what it is"),
        ("zero_one", SCORES, BITS, {"output": "scores"}, "no axis of 2 or more classes"),
        ("zero_one", SCORES, BITS, {"output": "probabilities"}, "between 0 and 1"),
        ("zero_one", SCORES, LABELS, {"output": "logits"}, "class numbers from 0 to 1"),
        ("cross_entropy", LOGITS, LABELS, {"output": "scores", **CLIPPED}, "reads logits or probabilities"),
        ("precomputed", SCORES, None, {"output": "logits"}, "reads losses"),
        ("precomputed", CHANCES, None, {}, "one number for each sample"),
        ("precomputed", SCORES, None, {}, "Declare their range"),
        ("auc", CHANCES, LABELS, {}, "Use auc_error"),
        ("listwise", CHANCES, LABELS, {"m": 3}, "Use auc_error"),
        ("auc_error", np.eye(12)[LABELS], LABELS, {}, "at most 10 classes"),
    ],
)
def test_what_a_loss_cannot_read_is_refused(loss, outputs, labels, options, cause):
    with pytest.raises(ValueError, match=cause):
        bound(loss, outputs, labels, **options)


def test_traced_numbers_are_read_alike_and_doubtful_ones_give_nan():
    masks = draw_masks(N // 2, 1, 2)[0]

    @jax.jit
    def risk(numbers):
        losses = gb.tuple_losses("cross_entropy", jnp.stack([numbers] * 2), LABELS, **CLIPPED)
        return gb.functional.estimate(masks, losses, grid=2).test_risk

    assert risk(CHANCES.round(2)) == pytest.approx(clipped_entropy(CHANCES.round(2)), abs=1e-5)
    assert risk(LOGITS) == pytest.approx(clipped_entropy(CHANCES), abs=1e-5)
    assert risk(100 * CHANCES) == pytest.approx(clipped_entropy(CHANCES), abs=1e-5)
    assert np.isnan(risk(CHANCES / 2))


@pytest.mark.parametrize("threshold", [1.3, -1.3])
@pytest.mark.parametrize("vectors", [UNIT, UNIT[:1] + 0.01 * UNIT], ids=["trained", "collapsed"])
def test_a_threshold_on_one_euclidean_distance_is_a_distance(vectors, threshold):
    errors = (pdist(vectors) <= 1.3) != (pdist(LABELS[:, None]) == 0)
    found = certified("pair", vectors, LABELS, distance="euclidean", thresholds=threshold)
    assert found.risk == pytest.approx(errors.mean()) and "distance" in found.outputs


@pytest.mark.parametrize(
    ("loss", "m", "distance", "highest"),
    [
        ("pair", 2, "cosine", 1),
        ("pair", 2, "cosine", -1),
        ("clip", 2, "cosine", 1),
        ("triplet", 3, "cosine", 2),
        ("npair", 5, "cosine", 4),
        ("quadruplet", 4, "cosine", 2),
        ("pair", 2, "dot", 9),
        ("clip", 2, "dot", 9),
        ("npair", 4, "dot", 27),
        ("triplet", 3, "euclidean", 6),
        ("quadruplet", 4, "euclidean", 6),
    ],
)
def test_a_threshold_that_no_score_could_reach_is_refused(loss, m, distance, highest):
    vectors = 3 * (np.stack([UNIT, UNIT[::-1]], 1) if loss == "clip" else UNIT)
    with_threshold = functools.partial(bound, loss, vectors, LABELS, m=m, distance=distance)
    assert with_threshold(thresholds=highest).parts
    with pytest.raises(ValueError, match="none could reach the threshold"):
        with_threshold(thresholds=1.01 * highest)
    with pytest.raises(ValueError, match="finite"):
        with_threshold(thresholds=np.inf)


def test_predicted_classes_are_not_ranked_in_silence_and_grades_stay_grades():
    predicted = LOGITS.argmax(1)
    assert [note.kind for note in bound("auc_error", predicted, LABELS).notes] == ["label_order"]
    assert not bound("auc_error", predicted, LABELS, output="scores").notes
    assert len(bound("auc_error", SCORES, LABELS).parts) == 1


def test_a_class_without_samples_is_noted():
    found = bound("auc_error", CHANCES, LABELS % 3)
    assert len(found.parts) == 3 and "only 3 of the 6 pairs" in found.notes[0]


TOKEN_LABELS = np.where(np.arange(4) < 1 + np.arange(6)[:, None] % 4, LABELS.reshape(6, 4), -100)


@pytest.mark.parametrize("loss", ["zero_one", "cross_entropy", "auc_error"])
@pytest.mark.parametrize("outputs", [LOGITS.reshape(6, 4, 4), LOGITS.argmax(1).reshape(6, 4)])
def test_a_tagger_is_told_to_flatten(loss, outputs):
    with pytest.raises(ValueError, match=r"flatten .* `where=.* `groups`"):
        bound(loss, outputs, TOKEN_LABELS)


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        ("zero_one", LOGITS.argmax(1)),
        ("zero_one", TOKEN_LABELS.ravel()),
        ("cross_entropy", LOGITS),
        ("squared_error", SCORES),
        ("auc_error", SCORES),
        ("triplet_order", LOGITS),
    ],
)
def test_padding_is_never_counted(loss, outputs):
    with pytest.raises(ValueError, match="marks padding"):
        bound(loss, outputs, TOKEN_LABELS.ravel())


def test_another_mark_of_padding_gets_a_note():
    labels, predicted = TOKEN_LABELS.ravel().clip(-1), LOGITS.argmax(1)
    assert [note.kind for note in bound("zero_one", predicted, labels).notes] == ["unlabelled"]
    assert not bound("zero_one", predicted, labels, where=lambda y: y[0] >= 0).notes
    assert not bound("zero_one", predicted - 1, LABELS - 1).notes


def test_the_remedy_for_a_tagger_gives_the_error_on_its_real_tokens():
    labels = TOKEN_LABELS.ravel()
    losses = gb.tuple_losses("zero_one", LOGITS, labels, where=lambda labels: (labels != -100).all())
    found = gb.certify(losses, groups=np.arange(N) // 4)
    assert found.risk == pytest.approx(np.mean((LOGITS.argmax(1) != labels)[labels >= 0]))


def test_minus_100_can_be_a_class_or_a_target():
    names = np.array([-100, 1, 2, 3])
    found = certified("zero_one", LOGITS, names[LABELS], classes=names)
    assert found.risk == pytest.approx(np.mean(LOGITS.argmax(1) != LABELS))
    returns = np.array([-100, -3, 0, 7])[LABELS]
    assert certified("squared_error", returns + 0.5, returns, loss_range=(0, 1)).risk == 0.25


@pytest.mark.parametrize("loss", ["auc_error", "auc"])
@pytest.mark.parametrize(
    ("labels", "scores"),
    [(BITS, SCORES), (BITS > 0, CHANCES[:, 0]), (LABELS, SCORES), (BITS, 300 + np.arange(N))],
)
def test_swapped_scores_and_labels_get_a_serious_note(loss, labels, scores):
    (note,) = (note for note in bound(loss, labels, scores).notes if note.kind == "swapped")
    assert note.is_serious
    assert not bound(loss, scores, labels).notes
    assert "swapped" not in " ".join(bound(loss, labels, scores, output="labels").notes)


@pytest.mark.parametrize(
    ("loss", "labels", "outputs"),
    [
        ("zero_one", BITS, np.r_[0, 1, CHANCES[2:, 0]]),
        ("zero_one", LABELS, LOGITS),
        ("cross_entropy", LABELS, CHANCES),
        ("auc_error", LABELS, CHANCES),
        ("auc_error", np.take(["no", "yes"], BITS), SCORES),
        ("pair", LABELS, LOGITS),
    ],
)
def test_swapped_arguments_that_make_no_sense_are_refused(loss, labels, outputs):
    with pytest.raises(ValueError, match="may be swapped"):
        bound(loss, labels, outputs)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("loss", ["cross_entropy", "zero_one"])
def test_a_language_models_logits_are_not_copied(loss, dtype):
    logits = np.resize(LOGITS.ravel()[:95].astype(dtype), (160, 50_000))
    options = {"loss_range": (0, 20)} if loss == "cross_entropy" else {}
    tracemalloc.start()
    bound(loss, logits, np.arange(160), **options)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.6 * logits.nbytes


def test_precomputed_losses_are_measured_like_stored_ones():
    masks = draw_masks(N // 2, 1, 4)[0]
    losses = 3 * RNG.random((4, N))
    stored = gb.estimate(masks, gb.stored_losses(losses, loss_range=(0, 3)))
    found = gb.estimate(masks, gb.tuple_losses("precomputed", losses[..., None], loss_range=(0, 3)))
    assert (found.test_risk, found.information, found.outputs) == (
        stored.test_risk,
        stored.information,
        "losses",
    )
    losses[0] = np.nan
    diverged = gb.estimate(masks, gb.tuple_losses("precomputed", losses, loss_range=(0, 3)))
    assert diverged.diverged_runs == 1 and diverged.test_risk > found.test_risk


def _above(level):
    return lambda outputs: outputs[0] > level


@pytest.mark.parametrize(
    ("loss", "options", "other", "cause"),
    [
        ("recall_error", {"m": 9}, {"k": 5}, "`k` (1 and 5)"),
        ("recall_error", {"m": 9}, {"m": 8}, "`m` (9 and 8)"),
        ("pair", {}, {"distance": "dot"}, "`distance` (cosine and dot)"),
        ("cross_entropy", CLIPPED, {"loss_range": (0, 5)}, "`loss_range` ((0.0, 4.6) and (0.0, 5.0))"),
        ("zero_one", {"where": _above(1)}, {"where": _above(2)}, "`where` (two different functions)"),
        ("zero_one", {"where": _above(1)}, {"where": _above(1), "output": "logits"}, None),
        ("pair", {"thresholds": 0.1}, {"thresholds": 0.2, "distance": "cosine"}, None),
    ],
)
def test_two_losses_say_how_their_definitions_differ(loss, options, other, cause):
    one, another = (gb.tuple_losses(loss, LOGITS, LABELS, **each) for each in (options, options | other))
    assert one.differences(another) == ([cause] if cause else [])
    assert bool(gb.mixture((1, one)).differences(gb.mixture((1, another)))) == bool(cause)


def test_a_gallery_of_all_the_others_has_as_many_samples_as_there_are_rows():
    design = gb.draw_design(0, pool_size=N, n=N - 6, k1=1, k2=2)
    views = RNG.normal(size=(1, 2, 6, 2, 2, 3))
    found = gb.estimate(design, gb.tuple_losses("retrieval", views))
    assert (found.n, found.m) == (N - 6, 6)
    with pytest.raises(ValueError, match="7 distinct rows"):
        gb.estimate(design, gb.tuple_losses("retrieval", views, k=6))
