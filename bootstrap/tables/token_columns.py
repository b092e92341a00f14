"""Tells texts and lists from categories, by a sample of a column's values."""

import contextlib
import math
from typing import Any

import numpy as np
import polars as pl

from ...model.data import lists, values
from ...model.data.schema import LIST, TEXT
from ...model.data.words import hashed_words
from .files import raw_values

_SAMPLED = 5000
_TOKEN_STEP, _MOST_TOKENS = 32, 512
_SPACED = r"[\w.!?:)][\s,;]+[^\s,;]"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{2}"
# Shares of the rows whose value occurs only once. Below the first, a name for each value says all that its words do.
_NOVEL_AS_TEXT, _NOVEL_AS_CATEGORY = 0.05, 0.8
_FEWEST_COMBINATIONS = 50


def role_of_arrays(column: pl.Series) -> tuple[str, str] | None:
    """The role of a column of lists, be they written as text, with the reason. None for any other column."""
    if not (column.dtype.is_nested() or column.dtype == pl.String):
        return None
    sample = _sample(column)
    if column.dtype == pl.String:
        written = [text for text in sample if text.lstrip().startswith("[")]
        if len(_as_lists(written)) <= 0.9 * len(sample):
            return None
    items = [item for own in _as_lists(sample) for item in own if not values.is_missing(item)]
    if not items:
        return "ignored", "its lists are empty; --list overrides"
    if np.mean([isinstance(item, list | dict | bytes) for item in items]) > 0.5:
        return "ignored", "lists of lists, objects or bytes are not features"
    if np.mean([isinstance(item, float) and not item.is_integer() for item in items]) > 0.5:
        return "ignored", "lists of fractions are not features; --list takes each for a name"
    return LIST, "its items are features; --ignore overrides"


def role_of_phrases(column: pl.Series) -> tuple[str, str] | None:
    """The role of a column of strings that are more than names, with the reason. None for any other column."""
    if not (sample := _sample(column := column.cast(pl.String))):
        return None
    texts = pl.Series(sample)
    if np.mean(texts.str.contains(lists.SEPARATOR, literal=True).to_numpy()) >= 0.1:
        items = texts.str.split(lists.SEPARATOR).explode()
        short = _lengths(items[:_SAMPLED].to_list()).mean() <= 3
        if short and texts.n_unique() >= _FEWEST_COMBINATIONS and items.n_unique() <= len(items) / 2:
            return LIST, f"items separated by {lists.SEPARATOR}; --categorical or --text overrides"
    words = _lengths(sample).mean()
    spaced = words >= 2 and np.mean(texts.str.contains(_SPACED).to_numpy()) >= 0.5
    unspaced = words >= 5 and np.mean(texts.str.contains(_UNSPACED).to_numpy()) >= 0.5
    if not (spaced or unspaced):
        return None
    if _novel_share(column) < _NOVEL_AS_TEXT:
        return "categorical", "phrases that repeat; --text reads their words"
    return TEXT, f"about {words:.0f} words a row; --categorical or --ignore overrides"


def often_repeats(column: pl.Series) -> bool:
    """Whether a text is worth remembering whole, too."""
    return _novel_share(column.cast(pl.String)) < _NOVEL_AS_CATEGORY


def tokens_needed(texts: list[pl.Series], list_columns: list[pl.Series]) -> int:
    """Room for all but the longest values, and for somewhat longer ones to come."""
    lengths = [_lengths([str(value) for value in _sample(column)]) for column in texts]
    lengths += [np.array([len(own) for own in _as_lists(_sample(column))]) for column in list_columns]
    longest = max((np.quantile(own, 0.99) for own in lengths if len(own)), default=1)
    return min(math.ceil(1.25 * max(longest, 1) / _TOKEN_STEP) * _TOKEN_STEP, _MOST_TOKENS)


def _sample(column: pl.Series) -> list[Any]:
    present = column.drop_nulls()
    sample = raw_values(present.sample(min(len(present), _SAMPLED), seed=0))
    return [value for value in sample if not values.is_missing(value)]


def _as_lists(raw: list[Any]) -> list[list[Any]]:
    """Those of the values that can be read as lists."""
    read = []
    for value in raw:
        with contextlib.suppress(ValueError):
            read.append(lists.items(value))
    return read


def _lengths(texts: list[str]) -> np.ndarray:
    return np.count_nonzero(hashed_words(texts, _MOST_TOKENS), axis=1)


def _novel_share(column: pl.Series) -> float:
    """About the chance that the next value is one never seen."""
    present = column.filter(column.str.len_bytes() > 0)
    return float(present.is_unique().sum()) / max(len(present), 1)
