"""The join of one partition: it has the events and labels whose ids hash to it, whichever learner has read them.

A label may arrive before its event, if a slower learner reads that event. So labels wait in an inbox until every
learner has sent all earlier events. The pairs are then a single learner's, even where ids recur.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from ...learner.labels.erased_logs import erased_logs
from ...learner.labels.hold import Schedule
from ...learner.labels.join import LabelJoin
from ...learner.labels.stamps import NO_ID
from ...model.arrays import Array, State
from ...model.erasure import Erasure
from ...store.log import Log
from ...store.log_files import tidied
from ...store.version import JoinCounts, Logs
from .changelog import Changelog, Head, Records
from .messages import JoinNote, Partition, Position
from .tables import rows_of

OpenJoin = Callable[[Logs, JoinCounts], LabelJoin]
_RELEASED_AT_ONCE = 16_384  # labels: more take fewer calls, and hold up a prediction for longer
_MOST_NEW_CHUNKS = 16  # of a log, one from each round, before they are merged


def join_numbers(ids: Array, joins: int) -> Array:
    """The join of each id. It goes by the hash's high half, since samples within a join go by the low one."""
    return ((ids >> np.uint64(32)) % np.uint64(joins)).astype(np.int64)


def join_numbers_of_events(ids: Array, offsets: Array, joins: int) -> Array:
    """As `join_numbers`. Events without an id bring their labels, and are spread evenly."""
    return np.where(ids == NO_ID, offsets % joins, join_numbers(ids, joins))


class PartitionJoin:
    def __init__(self, open_join: OpenJoin, epoch: int, logs: Logs, head: Head, repartition_offset: int) -> None:
        """`logs` and `head` are what its changelog holds."""
        self.repartition_offset = repartition_offset
        self.erasures = head.erasures
        self.has_changed = False  # since its last changes were taken
        self._changelog = Changelog(epoch, logs)
        self._positions: dict[Partition, Position] = {}
        self._senders_erasures: dict[Partition, int] = {}
        self._tidy_chunks: dict[str, int] = {}
        self._open(open_join, logs, head.counts)

    def _open(self, open_join: OpenJoin, logs: Logs, counts: JoinCounts) -> None:
        self.join = open_join(logs, counts)
        self._inbox = Log(self.join.origin.to_text(), logs.get("inbox"))
        self._schedule = Schedule()
        self.newest = self.join.newest  # the latest record time that it had when it was opened
        for records in self._inbox.scan():
            self.newest = float(records.columns["time"].max(initial=self.newest))
            self._schedule.add(records.serials, records.columns["time"])

    def renew(self, open_join: OpenJoin, erasures: Mapping[int, Erasure]) -> int:
        """Go on under another model, and carry out the new `erasures`. Returns how many waiting events they remove."""
        logs = self.logs()
        forgotten = 0
        for number, erasure in erasures.items():
            if number > self.erasures:
                logs, count = erased_logs(logs, erasure)
                forgotten += count
                self.erasures = number
                self.has_changed = True
        self._open(open_join, logs, self.join.counts)
        return forgotten

    # Labels

    @property
    def has_labels(self) -> bool:
        """Whether any are in the inbox."""
        return len(self._schedule) > 0

    def keep_labels(self, labels: State) -> None:
        """Put a table of labels in the inbox."""
        first = self._inbox.next_serial
        self._inbox.append(labels)
        self._schedule.add(np.arange(first, self._inbox.next_serial), labels["time"])
        self.has_changed = True

    def labels_before(self, time: float) -> Iterator[State]:
        """Take the labels from before `time` out of the inbox, as tables in time order."""
        while len(serials := self._schedule.take(np.nextafter(time, -math.inf), _RELEASED_AT_ONCE)):
            pieces = []
            for records in self._inbox.read(np.sort(serials)):
                labels = self.join.carried_labels(records.columns["label"], records.origin)
                pieces.append(records.columns | {"label": labels})
            self._inbox.drop(serials)
            table = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
            yield rows_of(table, table["time"].argsort(kind="stable"))

    # The learners' positions

    def note_position(self, position: Position, erasures: int) -> None:
        """A learner has passed on all that it has read up to `position`, and has carried out so many `erasures`."""
        for partition in position.partitions:
            self._positions[partition] = position
            self._senders_erasures[partition] = erasures

    def position(self, inputs: Collection[Partition]) -> Position:
        """That of the learner which is furthest behind."""
        if not all(partition in self._positions for partition in inputs):
            return Position([], -math.inf, -math.inf, -math.inf)
        positions = self._positions.values()
        return Position(
            partitions=[],
            read_until=min(position.read_until for position in positions),
            labels_until=min(position.labels_until for position in positions),
            watermark=min(position.watermark for position in positions),
        )

    def erased_through(self, inputs: Collection[Partition]) -> int:
        """The latest erasure whose keys it neither holds nor can still get."""
        return min([self.erasures, *(self._senders_erasures.get(partition, 0) for partition in inputs)])

    # Saving

    def note(self) -> JoinNote:
        return JoinNote(self.repartition_offset, len(self.join), self.join.counts)

    def logs(self) -> Logs:
        return self.join.save() | {"inbox": self._inbox.save()}

    def changes(self) -> list[Records]:
        """The changelog's records for all that has changed since the last call."""
        if not self.has_changed:
            return []
        self.has_changed = False
        logs = self.logs()
        records = [*self._changelog.changes(logs), self._changelog.head(logs, self.join.counts, self.erasures)]
        if any(len(log.chunks) > self._tidy_chunks.get(name, 0) + _MOST_NEW_CHUNKS for name, log in logs.items()):
            self._tidy(logs)
        return records

    def _tidy(self, logs: Logs) -> None:
        """Move the waiting events out of memory, as a version does for a single learner."""
        tidy = {name: tidied(log) for name, log in logs.items()}
        self._tidy_chunks = {name: len(log.chunks) for name, log in tidy.items()}
        self._inbox.note_written(logs.pop("inbox"), tidy["inbox"])
        self.join.note_written(logs, tidy)
