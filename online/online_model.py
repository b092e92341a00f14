"""The learner, for a notebook."""

import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ..bootstrap.encoding import blocks
from ..bootstrap.settings import TableSettings
from ..bootstrap.tables.objects import raw_values
from ..bootstrap.tables.order import infer_order
from ..bootstrap.tables.pandas_frames import like
from ..bootstrap.tables.source import read_table
from ..bootstrap.tables.table import Table
from ..learner.monitoring.unknown_keys import SAMPLED
from ..learner.policy.quantiles import by_level
from ..learner.policy.reasons import Explainer
from ..learner.settings import ChoiceSettings, PolicySettings, QuantileSettings
from ..learner.sources import Sources
from ..learner.stage import Arrival
from ..model.arrays import Array, nest, section
from ..model.data.column_change import dropped_and_added, renamed
from ..model.data.json_objects import flatten
from ..model.data.python_values import json_value
from ..model.data.schema import Rows
from ..model.errors import DeepGBMError, VersionTakenError
from ..model.features import encoders_of
from ..model.given import Given
from ..model.settings import OnlineSettings, Settings
from ..model.threads import one_blas_thread
from ..store.directory import VersionStore
from ..store.fencing import try_to_claim
from ..store.lease import Lease
from ..store.requests import new_request
from ..store.version import Progress, Version
from .chooser import Chooser
from .column_request import column_change
from .learning_session import LearningOptions
from .predictor import contribution_frame, prediction_frame
from .requests import submit
from .resume import open_session

