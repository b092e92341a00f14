"""Experience replay: the network is trained again on rows of the replay buffer, with the CPU that is idle.

Each learned event earns --replay old rows, and each idle moment spends one step's worth. What a backlog earns beyond a
limit is lost, so that an idle topic soon costs nothing. A replayed row is no event: nothing counts or publishes it.

The guard is the stage that watches for wrong labels, and rolls the model back.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from ...model.arrays import State
from ...model.examples import ReplayExamples
from ...model.logged import LoggedPredictions
from ..advice import ModelChange, ReplayRows
from ..safety.guard import Guard
from ..stage import Context, Stage, optional, required
from .replay_buffer_stage import ReplayBufferStage

STEP_ROWS = 256  # about a millisecond's work. More take less CPU for each, and hold up an event for longer
_MOST_EVENTS_MADE_UP = 2048  # of a backlog. More give bursts their whole replay, and cost CPU after each backlog


class NetworkReplay(Stage):
    name = "network_replay"
    _buffer = required(ReplayBufferStage)
    _guard = optional(Guard)

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        settings = context.model.settings
        self._most_due = settings.replay * max(_MOST_EVENTS_MADE_UP, settings.online_batch_size)
        self._due = int(state.get("due", [0])[0])  # rows that are earned, and not yet replayed
        self._lost = int(state.get("lost", [0])[0])  # rows that were earned beyond the limit, since it last caught up

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        return cls(context, state) if context.model.settings.replays else None

    def state(self) -> State:
        return {"due": np.array([self._due]), "lost": np.array([self._lost])}

    @property
    def keeps_up(self) -> bool:
        """Whether the idle moments are enough for what is earned, which shows that the learner has CPU to spare."""
        return self._due + self._lost <= 2 * self._most_due

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> None:
        self._due += self.context.model.settings.replay * len(examples)

    def idle(self) -> Sequence[ModelChange] | None:
        """Advise one step, if it is earned. Its draws go by the count of replayed rows, so a backtest repeats them."""
        progress = self.context.progress
        self._lost += max(self._due - self._most_due, 0)
        self._due = min(self._due, self._most_due)
        if self._due < STEP_ROWS:
            self._lost = 0
        if self._due < STEP_ROWS or progress.paused or (self._guard and self._guard.is_copying):
            return None
        self._due -= STEP_ROWS
        if self.context.executor and not (self.keeps_up or self.context.model.uses_network):
            return None  # a busy learner only counts the idle moment, and spends none on a disabled network
        random = np.random.default_rng([self.context.model.settings.seed, progress.replayed])
        examples = self._buffer.buffer.sample(STEP_ROWS, random)
        return [ReplayRows(examples, random)] if examples else None
