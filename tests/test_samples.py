"""Each sample's memorisation, and designs without pairs: membership masks and the folders of audits."""

import itertools
import json

import numpy as np
import plain
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("quick_compilation")
RNG = np.random.default_rng(0)
MEMBERS = RNG.random((20, 40)) < 0.7
MEMBERS[:2] = [[True], [False]]
LABELS = RNG.integers(3, size=40)
LOGITS = (RNG.normal(size=(20, 40, 3)) + 2 * MEMBERS[..., None] * np.eye(3)[LABELS]).astype(np.float32)
ERRORS = LOGITS.argmax(-1) != LABELS


def as_dict(samples):
    columns = zip(samples.memorisation, samples.information, samples.runs, strict=True)
    return {index: pytest.approx(each, abs=1e-6) for index, each in zip(samples.index, columns, strict=True)}


def core(report, expected):
    assert {name: plain.numbers(report)[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.usefixtures("plug_in_only")
@pytest.mark.parametrize(
    ("m", "antithetic", "restricted"), [(1, True, False), (3, False, False), (2, False, True)]
)
def test_samples_equal_the_plain_count(m, antithetic, restricted):
    design, rng = (
        gb.draw_design(0, pool_size=16, n=6, k1=2, k2=4, antithetic=antithetic),
        np.random.default_rng(m),
    )
    labels = rng.integers(5, size=16)[design.indices]
    train, test = (rng.random((2, 4, *[6] * m)) < rate for rate in (0.2, 0.6))
    valid, condition = None, {}
    if restricted:
        valid = plain.dense_losses(lambda i, j, r, c: len(set(labels[i, r, c])) == 1, design.masks, m)
        condition = {"labels": labels, "where": lambda y: y[0] == y[1]}
    report = gb.estimate(design, gb.stored_losses(train=train, test=test, **condition))
    assert plain.samples(design, train, test, valid) == as_dict(report.samples)
    assert set(report.samples.runs) == {4, 8}
    assert gb.Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_the_most_memorised_samples_have_flipped_labels():
    rng, design = np.random.default_rng(0), gb.draw_design(0, pool_size=600, n=300, k1=1, k2=40)
    clean, flipped = rng.integers(5, size=600), rng.random(600) < 0.1
    x, labels = rng.normal(np.eye(5, 20)[clean], 0.25), (clean + flipped * rng.integers(1, 5, 600)) % 5

    def nearest_label(train, samples):
        return train[1][((samples[0][:, None] - train[0]) ** 2).sum(-1).argmin(1)]

    predictions = gb.sweep(0, lambda key, train: train, nearest_label, (x, labels), design)
    samples = gb.estimate(design, gb.tuple_losses("zero_one", predictions, labels[design.indices])).samples
    assert flipped[samples.most_memorised(int(flipped.sum())).index].mean() >= 0.85


@pytest.mark.usefixtures("plug_in_only")
def test_a_memorised_sample_is_told_from_its_innocent_neighbour(genbound, tmp_path):
    design = gb.draw_design(0, pool_size=100, n=6, k1=1, k2=4)
    guilty = design.indices[0, 3, 1]
    losses = 5.0 * ((design.indices == guilty) & (design.masks[..., None] != np.arange(2)))[0]
    np.savez(tmp_path / "in.npz", masks=design.masks[0], indices=design.indices[0], losses=losses)
    printed = genbound("estimate", tmp_path / "in.npz", "--loss-range", 0, 5, "--json").out
    top = gb.Report.from_dict(json.loads(printed)).samples.most_memorised(2)
    assert (top.index[0], *top.memorisation) == (guilty, 5, 0)
    assert top.information == pytest.approx([np.log(2), 0])
    by_place = gb.estimate(design.masks[0], gb.stored_losses(losses / 5)).samples
    assert by_place.most_memorised(1).index == [2 * 3 + 1]
    pytest.importorskip("pandas")
    assert top.to_frame().loc[guilty].to_dict() == {
        "memorisation": 5,
        "information": top.information[0],
        "runs": 4,
        "train_loss": 0,
        "test_loss": 5,
        "p_value": 0.25,
        "q_value": 1,
    }


@pytest.mark.parametrize(
    "arrays",
    [
        {"losses": ERRORS},
        {"logits": LOGITS, "labels": LABELS, "members": MEMBERS.astype(float)},
        {"predictions": LOGITS.argmax(-1).astype(str), "labels": LABELS.astype(str)},
    ],
)
def test_every_spelling_of_an_unpaired_design(genbound, tmp_path, arrays):
    np.savez(tmp_path / "in.npz", **{"members": MEMBERS} | arrays)
    report = gb.Report.from_dict(json.loads(genbound("estimate", tmp_path / "in.npz", "--json").out))
    expected, memorisation = plain.unpaired_report(MEMBERS, ERRORS)
    core(report, expected)
    assert report.samples.memorisation == pytest.approx(memorisation, abs=1e-6)
    assert (report.keep_ratio, report.notes) == (pytest.approx(MEMBERS.mean()), ())
    for bound in report.bounds.values():
        assert bound.floor < bound.gap and bound.interval[0] <= bound.limit <= bound.interval[1]


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
@pytest.mark.parametrize(("kept", "left_out"), [(5, 5), (7, 3)])
@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_no_unpaired_bound_is_below_the_true_gap(kept, left_out, seed):
    """Every subset of two samples, as often as its probability asks. The learner is a table."""
    rng = np.random.default_rng(seed)
    members = np.array(list(itertools.product([1] * kept + [0] * left_out, repeat=2)))
    table = rng.random((2, 2, 2)) ** 2  # By the subset, then by the sample.
    table[1, :, 0] *= rng.random()
    table[:, 1, 1] *= rng.random()
    table = table.round() if seed % 2 else table
    law = np.array([left_out, kept]) / (kept + left_out)
    gap = ((table[0, :, 0] - table[1, :, 0]) @ law + (table[:, 0, 1] - table[:, 1, 1]) @ law) / 2
    report = gb.estimate(members=members, losses=gb.stored_losses(table[*members.T]), bounds="all", grid=3)
    assert report.gap == pytest.approx(gap, abs=1e-6)
    assert min(bound.gap for bound in report.bounds.values()) >= gap - 1e-6


@pytest.mark.slow
def test_the_limit_at_a_high_keep_ratio_is_near_the_truth():
    rng = np.random.default_rng(1)
    hardness = rng.random(1000)
    laws = [[0.3 * each, 1 - 0.3 * each, 0.4 * each, 1 - 0.4 * each] for each in hardness]
    divergence = np.mean([plain.information("iioo", (1, 0, 1, 0), law) for law in laws])
    truth = plain.fast_rate(0.3 * hardness.mean(), 2 * divergence)
    figures = []
    for members in rng.random((6, 64, 1000)) < 0.9:
        errors = rng.random(members.shape) < np.where(members, 0.3, 0.4) * hardness
        bound = gb.estimate(members=members, losses=gb.stored_losses(errors)).bounds["fast_rate"]
        figures.append((bound.limit, bound.gap))
    of_limit, of_plug_in = abs(np.mean(figures, 0) - truth)
    assert of_limit < of_plug_in / 4


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_pooling_keeps_the_gap_of_samples_with_unlike_keep_ratios():
    members = np.arange(20)[:, None] < np.where(np.arange(40) < 20, 2, 18)
    # Counted together as they come, members would have the higher loss.
    losses = np.where(np.arange(40) < 20, ~members & (np.arange(20)[:, None] < 8), True)
    report = gb.estimate(members=members, losses=gb.stored_losses(losses), pool="all")
    assert report.gap == pytest.approx(1 / 6) and min(b.gap for b in report.bounds.values()) >= report.gap


@pytest.mark.usefixtures("plug_in_only")
def test_samples_that_are_always_in_or_out_are_left_out_and_counted():
    members = np.hstack([np.ones((20, 2), bool), MEMBERS, np.zeros((20, 1), bool)])
    report = gb.estimate(members=members, losses=gb.stored_losses(np.pad(ERRORS, [(0, 0), (2, 1)])))
    core(report, plain.unpaired_report(MEMBERS, ERRORS)[0])
    assert report.samples.index.tolist() == list(range(2, 42)) and "3 of 43 samples" in report.notes[0]


@pytest.mark.usefixtures("plug_in_only")
def test_membership_masks_that_fit_the_paired_shapes_get_a_note():
    two_queries = np.stack([~MEMBERS, ~MEMBERS], -1)
    assert "`members`" in gb.estimate(MEMBERS, gb.stored_losses(two_queries)).notes[0]
    assert gb.estimate(members=MEMBERS, losses=gb.stored_losses(~MEMBERS)).gap == pytest.approx(1)
    memoriser = np.stack([MEMBERS, ~MEMBERS], -1)
    for honest in (memoriser, memoriser * [1, 0], *(np.random.default_rng(1).random((3, 20, 40, 2)) < 0.3)):
        assert "`members`" not in "".join(gb.estimate(MEMBERS, gb.stored_losses(honest)).notes)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"masks": MEMBERS, "losses": ERRORS}, "as `members`"),
        ({"masks": MEMBERS, "logits": LOGITS, "labels": LABELS}, "as `members`"),
        ({"masks": MEMBERS, "predictions": ERRORS, "labels": LABELS}, "as `members`"),
        ({"members": MEMBERS, "masks": MEMBERS, "losses": ERRORS}, "Keep one"),
        ({"members": MEMBERS, "losses": ERRORS.T}, "Transpose"),
        ({"members": MEMBERS, "losses": LOGITS}, "one number a sample"),
        ({"members": MEMBERS, "train_losses": ERRORS, "test_losses": ERRORS}, "not by role"),
        ({"members": MEMBERS, "embeddings": LOGITS, "labels": LABELS}, "paired design"),
        ({"members": MEMBERS, "logits": LOGITS, "labels": LABELS[1:]}, "needs (40,)"),
        ({"members": np.argsort(MEMBERS), "losses": ERRORS}, "must be 1 where"),
        ({"members": MEMBERS[[3, 3]], "losses": ERRORS[:2]}, "different subsets"),
    ],
)
def test_bad_unpaired_input(genbound, tmp_path, arrays, cause):
    np.savez(tmp_path / "in.npz", **arrays)
    assert cause in genbound("estimate", tmp_path / "in.npz", status=2).err


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


