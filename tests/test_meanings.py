"""Outputs and labels are matched by what they mean: classes, orders, vectors and left-out samples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import draw_masks
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax
from sklearn.metrics import log_loss

import genbound_jax as gb
from genbound_jax.losses.masked_runs import OneModel
from genbound_jax.support.arrays import as_array

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

N = 8
MASKS = draw_masks(N, 1, 4)[0]
HELD_OUT = MASKS[..., None] != np.arange(2)
RNG = np.random.default_rng(0)
LABELS = np.arange(2 * N).reshape(N, 2) // 2 % 3
BITS = np.arange(2 * N).reshape(N, 2) // 2 % 2
LOGITS = RNG.normal(size=(4, N, 2, 3))
ENTROPIES = -np.take_along_axis(log_softmax(LOGITS, -1), LABELS[None, ..., None], -1)[..., 0]


def report(*loss, **options):
    return gb.estimate(MASKS, gb.tuple_losses(*loss, **options))


def risk(*loss, **options):
    return report(*loss, **options).test_risk


def in_every_run(outputs):
    return np.broadcast_to(outputs, (4, *outputs.shape))


@pytest.mark.parametrize(
    "outputs",
    [
        LOGITS,
        LOGITS + 1e4,
        softmax(LOGITS, -1),
        {"logits": LOGITS, "embeddings": 0 * LOGITS},
        {"probabilities": softmax(LOGITS, -1), "predictions": LOGITS.argmax(-1)},
    ],
)
def test_cross_entropy_equals_that_of_scikit_learn(outputs):
    labels = in_every_run(LABELS)[HELD_OUT]
    expected = log_loss(labels, softmax(LOGITS, -1)[HELD_OUT])
    assert risk("cross_entropy", outputs, LABELS, loss_range=(0, 9)) == pytest.approx(expected, abs=1e-5)


def test_a_name_decides_between_logits_and_probabilities():
    chances = softmax(LOGITS, -1)
    as_logits = risk("cross_entropy", {"logits": chances}, LABELS, loss_range=(0, 9))
    assert as_logits == pytest.approx(risk("cross_entropy", chances + 1, LABELS, loss_range=(0, 9)))
    one_logit = risk("cross_entropy", {"logits": LOGITS[..., 0]}, BITS, loss_range=(0, 9))
    assert one_logit == pytest.approx(np.logaddexp(0, (1 - 2 * BITS) * LOGITS[..., 0])[HELD_OUT].mean())


@settings(max_examples=8)
@given(st.permutations(range(3)), st.sampled_from([("10", "5", "7"), (-1, 40, 2), ("b", "A", "é")]))
def test_columns_in_any_order_are_matched_by_their_classes(order, names):
    logits, labels, classes = LOGITS[..., order], np.take(names, LABELS), np.take(names, order)
    entropy = risk("cross_entropy", logits, labels, classes=classes, loss_range=(0, 9))
    assert entropy == pytest.approx(ENTROPIES[HELD_OUT].mean(), abs=1e-5)
    errors = LOGITS.argmax(-1) != LABELS
    assert risk("zero_one", logits, labels, classes=classes) == pytest.approx(errors[HELD_OUT].mean())


def test_a_loss_of_ones_own_can_index_columns_by_text_labels():
    names = np.array(["10", "5", "7"])
    own = lambda logits, label: -jax.nn.log_softmax(logits[0])[label[0]]  # noqa: E731
    found = risk(own, LOGITS, names[LABELS], m=1, classes=names, loss_range=(0, 9))
    assert found == pytest.approx(ENTROPIES[HELD_OUT].mean(), abs=1e-5)


def test_a_probability_of_zero_is_clipped_and_a_broken_output_is_the_worst():
    chances = in_every_run(np.eye(3)[LABELS]).copy()
    chances[0], chances[1] = np.roll(chances[0], 1, -1), np.nan
    found = report("cross_entropy", chances, LABELS, loss_range=(0, 4), clip=True)
    assert (found.test_risk, found.clipped, found.diverged_runs) == pytest.approx((2, 0.25, 1))


def test_squared_error_of_numbers_and_of_vectors():
    targets = 1.7e9 + RNG.normal(size=(N, 2, 3))
    squares = (LOGITS**2)[HELD_OUT]
    assert risk("squared_error", targets + LOGITS, targets, loss_range=(0, 40)) == pytest.approx(
        squares.sum(-1).mean(), abs=1e-4
    )
    one_column = risk("squared_error", (targets + LOGITS)[..., :1], targets[..., 0], loss_range=(0, 40))
    assert one_column == pytest.approx(squares[:, 0].mean(), abs=1e-4)


@pytest.mark.slow
def test_cross_entropy_has_a_gradient_under_jit():
    def traced(logits, labels):
        losses = gb.tuple_losses(
            "cross_entropy", logits, labels, loss_range=(0, 9), where=lambda y: y[0] >= 0
        )
        return gb.functional.estimate(MASKS, losses).test_risk

    labels = np.where(LABELS == 2, -100, LABELS)
    value, gradient = jax.jit(jax.value_and_grad(traced))(LOGITS, labels)
    counted = HELD_OUT & (LABELS < 2)
    assert value == pytest.approx(ENTROPIES[counted].mean(), abs=1e-5)
    expected = (softmax(LOGITS, -1) - np.eye(3)[LABELS]) * counted[..., None] / counted.sum()
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "outputs", "labels", "options", "cause"),
    [
        ("cross_entropy", LOGITS, LABELS, {}, f"span {ENTROPIES.min():.3g} to {ENTROPIES.max():.3g}"),
        ("cross_entropy", LOGITS, LABELS, {"loss_range": (0, 1)}, "must lie in the range"),
        ("cross_entropy", LOGITS[..., 0], BITS, {}, "say what it is"),
        ("cross_entropy", {"probabilities": LOGITS}, LABELS, {}, "sum to 1"),
        (
            "cross_entropy",
            {"predictions": LOGITS.argmax(-1)},
            LABELS,
            {},
            "logits or probabilities is missing",
        ),
        ("cross_entropy", LOGITS, np.eye(3)[LABELS], {}, "not a one-hot"),
        ("zero_one", LOGITS, LABELS, {"classes": [0, 1]}, "3 columns"),
        ("zero_one", LOGITS, LABELS, {"classes": [0, 1, 1]}, "each column once"),
        ("zero_one", LOGITS, LABELS, {"classes": ["0", "1", "2"]}, "Name the classes alike"),
        ("squared_error", LOGITS, LABELS, {}, "3 predictions and 1 targets"),
        ("squared_error", LOGITS[..., 0], LABELS.astype(str), {}, "they are text"),
        (lambda outputs, labels: 0, LOGITS, None, {"m": 1}, "Give `labels`"),
    ],
)
def test_what_cannot_be_matched_is_refused(loss, outputs, labels, options, cause):
    with pytest.raises(ValueError, match=cause):
        report(loss, outputs, labels, **options)


def test_an_ordered_categorical_is_ranked_by_its_order():
    grades = pd.Categorical.from_codes(LABELS.ravel(), ["low", "medium", "high"], ordered=True)
    scores = in_every_run(LABELS * 1.0)
    found = report("auc", scores, pd.Series(grades))
    assert found.test_risk == 0 and "alphabet" not in " ".join(found.notes)
    assert risk("auc", {"predict": in_every_run(np.asarray(grades).reshape(N, 2))}, grades) == 0
    misordered = lambda scores: scores[0] <= scores[1]  # noqa: E731
    assert risk(misordered, scores, grades, m=2, where=lambda y: y[0] > y[1]) == 0
    with pytest.raises(ValueError, match="names their values"):
        report(misordered, scores, grades, m=2, where=lambda y: y[0] != "low")


def test_a_score_for_a_class_goes_with_that_class():
    labels, scores = np.array(["10", "5"])[BITS], in_every_run(BITS * 1.0)
    assert risk("auc", scores, labels, classes=["10", "5"]) == 0
    assert risk("auc", {"decision_function": scores}, labels) == 0
    by_number = report("auc", scores, labels)
    assert by_number.test_risk > 0 and "give its `classes`" in " ".join(by_number.notes)


def test_a_loss_and_a_condition_get_a_vector_of_labels():
    labels = np.stack([LABELS, BITS], -1)  # An identity and a camera.

    def too_far(outputs, labels):
        return abs(outputs[0] - outputs[1]) > labels[0, 0]

    found = risk(too_far, LOGITS[..., 0], labels, m=2, where=lambda y: y[0, 1] != y[1, 1])
    outputs = LOGITS[..., 0][HELD_OUT].reshape(4, N)
    losses = abs(outputs[:, :, None] - outputs[:, None]) > LABELS[:, :1]
    assert found == pytest.approx(losses[:, BITS[:, :1] != BITS[:, 0]].mean())
    assert risk("zero_one", LOGITS, LABELS[..., None]) == risk("zero_one", LOGITS, LABELS)


@pytest.mark.slow
@pytest.mark.parametrize("missing", [-100, np.nan])
def test_checks_skip_the_samples_that_where_leaves_out(missing):
    known = LABELS < 2
    labels, has_label = np.where(known, LABELS, missing), lambda y: (y >= 0).all()
    logits = np.where(known[..., None], LOGITS[..., :2], np.nan)
    found = report("zero_one", logits, labels, where=has_label)
    assert found.test_risk == pytest.approx((logits.argmax(-1) != LABELS)[HELD_OUT & known].mean())
    assert not found.diverged_runs
    perfect = in_every_run(np.eye(3)[LABELS][..., :2])
    assert risk("auc", perfect, labels, where=has_label) == 0
    assert risk(
        "squared_error", in_every_run(LABELS + 2.0), labels, where=has_label, loss_range=(0, 5)
    ) == pytest.approx(4)
    with pytest.raises(ValueError, match=r"marks padding|holds NaN"):
        report("zero_one", logits, labels, where=lambda y: y[0] != 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_infinite_scores_are_scores(dtype):
    scores = in_every_run(np.array([-np.inf, 0, np.inf], dtype)[LABELS])
    found = report("auc", scores, LABELS)
    assert (found.test_risk, found.diverged_runs) == (0, 0)
    logarithms = in_every_run(np.where(np.eye(2)[BITS], 0, -np.inf).astype(dtype))
    assert risk("auc", logarithms, BITS) == 0
    assert risk(lambda row, label: 1 - jnp.exp(row[0, label[0]]), logarithms, BITS, m=1) == 0


def test_runs_that_share_one_mask_are_refused():
    with pytest.raises(ValueError, match="share one mask"):
        gb.estimate(MASKS[[0, 0]], gb.stored_losses(HELD_OUT[:2]))


def test_a_setting_is_not_given_the_labels_and_a_lambda_is_not_a_name():
    def above(outputs, margin=0.5):
        return outputs[0] > margin

    assert risk(above, LOGITS[..., 0], LABELS, m=1) == pytest.approx((LOGITS[..., 0] > 0.5)[HELD_OUT].mean())
    names = [
        gb.tuple_losses(loss, LOGITS, m=1).name for loss in (lambda x: x, functools.partial(above, margin=1))
    ]
    assert names == ["custom", "above"]


def test_one_model_has_its_samples_on_the_first_axis():
    logits, labels = LOGITS[0, :, 0], LABELS[:, 0]
    losses = gb.tuple_losses("zero_one", {"logits": logits}, labels)
    ((_, source),) = losses.bound_to(OneModel(losses.samples)).parts
    errors = source.dense(np.arange(N, dtype=np.int32)[:, None])[1, 0, 0]
    assert errors.dtype == bool and errors.tolist() == (logits.argmax(1) != labels).tolist()
    ((_, numbers),) = gb.stored_losses(errors * 1.0).bound_to(OneModel(N)).parts
    assert numbers.dense(np.arange(N, dtype=np.int32)[:, None]).dtype == np.float32
    with pytest.raises(ValueError, match="void the certificate"):
        gb.tuple_losses("pair", logits, labels).bound_to(OneModel(N))


def test_an_open_file_is_not_detached(tmp_path):
    with (tmp_path / "log").open("w") as log:
        with pytest.raises(ValueError, match="object array"):
            as_array(log, "outputs")
        assert log.write("still open")
