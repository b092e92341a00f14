"""Predictions for a table from a saved version: `Predictor`, and what the commands need of one.

A row's figures are its predictions, then its quantiles, and then each column's contribution, side by side in one array.

A version is a saved state of the model. The session takes rows through it. A row is observed when the feature operators
have added their features, such as counts of a customer's past: an event then stays counted, and a question does not.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ..bootstrap.settings import RelatedTables, TableSettings
from ..bootstrap.tables.source import TableReader, TableSource, read_table
from ..bootstrap.tables.survey import Clock, Survey
from ..bootstrap.tables.table import Table
from ..bootstrap.unused import refuse_unused_by_table
from ..learner.answer import Arrival
from ..learner.policy.quantiles import by_level
from ..learner.policy.reasons import Explainer, scores_of
from ..learner.settings import PolicySettings, QuantileSettings
from ..learner.stages import restore_operators
from ..model.arrays import Array
from ..model.data.names import UnknownKeys
from ..model.data.schema import Rows, Schema
from ..model.given import Given
from ..model.model import Model
from ..model.threads import one_blas_thread
from ..store.directory import VersionStore
from ..store.models import model_of
from .dictionaries import DictionaryDecoder
from .session import Session

if TYPE_CHECKING:
    from .related_tables import FreshRows

_NO_TABLES = RelatedTables()
_USUAL_READING = TableSettings()


class Predictor:
    """A version of the model in `directory`, by default the latest readable one. It does not learn."""

    def __init__(self, directory: str | os.PathLike[str], version: int | None = None) -> None:
        self._store = VersionStore(directory)
        saved = self._store.latest_model() if version is None else self._store.read_model(version).version
        self.version = saved.header.version
        model = model_of(saved).for_serving()
        self._operators = restore_operators(model.schema, saved.arrays)
        self._unknown = UnknownKeys(model.schema.columns)
        self._session = Session(model, self.version, self._operators)
        self._dictionaries = DictionaryDecoder(model.schema)
        self._quantile_session: Session | None = None  # for the levels that were last asked for

    def predict(
        self,
        table: TableSource,
        *,
        explain: bool = False,
        quantiles: Sequence[float] = (),
        related: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> pl.DataFrame:
        """Predict each row of `table`, in its order. `settings` are `separator` and the like.

        The column `prediction` is the positive class's probability, the value, or the class's name. A
        multiclass model adds `probability_<class>`, and a model with an id column adds that first.
        A model with entities counts the rows in time order, as if they came after the version's events.

        `explain` adds `base` and `contribution_<column>`, which add up to the log odds, the value or its logarithm.
        `quantiles`, such as `[0.1, 0.9]`, adds the columns `quantile_0.1` and `quantile_0.9` to a regression's.
        `related` has fresh rows of the related tables by name, as `{"clicks": frame}`. They count for this call only.
        """
        levels = QuantileSettings.parse({"quantiles": quantiles}).quantiles if quantiles else ()
        session = self._session_for(levels)
        has_no_options = not (related or settings)
        if has_no_options and type(table) is list and (few := self._dictionaries.decode(table, labelled=False)):
            self._unknown.note(sorted(few.unknown_keys))
            with _given(session, _NO_TABLES, _USUAL_READING) as fresh:
                return self._predict_rows(session, few.rows, few.ids, explain, fresh)
        tables = RelatedTables.parse({"related": related or {}})
        given = Given(settings | ({"related": related} if related else {}))
        given.refuse(["memory_rows"], "is for `deepgbm predict`, as this holds the whole table; leave it out")
        refuse_unused_by_table(given, table)
        reading = TableSettings.parse(settings)
        whole_table = read_table(table, reading, session.schema.columns)
        with _given(session, tables, reading) as fresh:
            return self._predict(session, whole_table, explain, fresh)

    def _session_for(self, levels: tuple[float, ...]) -> Session:
        """A session that gives the quantiles of these levels. Fitting those takes a while, so the latest is kept."""
        if not levels:
            return self._session
        if self._quantile_session is None or _levels_of(self._quantile_session) != levels:
            self._quantile_session = Session(
                self._session.model,
                self.version,
                self._operators,
                policy=PolicySettings(quantiles=levels),
                calibrate_on=self._store.read(self.version),
            )
        return self._quantile_session

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._session.schema)

    def _predict(self, session: Session, table: Table, explain: bool, fresh: "FreshRows | None") -> pl.DataFrame:
        """The frame of results for a table that is in memory. A sparse table's unknown columns get a warning."""
        schema = session.schema
        if table.sparse:  # in any other table, a misspelt column is a missing one, which is an error
            known = schema.columns.union(*schema.former_names.values())
            self._unknown.note([name for name in table.frame.columns if name not in known])
        table = table.with_present_names(schema)  # the id may be derived
        return self._predict_rows(session, table.rows(schema, labelled=False), ids_of(table, schema), explain, fresh)

    def _predict_rows(
        self, session: Session, rows: Rows, ids: pl.Series | None, explain: bool, fresh: "FreshRows | None"
    ) -> pl.DataFrame:
        if fresh:
            fresh.require_for(rows.times)
        rows = session.observe(rows, Arrival.QUESTION)
        return self._frame(session, ids, self._figures(session, rows, explain), explain)

    def _figure_count(self, session: Session, explain: bool) -> int:
        """How many figures each row has."""
        contributions = len(self._explainer.columns) if explain else 0
        return session.model.task.outputs + len(_levels_of(session)) + contributions

    def _figures(self, session: Session, rows: Rows, explain: bool) -> Array:
        """Predict observed rows. Returns their figures, [n, figures], with contributions only if `explain`."""
        if not len(rows):
            return np.zeros((0, self._figure_count(session, explain)))
        with one_blas_thread(has_products=len(rows) > 1 or explain):
            predictions, decisions = session.answer_all(rows, Arrival.QUESTION)
            figures = [predictions]
            if decisions is not None:
                figures += by_level(decisions.quantiles).values()
            if explain:
                figures.append(self._explainer.contributions(session.model, rows, predictions))
        return np.column_stack(figures)

    def _frame(self, session: Session, ids: pl.Series | None, figures: Array, explain: bool) -> pl.DataFrame:
        """The frame of results for rows with these `ids`, with a named column for each of their `figures`."""
        model = session.model
        levels = _levels_of(session)
        outputs = model.task.outputs
        predictions = figures[:, :outputs]
        quantiles = {level: figures[:, place] for place, level in enumerate(levels, outputs)}
        frame = prediction_frame(model.schema, ids, predictions, quantiles)
        if not explain:
            return frame
        contributions = figures[:, outputs + len(levels) :]
        return frame.hstack(contribution_frame(self._explainer, model, contributions, predictions))


