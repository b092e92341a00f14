"""The learner: it predicts on arrival, learns in mini-batches, and tells its stages of each step.

It alone changes the model, by learning and on its stages' advice. It reads no clock: time is passed in.
"""

import copy
import math
import sys
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from ..model.arrays import Array, State, nest, section
from ..model.carrying import carried_model
from ..model.changes import Changes, Touched, collect_changes
from ..model.data.schema import Rows
from ..model.logged import LoggedPredictions
from ..model.model import Model
from ..model.scores import score
from ..model.settings import OnlineSettings
from ..store.models import model_of
from ..store.version import PREDICTING, Header, Version
from .advice import (
    DisableParts,
    HoldLabels,
    InstallRefit,
    ModelChange,
    NoteOpenEvents,
    ReplayRows,
    RestoreTrees,
    Review,
    UseNowcast,
    WarmUpParts,
)
from .answer import Answer, Arrival, Decisions
from .labels.corrections import label_changes
from .monitoring.recent_scores import RecentScores
from .pipeline import build_pipeline
from .safety.guard import Guard
from .settings import JoinSettings, LearnerSettings, PolicySettings
from .sources import Sources
from .stage import Context, JoinNews, Role, S, Stage

# What can become of a record of the events' topic, and of the labels' topic. Each record is counted under one.
OUTCOMES = (
    *("learned", "unlabelled", "bad_label", "unusable", "tombstone", "skipped"),
    *("sampled_out", "paused", "duplicate", "expired", "evicted", "lost", "request", "not_shown", "forgotten"),
)
LABEL_OUTCOMES = (
    *("joined", "defaulted", "duplicate", "corrected", "corrected_too_late"),
    *("unmatched", "unusable", "tombstone", "lost", "report"),
)
_FEWEST_ROWS_TO_GATHER = 8  # in a piece of a mini-batch. For fewer, a new forward pass takes less time and memory


@dataclass(frozen=True)
class Vitals:
    """What monitoring reads, from another thread."""

    model: Model
    pinned: Model | None
    recent: LoggedPredictions | None  # the latest labelled events
    passing: bool  # whether the guard lets the model be promoted
    loss_ratio: float | None  # the recent loss over the usual loss


def _event_count(sources: Sources) -> int:
    """How many of these rows are events, and not corrections of an event's label."""
    return len(sources) - int(sources.corrects.sum())


