"""The folder in which a study keeps its runs: one sweep for each learner, setting and n.

It holds one key and one data set, and one learner under each name. So a call that adds cells is also checked
against those that it does not ask for.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree, Shaped

from genbound_jax.design import Design, Key, key_words
from genbound_jax.exports.results import check_writable
from genbound_jax.storage.design_file import chunk_files
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.folders import FolderKind, check_kind, part_name, sweep_parts
from genbound_jax.storage.store import FolderStore
from genbound_jax.storage.sweep_folder import REMEDY, SweepStore, stored_sweep
from genbound_jax.studies.grid import Variant, variant_shown_as
from genbound_jax.training import python_data
from genbound_jax.training.digests import digest, has_lasting_digest, pool_digest
from genbound_jax.training.learners import Folder
from genbound_jax.training.reuse import KeptSweep, holding, kept_sweep
from genbound_jax.training.trainer import Trainer


class WantedCell(NamedTuple):
    """One learner, with one setting of its hyper-parameters, at one n."""

    variant: Variant
    design: Design
    trainer: Trainer


class Keeping(NamedTuple):
    """Where a study keeps its runs, and what all its cells share.

    Attributes:
        notes: they are stored with each cell, for measuring it again.
        data: the whole pool.
        trainer_of: gives the trainer of a variant for any design.
    """

    out: Folder | None
    trust_runs: bool
    key: Key
    epochs: tuple[int, ...]
    labels: Shaped[np.ndarray, "samples ..."] | None
    notes: Arrays
    data: PyTree
    trainer_of: Callable[[Variant, Design], Trainer]


def _cell_folder(folder: Path, cell: WantedCell) -> Path:
    values = dict(sorted(cell.variant.shown.items())) | {"n": cell.design.masks.shape[2]}
    return folder / part_name(cell.variant.name, values)


def _kept(folder: Path, cell: WantedCell, keeping: Keeping) -> KeptSweep:
    names = {"name": np.array(cell.variant.name), "params": np.array(json.dumps(cell.variant.shown))}
    notes = keeping.notes | names
    path = _cell_folder(folder, cell)
    return kept_sweep(path, keeping.key, cell.trainer, cell.design, keeping.epochs, keeping.labels, notes)


def _data_notes(keeping: Keeping) -> Arrays:
    """The digest of the pool, which decides on the runs, and that of it with the labels, for the reports."""
    of_pool = pool_digest(python_data.parts_of(keeping.data))
    with_labels = digest([of_pool, pool_digest([keeping.labels])])
    return {"pool_digest": np.array(of_pool), "data_digest": np.array(with_labels)}


def _other_cells(folder: Path, cells: Sequence[WantedCell]) -> list[SweepStore]:
    """The cells with runs that this call does not ask for, the smallest n first."""
    wanted, others = {_cell_folder(folder, cell) for cell in cells}, []
    for part in sweep_parts(folder):
        with contextlib.suppress(ValueError):  # One that cannot be read says nothing.
            if part not in wanted and (stored := stored_sweep(part)) and "name" in stored.shared:
                others.append(stored)
    return sorted(others, key=lambda stored: stored.design.masks.shape[2])


def _has_other_data(stored: SweepStore, keeping: Keeping) -> bool:
    """In format 1 only a cell's own samples have a digest, as Python or as JAX was given them."""
    if "pool_digest" in stored.shared:
        return bool(stored.shared["pool_digest"] != keeping.notes["pool_digest"])
    indices = stored.design.indices[0].ravel()
    if not has_lasting_digest(keeping.data):
        return False
    if indices.max() >= python_data.count_samples(keeping.data):
        return True
    samples = python_data.take(keeping.data, indices)
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(samples)]
    return str(stored.shared["data_digests"][0]) not in (digest(samples), digest(leaves))


def _check_same_origin(others: Sequence[SweepStore], keeping: Keeping) -> None:
    """Refuses a key or data that none of the folder's cells has."""
    same_key = [each for each in others if np.array_equal(each.shared["key"], key_words(keeping.key))]
    if others and all(_has_other_data(stored, keeping) for stored in same_key):
        change = "other data" if same_key else "another key"
        raise ValueError(
            f"The runs in {others[0].folder} were made with {change}, and a study's folder holds one key and "
            f"one data set. {REMEDY}"
        )


def _check_same_groups(others: Sequence[SweepStore], design: Design) -> None:
    """Gaps on new groups and on new samples of known groups must not stand under the same names."""
    if others and all(stored.design.per_group != design.per_group for stored in others):
        raise ValueError(
            f"The runs in {others[0].folder} were made with other `groups` or `per_group`. Give those, or "
            "choose another `out`."
        )


def _witnesses(
    folder: Path, cells: Sequence[WantedCell], others: Sequence[SweepStore], keeping: Keeping
) -> Iterator[WantedCell]:
    """The stored cells at other n or values that show whether each name still has its learner."""
    for name, group in itertools.groupby(cells, lambda cell: cell.variant.name):
        of_name = list(group)
        variants = [cell.variant for cell in of_name]
        checked = [cell.variant.shown for cell in of_name if chunk_files(_cell_folder(folder, cell))]
        stored_cells = [
            (json.loads(str(each.shared["params"])), each) for each in others if each.shared["name"] == name
        ]
        asked_for = [variant.shown for variant in variants]
        for shown, stored in sorted(stored_cells, key=lambda item: item[0] not in asked_for):
            if shown in checked or (checked and shown not in asked_for):
                continue
            if variant := variant_shown_as(shown, variants, stored.folder):
                checked.append(shown)
                yield WantedCell(variant, stored.design, keeping.trainer_of(variant, stored.design))


def _folder(out: Folder | None, held: contextlib.ExitStack) -> Path:
    if out is not None:
        return Path(out).expanduser().absolute()
    if jax.distributed.is_initialized():
        raise ValueError("Several hosts need a folder that all of them see. Give `out`.")
    return Path(held.enter_context(tempfile.TemporaryDirectory()))


@contextlib.contextmanager
def held_study(cells: Sequence[WantedCell], keeping: Keeping) -> Iterator[tuple[Path, list[FolderStore]]]:
    """Holds a study's folder for this process, and gives it with the store of each cell.

    The cells come by learner, then by hyper-parameters, then by n. If any is refused, none is touched.
    """
    keeping = keeping._replace(notes=keeping.notes | _data_notes(keeping))
    with contextlib.ExitStack() as held:
        folder = _folder(keeping.out, held)
        check_kind(folder, FolderKind.STUDY)
        paths = [_cell_folder(folder, cell) for cell in cells]
        if len({path.name.lower() for path in paths}) < len(paths):
            raise ValueError(
                "Names and values must differ by more than case, as they name folders. Change one."
            )

        others = [] if keeping.trust_runs else _other_cells(folder, cells)
        if not any(map(chunk_files, paths)):  # Otherwise the cells that are asked for decide.
            _check_same_origin(others, keeping)
            _check_same_groups(others, cells[0].design)
        witnesses = [_kept(folder, cell, keeping) for cell in _witnesses(folder, cells, others, keeping)]
        by_variant = itertools.groupby(cells, lambda cell: (cell.variant.name, cell.variant.shown))
        families = [[_kept(folder, cell, keeping) for cell in group] for _, group in by_variant]

        held.enter_context(
            holding(
                folder,
                FolderKind.STUDY,
                families,
                trust_runs=keeping.trust_runs,
                witnesses=witnesses,
                check=lambda: check_writable(folder),
            )
        )
        yield folder, [kept.sweep.open() for family in families for kept in family]
