"""What the compute budget's two measurements share: that of the parts, and that of the refits.

Each gathers `LeaveOneOut` statistics over labelled events, which say how much of the loss some scores save.
"""

import numpy as np

from ...model.arrays import Array
from ...model.correction.signals import OF_THE_BASE, SIGNALS
from ...model.floor import MODEL
from ...model.logged import LoggedPredictions
from ...model.model import Model
from .importance import LeaveOneOut

LEAST_GAIN = 0.004  # the share of the loss that work must save to be done. A higher one saves CPU and adds loss
EVALUATION_EVENTS = 4096  # in one evaluation. More give a surer verdict, and a later one
_EVALUATION_NATS = 1000.0  # of summed loss in one evaluation too, since a rare class has little loss to judge by
_LONGEST_EVALUATION_EVENTS = 131_072  # so that a verdict comes however rare the class is
# The correction's signals, less those that hold the model's own score and so would leak an ablated part.
MEASURED_SIGNALS = [signal for signal in range(SIGNALS) if signal not in OF_THE_BASE]


def is_decisive(statistics: LeaveOneOut, model: Model, evaluations: int = 1) -> bool:
    """Whether `statistics` cover enough events, and enough loss, to count as that many evaluations."""
    if statistics.events < EVALUATION_EVENTS * evaluations:
        return False
    if model.task.loss.free_variance:  # such a loss has no natural unit, so only the events count
        return True
    return statistics.loss >= _EVALUATION_NATS * evaluations or statistics.events >= _LONGEST_EVALUATION_EVENTS


def published_scores(model: Model, batch: LoggedPredictions) -> tuple[Array, Array]:
    """The scores behind the model's own predictions of the batch, and those in the unit of the targets.

    They are [n, scores, outputs] and [n, outputs]. If all were corrected, the correction's signals are the last scores.
    """
    if batch.signals is None or batch.corrected is None or np.isnan(batch.corrected).any():
        scores = batch.scores
        predictions = batch.predictions
    else:
        scores = np.concatenate([batch.scores, batch.signals[:, MEASURED_SIGNALS]], axis=1)
        predictions = batch.corrected
    if batch.forecasts is not None:  # then those were the floor's mixture
        predictions = np.where(np.isnan(batch.forecasts[:, MODEL]), predictions, batch.forecasts[:, MODEL])
    return scores, model.task.scaled(predictions, batch)
