"""Which of a backtest's labelled rows are settled: old enough that any outcome would have been reported by now.

Among younger rows only the quick outcomes are known, such as cancellations and not stays, so they are a biased sample.
This is stricter than `Replay.settled_times`, which says when a row is known. Delays and ages are in seconds.
"""

import numpy as np

from ...learner.labels.delays import DelayModel
from ...model.arrays import Array
from ...model.data.schema import Rows, Schema
from .replay import Replay

_SETTLED_CHANCE = 0.9  # that a label would have come by a row's age. More leaves less bias, and staler rows


def settled_among(replay: Replay, known: Array, row: int) -> Array:
    """Those of the `known` rows' numbers that are settled when `row` arrives, judged by the delays seen until then."""
    assert replay.event_times is not None
    first = known[0]
    places = known - first
    ages = replay.now(row) - replay.event_times[first:row]
    delays = np.full(len(ages), np.nan)
    delays[places] = replay.label_times[known] - replay.event_times[known]
    if replay.schema.classes:
        is_settled = _chances_of_being_settled(replay.schema, replay.rows[first:row], delays, ages) >= _SETTLED_CHANCE
    else:
        is_settled = ages >= np.quantile(delays[places], _SETTLED_CHANCE)
    return known[is_settled[places]]


def _chances_of_being_settled(schema: Schema, rows: Rows, delays: Array, ages: Array) -> Array:
    """[n]: the chance that a row's slowest class would have been reported by its age. A delay is NaN until it is known.

    A class with too few labels to show its delays holds no row back.
    """
    model = DelayModel.of_table(schema, rows, delays, ages)
    chances = np.ones(len(rows))
    for label in model.known:
        chances = np.minimum(chances, model.reported_by(label, rows, ages))
    return chances
