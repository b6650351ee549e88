"""Arrays and files as people hold them, and what happens to bad ones."""

import dataclasses
import io
import json
import mmap
import zipfile

import jax.numpy as jnp
import numpy as np
import plain
import pytest
from helpers import draw_masks, leaky_embeddings

import genbound_jax as gb
from genbound_jax.storage.files import read_npz
from genbound_jax.support import scratch

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

MASKS = draw_masks(6, 1, 8)[0]
LOGITS = np.random.default_rng(0).normal(size=(8, 6, 2, 3))
LABELS = np.random.default_rng(1).integers(3, size=(6, 2))
ERRORS = LOGITS.argmax(-1) != LABELS
TRAIN, TEST = (np.where(role == MASKS, ERRORS[..., 0], ERRORS[..., 1]) for role in (0, 1))
EMBEDDINGS = leaky_embeddings(MASKS[None])[0][0].astype(np.float16)


@pytest.fixture
def estimate_file(genbound, tmp_path):
    def call(arrays, *flags, status=0):
        np.savez(
            tmp_path / "in.npz",
            **{name: value for name, value in ({"masks": MASKS} | arrays).items() if value is not None},
        )
        printed = genbound("estimate", tmp_path / "in.npz", "--json", *flags, status=status)
        return printed.err if status else gb.Report.from_dict(json.loads(printed.out))

    return call


@pytest.mark.data
def test_the_runs_of_the_authors_code(genbound, real_data):
    folder = real_data / "cases" / "runs"
    for arguments, expected in json.loads((folder / "expected.json").read_text()).items():
        name, *flags = arguments.split()
        ours = json.loads(genbound("estimate", folder / name, *flags, "--tuples", "all", "--json").out)
        for key in ("train_risk", "test_risk", "gap", "information"):
            assert ours[key] == pytest.approx(expected[key], abs=1e-5)
        for bound, value in expected["bounds"].items():
            assert ours["bounds"][bound]["gap"] == pytest.approx(value["gap"], abs=1e-5)


@pytest.mark.parametrize(
    "arrays",
    [
        {"losses": ERRORS},
        {"losses": ERRORS.astype(np.float16), "masks": MASKS.astype(float)},
        {"losses": np.asfortranarray(ERRORS.astype(">i4")), "masks": MASKS.astype(bool)},
        {"losses": ERRORS[None].astype(np.uint8), "masks": MASKS[None]},
        {"train_losses": TRAIN, "test_losses": TEST},
        {"logits": LOGITS, "labels": LABELS},
        {
            "logits": np.where(LOGITS.max(-1, keepdims=True) > LOGITS, -np.inf, 0),
            "labels": LABELS.astype(float),
        },
        {"logits": LOGITS.reshape(8, 12, 3), "labels": LABELS.ravel()},
        {"predictions": LOGITS.argmax(-1) * 2**32, "labels": LABELS[None] * 2**32},
        {
            "predictions": np.array(["a", "b", "cc"])[LOGITS.argmax(-1)],
            "labels": np.array(["a", "b", "cc"])[LABELS],
        },
    ],
)
def test_every_spelling_of_one_result(estimate_file, arrays):
    expected = plain.report(MASKS[None], TRAIN[None], TEST[None])
    assert plain.numbers(estimate_file(arrays)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_embeddings_as_people_hold_them(estimate_file):
    def numbers(masks, embeddings, labels):
        return plain.numbers(gb.estimate(masks, gb.tuple_losses("pair", embeddings, labels)))

    frozen = EMBEDDINGS.copy()
    frozen.flags.writeable = False
    expected = numbers(MASKS, EMBEDDINGS.astype(float), LABELS)
    assert numbers(MASKS.tolist(), list(frozen), LABELS.astype(str).astype(object)) == expected
    assert numbers(jnp.asarray(MASKS), jnp.asarray(EMBEDDINGS), LABELS * 2**32) == expected
    assert (
        numbers(MASKS, EMBEDDINGS.astype(np.float32).reshape(8, 12, 4) * 2.0**100, LABELS.ravel()) == expected
    )
    assert plain.numbers(estimate_file({"embeddings": EMBEDDINGS, "labels": LABELS})) == expected
    assert estimate_file({"embeddings": EMBEDDINGS, "labels": LABELS}, "--m", 4).loss == "npair"
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(run, dtype=torch.float32, requires_grad=True) for run in EMBEDDINGS]
    assert numbers(torch.tensor(MASKS), tensors, torch.tensor(LABELS)) == expected


def test_large_arrays_go_through_temporary_files(estimate_file, monkeypatch):
    expected = estimate_file({"embeddings": EMBEDDINGS, "labels": LABELS})
    monkeypatch.setattr(scratch, "IN_MEMORY_BYTES", 16)
    assert isinstance(scratch.allocate((100,), float).base, mmap.mmap)
    assert estimate_file({"embeddings": EMBEDDINGS, "labels": LABELS}) == expected