@contextmanager
def _given(session: Session, tables: RelatedTables, settings: TableSettings) -> Iterator["FreshRows | None"]:
    """Within the block, the session's related sources have the rows of these `tables` too."""
    if not (session.related or tables.related):
        yield None
        return
    from .related_tables import FreshRows  # a model without related sources loads none of their code

    fresh = FreshRows(session.schema, session.related, is_kept=False)
    try:
        fresh.add(tables.related, settings)
        yield fresh
    finally:
        if session.related:
            session.related.drop_own()


def _levels_of(session: Session) -> tuple[float, ...]:
    """The quantile levels that the session gives."""
    return session.pipeline.context.policy.quantiles


def session_of(predictor: Predictor) -> Session:
    """The predictor's session, which is no part of its public interface."""
    return predictor._session


def schema_of(predictor: Predictor) -> Schema:
    return predictor._session.schema


def predictions_of(predictor: Predictor, table: Table) -> Array:
    """[n, outputs]: the bare predictions for a table that is in memory."""
    with one_blas_thread():
        return predictor._session.predict(table.rows(schema_of(predictor), labelled=False))


def predict_pieces(
    predictor: Predictor,
    table: TableSource,
    settings: TableSettings,
    explain: bool = False,
    levels: tuple[float, ...] = (),
    related: RelatedTables | None = None,
) -> Iterator[pl.DataFrame]:
    """Predict a table of any length in bounded memory, and yield the frames of results in the table's order.

    A long table's rows stay counted in the predictor's feature operators, so it must not be used again.
    """
    session = predictor._session_for(levels)
    schema = session.schema
    reader = TableReader(table, settings, schema.columns)
    order_matters = bool(predictor._operators)
    clock = None
    if order_matters and schema.time:
        clock = Clock(schema.time, "the model", schema.time_format or "seconds")
    survey = Survey.of(reader, clock)
    with _given(session, related or RelatedTables(), settings) as fresh:
        if survey.is_whole:
            yield predictor._predict(session, survey.sample, explain, fresh)
        elif order_matters:
            if fresh and clock:
                fresh.require_for(survey.sample.times(clock.column, clock.time_format))  # the sample has the latest row
            yield from _predict_in_time_order(predictor, session, reader, survey, explain)
        else:
            for piece in survey.in_time_order():
                yield predictor._predict(session, piece, explain, fresh)


def _predict_in_time_order(
    predictor: Predictor, session: Session, reader: TableReader, survey: Survey, explain: bool
) -> Iterator[pl.DataFrame]:
    """Predict a long table in time order into a temporary file, and then yield the results in the table's order."""
    with tempfile.TemporaryFile() as file:
        figures = np.memmap(file, np.float64, "w+", shape=(survey.rows, predictor._figure_count(session, explain)))
        for piece in survey.in_time_order():
            rows = session.observe(piece.rows(session.schema, labelled=False), Arrival.EVENT)
            figures[piece.places] = predictor._figures(session, rows, explain)
        for piece in reader.pieces():
            table = piece.with_all_of(survey.sample)
            yield predictor._frame(session, ids_of(table, session.schema), np.asarray(figures[piece.places]), explain)


def contribution_frame(explainer: Explainer, model: Model, contributions: Array, predictions: Array) -> pl.DataFrame:
    """A column for each of `contributions` [n, columns], after `base`: the rest of each prediction's score."""
    scores = scores_of(model, predictions, predictions.argmax(axis=1))
    columns = {"base": scores - contributions.sum(axis=1)}
    for name, amounts in zip(explainer.columns, contributions.T, strict=True):
        columns[f"contribution_{name}"] = amounts
    return pl.DataFrame(columns)


def ids_of(table: Table, schema: Schema) -> pl.Series | None:
    return table.frame.get_column(schema.id) if schema.id in table.frame.columns else None


def prediction_frame(
    schema: Schema, ids: pl.Series | None, predictions: Array, quantiles: Mapping[Any, Array] | None = None
) -> pl.DataFrame:
    """The frame that a user gets for `predictions` [n, outputs], after their `ids`. `quantiles` are by level."""
    columns = [] if ids is None else [ids]
    if schema.task == "multiclass":
        columns.append(pl.Series("prediction", np.array(schema.classes)[predictions.argmax(axis=1)]))
        for name, probabilities in zip(schema.classes, predictions.T, strict=True):
            columns.append(pl.Series(f"probability_{name}", probabilities))
    else:
        columns.append(pl.Series("prediction", predictions[:, 0]))
        for level, values in (quantiles or {}).items():
            columns.append(pl.Series(f"quantile_{level}", values))
    frame = columns[0].to_frame()  # in a third of the time that the constructor takes
    return frame.hstack(columns[1:]) if len(columns) > 1 else frame
