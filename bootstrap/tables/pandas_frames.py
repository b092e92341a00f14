"""Turns a user's pandas frame into a polars one, and results back again. PyArrow is not needed.

pandas is never imported here. If the user has not imported it, no object can be one of its frames.
"""

import sys
from typing import Any

import numpy as np
import polars as pl

from ...model.arrays import Array
from ...model.errors import DeepGBMError
from . import objects

_ALL = slice(None)


def is_pandas(table: Any) -> bool:
    return "pandas" in sys.modules and isinstance(table, sys.modules["pandas"].DataFrame)


def is_pandas_column(column: Any) -> bool:
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return False
    return isinstance(column, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray)


def has_plain_numbers(column: Any) -> bool:
    """Whether polars can take the array of a pandas column as it is."""
    dtype = column.dtype
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.isnative and dtype.type is not np.longdouble


def from_pandas(frame: Any) -> pl.DataFrame:
    """A pandas frame as a polars one. An index that has names gives columns too."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_names:
        frame = frame.reset_index(index_names)
    repeated = frame.columns[frame.columns.astype(str).duplicated()]
    if len(repeated):
        raise DeepGBMError(f"the table has the column {str(repeated[0])!r} twice")
    columns = []
    for name, column in frame.items():
        columns += _converted(str(name), column)
    return pl.DataFrame(columns)


def _converted(name: str, column: Any) -> list[pl.Series]:
    """A pandas column as one of polars, or as one for each field of its objects.

    All but NumPy's numbers and times are read value by value.
    """
    pandas = sys.modules["pandas"]
    if isinstance(column.dtype, pandas.DatetimeTZDtype):
        column = column.dt.tz_convert(None)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "M":
        return [pl.Series(name, column.to_numpy("datetime64[us]"))]
    if has_plain_numbers(column):
        return [pl.Series(name, column.to_numpy())]
    values = [None if absent else value for value, absent in zip(column.tolist(), column.isna(), strict=True)]
    if any(map(_is_nested, values)):
        return objects.frame_of_objects({name: value} for value in values).get_columns()
    return [objects.typed_column(name, values)]


def _is_nested(value: Any) -> bool:
    """Whether a cell holds a collection or an array, rather than a single value."""
    return isinstance(value, dict | list | tuple | set | frozenset) or bool(getattr(value, "ndim", 0))


def like(table: Any, result: pl.DataFrame, places: Array | slice = _ALL) -> Any:
    """`result`, which is about the rows of `table` at `places`, as a pandas frame if `table` is one."""
    if not is_pandas(table):
        return result
    columns = {column.name: column.to_numpy() for column in result.get_columns()}
    return sys.modules["pandas"].DataFrame(columns, index=table.index[places])