def test_a_function_of_a_pytree_with_large_labels():
    losses = gb.tuple_losses(
        lambda out, y: (out["a"][0] > 0) & (y[0] != y[1]),
        {"a": LOGITS[..., 0], "b": LOGITS},
        LABELS * 2**32,
        m=2,
    )
    expected = plain.dense_losses(
        lambda i, j, r, c: LOGITS[j, r[0], c[0], 0] > 0 and len(set(LABELS[r, c])) == 2, MASKS[None], 2
    )
    assert plain.numbers(gb.estimate(MASKS, losses)) == pytest.approx(
        plain.report(MASKS[None], *expected), abs=1e-6
    )


def test_scores_that_differ_only_past_32_bits_keep_their_order(estimate_file):
    report = estimate_file({"scores": np.broadcast_to(1 + 1e-12 * LABELS, (8, 6, 2)), "labels": LABELS})
    assert (report.loss, report.test_risk) == ("auc", 0)


def test_entries_with_a_repeated_row_are_ignored(estimate_file):
    losses = np.where(np.eye(6), np.nan, np.ones((8, 6, 6)))
    assert estimate_file({"train_losses": 0 * losses, "test_losses": losses}).gap == 1


@pytest.mark.slow
@pytest.mark.parametrize("plug_in_only", [None], ids=["with limits"])
def test_a_declared_range_rescales_and_clipping_is_on_request(estimate_file):
    unit, wide = (
        estimate_file({"losses": ERRORS}),
        estimate_file({"losses": 5 * ERRORS - 2}, "--loss-range", -2, 3),
    )
    assert wide.train_risk == pytest.approx(5 * unit.train_risk - 2) and wide.information == unit.information
    for name, bound in unit.bounds.items():
        other = wide.bounds[name]
        assert (other.gap, other.risk, other.floor) == pytest.approx(
            (5 * bound.gap, 5 * bound.risk - 2, 5 * bound.floor)
        )
    clipped = estimate_file({"losses": 5 * ERRORS - 2}, "--clip")
    assert dataclasses.replace(clipped, clipped=None, notes=unit.notes) == unit and clipped.clipped == 1
    function = gb.tuple_losses(lambda loss: loss[0], 0.3 * ERRORS, m=1, loss_range=(0, 0.3))
    assert gb.estimate(MASKS, function).information == unit.information


def test_a_diverged_run_is_never_right(estimate_file):
    logits = np.where(np.arange(8)[:, None, None, None] < 2, np.nan, np.broadcast_to([1.0, 0], (8, 6, 2, 2)))
    report = estimate_file({"logits": logits, "labels": 0 * LABELS})
    assert (report.train_risk, report.test_risk, report.diverged_runs) == (
        0.25,
        0.25,
        2,
    ) and "diverged" in report.notes[0]
    assert gb.estimate(MASKS, gb.tuple_losses(lambda out: out[0, 0] < 0, logits, m=1)).test_risk == 0.25


def test_stored_losses_beside_outputs_can_be_chosen(estimate_file):
    arrays = {"losses": ~ERRORS, "logits": LOGITS, "labels": LABELS}
    assert "--loss stored" in estimate_file(arrays, status=2)
    assert estimate_file(arrays, "--loss", "stored").test_risk == pytest.approx(1 - TEST.mean())
    assert estimate_file(arrays, "--loss", "zero_one").test_risk == pytest.approx(TEST.mean())


