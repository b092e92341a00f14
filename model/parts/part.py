"""What a part of the model must do: give scores for encoded rows, learn, and name its state.

A model is several parts, such as the trees and the network. Each gives one or more scores, and the stacker learns a
weight for each score. For a batch the model calls `prepare` and `scores`, and `learn` once the labels are known.

The layout encodes rows as dense features, which are floats, and as fields, which are discrete, such as a category. A
field's value has a slot, its row in the tables of weights. A version is a saved state of the model, and a scorer is a
process that only predicts from one.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from ..arrays import Array, State
from ..axes import Added, Axes
from ..blueprint import Blueprint
from ..changes import Coarse, Touched
from ..data.schema import Rows
from ..erasure import Erasure
from ..features.encoder import TrainingBatch
from ..features.layout import Layout

Work = TypeVar("Work")


class Encoded(NamedTuple):
    """Rows as the layout gives them to the parts."""

    rows: Rows
    dense: Array  # float32 [n, features]
    slots: Array  # int64 [n, fields]: rows of the layout's tables
    keys: Array  # uint64 [n, fields]: names for the same values, which no eviction changes
    clock: int  # the model's time, in learned events


class Gather(Protocol):
    """Joins arrays along their axis of rows, and takes a batch's rows from the result."""

    def __call__(self, arrays: Sequence[Array], row_axis: int = 0) -> Array: ...


class Part(Generic[Work]):
    """`Work` is whatever predicting and learning both need of the same rows, so that it is computed once."""

    name: ClassVar[str]  # of its state in a version
    switches: ClassVar[tuple[str, ...]]  # the names in --without that together leave it out
    score_names: ClassVar[tuple[str, ...]]  # the stacker has a weight for each
    first_share: ClassVar[int] = 1  # its share of the stacker before any label, beside the other parts' shares
    optional_from: ClassVar[float] = math.inf  # the learned events from which it may be disabled, if it adds nothing
    embedding_size = 0  # the width of `embeddings`; 0 for a part that has none

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        """What it keeps for each slot belongs in `layout.tables`, and the rest in `state`."""

    @classmethod
    def used_by(cls, blueprint: Blueprint) -> bool:
        """Whether a new model with this blueprint predicts with it."""
        return not set(cls.switches) <= set(blueprint.settings.without)

    @classmethod
    def start(cls, blueprint: Blueprint, layout: Layout, gains: dict[str | None, float], table: TrainingBatch) -> Self:
        """A part that knows nothing yet; bootstrap then has it learn the table.

        `gains` are the teacher's by column, and `table` has its latest rows.
        """
        return cls(blueprint, layout, {})

    def state(self) -> State:
        """The arrays that a version saves, and that the constructor takes back."""
        return {}

    def axes(self, layout: Layout) -> dict[str, Axes]:
        """How the arrays of `state` that go by columns or classes would be laid out in a model with that layout."""
        return {}

    def table_axes(self, layout: Layout) -> dict[str, Axes]:
        """As `axes`, for the columns of its tables of slots. The layout names their rows."""
        return {}

    def adapt(self, added: Added) -> None:
        """Its state has just been carried to other columns or classes. Settle what `axes` cannot say.

        What is added must have no effect yet.
        """

    def touched(self) -> dict[str, Touched]:
        """For each array of `state` that is too large to copy at every version, its changed rows."""
        return {}

    def coarse(self) -> Coarse:
        """The arrays that scorers may be sent at low precision, by their names in `Model.state`.

        Each has the columns that scorers do not need at all.
        """
        return {}

    def prepare(self, encoded: Encoded) -> Work:
        """The forward pass on these rows, which `scores` and `learn` then share."""
        raise NotImplementedError

    def gathered(self, encoded: Encoded, works: Sequence[Work], gather: Gather) -> Work:
        """Its work for the rows `encoded`, which were cut from, or joined of, the rows behind `works`.

        By default it does the work again. Gather it only if a row's work is the same to the last bit in any batch,
        which a matrix product's is not: what is learned must not depend on how the events were fetched.
        """
        return self.prepare(encoded)

    def scores(self, encoded: Encoded, work: Work) -> Array:
        """Its scores [n, score names, outputs], before the link. It changes nothing, and reads no label."""
        raise NotImplementedError

    def embeddings(self, work: Work) -> Array:
        """float32 [n, `embedding_size`]: places at which events that this part treats alike lie close together."""
        raise NotImplementedError

    def deviations(self, work: Work) -> Array | float:
        """[n]: how unsure it is of the scores that it has just given, if it can tell. Exploration goes by it."""
        return 0.0

    def learn(self, batch: TrainingBatch, work: Work) -> bool:
        """One update. False if it was discarded for not being finite."""
        raise NotImplementedError

    def forget(self, erasure: Erasure, keys: Array) -> None:
        """Delete what its `state` has under the erased categories, whose `keys` these are. Slots are the layout's."""
