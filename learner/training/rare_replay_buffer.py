"""The events that a version keeps for refits and replay, where one class is rare.

The latest events hold too few rare ones to fit trees on, so a refit gets a sample that reaches further back. It has
every rare event. A common one is kept with a chance that grows with how much it looked like a rare one, since those
draw the boundary. It weighs one over that chance, so that the probabilities stay true.

A version is a saved state of the learner.
"""

from dataclasses import dataclass

import numpy as np

from ...model.arrays import Array, State
from ...model.data.sampling import draws
from ...model.examples import ReplayExamples
from ...model.settings import ModelSettings
from ...model.task import Task
from .replay_buffer import ReplayBuffer

COMMON_PER_RARE = 4.0  # events, about: more draw the boundary better, and leave room for fewer rare ones
_YOUNG_SHARE = 0.25  # of the sample's room, which a young model fills with every event before it starts to thin them


@dataclass(frozen=True, eq=False)
class _NumberedExamples(ReplayExamples):
    numbers: Array  # the model's count of events before each


class RareReplayBuffer(ReplayBuffer):
    _older_kind = _NumberedExamples

    def __init__(self, capacity: int, task: Task, negative_rate: float, state: State | None = None) -> None:
        super().__init__(capacity, state)
        self._task = task
        self._common_per_rare = COMMON_PER_RARE / negative_rate  # the negatives that come are a sample already

    def _add(self, examples: ReplayExamples, learned: int, predictions: Array | None) -> None:
        """Put all the events among the latest, and a reweighted sample of them among those for a refit."""
        numbers = np.arange(learned - len(examples), learned)
        chances = self._chances(examples, numbers, predictions)
        kept = draws(numbers) < chances
        sample = examples[kept].state() | {"weights": examples.weights[kept] / chances[kept]}
        self._older.add(_NumberedExamples(**sample, numbers=numbers[kept]))
        self.latest.add(examples)

    def _chances(self, examples: ReplayExamples, numbers: Array, predictions: Array | None) -> Array:
        """Each event's chance to be sampled. `numbers` count the events that the model had learned before each."""
        task = self._task
        predicted_rare = task.rare_share if predictions is None else task.rare_chances(predictions)
        by_prediction = self._common_per_rare * predicted_rare
        by_prediction = by_prediction / np.clip(by_prediction, self.sample_share, 1)  # less what a sample has done
        while_young = _YOUNG_SHARE * self._ring_size / (numbers + 1)
        chances = np.maximum(by_prediction, while_young).clip(max=1)
        is_rare = task.of_common_class(examples.targets) == 0
        chances[is_rare] = 1
        return chances

    def forget(self, count: int, learned: int) -> None:
        """Take back the latest `count` of the model's `learned` events, from the sample too."""
        sample = self._older.latest()
        if isinstance(sample, _NumberedExamples):
            self._older.drop_latest(int((sample.numbers >= learned - count).sum()))
        self.latest.drop_latest(count)

    def for_refit(self) -> ReplayExamples | None:
        """The sample alone, since it includes the latest events."""
        return self._older.latest()

    def sample(self, count: int, random: np.random.Generator) -> ReplayExamples | None:
        """So many events of the sample to replay. Their weights have a mean of 1, as those of new events have."""
        drawn = self._older.by_age(random.integers(len(self._older), size=count)) if len(self._older) else None
        if not drawn or not drawn.weights.any():
            return None
        return ReplayExamples(drawn.dense, drawn.targets, drawn.weights / drawn.weights.mean(), drawn.categories)


def replay_buffer_for(task: Task, settings: ModelSettings, state: State | None = None) -> ReplayBuffer:
    """The kind of buffer that suits the task, restored from `state` if there is one."""
    if task.rare_share:
        return RareReplayBuffer(settings.replay_buffer_rows, task, settings.negative_rate, state)
    return ReplayBuffer(settings.replay_buffer_rows, state)
