"""Tells texts and lists from categories, by a sample of a column's values.

A category is read whole, a text by its words, and a list by its items; words and items are tokens. Reading the parts
pays only where new values keep coming. A column's novel share measures that: the share of its values that occur once.
The code that reads texts and lists is imported only for a table that may have them.
"""

import contextlib
import math
import re
from collections import Counter
from typing import Any

import numpy as np
import polars as pl

from ...model.data import values
from ...model.data.schema import LIST, TEXT
from .objects import raw_values

_SAMPLED_VALUES = 5000  # of a column. More would take longer
_MOST_TOKENS = 512  # of one value. Every row has room for as many as are allowed, so more cost memory
_TOKEN_STEP = 32  # the room is a multiple of this
_COVERED_SHARE = 0.99  # of the values, whose tokens all fit
_SPARE_FACTOR = 1.25  # on that length, for somewhat longer values to come
_NOVEL_FOR_PARTS = 0.05  # a novel share. Below it, a category for each value says all that its parts do
_NOVEL_FOR_CATEGORY = 0.8  # above it, too few values come again for a category to help
# Shares of the values that must show a sign. Lower ones would take more categories for lists.
_BRACKETED_SHARE = 0.9
_SEPARATED_SHARE = 0.1  # it is low, since a list of one item has no separator
# What tells prose with commas from a list. Lower limits would take more lists for texts.
_PROSE_WORDS = 2.5  # in a part, on average
_PROSE_NOVEL_SHARE = 0.6  # of the parts in one place
_RAREST_PROSE_NOVEL_SHARE = 0.9  # of each string's rarest part, which is more often new in a list too
_PROSE_PARTS_PER_WORD = 4  # distinct parts for each distinct word
_MOST_UNIQUE_PARTS = 1.5  # for each string. With more, every string's rarest part is new, so that shows nothing

_BRACKETED = r"(?s)^\s*(\[.*\]|\{.*\})\s*$"
_TAGGED = r"""^\s*\[[^\[\]'"]*\]\s*[^\s,\]]"""  # prose such as "[Bug] it stops [app]"
_SEPARATED = r"[|;,]"
_SPACED = r"\S[\s|;,]+[^\s|;,]"
_UNSPACED = r"(?:[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}].*){4}"  # scripts without spaces

Finding = tuple[str, str]  # a role, and the reason that the printed schema gives


def role_of_arrays(column: pl.Series) -> Finding:
    """The finding for a column whose type says that it holds lists."""
    return _role_of_items(_as_lists(_sample(column)))


def role_of_strings(column: pl.Series) -> Finding | None:
    """The finding for strings that have parts: items in brackets or between separators, or words. Else None."""
    column = column.cast(pl.String)
    sample = _sample(column)
    if not sample:
        return None
    from ...model.features.text.lists import TUPLE
    from ...model.features.text.markup import without_markup

    sample = [text if re.match(_BRACKETED, text) else without_markup(text) for text in sample]
    are_tagged = _matching_share(sample, _TAGGED) >= 0.5
    if not are_tagged and _matching_share(sample, rf"{_BRACKETED}|^\s*(?:{TUPLE})\s*$") >= _BRACKETED_SHARE:
        return _role_of_bracketed(column, _as_lists(sample))

    has_separators = _matching_share(sample, _SEPARATED) >= _SEPARATED_SHARE
    are_lists = has_separators and _items_recur(_as_lists(list(set(sample))))
    if not (are_lists or _matching_share(sample, _SPACED) >= 0.5 or _matching_share(sample, _UNSPACED) >= 0.5):
        return None
    if _novel_share(column) < _NOVEL_FOR_PARTS:
        way_out = "--list splits them" if are_lists else "--text reads their words"
        return "categorical", f"its values repeat; {way_out}"
    if are_lists:
        return LIST, "items between | ; or , are features; --categorical or --text overrides"
    return TEXT, "its words are features; --categorical, --list or --ignore overrides"


def _matching_share(texts: list[str], pattern: str) -> float:
    return int(pl.Series(texts).str.contains(pattern).sum()) / len(texts)


def _role_of_bracketed(column: pl.Series, rows: list[list[Any]]) -> Finding | None:
    """The finding for strings in brackets, a sample of which reads as the lists `rows`.

    None for categories such as [0, 10], which have one length, and repeat.
    """
    lengths = set(map(len, rows))
    have_several_items = max(lengths, default=0) > 1
    if len(lengths) > 1 or (have_several_items and _novel_share(column) >= _NOVEL_FOR_PARTS):
        return _role_of_items(rows)
    return None


