"""A log: records that are appended, read back by serial number, and dropped, but never changed.

A record is written once, in the segment of the first version that finds it alive. Versions share those segments,
and each says in a bitmap which of the records it still holds.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..model.arrays import Array, State, with_room
from .chunks import Chunk, FileChunk, Form, MemoryChunk, checks, serials_of

_PAGE_BYTES = 256
_PAGE = 8 * _PAGE_BYTES


class Alive:
    """A bit for each serial number from `start` to `end`."""

    def __init__(self, state: State | None = None) -> None:
        self._pages = state["pages"].copy() if state else np.zeros((0, _PAGE_BYTES), np.uint8)
        self.start, self.end = map(int, state["span"]) if state else (0, 0)

    def state(self) -> State:
        return {"pages": self._pages[: self._used], "span": np.array([self.start, self.end])}

    @property
    def _used(self) -> int:
        return -((self.start - self.end) // _PAGE)

    def extend(self, end: int) -> None:
        self.end = end
        self._pages = with_room(self._pages, self._used)

    def add(self, serials: Array) -> None:
        np.bitwise_or.at(self._pages.ravel(), *self._bits(serials))

    def remove(self, serials: Array) -> None:
        places, bits = self._bits(serials)
        np.bitwise_and.at(self._pages.ravel(), places, ~bits)

    def has(self, serials: Array) -> Array:
        found = (serials >= self.start) & (serials < self.end)
        places, bits = self._bits(serials[found])
        found[found] = self._pages.ravel()[places] & bits > 0
        return found

    def within(self, first: int, last: int) -> Array:
        """The serial numbers from `first` to `last` that are alive."""
        low, high = max(first - self.start, 0), max(last + 1 - self.start, 0)
        bits = np.unpackbits(self._pages.ravel()[low // 8 : -(-high // 8)], bitorder="little").view(bool)
        return self.start + low + np.flatnonzero(bits[low % 8 :][: high - low])

    def trim(self) -> None:
        """Only once half of the pages are empty, since moving them makes the next version save them all."""
        whole = (self.end - self.start) // _PAGE
        empty = int(np.append(self._pages[:whole].view(np.uint64).any(axis=1), True).argmax())
        if empty > whole // 2:
            self._pages, self.start = self._pages[empty:].copy(), self.start + empty * _PAGE

    def _bits(self, serials: Array) -> tuple[Array, Array]:
        return (serials - self.start) >> 3, (1 << (serials & 7)).astype(np.uint8)


@dataclass(frozen=True)
class SavedLog:
    chunks: list[Chunk]
    alive: Alive


class LogRecords(NamedTuple):
    origin: str
    serials: Array
    columns: State


class Log:
    def __init__(self, origin: str, saved: SavedLog | None = None) -> None:
        """Records are appended under `origin`. A saved log must be scanned before it is read."""
        self._origin = origin
        self._chunks = list(saved.chunks) if saved else []
        self._alive = Alive(saved and saved.alive.state())
        self._form: Form | None = None
        self._tail, self._serials, self._count = np.zeros((0, 0), np.uint64), np.zeros(0, np.int64), 0
        self.lost: dict[str, int] = {}  # by segment, the live records that the scan found damaged or missing

    @property
    def next_serial(self) -> int:
        return self._alive.end

    @property
    def record_bytes(self) -> int:
        """Of the records that are being appended; 0 before the first."""
        return 8 * self._form.width if self._form else 0

    def scan(self) -> Iterator[LogRecords]:
        """The live records of a saved log, oldest first. Those that are lost are dropped."""
        for chunk in self._chunks:
            places = [np.zeros(0, np.int64)]
            for words, intact in chunk.pieces():
                places.append(serials := np.where(intact, serials_of(words), -1))
                live = self._alive.has(serials)
                yield LogRecords(chunk.form.origin, serials[live], chunk.form.unpack(words[live]))
            if isinstance(chunk, FileChunk):
                chunk.serials = np.maximum.accumulate(found := np.concatenate(places))
                expected = self._alive.within(chunk.first, chunk.last)
                if missing := len(expected) - int(self._alive.has(found).sum()):
                    self.lost[chunk.name] = missing
                    self._alive.remove(np.setdiff1d(expected, found))

    def append(self, columns: State) -> None:
        """The rows get the serial numbers from `next_serial` on."""
        count = len(next(iter(columns.values())))
        serials = self.next_serial + np.arange(count)
        self._alive.extend(self.next_serial + count)
        if not count:
            return
        self._alive.add(serials)
        if self._form and (columns.keys() != {name for name, _, _ in self._form.columns} or not self._fits(columns)):
            self._close_chunk()
            self._form = None
        form = self._form = self._form or Form.of(self._origin, columns)
        if self._count + count > len(self._serials):
            self._make_room(count, form.width)
        span = slice(self._count, self._count + count)
        self._tail[span], self._serials[span], self._count = form.pack(serials, columns), serials, span.stop

    def _fits(self, columns: State) -> bool:
        return bool(self._form) and all(
            columns[name].shape[1:] == tuple(shape) for name, _, shape in self._form.columns
        )

    def _make_room(self, more: int, width: int) -> None:
        """Dropped records go first, so a log that is never saved holds little more than its live ones."""
        kept = np.flatnonzero(self._alive.has(self._serials[: self._count]))
        size = max(2 * (len(kept) + more), 4096)
        tail, serials = np.empty((size, width), np.uint64), np.empty(size, np.int64)
        if len(kept):
            tail[: len(kept)], serials[: len(kept)] = self._tail.take(kept, axis=0), self._serials[kept]
        self._tail, self._serials, self._count = tail, serials, len(kept)

    def drop(self, serials: Array) -> None:
        self._alive.remove(serials)

    def read(self, serials: Array) -> Iterator[LogRecords]:
        """Records that are alive, grouped by where they lie. One that has been damaged since the scan is left out."""
        chunks = self._chunks + self._open_chunk()
        owners = np.searchsorted([chunk.last for chunk in chunks], serials)
        by_form: dict[Form, list[tuple[FileChunk, int]]] = defaultdict(list)
        order = owners.argsort(kind="stable")
        found, starts = np.unique(owners[order], return_index=True)
        edges, ordered = [*starts.tolist(), len(order)], serials[order]
        for owner, start, stop in zip(found.tolist(), edges, edges[1:], strict=False):
            chunk, own = chunks[min(owner, len(chunks) - 1)], ordered[start:stop]
            if isinstance(chunk, FileChunk):
                by_form[chunk.form] += [(chunk, serial) for serial in own.tolist()]
            else:
                words = chunk.words.take(chunk.serials.searchsorted(own), axis=0, mode="clip")
                yield _records(chunk.form, words[serials_of(words) == own])
        for form, wanted in by_form.items():
            data = b"".join([chunk.record(serial) for chunk, serial in wanted])
            words = np.frombuffer(data, np.uint64).reshape(-1, form.width)
            yield _records(form, words[(checks(words) == words[:, 0]) & (serials_of(words) == [w[1] for w in wanted])])

    def _open_chunk(self) -> list[Chunk]:
        if not (self._form and self._count):
            return []
        return [MemoryChunk(self._form, self._tail[: self._count], self._serials[: self._count])]

    def _close_chunk(self) -> None:
        self._chunks += self._open_chunk()
        self._serials, self._count = self._serials[:0], 0

    def save(self) -> SavedLog:
        """No record is copied: the latest ones are handed over, and later ones go elsewhere."""
        self._close_chunk()
        self._alive.trim()
        return SavedLog(list(self._chunks), Alive(self._alive.state()))

    def note_written(self, saved: SavedLog, written: SavedLog) -> None:
        """From now on, read the records of `saved` from the segments of `written`."""
        self._chunks[: len(saved.chunks)] = written.chunks


def _records(form: Form, words: Array) -> LogRecords:
    return LogRecords(form.origin, serials_of(words), form.unpack(words))
