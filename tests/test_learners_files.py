"""The files that a Python learner reads and writes carry nothing from one run to another."""

import os
import sys
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest

import genbound_jax as gb

X = np.arange(20.0) ** 2
DESIGN = gb.draw_design(0, pool_size=20, n=4, k1=2, k2=4)
SUMS = X[DESIGN.train_indices].sum(-1)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def states(fit, workers=1, **options):
    """The number that each run's `fit` returns."""
    with joblib.parallel_config(n_jobs=workers):
        arguments = fit, lambda state, samples: np.full(8, state), X, DESIGN
        return gb.sweep(0, *arguments, jit=False, **options)[:, :, 0, 0]


def save_unseen(path, number):
    """Writes as compiled code does, with no audit event for the path."""
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write(str(number))
    Path(path).unlink(missing_ok=True)
    os.link(file.name, os.path.basename(path), dst_dir_fd=folder)
    os.close(folder)


def early_stopping(save, path="best.pt", from_sum=0):
    def fit(seed, train):
        if train.sum() < from_sum:
            return train.sum()
        save(path, train.sum())
        time.sleep(0.03)
        return float(Path(path).read_text())

    return fit


def save_seen(path, number):
    Path(path).write_text(str(number))


@pytest.mark.slow
def test_workers_never_load_each_others_checkpoint(tmp_path):
    def by_renaming(path, number):
        Path(f"{os.getpid()}.tmp").write_text(str(number))
        os.replace(f"{os.getpid()}.tmp", path)

    def plainly(path, number):
        Path(path).write_text(str(number))

    only_later = SUMS[0, 0] + 1
    assert (only_later <= SUMS).sum() > 2
    for save, path, from_sum in (
        (plainly, "best.pt", 0),
        (by_renaming, str(tmp_path / "other"), 0),
        (plainly, "late.pt", only_later),
    ):
        np.testing.assert_array_equal(states(early_stopping(save, path, from_sum), 2), SUMS)


@pytest.mark.slow
def test_logs_temporary_files_and_a_cache_leave_the_workers_at_work():
    def fit(seed, train):
        with open("history.txt", "a") as log, tempfile.TemporaryDirectory() as folder:
            print(seed, file=log)
            np.save(f"{folder}/best.npy", train)
            np.save(f"model-{seed}.npy", np.load(f"{folder}/best.npy"))
        if not os.path.exists("cache.npy"):
            np.save("cache.npy", 0)
        return os.getpid() + np.load("cache.npy")

    assert os.getpid() not in states(fit, 2)


@pytest.mark.parametrize("save", [save_seen, save_unseen])
def test_a_checkpoint_that_each_run_writes_first_is_no_input(save):
    for _ in range(2):
        np.testing.assert_array_equal(states(early_stopping(save), out="out"), SUMS)
        Path("best.pt").write_text("-1")


def resuming(save):
    def fit(seed, train):
        start = float(Path("last.pt").read_text()) if os.path.exists("last.pt") else 0
        save("last.pt", start + train.sum())
        return start + train.sum()

    return fit


def trained_once(seed, train):
    if not os.path.exists("last.pt"):
        save_seen("last.pt", train.sum())
    return float(Path("last.pt").read_text())


def trained_once_and_reported(seed, train):
    sys.audit("socket.connect", None, ("127.0.0.1", 0))  # What Python announces when a logger connects.
    return trained_once(seed, train)


def saved_if_better(seed, train):
    if train.sum() != SUMS[0, 1]:
        save_seen("last.pt", train.sum())
    return float(Path("last.pt").read_text())


def appending(seed, train):
    with open("last.pt", "a") as file:
        print(train.sum(), file=file)
    return np.loadtxt("last.pt").sum()


