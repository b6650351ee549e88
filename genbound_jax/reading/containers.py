"""Tables and columns of pandas, polars and Arrow.

Learners get a table as the user gave it. Every check looks at it through pandas, so it is written once.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from genbound_jax.support.arrays import ArrayInput

if TYPE_CHECKING:
    import pandas


def _library(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def has_index(value: object) -> bool:
    """Whether a value is a pandas Series or DataFrame. The other libraries do not name their rows."""
    return hasattr(value, "iloc")


def is_table(value: ArrayInput) -> bool:
    """Whether a value is a pandas or polars DataFrame, or an Arrow table."""
    is_tabular = has_index(value) or _library(value) in ("polars", "pyarrow")
    return is_tabular and not is_lazy(value) and len(getattr(value, "shape", ())) == 2


def is_lazy(value: object) -> bool:
    """Whether a value is a polars query that has yet to be run."""
    return _library(value) == "polars" and hasattr(value, "collect")


def is_arrow_column(value: object) -> bool:
    """Whether a value is an Arrow array, which has no shape and cannot be indexed by positions."""
    return _library(value) == "pyarrow" and hasattr(value, "to_pylist") and not hasattr(value, "shape")


def _of_polars(column: ArrayInput) -> pandas.Series:
    """The `to_pandas` of polars would need pyarrow."""
    import pandas

    kind = type(column.dtype).__name__
    if kind == "Enum":
        values = pandas.Categorical(column.to_list(), column.dtype.categories.to_list(), ordered=True)
    else:
        values = column.to_list() if column.dtype.is_nested() else column.to_numpy()
    return pandas.Series(values, name=column.name)


def as_pandas(value: ArrayInput) -> ArrayInput:
    """A table or column of polars or Arrow as a DataFrame or Series. Anything else stays what it is."""
    if _library(value) == "pyarrow" and hasattr(value, "to_pandas"):
        return value.to_pandas()
    if _library(value) != "polars":
        return value
    import pandas

    if is_lazy(value):
        raise ValueError("A polars LazyFrame has no rows yet. Give its `.collect()`.")
    if is_table(value):
        return pandas.DataFrame({column.name: _of_polars(column) for column in value})
    return _of_polars(value)


def without_column(part: ArrayInput, name: str) -> ArrayInput:
    """A table without its column of this name. Any other part stays what it is."""
    if not is_table(part):
        return part
    if _library(part) == "pyarrow":
        return part.drop_columns([name]) if name in part.column_names else part
    if name not in part.columns:
        return part
    return part.drop(columns=name) if has_index(part) else part.drop(name)


def _pandas_rows(frame: ArrayInput, positions: Int[np.ndarray, " samples"]) -> ArrayInput:
    """A copy of some rows of a DataFrame or Series. pandas would share the objects in their cells."""
    rows = frame.iloc[positions].copy()
    if rows.ndim == 1 and rows.dtype == object:
        return type(rows)(copy.deepcopy(rows.to_numpy()), rows.index, object, rows.name)
    if rows.ndim == 2:
        for column in np.flatnonzero(rows.dtypes == "object"):
            rows.isetitem(column, _pandas_rows(frame.iloc[:, column], positions))
    return rows


def take_rows(part: ArrayInput, positions: Int[np.ndarray, " samples"]) -> ArrayInput:
    """A copy of some rows of a table, a column, an array or a sparse matrix."""
    if has_index(part):
        return _pandas_rows(part, positions)
    if _library(part) == "pyarrow":
        return part.take(positions)
    if hasattr(part, "tocsr"):  # Not every sparse format can be indexed.
        return part.tocsr()[positions]
    taken = part[positions.astype(np.int64)]
    holds_objects = isinstance(taken, np.ndarray) and taken.dtype.hasobject
    return copy.deepcopy(taken) if holds_objects else taken
