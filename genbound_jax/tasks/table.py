"""An MLP on the user's own features and labels."""

from __future__ import annotations

from pathlib import Path

from genbound_jax.data.encoding import SLOTS, as_features
from genbound_jax.data.encoding import Table as Columns
from genbound_jax.data.labelled import Labelled, read_labelled
from genbound_jax.studies.settings import ResolvedFlags
from genbound_jax.studies.task import Setup, Workspace
from genbound_jax.tasks import anchors
from genbound_jax.tasks.labelled import LabelledTask

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data")


def _read_table(flags: ResolvedFlags) -> Columns:
    from genbound_jax.data.tables import read_table  # pandas takes a while to import.

    options = {name: getattr(flags, name) for name in ("ignore", "keep", "decimal", "encoding")}
    return read_table(str(flags.data), str(flags.label), **options)


def _read_arrays(source: str) -> Labelled:
    if Path(source).suffix.lower() in _TEXT_SUFFIXES and Path(source).is_file():
        raise ValueError(f"Say which column of {source} holds the labels, with `label=COLUMN`.")
    return read_labelled(source, 32)


class Table(LabelledTask):
    """Columns are encoded one by one, and pixels all together, by each run's training half."""

    name = "table"

    def __init__(self, flags: ResolvedFlags) -> None:
        table = None if flags.label is None else _read_table(flags)
        data = Labelled(table.values, table.label_names) if table else _read_arrays(str(flags.data))
        super().__init__(flags, data)
        flat = self.samples.reshape(self.size, -1)
        are_categories = table.are_categories if table else [False] * flat.shape[1]
        self._inputs = anchors.Inputs(are_pixels=self.samples.ndim == 4, categories=sum(are_categories))
        self._features = flat if self._inputs.are_pixels else as_features(flat, are_categories)
        if table:
            self.positions = table.rows[self.positions]
            self.summary += f" {table.summary()}"

    def sizes(self) -> tuple[int, ...]:
        most = max(min(self.size // 2, 200), 1)
        smaller = [n for n in (most // 4, most // 2) if n >= 10]
        return self.flags.n or (*smaller, most)

    def fitted_numbers(self) -> int:
        if self._inputs.are_pixels:
            return 2
        categories = self._inputs.categories
        return 2 * (self._features.shape[1] - categories) + SLOTS * categories

    def setup(self, n: int, m: int, flags: ResolvedFlags, workspace: Workspace) -> Setup:
        return anchors.anchor_setup((self._features, self.codes), self.classes, n, m, flags, self._inputs)
