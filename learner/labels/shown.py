"""A caller may show fewer of the chosen than it was given, or show them in another order. It then reports that.

The chosen are the candidates that the model picked for a request. A slot is the position in which one is shown.
"""

from collections.abc import Callable

from ...model.arrays import Array
from ...model.data.choices import POSITION
from ...model.data.schema import Rows, Schema
from ...model.features.positions import Positions
from ...model.logged import LoggedPredictions


def in_slots(
    logged: LoggedPredictions, slots: Array, schema: Schema, predict: Callable[[Rows], LoggedPredictions]
) -> LoggedPredictions:
    """`logged`, with each row that was shown in another slot than it was chosen for predicted again, as shown there.

    `slots` has each row's reported slot, counted from 1, or NaN if there was no report. The rows keep their order.
    """
    if logged.choices is None:
        return logged
    moved = (slots > 0) & (slots != logged.choices[:, POSITION])
    if not moved.any():
        return logged
    as_shown = Positions(schema).moved(logged[moved].without_correction(), slots[moved])
    moved_last = LoggedPredictions.join([logged[~moved], predict(as_shown)])
    original_places = moved.argsort(kind="stable")
    return moved_last[original_places.argsort()]
