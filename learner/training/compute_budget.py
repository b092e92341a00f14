"""The stage that saves CPU: a part that adds nothing is disabled, and refits that gain nothing come more seldom.

`PartSwitch` measures the parts, and `RefitPace` the refits. When the stream changes, what they have measured no longer
holds, and they start over. It all goes by counts of events and by losses, and is saved, so a replay decides the same.

A part is one of the model's predictors, such as the network. A refit fits its trees anew. The guard is the stage that
watches for wrong labels, and rolls the model back.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.data.schema import Rows
from ...model.examples import ReplayExamples
from ...model.logged import LoggedPredictions
from ...model.parts.trees import Teacher
from ..advice import ModelChange, Review
from ..answer import Arrival
from ..monitoring.drift_monitor import DriftMonitor
from ..safety.guard import Guard
from ..stage import Context, Stage, optional
from .measuring import EVALUATION_EVENTS
from .network_replay import NetworkReplay
from .part_switch import PartSwitch
from .refit_pace import RefitPace

_JUMP_FACTOR = 1.5  # over the usual loss. A lower one reacts to smaller changes, and more often to chance
_USUAL_LOSS_EVENTS = 65_536  # the usual loss is a mean over about this many. More make it steadier, and slower
_RARE_ONE_IN = 50  # events. For a rarer class, a period is longer in proportion, to hold as many of that class


class ComputeBudget(Stage):
    name = "compute_budget"
    _drift_monitor = optional(DriftMonitor)
    _guard = optional(Guard)
    _replay = optional(NetworkReplay)

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self.parts = PartSwitch(section(state, "parts"))
        self.pace = RefitPace(context.model, section(state, "pace"))
        self._tree_scores: Array | None = None  # for the batch that is being learned
        # The usual loss is a mean for one event, and the period's is a sum.
        self._usual_loss, self._period_loss, self._period_events = state.get("losses", np.zeros(3)).tolist()

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The stage, unless --no-thrift asks that everything always runs."""
        return cls(context, state) if context.model.settings.thrift else None

    def state(self) -> State:
        losses = np.array([self._usual_loss, self._period_loss, self._period_events])
        return nest(parts=self.parts.state(), pace=self.pace.state()) | {"losses": losses}

    def start_over(self) -> None:
        """Have every part enabled soon, and refits come at their usual interval."""
        self.parts.enable_soon()
        self.pace.start_over()

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        """Go back to the usual pace of refits if a column has just drifted, as the trees may not know such values."""
        if self._drift_monitor and self._drift_monitor.has_just_drifted:
            self.pace.start_over()
        return rows

    def review(self, batch: LoggedPredictions) -> Review:
        """Start over if the guard doubts the labels. Note the trees' scores before they learn the batch."""
        if self._guard and self._guard.doubts_labels:
            self.start_over()  # if the change is real, all that was measured is void
        self._tree_scores = self.context.model.tree_scores(batch) if self.pace.measuring else None
        return Review(batch)

    def roll_back(self, undone: int) -> None:
        self.start_over()

    def note_refit(self, replaced: Teacher, cost: float) -> None:
        self.pace.note_refit(self.context.model, replaced, cost)

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> Sequence[ModelChange]:
        """Measure the latest refit and the parts on a learned batch, and return what those measurements advise."""
        model = self.context.model
        on_trees = self.pace.note(model, batch, examples, self._tree_scores)
        cpu_to_spare = self._replay is not None and self._replay.keeps_up
        on_parts = self.parts.note(model, batch, examples, cpu_to_spare)
        self._watch_loss(batch)
        return on_trees + on_parts

    def _watch_loss(self, batch: LoggedPredictions) -> None:
        """Add the batch's loss to the present period, and end the period once it has enough events."""
        task = self.context.model.task
        self._period_loss += float(task.loss.event_losses(batch.predictions, batch.labels).sum())
        self._period_events += len(batch)
        period_length = EVALUATION_EVENTS
        if task.rare_share:
            period_length /= min(1, _RARE_ONE_IN * task.rare_share)
        if self._period_events >= period_length:
            self._end_period()

    def _end_period(self) -> None:
        """Move the usual loss towards the period's mean loss. If that has jumped, take it whole, and start over."""
        mean_loss = self._period_loss / self._period_events
        usual_loss = self._usual_loss or mean_loss
        if mean_loss > _JUMP_FACTOR * usual_loss:
            self.start_over()
            step = 1
        else:
            step = min(1, self._period_events / _USUAL_LOSS_EVENTS)
        self._usual_loss = usual_loss + step * (mean_loss - usual_loss)
        self._period_loss = 0.0
        self._period_events = 0
