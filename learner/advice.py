"""What a stage may ask of the learner. No stage changes the model: it advises, and the learner acts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..model.arrays import Array
from ..model.examples import ReplayExamples
from ..model.floor import Evidence
from ..model.logged import LoggedPredictions
from ..model.model import Model
from ..model.parts.part import Part
from ..model.parts.plain_trees import PlainTrees
from ..model.parts.trees import Teacher
from ..model.task import Task


class Review(NamedTuple):
    """A stage's advice on a mini-batch, which the learner carries out before the next stage sees it."""

    batch: LoggedPredictions  # as it should be learned
    sampled: Array | None = None  # which rows of the reviewed batch those are, if they are not all
    good: bool = False  # all that has been learned so far is good, so every stage may `keep` it
    good_with_batch: bool = False  # and so is this batch, so they may `keep` once it is learned
    roll_back_to: Model | None = None
    learn_again: LoggedPredictions | None = None  # after this batch: corrections that a rollback has taken back
    rescale_to: Task | None = None  # the label has another mean and spread


class UseNowcast(NamedTuple):
    """Add these offsets to the scores of new events, or none."""

    offsets: Array | None


class NoteOpenEvents(NamedTuple):
    """Let the floor weigh what the open events say, in place of what they said before."""

    evidence: Evidence


class DisableParts(NamedTuple):
    """Disable these parts, and enable all others."""

    parts: Sequence[Part[Any]]


class WarmUpParts(NamedTuple):
    """Let the disabled parts learn again, before they count."""


class InstallRefit(NamedTuple):
    """Use trees that were fitted anew."""

    teacher: Teacher
    fallback: PlainTrees | None  # if those were refitted too
    fitted_at: int  # how many events the model had learned when the fit began
    cost: float  # the rows that it was fitted on, for each event since the refit before it


class RestoreTrees(NamedTuple):
    """Go back to the trees from before the latest refit."""

    teacher: Teacher


class ReplayRows(NamedTuple):
    """Train the network once more on these learned events."""

    examples: ReplayExamples
    random: np.random.Generator  # for what else the step draws


class HoldLabels(NamedTuple):
    """Have the join keep the events that it has just labelled, each until its time."""

    until: Array  # [labelled events]: seconds since 1970


ModelChange = UseNowcast | NoteOpenEvents | DisableParts | WarmUpParts | InstallRefit | RestoreTrees | ReplayRows
