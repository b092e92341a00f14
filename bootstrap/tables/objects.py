"""Frames made of JSON objects, and of nested columns."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

from ...model.data.json_objects import flatten
from ...model.data.python_values import json_value, plain_value
from ...model.errors import DeepGBMError
from .extension_types import without_extension

MAX_COLUMNS, MAX_MAP_KEYS = 10_000, 1000
JSON = pl.Struct({"json": pl.String})  # no other struct is left in a frame, as `unnest` spreads them out
_OBJECTS_PER_CHUNK = 20_000
_NATIVE = str, int, float, Decimal, date, time, np.generic, type(None)


def frames_of_objects(objects: Iterable[dict[str, Any]]) -> Iterator[pl.DataFrame]:
    """A column that holds a list anywhere keeps its values as JSON, which `raw_values` gives back."""
    flat = map(flatten, objects)
    while chunk := list(itertools.islice(flat, _OBJECTS_PER_CHUNK)):
        names = dict.fromkeys(itertools.chain.from_iterable(chunk))
        check_width(len(names))
        yield pl.DataFrame([_column(str(name), [fields.get(name) for fields in chunk]) for name in names])


def frame_of_objects(objects: Iterable[dict[str, Any]]) -> pl.DataFrame:
    return stacked(list(frames_of_objects(objects)))


def stacked(frames: list[pl.DataFrame]) -> pl.DataFrame:
    try:
        frame = pl.concat(_with_lists_alike(frames), how="diagonal_relaxed") if frames else pl.DataFrame()
    except pl.exceptions.PolarsError as error:
        raise DeepGBMError(f"the table's files do not fit together: {error}") from None
    check_width(frame.width)
    return frame


def _column(name: str, raw: list[Any]) -> pl.Series:
    if not (types := set(map(type, raw))) <= {str, int, bool, type(None)}:
        raw = list(map(plain_value, raw))
    if not types.isdisjoint({list, tuple, set, frozenset, np.ndarray}):
        return as_json(name, raw)
    texts = [None if value is None else str(value) for value in raw]
    try:
        return pl.Series(name, texts, pl.String)
    except UnicodeEncodeError:  # a message that was cut within an emoji ends in half a surrogate pair
        return pl.Series(name, [text and re.sub("[\ud800-\udfff]", "\ufffd", text) for text in texts], pl.String)


def typed_column(name: str, raw: list[Any]) -> pl.Series:
    """Single values, in their own type if polars has it, and else as text."""
    plain = list(map(plain_value, raw))
    kinds = set(map(type, plain))
    if all(issubclass(kind, _NATIVE) for kind in kinds):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError, pl.exceptions.PolarsError):
            column = pl.Series(name, plain, strict=False)
            # polars makes a null of what does not fit its choice of type, such as a number of 40 digits.
            if column.dtype != pl.Object and column.null_count() == sum(value is None for value in plain):
                return column
    if Decimal in kinds and kinds <= {Decimal, int, float, type(None)}:
        return pl.Series(name, [None if value is None else float(value) for value in plain], pl.Float64)
    return _column(name, plain)


def as_json(name: str, raw: list[Any]) -> pl.Series:
    return pl.DataFrame({"json": list(map(json.JSONEncoder(default=json_value).encode, raw))}).to_struct(name)


def _with_lists_alike(frames: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """A column that is JSON in one of the frames becomes that in all."""
    names = {name for frame in frames for name, dtype in frame.schema.items() if dtype == JSON}
    return [
        frame.with_columns(as_json(c.name, c.to_list()) for c in frame if c.name in names and c.dtype != JSON)
        for frame in frames
    ]


def raw_values(column: pl.Series) -> list[Any]:
    """A column's values as an event would carry them."""
    if column.dtype != JSON:
        return column.to_list()
    return [text and json.loads(text) for text in column.struct.field("json").to_list()]


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DeepGBMError(f"the table has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def is_map(column: pl.Series) -> bool:
    """Some writers store one as a list of keys and values."""
    dtype = column.dtype
    if isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct):
        return [field.name for field in dtype.inner.fields] == ["key", "value"]
    return isinstance(dtype, pl.Map)


def unnest(frame: pl.DataFrame, has_json: bool = False) -> tuple[pl.DataFrame, bool]:
    """The columns as JSON would give them: fields under dotted names, and plain values. Also whether it had a map."""
    maps = []

    def leaves(column: pl.Series) -> list[pl.Series]:
        if has_json and column.dtype == JSON:
            return [column]
        column = without_extension(column)
        if column.dtype == pl.Struct:
            fields = column.struct.unnest().get_columns()
        elif is_map(column) and (fields := _by_key(column)) is not None:
            maps.append(column.name)
        else:
            return [plain_column(column)]
        return [leaf for field in fields for leaf in leaves(field.alias(f"{column.name}.{field.name}"))]

    return pl.DataFrame([leaf for column in frame.get_columns() for leaf in leaves(column)]), bool(maps)


def _by_key(column: pl.Series) -> list[pl.Series] | None:
    """A map's values. None if its keys are so many that they must be data."""
    entries = column.map.entries() if isinstance(column.dtype, pl.Map) else column
    pairs = entries.to_frame("pair").with_row_index("row").explode("pair").unnest("pair").drop_nulls("key")
    pairs = pairs.with_columns(plain_column(pairs["key"]).cast(pl.String)).with_row_index("place")
    if pairs["key"].n_unique() > MAX_MAP_KEYS:
        return None
    nowhere, fields = pl.repeat(None, len(column), dtype=pairs["place"].dtype, eager=True), []
    for (key,), own in pairs.group_by("key", maintain_order=True):
        fields.append(pairs["value"].gather(nowhere.clone().scatter(own["row"], own["place"])).alias(str(key)))
    return fields


def plain_column(column: pl.Series) -> pl.Series:
    dtype = column.dtype
    if isinstance(dtype, pl.Duration):
        return column.dt.total_seconds(fractional=True)
    if dtype == pl.Float16:
        return pl.Series(column.name, column.to_numpy().astype(str)).cast(pl.Float64)
    if dtype in (pl.Binary, pl.Object):
        return _column(column.name, column.to_list())
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner in (pl.Binary, pl.Duration):
        return as_json(column.name, column.to_list())
    return column
