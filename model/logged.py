"""Rows together with what was predicted for them. They keep it while they wait for their labels, and are learned.

The correction is what the learner adds to the model's prediction from the very latest labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from .arrays import ABSENT, Array, State
from .data.choices import PREDICTION
from .data.schema import Rows
from .forward_pass import PassRows


@dataclass(eq=False, kw_only=True)
class LoggedPredictions(Rows):
    """Rows with what the model saw and said on their arrival, before their labels touched anything."""

    # From the model. Rows that are kept only to be scored have the predictions alone.
    predictions: Array  # float64 [n, outputs]
    derived: Array = ABSENT  # float32 [n, derived features]
    scores: Array = ABSENT  # float32 [n, the stacker's weights, outputs]
    forecasts: Array | None = None  # float64 [n, predictors, outputs]: what the floor has mixed. NaN if not asked
    stood_in: Array | None = None  # float32 [n]: 1 where imputed scores stood in for disabled parts
    forward: PassRows | None = field(default=None, init=False)  # kept when cut or joined, but no part of the state

    # From the correction.
    signals: Array | None = None  # float32 [n, signals, outputs]: what it knew
    corrected: Array | None = None  # [n, outputs]: the predictions with it

    # What was published beside the prediction.
    flagged: Array | None = None  # float32 [n]: the decision
    bounds: Array | None = None  # float64 [n, values]: how its quantiles were made

    relabelled: Array | None = None  # float64 [n, 2]: the earlier and the latest label, in a row that corrects one

    # float32 [n], if the rows are an importance sample: a row's weight times this is its weight in a uniform sample
    # within that, and 0 for a row that is not in it.
    uniform_factors: Array | None = None

    # Only among the recent scores.
    uncorrected: Array | None = None  # after `as_answered`, what `predictions` were
    source_keys: Array | None = None  # float64 [n]: which event it is
    undone: Array | None = None  # float32 [n]: 1 if a rollback or a new unit has voided its label
    inherited: Array | None = None  # float32 [n]: 1 for a row of a table, or of the model that was rolled back to

    def __getitem__(self, index: slice | Array) -> Self:
        taken = super().__getitem__(index)
        if self.forward and taken is not self:
            taken.forward = self.forward.cut(index)
        return taken

    @classmethod
    def join(cls, pieces: Sequence[Any]) -> Self:
        """A piece that lacks a field of another's gets NaN for it. So does one whose bounds have an earlier width."""
        if len(pieces) == 1:
            return pieces[0]
        states = [piece.state() for piece in pieces]
        latest: State = {}
        for state in states:
            latest.update(state)
        joined = {}
        for name, like in latest.items():
            try:
                joined[name] = np.concatenate([state[name] for state in states])
            except (KeyError, ValueError):
                arrays = [_or_blank(state.get(name), like, len(state["numbers"])) for state in states]
                joined[name] = np.concatenate(arrays)
        logged = cls._from_checked(joined)
        logged.forward = PassRows.join([piece.forward for piece in pieces])
        return logged

    def with_labels_of(self, rows: Rows) -> Self:
        """These predictions, with their forward pass, for `rows`, which have the same features and also labels."""
        labelled = self.replace(**rows.state())
        labelled.forward = self.forward
        return labelled

    def without_forward(self) -> Self:
        """These rows without the forward pass, which takes far more memory than they do."""
        return self.replace()

    def without_correction(self) -> Self:
        """These rows without what the correction made of their prediction, so that they can be predicted again."""
        return self.replace(signals=None, corrected=None)

    def uniform_sample(self) -> tuple[Self, Array | slice]:
        """The rows that are a uniform sample of the stream, as scores and checks need them, and their places."""
        if self.uniform_factors is None:
            return self, slice(None)
        factors = np.nan_to_num(self.uniform_factors, nan=1.0)
        places = np.flatnonzero(factors)
        return self.replace(weights=self.weights * factors, uniform_factors=None)[places], places

    def as_answered(self) -> Self:
        """These rows with the `predictions` that were given out, to be scored: the corrected ones, or a choice's."""
        predictions = self.predictions
        if self.corrected is not None:
            predictions = np.where(np.isnan(self.corrected), predictions, self.corrected)
        if self.choices is not None:
            when_chosen = self.choices[:, [PREDICTION]]
            predictions = np.where(np.isnan(when_chosen), predictions, when_chosen)
        return self.replace(
            predictions=predictions,
            uncorrected=self.predictions,
            signals=None,
            corrected=None,
            forecasts=None,
            stood_in=None,
            flagged=None,
            bounds=None,
        )


def _or_blank(array: Array | None, like: Array, rows: int) -> Array:
    """`array` if its rows have the shape of those of `like`, and else that many rows of NaN."""
    if array is not None and array.shape[1:] == like.shape[1:]:
        return array
    return np.full((rows, *like.shape[1:]), np.nan, like.dtype)
