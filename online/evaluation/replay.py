"""A table that is ready for a backtest. Its first rows, the warm-up, are the offline data, and the rest are the stream.

It says when each row happens and when its label comes, and `bootstrap.replay` makes the stream's steps of that. A row
is settled once it may be learned. Time counts in seconds if the labels come late, and else in rows.
"""

import itertools
import logging
import math
import sys
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ...bootstrap.arrivals import Arrivals, Reports
from ...bootstrap.encoding import blocks
from ...bootstrap.entities import with_entities
from ...bootstrap.examination import Examined
from ...bootstrap.replay import Step, replay
from ...bootstrap.report import Observer
from ...bootstrap.tables.given_roles import named_entities
from ...bootstrap.tables.objects import raw_values
from ...bootstrap.tables.source import TableSource
from ...bootstrap.tables.table import Table
from ...learner.labels.stamps import Stamps
from ...learner.settings import JoinSettings
from ...model import scores
from ...model.arrays import Array, State, copied
from ...model.data.reading import category_hashes, speller
from ...model.data.schema import Rows, Schema
from ...model.data.values import CategoryHashes, exact_spelling, id_hashes
from ...model.errors import DeepGBMError
from ...model.losses import loss_of
from ...model.settings import ModelSettings
from .label_schedule import late_schedule, prompt_schedule
from .repeats import repeated
from .settings import BacktestSettings
from .spill import Decoded, decoded

if TYPE_CHECKING:
    from ...bootstrap.related.choice import RelatedChoice

log = logging.getLogger(__name__)
_NAMED_CATEGORIES = 500  # of each column. The report's segments hold 1% of the rows, so they are among these
_LONGEST_QUIET_BLOCK = 256  # rows without a label among them, so that the learner's clock still moves on


def join_settings(values: dict[str, Any]) -> JoinSettings:
    """The join's settings among `values`. In a backtest an event waits for ever, unless a wait is given."""
    return JoinSettings.among({"label_wait": sys.float_info.max} | values)


