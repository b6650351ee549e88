"""The pictures of a folder that has a folder for each class."""

from __future__ import annotations

import warnings
from pathlib import Path

from genbound_jax.data import pictures

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _files_below(folder: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(part.startswith(".") for part in path.relative_to(folder).parts)

    return sorted(path for path in folder.rglob("*") if not path.is_dir() and not is_hidden(path))


def class_pictures(folder: Path) -> tuple[list[Path], list[str]]:
    """Every picture at any depth of each class's folder, and its class. Other files are counted in a note."""
    classes = [path for path in _visible(folder) if path.is_dir()]
    left_out = [path for path in _visible(folder) if not path.is_dir()]
    paths, labels = [], []
    for each in classes:
        for path in _files_below(each):
            if pictures.is_picture(path):
                paths.append(path)
                labels.append(each.name)
            else:
                left_out.append(path)
    if not paths:
        raise ValueError(
            f"{folder} has no IDX files and no class folders of images. Give the folder that holds them."
        )
    names = sorted(set(labels))
    directly_in_a_class = sum(path.parent.parent == folder for path in paths)
    is_nested = 2 * directly_in_a_class < len(paths)
    splits = _SPLITS & {name.lower() for name in names}
    if is_nested and (len(names) == 1 or len(splits) > 1):
        raise ValueError(
            f"The folders of {folder} ({', '.join(names[:4])}) hold further folders, and look like no "
            f"classes. Give the one that holds the classes, such as {folder / names[0]}."
        )
    if left_out:
        some = ", ".join(str(path.relative_to(folder)) for path in left_out[:3])
        warnings.warn(
            f"{len(left_out):,} of {len(left_out) + len(paths):,} files in {folder} are left out, as no "
            f"pictures that Pillow reads or as in no class's folder, such as {some}.",
            stacklevel=4,
        )
    return paths, labels
