"""What the guard concludes from an evaluation. Nothing here touches a model.

An evaluation sets the live model against the last good state, on events that neither has learned. Wrong labels and a
true change both surprise the last good state, so a surprise only makes the labels suspect. Time tells them apart:
a fault ends, and the live model is then rolled back, while a change that outlasts the guard's patience is accepted.
Patience is counted in events, and on a quiet topic in the stream's time: that of the records' timestamps.

The last good state is a copy of the model from when all was well. A live model that is promoted may be used by the
processes that only predict.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from ...model.arrays import Array
from .model_selection import ModelSelection

EVALUATION_EVENTS = 256  # more give surer verdicts, which come later and cost more CPU
_SECONDS_PER_EVENT = 2.0  # of stream time that count as an event: the default patience is then most of a working day
JUMP = 1.5  # a loss this many times another is of a different kind: lower notices more, and doubts more honest drift
_ABSURD = 25.0  # a loss this many times another, as when the labels' unit changes
_CLEARLY_WORSE = 0.2  # as a share of the last good state's loss: a smaller gap is not worth a rollback
_SURE = 3.0  # standard errors; evaluations are many, so each must seldom err by chance
_PERSISTENT_EVENTS = 1024  # or four evaluations in a row: fewer act sooner, and more often on a passing regime
_DISTRUST_FACTOR = 2  # the last good state's loss over the live one's, which shows that the labels have been learned


class GuardState(msgspec.Struct, frozen=True):
    """What the guard carries from one evaluation to the next. A version's header holds it by these names."""

    recent_loss: float = 0.0  # the live model's mean, over about one evaluation
    usual_loss: float = 0.0  # its mean over a long span, while all was well
    seen: int = 0  # labelled events
    unsettled_for: int = 0  # events since an evaluation first failed
    unsettled_since: float | None = None  # the stream time at which it did
    evaluation_began: float | None = None  # the stream time of the last mini-batch before the open or next evaluation
    worse_for: int = 0  # events in a row for which the live model was worse
    suspect_for: int = 0  # and for which the labels were suspect
    agreement: float = 0.0  # the sum, over the suspect events, of their correlation with the last good state
    flooded: bool = False  # the labels have been suspect for long, so this may be a burst of wrong labels
    distrusted: bool = False  # they were the opposite of what the last good state expects, or far off its scale
    quarantined: bool = False  # the live model has learned labels that are known to be wrong
    renewing: bool = False  # the live model becomes the last good state before its next update
    selection: ModelSelection = ModelSelection()

    @property
    def jumped(self) -> bool:
        """Whether the recent loss is far above the usual one."""
        return self.recent_loss > JUMP * self.usual_loss

    def passes(self, evaluating: bool) -> bool:
        """Whether the live model may be promoted: not in doubt, nor while a jump in its loss is being evaluated."""
        return not (self.unsettled_for or self.quarantined or (evaluating and self.jumped))

    def settled(self) -> "GuardState":
        """This state with every doubt cleared. Only the running losses stay."""
        return GuardState(self.recent_loss, self.usual_loss, self.seen)


@dataclass(frozen=True)
class Evaluation:
    live_losses: Array  # [events]
    good_losses: Array  # [events]: the last good state's
    expected: Array  # [events, outputs]: the last good state's predictions
    targets: Array  # [events, outputs]
    before: GuardState
    renewal_due: bool  # the last good state is old enough to be replaced
    patience: int  # events after which a change is taken to be real
    rare: bool = False  # a class is so rare that these events say only as much as `EVALUATION_EVENTS` would
    now: float | None = None  # the stream time, if the labels have any


class Outcome(Enum):
    PASS = auto()  # all is well, and the last good state stays
    RENEW = auto()  # all is well, and the live model becomes the last good state
    WAIT = auto()  # promote nothing, and try again
    ACCEPT = auto()  # the change has lasted, so the live model becomes the last good state
    ROLL_BACK = auto()


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    after: GuardState


class _Findings(NamedTuple):
    """What one evaluation shows."""

    live_loss: float
    good_loss: float
    worse: bool  # the live model clearly is
    better: bool  # the live model is, beyond chance
    agreement: float  # of the labels with the last good state's predictions, in standard errors
    familiar: bool  # the labels are of the kind that the last good state knows
    absurd: bool  # they are far off its scale
    suspect: bool  # they may be wrong


