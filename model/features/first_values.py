"""Gathers the first values of added columns, by which their buckets and scales are set.

A column that is added to a running model was not in the bootstrap's table, so nothing is known of its range.
The state has, for each such column: its place in `columns`, how many values it has had in `counts`, and the `values`.
"""

from collections.abc import Iterator

import numpy as np

from ..arrays import Array, State
from ..axes import NOWHERE, Axes, Names

# A column is fitted when it has had this many values: soon and roughly at first, and at last for good.
_FITS_AT = np.array([64, 512, 4096])
_MOST_VALUES = int(_FITS_AT[-1])


class FirstValues:
    def __init__(self, state: State) -> None:
        self.state = state  # empty once every column has had enough

    @staticmethod
    def axes(columns: Names) -> dict[str, Axes]:
        return {"columns": Axes("gathered columns", places_in=columns)}

    def adapt(self, added: Array) -> None:
        """Stop gathering for the columns that were dropped, and begin for those at the places `added`."""
        state = {
            "columns": added,
            "counts": np.zeros_like(added),
            "values": np.zeros((len(added), _MOST_VALUES), np.float32),
        }
        if self.state:
            stays = self.state["columns"] != NOWHERE
            state = {name: np.concatenate([self.state[name][stays], array]) for name, array in state.items()}
        self.state = state if len(state["columns"]) else {}

    def add(self, matrix: Array) -> Iterator[tuple[int, Array]]:
        """Gather values from `matrix` [n, all columns]. Yields each column that is due for a fit, with its values."""
        state = self.state
        if not state:
            return
        for place, column in enumerate(state["columns"].tolist()):
            before = int(state["counts"][place])
            present = matrix[~np.isnan(matrix[:, column]), column]
            after = min(before + len(present), _MOST_VALUES)
            state["values"][place, before:after] = present[: after - before]
            state["counts"][place] = after
            if ((before < _FITS_AT) & (after >= _FITS_AT)).any():
                yield column, state["values"][place, :after]
        if (state["counts"] == _MOST_VALUES).all():
            self.state = {}
