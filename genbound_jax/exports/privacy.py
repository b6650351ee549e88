"""Keeping the layout of a user's disk out of files that people share."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath, PureWindowsPath


def without_folders(value: object) -> object:
    """A setting in which each path that leads outside the working folder is cut to its last part.

    >>> without_folders({"data": "/home/me/trial/plants.csv", "checkpoint": "microsoft/resnet-50"})
    {'data': 'plants.csv', 'checkpoint': 'microsoft/resnet-50'}
    """
    if isinstance(value, Mapping):
        return {name: without_folders(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(item) for item in value]
    if not isinstance(value, str | PurePath):
        return value
    path = PureWindowsPath(value)  # This class reads the paths of every system.
    leads_outside = bool(path.root) or path.parts[:1] in (("~",), ("..",))
    return path.name if leads_outside and path.name else str(value)
