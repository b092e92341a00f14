"""Keeps the model's last good state, holds the evaluations, and acts on their verdicts."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ...model.arrays import Array, State, copied, nest, section
from ...model.data.schema import Rows
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...model.parts.trees import ReplayExamples
from ..stage import Answer, Arrival, Context, Review, Stage
from .model_selection import ModelSelection
from .verdict import EVALUATION_EVENTS, Evaluation, GuardState, Outcome, judge

log = logging.getLogger(__name__)
KEEP_EVERY = 4096  # events between two good states
_USUAL_SPAN = 8192
_RARE_PER_EVALUATION = 32  # with fewer, an evaluation's loss is a matter of how many rare events happened to fall in it
_LONGEST_STRETCH = 256
_HEDGE = 0.6  # the last good state's share of a prediction, since labels are more often wrong than reversed
_EVALUATIONS_BETWEEN_RENEWALS = 8  # at least
_COPIER = ThreadPoolExecutor(1, "guard")  # not the learner's executor, which a refit may occupy


class Guard(Stage):
    name, immutable_state = "guard", True

    def __init__(self, context: Context, state: State) -> None:
        self.context, live, description = context, context.model, context.header.guard
        self._status = msgspec.convert(description.get("status", {}), GuardState)
        self._last_good: Model | None = None
        self._copying: Future[Model] | None = None
        # Where a class is rare, every span of events is this many times as long.
        rare_share = live.task.rare_share
        self._stretch = (
            min(_RARE_PER_EVALUATION / (EVALUATION_EVENTS * rare_share), _LONGEST_STRETCH) if rare_share else 1.0
        )
        self._evaluation_events = round(EVALUATION_EVENTS * self._stretch)
        self._keep_every = max(KEEP_EVERY, _EVALUATIONS_BETWEEN_RENEWALS * self._evaluation_events)
        if "last_good" in description:
            self._last_good = Model.restore(description["last_good"], section(state, "last_good"))
        # A row: the live loss, the last good state's loss, what that state expected, and the target.
        self._evaluation = state.get("evaluation", np.zeros((0, 2 + 2 * live.task.outputs)))
        if not live.settings.guard:
            self._last_good, self._status = None, self._status.settled()

    def describe(self) -> dict[str, Any]:
        last_good = {"last_good": self._last_good.describe()} if self._last_good else {}
        return {"status": msgspec.to_builtins(self._status)} | last_good

    def state(self) -> State:
        """The last good state is never changed in place, so these arrays need no copy."""
        return nest(last_good=self._last_good.state() if self._last_good else {}) | {"evaluation": self._evaluation}

    @property
    def passing(self) -> bool:
        """Whether the live model may be promoted."""
        return self._status.passes(evaluating=len(self._evaluation) > 0)

    @property
    def doubts_labels(self) -> bool:
        """They contradict the last good state, or have long been unlike what it expects."""
        return self._status.distrusted or (self._status.flooded and self._status.unsettled_for >= KEEP_EVERY)

    @property
    def quarantined(self) -> bool:
        return self._status.quarantined

    def warm_up(self) -> None:
        if self.context.model.settings.guard:
            ModelSelection().after(np.zeros(0), np.zeros(0), True)

    def answer(self, answer: Answer) -> None:
        """While the live model is in doubt, publish the last good one's predictions where that does better."""
        if (prompt := answer.arrival is Arrival.LABELLED_EVENT) and self.context.progress.join.only_class:
            self._quarantine()  # now, since the correction does not wait for the mini-batch
        status, rows, live = self._status, answer.logged, answer.predictions
        if self.context.pinned or not (self._last_good and (status.unsettled_for or status.quarantined)):
            return
        if not (prompt or status.quarantined) and status.selection.lead >= 0:
            if status.distrusted:  # these labels may have ended already, and the next would tell too late
                answer.predictions = live + _HEDGE * (self._last_good.decayed().predictions(rows) - live)
            return
        answer.predictions = (stand_in := self._last_good.decayed()).predictions(rows)
        if prompt and not status.quarantined:  # each label counts for the choice from the next row on
            led = self._compare(stand_in, rows, live, answer.predictions)
            answer.predictions = np.where(led[:, None], live, answer.predictions)
        answer.stand_in = stand_in, (answer.predictions != live).any(axis=1)

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        if self.context.progress.join.only_class:
            self._quarantine()
        if self._last_good and self._status.unsettled_for:
            live, last_good = logged.as_answered().predictions, self._last_good.decayed().predictions(logged)
            self._compare(self._last_good, logged, live, last_good)

    def _compare(self, model: Model, rows: Rows, live: Array, last_good: Array) -> Array:
        unlabelled, labels = np.isnan(rows.labels), np.nan_to_num(rows.labels)
        ours, theirs = (
            np.where(unlabelled, np.nan, model.task.loss.event_losses(own, labels)) for own in (live, last_good)
        )
        selection, led = self._status.selection.after(ours, theirs, model.task.loss.free_variance)
        self._status = replace(self._status, selection=selection)
        return led

    @property
    def loss_ratio(self) -> float | None:
        """The recent loss over the usual loss."""
        status = self._status
        return status.recent_loss / status.usual_loss if status.usual_loss else None

    def review(self, batch: LoggedPredictions) -> Review:
        copying, self._copying = self._copying, None
        if self._status.renewing:
            self._last_good = copying.result() if copying else self.context.model.copy()
            self._status = replace(self._status, renewing=False)
        before, restored = self._last_good, None
        if self.context.progress.join.misleading:
            self._quarantine()
        else:
            restored = self._judge(self.context.model, batch)
        return Review(
            batch, good=self._last_good is not before, good_with_batch=self._status.renewing, roll_back_to=restored
        )

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> None:
        """Predicting changes no weight, so a thread can copy a large model until the next update."""
        if self._status.renewing and self.context.executor:
            description, views = self.context.model.describe(), self.context.model.state()
            self._copying = _COPIER.submit(lambda: Model.restore(description, copied(views)))

    def _quarantine(self) -> None:
        """For labels that are known to be wrong. They are taken back once right ones come."""
        if (live := self.context.model).settings.guard:
            self._last_good, self._evaluation = self._last_good or live.copy(), self._evaluation[:0]
            self._status = replace(self._status, quarantined=True)

    def _judge(self, live: Model, batch: LoggedPredictions) -> Model | None:
        """Returns the model to roll back to, if it is time."""
        if self._status.quarantined and self._last_good:
            log.warning("rolling back the events that were learned while the join failed")
            self._status = self._status.settled()
            return _restored(self._last_good, live)
        self._follow(float(live.task.loss.event_losses(batch.predictions, batch.labels).mean()), len(batch))
        if not live.settings.guard:
            return None
        last_good = self._last_good = self._last_good or live.copy()
        due = self._renewal_due(live, last_good)
        if due or self._status.jumped or self._status.unsettled_for or len(self._evaluation):
            ours, theirs = live.predictions_now(batch), last_good.decayed().predictions(batch)
            losses = [live.task.loss.event_losses(predicted, batch.labels) for predicted in (ours, theirs)]
            rows = np.column_stack([*losses, live.task.scaled(theirs, batch), live.task.targets(batch)])
            self._evaluation = np.vstack([self._evaluation, rows])
        if not self._evaluation_is_over:
            return None
        rows, self._evaluation = self._evaluation, self._evaluation[:0]
        expected, targets = np.hsplit(rows[:, 2:], 2)
        if rare := self._stretch > 1:  # the running mean would take long to show what a short evaluation has shown
            self._status = replace(self._status, recent_loss=float(rows[:, 0].mean()))
        evaluation = Evaluation(
            rows[:, 0], rows[:, 1], expected, targets, self._status, due, live.settings.guard_patience, rare
        )
        return self._act(evaluation, live, last_good)

    def _renewal_due(self, live: Model, last_good: Model) -> bool:
        learned_share = live.settings.negative_rate if self._stretch > 1 else 1
        return (
            live.counts.learned - last_good.counts.learned
        ) / learned_share + self._evaluation_events >= self._keep_every

    @property
    def _evaluation_is_over(self) -> bool:
        """A stretched evaluation ends early once either model has lost twice what a whole one usually does."""
        count, usual_total = len(self._evaluation), self._status.usual_loss * self._evaluation_events
        return count >= self._evaluation_events or (
            count >= EVALUATION_EVENTS and self._evaluation[:, :2].sum(axis=0).max() > 2 * usual_total
        )

    def _act(self, evaluation: Evaluation, live: Model, last_good: Model) -> Model | None:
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
                    *(evaluation.live_losses.mean(), evaluation.good_losses.mean()),
                )
                if evaluation.rare:  # the running mean would take long to forget the model that is gone
                    self._status = replace(self._status, recent_loss=self._status.usual_loss)
                return _restored(last_good, live)
        return None

    def _follow(self, loss: float, count: int) -> None:
        status, seen = self._status, self._status.seen + count
        recent, usual = status.recent_loss, status.usual_loss
        recent += min(1.0, count / min(seen, self._evaluation_events)) * (loss - recent)
        if not status.unsettled_for:
            # One absurd label must not set the scale for the next million events.
            bounded = min(loss, 10 * self._stretch * usual) if seen > self._evaluation_events and usual else loss
            usual += min(1.0, count / min(seen, _USUAL_SPAN * self._stretch)) * (bounded - usual)
        self._status = replace(status, seen=seen, recent_loss=recent, usual_loss=usual)


def _restored(last_good: Model, live: Model) -> Model:
    restored = last_good.copy()
    restored.settings, restored.counts.clock = live.settings, max(last_good.counts.clock, live.counts.clock)
    return restored
