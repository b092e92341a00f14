"""A version in memory: its header, its arrays and its logs.

A version is a numbered, immutable state of the model and of the stream's progress. Its logs hold records, such as the
events that wait for labels. A snapshot is a version that `bootstrap` or `columns` made. Scorers, the processes that
only predict, may use a version that is promoted, unless an operator has pinned another. The join matches late labels
with their events.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from ..model.arrays import State
from ..model.changes import Changes
from ..model.data.schema import Schema
from ..model.erasure import Erasure
from .log import SavedLog

FORMAT = 4
PREDICTING = ("model", "related", "entities")  # the sections of a version's arrays that a scorer needs
Logs = dict[str, SavedLog]


class JoinCounts(msgspec.Struct, kw_only=True):
    """The evidence on whether labels find their events. The first four fade as further labels come."""

    matched: float = 0.0
    stray: float = 0.0  # labels that found no event
    in_time: float = 0.0  # these two are of a sample of the events
    late: float = 0.0
    silent_for: int = 0  # events in a row that got the default label
    expected: float = 0.0  # how many other labels the first of those were predicted to get
    failing: bool = False  # nothing is promoted
    mislabelling: bool = False  # and events get a default label that is not theirs
    undone_events: tuple[int, int] = (0, -1)  # the serial numbers, first and last, of the latest that got one so
    only_class: str = ""  # the one class that is reported, while the other events get no label

    @property
    def misleading(self) -> bool:
        """The labels that are being learned are not the truth."""
        return self.mislabelling or bool(self.only_class)

    @property
    def withholds(self) -> bool:
        """Whether the state of the join keeps versions from being promoted."""
        return self.failing or bool(self.only_class)


class Change(msgspec.Struct, frozen=True):
    """Something about the events that is not as it was."""

    kind: str
    column: str  # of the model; for an unknown key its nearest one, if any
    text: str
    time: datetime
    key: str = ""  # the unknown one
    ongoing: bool = True


class UnknownKey(msgspec.Struct, frozen=True):
    """What a sample says of a key that is no column. It holds none of the values, which may be secrets."""

    key: str
    share: float  # of the events
    role: str
    replaces: str | None  # a column
    gain: float | None  # the share of the loss that it would save; None until enough labels have come


class RelatedProgress(msgspec.Struct, kw_only=True):
    """How far a related source's topic has been taken into the version's state of that source."""

    topic: str
    topic_id: str | None = None
    offsets: dict[int, int] = {}  # partition -> next offset
    counts_after: float | None = None  # seconds. The rows up to this time came from a table, and are skipped
    outcomes: dict[str, int] = {}

    @property
    def partition_offsets(self) -> dict[tuple[str, int], int]:
        return {(self.topic, index): offset for index, offset in self.offsets.items()}


class Sharing(msgspec.Struct, kw_only=True):
    """Where several learners stand in the topics between them. Those hold the waiting events meanwhile."""

    epoch: int  # random. It marks their records, since the topics may hold others from an earlier time of sharing
    group: str
    topic_ids: dict[str, str | None]  # of the inputs, and of the topics between the learners
    examples_offset: int
    repartition_offsets: list[int]  # for each of the joins, of which a partition of the events has one
    waiting: list[int]  # likewise, how many events
    learned_ahead: dict[str, int] = {}  # by a session's name, its last round that it has learned before reading it
    sample_share: float = 1.0  # of the ordinary labelled events, that the trainer gets
    requests: int = 0  # how many of an operator's have been carried out in this time of sharing
    erasures: dict[int, Erasure] = {}  # by their numbers, until every learner has carried them out


class Progress(msgspec.Struct, kw_only=True):
    """How far the stream has been taken in. The version also holds the events that are not yet learned."""

    offsets: dict[str, dict[int, int]] = {}  # topic -> partition -> next offset
    topic_ids: dict[str, str] = {}
    related: dict[str, RelatedProgress] = {}  # by the source's name
    outcomes: dict[str, int] = {}
    label_outcomes: dict[str, int] = {}
    pending: int = 0  # events in the open mini-batch
    waiting: int = 0  # events that wait for their labels
    learned_checksum: int = 0
    corrected_checksum: int = 0  # likewise, with a term for each correction of a learned event
    unsampled: int = 0  # of the learned events, those that a sample stood for, since the trainer could not keep up
    unknown_keys: int = 0
    updates: int = 0
    discarded_updates: int = 0
    refits: int = 0
    replayed: int = 0  # old rows that the network was trained on again. They count nowhere else
    rollbacks: int = 0
    undone: int = 0  # learned events that a rollback took back
    stream_time: float | None = None  # seconds since 1970 by the records' timestamps, when the latest label counted
    erased_at: float | None = None  # seconds since 1970, when keys were last erased
    paused: bool = False
    pinned: int | None = None
    replaced: tuple[int, ...] = ()  # the version before the latest new model, and its snapshot: kept for a rollback
    erasures: int = 0  # how often `forget` has been carried out
    last_request: str = ""
    changes: list[Change] = []  # the latest, oldest first
    unknown_columns: list[UnknownKey] = []
    dead_letters: dict[str, int] = {}  # by reason
    join: JoinCounts = msgspec.field(default_factory=JoinCounts)
    sharing: Sharing | None = None  # from the start of `run --distributed` until that of a `run` without the flag


class Origin(msgspec.Struct, frozen=True):
    """The snapshot under whose model something was logged, so that a later one's can still read it."""

    snapshot: int
    schema: Schema

    @classmethod
    def from_text(cls, text: str) -> "Origin":
        return msgspec.json.decode(text, type=cls)

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()


class Header(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    version: int
    parent: int | None
    model_id: str
    reason: str  # why it was written: start, events, time, shutdown, or a request's action
    time: datetime = msgspec.field(default_factory=lambda: datetime.now(UTC))
    snapshot: int  # the version, made by bootstrap or a change of columns, that this model has learned on from
    last_promoted: int  # the latest version that passed the guard's check; it may be this one
    scores: dict[str, float]
    scored_events: int = 0  # how many events `scores` cover; 0 while they are bootstrap's
    progress: Progress
    model: dict[str, Any]
    guard: dict[str, Any] = {}

    @property
    def serving(self) -> int:
        """The version that scorers load."""
        return self.progress.pinned or self.last_promoted

    @property
    def origin(self) -> Origin:
        """The snapshot and the schema that give this version's logged records their meaning."""
        return Origin(self.snapshot, msgspec.convert(self.model["schema"], Schema))

    def successor(self, number: int, reason: str, **changes: Any) -> "Header":
        """The header of the version `number` that follows this one, with `changes` to its other fields."""
        succession = {"format": FORMAT, "version": number, "parent": self.version, "time": datetime.now(UTC)}
        return msgspec.structs.replace(self, reason=reason, **succession, **changes)


@dataclass(frozen=True)
class Version:
    header: Header
    arrays: State = field(repr=False)
    logs: Logs = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class IncrementalVersion:
    """A learner's next version, with only the changed rows of its large tables."""

    header: Header
    arrays: Changes = field(repr=False)
    logs: Logs = field(repr=False)
