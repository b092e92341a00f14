"""The learner, for a notebook: `OnlineModel` drives a `LearningSession` with tables instead of a topic.

It writes the model directory only when it is saved, and only if no learner or other writer has done so meanwhile.
"""

import os
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from ..bootstrap.settings import RelatedTables, TableSettings
from ..bootstrap.tables.objects import raw_values
from ..bootstrap.tables.order import infer_order
from ..bootstrap.tables.pandas_frames import like
from ..bootstrap.tables.source import as_table, read_table
from ..bootstrap.tables.table import Table
from ..learner.answer import Arrival
from ..learner.monitoring.unknown_keys import SAMPLED
from ..learner.policy.quantiles import by_level
from ..learner.policy.reasons import Explainer
from ..learner.settings import ChoiceSettings, PolicySettings, QuantileSettings
from ..learner.sources import Sources
from ..model.arrays import Array, nest, section
from ..model.data import columns
from ..model.data.column_change import dropped_and_added, renamed
from ..model.data.python_values import json_value
from ..model.data.schema import Rows
from ..model.errors import DeepGBMError, VersionTakenError
from ..model.features import encoders_of
from ..model.given import Given
from ..model.logged import LoggedPredictions
from ..model.settings import OnlineSettings, Settings
from ..model.threads import one_blas_thread
from ..store.directory import VersionStore
from ..store.fencing import try_to_claim
from ..store.lease import Lease
from ..store.requests import new_request
from ..store.version import Progress, Version
from .chooser import Chooser
from .column_request import column_change
from .dictionaries import MOST_ROWS, DictionaryDecoder, texts_of
from .learning_session import LearningOptions
from .predictor import contribution_frame, ids_of, prediction_frame
from .records.events import EventDecoder
from .requests import submit
from .resume import open_session

if TYPE_CHECKING:
    from .related_tables import FreshRows

_LEASE_SECONDS = 10.0  # a notebook that dies while it saves keeps a learner out for this long
_LONGEST_BLOCK_ROWS = 65_536  # that are given to the session at once, which bounds the working memory
_SECTIONS_FOR_RUN = "awaited", "early", "policy"  # of a version: only `run` uses them, so they are saved unchanged
UnknownValues = dict[str, list[Any]]  # by the name of a column that the model lacks, its values in some rows


class _Predicted(NamedTuple):
    rows: Rows  # as they were decoded
    logged: LoggedPredictions | None  # None if feature operators have added to them, and must do so again to learn


