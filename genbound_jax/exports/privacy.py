"""Keeping the layout of a user's disk out of files that people share."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import PurePath, PureWindowsPath

from genbound_jax.report import Report


def _outside_parts(value: object) -> tuple[str, ...]:
    """The parts of a path that leads outside the working folder. Any other value has none."""
    if not isinstance(value, str | PurePath):
        return ()
    path = PureWindowsPath(value)  # This class reads the paths of every system.
    leads_outside = path.is_absolute() or str(value).startswith(("/", "~/", "~\\", "../", "..\\"))
    return path.parts[1:] if leads_outside else ()


def without_folders(value: object) -> object:
    """A setting in which each path that leads outside the working folder is cut to its last part.

    >>> without_folders({"data": "/home/me/trial/plants.csv", "checkpoint": "microsoft/resnet-50"})
    {'data': 'plants.csv', 'checkpoint': 'microsoft/resnet-50'}
    """
    if isinstance(value, Mapping):
        return {name: without_folders(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(item) for item in value]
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


def with_short_paths(reports: Sequence[Report]) -> list[Report]:
    """The reports, in whose hyper-parameters each path is cut as far as it still tells learners apart."""
    ends = _distinct_ends({value for report in reports for value in report.params.values()})

    def shortened(report: Report) -> Report:
        params = {name: ends.get(value, value) for name, value in report.params.items()}
        return dataclasses.replace(report, params=params)

    return [shortened(report) for report in reports] if ends else list(reports)
