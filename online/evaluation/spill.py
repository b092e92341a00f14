"""Decodes a whole table, in time order. The arrays of a long one are written to temporary files, and mapped."""

import tempfile
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np
import polars as pl

from ...bootstrap.examination import Examined
from ...bootstrap.tables.table import Table
from ...model.arrays import Array, State, without
from ...model.data.schema import Rows
from ...model.errors import DeepGBMError


class Decoded(NamedTuple):
    table: Table  # of a long one, only the id column
    rows: Rows
    event_times: Array | None  # in seconds. These two are there only if the labels come late
    label_times: Array | None

    @property
    def row_times(self) -> Array | None:
        """When each row happened, if the table says so at all."""
        return self.rows.times if self.event_times is None else self.event_times


def decoded(examined: Examined) -> Decoded:
    """The whole table. If memory does not hold it, it is decoded piece by piece onto the disk."""
    survey = examined.survey
    if survey.is_whole:
        table = next(survey.in_time_order())
        return Decoded(table, *examined.decode(table))
    spilled = _SpilledArrays()
    id_pieces = []
    try:
        for piece in survey.in_time_order():
            rows, event_times, label_times = examined.decode(piece)
            spilled.append(rows.state())
            if event_times is not None and label_times is not None:
                spilled.append({"event_times": event_times, "label_times": label_times})
            id_columns = [piece.column(examined.id_column)] if examined.id_column else []
            id_pieces.append(replace(piece, frame=pl.DataFrame(id_columns)))
    except OSError as error:
        raise DeepGBMError(f"cannot keep the table's rows in {tempfile.gettempdir()}: {error.strerror}") from None
    arrays = spilled.mapped(survey.rows)
    rows = Rows(**without(arrays, "event_times", "label_times"))
    return Decoded(Table.join(id_pieces), rows, arrays.get("event_times"), arrays.get("label_times"))


class _SpilledArrays:
    """Named arrays that grow by rows, each in a temporary file."""

    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}
        self._latest: State = {}  # for each array's type, and the shape of its rows

    def append(self, arrays: State) -> None:
        """Write further rows of each of `arrays` to its file."""
        for name, array in arrays.items():
            if name not in self._files:
                self._files[name] = tempfile.TemporaryFile()  # noqa: SIM115 - `mapped` closes it
            self._files[name].write(array.tobytes())
            self._files[name].flush()  # so that a full disk shows now
        self._latest |= arrays

    def mapped(self, row_count: int) -> State:
        """Map each file to memory as one array of that many rows, and close it."""
        arrays = {}
        for name, like in self._latest.items():
            shape = (row_count, *like.shape[1:])
            with self._files[name] as file:
                if all(shape):
                    arrays[name] = np.asarray(np.memmap(file, like.dtype, "r+", shape=shape))
                else:  # an empty file cannot be mapped
                    arrays[name] = np.empty(shape, like.dtype)
        return arrays
