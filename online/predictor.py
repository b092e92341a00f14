"""Predictions for a table from a saved version."""

import os
from typing import Any

import numpy as np
import polars as pl

from ..bootstrap.settings import TableSettings
from ..bootstrap.tables.table import Table, TableSource
from ..model.arrays import Array, section
from ..model.data.schema import Schema
from ..model.memory import memory_of
from ..model.model import Model
from ..model.store.directory import VersionStore
from .session import Session


class Predictor:
    """A version of the model in `directory`, by default the latest readable one. It does not learn."""

    def __init__(self, directory: str | os.PathLike[str], version: int | None = None) -> None:
        store = VersionStore(directory)
        saved = store.latest_model() if version is None else store.read_model(version).version
        self.version = saved.header.version
        model = Model.of(saved).for_serving()
        self._session = Session(model, self.version, memory_of(model.schema, section(saved.arrays, "memory")))

    def predict(self, table: TableSource, **settings: Any) -> pl.DataFrame:
        """One row for each of `table`'s, in its order. `settings` are `separator` and the like.

        The column `prediction` is the positive class's probability, the value, or the class's name. A
        multiclass model adds `probability_<class>`, and a model with an id column adds that first.
        A model with keys counts the rows in time order, as if they came after the version's events.
        """
        read, schema = Table.read(table, TableSettings.parse(settings)), self._session.schema
        return prediction_frame(schema, read, self._session.predict(read.rows(schema, labelled=False)))


def prediction_frame(schema: Schema, table: Table, predictions: Array) -> pl.DataFrame:
    columns: dict[str, Any] = {}
    if schema.id in table.frame.columns:
        columns[schema.id] = table.frame.get_column(schema.id)
    if schema.task != "multiclass":
        return pl.DataFrame(columns | {"prediction": predictions[:, 0]})
    columns["prediction"] = np.array(schema.classes)[predictions.argmax(axis=1)]
    return pl.DataFrame(columns | {f"probability_{c}": p for c, p in zip(schema.classes, predictions.T, strict=True)})
