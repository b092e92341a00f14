"""What the guard concludes from an evaluation. Nothing here touches a model.

An evaluation sets the live model against the last good state, on events that neither has learned. Wrong labels and a
true change both surprise the last good state, so a surprise only makes the labels suspect. Time tells them apart.
"""

from dataclasses import dataclass
from enum import Enum, auto

import msgspec
import numpy as np
from msgspec.structs import replace

from ...model.arrays import Array
from .model_selection import ModelSelection

EVALUATION_EVENTS = 256
JUMP = 1.5  # a loss this many times another is of a different kind
_ABSURD = 25.0  # as when the labels' unit changes
_MARGIN = 0.2  # clearly worse is by this share and by `_SURE` standard errors
_SURE = 3.0
_PERSISTENT = 1024


class GuardState(msgspec.Struct, frozen=True):
    recent_loss: float = 0.0
    usual_loss: float = 0.0
    seen: int = 0
    unsettled_for: int = 0  # events since an evaluation first failed
    worse_for: int = 0  # events in a row for which the live model was worse
    suspect_for: int = 0  # and for which the labels were suspect
    agreement: float = 0.0  # the sum, over the suspect events, of their correlation with the last good state
    flooded: bool = False  # the labels have been suspect for long
    distrusted: bool = False  # they were the opposite of what the last good state expects, or far off its scale
    quarantined: bool = False  # the live model has learned labels that are known to be wrong
    renewing: bool = False  # the live model becomes the last good state before its next update
    selection: ModelSelection = ModelSelection()

    @property
    def jumped(self) -> bool:
        return self.recent_loss > JUMP * self.usual_loss

    def passes(self, evaluating: bool) -> bool:
        """Whether the live model may be promoted."""
        return not (self.unsettled_for or self.quarantined or (evaluating and self.jumped))

    def settled(self) -> "GuardState":
        return GuardState(self.recent_loss, self.usual_loss, self.seen)


@dataclass(frozen=True)
class Evaluation:
    live_losses: Array  # [events]
    good_losses: Array
    expected: Array  # [events, outputs]: the last good state's predictions
    targets: Array
    before: GuardState
    renewal_due: bool  # the last good state is old enough to be replaced
    patience: int  # events after which a change is taken to be real
    rare: bool = False  # a class is so rare that these events say only as much as `EVALUATION_EVENTS` would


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


def judge(evaluation: Evaluation) -> Verdict:
    before, count = evaluation.before, len(evaluation.targets)
    live, good = float(evaluation.live_losses.mean()), float(evaluation.good_losses.mean())
    noise = _SURE * (evaluation.live_losses - evaluation.good_losses).std() / count**0.5
    worse, better = live - good > max(_MARGIN * good, noise), good - live > noise
    # A stale state is often surprised by honest drift, but it still ranks the labels rightly.
    agreement, surprised = _agreement(evaluation.expected, evaluation.targets), good > JUMP * before.usual_loss
    familiar = agreement >= (2 * _SURE if surprised else 0)  # these labels are of the kind that it knows
    contradicted, absurd = agreement < -_SURE, good > _ABSURD * before.usual_loss
    doubtful = (surprised or good > JUMP * live) and agreement < _SURE
    suspect = contradicted or absurd or doubtful or (before.flooded and not familiar)
    worth = EVALUATION_EVENTS if evaluation.rare else count
    after = replace(
        before,
        unsettled_for=before.unsettled_for + count,
        worse_for=before.worse_for + worth if worse else 0,
        suspect_for=before.suspect_for + worth if suspect else 0,
        agreement=before.agreement + agreement * worth**0.5 if suspect else 0.0,
    )

    # After opposite labels the live model may seem well, while its trees' history is still spoilt.
    flood_is_over = not suspect and (worse or (before.distrusted and not better))
    if (before.flooded and (flood_is_over or (worse and live > _ABSURD * good))) or after.worse_for >= _PERSISTENT:
        return Verdict(Outcome.ROLL_BACK, before.settled())
    if not (worse or suspect):
        return Verdict(Outcome.RENEW if evaluation.renewal_due and familiar else Outcome.PASS, before.settled())
    if (
        not worse
        and after.unsettled_for >= evaluation.patience
        and (not evaluation.rare or after.suspect_for >= _PERSISTENT)
    ):
        return Verdict(Outcome.ACCEPT, replace(before.settled(), usual_loss=before.recent_loss))

    opposite = after.suspect_for > worth and after.agreement < -_SURE * after.suspect_for**0.5
    distrusted = before.distrusted or bool((opposite or (absurd and after.suspect_for > worth)) and good > 2 * live)
    flooded = before.flooded or distrusted or after.suspect_for >= _PERSISTENT
    return Verdict(Outcome.WAIT, replace(after, distrusted=distrusted, flooded=flooded))


def _agreement(expected: Array, targets: Array) -> float:
    """The correlation of predictions and labels, in standard errors."""
    expected, targets = expected - expected.mean(axis=0), targets - targets.mean(axis=0)
    scale = float(np.linalg.norm(expected) * np.linalg.norm(targets))
    return float(np.vdot(expected, targets)) / scale * len(targets) ** 0.5 if scale else 0.0