@dataclass(frozen=True)
class Replay:
    """A table in time order, cut into the offline rows and the blocks of the stream."""

    table: Table  # of a long one, only the id column
    schema: Schema
    rows: Rows  # with the labels that a learner gets
    warmup: int  # the number of offline rows
    block: int  # rows that are predicted together
    event_times: Array | None  # in seconds, if labels come late
    label_times: Array  # when each label comes. Infinite for none
    settled_times: Array  # when each row may be learned, which a default label puts at the end of its wait
    memory_rows: int
    notes: dict[str, str]  # on how columns were read
    category_names: dict[str, dict[int, str]]  # the commonest of each column, by their hashes
    true_labels: Array | None = None  # the table's, where the wait gives a learner other ones
    caveat: str = ""  # which the verdict must carry
    row_times: Array | None = None  # in seconds, if the table says when its rows happened
    related: State = field(
        default_factory=dict
    )  # of the related sources after the warm-up, with their later rows queued

    @classmethod
    def read(cls, source: TableSource, values: dict[str, Any], observer: Observer) -> "Replay":
        """Read the table with the settings in `values`, and settle its schema and the times of its labels."""
        settings = BacktestSettings.among(values)
        joining = join_settings(values)
        examined = Examined.of(source, values)
        _check_wait(values, has_label_times=bool(examined.columns.label_time))
        schema = examined.schema
        sample = examined.survey.sample

        data = decoded(examined)
        repeats = _find_repeats(data, examined, joining)
        labels = np.where(repeats, np.nan, data.rows.labels)
        if data.event_times is None or data.label_times is None:
            event_times = None
            schedule = prompt_schedule(labels)
        else:
            event_times = np.fmax.accumulate(data.event_times)
            schedule = late_schedule(labels, event_times, data.label_times, repeats, schema, joining)

        ready = cls(
            table=data.table,
            schema=schema,
            rows=data.rows.replace(labels=schedule.labels),
            warmup=int(len(labels) * settings.warmup),
            block=settings.block,
            event_times=event_times,
            label_times=schedule.report_times,
            settled_times=schedule.settled_times,
            memory_rows=examined.survey.source.settings.memory_rows,
            notes=examined.notes,
            category_names={
                name: _commonest(sample.column(name), category_hashes(schema, name)) for name in schema.categorical
            },
            true_labels=schedule.true_labels,
            caveat=schedule.caveat,
            row_times=data.row_times,
        )
        if examined.related:
            ready = ready._with_related(examined.related, observer)
        if schema.time:
            ready = ready._with_entities(named_entities(sample, examined.columns), ModelSettings.among(values))
        has_default_label = schedule.true_labels is not None
        unlabelled = 0 if has_default_label else int(np.isnan(data.rows.labels).sum())
        observer.schema(ready.schema, examined.notes, unlabelled)
        return ready

    def _with_related(self, choice: "RelatedChoice", observer: Observer) -> "Replay":
        """With the related features that the warm-up chooses.

        Every row gets them here, for the peers and the report. The learner computes its own again, as it would live.
        """
        schema = choice.chosen_schema(*self.offline(), observer)
        features = choice.features(schema)
        offline = choice.observed(self.rows[: self.warmup], schema, features)
        after_warmup = copied(features.state())
        streamed = choice.observed(self.rows[self.warmup :], schema, features)
        join_keys = choice.widened(self.rows, schema).join_keys if self.rows.join_keys is not None else None
        rows = Rows.join([offline, streamed]).replace(join_keys=join_keys)
        return replace(self, schema=schema, rows=rows, related=after_warmup)

    def _with_entities(self, named: list[tuple[str, ...]], settings: ModelSettings) -> "Replay":
        """With the `named` entities in its schema, or those that the warm-up chooses."""
        schema = with_entities(self.schema, *self.offline(), named, settings)
        return replace(self, schema=schema, rows=self.rows if schema.keeps_times else self.rows.replace(times=None))

    def offline(self) -> tuple[Rows, Arrivals | None]:
        """The warm-up's rows with only the labels that are known at its end, and their times if labels come late."""
        warmup = slice(self.warmup)
        end = self.now(self.warmup)
        labels = self.rows.labels[warmup]
        rows = self.rows[warmup].replace(labels=np.where(self.settled_times[warmup] < end, labels, np.nan))
        if self.event_times is None:
            return rows, None
        times = self.event_times[warmup]
        reported = self.label_times[warmup] < end
        reports = Reports(np.where(reported, labels, np.nan), np.where(reported, self.label_times[warmup], np.nan))
        ids = Stamps.numbered(np.arange(self.warmup), times).ids
        return rows, Arrivals(times, self.settled_times[warmup], ids, reports=reports)

    @property
    def stream(self) -> Rows:
        """The rows after the warm-up, with the labels that they are scored by."""
        rows = self.rows if self.true_labels is None else self.rows.replace(labels=self.true_labels)
        return rows[self.warmup :]

    def now(self, row: int) -> float:
        """The time at which `row` arrives."""
        return row if self.event_times is None else self.event_times[row]

    def known_before(self, row: int) -> Array:
        """The numbers of the rows that are settled when `row` arrives, in the table's order."""
        return np.flatnonzero(self.settled_times[:row] < self.now(row))

    def steps(self) -> list[Step]:
        """The stream: each block of rows, with the labels that are reported before it. Later ones are left out."""
        times = np.arange(len(self.rows)) if self.event_times is None else self.event_times
        learned_offline = self.settled_times < self.now(self.warmup)
        arrivals = Arrivals(times, self.label_times).with_labels_only_for(~learned_offline)
        if self.block == 1 and self.event_times is not None:
            spans = self._blocks_between_labels(arrivals)
        else:
            spans = blocks(len(self.rows), self.block, self.warmup)
        return replay(arrivals, spans, until=-math.inf)

    def _blocks_between_labels(self, arrivals: Arrivals) -> list[slice]:
        """Cut the stream wherever a label is reported or a row is settled.

        A learner hears nothing within such a block, so predicting it whole is the same as predicting row by row.
        """
        numbers = np.arange(self.warmup, len(self.rows))
        times = arrivals.events[numbers]
        heard = arrivals.count_known_before(times) + np.sort(self.settled_times).searchsorted(times)
        begins_block = (np.diff(heard, prepend=-1) > 0) | (numbers % _LONGEST_QUIET_BLOCK == 0)
        edges = [*numbers[begins_block].tolist(), len(self.rows)]
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    def score(self, predictions: Array) -> dict[str, float]:
        """The task's scores, by name, of predictions [streamed rows, outputs]."""
        return scores.score(loss_of(self.schema), predictions, self.stream.labels, self.stream.weights)


def _check_wait(values: dict[str, Any], has_label_times: bool) -> None:
    """Refuse a wait or a default label that a backtest could not apply."""
    if values.keys() & {"label_wait", "default_label"} and not has_label_times:
        raise DeepGBMError("--label-wait and --default-label need --label-time in a backtest")
    if "default_label" in values and "label_wait" not in values:
        raise DeepGBMError("--default-label needs --label-wait in a backtest")


def _find_repeats(data: Decoded, examined: Examined, joining: JoinSettings) -> Array:
    """Mark the rows that repeat an earlier event with the same id, and warn if there are any."""
    if not examined.id_column:
        return np.zeros(len(data.rows), bool)
    schema = examined.schema
    ids = id_hashes(raw_values(data.table.column(examined.id_column)), speller(schema))
    times = None if data.row_times is None else np.fmax.accumulate(data.row_times)
    repeats = repeated(data.rows, ids, times, schema, joining)
    if count := int(repeats.sum()):
        text = "%s rows repeat an earlier event with the same %r. They are predicted, but not learned or scored"
        log.warning(text, f"{count:,}", schema.id)
    return repeats


def _commonest(column: pl.Series, hashes: CategoryHashes) -> dict[int, str]:
    """The commonest values of a categorical column as texts, by their hashes."""
    ranking = column.unique_counts().arg_sort(descending=True).head(_NAMED_CATEGORIES)
    values = raw_values(column.unique(maintain_order=True).gather(ranking))
    # In reverse, so that the commonest spelling wins where several share a hash.
    names = {hashes[value]: exact_spelling(value) for value in reversed(values)}
    return names | {hashes[None]: "(missing)"}
