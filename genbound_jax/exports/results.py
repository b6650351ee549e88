"""`results.json`: reports with the settings and versions that made them."""

from __future__ import annotations

import importlib.metadata
import itertools
import json
import os
import platform
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import typeguard

from genbound_jax import __version__
from genbound_jax.exports.collection import Reports
from genbound_jax.report import REPORT_FORMAT, Report, check_format
from genbound_jax.storage.files import RESULTS_FILE, read_json, write_text
from genbound_jax.storage.run_folder import read_settings, stored_cells

# How many of each report's most memorised samples a results file describes, and the page shows.
SHOWN_SAMPLES = 10
PAGE_FILE = "report.html"
_EXPORTS = (PAGE_FILE, "bounds.csv", "bounds.tex", "bounds.pdf", "bounds.png", "samples.csv")
_PAGE_MARK = b"<title>Generalization bounds</title>"


class Sample(TypedDict):
    """What the page shows of a sample. The thumbnail is a PNG file in base 64."""

    index: int
    label: str
    thumbnail: NotRequired[str]


class RowSamples(TypedDict):
    """The two samples of a row."""

    supersample: int
    row: int
    samples: list[Sample]


class Results(NamedTuple):
    """A results file. `samples` describes, for each report, the rows of its most memorised samples."""

    reports: Sequence[Report]
    config: Mapping[str, object]
    versions: Mapping[str, str]
    samples: Sequence[Sequence[RowSamples]] = ()

    def to_dict(self) -> dict[str, object]:
        """The file's content."""
        return {
            "format": REPORT_FORMAT,
            "config": dict(self.config),
            "cells": [report.to_dict() for report in self.reports],
            "versions": self.versions,
            "samples": self.samples,
        }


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
    others = (stored.get("config", {}), stored.get("versions", {}), stored.get("samples", []))
    try:
        typeguard.check_type(
            others,
            tuple[dict[str, object], dict[str, str], list[list[RowSamples]]],
            collection_check_strategy=typeguard.CollectionCheckStrategy.ALL_ITEMS,
        )
    except typeguard.TypeCheckError as error:
        raise ValueError(
            f"The config, versions or samples of {path} are damaged. Run or estimate again."
        ) from error
    return Results(reports, *others)


def _stored(folder: Path) -> dict[str, object] | None:
    """The content of a folder's results file, or None if that is no file of ours."""
    try:
        stored = read_json(folder / RESULTS_FILE)
    except ValueError:
        return None
    ours = isinstance(stored, dict) and stored.keys() >= {"format", "config", "cells", "versions"}
    return stored if ours else None


def check_writable(folder: Path, *, config_keys: Sequence[str] = ()) -> None:
    """Refuses to replace the results of a run, of another program, or with no such keys in their config."""
    if read_settings(folder) or stored_cells(folder):
        raise ValueError(
            f"{folder} holds the results of a run, which this would overwrite. Use another folder."
        )
    if not (folder / RESULTS_FILE).exists():
        return
    config = (_stored(folder) or {}).get("config")
    if not isinstance(config, dict) or not config.keys() >= set(config_keys):
        raise ValueError(
            f"{folder / RESULTS_FILE} was written by something else, and this would overwrite it. "
            "Use another folder, or move that file."
        )


def _set_aside(folder: Path, names: Sequence[str]) -> None:
    free = (folder / f"previous-{number}" for number in itertools.count(1))
    target = next(path for path in free if not path.exists())
    target.mkdir()
    for name in names:
        (folder / name).replace(target / name)
    warnings.warn(f"The earlier {', '.join(names)} moved to {target}.", stacklevel=4)


def write_results(folder: Path, results: Results) -> None:
    """Writes the file. Reports that it would lose, and exports that it outdates, move to a subfolder."""
    text = json.dumps(results.to_dict(), allow_nan=False)
    new, old = json.loads(text)["cells"], (_stored(folder) or {}).get("cells")
    page = folder / PAGE_FILE
    outdated = old != new and page.is_file() and _PAGE_MARK in page.read_bytes()
    all_kept = isinstance(old, list) and all(cell in new for cell in old)
    lost = (folder / RESULTS_FILE).exists() and not all_kept
    if outdated or lost:
        names = [RESULTS_FILE, *(_EXPORTS if outdated else ())]
        _set_aside(folder, [name for name in names if (folder / name).exists()])
    write_text(folder / RESULTS_FILE, text + "\n")


def save_reports(
    folder: str | os.PathLike[str], reports: Sequence[Report], config: Mapping[str, object] | None = None
) -> None:
    """Writes `folder/results.json`, for `genbound report` and `load_reports`. `config` is any JSON.

    Reports that were there and are not among these move to `folder/previous-1`, or the next free number.

    >>> import tempfile, genbound_jax as gb
    >>> report = gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_reports(folder, [report])
    ...     load_reports(folder) == [report]
    True
    """
    check_writable(Path(folder))
    write_results(Path(folder), Results(list(reports), config or {}, versions()))


def load_reports(path: str | os.PathLike[str]) -> Reports:
    """The reports of a `results.json`, or of the folder that holds it.

    >>> import tempfile, genbound_jax as gb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_reports(folder, [gb.estimate([[0], [1]], gb.stored_losses([[[0, 1]], [[1, 0]]]))])
    ...     [report.gap for report in load_reports(folder)]
    [1.0]
    """
    return Reports(read_results(Path(path)).reports)
