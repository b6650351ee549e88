"""Data as users hold it: tuples and dicts of parts, each an array, a table or a list of samples.

Learners get a table of pandas, polars or Arrow as the user gave it. Every check looks at it through pandas,
so it is written once.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from genbound_jax.support.arrays import ArrayInput, as_numbers, is_tensor, is_traced

if TYPE_CHECKING:
    import pandas
    from jaxtyping import PyTree


def _library(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def has_index(value: object) -> bool:
    """Whether a value is a pandas Series or DataFrame. The other libraries do not name their rows."""
    return hasattr(value, "iloc")


def is_table(value: ArrayInput) -> bool:
    """Whether a value is a pandas or polars DataFrame, or an Arrow table."""
    is_tabular = has_index(value) or _library(value) in ("polars", "pyarrow")
    return is_tabular and len(getattr(value, "shape", ())) == 2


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

    if not hasattr(value, "shape"):
        raise ValueError(f"A polars {type(value).__name__} has no rows yet. Give a query's `.collect()`.")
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


def parts_of(data: PyTree) -> Iterator[ArrayInput]:
    """The arrays, tables and lists of the data. Tuples and dicts hold parts; a list holds samples."""
    if isinstance(data, tuple | Mapping):
        for part in data if isinstance(data, tuple) else data.values():
            yield from parts_of(part)
    else:
        yield data


def tables_in(data: PyTree) -> list[pandas.DataFrame | pandas.Series]:
    """The parts that have named columns or rows, as those of pandas."""
    return [as_pandas(part) for part in parts_of(data) if is_table(part) or has_index(part)]


def map_parts(change: Callable[[ArrayInput], ArrayInput], data: PyTree) -> PyTree:
    """The data with each part changed, and with dicts for mappings. It is the same object if none changes."""
    if isinstance(data, Mapping):
        changed: PyTree = {name: map_parts(change, part) for name, part in data.items()}
    elif isinstance(data, tuple):
        changed = getattr(data, "_make", tuple)(map_parts(change, part) for part in data)
    else:
        return change(data)
    is_same = all(new is old for new, old in zip(parts_of(changed), parts_of(data), strict=True))
    return data if is_same else changed


def _is_jax_container(part: object) -> bool:
    """Whether a part is None or a container that only JAX can open, such as a registered dataclass."""
    jax = sys.modules.get("jax")
    if jax is None or isinstance(part, list) or hasattr(part, "shape"):
        return False
    return not jax.tree_util.all_leaves([part])


def opened_parts(data: PyTree) -> Iterator[ArrayInput]:
    """The parts, and in place of a container that only JAX can open, its arrays."""
    for part in parts_of(data):
        yield from sys.modules["jax"].tree.leaves(part) if _is_jax_container(part) else [part]


def _first_axes(data: PyTree) -> set[tuple[int, ...]]:
    return {
        (len(part),) if isinstance(part, list) else tuple(getattr(part, "shape", ())[:1])
        for part in opened_parts(data)
    }


def count_samples(data: PyTree) -> int:
    """The number of samples, which every part must have."""
    sizes = _first_axes(data)
    if len(sizes) != 1 or sizes == {()}:
        found = ", ".join(str(size[0]) if size else "no axis" for size in sorted(sizes)) or "no arrays"
        raise ValueError(
            f"Every array of data must have the samples, equally many, on its first axis, but found {found}."
        )
    ((size,),) = sizes
    return size


def check_positions(size: int, positions: Int[np.ndarray, "..."]) -> None:
    """Refuses a design whose positions do not all lie in a pool of this size."""
    if is_traced(positions):
        return
    first, last = positions.min(), positions.max()
    if first < 0 or last >= size:
        raise ValueError(
            f"The design uses samples {first} to {last}, but data has {size}. Draw it with pool_size={size}."
        )


def _checked_part(part: ArrayInput) -> ArrayInput:
    """Refuses a part from which samples cannot be taken by their positions."""
    if not hasattr(part, "shape"):  # An Arrow column has none, and cannot be indexed by positions.
        part = as_pandas(part)
    if isinstance(part, list) or hasattr(part, "shape") or _is_jax_container(part):
        return part
    if np.isscalar(part):
        raise ValueError(
            f"`data` has the single value {part!r:.40} where a part with all the samples belongs. A tuple "
            "holds the parts of the data, as (x, y) does. Give the samples of each part in a list or array."
        )
    raise ValueError(
        f"`data` holds a {type(part).__name__}, but needs arrays, tensors, data frames or lists of samples. "
        "For a PyTorch Dataset, give its tensors, as in `dataset.tensors`, or a list of samples, as in "
        "`list(dataset)`. If it augments or is too large, give `np.arange(len(dataset))`, and index the "
        "dataset inside `fit` and `predict`."
    )


def as_parts(data: PyTree) -> PyTree:
    """The checked data, with `[x, y]` as `(x, y)`: two or three long arrays are no pool of samples."""
    if isinstance(data, list) and len(data) <= 3 and min(_first_axes(tuple(data)), default=()) > (3,):
        data = tuple(data)
    return map_parts(_checked_part, data)


def _is_nested_numbers(value: object) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return bool(np.isscalar(value))


def as_jax_data(data: PyTree) -> PyTree:
    """The data of a JAX learner: each table, column and list of plain numbers becomes a NumPy array."""
    import jax

    return jax.tree.map(lambda leaf: as_numbers(leaf, "data"), data, is_leaf=_is_nested_numbers)


def _copied(sample: object) -> object:
    """A sample that shares no memory with the original."""
    if is_tensor(sample):  # A deep copy of a row would copy the whole tensor that it is a view of.
        return sample.clone()  # type: ignore[attr-defined]
    if type(sample) in (tuple, list):
        return type(sample)(map(_copied, sample))  # type: ignore[call-arg, call-overload]
    if type(sample) is dict:
        return {name: _copied(value) for name, value in sample.items()}
    return copy.deepcopy(sample)


def _pandas_rows(frame: ArrayInput, positions: Int[np.ndarray, " samples"]) -> ArrayInput:
    """A copy of some rows of a DataFrame or Series. pandas would share the objects in their cells."""
    rows = frame.iloc[positions].copy()
    if rows.ndim == 1 and rows.dtype == object:
        return type(rows)(copy.deepcopy(rows.to_numpy()), rows.index, object, rows.name)
    if rows.ndim == 2:
        for column in np.flatnonzero(rows.dtypes == "object"):
            rows.isetitem(column, _pandas_rows(frame.iloc[:, column], positions))
    return rows


def take(data: PyTree, positions: Int[np.ndarray, " samples"]) -> PyTree:
    """A copy of the data at some samples, in the types that it has. Writing to it changes nothing else."""

    def of_part(part: ArrayInput) -> ArrayInput:
        if isinstance(part, list):
            return [_copied(part[position]) for position in positions]
        if _is_jax_container(part):
            return sys.modules["jax"].tree.map(of_part, part)
        if has_index(part):
            return _pandas_rows(part, positions)
        if _library(part) == "pyarrow":
            return part.take(positions)
        if hasattr(part, "tocsr"):  # Not every sparse format can be indexed.
            return part.tocsr()[positions]
        taken = part[positions.astype(np.int64)]
        holds_objects = isinstance(taken, np.ndarray) and taken.dtype.hasobject
        return copy.deepcopy(taken) if holds_objects else taken

    return map_parts(of_part, data)


def take_columns(data: PyTree, positions: Int[np.ndarray, " columns"]) -> PyTree:
    """Data (x, y) or x, with only some columns of x."""
    if isinstance(data, tuple):
        return (take_columns(data[0], positions), *data[1:])
    table = as_pandas(data)
    return (table.iloc if has_index(table) else table)[:, positions.astype(np.int64)]