class Learner:
    def __init__(
        self,
        version: Version,
        settings: LearnerSettings | None = None,
        changes: OnlineSettings | None = None,
        executor: Executor | None = None,
        pinned: Model | None = None,
        policy: PolicySettings | None = None,
        join: JoinSettings | None = None,
        stages: Sequence[type[Stage]] | None = None,
        role: Role = Role.LEARNER,
    ) -> None:
        """Go on from a copy of `version`, with the stages of `role`, or else with exactly `stages`.

        `changes` override the version's online settings. With an `executor`, refits run on it, and replay waits for
        `use_idle_time`. Without one, both are done in line.
        """
        self.settings = settings or LearnerSettings()
        model = model_of(version)
        if changes:
            changes.check_task(model.task.name)
            model.settings = model.settings.model_copy(update=changes.model_dump(exclude_unset=True))
        if pinned and pinned.schema != model.schema:  # it is from before a change of columns
            pinned = carried_model(pinned, model.schema)

        self.progress = copy.deepcopy(version.header.progress)
        self.progress.outcomes = dict.fromkeys(OUTCOMES, 0) | self.progress.outcomes
        self.progress.label_outcomes = dict.fromkeys(LABEL_OUTCOMES, 0) | self.progress.label_outcomes

        self._context = Context(
            role,
            model,
            policy=policy or PolicySettings(),
            progress=self.progress,
            version=version,
            header=version.header,
            settings=self.settings,
            join=join or JoinSettings(),
            pinned=pinned,
            executor=executor,
        )
        self._use(model)
        self.pipeline = build_pipeline(self._context, version.arrays, kinds=stages)
        self._stages = self.pipeline.stages
        self._hearing_join = self.pipeline.overriding("note_join")
        self._hearing_labels = self.pipeline.overriding("note_labels")
        self._hearing_sources = self.pipeline.overriding("note_sources")
        self._hearing_batches = self.pipeline.overriding("note_batch")
        self._reviewing = self.pipeline.overriding("review")
        self._learning = self.pipeline.overriding("learn")
        self._ticking = self.pipeline.overriding("tick")
        self._idling = self.pipeline.overriding("idle")
        for stage in self._stages:
            self._change_model(stage.begin())

        self._decisions: list[Decisions] = []  # until they are collected
        self._pending: list[tuple[LoggedPredictions, Sources]] = []  # the pieces of the open mini-batch
        self._pending_since: float | None = None  # the first tick that found it open
        if pending := section(version.arrays, "pending"):
            events = LoggedPredictions(**section(pending, "events"))
            self._pending.append((events, Sources(**section(pending, "sources"))))

    @property
    def model(self) -> Model:
        """The live model, which learns."""
        return self._context.model

    @property
    def pinned(self) -> Model | None:
        """The model whose predictions are published instead of the live one's, if an operator has pinned one."""
        return self._context.pinned

    def stage(self, kind: type[S]) -> S | None:
        """The stage of that class, if this learner has it."""
        return self.pipeline.stage(kind)

    def needed(self, kind: type[S]) -> S:
        """The stage of that class, for a caller that cannot do without it."""
        return self.pipeline.needed(kind)

    def _use(self, model: Model) -> None:
        """Make `model` the live one."""
        self._context.model = model
        if not model.settings.thrift:  # then no stage would enable its disabled parts again
            model.disable(())

    def warm_up(self) -> None:
        """Compile the stages' inner loops now, rather than while an event waits."""
        self.pipeline.warm_up()

    # Predicting

    def predict(self, rows: Rows, arrival: Arrival = Arrival.EVENT) -> Answer:
        """Take rows through the pipeline, and keep their decisions for `collect_decisions`. The model learns none."""
        rows = self.pipeline.observe(rows, arrival)
        answer = self.pipeline.answer(self.model, rows, arrival)
        if answer.decisions is not None:
            self._decisions.append(answer.decisions)
        return answer

    def collect_decisions(self) -> Decisions | None:
        """Hand over the decisions on the events that were predicted since the last call."""
        decisions = self._decisions
        self._decisions = []
        return Decisions.join(decisions) if decisions else None

    def process(self, rows: Rows, sources: Sources, times: Array | None = None) -> Array:
        """Predict and then learn events that bring their labels. Returns the predictions, [n, outputs].

        It stops to learn wherever a mini-batch fills, so the result does not depend on how the rows are cut.
        `times` [n] are the records' timestamps, or a table's times.
        """
        count = len(rows)
        predictions = np.empty((count, self.model.task.outputs))
        (labelled,) = (~np.isnan(rows.labels)).nonzero()
        start = 0
        labels_taken = 0
        while start < count:
            labels_taken += self.room
            stop = int(labelled[labels_taken - 1]) + 1 if labels_taken <= len(labelled) else count
            answer = self.predict(rows[start:stop], Arrival.LABELLED_EVENT)
            predictions[start:stop] = answer.predictions
            self.add_to_batch(answer.logged, sources[start:stop], None if times is None else times[start:stop])
            start = stop
        return predictions

    # Gathering a mini-batch

    def note_join(self, news: JoinNews) -> Array | None:
        """Tell the stages what the join has done, and follow their advice.

        Returns the time from which each event that it has labelled may be learned, or None if all may be now.
        """
        due = None
        for stage in self._hearing_join:
            for advice in stage.note_join(news) or ():
                if isinstance(advice, HoldLabels):
                    due = advice.until if due is None else np.maximum(due, advice.until)
                else:
                    self._change_model([advice])
        return due

    def absorb(
        self, logged: LoggedPredictions, sources: Sources, serials: Array | None = None, times: Array | None = None
    ) -> None:
        """Take in the labels of events that were predicted without them.

        `serials` number the events as they came, and `times` say when in the stream each became learnable.
        """
        uniform, places = logged.uniform_sample()
        if len(uniform):
            for stage in self._hearing_labels:
                stage.note_labels(uniform, None if serials is None else serials[places])
        self.add_to_batch(logged, sources, times)

    def add_to_batch(self, logged: LoggedPredictions, sources: Sources, times: Array | None) -> None:
        """Add the labelled ones of predicted events to the open mini-batch, and learn each time that it fills."""
        unlabelled = np.isnan(logged.labels)
        if np.count_nonzero(unlabelled):
            logged = logged[~unlabelled]
            sources = sources[~unlabelled]
            times = None if times is None else times[~unlabelled]
        count = len(logged)
        start = 0
        while start < count:
            stop = min(start + self.room, count)
            piece = logged[start:stop]
            if self._pending and stop - start < _FEWEST_ROWS_TO_GATHER:
                piece = piece.without_forward()
            self._pending.append((piece, sources[start:stop]))
            self.progress.pending += stop - start
            if times is not None and math.isfinite(times[stop - 1]):
                self.progress.stream_time = float(times[stop - 1])
            if self.progress.pending >= self.model.settings.online_batch_size:
                self.flush()
            start = stop

    @property
    def room(self) -> int:
        """How many more events the open mini-batch takes. At least 1, as a saved one may exceed a new batch size."""
        return max(1, self.model.settings.online_batch_size - self.progress.pending)

    def labels_to_spare(self) -> int:
        """How many more late labels can surely come before an update, or before a stage answers differently."""
        before_update = self.room - 1
        return min([before_update, *(stage.labels_to_spare() for stage in self._hearing_labels)])

    def records_to_spare(self) -> int:
        """How many more events and labels the join can surely take before a stage gives advice on its news."""
        return min((stage.records_to_spare() for stage in self._hearing_join), default=sys.maxsize)

    def _open_batch(self) -> tuple[LoggedPredictions, Sources]:
        """The pieces of the open mini-batch, joined."""
        logged, sources = zip(*self._pending, strict=True)
        return LoggedPredictions.join(logged), Sources.join(sources)

    def tick(self, now: float) -> None:
        """Learn a mini-batch that has been open for --batch-wait, and let the stages do what is due, as a refit."""
        if self._pending:
            if self._pending_since is None:
                self._pending_since = now
            if now - self._pending_since >= self.settings.batch_wait:
                self.flush()
        self._tick_stages()

    def _tick_stages(self) -> None:
        for stage in self._ticking:
            self._change_model(stage.tick())

    def use_idle_time(self) -> bool:
        """Do one short piece of the work that can wait, such as a step of replay. False if there is none."""
        for stage in self._idling:
            if advice := stage.idle():
                self._change_model(advice)
                return True
        return False

    def hurry(self) -> None:
        """Learn the open mini-batch before scorers are updated, unless the user has said how long it waits."""
        if "batch_wait" not in self.settings.model_fields_set:
            self.flush()

    def flush(self) -> None:
        """Learn the open mini-batch, full or not."""
        if not self._pending:
            return
        batch, sources = self._open_batch()
        self._pending = []
        self._pending_since = None
        self.progress.pending = 0
        self.learn(batch, sources)

    # Learning

    def learn(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Make one update on labelled events, after each stage has reviewed them. In a pause they are only counted."""
        self._announce(batch, sources)
        if self.progress.paused:
            self.progress.outcomes["paused"] += _event_count(sources)
            return
        self._review_and_update(batch, sources)
        if not self._context.executor:
            while self.use_idle_time():
                pass

    def _review_and_update(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Have each stage review a mini-batch, follow its advice, and learn what is left of the batch."""
        outcomes = self.progress.outcomes
        good_once_learned = False
        to_learn_again = None
        for stage in self._reviewing:
            if not len(batch):
                break
            review = stage.review(batch)
            batch = self._act_on(review)
            good_once_learned |= review.good_with_batch
            to_learn_again = review.learn_again or to_learn_again
            if review.sampled is not None:
                sampled = sources[review.sampled]
                outcomes["sampled_out"] += _event_count(sources) - _event_count(sampled)
                sources = sampled
        if len(batch):
            self._update(batch, sources)
        if good_once_learned:
            self._keep()
        if to_learn_again:
            self._learn_again(to_learn_again)

    def _learn_again(self, corrections: LoggedPredictions) -> None:
        """Learn corrections that a rollback has taken back. They were counted and announced when they came."""
        size = self.model.settings.online_batch_size
        for start in range(0, len(corrections), size):
            piece = corrections[start : start + size].without_correction()
            self._review_and_update(self.model.predict(piece, piece.derived), Sources.nowhere(len(piece)).corrections())

    def _announce(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Tell the stages of a mini-batch: of its events, and apart from those, of its corrected labels."""
        for stage in self._hearing_sources:
            stage.note_sources(sources)
        batch, places = batch.uniform_sample()
        sources = sources[places]
        if not len(batch):
            return
        if not sources.has_corrections:
            for stage in self._hearing_batches:
                stage.note_batch(batch, sources)
            return
        is_event = ~sources.corrects
        events = batch[is_event].replace(relabelled=None)
        changes = label_changes(batch)
        corrected = batch[changes.places].replace(labels=changes.latest)
        for stage in self._stages:
            if len(events):
                stage.note_batch(events, sources[is_event])
            stage.note_corrections(corrected, changes.earlier, sources[changes.places])

    def _update(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Have the model learn a reviewed mini-batch, count it, and tell the stages."""
        examples, was_finite = self.model.learn(batch)
        self.progress.updates += 1
        if not was_finite:
            self.progress.discarded_updates += 1
        self._count_learned(sources)
        for stage in self._learning:
            self._change_model(stage.learn(batch, examples))
        self._tick_stages()

    def count_unsampled(self, events: int, checksum: int) -> None:
        """Count labelled events that a sample stands for, as they would be if they came themselves."""
        progress = self.progress
        if progress.paused:
            progress.outcomes["paused"] += events
            return
        progress.outcomes["learned"] += events
        progress.unsampled += events
        progress.learned_checksum = (progress.learned_checksum + checksum) % 2**64

    def _count_learned(self, sources: Sources) -> None:
        """Count learned events, and add them and learned corrections to the checksums that show each came once."""
        progress = self.progress
        if sources.has_corrections:
            corrects = sources.corrects
            corrected_events = sources[corrects].corrections()
            progress.corrected_checksum = (progress.corrected_checksum + corrected_events.checksum()) % 2**64
            sources = sources[~corrects]
        progress.outcomes["learned"] += len(sources)
        progress.learned_checksum = (progress.learned_checksum + sources.checksum()) % 2**64

    # Acting on the stages' advice

    def _act_on(self, review: Review) -> LoggedPredictions:
        """Do what a stage's review asks for. Returns the batch to learn, predicted anew if the model was replaced."""
        if review.good:
            self._keep()
        if task := review.rescale_to:
            self.model.rescale(task.label_mean, task.label_scale)
            for stage in self._stages:
                stage.rescale()
        if review.roll_back_to is None:
            return review.batch
        self._roll_back(review.roll_back_to)
        return self.model.predict(review.batch)

    def _keep(self) -> None:
        """Tell the stages that all that was learned so far is good."""
        for stage in self._stages:
            stage.keep()

    def _roll_back(self, restored: Model) -> None:
        """Make an earlier state of the model the live one, and have the stages forget the labels since."""
        undone = self.model.counts.learned - restored.counts.learned
        self.progress.rollbacks += 1
        self.progress.undone += undone
        for stage in self._stages:
            stage.roll_back(undone)
        self._use(restored)

    def _change_model(self, advice: Sequence[ModelChange] | None) -> None:
        """Make the changes to the live model that a stage has advised."""
        for change in advice or ():
            match change:
                case UseNowcast():
                    self.model.nowcast = change.offsets
                case NoteOpenEvents():
                    self.model.note_open_events(change.evidence)
                case DisableParts():
                    self.model.disable(change.parts)
                case WarmUpParts():
                    self.model.warm_up_disabled()
                case InstallRefit():
                    self._install(change)
                case RestoreTrees():
                    self.model.install(change.teacher, self.model.counts.refitted_at)
                case ReplayRows():
                    self.model.replay(change.examples, change.random)
                    self.progress.replayed += len(change.examples)

    def _install(self, refit: InstallRefit) -> None:
        """Give the live model its refitted trees, and tell the stages which ones they replace."""
        replaced = self.model.trees.teacher
        if refit.fallback:
            self.model.fallback.install(refit.fallback, refit.fitted_at)
        self.model.install(refit.teacher, refit.fitted_at)
        self.progress.refits += 1
        for stage in self._stages:
            stage.note_refit(replaced, refit.cost)

    # Saving

    @property
    def promotable(self) -> bool:
        """Whether scorers may predict with the live model."""
        return self._passing and not self.progress.pinned

    @property
    def _passing(self) -> bool:
        """Whether neither the guard nor the check of the join objects to promoting the live model."""
        guard = self.stage(Guard)
        if guard and not guard.passing:
            return False
        return not self.progress.join.withholds

    def _latest_scored(self) -> LoggedPredictions | None:
        """The latest labelled events, with the predictions that were published for them."""
        recent = self.stage(RecentScores)
        return recent.latest() if recent else None

    def vitals(self) -> Vitals:
        """The models, the latest events and the guard's verdict, for the metrics."""
        guard = self.stage(Guard)
        return Vitals(
            self.model,
            self.pinned,
            self._latest_scored(),
            passing=guard.passing if guard else True,
            loss_ratio=guard.loss_ratio if guard else None,
        )

    def changes(self, *, whole: bool = False, predicting: bool = False) -> Changes:
        """A copy of the arrays of a version, or only of those that a scorer needs for `predicting`.

        Unless it is `whole`, it has of a large table only the rows that were touched since the last such call.
        """
        to_copy = nest(model=self.model.state())
        immutable: State = {}
        touched: dict[str, Touched] = {} if whole else nest(model=self.model.touched())
        for stage in self._stages:
            if predicting and stage.name not in PREDICTING:
                continue
            arrays = immutable if stage.immutable_state else to_copy
            arrays.update(nest(**{stage.name: stage.state()}))
            if not whole:
                touched.update(nest(**{stage.name: stage.touched()}))
        if self._pending and not predicting:
            logged, sources = self._open_batch()
            immutable |= nest(pending=nest(events=logged.state(), sources=sources.state()))
        return {**collect_changes(to_copy, touched), **immutable}

    def save(self, parent: Header, number: int, reason: str) -> Version:
        """The version after `parent`: a copy of everything, which later learning does not change."""
        arrays = {name: np.asarray(array) for name, array in self.changes(whole=True).items()}
        return Version(self.header(parent, number, reason), arrays)

    def header(self, parent: Header, number: int, reason: str) -> Header:
        """The header of the version after `parent`. That version is promoted if the live model passes."""
        scores = parent.scores
        scored_events = parent.scored_events
        if recent := self._latest_scored():
            scores = score(self.model.task.loss, recent.predictions, recent.labels, recent.weights)
            scored_events = len(recent)
        guard = self.stage(Guard)
        return parent.successor(
            number,
            reason,
            last_promoted=number if self._passing else parent.last_promoted,
            scores=scores,
            scored_events=scored_events,
            progress=copy.deepcopy(self.progress),
            model=self.model.describe(),
            guard=guard.describe() if guard else {},
        )
