"""A session that learns: it joins late labels, feeds the learner, and counts what becomes of each record.

Events either bring their labels, or wait in the join until a topic of labels has theirs. `Stamps` are the ids and times
by which the two meet, and `Sources` the events' places in their topic. `run`, the backtest and `OnlineModel` drive it.
"""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from ..learner.answer import Answer, Decisions
from ..learner.correction import CorrectionStage
from ..learner.labels.delays import DelayModel
from ..learner.labels.join import Joined, LabelJoin, compile_rules
from ..learner.labels.slow_outcomes import SlowOutcomes, with_table_wait
from ..learner.labels.stamps import NO_ID, Stamps
from ..learner.learner import Learner, Vitals
from ..learner.monitoring.drift_monitor import DriftMonitor
from ..learner.monitoring.recent_scores import RecentScores
from ..learner.monitoring.unknown_keys import UnknownKeySample
from ..learner.monitoring.window import Recent
from ..learner.settings import JoinSettings, LearnerSettings, PolicySettings
from ..learner.sources import Sources
from ..learner.stage import JoinNews, Role
from ..model.arrays import Array, nest, section
from ..model.changes import Changes, Coarse
from ..model.correction.correction import ForeseenLabels
from ..model.data.schema import Rows
from ..model.errors import DeepGBMError
from ..model.logged import LoggedPredictions
from ..model.model import Model
from ..model.settings import OnlineSettings
from ..store.version import Header, IncrementalVersion, JoinCounts, Logs, Version
from .deferred_labels import DeferredLabels
from .late_labels import late_labels, rejected_by_learner, stamps_of
from .records.answers import Answers
from .records.events import Events
from .records.record import Record, record_times, sources_of
from .records.router import InputSettings
from .session import Session

# Within a slice, labels are learned after all its events are predicted. A longer one takes less CPU, and learns later.
_SLICE_RECORDS = 512
_LONGEST_SLICE_RECORDS = 2048  # it bounds the working memory
_SLICES_IN_LAG = 48  # where labels come long after their events, a slice grows. At 16 that cost 0.8% of the loss
_REASONS_FOR_ANOTHER_MODEL = "rollback", "bootstrap", "replace", "columns", "forget"  # of a version


@dataclass(frozen=True)
class LearningOptions:
    learner: LearnerSettings = field(default_factory=LearnerSettings)
    join: JoinSettings = field(default_factory=JoinSettings)
    changes: OnlineSettings | None = None  # they override the version's online settings
    inputs: InputSettings = field(default_factory=InputSettings)
    executor: Executor | None = None  # refits run on it, and replay waits for `use_idle_time`; or else in line
    free_bytes: Callable[[], int] | None = None  # the room for waiting events, if they go to a disk
    policy: PolicySettings = field(default_factory=PolicySettings)
    final_labels: bool = False  # none will be corrected, as in a table

    @property
    def lateness(self) -> float:
        """Seconds by which records are usually out of order."""
        return self.join.lateness


def add_counts(totals: dict[str, int], more: Mapping[str, int]) -> None:
    """Add each of `more` to the total of that name."""
    for name, count in more.items():
        totals[name] += count


