"""A log: records that are appended, read back by serial number, and dropped, but never changed.

A record is alive until it is dropped. It is written once, in the segment of the first version that finds it alive.
Versions share those segments, and each says in a bitmap which of the records it still holds. New records gather in a
tail in memory, which `save` closes as a chunk. An origin is a text that says how to read a record's columns.

Serial numbers count the records as they are appended. A version is a saved state of a learner, and a segment is an
immutable file of it. A chunk is a run of records in memory or in one segment, and its form is their columns and origin.
`words` are packed records: [records, width] of 64 bits each.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..model.arrays import Array, State, with_room
from .chunks import Chunk, FileChunk, Form, MemoryChunk, are_intact, serials_of

_PAGE_BYTES = 256  # a row of the bitmap, which a version saves whole if any bit of it has changed
_PAGE_BITS = 8 * _PAGE_BYTES
_MIN_TAIL_RECORDS = 4096  # a new tail's room: more is copied less often, and takes more memory


class Alive:
    """A bitmap that says, for each serial number from `start` up to `end`, whether its record is alive."""

    def __init__(self, state: State | None = None) -> None:
        """An empty bitmap, or a copy of the one that was saved as `state`."""
        self._pages = np.zeros((0, _PAGE_BYTES), np.uint8)
        self.start = self.end = 0
        if state:
            self._pages = state["pages"].copy()
            self.start, self.end = map(int, state["span"])

    @classmethod
    def spanning(cls, first: int, end: int) -> "Alive":
        """A bitmap with room for the serial numbers from `first` up to `end`, none of which is alive."""
        alive = cls()
        alive.start = first - first % _PAGE_BITS
        alive.extend(end)
        return alive

    def state(self) -> State:
        return {"pages": self._pages[: self._used_pages], "span": np.array([self.start, self.end])}

    @property
    def _used_pages(self) -> int:
        """How many pages, the bitmap's rows, cover the serial numbers from `start` up to `end`."""
        return (self.end - self.start + _PAGE_BITS - 1) // _PAGE_BITS

    def extend(self, end: int) -> None:
        """Make room for the serial numbers up to `end`, none of which is alive yet."""
        self.end = end
        self._pages = with_room(self._pages, self._used_pages)

    def add(self, serials: Array) -> None:
        places, masks = self._bits(serials)
        np.bitwise_or.at(self._pages.ravel(), places, masks)

    def remove(self, serials: Array) -> None:
        places, masks = self._bits(serials)
        np.bitwise_and.at(self._pages.ravel(), places, ~masks)

    def has(self, serials: Array) -> Array:
        """Whether each is alive. One outside the bitmap is not."""
        inside = (serials >= self.start) & (serials < self.end)
        places, masks = self._bits(serials[inside])
        alive = np.zeros_like(inside)
        alive[inside] = (self._pages.ravel()[places] & masks) > 0
        return alive

    def within(self, first: int, last: int) -> Array:
        """The serial numbers from `first` to `last` that are alive."""
        low_bit = max(first - self.start, 0)
        high_bit = max(last + 1 - self.start, 0)
        covering_bytes = self._pages.ravel()[low_bit // 8 : (high_bit + 7) // 8]
        bits = np.unpackbits(covering_bytes, bitorder="little").view(bool)
        wanted_bits = bits[low_bit % 8 :][: high_bit - low_bit]
        return self.start + low_bit + np.flatnonzero(wanted_bits)

    def dropped_in(self, later: "Alive") -> Array:
        """The serial numbers that are alive here, and no longer in a `later` state of the same log."""
        dropped = self._pages[: self._used_pages].copy()
        in_both = dropped[(later.start - self.start) // _PAGE_BITS :]
        in_both &= ~later._pages[: len(in_both)]
        words = dropped.view(np.uint64).ravel()
        changed = np.flatnonzero(words)
        bits = np.unpackbits(words[changed].view(np.uint8), bitorder="little").reshape(-1, 64)
        word_numbers, bit_numbers = np.nonzero(bits)
        return self.start + 64 * changed[word_numbers] + bit_numbers

    def trim(self) -> None:
        """Drop the empty pages at the start, once they are over half: a move makes the next version save them all."""
        full_pages = (self.end - self.start) // _PAGE_BITS
        in_use = self._pages[:full_pages].view(np.uint64).any(axis=1)
        empty_pages = int(in_use.argmax()) if in_use.any() else full_pages
        if empty_pages > full_pages // 2:
            self._pages = self._pages[empty_pages:].copy()
            self.start += empty_pages * _PAGE_BITS

    def _bits(self, serials: Array) -> tuple[Array, Array]:
        """For each serial number, the place of its byte in the bitmap, and the mask of its bit."""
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
        self._alive = Alive(saved.alive.state() if saved else None)
        self._form: Form | None = None
        self._tail = np.zeros((0, 0), np.uint64)
        self._tail_serials = np.zeros(0, np.int64)
        self._tail_count = 0
        self.lost: dict[str, int] = {}  # by segment, the live records that the scan found damaged or missing

    @property
    def next_serial(self) -> int:
        return self._alive.end

    @property
    def record_bytes(self) -> int:
        """The size of each record that is now being appended, or 0 before the first."""
        return 8 * self._form.width if self._form else 0

    def scan(self) -> Iterator[LogRecords]:
        """The live records of a saved log, oldest first. Those that are lost are dropped."""
        for chunk in self._chunks:
            found = [np.zeros(0, np.int64)]
            for words, intact in chunk.pieces():
                serials = np.where(intact, serials_of(words), -1)
                found.append(serials)
                live = self._alive.has(serials)
                yield LogRecords(chunk.form.origin, serials[live], chunk.form.unpack(words[live]))
            if isinstance(chunk, FileChunk):
                self._note_scanned(chunk, np.concatenate(found))

    def _note_scanned(self, chunk: FileChunk, found: Array) -> None:
        """Index a segment by the serial numbers `found` in it, -1 for a damaged record, and drop those it has lost."""
        chunk.serials = np.maximum.accumulate(found)  # sorted, so that a record's place can be searched for
        expected = self._alive.within(chunk.first, chunk.last)
        missing = len(expected) - int(self._alive.has(found).sum())
        if missing:
            self.lost[chunk.name] = missing
            self._alive.remove(np.setdiff1d(expected, found))

    def append(self, columns: State) -> None:
        """Add a record for each row of `columns`. They get the serial numbers from `next_serial` on."""
        count = len(next(iter(columns.values())))
        serials = self.next_serial + np.arange(count)
        self._alive.extend(self.next_serial + count)
        if not count:
            return
        self._alive.add(serials)
        if self._form and not _fits(columns, self._form):
            self._close_chunk()
            self._form = None
        if self._form is None:
            self._form = Form.of(self._origin, columns)
        form = self._form
        if self._tail_count + count > len(self._tail_serials):
            self._make_room(count, form.width)
        span = slice(self._tail_count, self._tail_count + count)
        self._tail[span] = form.pack(serials, columns)
        self._tail_serials[span] = serials
        self._tail_count = span.stop

    def _make_room(self, more: int, width: int) -> None:
        """Move the tail to one with room for `more` records.

        Dropped records stay behind, so a log that is never saved holds little more than its live ones.
        """
        kept = np.flatnonzero(self._alive.has(self._tail_serials[: self._tail_count]))
        size = max(2 * (len(kept) + more), _MIN_TAIL_RECORDS)
        tail = np.empty((size, width), np.uint64)
        serials = np.empty(size, np.int64)
        if len(kept):
            tail[: len(kept)] = self._tail.take(kept, axis=0)
            serials[: len(kept)] = self._tail_serials[kept]
        self._tail = tail
        self._tail_serials = serials
        self._tail_count = len(kept)

    def drop(self, serials: Array) -> None:
        self._alive.remove(serials)

    def read(self, serials: Array) -> Iterator[LogRecords]:
        """The live records with these serial numbers, grouped by where they lie. A damaged one is left out."""
        in_files: dict[Form, list[tuple[FileChunk, Array]]] = defaultdict(list)
        for chunk, wanted in _by_chunk(self._chunks + self._open_chunk(), serials):
            if isinstance(chunk, FileChunk):
                in_files[chunk.form].append((chunk, wanted))
            else:
                words = chunk.words.take(chunk.serials.searchsorted(wanted), axis=0, mode="clip")
                yield _records(chunk.form, words[serials_of(words) == wanted])
        for form, places in in_files.items():
            data = b"".join([record for chunk, wanted in places for record in chunk.records(wanted)])
            words = np.frombuffer(data, np.uint64).reshape(-1, form.width)
            are_wanted = serials_of(words) == np.concatenate([wanted for _, wanted in places])
            yield _records(form, words[are_intact(words) & are_wanted])

    def _open_chunk(self) -> list[Chunk]:
        """The tail as a chunk, in a list that is empty if the tail is."""
        if not (self._form and self._tail_count):
            return []
        return [MemoryChunk(self._form, self._tail[: self._tail_count], self._tail_serials[: self._tail_count])]

    def _close_chunk(self) -> None:
        """Hand the tail's records over to a chunk, and start an empty tail."""
        self._chunks += self._open_chunk()
        self._tail_serials = self._tail_serials[:0]
        self._tail_count = 0

    def save(self) -> SavedLog:
        """The log as it is now. No record is copied: the tail is handed over, and later records go to a new one."""
        self._close_chunk()
        self._alive.trim()
        return SavedLog(list(self._chunks), Alive(self._alive.state()))

    def note_written(self, saved: SavedLog, written: SavedLog) -> None:
        """From now on, read the records of `saved` from the segments of `written`."""
        self._chunks[: len(saved.chunks)] = written.chunks


def _fits(columns: State, form: Form) -> bool:
    """Whether `columns` have the names and the shapes of `form`."""
    if columns.keys() != {name for name, _, _ in form.columns}:
        return False
    return all(columns[name].shape[1:] == tuple(shape) for name, _, shape in form.columns)


def _by_chunk(chunks: list[Chunk], serials: Array) -> Iterator[tuple[Chunk, Array]]:
    """Each chunk in whose range some of `serials` fall, with those."""
    owners = np.searchsorted([chunk.last for chunk in chunks], serials)
    order = owners.argsort(kind="stable")
    ordered = serials[order]
    distinct_owners, starts = np.unique(owners[order], return_index=True)
    edges = [*starts.tolist(), len(order)]
    for owner, start, stop in zip(distinct_owners.tolist(), edges, edges[1:], strict=False):
        yield chunks[min(owner, len(chunks) - 1)], ordered[start:stop]


def _records(form: Form, words: Array) -> LogRecords:
    """Unpack records of that `form` into their serial numbers and columns."""
    return LogRecords(form.origin, serials_of(words), form.unpack(words))
