"""Which labelled events the trainer gets when it cannot keep up with all of them, and how many.

Ordinary events are drawn at the sample's share. Corrections and a rare class are all kept, and so are more of the
events that look like that class. Each weighs the share over its chance (importance sampling), so the model sees the
stream thinned evenly. An ordinary event keeps its weight, and so the filters take it for no more evidence than it is.
"""

from typing import NamedTuple

import numpy as np

from ...learner.sources import Sources
from ...learner.training.rare_replay_buffer import COMMON_PER_RARE
from ...model.arrays import Array
from ...model.data.sampling import draws
from ...model.logged import LoggedPredictions
from ...model.task import Task

_PARTITION_STEP = 1_000_003  # between the numbers of two partitions' events, so that their draws differ
_SMALLEST_SHARE = 0.02
_UNSAMPLED_EVENTS = 200_000  # the first of a stream, from which the model learns most
_TRAINING_TIME = 0.6  # the share of the time that the trainer may train for, while no learner is behind
_TRAINING_WORK = 0.4  # while some are: the share of its work, over the count of learners. More teaches more, and slows
_LEAST_TRAINING_WORK = 0.05
_LARGEST_STEP = 2.0  # by which the share changes at a time, so that one slow moment does not decide it


def event_draws(sources: Sources) -> Array:
    """A number from 0 to 1 for each event, the same when it comes, when it is labelled, and when that is corrected."""
    partitions = np.where(sources.corrects, sources.corrections().partitions, sources.partitions)
    return draws(sources.offsets + _PARTITION_STEP * partitions)


def sampled(logged: LoggedPredictions, sources: Sources, task: Task, share: float) -> tuple[LoggedPredictions, Array]:
    """The sample of labelled events with their new weights, and which of `logged` they are, bool [n]."""
    if share >= 1:
        return logged, np.ones(len(logged), bool)
    chances = np.full(len(logged), share)
    if task.rare_share:
        chances = np.clip(COMMON_PER_RARE * task.rare_chances(logged.predictions), share, 1)
    chances[task.is_rare(logged.labels) | sources.corrects] = 1
    drawn = event_draws(sources)
    kept = drawn < chances
    factors = (chances / share)[kept]
    sample = logged[kept]
    uniform_factors = np.where(drawn[kept] < share, factors, 0).astype(np.float32)
    return sample.replace(weights=sample.weights / factors, uniform_factors=uniform_factors), kept


class Load(NamedTuple):
    """Seconds since the share was last set."""

    elapsed: float
    working: float  # of CPU on the trainer's main thread
    training: float  # the part of that which a smaller sample would lessen


def next_share(share: float, load: Load, learned: int, learners: int, are_behind: bool) -> float:
    """The share with which the trainer keeps up, once it has `learned` so many events of the stream.

    The trainer has partitions too. In a backlog it leaves them more of its time the more learners wait for it.
    """
    if learners == 1 or learned < _UNSAMPLED_EVENTS:
        return 1.0
    allowed = _TRAINING_TIME * load.elapsed
    if are_behind:
        allowed = max(_TRAINING_WORK / learners, _LEAST_TRAINING_WORK) * load.working
    step = np.clip(allowed / max(load.training, 1e-9), 1 / _LARGEST_STEP, _LARGEST_STEP)
    return float(np.clip(share * step, _SMALLEST_SHARE, 1))
