"""An MLP on the user's own features and labels."""

from __future__ import annotations

from pathlib import Path

from genbound_jax.data.encoding import SLOTS
from genbound_jax.data.labelled import Labelled, read_labelled
from genbound_jax.data.labelled_table import LabelledTable, as_features
from genbound_jax.support.arrays import ranks
from genbound_jax.tasks import anchors
from genbound_jax.tasks.features import Workspace, fingerprint
from genbound_jax.tasks.flags import ResolvedFlags
from genbound_jax.tasks.task import LabelledTask, Setup

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data")
_PICTURE_SIDE = 32
_LARGEST_DEFAULT_N, _SMALLEST_DEFAULT_N = 200, 10


def _read_table(flags: ResolvedFlags) -> LabelledTable:
    from genbound_jax.data.tables import read_table  # pandas takes a while to import.

    return read_table(
        str(flags.data),
        str(flags.label),
        groups=flags.groups,
        ignore=flags.ignore,
        keep=flags.keep,
        decimal=flags.decimal,
        encoding=flags.encoding,
    )


def _read_arrays(flags: ResolvedFlags) -> Labelled:
    source = Path(str(flags.data))
    if source.suffix.lower() in _TEXT_SUFFIXES and source.is_file():
        raise ValueError(f"Say which column of {source} holds the labels, with `label=COLUMN`.")
    if flags.groups is not None:
        raise ValueError(
            "`groups` names a column of a table. Give a CSV, .xlsx or Parquet file with `label=COLUMN`, or "
            "leave it out."
        )
    return read_labelled(str(flags.data), _PICTURE_SIDE)


class Table(LabelledTask):
    """Columns are encoded one by one, and pixels all together, by each run's training half."""

    name = "table"

    def __init__(self, flags: ResolvedFlags) -> None:
        table = None if flags.label is None else _read_table(flags)
        data = Labelled(table.values, table.label_names, table.notes) if table else _read_arrays(flags)
        super().__init__(flags, data)
        flat = self.samples.reshape(self.size, -1)
        are_pixels = self.samples.ndim == 4
        are_categories = table.are_categories if table else [False] * flat.shape[1]
        self._inputs = anchors.Inputs(are_pixels=are_pixels, categories=sum(are_categories))
        self._features = flat if are_pixels else as_features(flat, are_categories)
        # A mean and a scale for the pixels or for each column of numbers, and the slots of the others.
        self.fitted_numbers = 2 if are_pixels else sum(SLOTS if each else 2 for each in are_categories)
        if table is None:
            return
        self.summary += f" {table.summary()}"
        if table.groups is not None:
            # They are numbered without gaps, and join the digest, so no folder resumes with other groups.
            self.groups = ranks(table.groups[self.positions])
            self.digest += fingerprint(self.groups)
            self.summary += f" The column {flags.groups!r} names {self.unit_count:,} groups."
        self.positions = table.rows[self.positions]

    def sizes(self) -> tuple[int, ...]:
        if self.flags.n:
            return super().sizes()
        most = max(min(self.unit_count // 2, _LARGEST_DEFAULT_N), 1)
        smaller = [n for n in (most // 4, most // 2) if n >= _SMALLEST_DEFAULT_N]
        return (*smaller, most)

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        data = (self._features, self.codes)
        per_group = self.design(n).per_group or 1
        return anchors.anchor_setup(data, self.classes, n, m, flags, self._inputs, per_group)
