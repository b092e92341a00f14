"""Where each column, field, feature and class of a changed model was before, for state that declares no `Axes`."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Array
from .axes import NOWHERE, places_of

if TYPE_CHECKING:
    from .features.layout import Layout

ADDED = NOWHERE  # as a source


def sources(old: Iterable[Hashable], new: Iterable[Hashable]) -> Array:
    """For each of `new`, its place in `old`, or ADDED."""
    return places_of(new, old)


def taken(array: Array, sources: Array, axis: int = 0, fill: Any = 0) -> Array:
    """The entries of `array` at `sources`, with `fill` for those that are added."""
    return np.insert(array, array.shape[axis], fill, axis).take(sources, axis)


def destinations(sources: Array, old: Array) -> Array:
    """The new place of each of the `old` places, or -1 for one that is dropped."""
    places, kept = np.full(max(sources.max(initial=0), old.max(initial=0)) + 1, -1), np.flatnonzero(sources != ADDED)
    places[sources[kept]] = kept
    return np.where(old < 0, -1, places[old])


class ColumnMap:
    """No column has another name in `new` than in `old`."""

    def __init__(self, old: "Layout", new: "Layout") -> None:
        self.old = old.blueprint
        self.new = new.blueprint
        self.fields = sources(old.field_names, new.field_names)
        self.features = sources(old.features, new.features)
        self.categories = sources(self.old.schema.category_names, self.new.schema.category_names)
        self.outputs = self.old.task.outputs
        self.added_classes = self.new.task.outputs - self.outputs

    def with_classes(self, array: Array, ends: Any, axis: int = -1) -> Array:
        """`array` with a zero for each added class at each of `ends`, where the old classes' entries end."""
        return np.insert(array, np.repeat(ends, self.added_classes), 0, axis)
