"""The partitions that Kafka has given one learner, with their joins, and what it has yet to send of their work."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from ...model.arrays import State
from .changelog import Records
from .messages import Kind, Message, Partition, Position, Report
from .pacing import LabelLead
from .partition_join import PartitionJoin
from .tables import length

TO_ALL = -1  # in the place of a join's number: the message goes to the topic of examples


@dataclass
class Assignment:
    offsets: dict[Partition, int]  # the next one in each of its partitions
    joins: dict[int, PartitionJoin]  # by their numbers, which are those of its partitions of the events
    inputs: list[Partition]  # of all learners
    lead: LabelLead = field(default_factory=LabelLead)
    read_until: float = -math.inf
    labels_until: float = -math.inf
    watermark: float = -math.inf
    is_complete: bool = False  # it has read all that its partitions held at the last fetch
    newest: float = -math.inf  # the latest record time that it has read

    @property
    def is_alone(self) -> bool:
        return len(self.offsets) >= len(self.inputs)

    @property
    def position(self) -> Position:
        return Position(list(self.offsets), self.read_until, self.labels_until, self.watermark)


class Outgoing(NamedTuple):
    """A finished round, as Kafka records."""

    messages: list[tuple[int, bytes]]  # each with its join's number, or TO_ALL
    changelogs: list[tuple[int, Records]]  # likewise
    report: Report


@dataclass
class Round:
    """What a learner has done since it last sent."""

    number: int
    report: Report = field(default_factory=Report)
    records: int = 0  # that it has taken from its partitions
    tables: dict[tuple[Kind, int], list[State]] = field(default_factory=lambda: defaultdict(list))

    def add(self, kind: Kind, table: State, join: int = TO_ALL) -> None:
        if length(table):
            self.tables[kind, join].append(table)

    def messages(self, template: Message, most_bytes: int) -> Iterator[tuple[int, Message]]:
        """Its tables in copies of `template`, each with its join's number or TO_ALL."""
        for (kind, join), tables in sorted(self.tables.items()):
            for message in replace(template, kind=kind).with_tables(tables, most_bytes):
                yield join, message
