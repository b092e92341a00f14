"""Tells cells apart by a hash of their spellings, so that each distinct value is parsed only once.

`cells` is [records, columns, 3], with each value's kind and its span in `data`. The hash is FNV-1a of 64 bits (Fowler,
Noll and Vo), and two spellings with one hash are taken to be equal.

A cell is one field of one record, and its spelling is its value's bytes as JSON. Kinds, such as absent or text, are
ordered integers.
"""

from typing import Any

import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from ..byte_column import copy_bytes
from .cells import ABSENT, INTRICATE, KIND, START, STOP
from .json_values import byte_at
from .spelling import COMMA

FNV_BASIS = np.uint64(0xCBF29CE484222325)
FNV_PRIME = np.uint64(0x100000001B3)
_FREE = -1  # as the code in a slot of the hash table
_NULL_SPELLING = np.frombuffer(b"null", np.uint8)


@compiled(allocates=False)
def hash_with(hashed: np.uint64, byte: int) -> np.uint64:
    """The hash after one more byte."""
    return (hashed ^ np.uint64(byte)) * FNV_PRIME


@compiled(allocates=False)
def _hash_of_span(data: Array, start: int, stop: int, seed: int) -> np.uint64:
    hashed = (FNV_BASIS + np.uint64(seed)) * FNV_PRIME * FNV_PRIME
    for place in range(start, stop):
        hashed = hash_with(hashed, byte_at(data, place))
    return hashed ^ (hashed >> np.uint64(32))  # a table's slot comes from the low bits, which FNV mixes least


@compiled(allocates=False, nogil=True)
def fingerprint(data: Array, cells: Array, columns: Array, hashes: Array) -> None:
    """Fill in `hashes` [len(columns), records] with a hash of each cell's column and spelling."""
    for record in range(len(cells)):
        for index in range(len(columns)):
            column = columns[index]
            start = cells[record, column, START]
            stop = cells[record, column, STOP]
            hashes[index, record] = _hash_of_span(data, start, stop, column)


@compiled(nogil=True)
def distinct(data: Array, cells: Array, least_kinds: Array, codes: Array, counts: Array, text: Array) -> Any:
    """Dictionary-encode each column that has a cell of at least its kind in `least_kinds` [columns].

    Its distinct values are appended to `text` as JSON, each with a comma after it. `counts` [columns] gets how many
    they are, and `codes` [columns, records] which of them each record has. Returns the length of the text.
    """
    slots = 4
    while slots < 2 * len(cells):  # at most half full, so that probes are short
        slots *= 2
    mask = np.uint64(slots - 1)
    slot_hashes = np.empty(slots, np.uint64)
    slot_codes = np.empty(slots, np.int64)
    end = np.int64(0)
    for column in range(cells.shape[1]):
        if not _has_kind_from(cells, column, least_kinds[column]):
            continue
        slot_codes.fill(_FREE)
        for record in range(len(cells)):
            start = cells[record, column, START]
            stop = cells[record, column, STOP]
            hashed = _hash_of_span(data, start, stop, column)
            slot = hashed & mask
            while slot_codes[slot] != _FREE and slot_hashes[slot] != hashed:
                slot = (slot + np.uint64(1)) & mask
            if slot_codes[slot] == _FREE:
                slot_hashes[slot] = hashed
                slot_codes[slot] = counts[column]
                counts[column] += 1
                end = _append_value(data, start, stop, text, end)
            codes[column, record] = slot_codes[slot]
    return end


@compiled(allocates=False)
def _has_kind_from(cells: Array, column: int, least_kind: int) -> bool:
    """Whether a cell in `column` is of `least_kind` or a later one. A cell without a spelling counts as ABSENT."""
    if least_kind > INTRICATE:
        return False
    found = False
    for record in range(len(cells)):
        found |= max(cells[record, column, KIND], ABSENT) >= least_kind
    return found


@compiled(allocates=False, forceinline=True)
def _append_value(data: Array, start: int, stop: int, text: Array, end: int) -> int:
    """Write a cell's spelling, or `null` if it has none, and a comma at `end` in `text`. Returns the new end."""
    if stop > start:
        end = copy_bytes(data, start, stop - start, text, end)
    else:
        for byte in _NULL_SPELLING:
            text[end] = byte
            end += 1
    text[end] = COMMA
    return end + 1
