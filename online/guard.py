"""Keeps the model's last good state, and tries the live model against it on events that neither has learned."""

import logging
from typing import Any

import msgspec
import numpy as np

from ..model.arrays import Array, State, nest, section
from ..model.model import Forecast, Model
from ..model.scores import event_losses

log = logging.getLogger(__name__)
TRIAL_EVENTS = 256
KEEP_EVERY = 4096  # events between two good states
_JUMP = 1.5  # a loss this many times another is of a different kind
_ABSURD = 25.0  # as when the labels' unit changes
_MARGIN = 0.2  # clearly worse is by this share and by `_SURE` standard errors
_SURE = 3.0
_PERSISTENT = 1024
_USUAL_SPAN = 8192


class Watchfulness(msgspec.Struct):
    recent_loss: float = 0.0
    usual_loss: float = 0.0
    seen: int = 0
    unsettled_for: int = 0  # events since a trial first failed
    worse_for: int = 0  # events in a row for which the live model was worse
    suspect_for: int = 0  # and for which the labels were suspect
    agreement: float = 0.0  # the sum, over the suspect events, of their correlation with the good state
    flooded: bool = False  # the labels have been suspect for long
    distrusted: bool = False  # they contradict the good state, which predicts until that is settled


class Guard:
    def __init__(self, live: Model, description: dict[str, Any], state: State) -> None:
        self.watch = msgspec.convert(description.get("watch", {}), Watchfulness)
        self._good: Model | None = None
        if "good" in description:
            self._good = Model.restore(description["good"], section(state, "good"))
        # A row: the live loss, the good state's loss, what that state expected, and the target.
        self._trial = state.get("trial", np.zeros((0, 2 + 2 * live.task.outputs)))
        if not live.settings.guard:
            self._good = None
            self._settle()

    def describe(self) -> dict[str, Any]:
        good = {"good": self._good.describe()} if self._good else {}
        return {"watch": msgspec.to_builtins(self.watch)} | good

    def state(self) -> State:
        """The good state is never changed in place, so these arrays need no copy."""
        return nest(good=self._good.state() if self._good else {}) | {"trial": self._trial}

    @property
    def passing(self) -> bool:
        """Whether the live model may be promoted."""
        return not (self.watch.unsettled_for or (len(self._trial) and self._jumped))

    @property
    def stand_in(self) -> Model | None:
        return self._good.aged() if self._good and self.watch.distrusted else None

    def review(self, live: Model, batch: Forecast) -> Model | None:
        """Look at a mini-batch before it is learned. Returns the model to roll back to, if it is time."""
        self._follow(float(event_losses(live.task.name, batch.predictions, batch.labels).mean()), len(batch))
        if not live.settings.guard:
            return None
        good = self._good = self._good or live.copy()
        due = live.counts.learned + TRIAL_EVENTS - good.counts.learned >= KEEP_EVERY
        if due or self._jumped or self.watch.unsettled_for or len(self._trial):
            ours, theirs = live.predictions(batch), good.aged().predictions(batch)
            losses = [event_losses(live.task.name, predicted, batch.labels) for predicted in (ours, theirs)]
            self._trial = np.vstack([self._trial, np.column_stack([*losses, theirs, live.task.targets(batch.labels)])])
            if due and not self.watch.unsettled_for:
                live.learn_to_blend(good, batch)
        if len(self._trial) < TRIAL_EVENTS:
            return None
        trial, self._trial = self._trial, self._trial[:0]
        return self._judge(live, good, trial, due)

    def _judge(self, live: Model, good: Model, trial: Array, due: bool) -> Model | None:
        watch, count = self.watch, len(trial)
        (ours, theirs), gaps = trial[:, :2].mean(axis=0).tolist(), trial[:, 0] - trial[:, 1]
        worse = ours - theirs > max(_MARGIN * theirs, _SURE * gaps.std() / count**0.5)
        # A stale state is often surprised by honest drift, but it still ranks the labels rightly.
        agreement, surprised = _agreement(*np.hsplit(trial[:, 2:], 2)), theirs > _JUMP * watch.usual_loss
        vouched = agreement >= (2 * _SURE if surprised else 0)  # these labels are of the kind that it knows
        contradicted, absurd = agreement < -_SURE, theirs > _ABSURD * watch.usual_loss
        doubtful = (surprised or theirs > _JUMP * ours) and agreement < _SURE
        suspect = contradicted or absurd or doubtful or (watch.flooded and not vouched)
        watch.worse_for = watch.worse_for + count if worse else 0
        watch.suspect_for = watch.suspect_for + count if suspect else 0
        watch.agreement = watch.agreement + agreement * count**0.5 if suspect else 0.0
        # After opposite labels the live model may seem well, while its trees' history is still spoilt.
        flood_is_over = watch.flooded and not suspect and (worse or watch.distrusted)
        if flood_is_over or watch.worse_for >= _PERSISTENT:
            log.warning(
                "rolling back %s events: the live model's mean loss is %.4g, and its last good state's is %.4g",
                *(f"{live.counts.learned - good.counts.learned:,}", ours, theirs),
            )
            self._settle()
            restored = good.copy()
            restored.settings, restored.counts.clock = live.settings, max(good.counts.clock, live.counts.clock)
            return restored

        opposite = watch.suspect_for > count and watch.agreement < -_SURE * watch.suspect_for**0.5
        if opposite and theirs > 2 * ours and not watch.distrusted:
            log.warning("the labels contradict the last good state, which makes the predictions for now")
            watch.distrusted = True
        watch.flooded |= watch.distrusted or watch.suspect_for >= _PERSISTENT
        if not (worse or suspect):
            self._settle()
            self._good = live.copy() if due and vouched else good
        elif not worse and watch.unsettled_for + count >= live.settings.guard_patience:
            log.info("the change in the labels has lasted, and is taken to be real")
            self._good, watch.usual_loss = live.copy(), watch.recent_loss
            self._settle()
        else:
            watch.unsettled_for += count
        return None

    def _settle(self) -> None:
        self.watch = Watchfulness(self.watch.recent_loss, self.watch.usual_loss, self.watch.seen)

    @property
    def _jumped(self) -> bool:
        return self.watch.recent_loss > _JUMP * self.watch.usual_loss

    def _follow(self, loss: float, count: int) -> None:
        watch = self.watch
        watch.seen += count
        watch.recent_loss += min(1.0, count / min(watch.seen, TRIAL_EVENTS)) * (loss - watch.recent_loss)
        if not watch.unsettled_for:
            # One absurd label must not set the scale for the next million events.
            bounded = min(loss, 10 * watch.usual_loss) if watch.seen > TRIAL_EVENTS and watch.usual_loss else loss
            watch.usual_loss += min(1.0, count / min(watch.seen, _USUAL_SPAN)) * (bounded - watch.usual_loss)


def _agreement(expected: Array, targets: Array) -> float:
    """The correlation of predictions and labels, in standard errors."""
    expected, targets = expected - expected.mean(axis=0), targets - targets.mean(axis=0)
    scale = float(np.linalg.norm(expected) * np.linalg.norm(targets))
    return float(np.vdot(expected, targets)) / scale * len(targets) ** 0.5 if scale else 0.0
