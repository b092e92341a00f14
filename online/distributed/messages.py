"""What learners send each other. All that one sends in a Kafka transaction is a round, which ends with its report.

An event waits at the join that its id's hash names, so events and labels for another learner's join are repartitioned.
All else goes to the topic of examples, which every learner reads. Each message stands by itself, and most hold a
table: arrays with a row for each event or label.
"""

import itertools
from collections.abc import Iterator
from enum import IntEnum, auto

import msgspec
import numpy as np

from ...learner.monitoring.status import LearnerNote
from ...model.arrays import State
from ...store.version import JoinCounts, UnknownKey

Partition = tuple[str, int]  # a topic, and an index in it


class Kind(IntEnum):
    """What a message holds. A round sends them in this order."""

    # To one join.
    EVENTS = auto()  # predicted, and to wait for their labels
    LABELS = auto()  # and reports of where candidates were shown
    POSITION = auto()

    # To all learners.
    ARRIVALS = auto()  # a sample of the new events, to watch for drift
    ENTITY_EVENTS = auto()  # every new event, with only the columns that entities read
    WAITING = auto()  # a sample of the events that have begun to wait
    EARLY_LABELS = auto()  # of events that sit out their waits
    EXAMPLES = auto()  # a sample of the labelled events
    CORRECTIONS = auto()
    ENTITY_LABELS = auto()  # the other labelled events, with only the columns that entities read
    EXPIRED = auto()  # a sample of the events whose waits have ended without a label
    ENDED = auto()  # the ids of events that wait no longer, and are not among the examples
    REPORT = auto()


class Position(msgspec.Struct, frozen=True):
    """How far a learner has read its partitions, in the records' time."""

    partitions: list[Partition]
    read_until: float  # it has passed on every earlier record that they have held so far
    labels_until: float  # and every such label, which is later in a backlog
    watermark: float  # no earlier record is expected


class JoinNote(msgspec.Struct):
    """How one join stands."""

    repartition_offset: int
    waiting: int
    counts: JoinCounts


class TrainerNote(msgspec.Struct, kw_only=True):
    """What the trainer tells the others."""

    version: int  # the number that answers carry
    delta_writer: str
    delta_step: int
    sample_share: float
    rollbacks: int  # in its latest version
    stand_in: int | None  # the version whose predictions to publish while the guard doubts the live model
    only_class: str


class Report(msgspec.Struct, kw_only=True):
    """What a round has covered and counted."""

    time: float = 0.0  # of day
    note: LearnerNote | None = None
    trainer: TrainerNote | None = None
    offsets: list[tuple[Partition, int]] = []  # the next one in each of its partitions
    joins: dict[int, JoinNote] = {}
    joined_until: float = 0.0  # the record time before which its events are predicted, and its labels joined
    newest: float = 0.0  # the latest record time that it has read
    erased_through: int = 0  # the latest erasure that all of its joins and their senders have carried out
    outcomes: dict[str, int] = {}
    label_outcomes: dict[str, int] = {}
    unsampled: int = 0  # labelled events that the examples stand for
    unsampled_checksum: int = 0
    dead_letters: dict[str, int] = {}  # by their reason
    unknown_keys: int = 0
    named_keys: list[bytes] = []
    unknown_columns: list[UnknownKey] = []


class Message(msgspec.Struct, kw_only=True):
    kind: Kind
    epoch: int
    sender: str  # names one session of one process
    round: int
    # What the sender's model was like: how many requests and erasures it had had, and the text of its `Origin`.
    requests: int
    erasures: int
    origin: str = ""
    arrays: dict[str, tuple[str, list[int], memoryview]] = {}  # each with its type and shape
    position: Position | None = None
    report: Report | None = None

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> "Message":
        return msgspec.msgpack.decode(data, type=cls)

    @property
    def table(self) -> State:
        """A writable copy of its arrays."""
        table = {}
        for name, (dtype, shape, data) in self.arrays.items():
            table[name] = np.frombuffer(data, dtype).reshape(shape).copy()
        return table

    def with_tables(self, tables: list[State], most_bytes: int) -> Iterator["Message"]:
        """Copies of this message that together hold the rows of `tables`, in order, at most `most_bytes` in each."""
        for table in concatenated(tables):
            rows = len(next(iter(table.values())))
            row_bytes = sum(array.nbytes for array in table.values()) // rows
            step = max(most_bytes // row_bytes, 1)
            for start in range(0, rows, step):
                pieces = {name: np.ascontiguousarray(array[start : start + step]) for name, array in table.items()}
                packed = {
                    name: (piece.dtype.str, list(piece.shape), piece.ravel().view(np.uint8).data)
                    for name, piece in pieces.items()
                }
                yield msgspec.structs.replace(self, arrays=packed)


def concatenated(tables: list[State]) -> Iterator[State]:
    """The same rows, with neighbouring tables as one where they have the same columns."""
    for _, alike in itertools.groupby(tables, _columns_of):
        first, *others = alike
        if not others:
            yield first
        else:
            yield {name: np.concatenate([first[name], *(table[name] for table in others)]) for name in first}


def _columns_of(table: State) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in table.items()}
