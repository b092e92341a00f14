"""A column of raw values to an array, with the reason for each value that cannot be read."""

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
        self.values, self.codes = values, codes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, position: Any) -> Any:
        return self.values[self.codes[position]]

    def __iter__(self) -> Iterator[Any]:
        return map(self.values.__getitem__, self.codes.tolist())

    def where(self, marks: Array) -> "Coded":
        """Without the values that only the other rows have."""
        used, codes = np.unique(self.codes[marks], return_inverse=True)
        return Coded([self.values[code] for code in used.tolist()], codes)


def each(read: Callable[[Any], Any], raw: Column, name: str, faults: Reasons, missing: Any = math.nan) -> list[Any]:
    """A value that `read` refuses with a `ValueError` becomes `missing`, and a fault."""
    results = []
    for position, value in enumerate(raw):
        try:
            results.append(read(value))
        except ValueError as error:
            faults.setdefault(position, f"field {name!r} {error}")
            results.append(missing)
    return results


def numbers(raw: Column, name: str, faults: Reasons, read: Callable[[Any], float] = values.number) -> Column:
    try:
        converted = (
            np.asarray(raw.values, np.float64)[raw.codes] if isinstance(raw, Coded) else np.asarray(raw, np.float64)
        )
        if converted.ndim == 1:
            return converted
    except (TypeError, ValueError, OverflowError):
        pass
    return each(read, raw, name, faults)


def plain_numbers(raw: list[Column]) -> Array | None:
    """[columns, n] in one step, if `numbers` would need no more for any of them."""
    if Coded not in map(type, raw):
        with suppress(TypeError, ValueError, OverflowError):
            return converted if (converted := np.array(raw, np.float64, order="C")).ndim == 2 else None
    return None


class Hashed(np.ndarray):
    """A column of categories that has been read already."""


def categories(raw: Column, hashes: values.CategoryHashes, name: str, faults: Reasons) -> Column:
    if isinstance(raw, Hashed):
        return raw
    try:
        return [*map(hashes.__getitem__, raw)]
    except TypeError:  # a list or an object, which `spelling` names
        return each(lambda value: hashes[values.spelling(value)], raw, name, faults, hashes[None])


class Seconds(np.ndarray):
    """A column of times that has been read already."""


def times(raw: Column, name: str, time_format: str | None, faults: Reasons) -> Array:
    """In seconds since 1970."""
    if isinstance(raw, Seconds):
        return np.asarray(raw)
    if isinstance(raw, Coded) and not time_format:
        with suppress(TypeError, ValueError):
            return _iso_times(raw.values)[raw.codes]
    return np.array(each(lambda value: values.epoch_seconds(value, time_format), raw, name, faults), np.float64)


def _iso_times(texts: list[Any]) -> Array:
    """The usual case, many times as fast. It raises unless all have a time of day, and all or none a zone."""
    if not (texts and all(":" in text for text in texts)):  # else it may be a Unix time
        raise ValueError
    moments = [*map(datetime.fromisoformat, texts)]
    epoch = datetime(1970, 1, 1, tzinfo=UTC if moments[0].tzinfo else None)
    return np.array([(moment - epoch).total_seconds() for moment in moments])
