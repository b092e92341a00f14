"""Predictions for a table from a saved version."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from ..bootstrap.settings import TableSettings
from ..bootstrap.tables.source import TableReader, TableSource, read_table
from ..bootstrap.tables.survey import Clock, Survey
from ..bootstrap.tables.table import Table
from ..bootstrap.unused import refuse_unused_by_table
from ..learner.policy.quantiles import Quantiles
from ..learner.policy.reasons import Explainer, scores_of
from ..learner.settings import QuantileSettings
from ..learner.stage import Arrival
from ..model.arrays import Array, section
from ..model.data.names import UnknownKeys
from ..model.data.schema import Rows, Schema
from ..model.features.entities import entity_features_of
from ..model.given import Given
from ..model.model import Model
from ..store.directory import VersionStore
from ..store.models import model_of
from .session import Session


class Predictor:
    """A version of the model in `directory`, by default the latest readable one. It does not learn."""

    def __init__(self, directory: str | os.PathLike[str], version: int | None = None) -> None:
        store = VersionStore(directory)
        saved = store.latest_model() if version is None else store.read_model(version).version
        self.version = saved.header.version
        model = model_of(saved).for_serving()
        self._entities, self._unknown = (
            entity_features_of(model.schema, section(saved.arrays, "entities")),
            UnknownKeys(model.schema.columns),
        )
        self._store, self._session = store, Session(model, self.version, self._entities)
        self._levels: tuple[float, ...] = ()
        self._quantiles: dict[tuple[float, ...], Quantiles] = {}  # for the levels that were last asked for

    def predict(
        self, table: TableSource, *, explain: bool = False, quantiles: Sequence[float] = (), **settings: Any
    ) -> pl.DataFrame:
        """One row for each of `table`'s, in its order. `settings` are `separator` and the like.

        The column `prediction` is the positive class's probability, the value, or the class's name. A
        multiclass model adds `probability_<class>`, and a model with an id column adds that first.
        A model with entities counts the rows in time order, as if they came after the version's events.

        `explain` adds `base` and `contribution_<column>`, which add up to the log odds, the value or its logarithm.
        `quantiles`, such as `[0.1, 0.9]`, adds the columns `quantile_0.1` and `quantile_0.9` to a regression's.
        """
        given = Given(settings)
        given.refuse(["memory_rows"], "is for `deepgbm predict`, as this holds the whole table; leave it out")
        refuse_unused_by_table(given, table)
        self._ask_for(QuantileSettings.parse({"quantiles": quantiles}).quantiles)
        return self._predict(read_table(table, TableSettings.parse(settings), self._session.schema.columns), explain)

    def _ask_for(self, levels: tuple[float, ...]) -> None:
        if levels and levels not in self._quantiles:
            self._quantiles = {levels: Quantiles(levels, self._session.model, self._store.read(self.version))}
        self._levels = levels

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._session.schema)

    def _predict(self, table: Table, explain: bool) -> pl.DataFrame:
        schema = self._session.schema
        read = schema.columns.union(*schema.former_names.values())
        if table.sparse:  # in any other table, a misspelt column is a missing one, which is an error
            self._unknown.note([name for name in table.frame.columns if name not in read])
        rows = self._session.observe(table.rows(schema, labelled=False), Arrival.QUESTION)
        return self._frame(table, self._figures(rows, explain), explain)

    def _figures(self, rows: Rows, explain: bool) -> Array:
        """[n, outputs], then the quantiles, and with `explain` each column's contribution."""
        model, predictions = self._session.model, self._session.answer_all(rows, Arrival.QUESTION)[0]
        figures = [predictions]
        if self._levels:
            figures.append(self._quantiles[self._levels].around(model, rows, predictions))
        if explain:
            figures.append(self._explainer.contributions(model, rows, predictions))
        return np.hstack(figures)

    def _frame(self, table: Table, figures: Array, explain: bool) -> pl.DataFrame:
        model = self._session.model
        predictions, bounds, amounts = np.hsplit(figures, model.task.outputs + np.array([0, len(self._levels)]))
        frame = prediction_frame(model.schema, table, predictions, dict(zip(self._levels, bounds.T, strict=True)))
        return frame.hstack(contribution_frame(self._explainer, model, amounts, predictions)) if explain else frame


def session_of(predictor: Predictor) -> Session:
    return predictor._session


def schema_of(predictor: Predictor) -> Schema:
    return predictor._session.schema


def predictions_of(predictor: Predictor, table: Table) -> Array:
    return predictor._session.predict(table.rows(schema_of(predictor), labelled=False))


def predict_pieces(
    predictor: Predictor,
    table: TableSource,
    settings: TableSettings,
    explain: bool = False,
    levels: tuple[float, ...] = (),
) -> Iterator[pl.DataFrame]:
    """As `predict`, in bounded memory. It uses `predictor` up."""
    session, entities, schema = predictor._session, predictor._entities, predictor._session.schema
    predictor._ask_for(levels)
    source = TableReader(table, settings, schema.columns)
    clock = Clock(schema.time, "the model", schema.time_format or "seconds") if entities and schema.time else None
    if (survey := Survey.of(source, clock)).is_whole:
        yield predictor._predict(survey.sample, explain)
    elif not entities:
        yield from (predictor._predict(piece, explain) for piece in survey.in_time_order())
    else:
        with tempfile.TemporaryFile() as file:
            width = session.model.task.outputs + len(levels) + (len(predictor._explainer.columns) if explain else 0)
            figures = np.memmap(file, np.float64, "w+", shape=(survey.rows, width))
            for piece in survey.in_time_order():
                rows = session.observe(piece.rows(schema, labelled=False), Arrival.EVENT)
                figures[piece.places] = predictor._figures(rows, explain)
            for piece in source.pieces():
                yield predictor._frame(piece.with_all_of(survey.sample), np.asarray(figures[piece.places]), explain)


def contribution_frame(explainer: Explainer, model: Model, amounts: Array, predictions: Array) -> pl.DataFrame:
    """`amounts` are the explainer's contributions."""
    base = scores_of(model, predictions, predictions.argmax(axis=1)) - amounts.sum(axis=1)
    by_column = zip(explainer.columns, amounts.T, strict=True)
    return pl.DataFrame({"base": base} | {f"contribution_{name}": own for name, own in by_column})


def prediction_frame(
    schema: Schema, table: Table, predictions: Array, quantiles: Mapping[Any, Array] | None = None
) -> pl.DataFrame:
    """`quantiles` are by their levels."""
    columns: dict[str, Any] = {}
    if schema.id in table.frame.columns:
        columns[schema.id] = table.frame.get_column(schema.id)
    if schema.task != "multiclass":
        bounds = {f"quantile_{level}": own for level, own in (quantiles or {}).items()}
        return pl.DataFrame(columns | {"prediction": predictions[:, 0]} | bounds)
    columns["prediction"] = np.array(schema.classes)[predictions.argmax(axis=1)]
    return pl.DataFrame(columns | {f"probability_{c}": p for c, p in zip(schema.classes, predictions.T, strict=True)})
