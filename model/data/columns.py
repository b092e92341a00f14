"""A column of raw values to an array, with the reason for each value that cannot be read.

Such a value raises nothing. It becomes a missing one, and its reason is noted in `faults`. `name` is the column's, for
those reasons. Each reader first tries the whole column at once, and goes value by value only if that fails.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np

from ..arrays import Array
from . import values

Column = Sequence[Any] | Array
Reasons = dict[int, str]  # why rows are unusable, by position; a row's first reason is kept


class Coded(Sequence[Any]):
    """A column as its distinct `values`, and each row's place among them."""

    def __init__(self, values: list[Any], codes: Array) -> None:
        self.values = values
        self.codes = codes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, position: Any) -> Any:
        return self.values[self.codes[position]]

    def __iter__(self) -> Iterator[Any]:
        return map(self.values.__getitem__, self.codes.tolist())

    def where(self, marks: Array) -> "Coded":
        """The rows that `marks`, bool [n], selects, without the values that only the other rows have."""
        used, codes = np.unique(self.codes[marks], return_inverse=True)
        return Coded([self.values[code] for code in used.tolist()], codes)


def each(read: Callable[[Any], Any], raw: Column, name: str, faults: Reasons, missing: Any = math.nan) -> list[Any]:
    """`read` each value. One that it refuses with a `ValueError` becomes `missing`, and a fault."""
    results = []
    for position, value in enumerate(raw):
        try:
            results.append(read(value))
        except ValueError as error:
            faults.setdefault(position, f"field {name!r} {error}")
            results.append(missing)
    return results


def numbers(raw: Column, name: str, faults: Reasons, read: Callable[[Any], float] = values.number) -> Column:
    """The values as floats, with NaN for a missing one. `read` is for a column that NumPy cannot convert."""
    try:
        if isinstance(raw, Coded):
            converted = np.asarray(raw.values, np.float64)[raw.codes]
        else:
            converted = np.asarray(raw, np.float64)
        if converted.ndim == 1:
            return converted
    except (TypeError, ValueError, OverflowError):
        pass
    return each(read, raw, name, faults)


def plain_numbers(raw: list[Column]) -> Array | None:
    """Several columns as floats [columns, n], in one step. None if any of them needs the care of `numbers`."""
    if Coded in map(type, raw):
        return None
    try:
        converted = np.array(raw, np.float64, order="C")
    except (TypeError, ValueError, OverflowError):
        return None
    return converted if converted.ndim == 2 else None


class Hashed(np.ndarray):
    """A column of categories that has been read already."""


def categories(raw: Column, hashes: values.CategoryHashes, name: str, faults: Reasons) -> Column:
    """The hash of each value. A list or an object is a fault, and gets that of a missing value."""
    if isinstance(raw, Hashed):
        return raw
    try:
        return [*map(hashes.__getitem__, raw)]
    except TypeError:  # a list or an object, which `spelling` names
        return each(lambda value: hashes[values.spelling(value)], raw, name, faults, hashes[None])


class Seconds(np.ndarray):
    """A column of times that has been read already."""


def times(raw: Column, name: str, time_format: str | None, faults: Reasons) -> Array:
    """The values in seconds since 1970 [n], with NaN for a missing one."""
    if isinstance(raw, Seconds):
        return np.asarray(raw)
    if isinstance(raw, Coded):
        with suppress(ValueError):
            return _distinct_times(raw.values, time_format)[raw.codes]
    return np.array(each(lambda value: values.epoch_seconds(value, time_format), raw, name, faults), np.float64)


def _distinct_times(distinct: list[Any], time_format: str | None) -> Array:
    """A column's distinct values in seconds since 1970. Raises `ValueError` if one is no time."""
    if not time_format:
        with suppress(TypeError, ValueError, OverflowError):
            return values.unix_seconds(distinct) if set(map(type, distinct)) == {int} else _iso_times(distinct)
    return np.array([values.epoch_seconds(value, time_format) for value in distinct], np.float64)


def _iso_times(texts: list[Any]) -> Array:
    """ISO 8601 texts in seconds since 1970, many times as fast as `values.epoch_seconds` reads them.

    It raises unless all have a time of day, and all or none a zone.
    """
    if not (texts and all(":" in text for text in texts)):  # else it may be a Unix time
        raise ValueError
    moments = [*map(datetime.fromisoformat, texts)]
    epoch = datetime(1970, 1, 1, tzinfo=UTC if moments[0].tzinfo else None)
    return np.array([(moment - epoch).total_seconds() for moment in moments])