class LearningSession(Session):
    """Every event taken in is counted under one outcome, waits for its label, or is in the open mini-batch."""

    role = Role.LEARNER
    learner_class: ClassVar[type[Learner]] = Learner

    def __init__(
        self,
        version: Version,
        options: LearningOptions | None = None,
        pinned: Model | None = None,
        earlier: "LearningSession | None" = None,
    ) -> None:
        """Go on learning from `version`, and publish the predictions of `pinned` if there is such a model.

        `earlier` is this process's session from before an operator's request made `version`. It hands over what still
        holds, such as its index of waiting events.
        """
        options = options or LearningOptions()
        header = version.header
        join_settings = with_table_wait(options.join, version)
        learner = self.learner_class(
            version,
            options.learner,
            options.changes,
            options.executor,
            pinned,
            options.policy,
            join_settings,
            role=self.role,
        )
        self._learner = learner
        self.progress = learner.progress
        self._set_up(learner.pipeline, self.progress.pinned or header.version, options.inputs)
        self.outcomes = self.progress.outcomes
        self._label_topic = options.inputs.label_topic
        if self._label_topic and not self.schema.id:
            raise DeepGBMError("--labels needs a model that was bootstrapped with --id, to join labels by")
        self._drift_monitor = learner.needed(DriftMonitor)
        self._unknown_sample = learner.needed(UnknownKeySample)
        self.label_wait = join_settings.label_wait
        self.grace = join_settings.grace_seconds
        self._join_settings = join_settings
        self._options = options
        self.origin = header.origin
        self._deferred: DeferredLabels | None = None  # only during `take_among_labels`
        self.snapshot = header.snapshot
        self.arrivals: Recent[Rows] = Recent(options.learner.score_window)  # the latest events, labelled or not
        self.damaged: dict[str, int] = {}  # how many waiting events or labels each segment has lost

        if earlier:
            self._take_figures_of(earlier, header)
        if not self._label_topic:
            self.progress.join = JoinCounts(only_class=self.progress.join.only_class)
        if earlier and earlier.origin == self.origin and header.reason != "forget":
            self._join: LabelJoin = earlier._join
            self.progress.join = earlier.progress.join
        else:
            self._open_join(version)

    def _take_figures_of(self, earlier: "LearningSession", header: Header) -> None:
        """Carry on the earlier session's count of decisions, and its rolling scores if the model is the same."""
        if self.policy and earlier.policy:
            self.policy.decisions = earlier.policy.decisions  # the process's counter, which no request may lower
        scores = self.pipeline.stage(RecentScores)
        if scores and header.reason not in _REASONS_FOR_ANOTHER_MODEL:
            scores.carry_on_from(earlier.pipeline.needed(RecentScores))

    def join_of(self, logs: Logs, counts: JoinCounts) -> LabelJoin:
        """A join with this session's settings, which goes on from these `logs` and `counts`."""
        settings, free_bytes = self._room_to_wait()
        join = LabelJoin(settings, self.origin, logs, free_bytes, self._options.final_labels)
        join.counts = counts
        join.guarded = self.model.settings.guard
        join.gives_expired = self.quantiles is not None
        return join

    def _room_to_wait(self) -> tuple[JoinSettings, Callable[[], int] | None]:
        """A join's settings, and what tells it the room on the disk that has its events."""
        return self._join_settings, self._options.free_bytes

    def _open_join(self, version: Version) -> None:
        """Start the join from the version's waiting events and labels, and count those that damage has lost."""
        self._join = self.join_of(version.logs, self.progress.join)
        lost = self._join.lost
        self.damaged = lost["events"] | lost["held"] | lost["labels"]
        lost_labels = sum(lost["labels"].values())
        self._absorb(Joined(outcomes=Counter(lost=self._join.lost_events), label_outcomes=Counter(lost=lost_labels)))
        if self._label_topic:
            self.await_table_rows(version, time.time())

    def await_table_rows(self, version: Version, clock: float) -> None:
        """Give the join what a bootstrap's table left open: rows whose labels were still to come, and early labels.

        The rows wait as any event does. One whose time is after `clock` waits from `clock`.
        """
        if awaited := section(version.arrays, "awaited"):
            stamps = Stamps(awaited["ids"], np.minimum(awaited["times"], clock))
            logged = LoggedPredictions(**section(awaited, "events"))
            self._add_to_join((logged, Sources.nowhere(len(stamps)), stamps), None)
        if early := section(version.arrays, "early"):  # labels that were captured before their events
            self.take_labels(Stamps(early["ids"], early["times"]), early["labels"])

    @property
    def answering(self) -> Model:
        """The model whose predictions are published: the pinned one, or else the live one."""
        return self._learner.pinned or self.model

    def warm_up(self) -> None:
        """Compile the inner loops now, rather than while an event waits: with late labels, the join's too."""
        super().warm_up()
        if self._label_topic:
            compile_rules()

    # Taking records

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        """Decode, answer and learn a batch of records, which are in time order. `clock` is the time now."""
        self._decoder.want_unknown_values(self._unknown_sample.has_room)
        if not self._label_topic:
            events = self._timed(self._decoder.decode(records))
            self._count(events)
            predictions = self.take_rows(events.rows, sources_of(events.records), record_times(events.records, clock))
            return self._answers_with_decisions(events, predictions)
        size = self._slice_records
        starts = range(0, max(len(records), 1), size)
        return Answers.join([self._take_slice(records[start : start + size], clock) for start in starts])

    @property
    def _slice_records(self) -> int:
        return min(max(self._join.shortest_lag // _SLICES_IN_LAG, _SLICE_RECORDS), _LONGEST_SLICE_RECORDS)

    def _take_slice(self, records: Sequence[Record], clock: float) -> Answers:
        """Take records of both topics: predict the events, and give them and the late labels to the join."""
        events, label_records = self._decoder.decode_both(records)
        events = self._timed(events)
        late = late_labels(label_records, self.schema, clock)
        self.progress.label_outcomes["tombstone"] += label_records.tombstones
        self.progress.label_outcomes["unusable"] += len(late.rejected)
        self._drift_monitor.note_dead_letters(reason for _, reason in late.rejected)
        self.take_reports(*late.reports)
        self._count(events)
        predictions = self._predict_and_join(events, late.labels, clock)
        answers = self._answers_with_decisions(events, predictions)
        answers.rejected.extend(late.rejected)
        return answers

    def _predict_and_join(self, events: Events, labels: tuple[Stamps, Array], clock: float) -> Array:
        """Predict decoded events, and give them and the late `labels` to the join. Returns [n, outputs]."""
        if not events.records:
            self.take_labels(*labels)
            return np.zeros((0, self.model.task.outputs))
        stamps = stamps_of(events, self.schema, clock)
        can_get_no_label = (stamps.ids == NO_ID) & np.isnan(events.rows.labels)
        self.outcomes["unlabelled"] += int(can_get_no_label.sum()) - len(events.bad_labels)
        return self.take_block(events.rows, sources_of(events.records), stamps, labels)

    def _count(self, events: Events) -> None:
        """Count the records of a decoded batch that will not be learned, and note its rows and unknown keys."""
        super()._count(events)
        self.outcomes["bad_label"] += len(events.bad_labels)
        if not self._label_topic:
            self.outcomes["unlabelled"] += int(np.isnan(events.rows.labels).sum()) - len(events.bad_labels)
        self.arrivals.add(events.rows)
        self.progress.unknown_keys += events.unknown_keys
        self._drift_monitor.note_keys(self._decoder.unknown_keys)
        if events.unknown_fields or self.progress.unknown_columns:
            self.note_unknown(events.rows, sources_of(events.records), events.unknown_by_place())

    def _answers_with_decisions(self, events: Events, predictions: Array) -> Answers:
        """All that is to be published for events that the learner has just predicted. It notes the dead letters."""
        answers = self._answers(events, predictions, rejected_by_learner(events), self._learner.collect_decisions())
        self._drift_monitor.note_dead_letters(reason for _, reason in answers.rejected)
        return answers

    def note_unknown(self, rows: Rows, sources: Sources, fields: Mapping[int, Mapping[str, Any]]) -> None:
        """Sample the `fields` that are no column, given by their row's place, so that `status` can judge them."""
        self._unknown_sample.add(rows, sources, fields)

    def note_others(self, dead_letters: Iterable[str], unknown_keys: Collection[str]) -> None:
        """Note the reasons for dead letters, and the unknown keys, that another learner has found in its records."""
        self._drift_monitor.note_dead_letters(dead_letters)
        self._decoder.unknown_keys.note(unknown_keys)
        self._drift_monitor.note_keys(self._decoder.unknown_keys)

    # Taking decoded rows

    def take_rows(self, rows: Rows, sources: Sources, times: Array | None = None) -> Array:
        """Predict and learn rows, from these `times`, each labelled before the next row. Returns [n, outputs]."""
        return self._learner.process(rows, sources, times)

    def take_labelled_block(self, rows: Rows, sources: Sources, times: Array | None) -> Array:
        """As `take_rows`, but all are predicted before any is learned."""
        answer = self._learner.predict(rows)
        self._learner.absorb(answer.logged, sources, times=times)
        return answer.predictions

    def take_block(
        self, rows: Rows, sources: Sources, stamps: Stamps | None = None, labels: tuple[Stamps, Array] | None = None
    ) -> Array:
        """Predict all of `rows` before any is learned. Returns [n, outputs].

        With `stamps`, those without a label wait for it. `labels` are the late ones that came among them.
        """
        answer = self._predict_waiting(rows, stamps)
        logged = answer.logged
        if stamps is None:
            self._learner.absorb(logged, sources)
        else:
            is_learnable = (stamps.ids != NO_ID) | ~np.isnan(logged.labels)
            learnable = slice(None) if is_learnable.all() else is_learnable
            self._add_to_join((logged[learnable], sources[learnable], stamps[learnable]), labels)
        return answer.predictions

    def _predict_waiting(self, rows: Rows, stamps: Stamps | None) -> Answer:
        """Predict events whose labels are not read yet."""
        return self._learner.predict(rows)

    def take_labels(self, stamps: Stamps, labels: Array) -> None:
        """Give late labels to the join, and the events that they settle to the learner."""
        self._add_to_join(None, (stamps, labels))

    def take_reports(self, stamps: Stamps, slots: Array) -> None:
        """Tell the join in which `slots` chosen candidates were shown, and learn the events that this settles."""
        if len(slots):
            self._settle(self._join.add_reports(stamps, slots, self.model.predict))

    def collect_decisions(self) -> Decisions | None:
        """Hand over the decisions on the rows that `take_rows` and `take_block` have had since the last call."""
        return self._learner.collect_decisions()

    # Taking a stretch of a replay

    def to_spare(self) -> tuple[int, int]:
        """The most that `take_among_labels` may have: rows that become learnable, and events and labels in all."""
        settings = self._join_settings
        if settings.max_waiting or settings.corrections:  # then a replay cannot foresee what the join does
            return 0, 0
        return self._learner.labels_to_spare(), self._learner.records_to_spare()

    def take_among_labels(
        self, rows: Rows, sources: Sources, stamps: Stamps, labels: tuple[Stamps, Array], outcomes: tuple[Array, Array]
    ) -> Array:
        """Predict `rows` at once, as they would be one by one while `labels` come and waits end. Returns [n, outputs].

        All must be within `to_spare`, so that only the correction changes from one row to the next. `outcomes` are the
        labels [n] that the join will give `rows`, and the times [n] at which it will.
        """
        label_stamps, values = labels
        for_new_rows = np.isin(label_stamps.ids, stamps.ids)
        end = stamps.times[-1]

        # Settle the earlier events first, so that the correction can be told when each of their labels counts.
        deferred = DeferredLabels()
        self._deferred = deferred
        self.take_labels(label_stamps[~for_new_rows], values[~for_new_rows])
        self.advance(end)
        correction = self._learner.stage(CorrectionStage)
        if correction:
            new_labels, new_label_times = outcomes
            label_times = np.concatenate([*deferred.times, new_label_times])
            correction.foreseen = ForeseenLabels(list(deferred.logged), new_labels, label_times, stamps.times)

        predictions = self.take_block(rows, sources, stamps, (label_stamps[for_new_rows], values[for_new_rows]))
        self.advance(end)

        self._deferred = None
        if deferred.logged:
            self._learner.absorb(*deferred.in_time_order())
        if correction:
            correction.foreseen = None
        return predictions

    # The join

    def _add_to_join(
        self, events: tuple[LoggedPredictions, Sources, Stamps] | None, labels: tuple[Stamps, Array] | None
    ) -> None:
        """Give events and late labels to the join, and learn what it settles. If too many wait, the oldest go."""
        if labels:
            _, values = labels
            self._drift_monitor.count_late_labels(len(values))
        joined = self._join.add(events, labels, self.model.predict)
        new_events = None
        if events:
            logged, _, stamps = events
            new_events = logged, stamps
            if joined.duplicates is not None:
                new_events = logged[~joined.duplicates], stamps[~joined.duplicates]
        self._settle(joined, new_events)
        if self._join.over_cap:
            self.advance(-math.inf)

    def advance(self, watermark: float, steps: int = sys.maxsize) -> None:
        """End the waits and the holds that are over, now that no record from before `watermark` is expected.

        It ends some thousands in each step, and takes at most `steps`.
        """
        for _ in range(steps):
            expired = self._join.expire(watermark, self.model.predict)
            self._settle(expired)
            released = self._join.release(watermark, self.model.predict)
            self._absorb(released)
            if not (expired.more or released.more):
                break

    def _settle(self, joined: Joined, new_events: tuple[LoggedPredictions, Stamps] | None = None) -> None:
        """Tell the stages what the join has done, and learn its labelled events, less those that they hold back."""
        due = self._learner.note_join(JoinNews(new_events, joined))
        if due is not None:
            joined = self._join.hold(joined, due)
        self._absorb(joined)

    def _absorb(self, joined: Joined) -> None:
        """Count what the join has settled, and give its labelled events and its corrections to the learner."""
        add_counts(self.progress.outcomes, joined.outcomes)
        add_counts(self.progress.label_outcomes, joined.label_outcomes)
        self._count_waiting()
        if self._deferred is not None:
            self._deferred.add(joined)
        elif joined.labelled:
            self._learner.absorb(*joined.labelled, joined.serials, joined.learnable_at)
        if joined.corrections:
            self._learner.absorb(*joined.corrections)

    def _count_waiting(self) -> None:
        sharing = self.progress.sharing
        self.progress.waiting = len(self._join) + (sum(sharing.waiting) if sharing else 0)

    @property
    def delays(self) -> DelayModel | None:
        """What is known of how late the labels come."""
        return self.pipeline.needed(SlowOutcomes).delays

    @property
    def join_is_full(self) -> bool:
        return self._join.full

    @property
    def newest_waiting(self) -> float:
        """The record time of the last event that began to wait."""
        return self._join.newest

    # The learner

    def tick(self, now: float) -> None:
        """Let the learner do what is due, such as an old mini-batch. `now` is from a clock that never goes back."""
        self._learner.tick(now)

    def use_idle_time(self) -> bool:
        """Do about a millisecond of the work that can wait, while no record does. False if there is none."""
        return self._learner.use_idle_time()

    @property
    def labels_until_update(self) -> int:
        return self._learner.room

    def flush(self) -> None:
        """Learn the open mini-batch, full or not."""
        self._learner.flush()

    def hurry(self) -> None:
        """Learn the open mini-batch before scorers are updated, unless the user has said how long it waits."""
        self._learner.hurry()

    @property
    def promotable(self) -> bool:
        """Whether scorers may predict with the live model."""
        return self._learner.promotable

    @property
    def offers_deltas(self) -> bool:
        return self.promotable

    def vitals(self) -> Vitals:
        """The models, the latest events and the guard's verdict, for the metrics."""
        return self._learner.vitals()

    # Saving

    def waiting_logs(self) -> Logs:
        """The join's waiting events and labels, in the form in which a version holds them."""
        return self._join.save()

    def save(self, parent: Header, number: int, reason: str) -> Version:
        """The version after `parent`: a copy of everything, which later learning does not change."""
        return replace(self._learner.save(parent, number, reason), logs=self._join.save())

    def save_changes(self, parent: Header, number: int, reason: str) -> IncrementalVersion:
        """The version after `parent`, for a writer that has noted every earlier one. It copies only the changes."""
        header = self._learner.header(parent, number, reason)
        return IncrementalVersion(header, self._learner.changes(), self._join.save())

    def model_changes(self) -> Changes:
        """What has changed in the arrays that scorers need, for a delta. The writer of the versions must note it."""
        return self._learner.changes(predicting=True)

    def describe_model(self) -> tuple[dict[str, Any], Coarse]:
        """What a delta needs beside the arrays: the model's description, and which arrays it may send coarsely."""
        return self.model.describe(), nest(model=self.model.coarse())

    def note_written(self, version: Version | IncrementalVersion, logs: Logs) -> None:
        """Hear that `version` is safe. Answers now carry its number, and its waiting events are read from `logs`."""
        self.version = self.progress.pinned or version.header.version
        self.snapshot = version.header.snapshot
        self._join.note_written(version.logs, logs)
