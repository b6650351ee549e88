"""Made-up patients with several rows each, from a study or the command to a report."""

import json

import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")

# A patient's label is a coin flip, so on new patients every learner is wrong half of the time.
RNG = np.random.default_rng(0)
PATIENT = np.arange(100).repeat(4)
X = (RNG.normal(size=(100, 8))[PATIENT] + 0.01 * RNG.normal(size=(400, 8))).astype(np.float32)
Y = RNG.integers(2, size=100)[PATIENT]
FRAME = pd.DataFrame(X, index=RNG.permutation(400) + 1000).add_prefix("x")
IDS = pd.Series([f"P{number:03}" for number in PATIENT], FRAME.index)


def nearest(train, samples):
    return train[1][jnp.argmin(((samples[0][:, None] - train[0]) ** 2).sum(-1), 1)]


def study(learners, data=(X, Y), **options):
    with joblib.parallel_config(n_jobs=1):
        return gb.study(0, learners, data, **{"loss": "zero_one", "n": 40, "k1": 2, "k2": 4} | options)


def test_both_kinds_of_learner_show_the_gap_on_new_patients(genbound, tmp_path):
    learners = {"estimator": KNeighborsClassifier(1), "jax": (lambda key, train: train, nearest)}
    estimator, in_jax = reports = study(learners, groups=PATIENT, out=tmp_path)
    assert (estimator.per_group, estimator.train_risk) == (4, 0)
    assert in_jax.gap == estimator.gap == pytest.approx(0.5, abs=0.12)
    cells = json.loads(genbound("estimate", tmp_path, "--json").out)["cells"]
    assert [gb.Report.from_dict(cell) for cell in cells] == reports
    (by_rows,) = study(KNeighborsClassifier(1), n=160)
    assert by_rows.gap < 0.2


def test_groups_are_aligned_by_their_index():
    (aligned,) = study(KNeighborsClassifier(1), (FRAME, Y), groups=IDS.sort_index(), per_group=2)
    (by_position,) = study(KNeighborsClassifier(1), (FRAME, Y), groups=PATIENT, per_group=2)
    assert aligned == by_position and aligned.per_group == 2


def test_only_copies_in_other_groups_are_noted():
    copies = X[PATIENT * 4]
    assert "repeat" not in " ".join(study(KNeighborsClassifier(1), (copies, Y), groups=PATIENT)[0].notes)
    split = np.where(np.arange(400) == 0, 100, PATIENT)
    (report,) = study(KNeighborsClassifier(1), (copies, Y), groups=split)
    assert "1 of 400 samples repeat an earlier one in another group" in " ".join(report.notes)


@pytest.mark.parametrize(
    "frame",
    [FRAME.assign(patient_id=PATIENT), FRAME.set_index(IDS.rename("speaker"))],
    ids=["column", "index"],
)
def test_a_repeated_identifier_must_be_explained(frame):
    with pytest.raises(
        ValueError, match="looks like an identifier, and it repeats, with 100 values in 400 rows"
    ):
        study(KNeighborsClassifier(1), (frame, Y))
    assert study(KNeighborsClassifier(1), (frame, Y), groups=False)[0].per_group is None


@pytest.mark.slow
def test_the_command_holds_out_whole_patients(genbound, tmp_path):
    FRAME.assign(patient_id=IDS, outcome=Y).to_csv(tmp_path / "visits.csv", index=False)
    table = (
        "run",
        "table",
        "--data",
        tmp_path / "visits.csv",
        "--label",
        "outcome",
        "--out",
        tmp_path / "run",
    )
    sizes = ("--n", 40, "--m", 1, "--k1", 2, "--k2", 4, "--epochs", 60, "--learning-rate", 0.01)
    assert "--groups patient_id" in genbound(*table, *sizes, status=2).err
    genbound(*table, *sizes, "--groups", "patient_id")
    (report,) = gb.load_reports(tmp_path / "run")
    assert report.per_group == 4 and report.train_risk < 0.1 and report.test_risk > 0.35
    assert gb.Report.from_dict(json.loads(genbound("estimate", tmp_path / "run", "--json").out)) == report
