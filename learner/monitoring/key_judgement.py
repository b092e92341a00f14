"""What the values of a key that is no column say: its role, and the column that it replaces.

Events may bring a key that the model was not made with. These guesses become the proposals of `deepgbm status`, which
an operator reads before acting, so their thresholds are rules of thumb.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.data.column_change import IGNORED
from ...model.data.names import ID_NAME, nearest
from ...model.data.schema import LIST, TEXT, VECTOR, Rows
from ...model.data.values import spelling
from ...model.features.decoding import RowDecoder
from ...model.model import Model

_NUMBER = re.compile(r"[+-]?(?!0\d)(\d{1,16}\.?\d*|\.\d+)([eE][+-]?\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_WORDS_OF_A_TEXT = 3  # on average; shorter values are names of categories
_UNIQUE_SHARE = 0.99  # of the values; a key whose values hardly recur is an id of the event, and teaches nothing
_VALUES_TO_JUDGE_UNIQUENESS = 1000  # in fewer, a category with many values would not recur either
_GONE_SHARE = 0.9  # of the events that must lack a column, for it to count as gone
_LEAST_LIKENESS = 0.6  # of a key's values to a column's, from 0 to 1: lower finds more renames, and more false ones
_UNREADABLE_ONE_IN = 10  # values; a key with more that a column cannot read does not replace it


def likely_role(key: str, values: Sequence[Any]) -> str:
    """The kind of column that suits a key's `values`, none of which is missing. `IGNORED` if it is no feature."""
    containers = [value for value in values if isinstance(value, list | dict)]
    if containers:
        return _role_of_lists(containers) if all(map(_is_flat_list, containers)) else IGNORED
    texts = [spelling(value) for value in values]
    distinct = len(set(texts))
    if all(isinstance(value, float) or _NUMBER.fullmatch(text) for value, text in zip(values, texts, strict=True)):
        is_id = ID_NAME.search(key) and all(map(str.isdigit, texts))
        if not is_id:
            return "numeric"
    elif all(map(_DATE.match, texts)):
        return IGNORED
    elif np.mean([len(text.split()) for text in texts]) >= _WORDS_OF_A_TEXT and distinct > len(texts) / 2:
        return TEXT
    if len(texts) >= _VALUES_TO_JUDGE_UNIQUENESS and distinct > _UNIQUE_SHARE * len(texts):
        return IGNORED
    return "categorical"


def _role_of_lists(lists: Sequence[Any]) -> str:
    """A vector, with its length, for lists of one length that hold numbers, some with fractions. Else a list."""
    lengths = {len(items) for items in lists if items}
    items = list(itertools.chain.from_iterable(lists))
    has_fractions = any(isinstance(item, float) and not item.is_integer() for item in items)
    if len(lengths) == 1 and has_fractions and not any(isinstance(item, str) for item in items):
        return f"{VECTOR}-{min(lengths)}"
    return LIST


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)


def gone_columns(model: Model, rows: Rows) -> list[str]:
    """The columns that nearly all of `rows` lack, and that the model's table had values in."""
    schema = model.schema
    missing_hashes = RowDecoder(schema).blank(1).categories

    def missing_shares(sample: Rows) -> Array:
        masks = [np.isnan(sample.numbers), (sample.categories == missing_hashes)[:, : len(schema.categorical)]]
        if schema.token_columns:
            masks.append(sample.tokens[:, :, 0] == 0)
        return np.hstack(masks).mean(axis=0)

    table_had_values = missing_shares(Rows(**model.layout.sample)) < 1
    is_gone = (missing_shares(rows) >= _GONE_SHARE) & table_had_values
    names = *schema.numeric, *schema.categorical, *schema.token_columns
    gone = dict.fromkeys(map(schema.column_of, itertools.compress(names, is_gone)))
    return [name for name in gone if name not in schema.related_features]


def replaced_column(model: Model, key: str, values: Sequence[Any], gone: Sequence[str]) -> str | None:
    """The one of the `gone` columns that `key` seems to be a new name of: its `values` fit, or the names are alike."""
    scores = {}
    for column in gone:
        likeness = _likeness(model, column, values)
        if likeness is None:
            continue
        if nearest(key, [column]):
            likeness += _LEAST_LIKENESS  # so a like name is enough
        scores[column] = likeness
    if not scores:
        return None
    best = max(scores, key=lambda column: scores[column])
    return best if scores[best] >= _LEAST_LIKENESS else None


def _likeness(model: Model, column: str, values: Sequence[Any]) -> float | None:
    """From 0 to 1: how much `values` look like those that the table had in `column`. None if it cannot read them."""
    schema = model.schema
    layout = model.layout
    nothing = [None] * len(values)
    rows, faults = RowDecoder(schema).decode(len(values), lambda name: values if name == column else nothing)
    if len(faults.features) > len(values) // _UNREADABLE_ONE_IN:
        return None
    if column in schema.vectors:  # they have its length
        return 1.0
    if column in schema.categorical and column not in schema.token_columns:
        _, unknown = layout.category_slots(rows)
        return 1 - float(unknown[:, schema.categorical.index(column)].mean())
    shares = layout.shares(rows)
    table_shares = dict(zip(shares, layout.table_shares, strict=False))
    overlap = float(np.nan_to_num(np.minimum(shares[column], table_shares.get(column, 0)).sum()))
    if column in schema.numeric:
        numbers = np.nan_to_num(rows.numbers[:, schema.numeric.index(column)])
        if np.ptp(numbers) == 0:  # a constant says little of which column it is
            return overlap / 2
    return overlap
