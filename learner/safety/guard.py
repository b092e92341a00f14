"""Keeps the model's last good state, holds the evaluations, and acts on their verdicts.

A model that learns from wrong labels soon predicts them well, so its loss gives no warning. The guard therefore keeps a
copy from when all was well, the last good state. At intervals, and whenever the loss jumps, it holds an evaluation:
both models predict some events that neither has learned. By the verdict (see `verdict.py`) the copy is renewed, the
live model is rolled back to it, or the guard stays unsettled. While it is unsettled nothing is promoted, and it
publishes the predictions of the model that has done better on the latest labels.

A corrected label is taken to be true. It counts in no evaluation, and `kept_corrections.py` saves it from a rollback.

The copy predicts in its `decayed` form, since what it knows of the very latest labels is stale.

To promote a version, which is a saved state, is to let the processes that only predict use it. The guard quarantines
the live model while the join of events and labels is known to mislabel: what it learns then is rolled back later. Where
a class is rare, the guard's spans of events are stretched.
"""

import logging
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ...model.arrays import Array, State, copied, nest, section
from ...model.data.schema import Rows
from ...model.erasure import Erasure
from ...model.examples import ReplayExamples
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...store.version import Version
from ..labels.corrections import label_changes
from ..stage import Answer, Arrival, Context, Review, Stage
from .evaluated_events import EvaluatedEvents
from .model_selection import ModelSelection
from .verdict import EVALUATION_EVENTS, Evaluation, GuardState, Outcome, judge, seconds_between

log = logging.getLogger(__name__)
KEEP_EVERY = 4096  # events between two good states: fewer lose less in a rollback, and cost more copies
_EVALUATIONS_PER_RENEWAL = 8  # a renewal is at least this many evaluations' length after the last, to bound their CPU
_USUAL_LOSS_EVENTS = 8192  # the span of the usual loss: long beside an evaluation, so that a jump shows against it
_LARGEST_LOSS = 10  # in usual losses, for a mini-batch, so that one absurd label does not set the scale for long
_RARE_PER_EVALUATION = 32  # events; with fewer, an evaluation's loss is a matter of how many happened to fall in it
_LARGEST_STRETCH = 256  # times the usual spans, so that an evaluation ends however rare a class is
_EARLY_END_LOSS = 2  # in the usual loss of a whole evaluation: lower acts sooner, and more often by chance
_FEWEST_EVALUATED = 64  # events, on a quiet topic: with fewer, hardly any finding is beyond chance
_QUIET_EVALUATION_SECONDS = 3600.0  # of stream time, after which so few are enough; short beside the default patience
_BULK_SHARE = 0.9  # of a mini-batch's rows; a steady flow of corrections stays below it, so its events are still judged
_LEAST_BYTES_FOR_THREAD = 2**23  # a smaller model is copied within 2 ms, and a thread would double that CPU
_COPIER = ThreadPoolExecutor(1, "guard")  # not the learner's executor, which a refit may occupy