def judge(evaluation: Evaluation) -> Verdict:
    """What to do after an evaluation, and the guard's state from then on."""
    before = evaluation.before
    found = _findings(evaluation)
    events = len(evaluation.targets)
    effective_events = EVALUATION_EVENTS if evaluation.rare else events
    after = replace(
        before,
        unsettled_for=before.unsettled_for + events,
        unsettled_since=evaluation.now if before.unsettled_since is None else before.unsettled_since,
        worse_for=before.worse_for + effective_events if found.worse else 0,
        suspect_for=before.suspect_for + effective_events if found.suspect else 0,
        agreement=before.agreement + found.agreement * effective_events**0.5 if found.suspect else 0.0,
    )
    if after.worse_for >= _PERSISTENT_EVENTS or _wrong_labels_have_ended(before, found):
        return Verdict(Outcome.ROLL_BACK, before.settled())
    if not (found.worse or found.suspect):
        outcome = Outcome.RENEW if evaluation.renewal_due and found.familiar else Outcome.PASS
        return Verdict(outcome, before.settled())

    long_suspect = after.suspect_for >= _PERSISTENT_EVENTS
    # Up to this evaluation's start only: its labels may all be from before a long silence.
    seconds = seconds_between(before.unsettled_since, before.evaluation_began)
    waited = max(after.unsettled_for, seconds / _SECONDS_PER_EVENT)
    has_lasted = waited >= evaluation.patience and (long_suspect or not evaluation.rare)
    if has_lasted and not found.worse:
        return Verdict(Outcome.ACCEPT, replace(before.settled(), usual_loss=before.recent_loss))

    suspect_again = after.suspect_for > effective_events
    opposite = after.agreement < -_SURE * after.suspect_for**0.5
    learned_by_live = found.good_loss > _DISTRUST_FACTOR * found.live_loss
    distrusted = before.distrusted or bool(suspect_again and (opposite or found.absurd) and learned_by_live)
    flooded = before.flooded or distrusted or long_suspect
    return Verdict(Outcome.WAIT, replace(after, distrusted=distrusted, flooded=flooded))


def seconds_between(start: float | None, end: float | None) -> float:
    """The stream time from `start` to `end`, or 0 if either is unknown."""
    if start is None or end is None:
        return 0.0
    return end - start


def _findings(evaluation: Evaluation) -> _Findings:
    """Compare the two models' losses, and ask whether the labels make sense to the last good state."""
    before = evaluation.before
    live_loss = float(evaluation.live_losses.mean())
    good_loss = float(evaluation.good_losses.mean())
    differences = evaluation.live_losses - evaluation.good_losses
    by_chance = _SURE * differences.std() / len(differences) ** 0.5

    # A stale state is often surprised by honest drift, but it still ranks the labels rightly.
    agreement = _agreement(evaluation.expected, evaluation.targets)
    surprised = good_loss > JUMP * before.usual_loss
    familiar = agreement >= (2 * _SURE if surprised else 0)
    contradicted = agreement < -_SURE
    absurd = good_loss > _ABSURD * before.usual_loss
    unrelated = (surprised or good_loss > JUMP * live_loss) and agreement < _SURE
    return _Findings(
        live_loss=live_loss,
        good_loss=good_loss,
        worse=live_loss - good_loss > max(_CLEARLY_WORSE * good_loss, by_chance),
        better=good_loss - live_loss > by_chance,
        agreement=agreement,
        familiar=familiar,
        absurd=absurd,
        suspect=contradicted or absurd or unrelated or (before.flooded and not familiar),
    )


def _wrong_labels_have_ended(before: GuardState, found: _Findings) -> bool:
    """Whether, after labels that were long suspect, the last good state is the one to go on from."""
    if not before.flooded:
        return False
    if found.suspect:
        return found.worse and found.live_loss > _ABSURD * found.good_loss
    # After opposite labels the live model may seem well, while its trees' history is still spoilt.
    return found.worse or (before.distrusted and not found.better)


def _agreement(predictions: Array, targets: Array) -> float:
    """The correlation of predictions and targets, both [events, outputs], in standard errors. 0 if one is constant."""
    predictions = predictions - predictions.mean(axis=0)
    targets = targets - targets.mean(axis=0)
    scale = float(np.linalg.norm(predictions) * np.linalg.norm(targets))
    if not scale:
        return 0.0
    correlation = float(np.vdot(predictions, targets)) / scale
    return correlation * len(targets) ** 0.5
