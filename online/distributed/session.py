"""The session of one of several learners: it predicts its partitions, runs their joins, and sends what all need.

It uses the events and labels that it reads at once, so a lone learner behaves as one without `--distributed`. It also
sends them to Kafka, and skips them when it reads them back. If a round fails to commit, the session holds work that
Kafka lacks, and must be replaced. So a version is written only after the rounds in it have committed.
"""

import math
import shutil
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from ...learner.answer import Answer, Arrival
from ...learner.joiner import Joiner
from ...learner.labels.join import Joined, Labelled
from ...learner.labels.slow_outcomes import SlowOutcomes
from ...learner.labels.stamps import Stamps
from ...learner.monitoring.drift_monitor import count_reason
from ...learner.monitoring.status import LearnerNote
from ...learner.safety.guard import Guard
from ...learner.settings import JoinSettings
from ...learner.sources import Sources
from ...learner.stage import JoinNews, Role
from ...model.arrays import Array, State
from ...model.data.sampling import draws
from ...model.data.schema import Rows
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...store.version import JoinCounts, Logs, Sharing, Version
from ..learning_session import LearningOptions, LearningSession, add_counts
from ..records.answers import Answers
from ..records.events import Events
from ..records.record import Record
from . import tables
from .assignment import TO_ALL, Assignment, Outgoing, Round
from .examples import ExamplesSession
from .messages import Kind, Message, Report, TrainerNote, concatenated
from .partition_join import PartitionJoin, join_numbers, join_numbers_of_events
from .sampling import event_draws, sampled

_SLICE_RECORDS = 1024  # among several learners. Fewer have their entities' labels sooner, for more CPU
_OF_THE_TRAINER = "learned", "sampled_out", "paused"  # outcomes that are counted where the examples are learned
NewEvents = tuple[LoggedPredictions, Sources, Stamps]


