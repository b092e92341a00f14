"""The half of a shared session that takes in what other learners have sent to the topic of examples.

Every learner reads that topic, so that all count the same entities' events and correct by the same labels. Only the
trainer's model learns the examples. Its version says how far it has read, so each counts once.
"""

import copy
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ...learner.answer import Arrival
from ...learner.entities import Entities
from ...learner.labels.join import Joined
from ...learner.labels.rules import NOTE
from ...learner.labels.stamps import Stamps
from ...learner.monitoring.unknown_keys import MOST_KEYS
from ...learner.stage import JoinNews, Role
from ...learner.training.compute_budget import ComputeBudget
from ...model.arrays import Array, State, section
from ...model.data.schema import Rows
from ...model.model import Model
from ...store.version import Header, IncrementalVersion, JoinCounts, Origin, Sharing, Version
from ..learning_session import LearningOptions, LearningSession, add_counts
from . import tables
from .due import DueRows
from .messages import Kind, Message, Partition, Report

_WITH_EVENTS_TO_LEARN = Kind.EVENTS, Kind.EXAMPLES
_NARROW = Kind.ENTITY_EVENTS, Kind.ENTITY_LABELS


class ExamplesSession(LearningSession):
    def __init__(
        self,
        version: Version,
        options: LearningOptions | None = None,
        pinned: Model | None = None,
        earlier: LearningSession | None = None,
    ) -> None:
        super().__init__(version, options, pinned, earlier)
        self._origin_text = self.origin.to_text()
        self._entities = self.pipeline.stage(Entities)
        self._due = DueRows()
        self._join_counts: dict[int, JoinCounts] = {}
        self._erased_through: dict[Partition, int] = {}
        self.examples_taken = 0
        self.training_seconds = 0.0  # that it has spent on them
        self.shared_cpu_seconds = 0.0  # for the work that every learner repeats, or only the trainer does
        # The counts in the progress that are no news to the others: they have reported them, or it has.
        self._shared_outcomes = Counter(self.progress.outcomes)
        self._shared_label_outcomes = Counter(self.progress.label_outcomes)
        self._shared_unknown_keys = self.progress.unknown_keys

    @property
    def sharing(self) -> Sharing:
        assert self.progress.sharing
        return self.progress.sharing

    @contextmanager
    def _training(self, examples: int) -> Iterator[None]:
        """Time the work that a smaller sample would save."""
        began = time.thread_time()
        yield
        self.training_seconds += time.thread_time() - began
        self.examples_taken += examples

    def take_message(self, message: Message) -> None:
        """Take in the next message of the topic of examples, unless it has learned that before it was sent."""
        began = time.thread_time()
        if message.report:  # only in the topic's order, as earlier messages may still need an erasure
            for partition, _ in message.report.offsets:
                self._erased_through[partition] = message.report.erased_through
        learned_ahead = self.sharing.learned_ahead
        if message.round <= learned_ahead.get(message.sender, 0):
            if message.report and message.round == learned_ahead[message.sender]:
                del learned_ahead[message.sender]
        elif message.report:
            self._count_report(message.report)
            self._note_report(message.report)
        else:
            table, removed = self._table_of(message)
            self._count_shared(removed)
            if tables.length(table):
                self._take_table(message.kind, table)
        self.shared_cpu_seconds += time.thread_time() - began

    def _table_of(self, message: Message) -> tuple[State, Counter[str]]:
        """The message's table as this model has it, and the outcomes of the events that it can no longer learn."""
        table = message.table
        removed = Counter[str]()
        origin = self.origin if message.origin == self._origin_text else Origin.from_text(message.origin)
        if message.kind in _NARROW:
            table = tables.widened(table, origin.schema)
        if later := [erasure for number, erasure in self.sharing.erasures.items() if number > message.erasures]:
            erased = tables.are_erased(table, later)
            removed["forgotten"] = int(erased.sum())
            table = tables.rows_of(table, ~erased)
        if origin != self.origin:
            without_class = tables.have_lost_classes(table, origin.schema, self.schema)
            removed["bad_label"] = int(without_class.sum())
            table = tables.rows_of(table, ~without_class)
            if tables.length(table):
                table = tables.carried_table(table, origin.schema, self.schema, self.model.predict)
        return table, removed if message.kind in _WITH_EVENTS_TO_LEARN else Counter()

    def _take_table(self, kind: Kind, table: State) -> None:
        """Pass another learner's table to the stages that need its `kind`, or queue it until it is due."""
        match kind:
            case Kind.ARRIVALS:
                self._watch(Rows(**section(table, "events")))
            case Kind.WAITING:
                with self._training(0):
                    events = tables.logged_in(table), Stamps(table["id"], table["time"])
                    self._learner.note_join(JoinNews(events, Joined()))
            case Kind.EARLY_LABELS:
                self._learner.note_join(JoinNews(None, Joined(held=_as_notes(table))))
            case Kind.EXPIRED:
                self._learner.note_join(JoinNews(None, Joined(expired=tables.logged_in(table))))
            case Kind.ENDED:
                self._learner.note_join(JoinNews(None, Joined(unseen=table["id"])))
            case _:
                self._note_delays(table)
                self._due.add(kind, table)

    def _watch(self, rows: Rows) -> None:
        """Look for drift in another learner's events."""
        self.arrivals.add(rows)
        self._drift_monitor.observe(rows, Arrival.EVENT)
        if budget := self.pipeline.stage(ComputeBudget):
            budget.observe(rows, Arrival.EVENT)

    def _note_delays(self, table: State) -> None:
        """Tell the stages how late the labels of examples came. Their join has already held back what it should."""
        if "label_time" in table:
            labelled = tables.logged_in(table), tables.sources_in(table)
            found = Joined(labelled, times=(table["time"], table["label_time"]), ids=table["id"])
            with self._training(0):
                self._learner.note_join(JoinNews(None, found))

    def learn_due(self, until: float) -> None:
        """Count the others' events, and learn the labels, that were known by the record time `until`."""
        began = time.thread_time()
        entities = self._entities
        for kind, table in self._due.take(until):
            if kind in (Kind.EXAMPLES, Kind.CORRECTIONS):
                with self._training(tables.length(table)):
                    self._learner.absorb(tables.logged_in(table), tables.sources_in(table), None, table["due"])
            elif entities and kind is Kind.ENTITY_EVENTS:
                entities.features.count_late(Rows(**section(table, "events")))
            elif entities and not (self.progress.paused or self.progress.join.misleading):
                entities.review(tables.logged_in(table))
        self.shared_cpu_seconds += time.thread_time() - began

    def flush(self) -> None:
        self.learn_due(math.inf)
        super().flush()

    def save(self, parent: Header, number: int, reason: str) -> Version:
        self.learn_due(math.inf)  # a version's offset is past them
        return super().save(parent, number, reason)

    def save_changes(self, parent: Header, number: int, reason: str) -> IncrementalVersion:
        self.learn_due(math.inf)
        return super().save_changes(parent, number, reason)

    def _count_shared(self, outcomes: Counter[str] | dict[str, int]) -> None:
        """Count outcomes that every learner hears of, so that this one need not report them."""
        add_counts(self.progress.outcomes, outcomes)
        self._shared_outcomes.update(outcomes)

    def _count_report(self, report: Report) -> None:
        """Add what another learner has counted."""
        progress = self.progress
        self._count_shared(report.outcomes)
        add_counts(progress.label_outcomes, report.label_outcomes)
        self._shared_label_outcomes.update(report.label_outcomes)
        progress.unknown_keys += report.unknown_keys
        self._shared_unknown_keys += report.unknown_keys
        self._learner.count_unsampled(report.unsampled, report.unsampled_checksum)
        self._drift_monitor.count_late_labels(report.label_outcomes.get("joined", 0))
        if self.trains:
            by_key = {column.key: column for column in (*progress.unknown_columns, *report.unknown_columns)}
            progress.unknown_columns = list(by_key.values())[-MOST_KEYS:]
            self.note_others(Counter(report.dead_letters).elements(), [key.decode() for key in report.named_keys])

    def _note_report(self, report: Report) -> None:
        """Note how far a learner has got, and how its joins stand.

        Offsets never move back: the trainer notes each report that it sends at once, and may read older ones later.
        """
        sharing = self.sharing
        for (topic, index), offset in report.offsets:
            offsets = self.progress.offsets.setdefault(topic, {})
            offsets[index] = max(offsets.get(index, 0), offset)
        for number, note in report.joins.items():
            if note.repartition_offset >= sharing.repartition_offsets[number]:
                sharing.repartition_offsets[number] = note.repartition_offset
                sharing.waiting[number] = note.waiting
                self._join_counts[number] = copy.copy(note.counts)
        if self._join_counts and self._label_topic:
            self.progress.join = _combined(list(self._join_counts.values()), self.progress.join.only_class)
        self._count_waiting()

    def drop_finished_erasures(self, inputs: list[Partition]) -> None:
        """Keep an erasure's hashes only until the owners of all `inputs` have carried it out."""
        finished = min(self._erased_through.get(partition, 0) for partition in inputs)
        erasures = self.sharing.erasures
        self.sharing.erasures = {number: erasure for number, erasure in erasures.items() if number > finished}

    @property
    def trains(self) -> bool:
        return self.role is Role.LEARNER


def _as_notes(labels: State) -> Array:
    """A table of labels as the join's notes of them."""
    notes = np.zeros(tables.length(labels), NOTE)
    for name, column in labels.items():
        notes[name] = column
    return notes


def _combined(joins: list[JoinCounts], only_class: str) -> JoinCounts:
    """The health of several joins as that of one. Each has a random part of the ids, so the verdict goes by a vote."""
    return JoinCounts(
        matched=sum(join.matched for join in joins),
        stray=sum(join.stray for join in joins),
        in_time=sum(join.in_time for join in joins),
        late=sum(join.late for join in joins),
        silent_for=min(join.silent_for for join in joins) * len(joins),
        expected=min(join.expected for join in joins),
        failing=2 * sum(join.failing for join in joins) >= len(joins),
        mislabelling=2 * sum(join.mislabelling for join in joins) >= len(joins),
        only_class=only_class,
    )
