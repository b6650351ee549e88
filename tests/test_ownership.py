"""No export or results file replaces what is the user's, or gives away what is private."""

import dataclasses
import errno
import itertools
import json
import shutil
import warnings
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pytest
from helpers import SAMPLES, snapshot
from made_up_reports import leaky, named, without_drawing
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb
from experiments import constants
from genbound_jax.exports.ownership import LEDGER_FILE

NAMES = ["report.html", "bounds.csv", "bounds.tex", "samples.csv", "bounds.png", "bounds.pdf"]


@pytest.fixture(autouse=True)
def quick():
    with without_drawing():
        yield


@pytest.fixture
def folder(tmp_path):
    gb.save_reports(tmp_path / "study", [leaky(20, 0.9)])
    return tmp_path / "study"


def export(*arguments, **options):
    """The names that were written, with no warning."""
    with warnings.catch_warnings(action="error"):
        return [path.name for path in gb.export_reports(*arguments, **options)]


def other_results(folder):
    with pytest.warns(UserWarning, match="moved to"):
        gb.save_reports(folder, [leaky(40, 0.9)])


def test_our_own_exports_are_replaced_also_in_a_copy(folder, tmp_path):
    assert export(folder) == export(folder, bounds=["variance"]) == NAMES
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert export(copy, bounds=["binary_kl"]) == NAMES and "Binary KL" in (copy / "bounds.tex").read_text()
    (copy / LEDGER_FILE).unlink()
    assert export(copy, bounds=["binary_kl"]) == export(copy) == NAMES


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("how", ["mine", "edited", "elsewhere"])
def test_a_file_of_the_users_is_never_replaced_or_moved(folder, tmp_path, name, how):
    out = tmp_path / "paper" if how == "elsewhere" else folder
    if how != "mine":
        export(folder, out)
    with (out / name).open("ab") as file:
        file.write(b"mine")
    before, numbered = snapshot(out)[out / name], name.replace(".", "-2.")
    for bounds in (None, ["variance"]):
        with pytest.warns(UserWarning, match=f"Wrote {numbered} .* left {name} unchanged"):
            written = gb.export_reports(folder, out, bounds=bounds)
        assert written == [out / each.replace(name, numbered) for each in NAMES]
    other_results(folder)
    assert snapshot(out)[out / name] == before
    assert (folder / "previous-1" / numbered).exists() == (out == folder)