class SharedSession(ExamplesSession):
    """The trainer's. Call `work_on` before it takes records."""

    _assignment: Assignment | None = None

    def __init__(
        self,
        version: Version,
        options: LearningOptions | None = None,
        pinned: Model | None = None,
        earlier: LearningSession | None = None,
    ) -> None:
        super().__init__(version, options, pinned, earlier)
        self._name = uuid.uuid4().hex
        self.round = Round(1)
        self._latest_due = -math.inf  # of the labels that its joins have given
        self._samples_waiting_events = self.pipeline.needed(SlowOutcomes).samples_waiting_events

    @property
    def assignment(self) -> Assignment:
        assert self._assignment
        return self._assignment

    def work_on(self, assignment: Assignment) -> None:
        """Take over these partitions. Their joins catch up with a change of the model's columns, and with erasures."""
        self._assignment = assignment
        erasures = self.sharing.erasures
        for join in assignment.joins.values():
            if join.join.origin != self.origin or join.erasures < max(erasures, default=0):
                self.outcomes["forgotten"] += join.renew(self.join_of, erasures)

    def _room_to_wait(self) -> tuple[JoinSettings, Callable[[], int] | None]:
        """Each of the joins has its part of --max-waiting, and keeps its events in TMPDIR."""
        settings, free_bytes = super()._room_to_wait()
        if not self.progress.sharing:
            return settings, free_bytes
        if settings.max_waiting:
            part = math.ceil(settings.max_waiting / len(self.sharing.waiting))
            settings = settings.model_copy(update={"max_waiting": part})
        return settings, lambda: shutil.disk_usage(tempfile.gettempdir()).free

    def begin_sharing(self, sharing: Sharing) -> None:
        """Let go of the waiting events, which the joins' changelogs now hold."""
        self.progress.sharing = sharing
        self._join = self.join_of({}, JoinCounts())

    def end_sharing(self, logs: Logs) -> None:
        """Take back the waiting events, which are in these merged `logs`."""
        self.flush()
        self.progress.sharing = None
        self._assignment = None
        self._join = self.join_of(logs, self.progress.join)
        self._count_waiting()

    @property
    def offers_deltas(self) -> bool:
        """Always, since the other learners need the live model even while the guard doubts it."""
        return True

    @property
    def prefers_last_good(self) -> bool:
        return self.pipeline.needed(Guard).prefers_last_good

    # Reading events and labels

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        answers = super().take(records, clock)
        self.round.records += len(records)
        for _, reason in answers.rejected:
            count_reason(self.round.report.dead_letters, reason)
        return answers

    @property
    def _slice_records(self) -> int:
        return super()._slice_records if self.assignment.is_alone else _SLICE_RECORDS

    def _count(self, events: Events) -> None:
        """Also pass on what the others need of new events: a sample, and their unknown keys."""
        named_keys = {key.encode(errors="backslashreplace") for key in self._decoder.unknown_keys.seen}
        self.round.report.named_keys = sorted(named_keys.union(self.round.report.named_keys))
        super()._count(events)
        if not self.trains:
            step = round(1 / self.sharing.sample_share)
            self.round.add(Kind.ARRIVALS, tables.table_of(events.rows[::step]))

    def take_rows(self, rows: Rows, sources: Sources, times: Array | None = None) -> Array:
        """Predict events that bring their labels, a mini-batch at a time, and make examples of them."""
        predictions = np.empty((len(rows), self.model.task.outputs))
        size = self.model.settings.online_batch_size
        for start in range(0, len(rows), size):
            span = slice(start, start + size)
            their_times = np.full(len(rows[span]), -math.inf) if times is None else times[span]
            answer = self._predict_at(rows[span], Arrival.LABELLED_EVENT, their_times)
            predictions[span] = answer.predictions
            labelled = np.flatnonzero(~np.isnan(answer.logged.labels))
            logged = answer.logged if len(labelled) == len(answer.logged) else answer.logged[labelled]
            columns = {"due": their_times[labelled]}
            examples, their_sources, columns = self._send_examples((logged, sources[span][labelled]), columns)
            with self._training(len(examples)):  # the stages have heard of these labels as they answered
                self._learner.add_to_batch(examples, their_sources, columns["due"])
        return predictions

    def _predict_waiting(self, rows: Rows, stamps: Stamps | None) -> Answer:
        assert stamps is not None
        return self._predict_at(rows, Arrival.EVENT, stamps.times)

    def _predict_at(self, rows: Rows, arrival: Arrival, times: Array) -> Answer:
        """Predict events with all that was known at the first of their record `times`, and send them to be counted."""
        self.learn_due(times[0])
        answer = self._learner.predict(rows, arrival)
        if self._entities:
            table = tables.narrowed(answer.logged, self.schema, with_labels=False)
            self.round.add(Kind.ENTITY_EVENTS, table | {"due": times})
        return answer

    def _send_examples(self, labelled: Labelled, columns: State) -> tuple[LoggedPredictions, Sources, State]:
        """Send the sample of labelled events, with their further `columns`, and return it. The others are counted."""
        logged, sources = labelled
        examples, kept = sampled(logged, sources, self.model.task, self.sharing.sample_share)
        if len(examples) < len(logged):
            self._leave_out(logged[~kept], sources[~kept], tables.rows_of(columns, ~kept))
            sources = sources[kept]
            columns = tables.rows_of(columns, kept)
        kind = Kind.CORRECTIONS if sources.corrects.any() else Kind.EXAMPLES
        self.round.add(kind, tables.table_of(examples, sources, **columns))
        return examples, sources, columns

    def _leave_out(self, logged: LoggedPredictions, sources: Sources, columns: State) -> None:
        """Labelled events that the examples stand for still count for their entities."""
        report = self.round.report
        report.unsampled += len(sources)
        report.unsampled_checksum = (report.unsampled_checksum + sources.checksum()) % 2**64
        self._learner.count_unsampled(len(sources), sources.checksum())
        if self._entities:
            table = tables.narrowed(logged, self.schema, with_labels=True) | {"due": columns["due"]}
            self.round.add(Kind.ENTITY_LABELS, table)
            self._due.add(Kind.ENTITY_LABELS, tables.widened(table, self.schema))
        if self._samples_waiting_events and "id" in columns:  # they may have been sampled at another share
            self.round.add(Kind.ENDED, {"id": columns["id"]})

    # To the joins

    def _add_to_join(self, events: NewEvents | None, labels: tuple[Stamps, Array] | None) -> None:
        """Give each event and label to its join: here at once, and elsewhere with the round."""
        if not self._assignment:  # a bootstrap's open rows, before the sharing begins
            return super()._add_to_join(events, labels)
        count = len(self.sharing.waiting)
        events_of: dict[int, NewEvents] = {}
        if events:
            logged, sources, stamps = events
            numbers = join_numbers_of_events(stamps.ids, sources.offsets, count)
            for number, places in _by_number(numbers):
                events_of[number] = logged[places], sources[places], stamps[places]
        labels_of = self._by_join(labels[0], labels[1], np.nan) if labels else {}
        self._drift_monitor.count_late_labels(len(labels[1]) if labels else 0)
        for number in events_of.keys() | labels_of.keys():
            self._give(number, events_of.get(number), labels_of.get(number))

    def take_reports(self, stamps: Stamps, slots: Array) -> None:
        for number, reports in self._by_join(stamps, np.nan, slots).items():
            self._give(number, None, reports)

    def _by_join(self, stamps: Stamps, labels: Array | float, slots: Array | float) -> dict[int, State]:
        """Labels or reports as a table for each join. A row has NaN for its `slot` or for its `label`."""
        table = {"id": stamps.ids, "time": stamps.times}
        table["label"] = np.broadcast_to(labels, len(stamps))
        table["slot"] = np.broadcast_to(slots, len(stamps)).astype(np.float64)
        numbers = join_numbers(stamps.ids, len(self.sharing.waiting))
        return {number: tables.rows_of(table, places) for number, places in _by_number(numbers)}

    def _give(self, number: int, events: NewEvents | None, labels: State | None) -> None:
        join = self.assignment.joins.get(number)
        if join is None:
            if events:
                logged, sources, stamps = events
                self.round.add(Kind.EVENTS, tables.table_of(logged, sources, id=stamps.ids, time=stamps.times), number)
            if labels:
                self.round.add(Kind.LABELS, labels, number)
            return
        is_in_order = self.assignment.is_alone and not join.has_labels
        if labels and not is_in_order:
            join.keep_labels(labels)
        if events or (labels and is_in_order):
            self._join_in(join, events, labels if is_in_order else None)

    def take_repartitioned(self, number: int, messages: list[Message]) -> None:
        """Give this learner's join what the others have sent it."""
        join = self.assignment.joins[number]
        new_events = []
        for message in messages:
            if message.position:
                join.note_position(message.position, message.erasures)
                continue
            table, removed = self._table_of(message)
            add_counts(self.outcomes, removed)
            join.has_changed = True
            if message.kind is Kind.LABELS:
                join.keep_labels(table)
            elif tables.length(table):
                new_events.append(table)
        for table in concatenated(new_events):
            order = table["time"].argsort(kind="stable")
            table = tables.rows_of(table, order) if len(new_events) > 1 else table
            events = tables.logged_in(table), tables.sources_in(table), Stamps(table["id"], table["time"])
            self._join_in(join, events, None)

    def run_joins(self, steps: int) -> None:
        """Join the labels that all learners have passed, and end the waits that are over, in at most so many steps."""
        assignment = self.assignment
        for join in assignment.joins.values():
            join.note_position(assignment.position, self.progress.erasures)
            position = join.position(assignment.inputs)
            lead = 0.0
            if math.isfinite(position.read_until):
                labels_lead = max(position.labels_until - position.read_until, 0.0)
                lead = min(assignment.lead.seconds(position.read_until), labels_lead)
            self.empty_inbox(join, position.read_until + lead)
            self._advance(join, position.watermark + lead, steps)

    def empty_inbox(self, join: PartitionJoin, until: float) -> None:
        for labels in join.labels_before(until):
            self._join_in(join, None, labels)

    def _join_in(self, join: PartitionJoin, events: NewEvents | None, labels: State | None) -> None:
        """Give one of its joins these events, and a table of labels and reports."""
        late_labels = None
        if labels:
            stamps = Stamps(labels["id"], labels["time"])
            is_report = np.isnan(labels["label"])
            if is_report.any():
                slots = labels["slot"][is_report]
                self._settle_in(join, join.join.add_reports(stamps[is_report], slots, self.model.predict))
            late_labels = stamps[~is_report], labels["label"][~is_report]
        found = join.join.add(events, late_labels, self.model.predict)
        self._settle_in(join, found, self._sample_of(events, found))
        join.has_changed = True
        if join.join.over_cap:
            self._advance(join, -math.inf, sys.maxsize)

    def _advance(self, join: PartitionJoin, watermark: float, steps: int) -> None:
        for _ in range(steps):
            expired = join.join.expire(watermark, self.model.predict)
            self._settle_in(join, expired)
            released = join.join.release(watermark, self.model.predict)
            self._hand_on(released)
            join.has_changed |= expired.has_news or released.has_news
            if not (expired.more or released.more):
                break

    # From the joins

    def _sample_of(self, events: NewEvents | None, found: Joined) -> tuple[LoggedPredictions, Stamps] | None:
        """Those of a join's new events that the sample of the waiting ones may have."""
        if not (events and self._samples_waiting_events):
            return None
        logged, sources, stamps = events
        kept = event_draws(sources) < self.sharing.sample_share
        if found.duplicates is not None:
            kept &= ~found.duplicates
        return logged[kept], stamps[kept]

    def _settle_in(
        self, join: PartitionJoin, found: Joined, waiting: tuple[LoggedPredictions, Stamps] | None = None
    ) -> None:
        """Tell the stages here and elsewhere what a join has done, and hand on what it does not hold back."""
        if not (found.has_news or waiting):
            return
        if found.times is not None and not self.assignment.is_alone:
            event_times, label_times = found.times
            self.assignment.lead.note_delays(label_times - event_times)
        if found.expired is not None:
            numbers = self.outcomes["expired"] + np.arange(len(found.expired))
            found.expired = found.expired[draws(numbers * math.pi) < self.sharing.sample_share]
            self.round.add(Kind.EXPIRED, tables.table_of(found.expired))
        if self._samples_waiting_events:
            self._send_waiting(found, waiting)
        due = self._learner.note_join(JoinNews(waiting, found))
        if due is not None:
            found = join.join.hold(found, due)
        self._hand_on(found)

    def _send_waiting(self, found: Joined, waiting: tuple[LoggedPredictions, Stamps] | None) -> None:
        """Send what keeps the trainer's sample of the waiting events up to date."""
        if waiting:
            logged, stamps = waiting
            self.round.add(Kind.WAITING, tables.table_of(logged, id=stamps.ids, time=stamps.times))
        self.round.add(Kind.EARLY_LABELS, {name: found.held[name] for name in ("id", "time", "label")})
        if found.unseen is not None:
            self.round.add(Kind.ENDED, {"id": found.unseen})

    def _hand_on(self, found: Joined) -> None:
        """Count what a join has settled, and make examples of its labelled events and its corrections."""
        add_counts(self.progress.outcomes, found.outcomes)
        add_counts(self.progress.label_outcomes, found.label_outcomes)
        if found.labelled and found.learnable_at is not None:
            columns = {"due": found.learnable_at}
            if found.times is not None and found.ids is not None:
                event_times, label_times = found.times
                columns |= {"id": found.ids, "time": event_times, "label_time": label_times}
            self._latest_due = float(found.learnable_at.max(initial=self._latest_due))
            self._learn(Kind.EXAMPLES, found.labelled, columns)
        if found.corrections:  # at a time when their events' first labels are learned
            self._learn(
                Kind.CORRECTIONS,
                found.corrections,
                {"due": np.full(len(found.corrections[0]), self._latest_due)},
            )

    def _learn(self, kind: Kind, labelled: Labelled, columns: State) -> None:
        examples, sources, columns = self._send_examples(labelled, columns)
        self._due.add(kind, tables.table_of(examples, sources, **columns))

    # Ending a round

    @property
    def joined_until(self) -> float:
        """The record time before which its events are predicted, and the labels of its joins are joined."""
        assignment = self.assignment
        joins = assignment.joins.values() if self._label_topic else ()
        return min([assignment.read_until, *(join.position(assignment.inputs).read_until for join in joins)])

    @property
    def has_news(self) -> bool:
        """Whether the open round has more to say than how far it has read."""
        joins = self.assignment.joins.values()
        return bool(self.round.records or self.round.tables or any(join.has_changed for join in joins))

    def discard_round(self) -> None:
        """Forget what would be sent, since no other learner is left to read it."""
        self.round = Round(self.round.number)

    def end_round(self, note: LearnerNote, trainer: TrainerNote | None, most_bytes: int) -> Outgoing:
        """Close the open round, and begin the next. No table in a message has more than `most_bytes`."""
        assignment = self.assignment
        sharing = self.sharing
        ended = self.round
        self.round = Round(ended.number + 1)
        report = self._completed(ended.report, note, trainer)
        self._note_report(report)
        sharing.learned_ahead[self._name] = ended.number
        template = Message(
            kind=Kind.REPORT,
            epoch=sharing.epoch,
            sender=self._name,
            round=ended.number,
            requests=sharing.requests,
            erasures=self.progress.erasures,
        )
        messages = list(ended.messages(replace(template, origin=self._origin_text), most_bytes))
        if self._label_topic and assignment.offsets:
            position = replace(template, kind=Kind.POSITION, position=assignment.position)
            messages += [(number, position) for number in range(len(sharing.waiting)) if number not in assignment.joins]
        messages.append((TO_ALL, replace(template, report=report)))
        changelogs = [(number, records) for number, join in assignment.joins.items() for records in join.changes()]
        return Outgoing([(number, message.to_bytes()) for number, message in messages], changelogs, report)

    def _completed(self, report: Report, note: LearnerNote, trainer: TrainerNote | None) -> Report:
        """The open round's report, with how far it has got and what it has counted."""
        assignment = self.assignment
        progress = self.progress
        outcomes = _news(progress.outcomes, self._shared_outcomes)
        unknown_keys = progress.unknown_keys - self._shared_unknown_keys
        self._shared_unknown_keys = progress.unknown_keys
        senders = assignment.inputs if self._label_topic else ()
        erased_through = [join.erased_through(senders) for join in assignment.joins.values()]
        return replace(
            report,
            time=time.time(),
            note=note,
            trainer=trainer,
            offsets=list(assignment.offsets.items()),
            joins={number: join.note() for number, join in assignment.joins.items()},
            joined_until=float(self.joined_until),
            newest=float(assignment.newest),
            erased_through=min([progress.erasures, *erased_through]),
            outcomes={name: count for name, count in outcomes.items() if name not in _OF_THE_TRAINER},
            label_outcomes=_news(progress.label_outcomes, self._shared_label_outcomes),
            unknown_keys=unknown_keys,
            unknown_columns=progress.unknown_columns if unknown_keys else [],
        )


class JoinerSession(SharedSession):
    """That of any other learner. It predicts with the trainer's model, and saves nothing."""

    role = Role.JOINER
    learner_class = Joiner

    @property
    def joiner(self) -> Joiner:
        assert isinstance(self._learner, Joiner)
        return self._learner


def _by_number(numbers: Array) -> list[tuple[int, Array]]:
    """Each number that occurs, with its places."""
    return [(number, np.flatnonzero(numbers == number)) for number in np.flatnonzero(np.bincount(numbers)).tolist()]


def _news(counts: dict[str, int], shared: Counter[str]) -> dict[str, int]:
    """By how much `counts` differ from the `shared` ones, which are then brought up to them."""
    news = {name: count - shared[name] for name, count in counts.items() if count != shared[name]}
    shared.update(news)
    return news
