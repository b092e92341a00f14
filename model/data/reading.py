"""What a value means in one column of one model, by the `Reading` that the model was bootstrapped with."""

import math
import unicodedata
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..arrays import Array
from ..losses import loss_of
from . import columns, values
from .columns import Column, Reasons
from .schema import Reading, Schema

_DATES = 1e8, 7.3e9  # from 1973 to 2200, in seconds


def missing_words(reading: Reading, name: str) -> Collection[str]:
    words = reading.missing_in.get(name, reading.missing)
    return values.MISSING_WORDS if words is None else words


def speller(schema: Schema) -> Callable[[Any], str]:
    return values.spelling if schema.reading.plain_categories else values.exact_spelling


def label_reader(schema: Schema) -> values.LabelReader:
    words = missing_words(schema.reading, schema.label)
    return values.LabelReader(schema.classes, words, speller(schema), loss_of(schema).log_link)


def category_hashes(schema: Schema, name: str) -> values.CategoryHashes:
    if schema.reading.plain_categories:
        return values.CategoryHashes(schema.first_name(name))
    words, is_flag = missing_words(schema.reading, name), name in schema.reading.flags

    def read(value: Any) -> str:
        if is_flag and (flag := values.binary_word(value)) is not None:
            return str(int(flag))
        text = "" if values.is_missing(value, words) else values.category(value, values.exact_spelling)
        return unicodedata.normalize("NFC", text)  # an accent may be a character of its own, as macOS writes it

    return values.CategoryHashes(schema.first_name(name), read)


def number_reader(schema: Schema, name: str) -> Callable[[Column, Reasons], Column]:
    reading = schema.reading
    words, is_flag = missing_words(reading, name), name in reading.flags

    def read(value: Any) -> float:
        if is_flag and isinstance(value, str) and (flag := values.binary_word(value)) is not None:
            return flag
        return math.nan if values.is_missing(value, words) else values.number(value)

    if name not in reading.amounts:
        return lambda raw, faults: columns.numbers(raw, name, faults, read)
    from .amounts import amount

    def read_amount(value: Any) -> float:
        return math.nan if values.is_missing(value, words) else amount(value, reading.decimal_comma)

    return lambda raw, faults: columns.each(read_amount, raw, name, faults)


def event_times(schema: Schema, raw: Column, faults: Reasons) -> Array:
    """Where the table had dates, 20240301 must not pass for a day in 1970."""
    seconds = columns.times(raw, schema.time or "", schema.time_format, faults)
    if schema.reading.dated and not isinstance(raw, columns.Seconds):
        for position in np.flatnonzero((seconds < _DATES[0]) | (seconds > _DATES[1])).tolist():
            if values.spelling(raw[position]).replace(".", "").isdigit() and seconds[position]:
                faults.setdefault(position, f"field {schema.time!r} is not a time as the table's: {raw[position]}")
    return seconds


def are_dates(seconds: Array) -> bool:
    return bool(((seconds >= _DATES[0]) & (seconds <= _DATES[1]) | np.isnan(seconds)).all())