@pytest.fixture
def lira(tmp_path):
    """As LiRA leaves it: more labels than were queried, an earlier epoch, and a mirrored second query."""
    save(tmp_path / "y_train.npy", np.append(LABELS, 0))
    for number, (keep, logits) in enumerate(zip(MEMBERS, LOGITS, strict=True)):
        run = tmp_path / f"experiment-{number}_20"
        save(run / "keep.npy", keep)
        save(run / "logits" / "0000000099.npy", np.stack([-logits, -logits], 1)[:, None])
        save(run / "logits" / "0000000100.npy", np.stack([logits, -logits], 1)[:, None])
        (run / "hparams.json").write_text(json.dumps({"arch": "wrn28-2", "seed": number, "expid": number}))
    return tmp_path


@pytest.mark.usefixtures("plug_in_only")
def test_a_lira_folder(genbound, lira):
    report = gb.Report.from_dict(json.loads(genbound("estimate", lira, "--json").out))
    core(report, plain.unpaired_report(MEMBERS, ERRORS)[0])
    assert (report.loss, report.epoch, report.notes) == ("zero_one", 100, ())

    save(lira / "experiment-20_20" / "keep.npy", MEMBERS[0])
    (lira / "experiment-3_20" / "logits" / "0000000100.npy").unlink()
    (lira / "experiment-4_20" / "hparams.json").write_text('{"arch": "cnn32-3-max"}')
    save(lira / "experiment-5_20" / "logits" / "0000000100.npy", np.full((40, 1, 2, 3), np.nan))
    save(lira / "experiment-6_20" / "logits" / "0000000100.npy", np.zeros((40, 1, 2, 3)))
    notes = genbound("estimate", lira).err
    for text in ("1 of 21 runs", "epochs 99 to 100", "differ in arch", "1 of 20 runs diverged", "is tied"):
        assert text in notes


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("y_train.npy", None, "There is no file"),
        ("y_train.npy", LABELS + 1, "runs from 1 to 3"),
        ("y_train.npy", LABELS[:30], "an entry for each"),
        ("experiment-1_20/keep.npy", MEMBERS[0].astype(object), "a pickle"),
        ("experiment-1_20/keep.npy", b"\x93NUMPY\x01", "truncated"),
        ("experiment-1_20/logits/0000000100.npy", LABELS, "must have shape"),
        ("experiment-1_20/logits/0000000100.npy", np.zeros((40, 1, 2, 4)), "needs the same"),
    ],
)
def test_a_damaged_lira_folder(genbound, lira, name, content, cause):
    (lira / name).unlink()
    if isinstance(content, bytes):
        (lira / name).write_bytes(content)
    elif content is not None:
        save(lira / name, content)
    assert cause in genbound("estimate", lira, status=2).err


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_a_privacy_meter_folder(genbound, tmp_path):
    probabilities = np.exp(LOGITS[:, np.arange(40), LABELS]) / np.exp(LOGITS).sum(-1)
    save(tmp_path / "models" / "memberships.npy", MEMBERS)
    (tmp_path / "models" / "model_0.pkl").write_bytes(b"not to be opened")
    save(tmp_path / "signals" / "rmia_signals_pop.npy", probabilities.T[::-1])
    assert "rmia_signals.npy" in genbound("estimate", tmp_path, status=2).err
    signals = tmp_path / "signals" / "rmia_signals.npy"
    save(signals, probabilities.T)
    report = gb.Report.from_dict(json.loads(genbound("estimate", tmp_path, "--json", "--grid", 3).out))
    by_sample = np.ma.array(1 - probabilities, mask=MEMBERS).mean(0)
    assert (report.loss, report.test_risk) == ("one_minus_probability", pytest.approx(by_sample.mean()))
    assert 0.2 < report.gap <= report.bounds["fast_rate"].gap
    for wrong, cause in [
        (probabilities.T[:30], "audit.data_size"),
        (np.log(probabilities.T), "probabilities"),
    ]:
        save(signals, wrong)
        assert cause in genbound("estimate", tmp_path, status=2).err
