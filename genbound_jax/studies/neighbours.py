"""The cells in a study's folder that a call does not ask for.

The folder holds one key and one data set, and one learner under each name. So a call that adds cells is also
checked against those.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from genbound_jax.design import Design
from genbound_jax.reading.parts import count_samples, take
from genbound_jax.runs.decision import REMEDY
from genbound_jax.runs.record import Kind
from genbound_jax.storage.design_file import chunk_files
from genbound_jax.storage.folder_store import FolderStore, stored_runs
from genbound_jax.storage.folders import sweep_parts
from genbound_jax.studies.cells import Cell
from genbound_jax.studies.grid import Variant, variant_shown_as
from genbound_jax.training.digests import digest, has_lasting_digest


def _has_runs(cell: Cell) -> bool:
    return bool(cell.folder and chunk_files(cell.folder))


def other_cells(folder: Path, cells: Sequence[Cell]) -> list[FolderStore]:
    """The cells with runs that are not among these, the smallest n first."""
    wanted, others = {cell.folder for cell in cells}, []
    for part in sweep_parts(folder):
        with contextlib.suppress(ValueError):  # One that cannot be read says nothing.
            if part not in wanted and (stored := stored_runs(part)) and stored.record.kind is Kind.STUDY:
                others.append(stored)
    return sorted(others, key=lambda stored: stored.design.n)


def _has_other_data(stored: FolderStore, cell: Cell, data: PyTree) -> bool:
    """In format 1 only a cell's own samples have a digest, as Python or as JAX was given them."""
    identity, indices = stored.record.identity, stored.design.indices[0].ravel()
    if identity.pool:
        return identity.pool != cell.record.identity.pool
    if not has_lasting_digest(data):
        return False
    if indices.max() >= count_samples(data):
        return True
    samples = take(data, indices)
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(samples)]
    return identity.supersamples[0] not in (digest(samples), digest(leaves))


def check_same_origin(others: Sequence[FolderStore], cells: Sequence[Cell], data: PyTree) -> None:
    """Refuses a key, data or groups that none of the others has. Cells that have runs decide alone."""
    if not others or any(map(_has_runs, cells)):
        return
    first, start = cells[0], f"The runs in {others[0].folder} were made with"
    same_key = [each for each in others if each.record.identity.key == first.record.identity.key]
    if all(_has_other_data(stored, first, data) for stored in same_key):
        change = "other data" if same_key else "another key"
        raise ValueError(f"{start} {change}, and a study's folder holds one key and one data set. {REMEDY}")
    # Gaps on new groups and on new samples of known groups must not stand under the same names.
    if all(stored.design.per_group != first.design.per_group for stored in others):
        raise ValueError(f"{start} other `groups` or `per_group`. Give those, or choose another `out`.")


def namesakes(
    others: Sequence[FolderStore], cells: Sequence[Cell], variants: Sequence[Variant]
) -> Iterator[tuple[Variant, Design]]:
    """The stored cells at other n or values that show whether each name still has its learner."""
    for name, group in itertools.groupby(variants, lambda variant: variant.name):
        of_name = list(group)
        asked_for = [variant.shown for variant in of_name]
        checked = [cell.record.params for cell in cells if cell.record.name == name and _has_runs(cell)]
        stored_cells = [each for each in others if each.record.name == name]
        for stored in sorted(stored_cells, key=lambda each: each.record.params not in asked_for):
            shown = stored.record.params
            if shown in checked or (checked and shown not in asked_for):
                continue
            if variant := variant_shown_as(shown, of_name, stored.folder):
                checked.append(shown)
                yield variant, stored.design
