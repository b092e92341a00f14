"""For a backtest's report: the segments on which the learning model does worst.

A segment is the streamed rows that share a category, or a range of a numeric column.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.losses import loss_of
from ...model.scores import score
from .replay import Replay

_MIN_ROWS = 30  # in a segment. The loss of fewer is mostly luck
_MIN_SHARE = 0.01  # of the rows, for a segment to matter
_RANGE_EDGES = 0.1, 0.3, 0.5, 0.7, 0.9  # quantile levels, with narrower ranges at the two ends
_SHOWN = 10  # segments, for a table that is read at a glance
_SHOWN_OF_A_COLUMN = 2  # so that one column does not fill it


class Segment(NamedTuple):
    column: str
    value: str
    share: float  # of the rows
    losses: list[float | None]  # of each of the models, on the rows that it predicts. None if there are none


class _Grouping(NamedTuple):
    """The rows, divided by one column."""

    column: str
    group_of_row: Array
    group_names: list[str]


def worst_segments(replay: Replay, predictions: list[Array]) -> list[Segment]:
    """The segments with the highest loss, worst first. `predictions` has each model's, and the first is judged."""
    counted = ~np.isnan(replay.stream.labels) & (replay.stream.weights > 0)
    if not counted.any():
        return []
    loss = loss_of(replay.schema)
    labels = replay.stream.labels[counted]
    weights = replay.stream.weights[counted]
    predictions = [of_model[counted] for of_model in predictions]
    row_losses = loss.event_losses(predictions[0], labels)

    segments = []
    for grouping in _groupings(replay, counted):
        for group in _worst_groups(grouping.group_of_row, row_losses, weights):
            members = grouping.group_of_row == group
            by_model = [score(loss, of_model[members], labels[members], weights[members]) for of_model in predictions]
            losses = [scores.get(loss.metric) for scores in by_model]
            segments.append(Segment(grouping.column, grouping.group_names[group], float(members.mean()), losses))
    return sorted(segments, key=lambda segment: segment.losses[0] or 0.0, reverse=True)[:_SHOWN]


def _worst_groups(group_of_row: Array, row_losses: Array, weights: Array) -> list[int]:
    """The few groups with the highest mean loss, among those that are large enough and are not all the rows."""
    sizes = np.bincount(group_of_row)
    total_weights = np.maximum(np.bincount(group_of_row, weights), 1e-300)
    mean_losses = np.bincount(group_of_row, weights * row_losses) / total_weights
    least = max(_MIN_ROWS, _MIN_SHARE * len(group_of_row))
    usable = np.flatnonzero((sizes >= least) & (sizes < len(group_of_row)))
    return usable[np.argsort(-mean_losses[usable], kind="stable")[:_SHOWN_OF_A_COLUMN]].tolist()


def _groupings(replay: Replay, counted: Array) -> Iterator[_Grouping]:
    """Divide the streamed rows that are marked as `counted` by each numeric and each categorical column."""
    rows = replay.stream
    for column, values in zip(replay.schema.numeric, rows.numbers.T, strict=True):
        if not np.isnan(values[counted]).all():
            yield _by_range(column, values[counted])
    # The last categories, the hour and the weekday, are no columns of the table.
    for column, hashes in zip(replay.schema.categorical, rows.categories.T, strict=False):
        distinct, group_of_row = np.unique(hashes[counted], return_inverse=True)
        known_names = replay.category_names.get(column, {})
        yield _Grouping(column, group_of_row, [known_names.get(key, "(a rare value)") for key in distinct.tolist()])


def _by_range(column: str, values: Array) -> _Grouping:
    """Group a numeric column's `values` by the ranges between some quantiles. The missing ones are the last group."""
    missing = np.isnan(values)
    edges = np.unique(np.quantile(values[~missing], _RANGE_EDGES, method="nearest"))
    between = [f"over {low:g}, up to {high:g}" for low, high in itertools.pairwise(edges)]
    names = [f"up to {edges[0]:g}", *between, f"over {edges[-1]:g}", "(missing)"]
    return _Grouping(column, np.where(missing, len(names) - 1, edges.searchsorted(values)), names)
