"""Training anywhere: a stored design, and one file for each run."""

import json
import shutil

import numpy as np
import pytest
from helpers import finish, leaky_embeddings, start

import genbound_jax as gb
from genbound_jax.losses.outputs import OUTPUT_NAMES

pytestmark = pytest.mark.usefixtures("plug_in_only")
FLAGS = ("--pool-size", 30, "--n", 6, "--k1", 2, "--k2", 6)
DESIGN = gb.draw_design(0, pool_size=30, n=6, k1=2, k2=6)
EMBEDDINGS, LABELS, _ = leaky_embeddings(DESIGN.masks)


def arrays(number):
    return {
        "embeddings": EMBEDDINGS[divmod(number, 6)].reshape(12, 4),
        "labels": np.array(["a", "bb", "c"])[LABELS[number // 6].ravel()],
    }


@pytest.fixture
def runs(genbound, tmp_path):
    genbound("design", *FLAGS, "--out", tmp_path)
    for job in gb.load_jobs(tmp_path):
        run = divmod(job.number, 6)
        assert not job.done and (job.train_indices == DESIGN.train_indices[run]).all()
        assert (job.test_indices == DESIGN.test_indices[run]).all()
        if job.number % 2:
            job.save(**arrays(job.number))
            assert job.done
        else:
            np.savez(tmp_path / "runs" / f"run_{job.number}.npz", **arrays(job.number))
    return tmp_path / "runs"


def test_files_are_read_in_the_order_of_their_runs(genbound, runs):
    report = gb.Report.from_dict(json.loads(genbound("estimate", runs.parent, "--json").out))
    assert report == gb.estimate(DESIGN, gb.tuple_losses("pair", EMBEDDINGS, LABELS))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda runs: [(runs / name).unlink() for name in ("3.npz", "run_10.npz")], "3, 10"),
        (lambda runs: shutil.copy(runs / "run_2.npz", runs / "run_002.npz"), "Run 2 is a duplicate"),
        (lambda runs: shutil.copy(runs / "1.npz", runs / "3.npz"), "Run 1 is a duplicate"),
        (lambda runs: shutil.copy(runs / "run_2.npz", runs / "run_12.npz"), "from 0 to 11"),
        (
            lambda runs: np.savez(runs / "run_4.npz", **arrays(4) | {"embeddings": np.ones((12, 5))}),
            "run_4.npz does not match",
        ),
        (lambda runs: np.savez(runs / "run_4.npz", **arrays(8)), "labels of runs 4 "),
        (lambda runs: (runs / "5.npz").write_bytes(b"PK"), "5.npz is truncated"),
    ],
)
def test_missing_duplicate_and_mismatched_runs_are_named(genbound, runs, harm, cause):
    harm(runs)
    assert cause in genbound("estimate", runs.parent, status=2).err


def test_runs_and_designs_of_another_seed_are_refused(genbound, runs):
    other = runs.parent / "other"
    genbound("design", *FLAGS, "--seed", 1, "--out", other)
    gb.load_jobs(other)[1].save(**arrays(1))
    shutil.copy(other / "runs" / "1.npz", runs)
    assert "does not match this design" in genbound("estimate", runs.parent, status=2).err
    assert "another design" in genbound("design", *FLAGS, "--out", other, status=2).err


def test_a_job_checks_what_it_saves(runs):
    job = gb.load_jobs(runs.parent)[0]
    with pytest.raises(ValueError, match="Save at least one"):
        job.save(embedding=np.ones((12, 2)))
    with pytest.raises(ValueError, match="each of the 12"):
        job.save(embeddings=np.ones((6, 3)))


@pytest.mark.parametrize("key", OUTPUT_NAMES)
def test_a_job_saves_every_output_of_an_input_file(genbound, tmp_path, key):
    genbound("design", *FLAGS, "--out", tmp_path)
    gb.load_jobs(tmp_path)[0].save(**{key: np.ones(12)})
    assert np.load(tmp_path / "runs" / "0.npz")[key].all()


def test_help_designs_and_jobs_never_import_jax(tmp_path):
    script = f"""
import contextlib, sys
import genbound_jax as gb
from genbound_jax.cli.main import main
design = ["design", "--out", sys.argv[1], *map(str, {FLAGS})]
for arguments in ["--version"], ["--help"], ["run", "--help"], design:
    with contextlib.suppress(SystemExit):
        main(arguments)
gb.load_jobs(sys.argv[1])[0].save(scores=[0] * 12)
assert "jax" not in sys.modules
"""
    assert gb.__version__ in finish(start("-c", script, tmp_path, module=None))[0]
