"""Deals a single learner's waiting events out to the joins of several, and merges those into one again."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...model.arrays import Array
from ...store.chunks import Chunk, Form, MemoryChunk, serials_of
from ...store.log import Alive, SavedLog
from ...store.log_files import chunk_of, live_pieces
from ...store.version import JoinCounts, Logs
from .changelog import Changelog, Records
from .partition_join import join_numbers

_MERGED_AT_ONCE = 65_536  # records, which bounds the memory
_NO_SERIALS = np.zeros(0, np.int64)
# For each log that is merged: the column to order it by, and the one that holds serial numbers of events.
_COLUMNS = {"events": ("time", None), "labels": ("time", "event"), "held": ("due", "number")}


def split(logs: Logs, joins: int, epoch: int, erasures: int) -> Iterator[tuple[int, Records]]:
    """The changelogs' records for a single learner's `logs`, each with its join's number. The serial numbers stay."""
    changelogs = [Changelog(epoch) for _ in range(joins)]
    events = logs["events"].alive
    join_of_event = np.zeros(events.end - events.start + 1, np.int32)  # the last stands for any other serial number
    for name, log in logs.items():
        for form, words in _pieces_with_forms(log):
            columns = form.unpack(words)
            if name == "held":  # it has no ids, and goes where its event does
                numbers = join_of_event[np.where(events.has(columns["number"]), columns["number"] - events.start, -1)]
            else:
                numbers = join_numbers(columns["id"], joins)
            if name == "events":
                join_of_event[serials_of(words) - events.start] = numbers
            for number, changelog in enumerate(changelogs):
                yield number, changelog.appended(name, form, words[numbers == number])
    for number, changelog in enumerate(changelogs):
        yield number, changelog.head(logs, JoinCounts(), erasures)


def _pieces_with_forms(log: SavedLog) -> Iterator[tuple[Form, Array]]:
    for chunk in log.chunks:
        for words in live_pieces(chunk, log.alive):
            yield chunk.form, words


def merged(joins: Sequence[Logs]) -> Logs:
    """The logs of several joins as those of one, in time order and with new serial numbers."""
    logs = {}
    event_serials: list[dict[str, Array]] = []
    for name in _COLUMNS:
        chunks = [(join, chunk) for join, its in enumerate(joins) if name in its for chunk in its[name].chunks]
        merge = _Merge(name, chunks, [its[name].alive if name in its else Alive() for its in joins])
        logs[name] = merge.log(event_serials)
        if name == "events":
            event_serials = [merge.serials_of_join(join) for join in range(len(joins))]
    return logs


class _Merge:
    """The live records of one log of all joins. Each array has an entry for each record."""

    def __init__(self, name: str, chunks: list[tuple[int, Chunk]], alive: list[Alive]) -> None:
        order_by, self._event_column = _COLUMNS[name]
        self._chunks: list[MemoryChunk] = []
        columns = [(_NO_SERIALS, _NO_SERIALS, _NO_SERIALS, _NO_SERIALS, np.zeros(0))]
        for join, chunk in chunks:
            assert isinstance(chunk, MemoryChunk)
            rows = np.flatnonzero(alive[join].has(chunk.serials))
            times = chunk.form.unpack(chunk.words[rows])[order_by]
            chunk_numbers = np.full(len(rows), len(self._chunks))
            columns.append((np.full(len(rows), join), chunk_numbers, rows, chunk.serials[rows], times))
            self._chunks.append(chunk)
        self._joins, self._chunk_numbers, self._rows, self._old_serials, self._times = map(
            np.concatenate, zip(*columns, strict=True)
        )
        self._new_serials = np.zeros(len(self._rows), np.int64)

    def log(self, event_serials: list[dict[str, Array]]) -> SavedLog:
        """The merged log. `event_serials` has for each join what `serials_of_join` gave for the log of events."""
        forms = list(dict.fromkeys(chunk.form for chunk in self._chunks))
        form_numbers = np.array([forms.index(chunk.form) for chunk in self._chunks], np.int64)[self._chunk_numbers]
        order = self._times.argsort(kind="stable")
        chunks: list[Chunk] = []
        count = 0
        for start in range(0, len(order), _MERGED_AT_ONCE):
            block = order[start : start + _MERGED_AT_ONCE]
            for number in dict.fromkeys(form_numbers[block].tolist()):
                records = block[form_numbers[block] == number]
                self._new_serials[records] = count + np.arange(len(records))
                count += len(records)
                chunks.append(chunk_of(forms[number], self._words(forms[number], records, event_serials)))
        alive = Alive.spanning(0, count)
        alive.add(np.arange(count))
        return SavedLog(chunks, alive)

    def _words(self, form: Form, records: Array, event_serials: list[dict[str, Array]]) -> Array:
        """Those records with their new serial numbers, and those of their events."""
        words = np.empty((len(records), form.width), np.uint64)
        chunk_numbers = self._chunk_numbers[records]
        for number in np.unique(chunk_numbers).tolist():
            in_chunk = chunk_numbers == number
            words[in_chunk] = self._chunks[number].words[self._rows[records[in_chunk]]]
        columns = form.unpack(words)
        if self._event_column in columns:
            events = columns[self._event_column]
            for join, serials in enumerate(event_serials):
                of_join = self._joins[records] == join
                places = serials["old"].searchsorted(events[of_join])
                is_alive = serials["old"][places] == events[of_join]
                events[of_join] = np.where(is_alive, serials["new"][places], -1)
        return form.pack(self._new_serials[records], columns)

    def serials_of_join(self, join: int) -> dict[str, Array]:
        """The `old` serial numbers of a join's records, ascending, and the `new` ones. A last entry ends a search."""
        of_join = self._joins == join
        old = np.append(self._old_serials[of_join], np.iinfo(np.int64).max)
        return {"old": old, "new": np.append(self._new_serials[of_join], -1)}
