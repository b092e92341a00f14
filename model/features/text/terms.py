"""The terms of one text or list: its tokens, their stems, and their pairs. Each term has a weight in the filter.

The terms of one column and family form a group, which shares a prior. A term's key is a hash of its tokens and of its
group's salt, so the same word has different weights in different columns.
"""

from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...bit_mixing import GOLDEN_RATIO, SPLITMIX_FIRST
from ...compiled import compiled
from .words import STEM_SHIFT

# The families of terms.
TOKEN = 0  # a token's lasting weight
RECENT_TOKEN = 1  # its second weight, which follows its recent labels
PAIR = 2  # two neighbouring words, or two items of a list
STEM = 3  # a word's first letters
FAMILIES = 4

_PAIRED_ITEMS = 12  # only a list's first items are paired, since their pairs grow as the square
MOST_PER_TOKEN = FAMILIES + _PAIRED_ITEMS // 2  # a bound on a value's terms, over its tokens
_SALT_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)


class Terms(NamedTuple):
    """Room for one event's terms. The caller keeps their count."""

    keys: Array  # uint64 [terms]
    groups: Array  # [terms]
    repeats: Array  # [terms]: how often the value holds the term
    seen: Array  # a hash set, to find repeats within one value: by key, a term's place + 1, or 0


@compiled()
def room_for_terms(columns: int, most_tokens: int, other_terms: int) -> Terms:
    """Room for an event with `columns` values of up to `most_tokens` each, and `other_terms` more."""
    per_value = MOST_PER_TOKEN * most_tokens
    most = columns * per_value + other_terms
    return Terms(np.empty(most, np.uint64), np.empty(most, np.int64), np.empty(most), np.empty(4 * per_value, np.int32))


@compiled(inline="always")
def term_key(salt: int, value: np.uint64) -> np.uint64:
    """The 64-bit hash of a term's `value` in the group with this `salt`."""
    hashed = (value + np.uint64(salt + 1) * _SALT_MULTIPLIER) * GOLDEN_RATIO
    return (hashed ^ (hashed >> np.uint64(32))) * SPLITMIX_FIRST


@compiled(nogil=True)
def add_terms(terms: Terms, count: int, tokens: Array, is_text: bool, first_group: int, salts: Array) -> int:
    """Append the distinct terms of one value's `tokens` to the `count` that are in `terms`. Return the new count.

    The value's column has the groups from `first_group` on, one for each family. `salts` has an entry for each group.
    """
    keys, groups, repeats, seen = terms
    set_size = 1  # a power of 2, and at most half full
    while set_size < 2 * MOST_PER_TOKEN * len(tokens):
        set_size *= 2
    seen[:set_size] = 0

    def add(count: int, family: int, first_token: int, second_token: int) -> int:
        """Append one term, or count a repeat of it. Return the new count. A lone token has 0 as its first."""
        both_tokens = (np.uint64(first_token) << np.uint64(32)) | np.uint64(second_token)
        key = term_key(salts[first_group + family], both_tokens)
        probe = np.int64(key >> np.uint64(40)) & (set_size - 1)
        while seen[probe] and keys[seen[probe] - 1] != key:
            probe = (probe + 1) & (set_size - 1)
        if seen[probe]:
            repeats[seen[probe] - 1] += 1
            return count
        keys[count] = key
        groups[count] = first_group + family
        repeats[count] = 1
        seen[probe] = count + 1
        return count + 1

    for token in tokens:
        count = add(count, TOKEN, 0, token)
        count = add(count, RECENT_TOKEN, 0, token)
    if is_text:
        for place in range(len(tokens)):
            count = add(count, STEM, 0, tokens[place] >> STEM_SHIFT)
            if place > 0:
                count = add(count, PAIR, tokens[place - 1], tokens[place])
    else:
        # A list's tokens are sorted, so an item's repeats stand together. Each two distinct items are paired once.
        for later in range(1, min(len(tokens), _PAIRED_ITEMS)):
            for earlier in range(later):
                if tokens[later] != tokens[later - 1] and tokens[earlier] != tokens[earlier + 1]:
                    count = add(count, PAIR, tokens[earlier], tokens[later])
    return count
