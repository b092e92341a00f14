"""The terms of one value: its tokens, and what they make together. Each term has a weight."""

from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...compiled import compiled
from .words import STEM_SHIFT

# The families of terms. A token has two weights: a lasting one, and one that follows its recent labels.
TOKEN, RECENT_TOKEN, PAIR, STEM, FAMILIES = range(5)
_PAIRED_ITEMS = 12  # of a list; their pairs grow as the square
MOST_PER_TOKEN = FAMILIES + _PAIRED_ITEMS // 2


class Terms(NamedTuple):
    """Room for one event's terms."""

    keys: Array  # uint64
    groups: Array  # the terms of one column and family share a prior
    repeats: Array  # how often the value holds the term
    places: Array  # by key, a term's place + 1, to find repeats


@compiled()
def room_for_terms(columns: int, width: int, extra: int) -> Terms:
    each = MOST_PER_TOKEN * width
    most = columns * each + extra
    return Terms(np.empty(most, np.uint64), np.empty(most, np.int64), np.empty(most), np.empty(4 * each, np.int32))


@compiled(inline="always")
def term_key(salt: int, value: np.uint64) -> np.uint64:
    u = np.uint64
    mixed = (value + u(salt + 1) * u(0xD6E8FEB86659FD93)) * u(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> u(32))) * u(0xBF58476D1CE4E5B9)


@compiled(nogil=True)
def add_terms(terms: Terms, count: int, tokens: Array, is_text: bool, first_group: int, salts: Array) -> int:
    """Append the distinct terms of `tokens` to the `count` that are there. Returns their new count."""
    u, (keys, groups, repeats, index) = np.uint64, terms
    size = 1
    while size < 2 * MOST_PER_TOKEN * len(tokens):
        size *= 2
    index[:size] = 0

    def add(count: int, family: int, first: int, second: int) -> int:
        key = term_key(salts[first_group + family], u(first) << u(32) | u(second))
        place = np.int64(key >> u(40)) & (size - 1)
        while index[place] and keys[index[place] - 1] != key:
            place = (place + 1) & (size - 1)
        if index[place]:
            repeats[index[place] - 1] += 1
            return count
        keys[count], groups[count], repeats[count], index[place] = key, first_group + family, 1, count + 1
        return count + 1

    for token in tokens:
        count = add(count, TOKEN, 0, token)
        count = add(count, RECENT_TOKEN, 0, token)
    if is_text:
        for at in range(len(tokens)):
            count = add(count, STEM, 0, tokens[at] >> STEM_SHIFT)
            if at:
                count = add(count, PAIR, tokens[at - 1], tokens[at])
    else:  # a list's tokens are sorted, so the repeats of an item stand together
        for at in range(1, min(len(tokens), _PAIRED_ITEMS)):
            for earlier in range(at):
                if tokens[at] != tokens[at - 1] and tokens[earlier] != tokens[earlier + 1]:
                    count = add(count, PAIR, tokens[earlier], tokens[at])
    return count
