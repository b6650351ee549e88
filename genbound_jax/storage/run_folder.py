"""The folder of a `genbound run`: its name, its subfolders and its `settings.json`."""

from __future__ import annotations

import contextlib
import json
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from genbound_jax.report import FORMAT, check_format
from genbound_jax.runs.decision import other_settings
from genbound_jax.runs.record import Kind
from genbound_jax.storage.design_file import chunk_files
from genbound_jax.storage.files import RESULTS_FILE, SETTINGS_FILE, read_json, write_json
from genbound_jax.storage.folders import check_kind, part_name, run_parts, task_cell, work_in

# The settings that may have several values, each with a subfolder.
TUNED = ("learning_rate", "batch_size", "noise_std")


class Settings(NamedTuple):
    """What a folder's runs were trained with. `fixed` is JSON, and must match; the others may differ."""

    fixed: dict[str, object]
    n: list[int]
    m: list[int]
    k2: int

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Settings:
        """From all settings by name, as the file has them."""
        fixed = json.loads(json.dumps(values))
        n, m, k2 = (fixed.pop(name, None) for name in ("n", "m", "k2"))
        is_whole = isinstance(n, list) and isinstance(m, list) and all(type(x) is int for x in (*n, *m, k2))
        if not is_whole:
            raise ValueError("its n, m or k2 is missing")
        return cls(fixed, n, m, k2)

    def cells(self, folder: Path) -> list[Path]:
        """The subfolder of each n and m."""
        return [task_cell(folder, n, m) for m in self.m for n in self.n]

    def untuned(self) -> dict[str, object]:
        """The fixed settings that all the run folders of one command share."""
        return {name: value for name, value in self.fixed.items() if name not in TUNED}


def read_settings(folder: Path) -> Settings | None:
    """A folder's settings, or None if their file is gone or damaged. A later format is refused."""
    try:
        stored = read_json(folder / SETTINGS_FILE)
        version, values = stored["format"], stored["settings"]
    except (ValueError, KeyError, TypeError):
        return None
    check_format(version, folder)
    try:
        return Settings.of(values)
    except (ValueError, AttributeError, TypeError):
        return None


def _check_same(folder: Path, stored: Mapping[str, object], wanted: Settings) -> None:
    if reason := other_settings(stored, wanted.fixed):
        raise ValueError(f"The runs in {folder} {reason}")


def _check_no_other_results(folder: Path) -> None:
    check_kind(folder, Kind.TASK)
    has_files = any((folder / name).exists() for name in (RESULTS_FILE, SETTINGS_FILE))
    if has_files and not work_in(folder) and not read_settings(folder):
        raise ValueError(f"{folder} holds other results, which a run would overwrite. Choose another `out`.")


def folders_of(folder: Path, variants: Sequence[Settings]) -> list[Path]:
    """The run folder of each variant, which differ in the tuned settings alone. Other settings are refused.

    A lone variant has `folder` itself. Several have subfolders, but for one whose runs are there already.
    """
    _check_no_other_results(folder)
    own, parts = read_settings(folder), run_parts(folder)
    for stored in filter(None, (own, *map(read_settings, parts))):
        _check_same(folder, stored.untuned(), variants[0])

    places = []
    for variant in variants:
        given = {name: variant.fixed[name] for name in TUNED if variant.fixed[name] is not None}
        is_own = (len(variants) == 1 and not parts) or (own and own.fixed == variant.fixed)
        place = folder if is_own else folder / part_name(None, given)
        _check_no_other_results(place)
        if stored_there := read_settings(place):
            _check_same(place, stored_there.fixed, variant)
        places.append(place)
    return places


def _is_as_written(path: Path) -> bool:
    """Whether a settings file has our keys and our spacing. An edit to a setting is refused by its name."""
    stored = read_json(path)
    return list(stored) == ["format", "settings"] and path.read_bytes().strip() == json.dumps(stored).encode()


def write_settings(folder: Path, settings: Settings) -> None:
    """Adds to the stored n, m and k2. An edited file stays, since each cell has a copy of its own."""
    path, stored = folder / SETTINGS_FILE, read_settings(folder)
    if path.exists() and (not stored or path.is_symlink() or not _is_as_written(path)):
        warnings.warn(
            f"{path} was edited or is damaged, and stays as it is. Remove it to have it written again.",
            stacklevel=2,
        )
        return
    old = stored or settings
    sizes = {"n": sorted({*old.n, *settings.n}), "m": sorted({*old.m, *settings.m})}
    values = settings.fixed | sizes | {"k2": max(old.k2, settings.k2)}
    write_json(path, {"format": FORMAT, "settings": values})


def default_folder(task: str, variants: Sequence[Settings]) -> Path:
    """A folder in `runs` that is the same for any k2, n and m, or an existing one that has more to reuse.

    With several variants it is also the same for any values of the tuned settings.
    """
    settings = variants[0]
    if len(variants) > 1:
        return Path("runs") / f"{task}-study-{zlib.crc32(json.dumps(settings.untuned()).encode()):08x}"
    fitting = [Path("runs") / f"{task}-{zlib.crc32(json.dumps(settings.fixed).encode()):08x}"]
    for folder in sorted(Path("runs").glob(f"{task}-{'[0-9a-f]' * 8}")):
        with contextlib.suppress(ValueError):  # It has a later format.
            stored = read_settings(folder)
            if stored and stored.fixed == settings.fixed:
                fitting.append(folder)
    return max(fitting, key=lambda folder: sum(len(chunk_files(cell)) for cell in settings.cells(folder)))
