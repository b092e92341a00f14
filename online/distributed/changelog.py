"""A join's logs as the records of a compacted topic, from which the partition's next owner restores them.

Each record of a log is one Kafka record, and a tombstone says that it was dropped. So the brokers keep little more
than what is alive. A key is two words: the epoch with the log's number, and the serial number. A value is the record's
words, with a hash of its form in the place of the checksum. One more record, the head, says how to read the others.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from ...model.arrays import Array
from ...store.chunks import Chunk, Form, MemoryChunk, serials_of
from ...store.log import Alive, SavedLog
from ...store.log_files import live_words, on_disk
from ...store.version import JoinCounts, Logs
from ..records.byte_column import NONE, ByteColumn, gather
from ..records.record_batch import KEY_SIZE, START, VALUE_SIZE, RecordBatch

LOGS = "events", "labels", "held", "inbox"
_HEAD = len(LOGS)  # in the place of a log's number
_NUMBER_BITS = 8  # of a key's first word. The epoch has the others
EPOCH_BITS = 63 - _NUMBER_BITS
_KEY_BYTES = 16
_RESTORED_BYTES = 2**25  # of one log that a restore holds in memory, before they go to a temporary file


class Records(NamedTuple):
    keys: ByteColumn
    values: ByteColumn


class Head(msgspec.Struct, kw_only=True):
    """The state of a join, but for its logs' records."""

    forms: list[Form] = []
    next_serials: dict[str, int] = {}
    alive: dict[str, int] = {}  # how many records each log has, which shows if the topic has lost any
    counts: JoinCounts = msgspec.field(default_factory=JoinCounts)
    erasures: int = 0  # how many have been carried out on the logs


class Changelog:
    """Writes the records of one join."""

    def __init__(self, epoch: int, logs: Logs | None = None) -> None:
        """`logs` are what the topic holds already."""
        self._epoch = epoch
        self._written = {name: log.alive for name, log in (logs or {}).items()}
        self._alive_counts = defaultdict(int, {name: _alive_count(log) for name, log in (logs or {}).items()})

    def changes(self, logs: Logs) -> Iterator[Records]:
        """The records that lead from the logs of the last call to these."""
        for name, log in logs.items():
            written = self._written.get(name, Alive())
            dropped = written.dropped_in(log.alive)
            if len(dropped):
                self._alive_counts[name] -= len(dropped)
                yield Records(self._keys(LOGS.index(name), dropped), _tombstones(len(dropped)))
            new_chunks = [chunk for chunk in log.chunks if chunk.last >= written.end]
            for chunk in new_chunks:
                words = live_words([chunk], chunk.form, log.alive)
                yield self.appended(name, chunk.form, words[serials_of(words) >= written.end])
            self._written[name] = log.alive

    def appended(self, name: str, form: Form, words: Array) -> Records:
        """The records for these new ones of a log. It overwrites the checksums in `words`."""
        self._alive_counts[name] += len(words)
        words[:, 0] = _hash_of(form)
        return Records(self._keys(LOGS.index(name), serials_of(words)), _column_of(words))

    def head(self, logs: Logs, counts: JoinCounts, erasures: int) -> Records:
        """The record that must follow those of `logs`."""
        head = Head(
            forms=list({chunk.form for log in logs.values() for chunk in log.chunks}),
            next_serials={name: log.alive.end for name, log in logs.items()},
            alive=dict(self._alive_counts),
            counts=counts,
            erasures=erasures,
        )
        return Records(self._keys(_HEAD, np.zeros(1, np.int64)), ByteColumn.of([msgspec.json.encode(head)]))

    def _keys(self, number: int, serials: Array) -> ByteColumn:
        first_words = np.full(len(serials), self._epoch << _NUMBER_BITS | number)
        return _column_of(np.column_stack([first_words, serials]).astype("<i8"))


