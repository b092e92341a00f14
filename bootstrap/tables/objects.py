"""Frames made of JSON objects, and of nested columns."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from ...model.data.json_objects import flatten
from ...model.errors import DeepGBMError

MAX_COLUMNS = 10_000
JSON = pl.Struct({"json": pl.String})  # no other struct is left in a frame, as `unnest` spreads them out
_OBJECTS_PER_CHUNK = 20_000


def frames_of_objects(objects: Iterable[dict[str, Any]]) -> Iterator[pl.DataFrame]:
    """A column that holds a list anywhere keeps its values as JSON, which `raw_values` gives back."""
    flat = map(flatten, objects)
    while chunk := list(itertools.islice(flat, _OBJECTS_PER_CHUNK)):
        names = dict.fromkeys(itertools.chain.from_iterable(chunk))
        check_width(len(names))
        yield pl.DataFrame([_column(name, [fields.get(name) for fields in chunk]) for name in names])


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
    if not {list, tuple, set, frozenset, np.ndarray}.isdisjoint(map(type, raw)):
        return as_json(name, raw)
    texts = [None if value is None else str(value) for value in raw]
    try:
        return pl.Series(name, texts, pl.String)
    except UnicodeEncodeError:  # a message that was cut within an emoji ends in half a surrogate pair
        return pl.Series(name, [text and re.sub("[\ud800-\udfff]", "\ufffd", text) for text in texts], pl.String)


def as_json(name: str, raw: list[Any]) -> pl.Series:
    return pl.DataFrame({"json": list(map(json.JSONEncoder(default=_plain).encode, raw))}).to_struct(name)


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's scalars and arrays have it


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


def unnest(frame: pl.DataFrame) -> pl.DataFrame:
    """Give the fields of struct columns their dotted names."""

    def leaves(column: pl.Series) -> list[pl.Series]:
        if column.dtype != pl.Struct:
            return [column]
        fields = column.struct.unnest().get_columns()
        return [leaf for field in fields for leaf in leaves(field.alias(f"{column.name}.{field.name}"))]

    return pl.DataFrame([leaf for column in frame.get_columns() for leaf in leaves(column)])
