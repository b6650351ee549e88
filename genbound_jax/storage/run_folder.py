"""The folder of a `genbound run`: its settings, its lock, and a store of runs for each n and m."""

from __future__ import annotations

import contextlib
import json
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from genbound_jax.design import Design
from genbound_jax.report import FORMAT, check_format
from genbound_jax.storage import folders
from genbound_jax.storage.design_file import chunk_files, is_damaged, read_design, write_design
from genbound_jax.storage.files import (
    DESIGN_FILE,
    RESULTS_FILE,
    SETTINGS_FILE,
    read_json,
    read_npz,
    write_json,
)
from genbound_jax.storage.folders import FolderKind, part_name, run_parts
from genbound_jax.storage.own_files import remove_partial_files
from genbound_jax.storage.store import FolderStore


class Cell(NamedTuple):
    """One size of the training set, with one number of samples in a loss."""

    n: int
    m: int

    def within(self, folder: Path) -> Path:
        """Where its design and runs are kept."""
        return folder / f"n{self.n}_m{self.m}"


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
        if not (
            isinstance(n, list) and isinstance(m, list) and all(isinstance(x, int) for x in (*n, *m, k2))
        ):
            raise ValueError("its n, m or k2 is missing")
        return cls(fixed, n, m, k2)

    def covering(self, other: Settings) -> Settings:
        """The settings of a folder that holds the runs of both."""
        n, m = sorted({*self.n, *other.n}), sorted({*self.m, *other.m})
        return Settings(self.fixed, n, m, max(self.k2, other.k2))


def stored_cells(folder: Path) -> list[Cell]:
    """The cells that a folder has, by m and then by n."""
    return sorted(map(Cell._make, folders.run_cells(folder)), key=lambda cell: (cell.m, cell.n))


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


def _copy_in_cell(cell: Path) -> dict[str, object] | None:
    """The fixed settings that a cell keeps beside its design, if it has them."""
    try:
        return dict(json.loads(str(read_npz(cell / DESIGN_FILE, ["settings"])["settings"])))
    except (ValueError, KeyError, TypeError):
        return None


