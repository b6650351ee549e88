"""Inputs on which a loss measures nothing, or not what was meant, get a refusal or a note."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import draw_masks

import genbound_jax as gb
from genbound_jax.losses.masked_runs import MaskedRuns

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

N = 12
MASKS = draw_masks(N, 1, 8)
TRAINED = MASKS[..., None] == np.arange(2)
RNG = np.random.default_rng(0)
EMBEDDINGS = RNG.normal(size=(1, 8, N, 2, 4))
BITS = np.arange(2 * N).reshape(N, 2) // 2 % 2
DISTINCT, EQUAL = np.arange(2 * N).reshape(N, 2), np.zeros((N, 2), int)


def notes(report):
    return " ".join(report.notes)


@pytest.mark.parametrize(
    ("loss", "m", "labels"),
    [
        *(("pair", 2, labels) for labels in (DISTINCT, EQUAL)),
        *(("triplet", 3, labels) for labels in (DISTINCT, EQUAL)),
        ("npair", 9, BITS),  # No half has seven negatives.
        ("quadruplet", 4, BITS),
        ("auc", 2, EQUAL),
        ("listwise", 3, EQUAL),
    ],
)
def test_labels_with_no_related_or_rankable_tuple(loss, m, labels):
    outputs = EMBEDDINGS[..., 0] if loss in ("auc", "listwise") else EMBEDDINGS
    with pytest.raises(ValueError, match=f"The {loss} loss at m = {m} needs .* measure nothing"):
        gb.estimate(MASKS, gb.tuple_losses(loss, outputs, labels, m=m))


def test_a_class_so_rare_that_some_halves_lack_it():
    labels = (DISTINCT == 0).astype(int)
    report = gb.estimate(MASKS, gb.tuple_losses("auc", EMBEDDINGS[..., 0], labels))
    assert "In 8 of 8 runs a half lacks that" in notes(report)


def test_the_command_refuses_before_it_trains(genbound, tmp_path):
    np.savez(tmp_path / "two.npz", features=RNG.normal(size=(60, 3)), label=np.arange(60) % 2)
    sizes = ("--n", 10, "--m", 4, "--k1", 1, "--k2", 4, "--epochs", 1, "--out", tmp_path / "run")
    said = genbound("run", "table", "--data", tmp_path / "two.npz", "--loss", "quadruplet", *sizes, status=2)
    assert "three different labels" in said.err and not list(tmp_path.glob("run/**/*.npz"))


@pytest.mark.parametrize("coding", [(-1, 1), (1, 2)])
def test_predictions_that_partly_use_another_coding(coding):
    predictions = np.broadcast_to(BITS, TRAINED.shape)
    report = gb.estimate(MASKS, gb.tuple_losses("zero_one", predictions, np.take(coding, BITS)))
    assert "50% of the predictions are values that no label takes" in notes(report)


@pytest.mark.parametrize(("predicted", "labels"), [((0, 1), (4, 9)), (("no", "yes"), ("No", "Yes"))])
def test_predictions_that_wholly_use_another_coding(predicted, labels):
    predictions = np.broadcast_to(np.take(predicted, BITS), TRAINED.shape)
    with pytest.raises(ValueError, match="100% of the predictions are values that no label takes"):
        gb.estimate(MASKS, gb.tuple_losses("zero_one", predictions, np.take(labels, BITS)))


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "m"), [("auc", 2), ("listwise", 3)])
def test_text_labels_are_ranked_as_the_numbers_that_they_spell(loss, m):
    scores = np.where(TRAINED, BITS, EMBEDDINGS[..., 0])

    def report(*labels):
        return gb.estimate(MASKS, gb.tuple_losses(loss, scores, np.take(labels, BITS), m=m))

    assert report("2", "10").gap == report(2, 10).gap > 0
    assert "by the alphabet" in notes(report("low", "high"))


@pytest.mark.parametrize(
    ("loss", "outputs", "names", "kind"),
    [
        ("zero_one", np.take(["ann@clinic", "cy@clinic"], BITS), ["ann@clinic", "bo@clinic"], "strays"),
        ("zero_one", np.take([70331, 70339], BITS), [70331, 70335], "strays"),
        ("auc", BITS * 0.5, ["ann@clinic", "bo@clinic"], "label_order"),
        ("auc", BITS * 0.5, ["7033100", "70335"], "label_order"),
    ],
)
def test_no_note_quotes_a_label_or_a_prediction(loss, outputs, names, kind):
    losses = gb.tuple_losses(loss, np.broadcast_to(outputs, TRAINED.shape), np.take(names, BITS))
    masked = MaskedRuns(MASKS, traced=False)
    found = losses.bound_to(masked)
    assert kind in [note.kind for note in found.notes] and masked.notes == ()
    assert "clinic" not in notes(found) and "7033" not in notes(found)


def test_the_share_of_clipped_losses_is_reported():
    losses = np.where(DISTINCT < 6, 7.0, 0.5) * np.ones(TRAINED.shape)
    stored = gb.stored_losses(losses, clip=True)
    computed = gb.tuple_losses(lambda outputs: outputs[0], losses, m=1, clip=True)
    for source in (stored, computed):
        report = gb.estimate(MASKS, source)
        assert "25% of the losses were clipped to [0, 1]" in notes(report)
        assert gb.Report.from_dict(report.to_dict()).clipped == 0.25
    assert gb.estimate(MASKS, gb.stored_losses(losses, loss_range=(0, 7), clip=True)).clipped is None


def test_tied_logits_are_errors():
    report = gb.estimate(MASKS, gb.tuple_losses("zero_one", np.zeros((*TRAINED.shape, 2)), EQUAL))
    assert report.train_risk == report.test_risk == 1 and "tied" in notes(report)


def test_a_bound_that_is_nan_is_named():
    own = {"mine": lambda tables: jnp.log(tables.gap - 2)}
    report = gb.estimate(MASKS, gb.stored_losses(~TRAINED), custom_bounds=own)
    assert "NaN for some tuple, and so no bound: mine" in notes(report)
