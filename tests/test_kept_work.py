"""No command loses or mixes finished work, and none hangs or ends in a traceback."""

import json
import shutil
import signal
import time

import jax
import numpy as np
import pytest
from helpers import SAMPLES, draw_masks, finish, snapshot, start

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("plug_in_only")
SMALL = ("run", "synthetic", "--n", 20, "--m", 2, "--k1", 2, "--k2", 6, "--epochs", 20, "--chunk-size", 2)


def stored(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.fixture
def finished(genbound, tmp_path):
    genbound(*SMALL, "--out", tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def inputs(tmp_path):
    """Two input files with different results."""
    masks = draw_masks(12, 1, 8)
    held_out = masks[..., None] != np.arange(2)
    np.savez(tmp_path / "a.npz", masks=masks, losses=held_out)
    np.savez(tmp_path / "b.npz", masks=masks, losses=~held_out)
    return tmp_path / "a.npz", tmp_path / "b.npz"


def test_estimate_keeps_results_that_are_not_its_own(genbound, inputs, tmp_path):
    gb.save_reports(tmp_path / "saved", gb.load_reports(SAMPLES / "format1" / "run") * 8)
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "results.json").write_text('{"accuracy": 0.9}')
    before = snapshot(tmp_path)
    for name in ("saved", "other"):
        assert "overwrite" in genbound("estimate", inputs[0], "--out", tmp_path / name, status=2).err
    with pytest.raises(ValueError, match="overwrite"):
        gb.save_reports(tmp_path / "other", gb.load_reports(tmp_path / "saved"))
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_new_results_move_the_old_ones_and_their_page_aside(genbound, inputs, tmp_path):
    out = tmp_path / "out"
    genbound("estimate", inputs[0], "--out", out)
    genbound("report", out)
    genbound("estimate", inputs[0], "--out", out)
    assert (out / "report.html").exists() and not (out / "previous-1").exists()
    assert "previous-1" in genbound("estimate", inputs[1], "--out", out).err
    assert sorted(path.name for path in out.iterdir()) == ["previous-1", "results.json"]
    assert [gb.load_reports(folder)[0].gap for folder in (out / "previous-1", out)] == [1, -1]


@pytest.mark.slow
def test_a_stopped_extension_leaves_the_finished_masks_measurable(genbound, finished):
    (before,), first_chunks = stored(finished)["cells"], set(finished.glob("*/runs/*"))
    genbound(*SMALL, "--k2", 12, "--out", finished)
    for chunk in set(finished.glob("*/runs/*")) - first_chunks:
        chunk.unlink()
    printed = genbound("estimate", finished, "--json")
    assert json.loads(printed.out)["bounds"] == before["bounds"]
    assert "first 2 x 6 of 2 x 12 runs" in printed.err
    assert json.loads(genbound("estimate", finished, "--k2", 4, "--json").out)["k2"] == 4
    assert "0 to train" in genbound(*SMALL, "--out", finished).err
    assert stored(finished)["cells"] == [before]


@pytest.mark.parametrize("content", [None, "{", '{"format": 1, "settings": {"n": [20], "k2": 6}}'])
def test_runs_know_their_settings_without_the_file(genbound, finished, content):
    before = stored(finished)["cells"]
    (finished / "results.json").unlink()
    (finished / "settings.json").unlink()
    if content:
        (finished / "settings.json").write_text(content)
    assert json.loads(genbound("estimate", finished, "--json").out) == before[0]
    assert "epochs 20, not 1" in genbound(*SMALL, "--epochs", 1, "--out", finished, status=2).err
    assert "0 to train" in genbound(*SMALL, "--out", finished).err
    assert stored(finished)["cells"] == before


@pytest.mark.slow
def test_a_released_folder_without_its_settings_needs_the_users_word(genbound, tmp_path):
    folder = shutil.copytree(SAMPLES / "format1" / "run", tmp_path / "run")
    settings = json.loads((folder / "settings.json").read_text())["settings"]
    command = ["run", "synthetic", "--n", 10, "--m", 2, "--out", folder]
    for name in ("k1", "k2", "epochs"):
        command += [f"--{name}", settings[name]]
    (folder / "settings.json").unlink()
    (folder / "results.json").unlink()
    assert "--trust-runs" in genbound(*command, status=2).err
    assert "0 to train" in genbound(*command, "--trust-runs").err


def test_the_default_folder_is_the_same_for_more_sizes(genbound, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    genbound(*SMALL)
    assert "12 to train and 12 reused" in genbound(*SMALL, "--n", 20, 30).err
    assert len(list((tmp_path / "runs").iterdir())) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda results: results["cells"][0].update(gap=None),
        lambda results: results["cells"][0].update(n="ten"),
        lambda results: results["cells"][0].update(gap_interval=[0.1]),
        lambda results: results["cells"][0]["bounds"]["fast_rate"].update(gap=None),
        lambda results: results["cells"][0]["rows"].update(gap=[[0.0]]),
        lambda results: results.update(config=[]),
        lambda results: results.update(samples=[[{"row": 0}]]),
    ],
)
def test_edited_results_get_a_message(genbound, tmp_path, damage):
    results = stored(SAMPLES / "format1" / "run")
    damage(results)
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert "again" in genbound("report", tmp_path, status=2).err


@pytest.mark.slow
def test_a_fine_grid_on_many_supersamples_takes_little_memory():
    script = """
import numpy as np, genbound_jax as gb
masks = gb.draw_design(0, pool_size=200, n=100, k1=200, k2=2).masks
gb.estimate(masks, gb.stored_losses(np.random.default_rng(0).random((200, 2, 100, 2))), grid=17)
"""
    # A process inherits its parent's peak, so a small one stands between the tests and the script.
    measure = """
import resource, subprocess, sys
from benchmarks.measuring import peak_gigabytes
subprocess.run([sys.executable, "-c", sys.argv[1]], check=True)
print(round(1e9 * peak_gigabytes(resource.RUSAGE_CHILDREN)))
"""
    assert int(finish(start("-c", measure, script, module=None))[0]) < 2e9


def test_running_out_of_memory_is_a_short_message():
    def greedy(outputs):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 6442450944 bytes.")

    with pytest.raises(MemoryError, match=r"Counting does not fit\. Lower `grid`"):
        gb.estimate([[0], [1]], gb.tuple_losses(greedy, np.zeros((2, 1, 2)), m=1))


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_chunk_that_would_never_end(tmp_path):
    script = """
import jax, os, signal, genbound_jax as gb
from genbound_jax.cli.guard import short_errors

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts deaf to it.

def fit(key, train):
    jax.debug.callback(lambda: (os.write(1, b"training\\n"), None)[1])  # Two threads' prints could mix.
    return jax.lax.while_loop(lambda weight: weight < 2, jax.numpy.sin, train.mean())

with short_errors():
    design = gb.draw_design(0, pool_size=4, n=2, k1=1, k2=2)
    gb.sweep(0, fit, lambda weight, samples: weight + samples, jax.numpy.ones(4), design)
"""
    process = start("-c", script, module=None)
    assert process.stdout.readline() == "training\n"
    time.sleep(1)  # For the callback to return.
    process.send_signal(signal.SIGINT)
    assert "the same command resumes" in finish(process, 130)[1]
