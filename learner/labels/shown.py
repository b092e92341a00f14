"""A caller may show fewer of the chosen than it was given, or show them in another order. It then reports that."""

from collections.abc import Callable

from ...model.arrays import Array
from ...model.data.choices import POSITION
from ...model.data.schema import Rows, Schema
from ...model.features.positions import Positions
from ...model.logged import LoggedPredictions


def in_slots(
    logged: LoggedPredictions, slots: Array, schema: Schema, predict: Callable[[Rows], LoggedPredictions]
) -> LoggedPredictions:
    """Those with a reported slot other than their own are predicted again, as shown there."""
    if logged.choices is None or not (moved := (slots > 0) & (slots != logged.choices[:, POSITION])).any():
        return logged
    rows = logged[moved].without_correction()
    pieces = [logged[~moved], predict(Positions(schema).moved(rows, slots[moved]))]
    return LoggedPredictions.join(pieces)[moved.argsort(kind="stable").argsort()]
