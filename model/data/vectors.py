"""Vectors, such as embeddings: lists of numbers of one length. Each place in one is a numeric column, its element."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array
from . import columns, values
from .columns import Coded, Column, Reasons

MAX_LENGTH = 4096  # each element costs what a numeric column does
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")  # such as np.float32(0.5)
_BRACKETED = re.compile(r"(?s)(?:\w+\()?\[(.*)\](?:[^\[\]]*\))?|\{(.*)\}|\w*\((.*)\)")  # also array([1], dtype=int8)


def numbers_in(value: Any) -> list[float]:
    """The numbers of a list, or of a text that spells one. A missing value has none. Raises `ValueError`."""
    if isinstance(value, dict):
        raise ValueError("is not a vector: an object")
    if isinstance(value, list | tuple | np.ndarray):
        items = value
    elif values.is_missing(value):
        items = []
    else:
        items = _items_of_text(value) if isinstance(value, str) else [value]
    try:
        return [float(item) for item in items]
    except (TypeError, ValueError, OverflowError):
        return [_element(item) for item in items]


def _element(item: Any) -> float:
    if values.is_missing(item):
        return np.nan
    try:
        return values.number(item)
    except ValueError as error:
        raise ValueError(f"is not a vector, as an item {error}") from None


def _items_of_text(text: str) -> list[str]:
    """The items of a list as JSON, Python, NumPy, R or PostgreSQL prints it."""
    text = _NUMPY_SCALAR.sub(r"\1", text).strip()
    if bracketed := _BRACKETED.fullmatch(text):
        text = bracketed[bracketed.lastindex or 0]
    for separator in "|;,":
        if separator in text:
            return text.split(separator)
    return text.split()


def reader(name: str, length: int) -> Callable[[Column, Reasons], Array]:
    """A function from the raw values of the vector `name`, and `faults`, to floats [n, length]. Missing is NaN."""
    missing = [np.nan] * length

    def read_one(value: Any) -> list[float]:
        numbers = numbers_in(value)
        if numbers and len(numbers) != length:
            raise ValueError(f"is not a vector of {length:,} numbers: it has {len(numbers):,}")
        return numbers or missing

    def read(raw: Column, faults: Reasons) -> Array:
        distinct = raw.values if isinstance(raw, Coded) else raw
        plain = columns.plain_numbers([missing if value is None else value for value in distinct])
        if plain is not None and plain.shape[1] == length:
            return plain[raw.codes] if isinstance(raw, Coded) else plain
        return np.array(columns.each(read_one, raw, name, faults, missing), np.float64).reshape(len(raw), length)

    return read
