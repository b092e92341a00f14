"""A table as a stream: which rows are offline, and when each event and each label comes."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...bootstrap.report import Observer
from ...bootstrap.settings import ColumnSettings, TableSettings
from ...bootstrap.tables.inference import infer_schema
from ...bootstrap.tables.table import Table, TableSource
from ...model import scores
from ...model.arrays import Array
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ..join.join import default_label
from ..settings import BacktestSettings, JoinSettings


def join_settings(values: dict[str, Any]) -> JoinSettings:
    """In a backtest an event waits for ever, unless a wait is given."""
    return JoinSettings.among({"label_wait": sys.float_info.max} | values)


@dataclass(frozen=True)
class Replay:
    """A table in time order, cut into the offline rows and the blocks of the stream."""

    table: Table
    schema: Schema
    rows: Rows
    warmup: int
    block: int
    event_times: Array | None  # in seconds, if labels come late
    label_times: Array  # when each label comes: in seconds, or else in rows. Infinite for none
    settled_times: Array  # when each row may be learned, which a default label puts at the end of its wait

    @classmethod
    def read(cls, source: TableSource, values: dict[str, Any], observer: Observer) -> "Replay":
        settings, columns = BacktestSettings.among(values), ColumnSettings.among(values)
        table = Table.read(source, TableSettings.among(values))
        clock = settings.event_time or columns.time
        if settings.label_time and not clock:
            raise DeepGBMError("--label-time needs --time or --event-time, to say when each row happened")
        joining = join_settings(values)
        if values.keys() & {"label_wait", "default_label"} and not settings.label_time:
            raise DeepGBMError("--label-wait and --default-label need --label-time in a backtest")
        if "default_label" in values and "label_wait" not in values:
            raise DeepGBMError("--default-label needs --label-wait in a backtest")
        times = (
            table.times(clock, columns.time_format, "--event-time" if settings.event_time else "--time")
            if clock
            else None
        )
        label_times = np.arange(len(table)) + 0.5
        if settings.label_time:
            label_times = table.times(settings.label_time, columns.time_format, "--label-time")
        unused = {settings.label_time, settings.event_time} - {None, columns.time, *columns.ignore}
        schema, notes = infer_schema(table, columns.model_copy(update={"ignore": (*columns.ignore, *unused)}))
        rows = table.rows(schema)
        if times is not None:
            order = np.argsort(times, kind="stable")
            table, rows, times = table.take(order), rows[order], np.fmax.accumulate(times[order])
            label_times = np.maximum(label_times[order], times) if settings.label_time else label_times
        label_times[np.isnan(label_times) | np.isnan(rows.labels)] = np.inf
        event_times, settled_times = times if settings.label_time else None, label_times
        if event_times is not None:
            label_times[label_times - event_times > joining.label_wait] = np.inf
            if (default := default_label(schema, joining)) is not None:
                rows.labels[np.isinf(label_times)], settled_times = default, event_times + joining.label_wait
        observer.schema(schema, notes, int(np.isnan(rows.labels).sum()))
        warmup = int(len(rows) * settings.warmup)
        return cls(table, schema, rows, warmup, settings.block, event_times, label_times, settled_times)

    @property
    def stream(self) -> Rows:
        return self.rows[self.warmup :]

    def now(self, row: int) -> float:
        return row if self.event_times is None else self.event_times[row]

    def known_before(self, row: int) -> Array:
        """The rows whose labels are known when `row` arrives."""
        return np.flatnonzero(self.settled_times[:row] < self.now(row))

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        """Each block, and the streamed rows whose labels have come since the block before it."""
        arrivals = self.warmup + np.argsort(self.label_times[self.warmup :], kind="stable")
        times, delivered = self.label_times[arrivals], 0
        for start in range(self.warmup, len(self.rows), self.block):
            known = int(times.searchsorted(self.now(start)))
            yield slice(start, min(start + self.block, len(self.rows))), arrivals[delivered:known]
            delivered = known

    def score(self, predictions: Array) -> dict[str, float]:
        return scores.score(self.schema.task, predictions, self.stream.labels, self.stream.weights)
