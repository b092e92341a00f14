"""The stage that keeps the replay buffer, on which the trees are refitted and the network is trained again."""

import numpy as np

from ...model.arrays import State, nest, section
from ...model.axes import Axes, carry
from ...model.changes import Touched
from ...model.examples import ReplayExamples
from ...model.features.decoding import RowDecoder
from ...model.features.layout import Layout
from ...model.logged import LoggedPredictions
from ...store.version import Version
from ..stage import Context, Stage
from .rare_replay_buffer import replay_buffer_for


def _example_axes(layout: Layout) -> dict[str, Axes]:
    """The layout of saved `ReplayExamples`. In the events from before a column was added, it is missing."""
    schema = layout.blueprint.schema
    missing_categories = RowDecoder(schema).blank(1).categories
    return {
        "dense": Axes("events", layout.features, fill=np.nan),
        "categories": Axes("events", schema.category_names, fill=missing_categories),
        "targets": Axes("events", range(layout.blueprint.task.outputs)),
    }


class ReplayBufferStage(Stage):
    """Keeps the replay buffer: the latest learned events, and a sample of older ones."""

    name = "replay_buffer"

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self.buffer = replay_buffer_for(context.model.task, context.model.settings, state)

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> None:
        if sharing := self.context.progress.sharing:
            self.buffer.sample_share = sharing.sample_share
        self.buffer.add(examples, self.context.model.counts.learned, batch.predictions)

    def roll_back(self, undone: int) -> None:
        self.buffer.forget(undone, self.context.model.counts.learned)

    def state(self) -> State:
        return self.buffer.state()

    def touched(self) -> dict[str, Touched]:
        return self.buffer.touched()

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """After a rollback or a new bootstrap, the buffer is the one that was saved with that model."""
        return section(source.arrays, cls.name)

    @classmethod
    def state_with_columns(cls, state: State, old: Layout, new: Layout) -> State:
        """The buffer after a change of columns or classes. Each of its samples is carried in the same way."""
        samples = {name.partition(".")[0] for name in state}
        carried = {sample: carry(section(state, sample), _example_axes(old), _example_axes(new)) for sample in samples}
        return nest(**carried)
