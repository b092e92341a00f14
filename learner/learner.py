"""The learner: predicts on arrival, learns in mini-batches, and tells its stages of each step. Time is passed in."""

import copy
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from ..model.arrays import Array, State, copied, nest, section
from ..model.carrying import carried_model
from ..model.changes import Changes, collect_changes
from ..model.data.schema import Rows
from ..model.logged import LoggedPredictions
from ..model.model import Model
from ..model.scores import score
from ..model.settings import OnlineSettings
from ..store.models import model_of
from ..store.version import PREDICTING, Header, Version
from .labels.corrections import label_changes
from .monitoring.recent_scores import RecentScores
from .pipeline import Pipeline, hearing
from .policy.decisions import Decisions
from .safety.guard import Guard
from .settings import JoinSettings, LearnerSettings, PolicySettings
from .sources import Sources
from .stage import Answer, Arrival, Context, Review, S, Stage
from .stages import STAGES

OUTCOMES = (
    *("learned", "unlabelled", "bad_label", "unusable", "tombstone", "skipped"),
    *("sampled_out", "paused", "duplicate", "expired", "evicted", "lost", "request", "not_shown"),
)
LABEL_OUTCOMES = (
    *("joined", "defaulted", "duplicate", "corrected", "corrected_too_late"),
    *("unmatched", "unusable", "tombstone", "lost", "report"),
)


@dataclass(frozen=True)
class Vitals:
    """What monitoring reads, from another thread."""

    model: Model
    pinned: Model | None
    recent: LoggedPredictions | None  # the latest labelled events
    passing: bool  # whether the guard lets the model be promoted
    loss_ratio: float | None  # the recent loss over the usual loss


