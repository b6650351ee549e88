"""Sweeps that are resumed, extended, refused, killed, or spread over devices and processes."""

import errno
import json
import random
import shutil
import signal
import socket
import time

import filelock
import numpy as np
import plain
import pytest
from helpers import SAMPLES, finish, on_cpus, snapshot, start

import genbound_jax as gb
from genbound_jax.studies import runner
from genbound_jax.tasks import planning
from genbound_jax.tasks.defaults import load_task

pytestmark = pytest.mark.usefixtures("plug_in_only")
SMALL = ("run", "synthetic", "--n", 20, "--m", 2, "--k1", 2, "--k2", 6, "--epochs", 20, "--chunk-size", 2)


def cells(folder):
    return json.loads((folder / "results.json").read_text())["cells"]


def holds(new, old):
    """Whether every value of the old JSON is in the new one, which may have gained keys."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    return new == old


def chunks(folder):
    return sorted(folder.glob("*/runs/*.npz"))


@pytest.fixture
def finished(genbound, tmp_path):
    genbound(*SMALL, "--out", tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.slow
def test_the_same_command_trains_nothing_and_a_larger_one_reuses(genbound, finished, tmp_path):
    before, stored = cells(finished), snapshot(finished / "n20_m2" / "runs")
    assert "0 to train and 12 reused" in genbound(*SMALL, "--out", finished).err and cells(finished) == before
    larger = (*SMALL, "--k2", 10, "--n", 20, 30)
    assert "28 to train and 12 reused" in genbound(*larger, "--out", finished).err
    assert stored.items() <= snapshot(finished / "n20_m2" / "runs").items()
    genbound(*larger, "--out", tmp_path / "fresh")
    assert cells(finished) == cells(tmp_path / "fresh")


@pytest.mark.slow
def test_measuring_beside_the_training_changes_no_report(genbound, tmp_path, monkeypatch):
    several = (*SMALL, "--n", 20, 30, "--m", 2, 3)
    genbound(*several, "--out", tmp_path / "beside")
    monkeypatch.setattr(planning, "_QUICK_ROWS", 0)
    genbound(*several, "--out", tmp_path / "after")
    assert cells(tmp_path / "beside") == cells(tmp_path / "after")
    assert [(cell["m"], cell["n"]) for cell in cells(tmp_path / "after")] == [
        (2, 20),
        (2, 30),
        (3, 20),
        (3, 30),
    ]


def test_a_cell_that_cannot_be_measured_stops_the_training():
    def endless():
        for n in range(10_000):
            time.sleep(0.001)
            yield n
        pytest.fail("Every cell was trained.")

    def measure(cell):
        raise ValueError(f"{cell} diverged")

    with pytest.raises(ValueError, match="0 diverged"):
        runner._measure_each(endless(), measure, overlap=True)


def test_estimate_applies_another_loss_to_stored_outputs(genbound, finished):
    stored = snapshot(finished)
    assert json.loads(genbound("estimate", finished, "--json").out) == cells(finished)[0]
    other = json.loads(genbound("estimate", finished, "--m", 3, "--json").out)
    assert (other["loss"], other["tuples"]) == ("triplet", 20 * 19 * 18)
    assert "missing" in genbound("estimate", finished, "--m", 1, status=2).err
    assert "overwrite" in genbound("estimate", finished, "--out", finished, status=2).err
    assert snapshot(finished) == stored


def test_other_settings_or_another_process_leave_the_folder_untouched(genbound, finished):
    stored = snapshot(finished)
    for change in (("--seed", 1), ("--epochs", 21), ("--k1", 3)):
        assert (
            f"other settings ({change[0][2:]} " in genbound(*SMALL, *change, "--out", finished, status=2).err
        )
    with filelock.FileLock(finished / ".lock"):
        assert "in use" in genbound(*SMALL, "--out", finished, status=2).err
    assert snapshot(finished) == stored


def test_a_damaged_chunk_is_named_and_recomputed(genbound, finished):
    before, (first, second, _) = cells(finished), chunks(finished)
    first.write_bytes(first.read_bytes()[:1000])
    content = bytearray(second.read_bytes())
    content[len(content) // 2] ^= 1
    second.write_bytes(content)
    assert first.name in genbound("estimate", finished, status=2).err
    said = genbound(*SMALL, "--out", finished).err
    assert first.name in said and second.name in said and "8 to train" in said and cells(finished) == before


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(errno.ENOSPC, "No space left on device"), 1), (KeyboardInterrupt(), 130)]
)
def test_a_full_disk_or_an_interrupt_leaves_it_resumable(
    genbound, finished, tmp_path, monkeypatch, failure, status
):
    folder, savez = tmp_path / "stopped", np.savez

    def failing(file, **arrays):
        if chunks(folder):
            file.write(b"half")
            raise failure
        savez(file, **arrays)

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", failing)
        assert "same command resumes" in genbound(*SMALL, "--out", folder, status=status).err
    assert not list(folder.rglob("*.partial"))
    assert "4 reused" in genbound(*SMALL, "--out", folder).err and cells(folder) == cells(finished)


def test_stored_masks_rule_over_the_seed(genbound, finished, monkeypatch):
    before, load = cells(finished), load_task

    def drawing_otherwise(*arguments):
        task = load(*arguments)
        design = task.design(20)
        task.design = lambda n: design._replace(masks=1 - design.masks)
        return task

    monkeypatch.setattr("genbound_jax.cli.running.run.__defaults__", (drawing_otherwise,))
    assert "0 to train" in genbound(*SMALL, "--out", finished).err and cells(finished) == before


@pytest.mark.slow
def test_ten_kills_at_random_moments_change_nothing(tmp_path):
    command, rng = (*SMALL, "--k2", 160, "--epochs", 200, "--chunk-size", 1), random.Random(0)
    finish(start(*command, "--out", tmp_path / "whole"))
    for kill in range(10):
        wanted = len(chunks(tmp_path / "killed")) + rng.randint(1, 5)
        process = start(*command, "--out", tmp_path / "killed")
        if kill % 5 == 0:
            time.sleep(rng.uniform(0.5, 2.5))
        else:
            while len(chunks(tmp_path / "killed")) < wanted and process.poll() is None:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.02))
        process.kill()
        finish(process, -signal.SIGKILL)
    assert 0 < len(chunks(tmp_path / "killed")) < len(chunks(tmp_path / "whole"))
    finish(start(*command, "--out", tmp_path / "killed"))
    assert cells(tmp_path / "killed") == cells(tmp_path / "whole")


@pytest.mark.slow
def test_one_device_four_devices_and_two_processes_agree(tmp_path):
    # 21 runs divide by neither 2 nor 4, and this n is large enough for the shortcut over all triplets.
    command = ("run", "synthetic", "--n", 170, "--m", 3, "--k1", 3, "--k2", 7, "--masks", "independent")
    # One chunk size makes the training round alike, so no loss near a threshold flips.
    command += ("--epochs", 20, "--chunk-size", 2)
    for count in "14":
        _, said = finish(start(*command, "--out", tmp_path / count, env=on_cpus(count)))
        assert f"on {count} cpu" in said
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        joined = ("--distributed", "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2)
    command += (*joined, "--out", tmp_path / "hosts")
    hosts = [start(*command, "--process-id", host, env=on_cpus(1)) for host in "01"]
    try:
        (first, said), (second, _) = map(finish, hosts)
    finally:
        for host in hosts:
            host.kill()
    assert "on 2 cpu" in said and "fast_rate" in first and "fast_rate" not in second
    expected = plain.numbers(gb.load_reports(tmp_path / "1")[0])
    for other in ("4", "hosts"):
        masks = [np.load(tmp_path / name / "n170_m3" / "design.npz")["masks"] for name in ("1", other)]
        np.testing.assert_array_equal(*masks)
        assert plain.numbers(gb.load_reports(tmp_path / other)[0]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_the_compilation_cache_is_silent_and_can_be_switched_off(tmp_path):
    said, env = set(), {"XDG_CACHE_HOME": str(tmp_path)}
    for flag, kept in (("--no-cache", False), ("--cache", True), ("--cache", True)):
        said.add(finish(start("estimate", SAMPLES / "format1" / "run", flag, env=env)))
        assert any(tmp_path.rglob("*-cache")) == kept
    assert len(said) == 1


def test_format_1_still_opens(genbound, tmp_path):
    shutil.copytree(SAMPLES / "format1", tmp_path, dirs_exist_ok=True)
    for name in ("run", "design"):
        (stored,) = gb.load_reports(tmp_path / name)
        assert holds(stored.to_dict() | {"format": 1}, cells(tmp_path / name)[0])
        again = gb.Report.from_dict(json.loads(genbound("estimate", tmp_path / name, "--json").out))
        assert plain.numbers(again) == pytest.approx(plain.numbers(stored), abs=1e-6)
    flags = ("--n", 10, "--m", 2, "--k1", 1, "--k2", 4, "--epochs", 5)
    resumed = genbound("run", "synthetic", *flags, "--out", tmp_path / "run")
    assert "0 to train and 4 reused" in resumed.err and "edited" not in resumed.err


def test_a_later_format_is_refused(genbound, tmp_path):
    shutil.copytree(SAMPLES / "format1" / "run", tmp_path, dirs_exist_ok=True)
    for name, command in (("results.json", "report"), ("settings.json", "estimate")):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace('"format": 1', '"format": 99'))
        assert "upgrade" in genbound(command, tmp_path, status=2).err