_LEASE_SECONDS = 10.0
_LONGEST_BLOCK = 65_536
_ROWS_TO_JUDGE_ORDER = 200  # fewer are a moment of a stream rather than a table
_NOT_THE_SESSIONS = "awaited", "early", "policy"  # sections of a version that only `run` uses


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
        self._store, self._settings = VersionStore(directory), settings
        self._open()
        self._session.model.settings.refuse_unused(Given(settings))

    def _open(self) -> None:
        settings = self._settings
        self._taken = self._saved_at = 0  # rows that were given to `learn`
        self._newest = self._store.numbers()[-1]  # it may be damaged, and so not the one that is read
        saved = self._store.latest()
        self._header, self._kept = saved.header, nest(**{n: section(saved.arrays, n) for n in _NOT_THE_SESSIONS})
        options = LearningOptions(changes=OnlineSettings.among(settings), policy=PolicySettings.among(settings))
        self._session = open_session(self._store, saved, options)
        self._explainer: Explainer | None = None
        self._predicted: Rows | None = None
        self._chooser: tuple[ChoiceSettings, Chooser] | None = None

    @property
    def version(self) -> int:
        """The version that was loaded or last saved."""
        return self._header.version

    def predict(self, rows: Any, *, explain: bool = False) -> Any:
        """Predict without learning. `explain` adds `base` and `contribution_<column>`."""
        session, table = self._session, self._table(rows)
        self._predicted = decoded = table.rows(session.schema, labelled=False)
        with one_blas_thread():
            answer = session.answer(session.observe(decoded, Arrival.QUESTION), Arrival.QUESTION)
            frame = prediction_frame(session.schema, table, answer.predictions, by_level(answer.quantiles))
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
    ) -> Any:
        """The answer of POST /choose to a request, or a list of them for a list. It learns and counts nothing.

        Give `learn` the rows that were then shown: each request's fields, a candidate's, the position and the label.
        """
        session, settings = self._session, ChoiceSettings.parse({"top": top, "value": value, "explore": explore})
        explain = PolicySettings.parse({"explain": int(explain)}).explain
        if not self._chooser or self._chooser[0] != settings:
            self._chooser = settings, Chooser(session.schema, settings)
        chooser, one, answers = self._chooser[1], not isinstance(requests, Sequence), []
        with one_blas_thread():
            for place, fields in enumerate([requests] if one else requests):
                try:
                    if not isinstance(fields, Mapping):
                        raise ValueError("it is not a dictionary")
                    request = chooser.decode(flatten(json_value(fields), session.schema.columns))
                    answers.append(msgspec.to_builtins(chooser.choose(session, request, explain).answer))
                except ValueError as error:
                    raise DeepGBMError(f"request {place}: " * (not one) + str(error)) from None
        return answers[0] if one else answers

    def learn(self, rows: Any) -> Any:
        """Learn the labelled rows, and return what each row was predicted to be before its label counted.

        They are taken one by one, in time order, as in a backtest with `block=1`. Rows that have just been
        through `predict` together are learned as one block instead, as a backtest learns its blocks.
        """
        session, table, schema = self._session, self._table(rows), self._session.schema
        table.require(schema.label)
        if not len(table):
            return self.predict(rows)
        decoded, no_times = table.rows(schema), np.zeros(len(table))
        times = table.times(schema.time, schema.time_format) if schema.time in table.frame.columns else no_times
        order, as_block = np.argsort(times, kind="stable"), len(table) > 1 and self._was_predicted(decoded)
        if not (schema.time or as_block) and len(table) >= _ROWS_TO_JUDGE_ORDER:
            reordering, _ = infer_order(table, schema, len(table), lambda: [table])
            order = reordering.keys(table).argsort() if reordering else order
        predictions, self._predicted = np.empty((len(table), session.model.task.outputs)), None
        with one_blas_thread():
            for places in (order[span] for span in blocks(len(table), _LONGEST_BLOCK)):
                take = session.take_block if as_block else session.take_rows
                sources = Sources(np.full(len(places), -1), self._taken + places)
                self._note_unknown(table, decoded, places, sources)
                predictions[places] = take(decoded[places], sources)
            if len(table) > 1:  # single rows gather into mini-batches
                session.flush()
        decisions, self._taken = session.collect_decisions(), self._taken + len(table)
        quantiles = None if decisions is None else decisions.quantiles[order.argsort()]
        return like(rows, prediction_frame(schema, table, predictions, by_level(quantiles)))

    def save(self, directory: str | os.PathLike[str] | None = None) -> int:
        """Write the next version, and return its number. It refuses if anyone else writes the model, or has since.

        Given another `directory`, it writes version 1 of a new model there, with no place in any topic.
        """
        with one_blas_thread():
            self._session.flush()
        if directory is not None:
            return self._save_copy(VersionStore(directory))
        store, lease = self._store, Lease(self._store, _LEASE_SECONDS)
        way_out = "`save(another_directory)` keeps what was learned here"

        def next_version(number: int) -> Version:
            if number != self._newest + 1:
                raise VersionTakenError(f"another writer has made version {number - 1} in {store.directory}; {way_out}")
            saved = self._session.save(self._header, number, "python")
            return Version(saved.header, saved.arrays | self._kept, saved.logs)

        def write(version: Version) -> None:
            self._session.note_written(version, store.write(version))

        try:
            written = try_to_claim(store, lease, next_version, write) if lease.becomes_free() else None
        finally:
            lease.release()
        if not written:
            raise VersionTakenError(f"a learner is writing {store.directory}; {way_out}")
        self._header, self._newest = written.header, written.header.version
        self._saved_at = self._taken
        return self.version

    def change_columns(
        self, add: Iterable[str] = (), rename: Mapping[str, str] | None = None, drop: Iterable[str] = ()
    ) -> int:
        """As `deepgbm columns`: `add=["coupon:categorical"], rename={"price": "amount"}, drop=["fax"]`.

        What was learned here is saved first. Returns the number of the new version, with which this model goes on.
        """
        add, drop = ([own] if isinstance(own, str) else own for own in (add, drop))
        schema = self._session.schema
        change = column_change(add, (rename or {}).items(), drop, schema, self._session.progress)
        dropped_and_added(renamed(schema, change), change, 1)  # so that a refusal saves nothing
        if self._taken > self._saved_at:
            self.save()
        if submit(self._store, new_request("columns"), change).reason == "refused":
            raise DeepGBMError("the learner refused the change; its log says why")
        self._open()
        return self.version

    def _note_unknown(self, table: Table, rows: Rows, places: Array, sources: Sources) -> None:
        schema, some = self._session.schema, places[:SAMPLED]
        read = schema.columns.union(*schema.former_names.values())
        if unknown := {own.name: raw_values(own.gather(some)) for own in table.frame if own.name not in read}:
            fields = (dict(zip(unknown, own, strict=True)) for own in zip(*unknown.values(), strict=True))
            self._session.note_unknown(rows[some], sources[: len(some)], dict(enumerate(fields)))

    def _save_copy(self, store: VersionStore) -> int:
        if store.stamps():
            raise DeepGBMError(f"{store.directory} already holds a model")
        saved = self._session.save(self._header, 1, "python")
        anew = {
            "parent": None,
            "model_id": str(uuid.uuid4()),
            "snapshot": 1,
            "last_promoted": 1,
            "progress": Progress(),
        }
        store.write(Version(replace(saved.header, **anew), saved.arrays))
        return 1

    def _table(self, rows: Any) -> Table:
        one = isinstance(rows, Mapping) and not all(isinstance(v, list) or np.ndim(v) for v in rows.values())
        source: Any = [dict(rows)] if one else rows
        return read_table(source, TableSettings(), (schema := self._session.schema).columns).with_present_names(schema)

    def _was_predicted(self, rows: Rows) -> bool:
        arrays = (encoder.array for encoder in encoders_of(self._session.schema))
        earlier = self._predicted
        return earlier is not None and all(
            np.array_equal(getattr(rows, name), getattr(earlier, name), equal_nan=True) for name in arrays
        )
