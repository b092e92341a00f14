"""Where each column, field, feature and class of a changed model was before. All state follows these maps."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .arrays import Array
from .blueprint import Blueprint

ADDED = -1  # as a source
UNSEEN_SCORE = -6.0  # of an added class, which thus starts as a rare one


def sources(old: Iterable[Hashable], new: Iterable[Hashable]) -> Array:
    """For each of `new`, its place in `old`, or ADDED."""
    places = {name: place for place, name in enumerate(old)}
    return np.array([places.get(name, ADDED) for name in new], np.int64)


def taken(array: Array, sources: Array, axis: int = 0, fill: Any = 0) -> Array:
    """The entries of `array` at `sources`, with `fill` for those that are added."""
    return np.insert(array, array.shape[axis], fill, axis).take(sources, axis)


def destinations(sources: Array, old: Array) -> Array:
    """The new place of each of the `old` places, or -1 for one that is dropped."""
    places, kept = np.full(max(sources.max(initial=0), old.max(initial=0)) + 1, -1), np.flatnonzero(sources != ADDED)
    places[sources[kept]] = kept
    return np.where(old < 0, -1, places[old])


@dataclass
class ColumnMap:
    """No column has another name in `new` than in `old`."""

    old: Blueprint
    new: Blueprint
    # The layout fills these in.
    fields: Array = field(init=False)
    features: Array = field(init=False)

    def __post_init__(self) -> None:
        old, new = self.old.schema, self.new.schema
        self.numbers, self.categories = (
            sources(old.numeric, new.numeric),
            sources(old.category_names, new.category_names),
        )
        self.outputs, self.added_classes = self.old.task.outputs, self.new.task.outputs - self.old.task.outputs

    def with_classes(self, array: Array, ends: Any, width: int = 1, fill: Any = 0, axis: int = -1) -> Array:
        """`array` with `width` entries for each added class at each of `ends`, where the old classes' entries end."""
        return np.insert(array, np.repeat(ends, self.added_classes * width), fill, axis)
