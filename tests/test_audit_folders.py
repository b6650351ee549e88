"""The names of the files in LiRA's folders."""

import numpy as np
import pytest

from genbound_jax.studies.audits import read_audit

LABELS = np.arange(12) % 3


def lira_folder(folder, shifts):
    """Three runs. The file of each name predicts the label plus its shift, in its first query alone."""
    np.save(folder / "y_train.npy", LABELS)
    for number in range(3):
        run = folder / f"experiment-{number}_3"
        for name, shift in {"ckpt/0000000020.npy": 2, **shifts}.items():
            logits = np.eye(3)[(LABELS + shift) % 3]
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(run / name, np.stack([logits, -logits], 1)[:, None])
        np.save(run / "keep.npy", np.arange(12) % 3 == number)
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


@pytest.mark.parametrize("name", ["logits/final.npy", "logits.npy", "logits/train/20.npy", "outputs/20.npy"])
def test_files_of_another_layout_are_named(tmp_path, name):
    with pytest.raises(ValueError, match=f"passed over: experiment-0_3/{name}, .*EPOCH_QUERIES"):
        read_audit(lira_folder(tmp_path, {name: 0}))


def test_runs_with_no_logits_at_all(tmp_path):
    with pytest.raises(ValueError, match=r"0 in .* have logits\. Run LiRA's inference"):
        read_audit(lira_folder(tmp_path, {}))
