"""One pass over a table. It holds a short one whole. Of a long one it holds a sample, and can give the rest."""

import io
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from ...model.arrays import Array
from ...model.data.schema import Schema
from ...model.errors import DeepGBMError
from .source import TableReader
from .table import Table

_SAMPLE_ROWS = 100_000
_MOST_LABELS = 200  # of which the sample is sure to have a row
_PLACE = "\0place"


@dataclass(frozen=True)
class Clock:
    """The column that orders the rows."""

    column: str
    flag: str
    time_format: str | None

    def keys(self, table: Table) -> Array:
        """They sort by time, and then by place. Rows without a time come last."""
        absent = table.sparse and self.column not in table.frame.columns
        times = np.full(len(table), np.nan) if absent else table.times(self.column, self.time_format, self.flag)
        return np.nan_to_num(times, nan=1e300) + 1j * table.places

    def check(self, sample: Table) -> None:
        sample.check_times(self.column, self.time_format, self.flag)


@dataclass(frozen=True)
class DerivingClock(Clock):
    """Orders a raw table as `inner` orders it once the columns of `schema` have been derived."""

    inner: Clock
    schema: Schema

    def keys(self, table: Table) -> Array:
        return self.inner.keys(table.with_present_names(self.schema))

    def check(self, sample: Table) -> None:
        self.inner.check(sample.with_present_names(self.schema))


@dataclass(frozen=True)
class Survey:
    source: TableReader
    sample: Table  # in the table's order
    rows: int
    clock: Clock | None
    in_order: bool

    @property
    def is_whole(self) -> bool:
        return len(self.sample) == self.rows

    @classmethod
    def of(cls, source: TableReader, clock: Clock | None = None, label: str | None = None) -> "Survey":
        held, rows = [], 0
        for piece in (pieces := source.pieces()):
            held.append(piece)
            if (rows := rows + len(piece)) > source.settings.memory_rows:
                break
        else:
            survey = cls(source, Table.join(held), rows, clock, in_order=not clock)
            return survey._checked()
        sampler = _Sampler(min(_SAMPLE_ROWS, source.settings.memory_rows // 2), clock, label)
        while held:
            sampler.add(held.pop(0))
        for piece in pieces:
            sampler.add(piece)
        return cls(source, sampler.sample(), sampler.rows, clock, sampler.in_order)._checked()

    def _checked(self) -> "Survey":
        if self.clock:
            self.clock.check(self.sample)
        return self

    def in_time_order(self) -> Iterator[Table]:
        """The whole table, piece by piece. A long one that is out of order is sorted in the temporary folder."""
        clock, sample = self.clock, self.sample
        if self.is_whole:
            yield sample.take(clock.keys(sample).argsort()) if clock else sample
        elif self.in_order or not clock:
            yield from (piece.with_all_of(sample) for piece in self.source.pieces())
        else:
            try:
                with tempfile.TemporaryDirectory() as folder:
                    for piece in self._by_period(clock, Path(folder)):
                        yield piece.take(clock.keys(piece).argsort())
            except OSError as error:
                raise DeepGBMError(f"cannot sort the table in {tempfile.gettempdir()}: {error.strerror}") from None

    def _by_period(self, clock: Clock, folder: Path) -> Iterator[Table]:
        periods = 4 * self.rows // self.source.settings.memory_rows
        edges = np.sort(clock.keys(self.sample))[:: max(1, len(self.sample) // periods)][1:]
        sizes: list[list[int]] = [[] for _ in range(len(edges) + 1)]
        for piece in self.source.pieces():
            period, frame = (
                edges.searchsorted(clock.keys(piece)),
                piece.frame.with_columns(pl.Series(_PLACE, piece.places)),
            )
            for number in np.unique(period).tolist():
                frame.filter(period == number).write_ipc(data := io.BytesIO(), compression="lz4")
                with (folder / str(number)).open("ab") as file:
                    sizes[number].append(file.write(data.getbuffer()))
        for number, own in enumerate(sizes):
            if own:
                with (folder / str(number)).open("rb") as file:
                    frames = [pl.read_ipc(file.read(size)) for size in own]
                pieces = [replace(self.sample, frame=f.drop(_PLACE), places=f[_PLACE].to_numpy()) for f in frames]
                yield Table.join(pieces).with_all_of(self.sample)


class _Sampler:
    """Rows drawn evenly, and beside them one with each label and the latest one."""

    def __init__(self, size: int, clock: Clock | None, label: str | None) -> None:
        self._size, self._clock, self._label = size, clock, label
        self._random, self._labels = np.random.default_rng(0), set()
        self._kept: list[Table] = []
        self._draws, self._bar = np.zeros(0), 1.0
        self._latest, self._last_key = -np.inf, np.complex128(-np.inf)
        self.rows, self.in_order = 0, True

    def add(self, piece: Table) -> None:
        self.rows, draws = self.rows + len(piece), self._random.random(len(piece))
        if self._label in piece.frame.columns and not (labels := piece.column(self._label or "")).dtype.is_nested():
            for row in labels.arg_unique().head(_MOST_LABELS).to_list():
                if len(self._labels) < _MOST_LABELS and str(labels[row]) not in self._labels:
                    self._labels.add(str(labels[row]))
                    draws[row] = -1
        if self._clock and len(piece):
            keys = np.append(self._last_key, self._clock.keys(piece))
            self.in_order, self._last_key = self.in_order and bool((keys[1:] > keys[:-1]).all()), keys[-1]
            if (times := np.where(keys.real[1:] < 1e300, keys.real[1:], -np.inf)).max() > self._latest:
                self._draws[self._draws == -2], self._latest = 1, times.max()
                draws[times.argmax()] = -2 if draws[times.argmax()] >= 0 else -1
        self._kept.append(piece.take(chosen := np.flatnonzero(draws < self._bar)))
        self._draws = np.append(self._draws, draws[chosen])
        if len(self._draws) > 2 * self._size:
            self._kept = [self.sample()]

    def sample(self) -> Table:
        if len(self._draws) > self._size:
            self._bar = max(0.0, np.partition(self._draws, self._size)[self._size])
        chosen = np.flatnonzero(self._draws < self._bar)
        self._draws, table = self._draws[chosen], Table.join(self._kept).take(chosen)
        # A copy, since a text column's rows keep alive all the text that they were read with.
        table.frame.write_ipc(data := io.BytesIO())
        return replace(table, frame=pl.read_ipc(data.getvalue()))
