"""`results.json`: reports with the settings and versions that made them."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import typeguard

from genbound_jax import __version__
from genbound_jax.exports import ownership
from genbound_jax.exports.collection import Reports
from genbound_jax.exports.privacy import with_short_paths, without_folders
from genbound_jax.report import Report, check_format
from genbound_jax.report.per_sample import Samples
from genbound_jax.report.values import REPORT_FORMAT
from genbound_jax.storage.files import RESULTS_FILE, atomically, read_json
from genbound_jax.storage.folders import task_cells
from genbound_jax.storage.run_folder import read_settings

# Of each report, so many samples are shown though they are not flagged. Of the flagged ones the first so many
# are, and fewer with a picture: a real-valued loss often flags nearly the whole data set.
_TOP_SAMPLES, _MOST_FLAGGED, _MOST_PICTURES = 10, 500, 100
# The name under which the files of `export_reports` are recorded as ours.
EXPORTS_BATCH = "report"
_KEYS = {"format", "config", "cells", "versions"}


class Sample(TypedDict):
    """What the page shows of a sample.

    Attributes:
        index: its position in the data.
        label: its label, or the description that the user gave.
        name: its file, or the label of its row in a DataFrame.
        thumbnail: a PNG file in base 64.
    """

    index: int
    label: str
    name: NotRequired[str]
    thumbnail: NotRequired[str]


class Results(NamedTuple):
    """A results file.

    Attributes:
        reports: the file's "cells".
        config: the settings that made them.
        versions: the releases that made them.
        samples: for each report, its most memorised samples, if the user asked to show them.
    """

    reports: Sequence[Report]
    config: Mapping[str, object]
    versions: Mapping[str, str]
    samples: Sequence[Sequence[Sample]] = ()

    def to_dict(self) -> dict[str, object]:
        """The file's content."""
        return {
            "format": REPORT_FORMAT,
            "config": without_folders(self.config),
            "cells": [report.to_dict() for report in with_short_paths(self.reports)],
            "versions": self.versions,
            "samples": self.samples,
        }


def worth_showing(samples: Samples) -> list[int]:
    """The indices of the flagged samples, and then of any others among the most memorised."""
    top = samples.most_memorised(_TOP_SAMPLES)
    flagged = [] if samples.q_value is None else samples.flagged().index[:_MOST_FLAGGED].tolist()
    return list(dict.fromkeys([*flagged, *top.index[top.memorisation > 0].tolist()]))


def shown_samples(report: Report, describe: Callable[[int], Sample]) -> list[Sample]:
    """The samples that the page shows, and no others. `describe` takes an index of `report.samples`."""
    shown = list(map(describe, worth_showing(report.samples))) if report.samples else []
    for sample in shown[_MOST_PICTURES:]:
        sample.pop("thumbnail", None)
    return shown


def with_descriptions(report: Report, shown: Sequence[Sample]) -> Report:
    """The report, whose tables of samples now have the labels of those that are shown."""
    descriptions = {sample["index"]: sample["label"] for sample in shown if sample["label"]}
    if report.samples is None or not descriptions:
        return report
    return dataclasses.replace(report, samples=dataclasses.replace(report.samples, descriptions=descriptions))


def _out_of_rows(entries: Sequence[Mapping[str, Any]]) -> list[object]:
    """Formats 1 to 3 kept both samples of each row that held a memorised one."""
    return [sample for entry in entries for sample in entry.get("samples", [entry])]


def versions() -> dict[str, str]:
    """The releases that compute the results."""
    packages = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "numpy")}
    return {"genbound-jax": __version__, "python": platform.python_version(), **packages}


def read_results(path: Path) -> Results:
    """A results file, a folder that holds one, or one report as `genbound estimate` prints it in JSON."""
    path = path / RESULTS_FILE if path.is_dir() else path
    stored = read_json(path)
    if not isinstance(stored, dict) or not ("cells" in stored or "bounds" in stored):
        raise ValueError(f"{path} holds no reports. Give a folder that a run or an estimate wrote.")
    check_format(stored.get("format"), path, REPORT_FORMAT)
    cells = stored.get("cells", [stored])
    if not isinstance(cells, list) or not cells:
        raise ValueError(f"{path} holds no reports. Run or estimate again.")
    try:
        reports = [Report.from_dict(cell) for cell in cells]
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    try:
        samples = [_out_of_rows(entries) for entries in stored.get("samples", [])]
        others: tuple[Any, ...] = (stored.get("config", {}), stored.get("versions", {}), samples)
        typeguard.check_type(
            others,
            tuple[dict[str, object], dict[str, str], list[list[Sample]]],
            collection_check_strategy=typeguard.CollectionCheckStrategy.ALL_ITEMS,
        )
    except (typeguard.TypeCheckError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The config, versions or samples of {path} are damaged. Run or estimate again."
        ) from error
    return Results(reports, *others)


