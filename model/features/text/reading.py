"""Columns of raw texts and lists to tokens: the hashes of each value's first words or items, and then zeros.

A value that cannot be read gives no tokens, and the reason is noted for its row in `faults`.
"""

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
        self._names = schema.token_columns
        self._most_tokens = schema.max_tokens
        self._item_hashes = {name: category_hashes(schema, name) for name in schema.other.get(LIST, ())}

    def __call__(self, count: int, column: Callable[[str], columns.Column], faults: columns.Reasons) -> Array:
        """The tokens of `count` rows, uint32 [count, columns, most tokens]. `column` gives a raw column by its name."""
        tokens = np.empty((count, len(self._names), self._most_tokens), np.uint32)
        for place, name in enumerate(self._names):
            if name in self._item_hashes:
                tokens[:, place] = self._list_tokens(column(name), name, faults)
            else:
                texts = columns.each(_text, column(name), name, faults, "")
                tokens[:, place] = hashed_words(texts, self._most_tokens)
        return tokens

    def _list_tokens(self, raw: columns.Column, name: str, faults: columns.Reasons) -> Array:
        """One column of lists as tokens, uint32 [n, most tokens]. An item is hashed as a category would be.

        Each row is sorted downwards, so that a list's order does not matter, and its missing items join the zeros.
        """
        hashes = self._item_hashes[name]
        most = self._most_tokens

        def hash_items(item_lists: list[list[Any]]) -> Array:
            """The hashes of all the lists' items, one list after another."""
            return np.fromiter(map(hashes.__getitem__, itertools.chain.from_iterable(item_lists)), np.uint64)

        item_lists = columns.each(lambda value: lists.items(value, most), raw, name, faults, [])
        try:
            hashed = hash_items(item_lists)
        except TypeError:  # an item is itself a list or an object. `_spellings` finds the rows that have one
            item_lists = columns.each(_spellings, item_lists, name, faults, [])
            hashed = hash_items(item_lists)
        item_tokens = hashed.astype(np.uint32) | 1  # never 0
        item_tokens[hashed == hashes[None]] = 0
        lengths = np.fromiter(map(len, item_lists), np.int64, len(item_lists))
        tokens = np.zeros((len(item_lists), most), np.uint32)
        tokens[np.arange(most) < lengths[:, None]] = item_tokens
        return np.sort(tokens)[:, ::-1]


def _text(value: object) -> str:
    """A raw value as text. A missing one is empty, and so is the word NULL, which a CSV file cannot tell from that."""
    return "" if values.is_missing(value) else values.spelling(value)


def _spellings(items: list[Any]) -> list[str]:
    """A list's items as texts. It raises ValueError for one that has no spelling, such as another list."""
    try:
        return [values.spelling(item) for item in items]
    except ValueError as error:
        raise ValueError(f"has an item that {error}") from None
