"""No sweep, run or job replaces, moves or removes a file that the user wrote or edited."""

import json

import joblib
import numpy as np
import pytest
from helpers import snapshot

import genbound_jax as gb
from genbound_jax.storage.folders import work_in
from genbound_jax.storage.jobs import create_jobs
from genbound_jax.studies.runner import trained
from genbound_jax.tasks.defaults import load_task
from genbound_jax.tasks.flags import RunFlags
from genbound_jax.tasks.planning import _plan


def design(k1=1, k2=2):
    return gb.draw_design(0, pool_size=20, n=4, k1=k1, k2=k2)


def sweep(out, k2=2, **options):
    data = np.arange(20.0), np.arange(20) % 2
    with joblib.parallel_config(n_jobs=1):
        learner = lambda seed, train: train[0].mean(), lambda mean, samples: samples[0] - mean
        return gb.sweep(0, *learner, data, design(k2=k2), jit=False, out=out, **options)


def run(out, k2=2):
    """What `genbound run` writes before it trains."""
    flags = RunFlags(n=(4,), m=(1,), k1=1, k2=k2, out=out)
    with trained(_plan(load_task("synthetic", flags))):
        pass


def edit(path, **arrays):
    np.savez(path, **dict(np.load(path)) | arrays)


def refused_untouched(folder, action, cause="Choose another|Move it away"):
    before = snapshot(folder)
    with pytest.raises(ValueError, match=cause):
        action()
    assert snapshot(folder) == before


WRITERS = {"sweep": sweep, "run": run, "jobs": lambda out, k2=2: create_jobs(out, design(k1=k2 // 2))}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_a_design_of_the_users_stays(writer, tmp_path):
    (tmp_path / "design.npz").write_text("my notes")
    refused_untouched(tmp_path, lambda: writer(tmp_path))
    np.savez(tmp_path / "design.npz", matrix=np.eye(2))
    refused_untouched(tmp_path, lambda: writer(tmp_path))


@pytest.mark.filterwarnings("ignore:.*settings.json")
@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
def test_an_edited_design_is_used_but_never_replaced(writer, tmp_path):
    writer(tmp_path)
    (path,) = tmp_path.rglob("design.npz")
    edit(path, my_weights=np.ones(20))
    edited = path.read_bytes()
    writer(tmp_path)
    with pytest.raises(ValueError, match="was edited"):
        writer(tmp_path, k2=4)
    assert path.read_bytes() == edited


def test_other_files_in_a_sweeps_folder_stay(tmp_path):
    (tmp_path / "runs").mkdir()
    np.savez(tmp_path / "runs" / "experiment-1.npz", accuracy=0.9)
    for name in ("runs/notes.npz", "runs/chunk-0-0.damaged", ".download.partial", "settings.json"):
        (tmp_path / name).write_text("mine")
    mine, expected = snapshot(tmp_path), sweep(tmp_path)
    left_by_a_kill = tmp_path / "runs" / f".chunk-0-0.npz.{'0' * 32}.partial"
    for path in (left_by_a_kill, tmp_path / "runs" / "chunk-0-0.npz"):
        path.write_bytes(b"PK")
    with pytest.warns(UserWarning, match="damaged"):
        np.testing.assert_array_equal(sweep(tmp_path), expected)
    assert mine.items() < snapshot(tmp_path).items() and not left_by_a_kill.exists()
    assert (tmp_path / "runs" / "chunk-0-0.damaged-2").read_bytes() == b"PK"

    np.savez(tmp_path / "runs" / "chunk-0-0.npz", outputs=expected)
    refused_untouched(tmp_path, lambda: sweep(tmp_path))


def test_a_file_called_like_the_lock_stays(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    with pytest.raises(ValueError, match="not written by genbound"):
        sweep(tmp_path)
    assert (tmp_path / ".lock").read_text() == "mine"


def test_edited_settings_stay(tmp_path):
    run(tmp_path)
    path = tmp_path / "settings.json"
    path.write_text(edited := json.dumps(json.loads(path.read_text()) | {"comment": "for the paper"}))
    with pytest.warns(UserWarning, match="stays as it is"):
        run(tmp_path, k2=4)
    assert path.read_text() == edited


def test_a_job_replaces_only_its_own_file(tmp_path):
    create_jobs(tmp_path, design())
    job, path = gb.load_jobs(tmp_path)[0], tmp_path / "runs" / "0.npz"
    for score in (0, 1):
        job.save(scores=np.full(8, score))
    assert np.load(path)["scores"].all()
    for by_hand in (
        lambda: edit(path, scores=np.zeros((1, 8))),
        lambda: np.savez(path, scores=np.zeros(8)),
        lambda: path.write_text("mine"),
    ):
        by_hand()
        refused_untouched(tmp_path, lambda: job.save(scores=np.ones(8)))


def test_each_kind_of_folder_refuses_the_others(tmp_path):
    for name, writer in WRITERS.items():
        writer(tmp_path / name)
    folders = [tmp_path / name for name in (*WRITERS, "run/n4_m1")]
    kinds = ["a sweep", "a run", "a design for jobs", "one cell of a run"]
    assert list(map(work_in, folders)) == kinds
    for folder in folders:
        for name in WRITERS.keys() - {folder.name}:
            refused_untouched(
                tmp_path, lambda name=name, folder=folder: WRITERS[name](folder), "was not made by"
            )