def _events(sources: Sources) -> int:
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
        stages: Sequence[type[Stage]] = STAGES,
    ) -> None:
        """`changes` override the version's online settings. Refits run on `executor`, or else in line."""
        model, self.settings = model_of(version), settings or LearnerSettings()
        if changes:
            changes.check_task(model.task.name)
            model.settings = model.settings.model_copy(update=changes.model_dump(exclude_unset=True))
        self.progress = progress = copy.deepcopy(version.header.progress)
        progress.outcomes = dict.fromkeys(OUTCOMES, 0) | progress.outcomes
        progress.label_outcomes = dict.fromkeys(LABEL_OUTCOMES, 0) | progress.label_outcomes
        if pinned and pinned.schema != model.schema:  # it is from before a change of columns
            pinned = carried_model(pinned, model.schema)
        shared = self.settings, join or JoinSettings(), policy or PolicySettings(), pinned, executor
        self._context = context = Context(version.header, model, progress, *shared, version)
        self._use(model)
        for kind in stages:
            saved = section(version.arrays, kind.name)
            if stage := kind.start(context, saved if kind.immutable_state else copied(saved)):
                context.stages[kind] = stage
        context.version = None  # so that its arrays can be let go
        self.stage, self._stages = context.stage, list[Stage](context.stages.values())
        self.pipeline, self._ticking = Pipeline(self._stages), hearing(self._stages, "tick")
        self._decisions: list[Decisions] = []
        self._pending: list[tuple[LoggedPredictions, Sources]] = []
        self._pending_since: float | None = None
        if pending := section(version.arrays, "pending"):
            events, sources = section(pending, "events"), section(pending, "sources")
            self._pending.append((LoggedPredictions(**events), Sources(**sources)))

    @property
    def model(self) -> Model:
        return self._context.model

    @property
    def pinned(self) -> Model | None:
        return self._context.pinned

    def needed(self, kind: type[S]) -> S:
        """A stage that is known to be there."""
        return self._context.stages[kind]

    def _use(self, model: Model) -> None:
        self._context.model = model
        if not model.settings.thrift:  # nothing would enable its parts again
            model.disable(())

    def warm_up(self) -> None:
        """Compile the stages' inner loops now, rather than while an event waits. The session does the model's."""
        for stage in self._stages:
            stage.warm_up()

    # Predicting

    def predict(self, rows: Rows, arrival: Arrival = Arrival.EVENT) -> Answer:
        """Labels of rows that arrive as an `EVENT` wait for `absorb`."""
        answer = self.pipeline.answer(self.model, self.pipeline.observe(rows, arrival), arrival)
        if answer.decisions is not None:
            self._decisions.append(answer.decisions)
        return answer

    def collect_decisions(self) -> Decisions | None:
        """For the events that were predicted since the last call."""
        decisions, self._decisions = self._decisions, []
        return Decisions.join(decisions) if decisions else None

    def process(self, rows: Rows, sources: Sources) -> Array:
        """Predict events that bring their labels. It stops to learn wherever a mini-batch fills, so the
        result does not depend on how the rows arrive."""
        predictions = np.empty((len(rows), self.model.task.outputs))
        labelled = np.flatnonzero(~np.isnan(rows.labels))
        start = 0
        while start < len(rows):
            last = labelled.searchsorted(start) + self._room - 1
            stop = labelled[last] + 1 if last < len(labelled) else len(rows)
            answer = self.predict(rows[start:stop], Arrival.LABELLED_EVENT)
            predictions[start:stop] = answer.predictions
            self._hold(answer.logged, sources[start:stop])
            start = stop
        return predictions

    # Gathering a mini-batch

    def absorb(self, logged: LoggedPredictions, sources: Sources, serials: Array | None = None) -> None:
        """Take in the labels of events that were predicted without them. `serials` are the join's."""
        for stage in self._stages:
            stage.note_labels(logged, serials)
        self._hold(logged, sources)

    def _hold(self, logged: LoggedPredictions, sources: Sources) -> None:
        """Add the labelled ones of predicted events to the mini-batch, and learn each time that it fills."""
        if (unlabelled := np.isnan(logged.labels)).any():
            logged, sources = logged[~unlabelled], sources[~unlabelled]
        start = 0
        while start < len(logged):
            span = slice(start, start := min(start + self._room, len(logged)))
            self._pending.append((logged[span], sources[span]))
            self.progress.pending += span.stop - span.start
            if self.progress.pending >= self.model.settings.online_batch_size:
                self.flush()

    @property
    def _room(self) -> int:
        return max(1, self.model.settings.online_batch_size - self.progress.pending)

    def _joined_pending(self) -> tuple[LoggedPredictions, Sources]:
        logged, sources = zip(*self._pending, strict=True)
        return LoggedPredictions.join(logged), Sources.join(sources)

    def tick(self, now: float) -> None:
        """Learn a mini-batch that has waited long enough, and let the stages finish what runs beside the learner."""
        if self._pending:
            self._pending_since = now if self._pending_since is None else self._pending_since
            if now - self._pending_since >= self.settings.batch_wait:
                self.flush()
        for stage in self._ticking:
            stage.tick()

    def hurry(self) -> None:
        """Scorers are about to be updated, so learn the open mini-batch, unless the user has said how long it waits."""
        if "batch_wait" not in self.settings.model_fields_set:
            self.flush()

    def flush(self) -> None:
        """Learn the open mini-batch, full or not."""
        if self._pending:
            batch, sources = self._joined_pending()
            self._pending, self._pending_since, self.progress.pending = [], None, 0
            self.learn(batch, sources)

    # Learning

    def learn(self, batch: LoggedPredictions, sources: Sources) -> None:
        """One update, on labelled events."""
        progress = self.progress
        self._note(batch, sources)
        if progress.paused:
            progress.outcomes["paused"] += _events(sources)
            return
        good = False
        for stage in self._stages:
            if len(batch):
                batch = self._act_on(review := stage.review(batch))
                good |= review.good_with_batch
                if review.sampled is not None:
                    progress.outcomes["sampled_out"] += _events(sources) - _events(sources[review.sampled])
                    sources = sources[review.sampled]
        if len(batch):
            self._update(batch, sources)
        for stage in self._stages if good else ():
            stage.keep()

    def _note(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Tell the stages that count events. To them a correction is no further event."""
        if not sources.corrects.any():
            for stage in self._stages:
                stage.note_batch(batch, sources)
            return
        first = ~sources.corrects
        events = batch[first].replace(relabelled=None)
        changes = label_changes(batch)
        corrected = batch[changes.places].replace(labels=changes.latest)
        for stage in self._stages:
            if len(events):
                stage.note_batch(events, sources[first])
            stage.note_corrections(corrected, changes.earlier, sources[changes.places])

    def _update(self, batch: LoggedPredictions, sources: Sources) -> None:
        progress = self.progress
        examples, finite = self.model.learn(batch)
        progress.updates += 1
        progress.discarded_updates += not finite
        if (corrects := sources.corrects).any():
            corrections, sources = sources[corrects].corrections(), sources[~corrects]
            progress.corrected_checksum = (progress.corrected_checksum + corrections.checksum()) % 2**64
        progress.outcomes["learned"] += len(sources)
        progress.learned_checksum = (progress.learned_checksum + sources.checksum()) % 2**64
        for stage in self._stages:
            stage.learn(batch, examples)
        for stage in self._ticking:
            stage.tick()

    def _act_on(self, review: Review) -> LoggedPredictions:
        """Returns the batch as the model sees it afterwards."""
        if review.good:
            for stage in self._stages:
                stage.keep()
        if task := review.rescale_to:
            self.model.rescale(task.label_mean, task.label_scale)
            for stage in self._stages:
                stage.rescale()
        if not (restored := review.roll_back_to):
            return review.batch
        undone = self.model.counts.learned - restored.counts.learned
        self.progress.rollbacks += 1
        self.progress.undone += undone
        for stage in self._stages:
            stage.roll_back(undone)
        self._use(restored)
        return restored.predict(review.batch)

    # Saving

    @property
    def promotable(self) -> bool:
        """Whether scorers may predict with the live model."""
        return self._passing and not self.progress.pinned

    @property
    def _passing(self) -> bool:
        guard = self.stage(Guard)
        return (not guard or guard.passing) and not self.progress.join.withholds

    def _latest_scored(self) -> LoggedPredictions | None:
        return recent.latest() if (recent := self.stage(RecentScores)) else None

    def vitals(self) -> Vitals:
        guard = self.stage(Guard)
        verdict = (guard.passing, guard.loss_ratio) if guard else (True, None)
        return Vitals(self.model, self.pinned, self._latest_scored(), *verdict)

    def changes(self, *, whole: bool = False, predicting: bool = False) -> Changes:
        """A copy of the arrays of a version, or of those that a scorer needs for `predicting`.

        Unless it is `whole`, it has of a large table only the rows that were touched since the last such call.
        """
        stages = [stage for stage in self._stages if stage.name in PREDICTING or not predicting]
        views = nest(model=self.model.state(), **{own.name: own.state() for own in stages if not own.immutable_state})
        touched = {} if whole else nest(model=self.model.touched(), **{own.name: own.touched() for own in stages})
        copies: State = nest(**{own.name: own.state() for own in stages if own.immutable_state})
        if self._pending and not predicting:
            logged, sources = self._joined_pending()
            copies |= nest(pending=nest(events=logged.state(), sources=sources.state()))
        return {**collect_changes(views, touched), **copies}

    def save(self, parent: Header, number: int, reason: str) -> Version:
        """A copy of everything, which later learning does not change."""
        arrays = {name: np.asarray(array) for name, array in self.changes(whole=True).items()}
        return Version(self.header(parent, number, reason), arrays)

    def header(self, parent: Header, number: int, reason: str) -> Header:
        seen, guard = self._latest_scored(), self.stage(Guard)
        return parent.successor(
            number,
            reason,
            last_promoted=number if self._passing else parent.last_promoted,
            scores=score(self.model.task.loss, seen.predictions, seen.labels, seen.weights) if seen else parent.scores,
            scored_events=len(seen) if seen else parent.scored_events,
            progress=copy.deepcopy(self.progress),
            model=self.model.describe(),
            guard=guard.describe() if guard else {},
        )