def _replaceable_content(folder: Path) -> dict[str, object] | None:
    """The content of the folder's results file, or None if it has none. Any but our own is refused."""
    path = folder / RESULTS_FILE
    if not os.path.lexists(path):
        return None
    if path.is_symlink():
        raise _refusal(path, "is a symbolic link")
    try:
        text = path.read_text("utf-8")
        stored = json.loads(text)
        has_our_layout = text == ownership.json_text(stored)
    except (ValueError, IsADirectoryError, RecursionError) as error:
        raise _refusal(path, "is damaged or was written by something else") from error
    if not isinstance(stored, dict) or not stored.keys() >= _KEYS:
        raise _refusal(path, "was written by something else")
    check_format(stored["format"], path, REPORT_FORMAT)
    if ownership.CHECKSUM_KEY in stored:
        has_our_content = stored == ownership.with_checksum(stored)
    else:  # Formats 1 and 2 have no checksum, so an edited value cannot be seen.
        has_our_content = stored.keys() <= _KEYS | {"samples"}
    if not (has_our_layout and has_our_content):
        raise _refusal(path, "was edited after it was written")
    return stored


def _refusal(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} {reason}, and this would overwrite it. Move that file, or use another folder.")


def check_replaceable(folder: Path) -> None:
    """Refuses a folder whose results file is not ours, or was edited. Call it before any long work."""
    _replaceable_content(folder)


def check_writable(folder: Path, *, config_keys: Sequence[str] = ()) -> None:
    """Like `check_replaceable`. It also refuses the results of a run, and any without these settings."""
    if read_settings(folder) or task_cells(folder):
        raise ValueError(
            f"{folder} holds the results of a run, which this would overwrite. Use another folder."
        )
    stored = _replaceable_content(folder)
    if stored is None:
        return
    if not isinstance(stored["config"], dict) or not stored["config"].keys() >= set(config_keys):
        raise _refusal(folder / RESULTS_FILE, "was written by something else")


def _must_move(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether the new results outdate some exports, or may lack a report or a sample of the old ones."""
    if ownership.CHECKSUM_KEY not in old:
        return True
    if ownership.untouched_files(folder, EXPORTS_BATCH):
        return (old["cells"], old["samples"]) != (new["cells"], new["samples"])
    has_reports = all(cell in new["cells"] for cell in old["cells"])
    has_samples = all(shown in new["samples"] for shown in old["samples"] if shown)
    return not (has_reports and has_samples)


def write_results(folder: Path, results: Results) -> None:
    """Writes the file. Reports that it would lose, and exports that it outdates, move to a subfolder."""
    path, old = folder / RESULTS_FILE, _replaceable_content(folder)
    new = json.loads(ownership.json_text(results.to_dict()))
    # Nothing moves until the new file is whole, so a full disk leaves the folder as it was.
    with atomically(path) as file:
        file.write(ownership.json_text(ownership.with_checksum(new)).encode())
        file.flush()
        if old is not None and _must_move(folder, old, new):
            ownership.set_aside(path, EXPORTS_BATCH)


def save_reports(
    folder: str | os.PathLike[str], reports: Sequence[Report], config: Mapping[str, object] | None = None
) -> None:
    """Writes `folder/results.json`, for `genbound report` and `load_reports`.

    Reports that were there and are not among these move to `folder/previous-1`, or the next free number. A
    `results.json` that something else wrote, or that you have edited, is refused and stays as it is.

    Args:
        folder: where to write. It is made if need be.
        reports: one or more reports.
        config: any settings that JSON can hold, to show on the page. People share this file, so an absolute
            path is cut to its last part. So is one among the reports' hyper-parameters.

    >>> import tempfile, genbound_jax as gb
    >>> report = gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_reports(folder, [report])
    ...     load_reports(folder) == [report]
    True
    """
    place = Path(folder).expanduser()
    check_writable(place)
    write_results(place, Results(list(reports), config or {}, versions()))


def load_reports(path: str | os.PathLike[str]) -> Reports:
    """The reports of a `results.json`, or of the folder that holds it.

    Args:
        path: the file or its folder, from this release or any earlier one.

    >>> import tempfile, genbound_jax as gb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_reports(folder, [gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))])
    ...     [report.gap for report in load_reports(folder)]
    [1.0]
    """
    return Reports(read_results(Path(path).expanduser()).reports)