class _Run(NamedTuple):
    """Records of one log that have one form."""

    form_hash: int
    pieces: list[Array]


class Restoration:
    """Reads the records of one join, in the topic's order."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self.head: Head | None = None
        self._runs: dict[str, list[_Run]] = defaultdict(list)
        self._dropped: dict[str, list[Array]] = defaultdict(list)

    def read(self, records: RecordBatch) -> None:
        records = records[records.fields[:, KEY_SIZE] == _KEY_BYTES]
        first_words, serials = _words_at(records, records.fields[:, START], _KEY_BYTES).view("<i8").T
        numbers = first_words - (self._epoch << _NUMBER_BITS)
        is_tombstone = records.fields[:, VALUE_SIZE] == NONE
        for number, name in enumerate(LOGS):
            self._dropped[name].append(serials[(numbers == number) & is_tombstone])
            self._append(self._runs[name], records[(numbers == number) & ~is_tombstone])
        heads = records[numbers == _HEAD]
        if heads:
            self.head = msgspec.json.decode(heads[-1].value, type=Head)

    def _append(self, runs: list[_Run], records: RecordBatch) -> None:
        if not records:
            return
        starts = records.value_starts
        form_hashes = _words_at(records, starts, 8)[:, 0]
        edges = [0, *(np.flatnonzero(np.diff(form_hashes)) + 1).tolist(), len(records)]
        for first, end in itertools.pairwise(edges):
            if not runs or runs[-1].form_hash != form_hashes[first]:
                runs.append(_Run(int(form_hashes[first]), []))
            pieces = runs[-1].pieces
            pieces.append(_words_at(records, starts[first:end], int(records.fields[first, VALUE_SIZE])))
            if sum(piece.nbytes for piece in pieces) >= _RESTORED_BYTES:
                pieces[:] = [on_disk(np.concatenate(pieces))]
                runs.append(_Run(runs[-1].form_hash, []))

    def logs(self) -> tuple[Logs, int]:
        """The logs as of the last head, and how many of their records the topic has lost."""
        head = self.head or Head()
        forms = {_hash_of(form): form for form in head.forms}
        logs = {}
        lost = 0
        for name, end in head.next_serials.items():
            chunks: list[Chunk] = []
            for form_hash, pieces in self._runs[name]:
                if pieces and form_hash in forms:  # else all its records are dropped
                    words = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
                    chunks.append(MemoryChunk(forms[form_hash], words, serials_of(words)))
            alive = Alive.spanning(chunks[0].first if chunks else end, end)
            for chunk in chunks:
                alive.add(chunk.serials)
            for dropped in self._dropped[name]:
                alive.remove(dropped[alive.has(dropped)])
            logs[name] = SavedLog(chunks, alive)
            lost += head.alive.get(name, 0) - _alive_count(logs[name])
        return logs, lost


def _alive_count(log: SavedLog) -> int:
    return sum(len(log.alive.within(chunk.first, chunk.last)) for chunk in log.chunks)


def _hash_of(form: Form) -> int:
    return xxhash.xxh3_64_intdigest(form.to_text().encode())


def _column_of(words: Array) -> ByteColumn:
    """Each row of `words` [n, width] as a string of bytes."""
    size = words.itemsize * words.shape[1]
    return ByteColumn(words.ravel().view(np.uint8), size * np.arange(len(words)), np.full(len(words), size))


def _tombstones(count: int) -> ByteColumn:
    return ByteColumn(np.zeros(0, np.uint8), np.zeros(count, np.int64), np.full(count, NONE))


def _words_at(records: RecordBatch, starts: Array, size: int) -> Array:
    """uint64 [starts, words]: the `size` bytes of the records' data from each of `starts`."""
    words = np.empty((len(starts), size // 8), np.uint64)
    sizes = np.full(len(starts), size)
    gather(records.data, starts.copy(), sizes, words.ravel().view(np.uint8), size * np.arange(len(starts)))
    return words
