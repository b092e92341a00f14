"""Keeps the model's last good state, holds the trials, and acts on their verdicts."""

import logging
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ..model.arrays import Array, State, nest, section
from ..model.data.schema import Rows
from ..model.model import Forecast, Model
from ..model.scores import event_losses
from .verdict import JUMP, TRIAL_EVENTS, GuardState, Outcome, Trial, judge

log = logging.getLogger(__name__)
KEEP_EVERY = 4096  # events between two good states
_USUAL_SPAN = 8192
_RARE_PER_TRIAL = 32  # with fewer, a trial's loss is a matter of how many rare events happened to fall in it
_LONGEST_STRETCH = 256
_TRIALS_BETWEEN_GOOD_STATES = 8  # at least


class Guard:
    def __init__(self, live: Model, description: dict[str, Any], state: State) -> None:
        self._status = msgspec.convert(description.get("watch", {}), GuardState)
        self._good: Model | None = None
        # Where a class is rare, every span of events is this many times as long.
        rare_share = live.task.rare_share
        self._stretch = min(_RARE_PER_TRIAL / (TRIAL_EVENTS * rare_share), _LONGEST_STRETCH) if rare_share else 1.0
        self._trial_events = round(TRIAL_EVENTS * self._stretch)
        self._keep_every = max(KEEP_EVERY, _TRIALS_BETWEEN_GOOD_STATES * self._trial_events)
        if "good" in description:
            self._good = Model.restore(description["good"], section(state, "good"))
        # A row: the live loss, the good state's loss, what that state expected, and the target.
        self._trial = state.get("trial", np.zeros((0, 2 + 2 * live.task.outputs)))
        if not live.settings.guard:
            self._good, self._status = None, self._status.settled()

    def describe(self) -> dict[str, Any]:
        good = {"good": self._good.describe()} if self._good else {}
        return {"watch": msgspec.to_builtins(self._status)} | good

    def state(self) -> State:
        """The good state is never changed in place, so these arrays need no copy."""
        return nest(good=self._good.state() if self._good else {}) | {"trial": self._trial}

    @property
    def passing(self) -> bool:
        """Whether the live model may be promoted."""
        return not (self._status.unsettled_for or self._status.quarantined or (len(self._trial) and self._jumped))

    @property
    def good(self) -> Model | None:
        """The last good state. It is another object once it has been renewed."""
        return self._good

    @property
    def doubts_labels(self) -> bool:
        """They contradict the good state, or have long been unlike what it expects."""
        return self._status.distrusted or (self._status.flooded and self._status.unsettled_for >= KEEP_EVERY)

    @property
    def quarantined(self) -> bool:
        return self._status.quarantined

    def choose(self, rows: Rows, live: Array, prompt: bool) -> Array:
        """The predictions to publish: `live`, or while that is in doubt the good state's, if it does better.

        With `prompt`, each of the rows' labels counts for the choice from the next row on.
        """
        status = self._status
        if not (self._good and (status.unsettled_for or status.quarantined)):
            return live
        if not (prompt or status.quarantined) and status.contest.lead >= 0:
            return live
        good = self._good.aged().predictions(rows)
        if status.quarantined or not prompt:
            return good
        return np.where(self._compare(self._good, rows, live, good)[:, None], live, good)

    def note_labels(self, forecast: Forecast) -> None:
        """Labels that have come some time after `choose`."""
        if self._good and self._status.unsettled_for:
            live, good = forecast.as_answered().predictions, self._good.aged().predictions(forecast)
            self._compare(self._good, forecast, live, good)

    def _compare(self, model: Model, rows: Rows, live: Array, good: Array) -> Array:
        unlabelled, labels = np.isnan(rows.labels), np.nan_to_num(rows.labels)
        ours, theirs = (
            np.where(unlabelled, np.nan, event_losses(model.task.name, own, labels)) for own in (live, good)
        )
        contest, led = self._status.contest.after(ours, theirs, model.task.classifies)
        self._status = replace(self._status, contest=contest)
        return led

    @property
    def loss_ratio(self) -> float | None:
        """The recent loss over the usual loss."""
        status = self._status
        return status.recent_loss / status.usual_loss if status.usual_loss else None

    def quarantine(self, live: Model) -> None:
        """In place of `review`, for labels that are known to be wrong. The next review takes them back."""
        if live.settings.guard:
            self._good, self._trial = self._good or live.copy(), self._trial[:0]
            self._status = replace(self._status, quarantined=True)

    def review(self, live: Model, batch: Forecast) -> Model | None:
        """Look at a mini-batch before it is learned. Returns the model to roll back to, if it is time."""
        if self._status.quarantined and self._good:
            log.warning("rolling back the events that were learned while the join failed")
            self._status = self._status.settled()
            return _restored(self._good, live)
        self._follow(float(event_losses(live.task.name, batch.predictions, batch.labels).mean()), len(batch))
        if not live.settings.guard:
            return None
        good = self._good = self._good or live.copy()
        due = self._renewal_due(live, good)
        if due or self._jumped or self._status.unsettled_for or len(self._trial):
            ours, theirs = live.predictions_now(batch), good.aged().predictions(batch)
            losses = [event_losses(live.task.name, predicted, batch.labels) for predicted in (ours, theirs)]
            self._trial = np.vstack([self._trial, np.column_stack([*losses, theirs, live.task.targets(batch.labels)])])
        if not self._trial_is_over:
            return None
        rows, self._trial = self._trial, self._trial[:0]
        expected, targets = np.hsplit(rows[:, 2:], 2)
        if rare := self._stretch > 1:  # the running mean would take long to show what a short trial has shown
            self._status = replace(self._status, recent_loss=float(rows[:, 0].mean()))
        trial = Trial(rows[:, 0], rows[:, 1], expected, targets, self._status, due, live.settings.guard_patience, rare)
        return self._act(trial, live, good)

    def _renewal_due(self, live: Model, good: Model) -> bool:
        learned_share = live.settings.negative_rate if self._stretch > 1 else 1
        return (live.counts.learned - good.counts.learned) / learned_share + self._trial_events >= self._keep_every

    @property
    def _trial_is_over(self) -> bool:
        """A stretched trial ends early once either model has lost twice what a whole one usually does."""
        count, usual_total = len(self._trial), self._status.usual_loss * self._trial_events
        return count >= self._trial_events or (
            count >= TRIAL_EVENTS and self._trial[:, :2].sum(axis=0).max() > 2 * usual_total
        )

    def _act(self, trial: Trial, live: Model, good: Model) -> Model | None:
        verdict = judge(trial)
        self._status = verdict.after
        match verdict.outcome:
            case Outcome.RENEW:
                self._good = live.copy()
            case Outcome.ACCEPT:
                log.info("the change in the labels has lasted, and is taken to be real")
                self._good = live.copy()
            case Outcome.WAIT if verdict.after.distrusted and not trial.before.distrusted:
                log.warning("the labels contradict the last good state; nothing is promoted until they end or last")
            case Outcome.ROLL_BACK:
                log.warning(
                    "rolling back %s events: the live model's mean loss is %.4g, and its last good state's is %.4g",
                    f"{live.counts.learned - good.counts.learned:,}",
                    *(trial.live_losses.mean(), trial.good_losses.mean()),
                )
                if trial.rare:  # the running mean would take long to forget the model that is gone
                    self._status = replace(self._status, recent_loss=self._status.usual_loss)
                return _restored(good, live)
        return None

    @property
    def _jumped(self) -> bool:
        return self._status.recent_loss > JUMP * self._status.usual_loss

    def _follow(self, loss: float, count: int) -> None:
        status, seen = self._status, self._status.seen + count
        recent, usual = status.recent_loss, status.usual_loss
        recent += min(1.0, count / min(seen, self._trial_events)) * (loss - recent)
        if not status.unsettled_for:
            # One absurd label must not set the scale for the next million events.
            bounded = min(loss, 10 * self._stretch * usual) if seen > self._trial_events and usual else loss
            usual += min(1.0, count / min(seen, _USUAL_SPAN * self._stretch)) * (bounded - usual)
        self._status = replace(status, seen=seen, recent_loss=recent, usual_loss=usual)


def _restored(good: Model, live: Model) -> Model:
    restored = good.copy()
    restored.settings, restored.counts.clock = live.settings, max(good.counts.clock, live.counts.clock)
    return restored
