"""What a raw value means where a list belongs."""

import ast
import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays import Array
from . import columns, values

SEPARATOR = "|"
_LONGEST_LITERAL = 32_768  # Python's parser needs hundreds of bytes for each character


def items(value: Any) -> list[Any]:
    """A list as it is. Text may hold one as `["a", "b"]`, `['a', 'b']` or `a|b`; any other value is one item."""
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        raise ValueError("is not a list: an object")
    if values.is_missing(value):
        return []
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    return _written_list(text) if text[0] == "[" and text[-1] == "]" else text.split(SEPARATOR)


def _written_list(text: str) -> list[Any]:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    # NumPy prints ['a' 'b'], which Python would read as ['ab'].
    if len(text) <= _LONGEST_LITERAL and "' '" not in text and "'\n" not in text:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if isinstance(literal := ast.literal_eval(text), list):
                return literal
    raise ValueError(f'is not a list such as ["a", "b"] or a|b: {values.shown(text)}')


def hashed_items(
    raw: columns.Column, most: int, hashes: values.CategoryHashes, name: str, faults: columns.Reasons
) -> Array:
    """uint32 [values, most]: each list's first items, and then zeros. An item means what a category would."""
    lists = columns.each(lambda value: items(value)[:most], raw, name, faults, [])
    try:
        hashed = _hashed(lists, hashes)
    except (TypeError, ValueError):
        lists = columns.each(_spellings, lists, name, faults, [])
        hashed = _hashed(lists, hashes)
    owners, present = np.repeat(np.arange(len(lists)), list(map(len, lists))), hashed != hashes[None]
    lengths = np.bincount(owners[present], minlength=len(lists))
    tokens = np.zeros((len(lists), most), np.uint32)
    tokens[np.arange(most) < lengths[:, None]] = np.maximum(hashed[present].astype(np.uint32), 1)
    return tokens


def _hashed(lists: Sequence[list[Any]], hashes: values.CategoryHashes) -> Array:
    return np.fromiter(map(hashes.__getitem__, itertools.chain.from_iterable(lists)), np.uint64)


def _spellings(given: list[Any]) -> list[str]:
    try:
        return list(map(values.spelling, given))
    except ValueError as error:
        raise ValueError(f"has an item that {error}") from None
