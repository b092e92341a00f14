"""The groups of rows on which the learning model does worst."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.losses import loss_of
from ...model.scores import mean_loss
from .replay import Replay

_FEWEST_ROWS, _LEAST_SHARE = 30, 0.01
_QUANTILES = 0.1, 0.3, 0.5, 0.7, 0.9
_SHOWN, _SHOWN_OF_A_COLUMN = 10, 2


class Segment(NamedTuple):
    column: str
    value: str
    share: float
    losses: list[float]  # of each of the models


def worst_segments(replay: Replay, predictions: list[Array]) -> list[Segment]:
    """By the loss of the first of `predictions`."""
    counted = np.flatnonzero(~np.isnan(replay.stream.labels) & (replay.stream.weights > 0))
    loss, labels, weights = loss_of(replay.schema), replay.stream.labels[counted], replay.stream.weights[counted]
    losses, found = weights * loss.event_losses(predictions[0][counted], labels), []
    for column, groups, names in _groupings(replay, counted) if len(counted) else ():
        sizes = np.bincount(groups)
        means = np.bincount(groups, losses) / np.maximum(np.bincount(groups, weights), 1e-300)
        usable = np.flatnonzero((sizes >= max(_FEWEST_ROWS, _LEAST_SHARE * len(counted))) & (sizes < len(counted)))
        for group in usable[np.argsort(-means[usable], kind="stable")[:_SHOWN_OF_A_COLUMN]].tolist():
            own = groups == group
            by_model = [mean_loss(loss, model[counted[own]], labels[own], weights[own]) for model in predictions]
            found.append(Segment(column, names[group], float(own.mean()), by_model))
    return sorted(found, key=lambda segment: -segment.losses[0])[:_SHOWN]


def _groupings(replay: Replay, counted: Array) -> Iterator[tuple[str, Array, list[str]]]:
    """For each column, each row's group and each group's name."""
    rows = replay.stream
    for column, values in zip(replay.schema.numeric, rows.numbers.T, strict=True):
        missing = np.isnan(values := values[counted])
        if not missing.all():
            edges = np.unique(np.quantile(values[~missing], _QUANTILES, method="nearest"))
            ranges = [f"over {low:g}, up to {high:g}" for low, high in itertools.pairwise(edges)]
            names = [f"up to {edges[0]:g}", *ranges, f"over {edges[-1]:g}", "(missing)"]
            yield column, np.where(missing, len(edges) + 1, edges.searchsorted(values)), names
    for column, hashes in zip(replay.schema.categorical, rows.categories.T, strict=False):
        distinct, groups = np.unique(hashes[counted], return_inverse=True)
        yield column, groups, [replay.category_names[column].get(own, "(a rare value)") for own in distinct.tolist()]
