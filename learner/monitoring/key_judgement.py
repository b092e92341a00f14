"""What the values of a key that is no column say: its role, the column that it replaces, and what it would gain."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.data import values
from ...model.data.column_change import IGNORED
from ...model.data.names import ID_NAME, nearest
from ...model.data.schema import LIST, TEXT, Rows
from ...model.features.decoding import RowDecoder
from ...model.model import Model

_NUMBER = re.compile(r"[+-]?(?!0\d)(\d{1,16}\.?\d*|\.\d+)([eE][+-]?\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_WORDS_OF_A_TEXT, _VALUES_TO_JUDGE_UNIQUENESS = 3, 1000
_GONE, _ALIKE = 0.9, 0.6  # the share of its events that lack a column, and how far its values must suit that
_BUCKETS, _FEWEST_LABELS = 16, 200


def likely_role(key: str, given: Sequence[Any]) -> str:
    """`given` holds no missing value."""
    if lists := [own for own in given if isinstance(own, list | dict)]:
        flat = all(isinstance(own, list) and not any(isinstance(item, list | dict) for item in own) for own in lists)
        return LIST if flat else IGNORED
    texts = [values.spelling(own) for own in given]
    if all(isinstance(own, float) or _NUMBER.fullmatch(text) for own, text in zip(given, texts, strict=True)):
        if not (ID_NAME.search(key) and all(map(str.isdigit, texts))):
            return "numeric"
    elif all(map(_DATE.match, texts)):
        return IGNORED
    elif np.mean([len(text.split()) for text in texts]) >= _WORDS_OF_A_TEXT and 2 * len(set(texts)) > len(texts):
        return TEXT
    return (
        IGNORED if len(texts) >= _VALUES_TO_JUDGE_UNIQUENESS and len(set(texts)) > 0.99 * len(texts) else "categorical"
    )


def gone_columns(model: Model, rows: Rows) -> list[str]:
    """Those that nearly all of `rows` lack, and that the model's table had."""
    schema, blank = model.schema, RowDecoder(model.schema).blank(1)

    def missing(rows: Rows) -> Array:
        tokens = [rows.tokens[:, :, 0] == 0] if schema.token_columns else []
        categories = (rows.categories == blank.categories)[:, : len(schema.categorical)]
        return np.hstack([np.isnan(rows.numbers), categories, *tokens]).mean(axis=0)

    gone = (missing(rows) >= _GONE) & (missing(Rows(**model.layout.sample)) < 1)
    return list(dict.fromkeys(itertools.compress((*schema.numeric, *schema.categorical, *schema.token_columns), gone)))


def replaced_column(model: Model, key: str, given: Sequence[Any], gone: Sequence[str]) -> str | None:
    """The one of `gone` in whose place `given` would look most like the table's values. A like name helps."""
    schema, layout, likeness = model.schema, model.layout, {}
    for name in gone:
        rows, faults = RowDecoder(schema).decode(
            len(given), lambda own, name=name: given if own == name else [None] * len(given)
        )
        if len(faults.features) > len(given) // 10:
            continue
        usual = dict(zip(shares := layout.shares(rows), layout.table_shares, strict=False))
        alike = float(np.nan_to_num(np.minimum(shares[name], usual.get(name, 0)).sum()))
        if name in schema.categorical and name not in schema.token_columns:
            alike = 1 - float(layout.category_slots(rows)[1][:, schema.categorical.index(name)].mean())
        elif name in schema.numeric and np.ptp(np.nan_to_num(rows.numbers[:, schema.numeric.index(name)])) == 0:
            alike /= 2
        likeness[name] = alike + _ALIKE * bool(nearest(key, [name]))
    return best if likeness and likeness[best := max(likeness, key=likeness.__getitem__)] >= _ALIKE else None


def likely_gain(
    model: Model, role: str, given: Sequence[Any], scores: Array, targets: Array, weights: Array
) -> float | None:
    """The share of the loss that is saved if each event's score moves by the errors of the others with a like value."""
    if len(given) < _FEWEST_LABELS:
        return None
    events, groups = _groups(role, given)
    task, loss, count = model.task, model.task.loss, len(given)
    expected, best = loss.expected(scores), np.inf
    slopes = (weights[:, None] * loss.gradient(expected, targets))[events]
    curvatures = (weights[:, None] * loss.curvature(expected, targets) * np.ones_like(scores))[events]
    sums = np.zeros((2, groups.max(initial=0) + 1, task.outputs))
    np.add.at(sums[0], groups, slopes)
    np.add.at(sums[1], groups, curvatures)
    # An error that all events share is no merit of this key.
    level = -slopes.sum(axis=0) / (curvatures.sum(axis=0) + 1)
    for ridge, step in itertools.product((1, 4, 16), (0.25, 1)):
        others = sums[1, groups] - curvatures
        offsets = np.zeros((count, task.outputs))
        np.add.at(offsets, events, -(sums[0, groups] - slopes + level * others) / (others + ridge))
        best = min(best, weights @ task.losses(scores + level + step * offsets, targets))
    before = weights @ task.losses(scores + level, targets)
    return max(0.0, 1 - float(best / before) ** loss.power) if before > 0 else 0.0


def _groups(role: str, given: Sequence[Any]) -> tuple[Array, Array]:
    """Pairs of an event and one of its groups."""
    if role == "numeric":
        numbers = np.array([values.number(own) for own in given]).clip(-values.LARGEST_NUMBER, values.LARGEST_NUMBER)
        edges = (
            np.quantile(numbers[~np.isnan(numbers)], np.arange(1, _BUCKETS) / _BUCKETS)
            if (numbers == numbers).any()
            else []
        )
        return np.arange(len(given)), np.where(np.isnan(numbers), _BUCKETS, np.searchsorted(edges, numbers))
    names: dict[str, int] = {}
    terms = (own if isinstance(own, list) else str(own).lower().split() if role == TEXT else [own] for own in given)
    pairs = [
        (event, names.setdefault(term, len(names)))
        for event, own in enumerate(terms)
        for term in dict.fromkeys(map(str, own))
    ]
    events, groups = np.array(pairs, int).reshape(-1, 2).T
    return events, groups