@pytest.mark.parametrize(
    "fit",
    [
        resuming(save_seen),
        resuming(save_unseen),
        trained_once,
        trained_once_and_reported,
        saved_if_better,
        appending,
    ],
)
def test_a_run_that_starts_from_anothers_file_is_refused(fit):
    for _ in range(2):
        with pytest.raises(ValueError, match=r"leaves the file .*last\.pt behind.*TemporaryDirectory"):
            states(fit)
    assert os.path.exists("last.pt") and not list(Path().glob("*aside"))


def test_a_pretrained_file_that_is_overwritten_is_refused():
    def fit(seed, train):
        tuned = np.load("model.npy") + train.sum()
        np.save("model.npy", tuned)
        return tuned

    np.save("model.npy", 0.0)
    with pytest.raises(ValueError, match=r"model\.npy behind"):
        states(fit, out="out")
    assert not list(Path("out").glob("runs/*"))


def test_a_log_a_counter_and_a_cache_are_not_refused_even_when_they_change():
    def fit(seed, train):
        with open("history.txt", "a") as log:
            print(seed, file=log)
        Path("count").write_text(str(int(Path("count").read_text()) + 1))
        if not os.path.exists("download.npy"):
            np.save("download.npy", 1)
        return np.load("download.npy") * train.sum()

    Path("count").write_text("0")
    for removes_cache in (False, True, False):
        np.testing.assert_array_equal(states(fit, out="out"), SUMS)
        if removes_cache:
            os.remove("download.npy")


def test_a_file_that_is_edited_during_the_sweep_is_refused(monkeypatch):
    from genbound_jax.training.file_ledger import FileLedger

    def record_and_edit(ledger, use, record=FileLedger.record):
        record(ledger, use)
        Path("rate").write_text("22")

    Path("rate").write_text("1")
    monkeypatch.setattr(FileLedger, "record", record_and_edit)
    with pytest.raises(ValueError, match="rate changed while"):
        states(lambda seed, train: float(Path("rate").read_text()))


READERS = {
    "rate.txt": (save_seen, lambda path: float(Path(path).read_text())),
    "rate.npy": (np.save, np.load),
    "rate.joblib": (lambda path, number: joblib.dump(number, path), joblib.load),
    "rate.csv": (save_seen, lambda path: pd.read_csv(path, header=None).iloc[0, 0]),
}


@pytest.mark.parametrize("path", READERS)
def test_stored_runs_are_refused_once_a_file_that_only_a_later_run_reads_has_changed(path):
    save, load = READERS[path]

    def fit(seed, train):
        return float(load(path) if train.sum() == SUMS[1, 3] else 0)

    save(path, 1)
    first = states(fit, out="out")
    save(path, 2)
    with pytest.raises(ValueError, match=path):
        states(fit, out="out")
    save(path, 1)
    np.testing.assert_array_equal(states(fit, out="out"), first)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_file_that_only_a_failed_run_has_read_may_be_mended_and_no_other(workers):
    def fit(seed, train):
        return float(Path("late" if train.sum() == SUMS[1, 3] else "usual").read_text())

    def resumed(usual, late):
        save_seen("usual", usual)
        save_seen("late", late)
        return states(fit, workers, out="out")

    with pytest.raises(RuntimeError, match="run 7"):
        resumed(1, "no number")
    with pytest.raises(ValueError, match=r"what changed: usual\)"):
        resumed(5, 2)
    assert resumed(1, 2).ravel().tolist() == [1] * 7 + [2]
    with pytest.raises(ValueError, match=r"what changed: late\)"):
        resumed(1, 3)


def test_a_table_that_compiled_code_reads_is_known_by_its_name():
    parquet = pytest.importorskip("pyarrow.parquet")

    def fit(seed, train):
        return parquet.read_table("rates.parquet")["rate"][int(train.sum() == SUMS[1, 3])].as_py()

    pd.DataFrame({"rate": [1, 1]}).to_parquet("rates.parquet")
    states(fit, out="out")
    pd.DataFrame({"rate": [1, 2]}).to_parquet("rates.parquet")
    with pytest.raises(ValueError, match=r"rates\.parquet"):
        states(fit, out="out")