def often_repeats(column: pl.Series) -> bool:
    """Whether a text's values repeat so often that it is worth reading as a category, too."""
    return _novel_share(column.cast(pl.String)) < _NOVEL_FOR_CATEGORY


def tokens_needed(texts: list[pl.Series], lists: list[pl.Series]) -> int:
    """How many tokens of a value to read: enough for nearly all values of these columns, with some to spare."""
    from ...model.features.text.words import hashed_words

    lengths_by_column = []
    for column in texts:
        hashes = hashed_words(list(map(str, _sample(column))), _MOST_TOKENS)
        lengths_by_column.append(np.count_nonzero(hashes, axis=1))
    for column in lists:
        lengths_by_column.append([len(items) for items in _as_lists(_sample(column))])
    covered = [np.quantile(lengths, _COVERED_SHARE) for lengths in lengths_by_column if len(lengths)]
    steps = math.ceil(_SPARE_FACTOR * max([1, *covered]) / _TOKEN_STEP)
    return min(steps * _TOKEN_STEP, _MOST_TOKENS)


def _role_of_items(rows: list[list[Any]]) -> Finding:
    """The finding for a column of such lists. It is a list, unless most of their items cannot be categories."""
    items = []
    for row in rows:
        items += [item for item in row if not values.is_missing(item)]
    if not items:
        return "ignored", "its lists are empty; --list overrides"
    if np.mean([isinstance(item, list | dict | bytes) for item in items]) > 0.5:
        return "ignored", "lists of lists, objects or bytes are not features"
    if np.mean([isinstance(item, float) and not item.is_integer() for item in items]) > 0.5:
        return "ignored", "lists of fractions are features only if they have one length; --list takes each for a name"
    if len({len(row) for row in rows if row}) == 1 and all(isinstance(item, int | float) for item in items):
        return LIST, "its items are features, as ids are; --vector reads them as numbers"
    return LIST, "its items are features; --ignore overrides"


def _items_recur(split_strings: list[list[str]]) -> bool:
    """Whether distinct strings, split at their separators, are lists, and not sentences or pairs like "Leeds, UK"."""
    rows = [list(map(str.strip, parts)) for parts in split_strings if parts]
    counts: Counter[str] = Counter()
    for row in rows:
        counts.update(row)
    unique_items = sum(count == 1 for count in counts.values())
    are_pairs = set(map(len, split_strings)) == {2}
    if are_pairs or unique_items >= counts.total() / 2:
        return False
    # A footer or a heading recurs too, so each place is judged by itself, and so is the rarest item of each string.
    for place in (0, 1, 2, -1):
        parts = [row[place] for row in rows if len(row) > place]
        if _is_prose(parts, len(rows), _PROSE_NOVEL_SHARE):
            return False
    if unique_items > _MOST_UNIQUE_PARTS * len(rows):
        return True
    rarest = [min(row, key=counts.__getitem__) for row in rows]
    return not _is_prose(rarest, len(rows), _RAREST_PROSE_NOVEL_SHARE)


def _is_prose(parts: list[str], strings: int, novel_limit: float) -> bool:
    """Whether `parts`, at most one from each of so many `strings`, are prose, and most strings have one.

    Prose has several words, or a script without spaces, and is mostly new or is made of far fewer words than parts.
    """
    if len(parts) < strings / 2:
        return False
    column = pl.Series(parts, dtype=pl.String)
    are_novel = _novel_share(column) > novel_limit
    words = " ".join(parts).split()
    if len(words) < _PROSE_WORDS * len(parts):
        return are_novel and _matching_share(parts, _UNSPACED) > 0.5
    return are_novel or column.n_unique() > _PROSE_PARTS_PER_WORD * len(set(words))


def _sample(column: pl.Series) -> list[Any]:
    """Some of the column's values that are not missing, as an event would carry them."""
    present = column.drop_nulls()
    sample = raw_values(present.sample(min(len(present), _SAMPLED_VALUES), seed=0))
    return [value for value in sample if not values.is_missing(value)]


def _as_lists(raw: list[Any]) -> list[list[Any]]:
    """The items of each value that can be read as a list. The other values are left out."""
    from ...model.features.text.lists import items

    rows = []
    for value in raw:
        with contextlib.suppress(ValueError):
            rows.append(items(value, _MOST_TOKENS))
    return rows


def _novel_share(column: pl.Series) -> float:
    """The share of the strings that occur once: the Good-Turing estimate of the chance that the next one is new."""
    present = column.filter(column.str.len_bytes() > 0)
    return int(present.is_unique().sum()) / max(len(present), 1)
