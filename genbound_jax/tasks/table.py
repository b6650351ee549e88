"""An MLP on the user's own features and labels."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from genbound_jax.data.csv_table import read_csv
from genbound_jax.data.labelled import Labelled, read_labelled
from genbound_jax.studies.settings import Filled
from genbound_jax.studies.task import Setup, Workspace
from genbound_jax.tasks import anchors
from genbound_jax.tasks.labelled import LabelledTask


def _read(flags: Filled) -> Labelled:
    path = Path(str(flags.data))
    is_text = path.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx", ".xls")
    if flags.label is None and is_text and path.is_file():
        raise ValueError(f"Say which column of {path} holds the labels, with `label=COLUMN`.")
    if flags.label is None:
        return read_labelled(str(flags.data), 32)
    if path.suffix.lower() == ".npz":
        raise ValueError("`label` is for CSV files. An .npz file has its labels under the key label.")
    return read_csv(path, flags.label, ignore=flags.ignore, decimal=flags.decimal, encoding=flags.encoding)


class Table(LabelledTask):
    """Features are standardised one by one, and pixels all together, on each run's training half."""

    name = "table"

    def __init__(self, flags: Filled) -> None:
        super().__init__(flags, _read(flags))
        self._features = math.prod(self.samples.shape[1:])
        self._is_image = self.samples.ndim == 4

    def sizes(self) -> tuple[int, ...]:
        most = max(min(self.size // 2, 200), 1)
        smaller = [n for n in (most // 4, most // 2) if n >= 10]
        return self.flags.n or (*smaller, most)

    def fitted_numbers(self) -> int:
        return 2 if self._is_image else 2 * self._features

    def setup(self, n: int, m: int, flags: Filled, workspace: Workspace) -> Setup:
        x = self.samples.reshape(self.size, -1)
        if not self._is_image:
            # Standardising undoes any shift, and this one keeps the digits of large values such as dates.
            x = (x.astype(float) - x[0]).astype(np.float32)
        return anchors.anchor_setup(
            (x, self.codes), self.classes, n, m, flags, "all" if self._is_image else "feature"
        )
