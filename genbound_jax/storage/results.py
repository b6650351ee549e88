"""`results.json`: reports with the settings and versions that made them."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from genbound_jax import __version__
from genbound_jax.report import FORMAT, Report, check_format
from genbound_jax.storage.files import RESULTS_FILE, SETTINGS_FILE, read_json, write_json

# How many of each report's most memorised rows a results file describes, and the page shows.
SHOWN_ROWS = 8


class Results(NamedTuple):
    """A results file. `samples` describes the most memorised rows of each report, where the data is known."""

    reports: Sequence[Report]
    config: Mapping[str, Any]
    versions: Mapping[str, str]
    samples: Sequence[Sequence[Mapping[str, Any]]] = ()

    def to_dict(self) -> dict[str, Any]:
        """The file's content."""
        cells = [report.to_dict() for report in self.reports]
        return {
            "format": FORMAT,
            "config": dict(self.config),
            "cells": cells,
            "versions": self.versions,
            "samples": self.samples,
        }


def versions() -> dict[str, str]:
    """The releases that compute the results."""
    packages = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "numpy")}
    return {"genbound-jax": __version__, "python": platform.python_version(), **packages}


def read_results(path: Path) -> Results:
    """A results file, a folder that holds one, or one report as `estimate --json` prints it."""
    path = path / RESULTS_FILE if path.is_dir() else path
    stored = read_json(path)
    if not isinstance(stored, dict) or not ("cells" in stored or "bounds" in stored):
        raise ValueError(f"{path} holds no reports. Give the folder that `run` or `estimate --out` wrote.")
    check_format(stored.get("format"), path)
    cells = stored.get("cells", [stored])
    if not isinstance(cells, list) or not cells:
        raise ValueError(f"{path} holds no reports. Run or estimate again.")
    reports = [Report.from_dict(cell) for cell in cells]
    return Results(reports, stored.get("config", {}), stored.get("versions", {}), stored.get("samples", ()))


def check_writable(folder: Path) -> None:
    """Refuses to put other results in place of a run's own."""
    if (folder / SETTINGS_FILE).exists():
        raise ValueError(
            f"{folder} holds the results of a run, which this would overwrite. Use another folder."
        )


def save_reports(
    folder: str | os.PathLike[str], reports: Sequence[Report], config: Mapping[str, Any] | None = None
) -> None:
    """Writes `folder/results.json`, for `genbound report` and `load_reports`. `config` is any JSON."""
    check_writable(Path(folder))
    write_json(Path(folder) / RESULTS_FILE, Results(reports, config or {}, versions()).to_dict())


def load_reports(path: str | os.PathLike[str]) -> list[Report]:
    """The reports of a `results.json`, or of the folder that holds it."""
    return list(read_results(Path(path)).reports)
