"""The events that a version keeps for refitting the teacher, where one class is rare."""

from dataclasses import dataclass

import numpy as np

from ...model.arrays import Array, State
from ...model.data.sampling import draws
from ...model.parts.trees import ReplayExamples
from ...model.settings import ModelSettings
from ...model.task import Task
from .replay_buffer import ReplayBuffer

_COMMON_PER_RARE = 4.0


@dataclass(frozen=True, eq=False)
class _Sampled(ReplayExamples):
    numbers: Array  # the model's count of events before each


class RareReplayBuffer(ReplayBuffer):
    """The latest events hold too few rare ones to fit trees on, so a refit gets a sample that reaches further back.

    It has every rare event. A common one is kept with a chance that grows with how much it looked like a rare
    one, since those draw the boundary, and weighs one over that chance, so that the probabilities stay true.
    """

    _older_kind = _Sampled

    def __init__(self, capacity: int, task: Task, negative_rate: float, state: State | None = None) -> None:
        super().__init__(capacity, state)
        self._task, self._keenness = task, _COMMON_PER_RARE / negative_rate  # those that reach it are a sample already

    def _add(self, examples: ReplayExamples, learned: int, predictions: Array | None) -> None:
        task, numbers = self._task, np.arange(learned - len(examples), learned)
        rare_chances = 0.0 if predictions is None else 1 - task.of_common_class(predictions)
        young = self._half / (4 * (numbers + 1))  # a young model has room for more
        chances = np.maximum(self._keenness * np.maximum(rare_chances, task.rare_share), young).clip(max=1)
        chances[task.of_common_class(examples.targets) == 0] = 1
        kept = draws(numbers) < chances
        weights = examples.weights[kept] / chances[kept]
        self._older.add(_Sampled(**examples[kept].state() | {"weights": weights, "numbers": numbers[kept]}))
        self.latest.add(examples)

    def forget(self, count: int, learned: int) -> None:
        if isinstance(sample := self._older.latest(), _Sampled):
            self._older.drop_latest(int((sample.numbers >= learned - count).sum()))
        self.latest.drop_latest(count)

    def for_refit(self) -> ReplayExamples | None:
        return self._older.latest()


def replay_buffer_for(task: Task, settings: ModelSettings, state: State | None = None) -> ReplayBuffer:
    if task.rare_share:
        return RareReplayBuffer(settings.replay_buffer_rows, task, settings.negative_rate, state)
    return ReplayBuffer(settings.replay_buffer_rows, state)
