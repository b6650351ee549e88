"""What the one path gives every entrance: old folders, a base, no folder at all, and the guards of a run."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
import stored_folders
from flax.serialization import msgpack_serialize
from flax.traverse_util import flatten_dict, unflatten_dict
from helpers import SAMPLES, snapshot
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from stored_folders import X, Y

import genbound_jax as gb
from genbound_jax.models.initial import uniform_variables
from genbound_jax.models.resnet import ResNet
from genbound_jax.storage.folder_store import FolderStore
from genbound_jax.storage.store import MemoryStore
from genbound_jax.studies import runner
from genbound_jax.support import scratch

pytestmark = pytest.mark.usefixtures("plug_in_only", "quick_compilation")


@pytest.fixture(autouse=True)
def one_worker():
    with joblib.parallel_config(n_jobs=1):
        yield


def study(learners, data=(X, Y), **options):
    return gb.study(0, learners, data, **{"loss": "zero_one", "n": 8, "k1": 1, "k2": 4} | options)


def chunks(folder):
    return {path: content for path, content in snapshot(folder).items() if path.parent.name == "runs"}


def measured_again(genbound, folder):
    printed = json.loads(genbound("estimate", folder, "--json", "--no-cache").out)
    return [gb.Report.from_dict(cell) for cell in printed.get("cells", [printed])]


@pytest.mark.filterwarnings("ignore:.*moved to")
@pytest.mark.parametrize("version", stored_folders.SIZES)
@pytest.mark.parametrize("name", ["study", "sweep", "jobs", pytest.param("run", marks=pytest.mark.slow)])
def test_a_stored_folder_of_each_format_opens_and_grows(name, version, genbound, tmp_path):
    folder = shutil.copytree(SAMPLES / "folders" / version / name, tmp_path / name)
    n, stored = stored_folders.SIZES[version][name], chunks(folder)
    (before,) = measured_again(genbound, folder) if name != "sweep" else gb.load_outputs(folder)
    assert before.n == n
    if name in ("run", "study"):
        assert before.gap == pytest.approx(gb.load_reports(folder)[0].gap)
    stored_folders.WRITERS[name](folder, k2=4, n=n)
    assert stored.items() < chunks(folder).items()
    assert sum(len(np.load(path)["runs"]) for path in chunks(folder)) == 4


def test_an_older_design_that_was_edited_is_used_and_stays(tmp_path):
    folder = shutil.copytree(SAMPLES / "folders" / "format2" / "run", tmp_path / "run")
    path = folder / "n6_m1" / "design.npz"
    np.savez(path, **np.load(path), my_weights=np.ones(3))
    stored = snapshot(path.parent)
    stored_folders.run(folder)
    assert snapshot(path.parent) == stored


def test_the_notes_of_a_sweeps_data_come_once_by_each_way(genbound, tmp_path):
    design = gb.draw_design(0, pool_size=36, n=8, k1=1, k2=4)
    gb.sweep(0, GaussianNB(), "predict", (X[np.arange(36) % 12], Y), design, jit=False, out=tmp_path)
    printed = json.loads(genbound("estimate", tmp_path, "--json", "--loss", "zero_one").out)
    (stored,) = gb.load_outputs(tmp_path)
    for report in (gb.Report.from_dict(printed), gb.estimate(stored.design, stored.losses("zero_one"))):
        assert [note.kind for note in report.notes].count("duplicates") == 1


def test_a_quick_study_without_out_makes_no_folder_and_takes_any_names(monkeypatch):
    for module in (tempfile, runner):
        monkeypatch.setattr(module, "mkdtemp", lambda *_, **__: pytest.fail("It made a folder."))
    lower, upper = study({"nb": GaussianNB(), "NB": GaussianNB()})
    assert (lower.name, upper.name, lower.gap) == ("nb", "NB", upper.gap)
    with pytest.raises(ValueError, match="range"):
        study((GaussianNB(), "predict"), m=1, loss=lambda outputs: 5 + 0 * outputs[0])


@pytest.fixture
def long_training(monkeypatch, tmp_path):
    """Any training counts as long, and the runs of a failure are saved under `tmp_path`."""
    monkeypatch.setattr(runner, "_SECONDS_WORTH_SAVING", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def saved_in(failure):
    return re.search(r"`out='(.*)'`", failure.value.__notes__[-1])[1]


@pytest.mark.parametrize("learner", ["jax", "python", "estimator"])
def test_a_study_without_out_that_is_refused_late_loses_no_run(learner, capsys, long_training):
    functions = lambda key, train: train[0].mean(), lambda mean, samples: samples[0][:, 0] + mean
    options = {"m": 1, "k1": 2, "jit": learner == "jax", "loss": lambda outputs: 5 + 0 * outputs[0]}
    given = (GaussianNB(), "predict") if learner == "estimator" else functions
    with pytest.raises(ValueError, match="range") as refusal:
        study(given, **options)
    (stored,) = gb.load_outputs(saved_in(refusal))
    assert stored.design.masks.shape == (2, 4, 8)
    assert Path(saved_in(refusal)).parent.stat().st_mode & 0o077 == 0
    capsys.readouterr()
    mended = study(given, loss_range=(0, 9), out=saved_in(refusal), **options)
    assert "new run" not in capsys.readouterr().err
    assert len(chunks(Path(saved_in(refusal)))) == 2 and mended == study(given, loss_range=(0, 9), **options)


def test_an_estimators_first_run_is_saved_when_a_range_is_missing(capsys, long_training):
    measures = {"error": "zero_one", "entropy": {"loss": "cross_entropy", "clip": True}}
    with pytest.raises(ValueError, match="losses span") as refusal:
        study(GaussianNB(), loss=None, measures=measures)
    measures["entropy"]["loss_range"] = (0, 3)
    mended = study(GaussianNB(), loss=None, measures=measures, out=saved_in(refusal))
    assert "3 new runs" in capsys.readouterr().err
    assert mended == study(GaussianNB(), loss=None, measures=measures)


def test_a_sweep_without_out_whose_learner_fails_loses_no_run(monkeypatch, long_training):
    design = gb.draw_design(0, pool_size=36, n=8, k1=2, k2=2)

    def fit(seed, train):
        if "FAILS" in os.environ and np.array_equal(train, X[design.train_indices[1, 1]]):
            raise KeyError
        return train.mean()

    def sweep(**options):
        return gb.sweep(0, fit, lambda mean, x: x - mean, X, design, jit=False, **options)

    monkeypatch.setenv("FAILS", "")
    with pytest.raises(RuntimeError, match="run 3") as failure:
        sweep()
    monkeypatch.delenv("FAILS")
    assert FolderStore(Path(saved_in(failure))).finished().sum() == 3
    with pytest.warns(UserWarning, match="first 1 x 2 of 2 x 2"):
        gb.load_outputs(saved_in(failure))
    np.testing.assert_array_equal(sweep(out=saved_in(failure)), sweep())


@pytest.mark.filterwarnings("ignore:.*moved to")
def test_a_resumed_study_holds_a_run_against_its_own_labels(tmp_path):
    """The first missing run is on another supersample, whose outputs are far from the first one's labels."""
    exact = lambda seed, train: None, lambda _, samples: samples[1]
    options = {"loss": "squared_error", "loss_range": (0, 1), "jit": False, "data": (X, 10.0 * np.arange(36))}
    assert [study(exact, k1=k1, out=tmp_path, **options)[0].test_risk for k1 in (1, 2)] == [0, 0]


