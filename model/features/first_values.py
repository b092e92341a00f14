"""Gathers the first values of added columns, by which their buckets and scales are set."""

from collections.abc import Iterator

import numpy as np

from ..arrays import Array, State
from ..column_map import ADDED, destinations

_FITS_AT = np.array([64, 512, 4096])  # values: roughly at first, and at last for good


class FirstValues:
    def __init__(self, state: State) -> None:
        self.state = state  # empty once every column has had enough

    def with_columns(self, sources: Array) -> State:
        """It goes on for the columns that stay, and begins for the added ones."""
        added = np.flatnonzero(sources == ADDED)
        state = {"columns": added, "counts": 0 * added, "values": np.zeros((len(added), _FITS_AT[-1]), np.float32)}
        if self.state:
            moved = self.state | {"columns": destinations(sources, self.state["columns"])}
            state = {name: np.concatenate([moved[name][moved["columns"] >= 0], own]) for name, own in state.items()}
        return state if len(state["columns"]) else {}

    def add(self, matrix: Array) -> Iterator[tuple[int, Array]]:
        """Each column that is due to be fitted, with its values."""
        if not (state := self.state):
            return
        for place, (column, before) in enumerate(zip(state["columns"].tolist(), state["counts"].tolist(), strict=True)):
            new = matrix[~np.isnan(matrix[:, column]), column][: _FITS_AT[-1] - before]
            state["counts"][place] = count = before + len(new)
            state["values"][place, before:count] = new
            if ((before < _FITS_AT) & (count >= _FITS_AT)).any():
                yield column, state["values"][place, :count]
        if (state["counts"] == _FITS_AT[-1]).all():
            self.state = {}
