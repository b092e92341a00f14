"""A table's decoded rows, in time order. Those of a long one are mapped from the temporary folder."""

import tempfile
from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl

from ...bootstrap.examination import Examined
from ...bootstrap.tables.table import Table
from ...model.arrays import Array, without
from ...model.data.schema import Rows
from ...model.errors import DeepGBMError


def decoded(examined: Examined) -> tuple[Table, Rows, Array | None, Array | None]:
    """As `Examined.decode`, for the whole table."""
    survey, id_column = examined.survey, examined.id_column
    if survey.is_whole:
        return (table := next(survey.in_time_order())), *examined.decode(table)
    files, last, ids = defaultdict(tempfile.TemporaryFile), {}, []
    try:
        for piece in survey.in_time_order():
            rows, events, known = examined.decode(piece)
            last = rows.state() | ({} if events is None or known is None else {"events": events, "known": known})
            for name, array in last.items():
                files[name].write(array.tobytes())
                files[name].flush()
            ids.append(replace(piece, frame=pl.DataFrame([piece.column(id_column)] if id_column else [])))
    except OSError as error:
        raise DeepGBMError(f"cannot keep the table's rows in {tempfile.gettempdir()}: {error.strerror}") from None
    arrays = {}
    for name, like in last.items():
        with files[name] as file:
            shape = survey.rows, *like.shape[1:]
            arrays[name] = (
                np.asarray(np.memmap(file, like.dtype, "r+", shape=shape))
                if all(shape)
                else np.empty(shape, like.dtype)
            )
    return Table.join(ids), Rows(**without(arrays, "events", "known")), arrays.get("events"), arrays.get("known")
