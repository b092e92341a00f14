"""What a feature operator is: a stage that adds features to rows from keyed state, before the model predicts.

The schema declares it, and its state is saved in the version, so every role gives the same features unasked. A role
that learns keeps the state. A scorer reads a learner's copy, which lags behind the stream.

A version is a saved state, and a role is what a process does with the model. A scorer only predicts.
"""

from abc import ABC, abstractmethod
from typing import Generic, Self, TypeVar

from ..model.arrays import State
from ..model.data.schema import Rows, Schema
from .answer import Arrival
from .stage import Context, Stage

KeyedState = TypeVar("KeyedState")


class FeatureOperator(Stage, ABC, Generic[KeyedState]):
    """A subclass gives the four abstract methods, and `state`. It may have any other hook of a stage too."""

    def __init__(self, context: Context, features: KeyedState) -> None:
        self.context = context
        self.features = features  # a scorer replaces it with each version or delta

    @classmethod
    @abstractmethod
    def restore(cls, schema: Schema, state: State) -> KeyedState | None:
        """The keyed state, working on the arrays of `state`. None if the schema declares no such features."""

    @abstractmethod
    def look_up(self, rows: Rows, *, in_turn: bool) -> Rows:
        """Add the features to rows that have not happened, and change nothing. `in_turn`, each sees earlier rows."""

    @abstractmethod
    def count(self, rows: Rows) -> Rows:
        """Add the features to a learner's events, and count the events in `features`."""

    @abstractmethod
    def count_apart(self, rows: Rows) -> Rows:
        """Add the features to a scorer's events, and count the events beside `features`, which it only reads."""

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """Start from the saved state if the role learns, and else from the learner's copy that it was handed."""
        if context.role.learns:
            features = cls.restore(context.model.schema, state)
        else:
            features = context.operator_states.get(cls.name)
        return None if features is None else cls(context, features)

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        """Add the features to `rows`, and count the rows if they have happened."""
        if not arrival.happened:
            return self.look_up(rows, in_turn=arrival is Arrival.QUESTION)
        if self.context.role.learns:
            return self.count(rows)
        return self.count_apart(rows)
