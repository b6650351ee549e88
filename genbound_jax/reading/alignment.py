"""Matching the rows of pandas objects by their indexes. Everything else is matched by position."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from genbound_jax.reading.parts import as_pandas, has_index, is_table, map_parts, parts_of
from genbound_jax.support.arrays import ArrayInput

if TYPE_CHECKING:
    import pandas
    from jaxtyping import PyTree


def index_of(data: PyTree) -> pandas.Index | None:
    """The names of the rows, from the first part that has more than a default index, if any has."""
    indexes = [part.index for part in parts_of(data) if has_index(part)]
    return next((index for index in indexes if not _is_default(index)), indexes[0] if indexes else None)


def counts_rows(index: pandas.Index) -> bool:
    """Whether an index is 0, 1, 2, ..."""
    return index.equals(sys.modules["pandas"].RangeIndex(len(index)))


def _is_default(index: pandas.Index) -> bool:
    """Whether an index may be one that pandas made up, which says nothing of where the rows came from."""
    return isinstance(index, sys.modules["pandas"].RangeIndex) and counts_rows(index)


def _names_every_row(given: pandas.Index, wanted: pandas.Index) -> bool:
    if given.nlevels != wanted.nlevels or not given.is_unique or not wanted.is_unique:
        return False
    return bool(wanted.isin(given).all())


def _unclear(given: pandas.Index, wanted: pandas.Index, name: str, other: str) -> ValueError:
    return ValueError(
        f"The index of {name} starts {given[:3].tolist()} and that of {other} {wanted[:3].tolist()}, so it "
        "is not clear which row belongs to which sample. If the indexes name the samples, put both in one "
        "order, as `.loc` or `.sort_index()` does. If the rows are in one order already, give one of the "
        "two as `.to_numpy()`."
    )


def in_order_of(
    index: pandas.Index | None, value: ArrayInput, name: str, other: str = "the data"
) -> ArrayInput:
    """A Series or DataFrame with its rows looked up by `index`, which is that of `other`.

    An index 0, 1, 2, ... may be a default one. It is taken by position if the two indexes name different
    rows. If `index` has the same numbers in another order, both readings are possible, so it is refused.
    """
    if index is None or not has_index(value) or value.index.equals(index):
        return value
    given = value.index
    if _names_every_row(given, index):
        if _is_default(given):
            raise _unclear(given, index, name, other)
        return value.iloc[given.get_indexer(index)]
    if len(given) == len(index) and counts_rows(given):
        return value
    raise _unclear(given, index, name, other)


def are_in_one_order(first: pandas.Index | None, second: pandas.Index | None) -> bool:
    """Whether rows with these two indexes can be matched by position."""
    if first is None or second is None or first.equals(second):
        return True
    return (counts_rows(first) or counts_rows(second)) and not _names_every_row(first, second)


def aligned(data: PyTree, name: str) -> PyTree:
    """The data with the rows of every part in the order of `index_of` it.

    Parts of another length are left for the caller to refuse.
    """
    index = index_of(data)

    def in_order(part: ArrayInput) -> ArrayInput:
        if index is None or not has_index(part) or len(part) != len(index):
            return part
        if counts_rows(index) and not _names_every_row(part.index, index):
            return part
        return in_order_of(index, part, f"one of {name}", "another")

    return map_parts(in_order, data)


def _is_by_run(value: object) -> bool:
    """Whether a value lists a Series or DataFrame for each run, or such lists for each supersample."""
    if not isinstance(value, list) or not value:
        return False
    return has_index(value[0]) or _is_by_run(value[0])


def _each_run_aligned(runs: list[ArrayInput], labels: ArrayInput, name: str) -> list[ArrayInput]:
    """Each run's rows in the order of the labels' index, or else of the first run's."""
    if _is_by_run(runs[0]):
        of_each = labels if _is_by_run(labels) and len(labels) == len(runs) else [labels] * len(runs)
        return [_each_run_aligned(*pair, name) for pair in zip(runs, of_each, strict=True)]
    own_labels = labels[0] if _is_by_run(labels) else labels
    fits = has_index(own_labels) and len(own_labels) == len(runs[0])
    _, *in_order = aligned((own_labels if fits else None, *runs), name)
    return in_order


def aligned_runs(masks: ArrayInput, outputs: PyTree) -> ArrayInput:
    """Masks or members from pandas, with their runs and samples in the order of the outputs'.

    Either may be a DataFrame with a row for each run, or a list with a Series for each.
    """
    by_run = [part for part in parts_of(outputs) if _is_by_run(part) or is_table(part)]
    first: ArrayInput = by_run[0] if by_run else None
    like: ArrayInput = None  # One run's outputs.
    if first is not None:
        like = first[0] if _is_by_run(first) else first.iloc[0]
    if _is_by_run(masks):
        return _each_run_aligned(masks, like, "the masks and outputs")
    if not has_index(masks) or masks.ndim != 2 or not has_index(like):
        return masks
    if has_index(first) and len(masks) == len(first):
        masks = in_order_of(first.index, masks, "the runs of the masks", "the outputs")
    if masks.shape[1] != len(like) or not _names_every_row(masks.columns, like.index):
        return masks  # Columns such as member_7 and loss_7 go by position.
    return in_order_of(like.index, masks.T, "the columns of the masks", "the outputs").T


def _has_samples_as_columns(outputs: PyTree, labels: ArrayInput) -> bool:
    """Whether outputs are a DataFrame with a row for each run, and a column named after each label's row."""
    if not has_index(labels) or not has_index(outputs) or outputs.ndim != 2:
        return False
    are_named = not _is_default(outputs.columns) and _names_every_row(labels.index, outputs.columns)
    return are_named and not _names_every_row(labels.index, outputs.index)


def read_outputs(
    outputs: PyTree, labels: ArrayInput | None
) -> tuple[PyTree, ArrayInput, pandas.Index | None]:
    """Outputs and labels from any library, with the outputs put into the order of the labels' index.

    Tables and columns of polars and Arrow come back as those of pandas. Last comes the index of
    the rows, if either came with one.
    """
    if _has_samples_as_columns(outputs, labels):
        return outputs, in_order_of(outputs.columns, labels, "labels", "the columns"), None
    name = "the outputs and labels"
    labels, outputs = aligned((labels, outputs), name)
    outputs = map_parts(
        lambda part: _each_run_aligned(part, labels, name) if _is_by_run(part) else part, outputs
    )
    index = index_of((labels, outputs))
    return map_parts(as_pandas, outputs), as_pandas(labels), index
