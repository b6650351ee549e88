"""The layouts of an audit's folder. Each remedy in a refusal is followed, and must work."""

import json

import numpy as np
import pytest

from genbound_jax.studies.audits import read_audit

LABELS = np.arange(12) % 3
KEEP = np.arange(3)[:, None] == LABELS


def lira_folder(folder, shifts):
    """Three runs. The file of each name predicts the label plus its shift, in its first query alone."""
    np.save(folder / "y_train.npy", LABELS)
    for number in range(3):
        run = folder / f"experiment-{number}_3"
        for name, shift in {"ckpt/0000000020.npy": 2, **shifts}.items():
            logits = np.eye(3)[(LABELS + shift) % 3]
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(run / name, np.stack([logits, -logits], 1)[:, None])
        np.save(run / "keep.npy", KEEP[number])
    return folder


@pytest.mark.parametrize(
    ("shifts", "notes"),
    [
        ({"logits/0000000020_0002.npy": 0}, []),
        ({"logits/9_2.npy": 1, "logits/20_18.npy": 2, "logits/20_2.npy": 0, "logits/19.npy": 1}, []),
        ({"logits/0000000020_0018.npy": 0}, ["queries"]),
        ({"logits/20.npy": 0, "logits/30_noise.npy": 1}, ["passed_over"]),
    ],
)
def test_the_last_epoch_is_read_with_the_fewest_queries(tmp_path, shifts, notes):
    audit = read_audit(lira_folder(tmp_path, shifts))
    assert audit.epoch == 20 and (audit.arrays["predictions"] == LABELS).all()
    assert [note.kind for note in audit.notes] == notes


def is_read_rightly(folder):
    arrays = read_audit(folder).arrays
    return (arrays["predictions"] == LABELS).all() and (arrays["members"] == KEEP).all()


def change_each(folder, name, change):
    for path in folder.glob(f"*/{name}"):
        np.save(path, change(np.load(path)))


@pytest.mark.parametrize("name", ["logits.npy", "logits/1.npy"])
@pytest.mark.parametrize("axes", [np.s_[:, 0, 0], np.s_[:, 0], np.s_[:]], ids=["2 axes", "3 axes", "4 axes"])
def test_each_usual_shape_is_read_under_either_name(tmp_path, name, axes):
    change_each(lira_folder(tmp_path, {name: 0}), name, lambda logits: logits[axes])
    assert is_read_rightly(tmp_path) and not read_audit(tmp_path).notes


@pytest.mark.parametrize("name", ["logits/final.npy", "outputs.npy", "logits/train/20.npy"])
@pytest.mark.parametrize("new_name", ["logits.npy", "logits/20.npy", "logits/20_2.npy"])
def test_one_message_names_other_files_and_missing_labels(tmp_path, name, new_name):
    (lira_folder(tmp_path, {name: 0}) / "y_train.npy").unlink()
    with pytest.raises(ValueError, match=f"passed over: experiment-0_3/{name}, .*EPOCH_QUERIES.*y_train.npy"):
        read_audit(tmp_path)
    for run in tmp_path.iterdir():
        (run / new_name).parent.mkdir(exist_ok=True)
        (run / name).rename(run / new_name)
    np.save(tmp_path / "y_train.npy", LABELS)
    assert is_read_rightly(tmp_path)


def test_runs_with_no_logits_at_all(tmp_path):
    with pytest.raises(ValueError, match=r"0 in .* have logits\. Run LiRA's inference"):
        read_audit(lira_folder(tmp_path, {}))
    assert is_read_rightly(lira_folder(tmp_path, {"logits/0000000020.npy": 0}))


@pytest.mark.parametrize(
    ("name", "fault", "remedy", "followed"),
    [
        ("logits.npy", lambda x: x[:, 0].swapaxes(0, 1), "on its first axis", lambda x: x.swapaxes(0, 1)),
        ("logits.npy", lambda x: x[None], "Save it in that shape", lambda x: x[0]),
        ("keep.npy", np.flatnonzero, r"np.isin\(np.arange", lambda keep: np.isin(np.arange(12), keep)),
        ("keep.npy", lambda keep: keep[:, None], "Save it in that shape", np.ravel),
    ],
)
def test_the_remedy_for_an_array_works(tmp_path, name, fault, remedy, followed):
    change_each(lira_folder(tmp_path, {"logits.npy": 0}), name, fault)
    with pytest.raises(ValueError, match=remedy):
        read_audit(tmp_path)
    change_each(tmp_path, name, followed)
    assert is_read_rightly(tmp_path)


def test_the_remedies_for_a_privacy_meter_folder_work(tmp_path):
    for part in ("models", "signals"):
        (tmp_path / part).mkdir()
    np.save(tmp_path / "models/memberships.npy", KEEP)
    signals = np.full((12, 3), 0.75)
    for wrong, remedy in [(None, "whole folder"), (signals[:6], "audit.data_size"), (-signals, "again")]:
        if wrong is not None:
            np.save(tmp_path / "signals/rmia_signals.npy", wrong)
        with pytest.raises(ValueError, match=remedy):
            read_audit(tmp_path)
    np.save(tmp_path / "signals/rmia_signals.npy", signals)
    assert (read_audit(tmp_path).arrays["losses"] == 0.25).all()


def test_the_command_leads_from_one_run_without_labels_to_a_report(genbound, tmp_path):
    (lira_folder(tmp_path, {"logits.npy": 1}) / "y_train.npy").unlink()
    assert "holds all runs" in " ".join(
        genbound("estimate", tmp_path / "experiment-0_3", status=2).err.split()
    )
    assert "y_train.npy" in genbound("estimate", tmp_path, status=2).err
    np.save(tmp_path / "y_train.npy", LABELS)
    assert json.loads(genbound("estimate", tmp_path, "--json").out)["test_risk"] == 1
