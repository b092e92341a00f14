"""What the pipeline makes of a batch of rows: the predictions, and the decisions, reasons and quantiles beside them."""

from dataclasses import dataclass
from enum import Enum, auto

import msgspec

from ..model.arrays import Aligned, Array
from ..model.logged import LoggedPredictions
from ..model.model import Model


class Arrival(Enum):
    """Why rows come through the pipeline. It decides what they may leave behind in a stage's state."""

    CANDIDATE = auto()  # one of several that might be next, so it is not counted even for the others
    QUESTION = auto()  # it has not happened, so it counts only for the later rows of its own batch
    EVENT = auto()  # it has happened, and its label must not be read yet
    LABELLED_EVENT = auto()  # it has happened, and its label, if it has one, counts from the next row on

    @property
    def happened(self) -> bool:
        """Whether the rows are real events, which the stages may count."""
        return self not in (Arrival.CANDIDATE, Arrival.QUESTION)


class Reason(msgspec.Struct, gc=False):
    """How far one column has moved an event's score."""

    column: str
    contribution: float


@dataclass(frozen=True, eq=False)
class Decisions(Aligned):
    """What is published beside each prediction. Every array is [n]."""

    thresholds: Array  # NaN where no decision is asked for
    flagged: Array  # bool: the prediction is at or above its threshold
    reasons: Array  # of objects: a list of `Reason`, or None
    quantiles: Array  # structured, with a field for each quantile level


@dataclass
class Answer:
    """For a batch of rows, on its way through the pipeline. Each stage in turn may change it."""

    logged: LoggedPredictions  # what the live model saw and said
    arrival: Arrival
    predictions: Array  # [n, outputs], to publish
    model: Model  # whose weights give the reasons
    stand_in: tuple[Model, Array] | None = None  # another model, and bool [n]: the rows that it has predicted instead
    reasons: int | None = None  # how many for every row, in place of what the settings ask
    quantiles: Array | None = None  # structured [n], with a field for each quantile level
    decisions: Decisions | None = None
