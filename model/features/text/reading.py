"""Columns of raw texts and lists to tokens: the hashes of each value's first words or items, and then zeros."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...arrays import Array
from ...data import columns, values
from ...data.reading import category_hashes
from ...data.schema import LIST, Schema
from . import lists
from .words import hashed_words


class TokenReader:
    def __init__(self, schema: Schema) -> None:
        self._names, self._most = schema.token_columns, schema.max_tokens
        self._item_hashes = {name: category_hashes(schema, name) for name in schema.other.get(LIST, ())}

    def __call__(self, count: int, column: Callable[[str], columns.Column], faults: columns.Reasons) -> Array:
        tokens = np.empty((count, len(self._names), self._most), np.uint32)
        for index, name in enumerate(self._names):
            if name in self._item_hashes:
                tokens[:, index] = self._list_tokens(column(name), name, faults)
            else:
                tokens[:, index] = hashed_words(columns.each(_text, column(name), name, faults, ""), self._most)
        return tokens

    def _list_tokens(self, raw: columns.Column, name: str, faults: columns.Reasons) -> Array:
        """An item means what a category would. The tokens are sorted, so that a list's order does not matter."""
        hashes, most = self._item_hashes[name], self._most

        def hash_all(rows: list[list[Any]]) -> Array:
            return np.fromiter(map(hashes.__getitem__, itertools.chain.from_iterable(rows)), np.uint64)

        rows = columns.each(lambda value: lists.items(value, most), raw, name, faults, [])
        try:
            hashed = hash_all(rows)
        except TypeError:  # an item is a list or an object, which `_spellings` names
            hashed = hash_all(rows := columns.each(_spellings, rows, name, faults, []))
        tokens, lengths = np.zeros((len(rows), most), np.uint32), np.fromiter(map(len, rows), np.int64, len(rows))
        tokens[np.arange(most) < lengths[:, None]] = (hashed.astype(np.uint32) | 1) * (hashed != hashes[None])
        return np.sort(tokens)[:, ::-1]


def _text(value: object) -> str:
    # A CSV file cannot tell the word NULL from no text, and an event must mean the same.
    return "" if values.is_missing(value) else values.spelling(value)


def _spellings(given: list[Any]) -> list[str]:
    try:
        return list(map(values.spelling, given))
    except ValueError as error:
        raise ValueError(f"has an item that {error}") from None
