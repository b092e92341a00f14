"""What a kind of column must say about itself: how it is read, and what it gives the parts.

The parts see a row in two forms. Dense features are floats, for the trees and GBDT2NN. Fields are discrete, such as a
category or a number's bucket: each value of a field has a slot, which is its row in the tables of weights and
embeddings. The clock counts the events that the model has learned.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from ..arrays import Array, State
from ..axes import Added, Axes
from ..blueprint import Blueprint
from ..changes import Touched
from ..data.columns import Column, Reasons
from ..data.schema import Rows, Schema
from ..erasure import Erasure
from .slots import SlotTables

if TYPE_CHECKING:
    import polars as pl

# From a count of rows and their raw columns by name, to an array [n, columns, ...]. It notes the rows' faults.
Reader = Callable[[int, Callable[[str], Column], Reasons], Array]


class Feature(NamedTuple):
    """One dense value, as the trees and GBDT2NN see it."""

    column: str | None  # the one that it comes from; None for the whole stream
    recent: bool = False  # it tells of the latest labels, and so says nothing in a model that has stopped learning
    detail: object = None  # tells it from its column's other features


class TrainingBatch(NamedTuple):
    """Labelled rows, at the moment when they are learned."""

    rows: Rows
    slots: Array  # int64 [n, fields]; every id has its own by now
    targets: Array  # float32 [n, outputs]
    weights: Array
    clock: int  # the model's, before these rows


class Encoder:
    """A kind of column adds dense features, fields, or both. A field gives each row one slot.

    The defaults add nothing and keep nothing. Every `slots` argument holds this encoder's own fields only.
    """

    kind: ClassVar[str]  # the role of its columns in the schema
    array: ClassVar[str]  # the attribute of `Rows` that holds them

    features: tuple[Feature, ...] = ()  # one for each value that `derive` gives
    fields: tuple[str, ...] = ()  # the column of each slot that `slots` gives
    reserved = 0  # slots for each field

    def __init__(self, blueprint: Blueprint, tables: SlotTables, state: State) -> None:
        """`state` is from `fit` or from `state`."""

    @classmethod
    def recognise(cls, column: "pl.Series") -> str | None:
        """Why a table's column is of this kind, if it is. The printed schema shows it."""
        return None

    @classmethod
    def columns(cls, schema: Schema) -> tuple[str, ...] | None:
        """The names of its array's columns. None if a model with this schema has no such encoder."""
        return schema.by_kind.get(cls.kind)

    @classmethod
    def subjects(cls, schema: Schema) -> tuple[str, ...]:
        """For each of `columns`, the name under which it is given as a reason. Several may share one."""
        return cls.columns(schema) or ()

    @classmethod
    def reader(cls, schema: Schema) -> Reader:
        """The function that turns this kind's raw columns into its array."""
        raise NotImplementedError

    @classmethod
    def fit(cls, blueprint: Blueprint, sample: Rows) -> State:
        """The state before any label is learned."""
        return {}

    @classmethod
    def state_when_added(cls, blueprint: Blueprint, earlier: dict[str, State]) -> State:
        """Its state in a running model that gains its first such column. `earlier` are other encoders', by kind."""
        return {}

    def add_tables(self) -> None:
        """Make its tables of slots. It is called once, on a new model, when every encoder has reserved its slots."""

    def state(self) -> State:
        """The arrays that a version saves, apart from the tables of slots."""
        return {}

    def axes(self, blueprint: Blueprint) -> dict[str, Axes]:
        """How the arrays of `state` that go by columns or classes would be laid out in a model of that blueprint."""
        return {}

    def table_axes(self, blueprint: Blueprint) -> dict[str, Axes]:
        """As `axes`, for the columns of its tables of slots. The layout names their rows."""
        return {}

    def adapt(self, added: Added) -> None:
        """Its state has just been carried to other columns or classes. Settle what `axes` cannot say."""

    def touched(self) -> dict[str, Touched]:
        """For each array of `state` that is too large to copy at every version, its changed rows."""
        return {}

    def slots(self, rows: Rows) -> Array:
        """Each row's slot in each of its fields: int64 [n, fields]."""
        return np.empty((len(rows), 0), np.int64)

    def derive(self, rows: Rows, slots: Array, clock: int) -> Array:
        """Its dense features: float32 [n, features]. It changes nothing, and reads no label."""
        return np.empty((len(rows), 0), np.float32)

    def keys(self, rows: Rows, slots: Array) -> Array:
        """uint64 [n, fields]: names for the fields' values that stay the same even if their slots change."""
        return slots.view(np.uint64)

    def fallback_slots(self, slots: Array) -> Array:
        """For each slot, the one whose embedding it uses until it has earned its own."""
        return slots

    def embedding_slots(self, slots: Array) -> Array:
        """`slots`, with the fallback for each that has not yet earned an embedding."""
        return slots

    def admit(self, rows: Rows, slots: Array) -> Array:
        """Give slots to the values of labelled rows that have none. Returns the rows' slots."""
        return slots

    def learn(self, batch: TrainingBatch, slots: Array) -> None:
        """Take in the labels, after the parts have."""

    def forget(self, erasure: Erasure) -> None:
        """Delete what it keeps under the erased categories."""

    def cells(self, rows: Rows, width: int) -> dict[str, Array]:
        """For each column whose drift is measured, each row's cell in a histogram of `width` cells."""
        return {}
