"""A session that learns: it joins late labels, feeds the learner, and counts what becomes of each record."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..learner.labels.delays import DelayModel
from ..learner.labels.join import Joined, LabelJoin, compile_rules
from ..learner.labels.slow_outcomes import SlowOutcomes, with_table_wait
from ..learner.labels.stamps import NO_ID, Stamps
from ..learner.learner import Learner, Vitals
from ..learner.monitoring.drift_monitor import DriftMonitor
from ..learner.monitoring.recent_scores import RecentScores
from ..learner.monitoring.unknown_keys import UnknownKeySample
from ..learner.monitoring.window import Recent
from ..learner.policy.decisions import DecisionPolicy, Decisions
from ..learner.policy.quantiles import Quantiles
from ..learner.settings import JoinSettings, LearnerSettings, PolicySettings
from ..learner.sources import Sources
from ..model.arrays import Array, nest, section
from ..model.changes import Changes, Coarse
from ..model.data.schema import Rows
from ..model.errors import DeepGBMError
from ..model.logged import LoggedPredictions
from ..model.model import Model
from ..model.settings import OnlineSettings
from ..store.version import Header, IncrementalVersion, JoinCounts, Logs, Version
from .late_labels import late_labels, stamps_of
from .records.answers import Answers
from .records.events import Events
from .records.record import Record, sources_of
from .records.router import InputSettings
from .session import Session

_SLICE = 512  # records; within a slice, labels are learned after all its events are predicted


@dataclass(frozen=True)
class LearningOptions:
    learner: LearnerSettings = field(default_factory=LearnerSettings)
    join: JoinSettings = field(default_factory=JoinSettings)
    changes: OnlineSettings | None = None  # they override the version's online settings
    inputs: InputSettings = field(default_factory=InputSettings)
    executor: Executor | None = None  # refits run on it, or else in line
    free_bytes: Callable[[], int] | None = None  # the room for waiting events, if they go to a disk
    policy: PolicySettings = field(default_factory=PolicySettings)
    final_labels: bool = False  # none will be corrected, as in a table

    @property
    def lateness(self) -> float:
        return self.join.lateness


class LearningSession(Session):
    """Every event taken in is counted under one outcome, waits for its label, or is in the open mini-batch."""

    def __init__(
        self,
        version: Version,
        options: LearningOptions | None = None,
        pinned: Model | None = None,
        earlier: "LearningSession | None" = None,
    ) -> None:
        """`earlier` is the session that `version` was made from. It hands over its index of waiting events."""
        options, header = options or LearningOptions(), version.header
        joining = with_table_wait(options.join, version)
        given = options.learner, options.changes, options.executor, pinned, options.policy, joining
        self._learner = learner = Learner(version, *given)
        self.progress = progress = learner.progress
        policy = learner.stage(DecisionPolicy)
        super().__init__(
            learner.model, progress.pinned or header.version, None, options.inputs, policy, learner.stage(Quantiles)
        )
        self._pipeline = learner.pipeline
        if policy and earlier and earlier.policy:
            policy.decisions = earlier.policy.decisions  # the process's counter, which no request may lower
        self.outcomes, self._label_topic, schema = progress.outcomes, options.inputs.label_topic, self.schema
        if self._label_topic and not schema.id:
            raise DeepGBMError("--labels needs a model that was bootstrapped with --id, to join labels by")
        self._drift_monitor, self._slow_outcomes = learner.needed(DriftMonitor), learner.needed(SlowOutcomes)
        self.label_wait, self.snapshot = joining.label_wait, header.snapshot
        self.grace = joining.grace_seconds
        self.arrivals: Recent[Rows] = Recent(options.learner.score_window)
        self.damaged: dict[str, int] = {}  # how many waiting events or labels each segment has lost
        if earlier and header.reason not in ("rollback", "bootstrap", "columns"):
            learner.needed(RecentScores).carry_on_from(earlier._learner.needed(RecentScores))  # they still hold
        if not self._label_topic:
            progress.join = JoinCounts(only_class=progress.join.only_class)
        if earlier and earlier._join.origin == header.origin:
            self._join, progress.join = earlier._join, earlier.progress.join
            return
        self._join = LabelJoin(joining, header.origin, version.logs, options.free_bytes, options.final_labels)
        self._join.counts = progress.join
        self._join.guarded = learner.model.settings.guard
        events, labels = self._join.lost["events"] | self._join.lost["held"], self._join.lost["labels"]
        self.damaged = events | labels
        self._absorb(
            Joined(outcomes=Counter(lost=self._join.lost_events), label_outcomes=Counter(lost=sum(labels.values())))
        )
        if self._label_topic:
            self.await_table_rows(version, time.time())

    def await_table_rows(self, version: Version, clock: float) -> None:
        """A bootstrap's version may hold rows whose labels were still to come. They wait as any event does."""
        if awaited := section(version.arrays, "awaited"):
            stamps = Stamps(awaited["ids"], np.minimum(awaited["times"], clock))
            logged = LoggedPredictions(**section(awaited, "events"))
            self._add_to_join((logged, Sources.nowhere(len(stamps)), stamps), None)
        if early := section(version.arrays, "early"):  # labels that were captured before their events
            self.take_labels(Stamps(early["ids"], early["times"]), early["labels"])

    @property
    def model(self) -> Model:
        return self._learner.model

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        self._decoder.want_unknown_values(self._learner.needed(UnknownKeySample).has_room)
        if not self._label_topic:
            events = self._counted(self._decoder.decode(records))
            return self._learners_answers(events, self.take_rows(events.rows, sources_of(events.records)))
        pieces = []
        for start in range(0, max(len(records), 1), _SLICE):
            events, labels = self._decoder.decode_both(records[start : start + _SLICE])
            usable, reports, rejected = late_labels(labels, self.schema, clock)
            self.progress.label_outcomes["tombstone"] += labels.tombstones
            self.progress.label_outcomes["unusable"] += len(rejected)
            self._drift_monitor.note_dead_letters(why for _, why in rejected)
            self.take_reports(*reports)
            answers = self._take_events(self._counted(events), usable, clock)
            answers.rejected.extend(rejected)
            pieces.append(answers)
        return Answers.join(pieces)

    @property
    def answering(self) -> Model:
        """The pinned model, or else the live one."""
        return self._learner.pinned or self.model

    def take_rows(self, rows: Rows, sources: Sources) -> Array:
        """Each row's label is known before the next row is predicted."""
        return self._learner.process(rows, sources)

    def take_block(
        self, rows: Rows, sources: Sources, stamps: Stamps | None = None, labels: tuple[Stamps, Array] | None = None
    ) -> Array:
        """Predict all of `rows` before any is learned.

        With `stamps`, those without a label wait for it. `labels` are the late ones that came among them.
        """
        self.take_predicted((answer := self._learner.predict(rows)).logged, sources, stamps, labels)
        return answer.predictions

    def take_predicted(
        self, logged: LoggedPredictions, sources: Sources, stamps: Stamps | None, labels: tuple[Stamps, Array] | None
    ) -> None:
        if stamps is None:
            self._learner.absorb(logged, sources)
        else:
            learnable = (stamps.ids != NO_ID) | ~np.isnan(logged.labels)
            self._add_to_join((logged[learnable], sources[learnable], stamps[learnable]), labels)

    def take_reports(self, stamps: Stamps, slots: Array) -> None:
        if len(slots):
            self._absorb(self._held_back(self._join.add_reports(stamps, slots, self.model.predict), None))

    def note_others(self, dead_letters: Iterable[str], unknown_keys: Collection[str]) -> None:
        """What another learner has found in its records."""
        self._drift_monitor.note_dead_letters(dead_letters)
        self._decoder.unknown_keys.note(unknown_keys)
        self._drift_monitor.note_keys(self._decoder.unknown_keys)

    def collect_decisions(self) -> Decisions | None:
        """For the rows that `take_rows` and `take_block` have had since the last call."""
        return self._learner.collect_decisions()

    def take_labels(self, stamps: Stamps, labels: Array) -> None:
        self._add_to_join(None, (stamps, labels))

    def _add_to_join(
        self, events: tuple[LoggedPredictions, Sources, Stamps] | None, labels: tuple[Stamps, Array] | None
    ) -> None:
        self._drift_monitor.count_late_labels(len(labels[1]) if labels else 0)
        joined, new = self._join.add(events, labels, self.model.predict), events and (events[0], events[2])
        if new and joined.duplicates is not None:
            new = new[0][~joined.duplicates], new[1][~joined.duplicates]
        self._absorb(self._held_back(joined, new))
        if self._join.over_cap:
            self.advance(-math.inf)

    def advance(self, watermark: float, steps: int = sys.maxsize) -> None:
        """No record before `watermark` is expected. End those waits, some thousands in each of `steps`."""
        for _ in range(steps):
            self._absorb(self._held_back(joined := self._join.expire(watermark, self.model.predict), None))
            self._absorb(released := self._join.release(watermark, self.model.predict))
            if not (joined.more or released.more):
                break

    def _held_back(self, joined: Joined, events: tuple[LoggedPredictions, Stamps] | None) -> Joined:
        """Without the events whose labels have come sooner than another outcome's would."""
        due = self._slow_outcomes.note_join(events, joined)
        return joined if due is None else self._join.hold(joined, due)

    def _absorb(self, joined: Joined) -> None:
        progress = self.progress
        for counts, more in ((progress.outcomes, joined.outcomes), (progress.label_outcomes, joined.label_outcomes)):
            for name, count in more.items():
                counts[name] += count
        progress.waiting = len(self._join)
        if joined.labelled:
            self._learner.absorb(*joined.labelled, joined.serials)
        if joined.corrections:
            self._learner.absorb(*joined.corrections)

    def warm_up(self) -> None:
        super().warm_up()
        self._learner.warm_up()
        if self._label_topic:
            compile_rules()

    def tick(self, now: float) -> None:
        """`now` is from a clock that never goes back."""
        self._learner.tick(now)

    def flush(self) -> None:
        """Learn the open mini-batch, full or not."""
        self._learner.flush()

    def hurry(self) -> None:
        self._learner.hurry()

    @property
    def promotable(self) -> bool:
        return self._learner.promotable

    @property
    def delays(self) -> DelayModel | None:
        return self._slow_outcomes.delays

    @property
    def join_is_full(self) -> bool:
        return self._join.full

    @property
    def newest_waiting(self) -> float:
        """The record time of the last event that began to wait."""
        return self._join.newest

    def vitals(self) -> Vitals:
        return self._learner.vitals()

    def waiting_logs(self) -> Logs:
        return self._join.save()

    def save(self, parent: Header, number: int, reason: str) -> Version:
        """A copy of everything, which later learning does not change."""
        return replace(self._learner.save(parent, number, reason), logs=self._join.save())

    def save_changes(self, parent: Header, number: int, reason: str) -> IncrementalVersion:
        """As `save`, for a writer that has noted every earlier one. It copies only what they lack."""
        return IncrementalVersion(
            self._learner.header(parent, number, reason), self._learner.changes(), self._join.save()
        )

    def model_changes(self) -> Changes:
        """The part of `save_changes` that predicts. The same writer must note it."""
        return self._learner.changes(predicting=True)

    def describe_model(self) -> tuple[dict[str, Any], Coarse]:
        """What a delta needs beside the arrays."""
        return self.model.describe(), nest(model=self.model.coarse())

    def note_written(self, version: Version | IncrementalVersion, logs: Logs) -> None:
        """`version` is safe, and its waiting events are in the segments of `logs`, so memory can let them go."""
        self.version, self.snapshot = self.progress.pinned or version.header.version, version.header.snapshot
        self._join.note_written(version.logs, logs)

    def _counted(self, events: Events) -> Events:
        super()._counted(events)
        self.outcomes["bad_label"] += len(events.bad_labels)
        self.progress.unknown_keys += events.unknown_keys
        if not self._label_topic:
            self.outcomes["unlabelled"] += int(np.isnan(events.rows.labels).sum()) - len(events.bad_labels)
        self.arrivals.add(events.rows)
        self._drift_monitor.note_keys(self._decoder.unknown_keys)
        if events.unknown_fields or self.progress.unknown_columns:
            self.note_unknown(events.rows, sources_of(events.records), events.unknown_by_place())
        return events

    def note_unknown(self, rows: Rows, sources: Sources, fields: Mapping[int, Mapping[str, Any]]) -> None:
        """`fields` are those that are no column, by the place of their row."""
        self._learner.needed(UnknownKeySample).add(rows, sources, fields)

    def _learners_answers(self, events: Events, predictions: Array) -> Answers:
        rejected = events.unusable + [(events.records[position], why) for position, why in events.bad_labels.items()]
        answers = self._answers(events, predictions, rejected, self._learner.collect_decisions())
        self._drift_monitor.note_dead_letters(why for _, why in answers.rejected)
        return answers

    def _take_events(self, events: Events, labels: tuple[Stamps, Array], clock: float) -> Answers:
        if not events.records:
            self.take_labels(*labels)
            return self._learners_answers(events, np.zeros((0, self.model.task.outputs)))
        stamps = stamps_of(events, self.schema, clock)
        unlearnable = (stamps.ids == NO_ID) & np.isnan(events.rows.labels)
        self.outcomes["unlabelled"] += int(unlearnable.sum()) - len(events.bad_labels)
        predictions = self.take_block(events.rows, sources_of(events.records), stamps, labels)
        return self._learners_answers(events, predictions)