class OnlineModel:
    """The latest version in `directory`, learning as `deepgbm run` does. `settings` are its online ones, and
    `quantiles`, such as `[0.1, 0.9]`, which it then adds to each prediction and keeps calibrated.

    Rows are a pandas or polars frame, a list of dictionaries, one dictionary, or a file's path. Results are pandas
    frames for pandas, and else polars frames, with the columns that `Predictor.predict` gives.

    >>> from deepgbm.bootstrap import bootstrap
    >>> offers = [{"price": n % 50, "bought": n % 50 < 20} for n in range(1000)]
    >>> report = bootstrap(offers, label="bought", out="offers-model")
    >>> model = OnlineModel("offers-model")
    >>> model.predict({"price": 30})["prediction"][0] < 0.5
    True
    >>> predicted = model.learn([{"price": n % 50, "bought": n % 50 < 40} for n in range(3000)])
    >>> model.predict({"price": 30})["prediction"][0] > 0.5
    True
    >>> model.save()
    2
    """

    def __init__(self, directory: str | os.PathLike[str], **settings: Any) -> None:
        Settings.refuse_unknown(settings, OnlineSettings, QuantileSettings)
        self._store = VersionStore(directory)
        self._settings = settings
        self._open()
        self._session.model.settings.refuse_unused(Given(settings))

    def _open(self) -> None:
        """Start a new session from the directory's latest version."""
        self._newest = self._store.numbers()[-1]  # it may be damaged, and so not the one that is read
        saved = self._store.latest()
        self._header = saved.header
        self._kept_for_run = nest(**{name: section(saved.arrays, name) for name in _SECTIONS_FOR_RUN})
        changes = OnlineSettings.among(self._settings)
        options = LearningOptions(changes=changes, policy=PolicySettings.among(self._settings))
        self._session = open_session(self._store, saved, options)
        self._dictionaries = DictionaryDecoder(self._session.schema)
        self._rows_taken = 0  # by `learn`
        self._rows_saved = 0
        self._has_unsaved_related = False
        self._fresh_rows = self._fresh() if self._session.related else None
        self._predicted: _Predicted | None = None  # by the latest `predict`, until the next `learn`
        self._feature_fields = [encoder.array for encoder in encoders_of(self._session.schema)]
        if self._session.schema.exposure:
            self._feature_fields.append("exposures")
        self._explainer: Explainer | None = None
        self._request_decoder: EventDecoder | None = None
        self._chooser: tuple[ChoiceSettings, Chooser] | None = None  # the latest, with its settings

    @property
    def version(self) -> int:
        """The version that was loaded or last saved."""
        return self._header.version

    def _fresh(self) -> "FreshRows":
        from .related_tables import FreshRows  # a model without related sources loads none of their code

        return FreshRows(self._session.schema, self._session.related, is_kept=True)

    def add_related(self, related: Mapping[str, Any]) -> None:
        """Take fresh rows of the related tables, by name: `{"clicks": frame}`. `save` keeps them.

        An event sees only those from before its own time, so they may be given well ahead.
        """
        fresh = self._fresh_rows or self._fresh()
        fresh.add(RelatedTables.parse({"related": related}).related, TableSettings())
        self._has_unsaved_related = True

    def _require_related(self, rows: Rows) -> None:
        """Refuse rows if a related table that the model needs for them was never given."""
        if self._fresh_rows:
            self._fresh_rows.require_for(rows.times)

    def predict(self, rows: Any, *, explain: bool = False) -> Any:
        """Predict without learning. `explain` adds `base` and `contribution_<column>`."""
        session = self._session
        if few := self._dictionaries.decode(rows, labelled=False):
            decoded = few.rows
            ids = few.ids
        else:
            table = self._table(rows)
            decoded = table.rows(session.schema, labelled=False)
            ids = ids_of(table, session.schema)
        self._require_related(decoded)
        with one_blas_thread(has_products=len(decoded) > 1 or explain):
            observed = session.observe(decoded, Arrival.QUESTION)
            answer = session.answer(observed, Arrival.QUESTION)
            self._predicted = _Predicted(decoded, answer.logged if observed is decoded else None)
            frame = prediction_frame(session.schema, ids, answer.predictions, by_level(answer.quantiles))
            if explain:
                self._explainer = self._explainer or Explainer(session.schema)
                amounts = self._explainer.contributions(answer.model, answer.logged, answer.predictions)
                frame = frame.hstack(contribution_frame(self._explainer, answer.model, amounts, answer.predictions))
        return like(rows, frame)

    def choose(
        self,
        requests: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        top: int = 1,
        value: str | None = None,
        *,
        explore: float = 1.0,
        explain: int = 0,
        holdout: float | None = None,
        holdout_by: str | None = None,
    ) -> Any:
        """The answer of POST /choose to a request, or a list of them for a list. It learns and counts nothing.

        Give `learn` the rows that were then shown: each request's fields, a candidate's, the position and the label.
        """
        values = {"top": top, "value": value, "explore": explore, "holdout_by": holdout_by}
        if holdout is not None:
            values["holdout"] = holdout
        settings = ChoiceSettings.parse(values)
        reasons = PolicySettings.parse({"explain": int(explain)}).explain
        chooser = self._chooser_with(settings)
        with one_blas_thread():
            if not isinstance(requests, Sequence):
                return self._choose_one(chooser, requests, reasons, error_prefix="")
            return [
                self._choose_one(chooser, fields, reasons, error_prefix=f"request {place}: ")
                for place, fields in enumerate(requests)
            ]

    def _chooser_with(self, settings: ChoiceSettings) -> Chooser:
        """A chooser with these settings. The latest is kept, since making one compiles its expression."""
        if self._chooser is None or self._chooser[0] != settings:
            self._chooser = settings, Chooser(self._session.schema, settings, self._decoder().used)
        return self._chooser[1]

    def _decoder(self) -> EventDecoder:
        """It flattens a request, and adds the model's derived columns."""
        if not self._request_decoder:
            self._request_decoder = EventDecoder(self._session.schema)
        return self._request_decoder

    def _choose_one(self, chooser: Chooser, fields: Any, reasons: int, error_prefix: str) -> Any:
        """The answer to one request, as plain dictionaries and lists. A bad request raises `DeepGBMError`."""
        if not isinstance(fields, Mapping):
            raise DeepGBMError(f"{error_prefix}it is not a dictionary")
        try:
            request = chooser.decode(self._decoder().shaped(json_value(fields)))
            return msgspec.to_builtins(chooser.choose(self._session, request, reasons).answer)
        except ValueError as error:
            raise DeepGBMError(f"{error_prefix}{error}") from None

    def learn(self, rows: Any) -> Any:
        """Learn the labelled rows, and return what each row was predicted to be before its label counted.

        They are taken one by one, in time order, as in a backtest with `block=1`. Rows that have just been
        through `predict` together are learned as one block instead, as a backtest learns its blocks.
        """
        schema = self._session.schema
        if few := self._dictionaries.decode(rows, labelled=True):
            order = np.zeros(1, int)
            if len(few.rows) > 1:
                times = texts_of(few.dictionaries, schema.time or "")
                order = columns.times(times, "", schema.time_format, {}).argsort(kind="stable")
            unknown = {key: texts_of(few.dictionaries, key) for key in few.unknown_keys}

            def unknown_values(places: Array) -> UnknownValues:
                return {key: [texts[place] for place in places] for key, texts in unknown.items()}

            return self._learn(few.rows, few.ids, order, unknown_values)
        table = self._table(rows)
        table.require(schema.label)
        if not len(table):
            return self.predict(rows)
        decoded = table.rows(schema, labelled=True)
        order = self._learning_order(table, self._were_predicted(decoded))
        return like(rows, self._learn(decoded, ids_of(table, schema), order, partial(self._unknown_in, table)))

    def _learn(
        self, rows: Rows, ids: pl.Series | None, order: Array, unknown_values: Callable[[Array], UnknownValues]
    ) -> pl.DataFrame:
        """Learn decoded rows in this `order`. `unknown_values` gives those of the rows at some places."""
        session = self._session
        self._require_related(rows)
        count = len(rows)
        predicted = self._predicted if self._were_predicted(rows) else None
        self._predicted = None
        take = session.take_block if predicted and count > 1 else session.take_rows
        goes_as_it_is = count == 1 or (count <= _LONGEST_BLOCK_ROWS and bool((np.diff(order) == 1).all()))
        if predicted and predicted.logged and goes_as_it_is:
            rows = predicted.logged.with_labels_of(rows)
        predictions = np.empty((count, session.model.task.outputs))
        with one_blas_thread(has_products=count > 1 or session.labels_until_update == 1):
            for start in range(0, count, _LONGEST_BLOCK_ROWS):
                places = order[start : start + _LONGEST_BLOCK_ROWS]
                piece = rows if goes_as_it_is else rows[places]
                sources = Sources(np.full(len(places), -1), self._rows_taken + places)  # in no topic
                self._note_unknown(unknown_values(places[:SAMPLED]), piece, sources)
                predictions[places] = take(piece, sources)
            if count > 1:  # single rows gather into mini-batches
                session.flush()
        self._rows_taken += count
        decisions = session.collect_decisions()
        quantiles = None if decisions is None else decisions.quantiles[order.argsort()]
        return prediction_frame(session.schema, ids, predictions, by_level(quantiles))

    def _learning_order(self, table: Table, as_block: bool) -> Array:
        """The places of the table's rows, in the order in which to learn them: by time, if the model has a time.

        Without one, a table that is learned row by row is put in order as the bootstrap would, if it is long enough.
        """
        schema = self._session.schema
        if schema.time in table.frame.columns:
            return np.argsort(table.times(schema.time, schema.time_format), kind="stable")
        if not schema.time and not as_block and len(table) > MOST_ROWS:
            reordering, _ = infer_order(table, schema, len(table), lambda: [table])
            if reordering:
                return reordering.keys(table).argsort()
        return np.arange(len(table))

    def save(self, directory: str | os.PathLike[str] | None = None) -> int:
        """Write the next version, and return its number. It refuses if anyone else writes the model, or has since.

        Given another `directory`, it writes version 1 of a new model there, with no place in any topic.
        """
        with one_blas_thread():
            self._session.flush()
        if directory is not None:
            return self._save_copy(VersionStore(directory))
        store = self._store
        lease = Lease(self._store, _LEASE_SECONDS)
        way_out = "`save(another_directory)` keeps what was learned here"

        def next_version(number: int) -> Version:
            """All that was learned, as version `number`. It refuses if another writer has made one meanwhile."""
            if number != self._newest + 1:
                raise VersionTakenError(f"another writer has made version {number - 1} in {store.directory}; {way_out}")
            saved = self._session.save(self._header, number, "python")
            return Version(saved.header, saved.arrays | self._kept_for_run, saved.logs)

        def write(version: Version) -> None:
            self._session.note_written(version, store.write(version))

        try:
            written = try_to_claim(store, lease, next_version, write) if lease.becomes_free() else None
        finally:
            lease.release()
        if not written:
            raise VersionTakenError(f"a learner is writing {store.directory}; {way_out}")
        self._header = written.header
        self._newest = written.header.version
        self._rows_saved = self._rows_taken
        self._has_unsaved_related = False
        return self.version

    def change_columns(
        self,
        add: Iterable[str] = (),
        rename: Mapping[str, str] | None = None,
        drop: Iterable[str] = (),
        related: Mapping[str, Any] | None = None,
        related_key: Mapping[str, Any] | None = None,
    ) -> int:
        """Do what `deepgbm columns` does: `add=["coupon:categorical"], rename={"price": "amount"}, drop=["fax"]`.

        `related` and `related_key` add related tables, and are as for `bootstrap`.
        What was learned here is saved first. Returns the number of the new version, with which this model goes on.
        """
        schema = self._session.schema
        session = self._session
        tables = {"related": related or {}, "related_key": related_key or {}}
        renames = (rename or {}).items()
        change = column_change(_listed(add), renames, _listed(drop), tables, session.model, session.progress)
        dropped_and_added(renamed(schema, change), change, 1)  # a trial, so that a refusal saves nothing
        if self._rows_taken > self._rows_saved or self._has_unsaved_related:
            self.save()
        if submit(self._store, new_request("columns"), change).reason == "refused":
            raise DeepGBMError("the learner refused the change; its log says why")
        self._open()
        return self.version

    def _unknown_in(self, table: Table, places: Array) -> UnknownValues:
        schema = self._session.schema
        known = schema.columns.union(*schema.former_names.values())
        return {column.name: raw_values(column.gather(places)) for column in table.frame if column.name not in known}

    def _note_unknown(self, unknown: UnknownValues, rows: Rows, sources: Sources) -> None:
        """Let the session sample the columns that the model lacks. `unknown` is of the first of `rows`."""
        if unknown:
            fields = [dict(zip(unknown, values, strict=True)) for values in zip(*unknown.values(), strict=True)]
            self._session.note_unknown(rows[: len(fields)], sources[: len(fields)], dict(enumerate(fields)))

    def _save_copy(self, store: VersionStore) -> int:
        """Write all that was learned as version 1 of a new model, in an empty `store`. Returns that number."""
        if store.stamps():
            raise DeepGBMError(f"{store.directory} already holds a model")
        saved = self._session.save(self._header, 1, "python")
        header = replace(
            saved.header, parent=None, model_id=str(uuid.uuid4()), snapshot=1, last_promoted=1, progress=Progress()
        )
        store.write(Version(header, saved.arrays))
        return 1

    def _table(self, rows: Any) -> Table:
        """Read any form of rows that a user may give, with renamed columns under their present names."""
        schema = self._session.schema
        return read_table(as_table(rows), TableSettings(), schema.columns).with_present_names(schema)

    def _were_predicted(self, rows: Rows) -> bool:
        """Whether `rows` have the same features as those of the latest `predict`."""
        if self._predicted is None:
            return False
        earlier = self._predicted.rows
        for field in self._feature_fields:
            if getattr(rows, field).tobytes() != getattr(earlier, field).tobytes():
                return False
        return True


def _listed(names: Iterable[str]) -> Iterable[str]:
    """`names`, or a list of one if it is a single name, which must not be read letter by letter."""
    return [names] if isinstance(names, str) else names