def _check_same(folder: Path, stored: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    changes = [
        f"{name} {old}, not {wanted.get(name)}" for name, old in stored.items() if old != wanted.get(name)
    ]
    if changes:
        raise ValueError(
            f"{folder} was made with other settings ({'; '.join(changes)}). Choose another `out`. "
            "Only k2 and the lists of n and m may differ."
        )


def _merged_settings(folder: Path, wanted: Settings, trust_runs: bool) -> Settings:
    """The settings to store, once it is sure that every run in the folder was trained as wanted."""
    stored = read_settings(folder)
    if stored:
        _check_same(folder, stored.fixed, wanted.fixed)
    complete = stored is not None and stored.fixed.keys() == wanted.fixed.keys()
    cells = [cell.within(folder) for cell in stored_cells(folder)]
    for cell in filter(chunk_files, cells):
        if copy := _copy_in_cell(cell):
            _check_same(cell, copy, wanted.fixed)
        elif not complete and not trust_runs:
            raise ValueError(
                f"{folder / SETTINGS_FILE} is missing or damaged, so nothing says how the runs in {cell} "
                "were trained. If it was with these very settings, add `trust_runs=True`. If not, choose "
                "another `out`."
            )
    return wanted.covering(stored) if stored else wanted


def _shared_by_all(settings: Settings, tuned: Collection[str]) -> dict[str, object]:
    return {name: value for name, value in settings.fixed.items() if name not in tuned}


def folders_of(folder: Path, variants: Sequence[Settings], tuned: Sequence[str]) -> list[Path]:
    """The run folder of each variant, which differ in the `tuned` settings alone.

    A lone variant has `folder` itself. Several have subfolders, but for one whose runs are there already.
    """
    own, parts = read_settings(folder), run_parts(folder)
    if len(variants) == 1 and not parts:
        return [folder]
    for stored in filter(None, (own, *map(read_settings, parts))):
        _check_same(folder, _shared_by_all(stored, tuned), variants[0].fixed)

    def place(variant: Settings) -> Path:
        if own and own.fixed == variant.fixed:
            return folder
        given = {name: variant.fixed[name] for name in tuned if variant.fixed[name] is not None}
        return folder / part_name(None, given)

    return [place(variant) for variant in variants]


def _check_no_other_results(folder: Path) -> None:
    has_files = any((folder / name).exists() for name in (RESULTS_FILE, SETTINGS_FILE))
    if has_files and folders.folder_kind(folder) is FolderKind.EMPTY and not read_settings(folder):
        raise ValueError(f"{folder} holds other results, which a run would overwrite. Choose another `out`.")


def _is_as_written(path: Path) -> bool:
    """Whether a settings file has our keys and our spacing. An edit to a setting is refused by its name."""
    if path.is_symlink() or not read_settings(path.parent):
        return False
    stored = read_json(path)
    return list(stored) == ["format", "settings"] and path.read_bytes().strip() == json.dumps(stored).encode()


def _write_settings(folder: Path, settings: Settings) -> None:
    """A file that was edited stays as it is, and is not missed, since each cell has a copy of its own."""
    path = folder / SETTINGS_FILE
    if path.exists() and not _is_as_written(path):
        warnings.warn(
            f"{path} was edited or is damaged, and stays as it is. Remove it to have it written again.",
            stacklevel=2,
        )
        return
    values = settings.fixed | {"n": settings.n, "m": settings.m, "k2": settings.k2}
    write_json(path, {"format": FORMAT, "settings": values})


@contextlib.contextmanager
def claim(folder: Path, wanted: Mapping[Path, Settings], *, trust_runs: bool = False) -> Iterator[None]:
    """Holds a folder and its run folders. If any is in use or has other settings, none is touched."""
    merged: dict[Path, Settings] = {}

    def check() -> None:
        for path in (folder, *wanted):
            _check_no_other_results(path)
        for path, settings in wanted.items():
            merged[path] = _merged_settings(path, settings, trust_runs)

    with folders.claim([folder, *wanted], FolderKind.RUN, check):
        remove_partial_files(folder / "features")
        for path, settings in merged.items():
            _write_settings(path, settings)
        yield


def default_study_folder(task: str, settings: Settings, tuned: Collection[str]) -> Path:
    """A folder in `runs` that is also the same for any values of the `tuned` settings."""
    digest = zlib.crc32(json.dumps(_shared_by_all(settings, tuned)).encode())
    return Path("runs") / f"{task}-study-{digest:08x}"


def default_folder(task: str, settings: Settings) -> Path:
    """A folder in `runs` that is the same for any k2, n and m, or an existing one that has more to reuse."""
    digest = zlib.crc32(json.dumps(settings.fixed).encode())
    fitting = [Path("runs") / f"{task}-{digest:08x}"]
    for folder in sorted(Path("runs").glob(f"{task}-{'[0-9a-f]' * 8}")):
        with contextlib.suppress(ValueError):  # It has a later format.
            stored = read_settings(folder)
            if stored and stored.fixed == settings.fixed:
                fitting.append(folder)

    def reusable(folder: Path) -> int:
        return sum(len(chunk_files(Cell(n, m).within(folder))) for n in settings.n for m in settings.m)

    return max(fitting, key=reusable)


def settle_cell(
    folder: Path,
    design: Design,
    settings: Settings,
    labels: Int[np.ndarray, " samples"] | None,
    shared: Mapping[str, ArrayLike],
) -> None:
    """Writes a cell's design, keeping stored masks, and sets aside damaged files so that they are redone."""
    remove_partial_files(folder)
    if is_damaged(folder):
        warnings.warn(f"{folder / DESIGN_FILE} is damaged. It is drawn again from the seed.", stacklevel=2)
    elif (folder / DESIGN_FILE).exists():
        stored, _, _ = read_design(folder)
        if stored.indices.shape != design.indices.shape:
            raise ValueError(f"{folder} has k1 = {len(stored.indices)}. Give that, or choose another `out`.")
        if stored.per_group != design.per_group:
            raise ValueError(f"{folder} was made with other groups. Give those, or choose another `out`.")
        # The stored design rules: another NumPy release may draw differently from the same seed.
        added = design.masks[:, stored.masks.shape[1] :]
        design = design._replace(**stored._asdict() | {"masks": np.concatenate([stored.masks, added], 1)})
    shared = {**shared, "settings": json.dumps(settings.fixed)}
    if labels is not None:
        shared["labels"] = labels[design.indices]
    write_design(folder, design, shared)
    FolderStore(folder).set_aside_damaged()
