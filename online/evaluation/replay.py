"""A table as a stream: which rows are offline, and when each event and each label comes."""

import itertools
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from ...bootstrap.arrivals import Arrivals
from ...bootstrap.entities import with_entities
from ...bootstrap.examination import Examined
from ...bootstrap.report import Observer
from ...bootstrap.tables.inference import named_entities
from ...bootstrap.tables.objects import raw_values
from ...bootstrap.tables.source import TableSource
from ...bootstrap.tables.table import Table
from ...learner.labels.join import default_label
from ...learner.labels.stamps import Stamps
from ...learner.settings import JoinSettings
from ...model import scores
from ...model.arrays import Array
from ...model.data.reading import category_hashes, speller
from ...model.data.schema import Rows, Schema
from ...model.data.values import CategoryHashes, exact_spelling, id_hashes
from ...model.durations import spelled
from ...model.errors import DeepGBMError
from ...model.losses import loss_of
from ...model.settings import ModelSettings
from .repeats import repeated
from .settings import BacktestSettings
from .spill import decoded

log = logging.getLogger(__name__)
_FEW_LATE = 0.05


def join_settings(values: dict[str, Any]) -> JoinSettings:
    """In a backtest an event waits for ever, unless a wait is given."""
    return JoinSettings.among({"label_wait": sys.float_info.max} | values)


def _commonest(column: pl.Series, hashes: CategoryHashes) -> dict[int, str]:
    common = column.unique(maintain_order=True).gather(column.unique_counts().arg_sort(descending=True).head(500))
    return {hashes[value]: exact_spelling(value) for value in reversed(raw_values(common))} | {
        hashes[None]: "(missing)"
    }