def test_a_bound_of_ones_own():
    own = {"mine": lambda tables: (2 * tables.difference.information) ** 0.5}
    report = gb.estimate(MASKS, gb.stored_losses(ERRORS), custom_bounds=own)
    assert report.bounds["mine"].gap == pytest.approx(report.bounds["square_root"].gap)
    for bad in ({"fast_rate": own["mine"]}, {"total": lambda tables: tables.gap.sum()}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            gb.estimate(MASKS, gb.stored_losses(ERRORS), custom_bounds=bad)


EMBEDDED = {"embeddings": EMBEDDINGS, "labels": LABELS}


@pytest.mark.parametrize(
    ("arrays", "flags", "cause"),
    [
        ({"masks": None, "losses": ERRORS}, (), "masks is missing"),
        ({}, (), "Nothing to measure"),
        ({"train_losses": TRAIN}, (), "test_losses is missing"),
        ({"test_losses": TRAIN}, (), "train_losses is missing"),
        ({"embeddings": EMBEDDINGS}, (), "labels is missing"),
        ({"losses": ERRORS[:, :5]}, (), "has shape (8, 5, 2)"),
        ({"losses": TRAIN}, (), "has shape (8, 6)"),
        ({"train_losses": TRAIN, "test_losses": TEST[:7]}, (), "(7, 6)"),
        ({"masks": 2 * MASKS, "losses": ERRORS}, (), "0 or 1"),
        ({"masks": MASKS * np.nan, "losses": ERRORS}, (), "0 or 1"),
        ({"masks": MASKS[:1], "losses": ERRORS[:1]}, (), "at least 2 runs"),
        ({"losses": np.where(ERRORS, np.nan, 0)}, (), "NaN"),
        ({"losses": ERRORS * 1.5}, (), "1.5"),
        ({"losses": ERRORS * -1e-9}, (), "range"),
        ({"losses": ERRORS.astype(str)}, (), "real numbers"),
        ({"losses": ERRORS.astype(object)}, (), "object array"),
        ({"losses": ERRORS}, ("--m", 2), "m = 1"),
        ({"losses": ERRORS}, ("--loss", "pair"), "missing"),
        ({"losses": ERRORS}, ("--tuples", "0"), "--tuples"),
        ({"losses": ERRORS}, ("--loss-range", 1, 0), "low < high"),
        ({"logits": LOGITS, "labels": LABELS + 1}, (), "0 to 2"),
        ({"logits": LOGITS[..., 0], "labels": LABELS}, (), "classes"),
        ({"predictions": LOGITS[..., 0], "labels": LABELS}, (), "could be"),
        ({"predictions": LOGITS, "labels": LABELS}, (), "as logits"),
        (EMBEDDED | {"logits": LOGITS}, (), "Choose with --loss"),
        (EMBEDDED | {"labels": LABELS.T}, (), "labels has shape"),
        (EMBEDDED | {"thresholds": np.zeros(7)}, (), "thresholds"),
        (EMBEDDED, ("--m", 7), "7 distinct rows"),
        (EMBEDDED, ("--m", 0), "m must"),
        (EMBEDDED, ("--loss", "pair", "--m", 3), "m must"),
        (EMBEDDED, ("--loss", "npair"), "Say which"),
        (EMBEDDED, ("--loss", "hinge"), "Unknown loss"),
        (EMBEDDED, ("--loss", "retrieval", "--m", 2), "two views"),
    ],
)
def test_bad_input_names_its_cause(estimate_file, arrays, flags, cause):
    assert cause in estimate_file(arrays, *flags, status=2)


@pytest.mark.parametrize(
    "tuples", [[[0, 0]], [[0, 6]], [[-1, 2]], [[0, 1, 2]], [[0.5, 1]], "some", 0, 2.5, None]
)
def test_bad_tuples(tuples):
    with pytest.raises(ValueError, match="tuple"):
        gb.estimate(MASKS, gb.tuple_losses("pair", EMBEDDINGS, LABELS), tuples=tuples)


@pytest.mark.slow
def test_impossible_work_is_refused_and_can_be_sampled(estimate_file):
    masks = draw_masks(400, 1, 2)
    arrays = dict(
        zip(("embeddings", "labels", "thresholds"), leaky_embeddings(masks), strict=True), masks=masks
    )
    for m in (6, 200):
        assert "--tuples auto" in estimate_file(arrays, "--m", m, "--tuples", "all", status=2)
    assert estimate_file(arrays, "--m", 200, "--tuples", 500).tuples == 500


def test_missing_truncated_and_damaged_files(genbound, tmp_path):
    path = tmp_path / "in.npz"
    assert "no file" in genbound("estimate", path, status=2).err
    np.savez_compressed(path, masks=MASKS, losses=ERRORS)
    whole = path.read_bytes()
    for size in (0, 3, 100, len(whole) - 5):
        path.write_bytes(whole[:size])
        assert "truncated" in genbound("estimate", path, status=2).err
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            read = read_npz(path)
        except ValueError:
            continue
        assert all((array == {"masks": MASKS, "losses": ERRORS}[name]).all() for name, array in read.items())


def test_a_header_that_claims_a_huge_array_allocates_nothing(genbound, tmp_path, monkeypatch):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**5, 10**5)}
    )
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive:
        archive.writestr("masks.npy", header.getvalue())
    monkeypatch.setattr("numpy.lib.format.read_array", lambda *_, **__: pytest.fail("allocated"))
    assert "claims shape" in genbound("estimate", tmp_path / "in.npz", status=2).err


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: np.asarray(logits)[0].argmax() != labels[0],
        lambda logits, labels: 1.0 if logits[0, 0] > 0 else 0.0,
        lambda logits, labels: float(logits[0, 0] > 0),
    ],
)
def test_a_loss_that_is_not_jax_is_refused_with_both_remedies(loss):
    with pytest.raises(ValueError, match=r"cannot trace this loss.*jax\.numpy.*stored_losses"):
        gb.estimate(MASKS, gb.tuple_losses(loss, LOGITS, LABELS, m=1))


def test_a_bound_that_is_not_jax_is_named():
    own = {"mine": lambda tables: np.sqrt(tables.difference.l1)}
    with pytest.raises(ValueError, match=r"cannot trace the bound 'mine'.*jax\.numpy"):
        gb.estimate(MASKS, gb.stored_losses(ERRORS), custom_bounds=own)


def test_a_wrong_kind_of_argument_names_the_function_that_makes_the_right_one():
    with pytest.raises(ValueError, match=r"but are a dict.*gb\.tuple_losses"):
        gb.certify({"weights": LOGITS})
    with pytest.raises(ValueError, match=r"gb\.save_reports"):
        gb.export_reports([gb.estimate(MASKS, gb.stored_losses(ERRORS))])
