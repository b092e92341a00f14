"""Which columns a model reads, and the arrays that they become."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from ..arrays import Aligned, Array

TaskName = Literal["binary", "regression", "multiclass"]


class Schema(msgspec.Struct, frozen=True, kw_only=True):
    task: TaskName
    label: str
    classes: tuple[str, ...] = ()  # for a binary task: negative, positive
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    id: str | None = None
    time: str | None = None
    time_format: str | None = None
    weight: str | None = None
    baseline: str | None = None

    @property
    def category_names(self) -> tuple[str, ...]:
        """The names of the columns of `Rows.categories`."""
        calendar = (f"{self.time} (hour)", f"{self.time} (weekday)") if self.time else ()
        return self.categorical + calendar

    @property
    def field_names(self) -> tuple[str, ...]:
        return self.numeric + self.category_names

    @property
    def columns(self) -> frozenset[str]:
        """Every column of the table that the model was made from."""
        named = (self.label, self.id, self.time, self.weight, self.baseline)
        named += self.numeric + self.categorical + self.ignored
        return frozenset(name for name in named if name is not None)


@dataclass(frozen=True, eq=False)
class Rows(Aligned):
    """Table rows or events, decoded."""

    numbers: Array  # float32 [n, numeric columns]; NaN is missing
    categories: Array  # uint64 [n, category columns]: hashes, so that no id passes through a float
    labels: Array  # float64 [n]: the value or the class's index; NaN is no label
    weights: Array  # float64 [n]
    baselines: Array  # float64 [n]: what the user's present model predicted, or NaN