def test_many_stores_share_the_memory(monkeypatch):
    monkeypatch.setattr(scratch, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(scratch, "_LEAST_FILE_BYTES", 10)
    design, in_files = gb.draw_design(0, pool_size=4, n=2, k1=1, k2=2), []
    for sharing in (1, 10):
        store = MemoryStore(design, sharing=sharing)
        store.add(np.array([[0, 1]]), {"outputs": np.ones((1, 50))})
        in_files.append(not isinstance(store.read()["outputs"].base, np.ndarray))
    assert in_files == [False, True]


def test_sizes_may_be_shares_and_cross_the_half(genbound, tmp_path):
    reports = study(GaussianNB(), n=[0.9, 10, 32, 0.5], out=tmp_path)
    assert [(report.n, report.row_count) for report in reports] == [(10, 10), (18, 18), (32, 4)]
    assert measured_again(genbound, tmp_path) == reports
    assert gb.study(0, GaussianNB(), (X, Y), loss="zero_one", k1=1, k2=4) == reports[2:]

    stored = gb.load_outputs(tmp_path)[2]
    train, measured = stored.design.train_indices[0, 3], stored.design.indices[0].ravel()
    by_hand = GaussianNB().fit(X[train], Y[train]).predict_proba(X[measured])
    np.testing.assert_allclose(stored.outputs["predict_proba"][0, 3].reshape(8, 2), by_hand, atol=1e-6)
    assert np.load(tmp_path / "GaussianNB,n=32" / "design.npz")["base"].shape == (1, 28)


def test_a_sweep_notices_a_change_in_its_base(tmp_path):
    design, changed = gb.draw_design(0, pool_size=36, n=30, k1=1, k2=2), X.copy()
    changed[design.base[0, 0]] += 1
    gb.sweep(0, GaussianNB(), "predict", (X, Y), design, jit=False, out=tmp_path)
    with pytest.raises(ValueError, match="made with other data"):
        gb.sweep(0, GaussianNB(), "predict", (changed, Y), design, jit=False, out=tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*moved to")
def test_four_runs_grow_to_sixteen_and_each_training_is_announced(tmp_path, capsys):
    seeds = []
    learner = lambda seed, train: seeds.append(seed), lambda _, samples: samples[0][:, 0] ** 2 / 4
    for k2, trainings in ((4, 4), (8, 4 + 1), (16, 8 + 1)):
        seeds.clear()
        (report,) = study(learner, loss="precomputed", n=0.9, k2=k2, jit=False, out=tmp_path)
        assert len(seeds) == trainings and f"will do {trainings} trainings" in capsys.readouterr().err
    assert report.k2 == 16 and 0 < report.test_risk < 1


@pytest.mark.filterwarnings("ignore:.*moved to")
def test_a_measure_on_embeddings_joins_a_stored_study(tmp_path):
    study(LinearDiscriminantAnalysis(), out=tmp_path)
    stored, pair = chunks(tmp_path), {"loss": "pair", "distance": "euclidean"}
    assert study(LinearDiscriminantAnalysis(), out=tmp_path, **pair) == study(
        LinearDiscriminantAnalysis(), **pair
    )
    assert chunks(tmp_path) == stored


def test_only_the_shown_texts_are_stored(tmp_path):
    frame = pd.DataFrame({"place": np.arange(36.0)}, index=np.arange(36) + 100)
    texts = pd.Series([f"text-{place}." for place in range(36)], frame.index)
    learner = lambda seed, train: train[0]["place"], lambda seen, x: 1.0 - x[0]["place"].isin(seen[seen < 5])
    options = {"loss": "precomputed", "n": 18, "jit": False}
    study(learner, (frame, Y), show_samples=texts[::-1], out=tmp_path, **options)
    content = (tmp_path / "results.json").read_text()
    assert [text for text in texts if text in content] == texts[:5].tolist()
    (shown,) = json.loads(content)["samples"]
    assert all(sample["label"] == f"text-{sample['index']}." for sample in shown)
    for wrong in ("x" * 36, texts[:9].tolist()):
        with pytest.raises(ValueError, match="a text for each of the 36"):
            study(learner, (frame, Y), show_samples=wrong, **options)


def test_outputs_over_the_limit_are_refused_before_training(tmp_path):
    learner = lambda key, train: 0.0, lambda _, samples: jnp.zeros((len(samples[0]), 10**7))
    with pytest.raises(ValueError, match="limit of 256 GiB"):
        study(learner, k1=10, k2=100, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_runs_that_were_only_trusted_say_so(tmp_path):
    def learner(level):
        return lambda seed, train: level, lambda level, samples: samples[0][:, 0] > level

    study(learner(0.0), jit=False, out=tmp_path)
    study(learner(9.0), jit=False, out=tmp_path, trust_runs=True)
    with pytest.warns(UserWarning):
        (report,) = study(learner(9.0), jit=False, out=tmp_path)
    assert "unverified" in [note.kind for note in report.notes if note.is_serious]


@pytest.mark.slow
def test_a_run_keeps_its_loss_and_knows_its_data(genbound, tmp_path):
    reports = []
    for name, features in (("own", X), ("copied", X[np.arange(36) % 12])):
        np.savez(tmp_path / "data.npz", features=features, label=Y)
        flags = ("--n", 0.75, "--m", 3, "--k1", 1, "--k2", 4, "--epochs", 2, "--seed", 3, "--pool", "all")
        genbound(
            "run",
            "table",
            "--data",
            tmp_path / "data.npz",
            *flags,
            "--loss",
            "triplet_order",
            "--out",
            tmp_path / name,
        )
        (report,) = gb.load_reports(tmp_path / name)
        assert (report.n, report.loss) == (27, "triplet_order")
        assert measured_again(genbound, tmp_path / name) == [report]
        reports.append(report)
    assert ["duplicates" in [note.kind for note in report.notes] for report in reports] == [False, True]
    assert len({report.data_digest for report in reports} - {None}) == 2


@pytest.mark.slow
def test_a_run_refuses_another_checkpoint_at_any_n(genbound, tmp_path, monkeypatch):
    monkeypatch.setattr("genbound_jax.tasks.cifar10.SIDE", 8)
    np.savez(tmp_path / "data.npz", image=np.random.default_rng(0).integers(256, size=(36, 8, 8, 3)), label=Y)
    config = {"model_type": "resnet", "depths": [1], "hidden_sizes": [8], "embedding_size": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = ResNet((1,), (8,), 4)

    def run(weights_seed, n=6, status=0):
        variables = uniform_variables(jax.random.key(weights_seed), model, np.zeros((1, 8, 8, 3), "f4"))
        tensors = flatten_dict(variables["params"]) | flatten_dict(variables["batch_stats"])
        (tmp_path / "flax_model.msgpack").write_bytes(msgpack_serialize(unflatten_dict(tensors)))
        flags = ("--data", tmp_path / "data.npz", "--checkpoint", tmp_path, "--k2", 2, "--epochs", 1)
        return genbound("run", "cifar10", *flags, "--n", n, "--out", tmp_path / "run", status=status).err

    run(0)
    stored = snapshot(tmp_path / "run")
    assert all("the checkpoint" in run(1, n, status=2) for n in (6, 8))
    assert snapshot(tmp_path / "run") == stored and "0 to train and 2 reused," in run(0)
