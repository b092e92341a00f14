"""Tells texts and lists from categories, by a sample of a column's values."""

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

_SAMPLED = 5000
_TOKEN_STEP, _MOST_TOKENS = 32, 512
_BRACKETED = r"(?s)^\s*(\[.*\]|\{.*\})\s*$"
_TAGGED = r"""^\s*\[[^\[\]'"]*\]\s*[^\s,\]]"""  # prose such as "[Bug] it stops [app]"
_SEPARATED = r"[|;,]"
_SPACED = r"\S[\s|;,]+[^\s|;,]"
_UNSPACED = r"(?:[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}].*){4}"
# Shares of the rows whose value occurs only once. Below the first, a name for each value says all that its parts do.
_NOVEL_AS_PARTS, _NOVEL_AS_CATEGORY = 0.05, 0.8

Finding = tuple[str, str]  # a role, and the reason that the printed schema gives


def role_of_arrays(column: pl.Series) -> Finding:
    """For a column whose type says that it holds lists."""
    return _role_of_items(_as_lists(_sample(column)))


def role_of_strings(column: pl.Series) -> Finding | None:
    """None for a column of mere names."""
    if not (sample := _sample(column := column.cast(pl.String))):
        return None
    from ...model.features.text.lists import TUPLE
    from ...model.features.text.markup import without_markup

    sample = [text if re.match(_BRACKETED, text) else without_markup(text) for text in sample]

    def share(pattern: str) -> float:
        return int(pl.Series(sample).str.contains(pattern).sum()) / len(sample)

    tagged = share(_TAGGED) >= 0.5
    if not tagged and share(rf"{_BRACKETED}|^\s*(?:{TUPLE})\s*$") >= 0.9:
        # So are such names as [0, 10], but they have one length, and repeat.
        lengths = set(map(len, rows := _as_lists(sample)))
        is_list = len(lengths) > 1 or (max(lengths, default=0) > 1 and _novel_share(column) >= _NOVEL_AS_PARTS)
        return _role_of_items(rows) if is_list else None
    separated = share(_SEPARATED) >= 0.1 and _items_recur(_as_lists(list(set(sample))))
    if not (separated or share(_SPACED) >= 0.5 or share(_UNSPACED) >= 0.5):
        return None
    if _novel_share(column) < _NOVEL_AS_PARTS:
        return "categorical", "its values repeat; " + (
            "--list splits them" if separated else "--text reads their words"
        )
    if separated:
        return LIST, "items between | ; or , are features; --categorical or --text overrides"
    return TEXT, "its words are features; --categorical, --list or --ignore overrides"


def often_repeats(column: pl.Series) -> bool:
    """Whether a text is worth remembering whole, too."""
    return _novel_share(column.cast(pl.String)) < _NOVEL_AS_CATEGORY


def tokens_needed(texts: list[pl.Series], lists: list[pl.Series]) -> int:
    """Room for all but the longest values, and for somewhat longer ones to come."""
    from ...model.features.text.words import hashed_words

    words = (hashed_words(list(map(str, _sample(column))), _MOST_TOKENS) for column in texts)
    lengths = [np.count_nonzero(own, axis=1) for own in words]
    lengths += [list(map(len, _as_lists(_sample(column)))) for column in lists]
    longest = max((np.quantile(own, 0.99) for own in lengths if len(own)), default=1)
    return min(math.ceil(1.25 * max(longest, 1) / _TOKEN_STEP) * _TOKEN_STEP, _MOST_TOKENS)


def _role_of_items(rows: list[list[Any]]) -> Finding:
    items = [item for row in rows for item in row if not values.is_missing(item)]
    if not items:
        return "ignored", "its lists are empty; --list overrides"
    if np.mean([isinstance(item, list | dict | bytes) for item in items]) > 0.5:
        return "ignored", "lists of lists, objects or bytes are not features"
    if np.mean([isinstance(item, float) and not item.is_integer() for item in items]) > 0.5:
        return "ignored", "lists of fractions are not features; --list takes each for a name"
    return LIST, "its items are features; --ignore overrides"


def _items_recur(rows: list[list[str]]) -> bool:
    """Whether distinct strings that were split are lists of names, rather than sentences or pairs like "Leeds, UK"."""
    items = pl.Series([item.strip() for row in rows for item in row], dtype=pl.String)
    if set(map(len, rows)) == {2} or items.is_unique().sum() >= len(items) / 2:
        return False
    # A footer or a heading recurs too, so each place is judged by itself, and so is the rarest item of each string.
    counts, rows = Counter(items), [[item.strip() for item in row] for row in rows if row]
    if any(_is_prose([row[place] for row in rows if len(row) > max(place, 0)], len(rows)) for place in (0, 1, 2, -1)):
        return False
    rarest = [min(row, key=counts.__getitem__) for row in rows]
    return sum(count == 1 for count in counts.values()) > 1.5 * len(rows) or not _is_prose(rarest, len(rows), 0.9)


def _is_prose(parts: list[str], rows: int, novel: float = 0.6) -> bool:
    """Whether most strings have such a part, of several words that recur far more than the parts do."""
    words, text = [word for part in parts for word in part.split()], pl.Series(parts, dtype=pl.String)
    if len(parts) < rows / 2:
        return False
    if len(words) < 2.5 * len(parts):
        return bool(text.str.contains(_UNSPACED).sum() > len(parts) / 2 and _novel_share(text) > novel)
    return _novel_share(text) > novel or text.n_unique() > 4 * len(set(words))


def _sample(column: pl.Series) -> list[Any]:
    present = column.drop_nulls()
    sample = raw_values(present.sample(min(len(present), _SAMPLED), seed=0))
    return [value for value in sample if not values.is_missing(value)]


def _as_lists(raw: list[Any]) -> list[list[Any]]:
    """Those of the values that can be read as lists."""
    from ...model.features.text.lists import items

    rows = []
    for value in raw:
        with contextlib.suppress(ValueError):
            rows.append(items(value, _MOST_TOKENS))
    return rows


def _novel_share(column: pl.Series) -> float:
    """About the chance that the next value is one never seen."""
    present = column.filter(column.str.len_bytes() > 0)
    return int(present.is_unique().sum()) / max(len(present), 1)
