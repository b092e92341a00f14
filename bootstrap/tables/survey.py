"""One pass over a table. It holds a short one whole. Of a long one it holds a sample, and can give the rest.

Rows are ordered by keys, which are complex numbers: NumPy sorts those by their real part, the time, and then by their
imaginary part, the row's place in the table.
"""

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

_SAMPLE_ROWS = 100_000  # more would show rarer values to the schema's inference, and take more memory and time
_MAX_LABELS = 200  # of which the sample is sure to have a row: more than a model can have classes
_PERIODS_IN_MEMORY = 4  # a period of a sort is a quarter of --memory-rows, as its size is only estimated
_NO_TIME = 1e300  # in a key, so that rows without a time come last
_PLACE = "\0place"  # a column that no table has
# In place of a row's random draw from 0 to 1. The sample is the rows with the lowest draws.
_KEPT_FOR_LABEL = -1
_KEPT_AS_LATEST = -2
_LET_GO = 1


@dataclass(frozen=True)
class Clock:
    """The column that orders the rows."""

    column: str
    flag: str  # that names it, for messages
    time_format: str | None

    def keys(self, table: Table) -> Array:
        """The rows' keys, complex [n]. They sort by time, and then by place. Rows without a time come last."""
        if table.sparse and self.column not in table.frame.columns:
            times = np.full(len(table), np.nan)
        else:
            times = table.times(self.column, self.time_format, self.flag)
        return np.nan_to_num(times, nan=_NO_TIME) + 1j * table.places

    def check(self, sample: Table) -> None:
        """Refuse times that could be read in two ways."""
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
    rows: int  # of the whole table
    clock: Clock | None
    in_order: bool  # the table is known to be in the clock's order already

    @property
    def is_whole(self) -> bool:
        return len(self.sample) == self.rows

    @classmethod
    def of(cls, source: TableReader, clock: Clock | None = None, label: str | None = None) -> "Survey":
        """Read `source` through. Beyond --memory-rows only a sample is kept, which has each value of `label`."""
        memory_rows = source.settings.memory_rows
        pieces = source.pieces()
        held: list[Table] = []
        rows = 0
        for piece in pieces:
            held.append(piece)
            rows += len(piece)
            if rows > memory_rows:
                break
        if rows <= memory_rows:
            survey = cls(source, Table.join(held), rows, clock, in_order=not clock)
        else:
            sampler = _Sampler(min(_SAMPLE_ROWS, memory_rows // 2), clock, label)
            while held:  # so that each piece's memory is let go
                sampler.add(held.pop(0))
            for piece in pieces:
                sampler.add(piece)
            survey = cls(source, sampler.sample(), sampler.rows, clock, sampler.in_order)
        if clock:
            clock.check(survey.sample)
        return survey

    def in_time_order(self) -> Iterator[Table]:
        """The whole table, piece by piece. A long one that is out of order is sorted in the temporary folder."""
        clock = self.clock
        if self.is_whole:
            yield self.sample.take(clock.keys(self.sample).argsort()) if clock else self.sample
        elif self.in_order or not clock:
            yield from (piece.with_all_of(self.sample) for piece in self.source.pieces())
        else:
            try:
                with tempfile.TemporaryDirectory() as folder:
                    for period in self._by_period(clock, Path(folder)):
                        yield period.take(clock.keys(period).argsort())
            except OSError as error:
                raise DeepGBMError(f"cannot sort the table in {tempfile.gettempdir()}: {error.strerror}") from None

    def _by_period(self, clock: Clock, folder: Path) -> Iterator[Table]:
        """The table in periods of time that fit in memory, earliest first, but not yet sorted within each.

        It is the first pass of a sample sort. Each period's rows are appended to a file of its own in `folder`.
        """
        periods = _PERIODS_IN_MEMORY * self.rows // self.source.settings.memory_rows
        step = max(1, len(self.sample) // periods)
        edges = np.sort(clock.keys(self.sample))[step::step]
        chunk_sizes: list[list[int]] = [[] for _ in range(len(edges) + 1)]  # bytes, in each period's file
        for piece in self.source.pieces():
            period_of_row = edges.searchsorted(clock.keys(piece))
            frame = piece.frame.with_columns(pl.Series(_PLACE, piece.places))
            for period in np.unique(period_of_row).tolist():
                chunk = io.BytesIO()
                frame.filter(period_of_row == period).write_ipc(chunk, compression="lz4")
                with (folder / str(period)).open("ab") as file:
                    chunk_sizes[period].append(file.write(chunk.getbuffer()))
        for period, sizes in enumerate(chunk_sizes):
            if sizes:
                yield self._read_period(folder / str(period), sizes)

    def _read_period(self, path: Path, chunk_sizes: list[int]) -> Table:
        """The rows in a period's file, which is a series of Arrow chunks of these sizes in bytes."""
        with path.open("rb") as file:
            frames = [pl.read_ipc(file.read(size)) for size in chunk_sizes]
        pieces = [replace(self.sample, frame=frame.drop(_PLACE), places=frame[_PLACE].to_numpy()) for frame in frames]
        return Table.join(pieces).with_all_of(self.sample)


class _Sampler:
    """Keeps `size` rows, drawn evenly by bottom-k sampling. Among them are one with each label, and the latest one."""

    def __init__(self, size: int, clock: Clock | None, label: str | None) -> None:
        self._size = size
        self._clock = clock
        self._label = label
        self._random = np.random.default_rng(0)
        self._kept: list[Table] = []
        self._draws = np.zeros(0)  # of the kept rows
        self._threshold = 1.0  # a row with a draw this high can no longer be in the sample
        self._labels_seen: set[str] = set()
        self._latest_time = -np.inf
        self._last_key = np.complex128(-np.inf)
        self.rows = 0
        self.in_order = True

    def add(self, piece: Table) -> None:
        """Offer the table's next rows to the sample."""
        self.rows += len(piece)
        draws = self._random.random(len(piece))
        self._keep_new_labels(piece, draws)
        if self._clock and len(piece):
            keys = self._clock.keys(piece)
            self._note_order(keys)
            self._keep_latest(np.real(keys), draws)
        chosen = np.flatnonzero(draws < self._threshold)
        self._kept.append(piece.take(chosen))
        self._draws = np.append(self._draws, draws[chosen])
        if len(self._draws) > 2 * self._size:
            self._kept = [self.sample()]

    def _keep_new_labels(self, piece: Table, draws: Array) -> None:
        """Set the draw of the first row with each label that is new, so that the sample keeps it."""
        if self._label is None or self._label not in piece.frame.columns:
            return
        labels = piece.column(self._label)
        if labels.dtype.is_nested():
            return
        for row in labels.arg_unique().head(_MAX_LABELS).to_list():
            label = str(labels[row])
            if len(self._labels_seen) < _MAX_LABELS and label not in self._labels_seen:
                self._labels_seen.add(label)
                draws[row] = _KEPT_FOR_LABEL

    def _note_order(self, keys: Array) -> None:
        """Note whether the table is still in order, with these `keys` of its next rows."""
        if keys[0] <= self._last_key or not (keys[1:] > keys[:-1]).all():
            self.in_order = False
        self._last_key = keys[-1]

    def _keep_latest(self, times: Array, draws: Array) -> None:
        """If one of `times` [n] is the latest so far, set its draw so that it takes the last such row's place."""
        times = np.where(times < _NO_TIME, times, -np.inf)
        latest = times.argmax()
        if times[latest] <= self._latest_time:
            return
        self._latest_time = times[latest]
        self._draws[self._draws == _KEPT_AS_LATEST] = _LET_GO
        if draws[latest] != _KEPT_FOR_LABEL:
            draws[latest] = _KEPT_AS_LATEST

    def sample(self) -> Table:
        """The rows with the lowest draws, in the table's order. The draws of the others are forgotten."""
        if len(self._draws) > self._size:
            self._threshold = max(0.0, np.partition(self._draws, self._size)[self._size])
        chosen = np.flatnonzero(self._draws < self._threshold)
        self._draws = self._draws[chosen]
        table = Table.join(self._kept).take(chosen)
        # A copy, since a text column's rows keep alive all the text that they were read with.
        copy = io.BytesIO()
        table.frame.write_ipc(copy)
        return replace(table, frame=pl.read_ipc(copy.getvalue()))