class Guard(Stage):
    name = "guard"
    immutable_state = True

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        live = context.model
        description = context.header.guard
        self._status = msgspec.convert(description.get("status", {}), GuardState)
        self._last_good: Model | None = None
        if not live.settings.guard:
            self._status = self._status.settled()
        elif "last_good" in description:
            self._last_good = Model.restore(description["last_good"], section(state, "last_good"))
        self._copying: Future[Model] | None = None  # the next last good state
        self._evaluated = EvaluatedEvents(live.task.outputs, state.get("evaluation"))

        # Where a class is rare, every span of events is this many times as long.
        self._stretch = 1.0
        if live.task.rare_share:
            self._stretch = min(_RARE_PER_EVALUATION / (EVALUATION_EVENTS * live.task.rare_share), _LARGEST_STRETCH)
        self._evaluation_events = round(EVALUATION_EVENTS * self._stretch)
        self._keep_every = max(KEEP_EVERY, _EVALUATIONS_PER_RENEWAL * self._evaluation_events)

    def describe(self) -> dict[str, Any]:
        """What a version's header holds of the guard."""
        description = {"status": msgspec.to_builtins(self._status)}
        if self._last_good:
            description["last_good"] = self._last_good.describe()
        return description

    def state(self) -> State:
        """The last good state and the open evaluation. Neither is changed in place, so they need no copy."""
        last_good = self._last_good.state() if self._last_good else {}
        return nest(last_good=last_good) | {"evaluation": self._evaluated.table}

    @classmethod
    def state_without(cls, version: Version, erasure: Erasure) -> State:
        """The last good state forgets too, or a rollback to it would bring the keys back."""
        state = section(version.arrays, cls.name)
        if "last_good" not in version.header.guard:
            return state
        last_good = Model.restore(version.header.guard["last_good"], copied(section(state, "last_good")))
        last_good.forget(erasure)
        return state | nest(last_good=last_good.state())

    @property
    def passing(self) -> bool:
        """Whether the live model may be promoted."""
        return self._status.passes(evaluating=len(self._evaluated) > 0)

    @property
    def doubts_labels(self) -> bool:
        """Whether the labels contradict the last good state, or have long been unlike what it expects."""
        return self._status.distrusted or (self._status.flooded and self._status.unsettled_for >= KEEP_EVERY)

    @property
    def quarantined(self) -> bool:
        """Whether the live model has learned labels that are known to be wrong."""
        return self._status.quarantined

    @property
    def prefers_last_good(self) -> bool:
        """Whether it publishes the last good state's predictions at present, in place of the live model's."""
        status = self._status
        return status.quarantined or (status.unsettled_for > 0 and status.selection.lead < 0)

    @property
    def loss_ratio(self) -> float | None:
        """The recent loss over the usual loss."""
        status = self._status
        return status.recent_loss / status.usual_loss if status.usual_loss else None

    def warm_up(self) -> None:
        """Compile the loop that selects between the two models."""
        if self.context.model.settings.guard:
            ModelSelection().after(np.zeros(0), np.zeros(0), True)

    # What is published

    def answer(self, answer: Answer) -> None:
        """While the live model is in doubt, publish the last good state's predictions where that does better."""
        has_labels = answer.arrival is Arrival.LABELLED_EVENT
        if has_labels and self.context.progress.join.only_class:
            self._quarantine()  # now, since the correction learns these labels before the mini-batch is reviewed
        status = self._status
        in_doubt = status.unsettled_for or status.quarantined
        if not in_doubt or self.context.pinned or not self._last_good:
            return
        rows = answer.logged
        live_predictions = answer.predictions
        if not (has_labels or self.prefers_last_good):
            return
        last_good = self._last_good.decayed()
        answer.predictions = last_good.predictions(rows)
        if has_labels and not status.quarantined:  # each label counts for the choice from the next row on
            live_led = self._update_selection(rows, live_predictions, answer.predictions)
            answer.predictions = np.where(live_led[:, None], live_predictions, answer.predictions)
        replaced_rows = (answer.predictions != live_predictions).any(axis=1)
        answer.stand_in = last_good, replaced_rows

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        """While unsettled, let late labels count for which of the two models is published."""
        if self.context.progress.join.only_class:
            self._quarantine()
        are_corrections = len(label_changes(logged).places) > 0
        if self._last_good and self._status.unsettled_for and not are_corrections:
            good_predictions = self._last_good.decayed().predictions(logged)
            self._update_selection(logged, logged.as_answered().predictions, good_predictions)

    def labels_to_spare(self) -> int:
        """Any number, but 0 while unsettled, when each label counts for which of the two models is published."""
        return 0 if self._status.unsettled_for else sys.maxsize

    def _update_selection(self, rows: Rows, live_predictions: Array, good_predictions: Array) -> Array:
        """Score both models on the labelled ones of `rows`. Returns, for each row, whether the live one led before."""
        loss = self.context.model.task.loss
        unlabelled = np.isnan(rows.labels)
        labels = np.nan_to_num(rows.labels)
        live_losses = np.where(unlabelled, np.nan, loss.event_losses(live_predictions, labels))
        good_losses = np.where(unlabelled, np.nan, loss.event_losses(good_predictions, labels))
        selection, live_led = self._status.selection.after(live_losses, good_losses, loss.free_variance)
        self._status = replace(self._status, selection=selection)
        return live_led

    # What is kept

    def review(self, batch: LoggedPredictions) -> Review:
        """Judge a mini-batch before it is learned. The review says what is now known to be good, or to roll back."""
        misleading = self.context.progress.join.misleading
        if self._last_good and self.passing and not misleading and _is_bulk_correction(batch):
            # First labels cannot judge what this teaches: on those, a model that lacks it would seem the better one.
            self._status = replace(self._status, renewing=True)
            self._copying = None
            return Review(batch, good_with_batch=True)
        self._finish_renewal()
        last_good_before = self._last_good
        restored = None
        if misleading:
            self._quarantine()
        else:
            restored = self._judge(self.context.model, _without_corrections(batch.uniform_sample()[0]))
        if not len(self._evaluated):
            self._status = replace(self._status, evaluation_began=self.context.progress.stream_time)
        return Review(
            batch,
            good=self._last_good is not last_good_before,
            good_with_batch=self._status.renewing,
            roll_back_to=restored,
        )

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> None:
        """If a renewal is under way, start to copy a large live model on a thread: it is still until the next update.

        A bulk correction is copied only once, when it has ended.
        """
        if self._status.renewing and self.context.executor and not _is_bulk_correction(batch):
            views = self.context.model.state()
            if sum(view.nbytes for view in views.values()) >= _LEAST_BYTES_FOR_THREAD:
                description = self.context.model.describe()
                self._copying = _COPIER.submit(lambda: Model.restore(description, copied(views)))

    @property
    def is_copying(self) -> bool:
        """Whether a thread is copying the live model, which must not change meanwhile."""
        return self._copying is not None and not self._copying.done()

    def _finish_renewal(self) -> None:
        """If the last verdict asked for it, make a copy of the live model the last good state."""
        if self._status.renewing:
            self._last_good = self._copying.result() if self._copying else self.context.model.copy()
            self._status = replace(self._status, renewing=False)
        self._copying = None

    def _quarantine(self) -> None:
        """Note that the labels are known to be wrong. What is learned from now on is undone once right ones come."""
        live = self.context.model
        if live.settings.guard:
            self._last_good = self._last_good or live.copy()
            self._evaluated.clear()
            self._status = replace(self._status, quarantined=True)

    def _judge(self, live: Model, batch: LoggedPredictions) -> Model | None:
        """Track the loss, and let the batch count for an evaluation. Returns the model to roll back to, if any."""
        if self._status.quarantined and self._last_good:
            log.warning("rolling back the events that were learned while the join failed")
            self._status = self._status.settled()
            return _restored(self._last_good, live)
        if not len(batch):
            return None
        losses = live.task.loss.event_losses(batch.predictions, batch.labels)
        self._track_loss(float(losses.sum()) / len(losses), len(losses))
        if not live.settings.guard:
            return None
        if not self._last_good:
            self._last_good = live.copy()
        last_good = self._last_good
        renewal_due = self._renewal_due(live, last_good)
        if renewal_due or self._status.jumped or self._status.unsettled_for or len(self._evaluated):
            self._evaluated.add(live.task, batch, live.predictions_now(batch), last_good.decayed().predictions(batch))
        if not self._evaluation_is_complete():
            return None
        return self._act_on(self._close_evaluation(renewal_due, live.settings.guard_patience), live, last_good)

    def _track_loss(self, mean_loss: float, events: int) -> None:
        """Move the running means of the loss by a mini-batch. The usual loss stands still while in doubt."""
        status = self._status
        seen = status.seen + events
        recent_step = min(1.0, events / min(seen, self._evaluation_events))
        recent_loss = status.recent_loss + recent_step * (mean_loss - status.recent_loss)
        usual_loss = status.usual_loss
        if not status.unsettled_for:
            if seen > self._evaluation_events and usual_loss:
                mean_loss = min(mean_loss, _LARGEST_LOSS * self._stretch * usual_loss)
            usual_step = min(1.0, events / min(seen, _USUAL_LOSS_EVENTS * self._stretch))
            usual_loss += usual_step * (mean_loss - usual_loss)
        self._status = replace(status, seen=seen, recent_loss=recent_loss, usual_loss=usual_loss)

    def _renewal_due(self, live: Model, last_good: Model) -> bool:
        """Whether the last good state will be old enough to replace, by the end of an evaluation that starts now."""
        learned_since = live.counts.learned - last_good.counts.learned
        learned_share = live.settings.negative_rate if self._stretch > 1 else 1
        return learned_since / learned_share + self._evaluation_events >= self._keep_every

    def _evaluation_is_complete(self) -> bool:
        """Whether it has all its events, or may end early.

        It may on a quiet topic. A stretched one may only once either model has lost far more than usual.
        """
        events = len(self._evaluated)
        if events >= self._evaluation_events:
            return True
        if self._stretch <= 1:
            seconds = seconds_between(self._status.evaluation_began, self.context.progress.stream_time)
            return events >= _FEWEST_EVALUATED and seconds >= _QUIET_EVALUATION_SECONDS
        usual_total = self._status.usual_loss * self._evaluation_events
        return events >= EVALUATION_EVENTS and self._evaluated.larger_total_loss() > _EARLY_END_LOSS * usual_total

    def _close_evaluation(self, renewal_due: bool, patience: int) -> Evaluation:
        """Turn the evaluated events into what a verdict needs, and let them go."""
        evaluated = self._evaluated
        rare = self._stretch > 1
        if rare:  # the running mean would take long to show what an evaluation that ended early has shown
            self._status = replace(self._status, recent_loss=float(evaluated.live_losses.mean()))
        evaluation = Evaluation(
            live_losses=evaluated.live_losses,
            good_losses=evaluated.good_losses,
            expected=evaluated.good_predictions,
            targets=evaluated.targets,
            before=self._status,
            renewal_due=renewal_due,
            patience=patience,
            rare=rare,
            now=self.context.progress.stream_time,
        )
        evaluated.clear()
        return evaluation

    def _act_on(self, evaluation: Evaluation, live: Model, last_good: Model) -> Model | None:
        """Carry out the verdict on an evaluation. Returns the model to roll back to, if that is the verdict."""
        verdict = judge(evaluation)
        self._status = verdict.after
        match verdict.outcome:
            case Outcome.RENEW:
                self._status = replace(self._status, renewing=True)
            case Outcome.ACCEPT:
                log.info("the change in the labels has lasted, and is taken to be real")
                self._last_good = live.copy()
            case Outcome.WAIT if verdict.after.distrusted and not evaluation.before.distrusted:
                log.warning("the labels contradict the last good state; nothing is promoted until they end or last")
            case Outcome.ROLL_BACK:
                log.warning(
                    "rolling back %s events: the live model's mean loss is %.4g, and its last good state's is %.4g",
                    f"{live.counts.learned - last_good.counts.learned:,}",
                    evaluation.live_losses.mean(),
                    evaluation.good_losses.mean(),
                )
                if evaluation.rare:  # the running mean would take long to forget the model that is gone
                    self._status = replace(self._status, recent_loss=self._status.usual_loss)
                return _restored(last_good, live)
        return None


def _is_bulk_correction(batch: LoggedPredictions) -> bool:
    """Whether nearly all of the batch's rows correct earlier labels."""
    return len(label_changes(batch).places) >= _BULK_SHARE * len(batch)


def _without_corrections(batch: LoggedPredictions) -> LoggedPredictions:
    """The batch's events. A correction is surprising by its nature, and so no sign of wrong labels."""
    corrections = label_changes(batch).places
    if not len(corrections):
        return batch
    return batch[np.delete(np.arange(len(batch)), corrections)]


def _restored(last_good: Model, live: Model) -> Model:
    """A copy of the last good state, to take the live model's place. It keeps that one's settings and its clock."""
    restored = last_good.copy()
    restored.settings = live.settings
    restored.counts.clock = max(last_good.counts.clock, live.counts.clock)
    return restored
