"""`results.json`: reports with the settings and versions that made them.

People share this file, so it holds no sample unless that was asked for, and nothing of a disk's layout.
"""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, NamedTuple, NotRequired, TypedDict

from genbound_jax import __version__
from genbound_jax.exports import ownership
from genbound_jax.exports.collection import Reports
from genbound_jax.report import Report, check_format
from genbound_jax.report.per_sample import Samples
from genbound_jax.report.values import REPORT_FORMAT
from genbound_jax.storage.files import RESULTS_FILE, atomically, read_json
from genbound_jax.storage.folders import task_cells
from genbound_jax.storage.run_folder import read_settings
from genbound_jax.support.records import check_type

# Of each report, so many samples are shown though they are not flagged. Of the flagged ones the first so many
# are, and fewer with a picture: a real-valued loss often flags nearly the whole data set.
_TOP_SAMPLES, _MOST_FLAGGED, _MOST_PICTURES = 10, 500, 100
# The name under which the files of `export_reports` are recorded as ours.
EXPORTS_BATCH = "report"
_CHECKSUM = "checksum"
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


def _outside_parts(value: object) -> tuple[str, ...]:
    """The parts of a path that leads outside the working folder. Any other value has none."""
    if not isinstance(value, str | PurePath):
        return ()
    path = PureWindowsPath(value)  # This class reads the paths of every system.
    leads_outside = path.is_absolute() or str(value).startswith(("/", "~/", "~\\", "../", "..\\"))
    return path.parts[1:] if leads_outside else ()


def _without_folders(value: object) -> object:
    """A setting in which each path that leads outside the working folder is cut to its last part.

    >>> _without_folders({"data": "/home/me/trial/plants.csv", "checkpoint": "microsoft/resnet-50"})
    {'data': 'plants.csv', 'checkpoint': 'microsoft/resnet-50'}
    """
    if isinstance(value, Mapping):
        return {name: _without_folders(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(item) for item in value]
    if parts := _outside_parts(value):
        return parts[-1]
    return str(value) if isinstance(value, PurePath) else value


def _distinct_ends(values: set[object]) -> dict[object, str]:
    """For each path among the values, the fewest last parts that keep all the values apart."""
    paths = {value: parts for value in values if (parts := _outside_parts(value))}
    for count in range(1, max(map(len, paths.values()), default=0) + 1):
        ends = {value: "/".join(parts[-count:]) for value, parts in paths.items()}
        if len({ends.get(value, value) for value in values}) == len(values):
            return ends
    return {}


def _with_short_paths(reports: Sequence[Report]) -> list[Report]:
    """The reports, in whose hyper-parameters each path is cut as far as it still tells learners apart."""
    ends = _distinct_ends({value for report in reports for value in report.params.values()})

    def shortened(report: Report) -> Report:
        params = {name: ends.get(value, value) for name, value in report.params.items()}
        return dataclasses.replace(report, params=params)

    return [shortened(report) for report in reports] if ends else list(reports)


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

    def for_sharing(self) -> Results:
        """The results without the folders of the paths among their settings and hyper-parameters."""
        config = {name: _without_folders(value) for name, value in self.config.items()}
        return self._replace(reports=_with_short_paths(self.reports), config=config)

    def shown_of(self, report: Report) -> dict[int, Sample]:
        """What is stored of a report's samples, by their index."""
        stored = dict(zip(map(id, self.reports), self.samples, strict=False))
        return {sample["index"]: sample for sample in stored.get(id(report), ())}

    def to_dict(self) -> dict[str, object]:
        """The file's content."""
        reports, config, releases, samples = self.for_sharing()
        cells = [report.to_dict() for report in reports]
        content = {"config": config, "cells": cells, "versions": releases, "samples": samples}
        return {"format": REPORT_FORMAT, **content}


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
        # Formats 1 to 3 have an entry for each row that held a memorised sample, with both of its samples.
        by_report = stored.get("samples", [])
        samples = [[each for entry in own for each in entry.get("samples", [entry])] for own in by_report]
        others: tuple[Any, ...] = (stored.get("config", {}), stored.get("versions", {}), samples)
        check_type("settings", others, tuple[dict[str, object], dict[str, str], list[list[Sample]]])
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"The config, versions or samples of {path} are damaged. Run or estimate again."
        ) from error
    return Results(reports, *others)


def _json_text(content: Mapping[str, object]) -> str:
    """JSON in the one layout in which every release has written it."""
    return json.dumps(content, allow_nan=False) + "\n"


def _with_checksum(content: Mapping[str, object]) -> dict[str, object]:
    """The content, ending with the checksum of all the rest."""
    rest = {key: value for key, value in content.items() if key != _CHECKSUM}
    return rest | {_CHECKSUM: ownership.checksum_of(_json_text(rest).encode())}


def check_replaceable(folder: Path) -> dict[str, object] | None:
    """Refuses a results file that is not ours, or was edited. Call it before any long work.

    Returns:
        The file's content, or None if the folder has none.
    """
    path = folder / RESULTS_FILE
    if not os.path.lexists(path):
        return None
    if path.is_symlink():
        raise _refusal(path, "is a symbolic link")
    try:
        text = path.read_text("utf-8")
        stored = json.loads(text)
        has_our_layout = text == _json_text(stored)
    except (ValueError, IsADirectoryError, RecursionError) as error:
        raise _refusal(path, "is damaged or was written by something else") from error
    if not isinstance(stored, dict) or not stored.keys() >= _KEYS:
        raise _refusal(path, "was written by something else")
    check_format(stored["format"], path, REPORT_FORMAT)
    if _CHECKSUM in stored:
        has_our_content = stored == _with_checksum(stored)
    else:  # Formats 1 and 2 have no checksum, so an edited value cannot be seen.
        has_our_content = stored.keys() <= _KEYS | {"samples"}
    if not (has_our_layout and has_our_content):
        raise _refusal(path, "was edited after it was written")
    return stored


def _refusal(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} {reason}, and this would overwrite it. Move that file, or use another folder.")


def check_writable(folder: Path, *, config_keys: Sequence[str] = ()) -> None:
    """Like `check_replaceable`. It also refuses the results of a run, and any without these settings."""
    if read_settings(folder) or task_cells(folder):
        raise ValueError(
            f"{folder} holds the results of a run, which this would overwrite. Use another folder."
        )
    stored = check_replaceable(folder)
    if stored and not (isinstance(stored["config"], dict) and stored["config"].keys() >= set(config_keys)):
        raise _refusal(folder / RESULTS_FILE, "was written by something else")


def _must_move(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether the new results outdate some exports, or may lack a report or a sample of the old ones."""
    if _CHECKSUM not in old:
        return True
    if ownership.untouched_files(folder, EXPORTS_BATCH):
        return (old["cells"], old["samples"]) != (new["cells"], new["samples"])
    has_reports = all(cell in new["cells"] for cell in old["cells"])
    has_samples = all(shown in new["samples"] for shown in old["samples"] if shown)
    return not (has_reports and has_samples)


def write_results(folder: Path, results: Results) -> None:
    """Writes the file. Reports that it would lose, and exports that it outdates, move to a subfolder."""
    path, old = folder / RESULTS_FILE, check_replaceable(folder)
    new = json.loads(_json_text(results.to_dict()))
    # Nothing moves until the new file is whole, so a full disk leaves the folder as it was.
    with atomically(path) as file:
        file.write(_json_text(_with_checksum(new)).encode())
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