def stopped_at(step, action, *arguments, **options):
    """Whether the action came to so many renamings of files. The last one fails, and so do all after it."""
    rename, steps = Path.replace, itertools.count()

    def failing(source, target):
        if next(steps) >= step:
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(source, target)

    with (
        mock.patch.object(Path, "replace", failing),
        mock.patch("os.fsync"),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            action(*arguments, **options)
        except OSError:
            return True
    return False


@pytest.mark.parametrize("interrupted", ["export", pytest.param("save", marks=pytest.mark.slow)])
def test_wherever_writing_stops_the_files_stay_ours(folder, tmp_path, interrupted):
    export(folder)
    new = [leaky(40, 0.9)]
    for step in itertools.count():
        copy = shutil.copytree(folder, tmp_path / str(step))
        if interrupted == "export":
            has_stopped = stopped_at(step, gb.export_reports, copy, bounds=["variance"])
            stopped_at(1, gb.export_reports, copy, bounds=["binary_kl"])
        else:
            has_stopped = stopped_at(step, gb.save_reports, copy, new)
        assert not stopped_at(100, gb.save_reports, copy, new)
        assert not any((copy / name).exists() for name in NAMES) and export(copy) == NAMES
        assert [leaky(20, 0.9)] in map(gb.load_reports, copy.glob("previous-*/results.json"))
        if not has_stopped:
            break
    assert step > len(NAMES)


def test_a_name_that_is_freed_is_used_again(folder):
    (folder / "bounds.tex").write_text("mine")
    with pytest.warns(UserWarning):
        gb.export_reports(folder)
    (folder / "bounds.tex").unlink()
    assert export(folder) == NAMES and not (folder / "bounds-2.tex").exists()


def test_links_and_folders_are_left_alone(folder, tmp_path):
    export(folder)
    (folder / "bounds.tex").rename(tmp_path / "table.tex")
    (folder / "bounds.tex").symlink_to(tmp_path / "table.tex")
    (folder / "bounds.csv").unlink()
    (folder / "bounds.csv").symlink_to(tmp_path / "nowhere")
    (folder / "bounds.pdf").unlink()
    (folder / "bounds.pdf").mkdir()
    (folder / "previous-1").symlink_to(tmp_path / "nowhere")
    table = (tmp_path / "table.tex").read_text()
    with pytest.warns(UserWarning, match="left bounds.csv, bounds.tex, bounds.pdf unchanged"):
        gb.export_reports(folder, bounds=["variance"])
    other_results(folder)
    assert (folder / "bounds.tex").is_symlink() and (tmp_path / "table.tex").read_text() == table
    assert (folder / "bounds.csv").is_symlink() and not (tmp_path / "nowhere").exists()
    assert (folder / "bounds.pdf").is_dir() and (folder / "previous-2" / "report.html").exists()


def test_a_damaged_ledger_or_a_file_as_out_is_refused_before_writing(folder):
    (folder / LEDGER_FILE).write_text('{"format": 1, "batches": []}')
    before = snapshot(folder)
    with pytest.raises(ValueError, match="Delete it"):
        gb.export_reports(folder)
    with pytest.raises(ValueError, match="not a folder"):
        gb.export_reports(folder, folder / "results.json")
    assert snapshot(folder) == before


def test_an_experiments_figure_keeps_off_the_users(tmp_path):
    (tmp_path / "figure1.pdf").write_text("mine")
    with pytest.warns(UserWarning, match="figure1-2.pdf"):
        constants.main(tmp_path)
    assert (tmp_path / "figure1.pdf").read_text() == "mine" and (tmp_path / "figure1.png").exists()


EDITS = {
    "a value": lambda text: text.replace('"n": 20', '"name": "mine", "n": 20', 1),
    "the layout": lambda text: json.dumps(json.loads(text), indent=1),
    "a remark": lambda text: json.dumps(json.loads(text) | {"remark": "mine"}) + "\n",
}


@pytest.mark.parametrize(
    ("edit", "is_released"), [*((edit, False) for edit in EDITS), ("the layout", True), ("a remark", True)]
)
def test_edited_results_still_export_but_are_never_replaced(folder, edit, is_released):
    path = folder / "results.json"
    source = SAMPLES / "format2" / "results.json" if is_released else path
    path.write_text(EDITS[edit](source.read_text()))
    assert export(folder)[:3] == NAMES[:3]
    before = snapshot(folder)
    with pytest.raises(ValueError, match=r"was edited.*Move that file"):
        gb.save_reports(folder, [leaky(40, 0.9)])
    with pytest.raises(ValueError, match="was edited"):
        gb.study(0, KNeighborsClassifier(1), (np.eye(8), np.arange(8) % 2), loss="zero_one", n=2, out=folder)
    assert snapshot(folder) == before


def test_linked_results_are_never_replaced(folder, tmp_path):
    (tmp_path / "results.json").symlink_to(folder / "results.json")
    with pytest.raises(ValueError, match="symbolic link"):
        gb.save_reports(tmp_path, [leaky(40, 0.9)])


def test_released_results_stay_whole_and_their_exports_stay_put(tmp_path):
    released = SAMPLES / "format1" / "table_run" / "results.json"
    shutil.copy(released, tmp_path)
    (tmp_path / "report.html").write_text("<title>Generalization bounds</title>")
    with pytest.warns(UserWarning, match="report-2.html"):
        page = gb.export_reports(tmp_path)[0].read_text()
    assert "sedge</span>" in page
    with pytest.warns(UserWarning, match="moved to"):
        gb.save_reports(tmp_path, gb.load_reports(tmp_path))
    assert (tmp_path / "previous-1" / "results.json").read_bytes() == released.read_bytes()
    assert (tmp_path / "report.html").read_text() == "<title>Generalization bounds</title>"


def test_the_stored_sample_of_checksums_is_still_ours(tmp_path):
    folder = shutil.copytree(SAMPLES / "exports", tmp_path / "copy")
    assert export(folder, bounds=["variance"]) == NAMES
    other_results(folder)


def test_more_reports_replace_the_file_and_move_nothing(folder):
    with warnings.catch_warnings(action="error"):
        gb.save_reports(folder, [leaky(20, 0.9), dataclasses.replace(leaky(40, 0.9), name="more")])
    assert [path.name for path in folder.iterdir()] == ["results.json"]


def shared_text(folder):
    return "".join((folder / name).read_text("utf-8") for name in ("results.json", *NAMES[:4]))


def test_paths_lose_their_folders(tmp_path):
    paths = {
        "data": tmp_path / "trial.csv",
        "more": [r"C:\Users\private\a.npz", "~/private/b", "../private/c"],
    }
    gb.save_reports(tmp_path, [leaky(20, 0.9)], paths | {"checkpoint": "microsoft/resnet-50"})
    export(tmp_path)
    text = shared_text(tmp_path)
    assert tmp_path.name not in text and "private" not in text
    assert "trial.csv" in text and "a.npz, b, c" in text and "microsoft/resnet-50" in text
    stored = json.loads((tmp_path / "results.json").read_text()) | {"config": {"data": "/private/old.csv"}}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert "private" not in gb.export_reports(tmp_path)[0].read_text()


def test_paths_among_the_hyper_parameters_still_tell_learners_apart(tmp_path):
    paths = [f"/private/{part}/model.npz" for part in "ab"]
    gb.save_reports(tmp_path, [named(leaky(20, 0.9), "net", start=path, tex=r"\beta") for path in paths])
    export(tmp_path)
    assert "private" not in shared_text(tmp_path)
    stored = [dict(report.params) for report in gb.load_reports(tmp_path)]
    assert stored == [{"start": f"{part}/model.npz", "tex": r"\beta"} for part in "ab"]


@pytest.mark.slow
def test_a_run_shares_samples_only_on_request_and_keeps_its_input(genbound, tmp_path):
    rng = np.random.default_rng(0)
    images, labels = rng.integers(256, size=(40, 8, 8), dtype=np.uint8), rng.choice(["healthy", "unwell"], 40)
    np.savez(tmp_path / "scans.npz", image=images, label=labels)
    Image.fromarray(images[0]).save(tmp_path / "bounds.png")
    mine = (tmp_path / "bounds.png").read_bytes()
    command = ["run", "table", "--data", tmp_path / "scans.npz", "--out", tmp_path]
    command += ["--n", 10, "--m", 1, "--k1", 1, "--k2", 4, "--epochs", 20]
    for flags in ([], ["--show-samples"], []):
        genbound(*command, *flags)
        assert "bounds-2.png" in genbound("report", tmp_path).out
        text = shared_text(tmp_path)
        assert ("unwell" in text) == ("iVBOR" in text) == bool(flags) and str(tmp_path) not in text
    assert (tmp_path / "bounds.png").read_bytes() == mine

    (tmp_path / "results.json").write_text((tmp_path / "results.json").read_text() + " ")
    before = snapshot(tmp_path)
    assert "was edited" in genbound(*command, "--k2", 8, status=2).err and snapshot(tmp_path) == before


@pytest.mark.usefixtures("plug_in_only")
def test_a_study_shares_labels_only_on_request(tmp_path):
    x, y = np.arange(24.0)[:, None], np.array(["healthy", "unwell"] * 12)
    for wanted in (False, True):
        out, sizes = tmp_path / str(wanted), {"n": 6, "k1": 1, "k2": 4}
        with joblib.parallel_config(n_jobs=1):
            gb.study(
                0, KNeighborsClassifier(1), (x, y), loss="zero_one", out=out, show_samples=wanted, **sizes
            )
        export(out)
        assert ("unwell" in shared_text(out)) == wanted and str(tmp_path) not in shared_text(out)
