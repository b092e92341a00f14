"""What a value means in one column of one model, by the `Reading` that the model was bootstrapped with.

The readers that these functions make raise `ValueError` for a bad value, or note it in `faults` by its row's position.
"""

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

_EARLIEST_DATE = 1e8  # seconds: 1973. Above every date that is written as a number, such as 20240301
_LATEST_DATE = 7.3e9  # seconds: about 2200
_DAY_SECONDS = 86_400


def missing_words(reading: Reading, name: str) -> Collection[str]:
    """The words, in lower case, that stand for no value in the column `name`."""
    words = reading.missing_in.get(name, reading.missing)
    return values.MISSING_WORDS if words is None else words


def speller(schema: Schema) -> Callable[[Any], str]:
    """How this model turns an id or a label into the text by which it is compared."""
    return values.spelling if schema.reading.plain_categories else values.exact_spelling


def label_reader(schema: Schema) -> values.LabelReader:
    words = missing_words(schema.reading, schema.label)
    return values.LabelReader(schema.classes, words, speller(schema), nonnegative=loss_of(schema).log_link)


def category_hashes(schema: Schema, name: str) -> values.CategoryHashes:
    """The map from raw values of the categorical column `name` to their hashes. Spellings of one value share a hash."""
    words = missing_words(schema.reading, name)
    is_flag = name in schema.reading.flags

    def full_reading(value: Any) -> str:
        if not is_flag:  # the usual ids, several times as fast. A word may be true or false, which are 1 and 0
            if type(value) is int:
                return str(value)
            if type(value) is str and value.isascii() and "." not in value and not value.strip().isalpha():
                text = value.strip()
                return "" if text.lower() in words else text
        flag = values.binary_word(value) if is_flag else None
        if flag is not None:
            return str(int(flag))
        text = "" if values.is_missing(value, words) else values.category(value, values.exact_spelling)
        return unicodedata.normalize("NFC", text)  # an accent may be a character of its own, as macOS writes it

    read = values.category if schema.reading.plain_categories else full_reading
    return values.CategoryHashes(schema.first_name(name), read)


def number_reader(schema: Schema, name: str) -> Callable[[Column, Reasons], Column]:
    """A function from the raw values of the numeric column `name`, and `faults`, to floats. Missing is NaN."""
    reading = schema.reading
    words = missing_words(reading, name)
    is_flag = name in reading.flags

    def read(value: Any) -> float:
        flag = values.binary_word(value) if is_flag and isinstance(value, str) else None
        if flag is not None:
            return flag
        return math.nan if values.is_missing(value, words) else values.number(value)

    if name in reading.days:
        return lambda raw, faults: columns.times(raw, name, None, faults) / _DAY_SECONDS
    if name not in reading.amounts:
        return lambda raw, faults: columns.numbers(raw, name, faults, read)
    from .amounts import amount

    def read_amount(value: Any) -> float:
        return math.nan if values.is_missing(value, words) else amount(value, reading.decimal_comma)

    return lambda raw, faults: columns.each(read_amount, raw, name, faults)


def event_times(schema: Schema, raw: Column, faults: Reasons) -> Array:
    """The time column in seconds since 1970 [n].

    Where the table had dates, a number that is none is a fault: 20240301 must not pass for a day in 1970. Only 0 may.
    """
    seconds = columns.times(raw, schema.time or "", schema.time_format, faults)
    if schema.reading.dated and not isinstance(raw, columns.Seconds):
        for position in np.flatnonzero((seconds < _EARLIEST_DATE) | (seconds > _LATEST_DATE)).tolist():
            is_number = values.spelling(raw[position]).replace(".", "").isdigit()
            if is_number and seconds[position] != 0:
                faults.setdefault(position, f"field {schema.time!r} is not a time as the table's: {raw[position]}")
    return seconds


def are_dates(seconds: Array) -> bool:
    """Whether all of these times that are known look like dates, and not like a count from some other start."""
    return not ((seconds < _EARLIEST_DATE) | (seconds > _LATEST_DATE)).any()