@dataclass(frozen=True)
class Replay:
    """A table in time order, cut into the offline rows and the blocks of the stream."""

    table: Table  # of a long one, only the id column
    schema: Schema
    rows: Rows  # with the labels that a learner gets
    warmup: int
    block: int
    event_times: Array | None  # in seconds, if labels come late
    label_times: Array  # when each label comes: in seconds, or else in rows. Infinite for none
    settled_times: Array  # when each row may be learned, which a default label puts at the end of its wait
    memory_rows: int
    notes: dict[str, str]  # on how columns were read
    category_names: dict[str, dict[int, str]]  # the commonest of each column, by their hashes
    true_labels: Array | None = None  # the table's, where the wait gives a learner other ones
    caveat: str = ""  # which the verdict must carry
    row_times: Array | None = None  # in seconds, if the table says when its rows happened

    @classmethod
    def read(cls, source: TableSource, values: dict[str, Any], observer: Observer) -> "Replay":
        settings, joining, examined = BacktestSettings.among(values), join_settings(values), Examined.of(source, values)
        survey, columns, schema, notes = examined.survey, examined.columns, examined.schema, examined.notes
        if values.keys() & {"label_wait", "default_label"} and not columns.label_time:
            raise DeepGBMError("--label-wait and --default-label need --label-time in a backtest")
        if "default_label" in values and "label_wait" not in values:
            raise DeepGBMError("--default-label needs --label-wait in a backtest")
        table, rows, times, label_times = decoded(examined)
        rows.labels = rows.labels.copy()  # it may be the table's own memory
        row_times = rows.times if times is None else times
        repeats, unlabelled = np.zeros(len(rows), bool), int(np.isnan(rows.labels).sum())
        if examined.id_column:
            ids = id_hashes(raw_values(table.column(examined.id_column)), speller(schema))
            clock = None if row_times is None else np.fmax.accumulate(row_times)
            repeats = repeated(rows, ids, clock, schema, joining)
        if count := int(repeats.sum()):
            about = "%s rows repeat an earlier event with the same %r. They are predicted, but not learned or scored"
            log.warning(about, f"{count:,}", schema.id)
            rows.labels[repeats] = np.nan
        if times is None or label_times is None:
            label_times = np.arange(len(rows)) + 0.5
        else:
            label_times = np.maximum(label_times, times := np.fmax.accumulate(times))
        label_times[np.isnan(label_times) | np.isnan(rows.labels)] = np.inf
        event_times, settled_times, true_labels, caveat = times, label_times, None, ""
        if event_times is not None:
            timed = np.isfinite(label_times)
            late = timed & (label_times - event_times > joining.label_wait)
            label_times[late] = np.inf
            if (default := default_label(schema, joining)) is not None:
                true_labels = np.where(np.isnan(rows.labels) & ~repeats, default, rows.labels)
                rows.labels[np.isinf(label_times) & ~repeats] = default
                settled_times = np.where(repeats, np.inf, event_times + joining.label_wait)
                timed, late = (own & (true_labels != default) for own in (timed, late))
            if (share := late.sum() / max(timed.sum(), 1)) > _FEW_LATE:
                caveat = (
                    f"{share:.0%} of the labels come after --label-wait {spelled(joining.label_wait)}, so every model "
                    f"learns {'without them' if default is None else 'the default label in their place'}. Raise it."
                )
        warmup = int(len(rows) * settings.warmup)
        replay = cls(
            table,
            schema,
            rows,
            warmup,
            settings.block,
            event_times,
            label_times,
            settled_times,
            survey.source.settings.memory_rows,
            notes,
            {
                name: _commonest(survey.sample.column(name), category_hashes(schema, name))
                for name in schema.categorical
            },
            true_labels,
            caveat,
            row_times,
        )
        if schema.time:
            schema = with_entities(
                schema, *replay.offline(), named_entities(survey.sample, columns), ModelSettings.among(values)
            )
            rows = rows if schema.keys else rows.replace(times=None)
        observer.schema(schema, notes, unlabelled * (true_labels is None))
        return replace(replay, schema=schema, rows=rows)

    def offline(self) -> tuple[Rows, Arrivals | None]:
        """The warm-up's rows with only the labels that are known at its end, and when each label comes."""
        known = self.known_before(self.warmup)
        labels = np.full(self.warmup, np.nan)
        labels[known] = self.rows.labels[known]
        rows = self.rows[: self.warmup].replace(labels=labels)
        if self.event_times is None:
            return rows, None
        times = self.event_times[: self.warmup]
        ids = Stamps.numbered(np.arange(self.warmup), times).ids
        reports = np.column_stack([self.rows.labels[: self.warmup], self.label_times[: self.warmup]])
        reports[reports[:, 1] >= self.now(self.warmup)] = np.nan
        return rows, Arrivals(times, self.settled_times[: self.warmup], ids, True, reports)

    @property
    def waiting(self) -> Array:
        """The warm-up's rows that are to be learned during the stream."""
        rows, arrivals = self.offline()
        return np.flatnonzero(np.isnan(rows.labels) & np.isfinite(arrivals.labels)) if arrivals else np.arange(0)

    @property
    def stream(self) -> Rows:
        """The rows after the warm-up, with the labels that they are scored by."""
        rows = self.rows if self.true_labels is None else self.rows.replace(labels=self.true_labels)
        return rows[self.warmup :]

    def now(self, row: int) -> float:
        return row if self.event_times is None else self.event_times[row]

    def known_before(self, row: int) -> Array:
        """The rows whose labels are known when `row` arrives."""
        return np.flatnonzero(self.settled_times[:row] < self.now(row))

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        """Each block, and the rows whose labels have come since the block before it."""
        arrivals = np.append(self.waiting, np.arange(self.warmup, len(self.rows)))
        arrivals = arrivals[np.argsort(self.label_times[arrivals], kind="stable")]
        starts = np.arange(self.warmup, len(self.rows), self.block)
        known = self.label_times[arrivals].searchsorted(
            starts if self.event_times is None else self.event_times[starts]
        )
        if self.block == 1 and self.event_times is not None:  # events between which nothing is learned go together
            settled = np.sort(self.settled_times).searchsorted(self.event_times[starts])
            news = (np.diff(known + settled, prepend=-1) > 0) | (starts % 256 == 0)
            starts, known = starts[news], known[news]
        edges, delivered = [*starts.tolist(), len(self.rows)], [0, *known.tolist()]
        for span, came in zip(itertools.pairwise(edges), itertools.pairwise(delivered), strict=True):
            yield slice(*span), arrivals[slice(*came)]

    def score(self, predictions: Array) -> dict[str, float]:
        return scores.score(loss_of(self.schema), predictions, self.stream.labels, self.stream.weights)
