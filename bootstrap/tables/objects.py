"""Makes flat frames of JSON objects, of Python's values and of nested columns, so that a table reads as events do.

The fields of an object or a map become columns with dotted names, such as user.age. A column of objects that holds a
list anywhere has the type `JSON`: each cell is its value's JSON text, which `raw_values` turns back into the value.
"""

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

MAX_COLUMNS = 10_000  # of a table. It bounds the memory that objects with ever new keys can take
MAX_MAP_KEYS = 1000  # a map with more has data for keys, such as ids, and not the names of fields
JSON = pl.Struct({"json": pl.String})  # no other struct is left in a frame, as `unnest` spreads them out
_OBJECTS_PER_CHUNK = 20_000  # that are held as Python's objects at a time
_TYPES_POLARS_HAS = str, int, float, Decimal, date, time, np.generic, type(None)


def frames_of_objects(objects: Iterable[dict[str, Any]]) -> Iterator[pl.DataFrame]:
    """A frame for each chunk of the objects, with a row for each object. Every column is text or `JSON`."""
    flat = map(flatten, objects)
    while chunk := list(itertools.islice(flat, _OBJECTS_PER_CHUNK)):
        names = dict.fromkeys(itertools.chain.from_iterable(chunk))
        check_width(len(names))
        columns = []
        for name in names:
            raw = [fields.get(name) for fields in chunk]
            columns.append(_text_or_json(str(name), raw))
        yield pl.DataFrame(columns)


def frame_of_objects(objects: Iterable[dict[str, Any]]) -> pl.DataFrame:
    """One frame with a row for each object."""
    return stacked(list(frames_of_objects(objects)))


def stacked(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """The frames one below another. A column that one of them lacks is null there."""
    try:
        frame = pl.concat(_with_json_alike(frames), how="diagonal_relaxed") if frames else pl.DataFrame()
    except pl.exceptions.PolarsError as error:
        raise DeepGBMError(f"the table's files do not fit together: {error}") from None
    check_width(frame.width)
    return frame


def _text_or_json(name: str, raw: list[Any]) -> pl.Series:
    """Python's values as a column of text, or of `JSON` if any of them is a list."""
    types = set(map(type, raw))
    if not types <= {str, int, bool, type(None)}:
        raw = list(map(plain_value, raw))
    if not types.isdisjoint({list, tuple, set, frozenset, np.ndarray}):
        return as_json(name, raw)
    texts = [None if value is None else str(value) for value in raw]
    try:
        return pl.Series(name, texts, pl.String)
    except UnicodeEncodeError:  # a message that was cut within an emoji ends in half a surrogate pair
        mended = [re.sub("[\ud800-\udfff]", "\ufffd", text) if text else text for text in texts]
        return pl.Series(name, mended, pl.String)


def typed_column(name: str, raw: list[Any]) -> pl.Series:
    """Python's single values as a column: in their own type if polars has it, and else as text."""
    plain = list(map(plain_value, raw))
    kinds = set(map(type, plain))
    if all(issubclass(kind, _TYPES_POLARS_HAS) for kind in kinds):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError, pl.exceptions.PolarsError):
            column = pl.Series(name, plain, strict=False)
            # polars makes a null of what does not fit its choice of type, such as a number of 40 digits.
            if column.dtype != pl.Object and column.null_count() == sum(value is None for value in plain):
                return column
    if Decimal in kinds and kinds <= {Decimal, int, float, type(None)}:
        return pl.Series(name, [None if value is None else float(value) for value in plain], pl.Float64)
    return _text_or_json(name, plain)


def as_json(name: str, raw: list[Any]) -> pl.Series:
    """Python's values as a column of the type `JSON`."""
    encoder = json.JSONEncoder(default=json_value)
    return pl.DataFrame({"json": [encoder.encode(value) for value in raw]}).to_struct(name)


def _with_json_alike(frames: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """The frames, with each column that is `JSON` in one of them made that in all."""
    json_names = set()
    for frame in frames:
        json_names.update(name for name, dtype in frame.schema.items() if dtype == JSON)
    alike = []
    for frame in frames:
        unlike = [column for column in frame if column.name in json_names and column.dtype != JSON]
        alike.append(frame.with_columns(as_json(column.name, column.to_list()) for column in unlike))
    return alike


def raw_values(column: pl.Series) -> list[Any]:
    """A column's values as an event would carry them."""
    if column.dtype != JSON:
        return column.to_list()
    return [json.loads(text) if text else text for text in column.struct.field("json").to_list()]


def check_width(columns: int) -> None:
    """Refuse a table with too many columns."""
    if columns > MAX_COLUMNS:
        raise DeepGBMError(f"the table has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def is_map(column: pl.Series) -> bool:
    """Whether the column holds maps. Some writers store one as a list of keys and values."""
    dtype = column.dtype
    if isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct):
        return [field.name for field in dtype.inner.fields] == ["key", "value"]
    return isinstance(dtype, pl.Map)


def unnest(frame: pl.DataFrame, has_json: bool = False) -> tuple[pl.DataFrame, bool]:
    """The columns as JSON would give them: fields under dotted names, and plain values. Also whether it had a map.

    `has_json` says that a column of the type `JSON` was made here, and is no struct of the user's.
    """
    flat = []
    had_map = False
    pending = frame.get_columns()[::-1]  # a stack, whose last column is the next
    while pending:
        column = pending.pop()
        if has_json and column.dtype == JSON:
            flat.append(column)
            continue
        column = without_extension(column)
        fields = None
        if column.dtype == pl.Struct:
            fields = column.struct.unnest().get_columns()
        elif is_map(column):
            fields = _map_fields(column)
            had_map |= fields is not None
        if fields is None:
            flat.append(plain_column(column))
        else:
            pending += [field.alias(f"{column.name}.{field.name}") for field in reversed(fields)]
    return pl.DataFrame(flat), had_map


def _map_fields(column: pl.Series) -> list[pl.Series] | None:
    """A column for each key of the maps, null in the rows that lack it. None if the keys are too many to be names."""
    entries = column.map.entries() if isinstance(column.dtype, pl.Map) else column
    pairs = entries.to_frame("pair").with_row_index("row").explode("pair").unnest("pair").drop_nulls("key")
    pairs = pairs.with_columns(plain_column(pairs["key"]).cast(pl.String)).with_row_index("place")
    if pairs["key"].n_unique() > MAX_MAP_KEYS:
        return None
    no_places = pl.repeat(None, len(column), dtype=pairs["place"].dtype, eager=True)
    fields = []
    for (key,), pairs_of_key in pairs.group_by("key", maintain_order=True):
        place_of_each_row = no_places.clone().scatter(pairs_of_key["row"], pairs_of_key["place"])
        fields.append(pairs["value"].gather(place_of_each_row).alias(str(key)))
    return fields


def plain_column(column: pl.Series) -> pl.Series:
    """The column in a type that JSON has: a duration as seconds, and bytes or Python's objects as text."""
    dtype = column.dtype
    if isinstance(dtype, pl.Duration):
        return column.dt.total_seconds(fractional=True)
    if dtype == pl.Float16:  # by way of its text, so that 0.1 does not become 0.09998
        return pl.Series(column.name, column.to_numpy().astype(str)).cast(pl.Float64)
    if dtype in (pl.Binary, pl.Object):
        return _text_or_json(column.name, column.to_list())
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner in (pl.Binary, pl.Duration):
        return as_json(column.name, column.to_list())
    return column
