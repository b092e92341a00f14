"""What offline training gives, and how that becomes a model's first version.

A version is a saved state of the model and of its progress, from which a learner starts.
"""

import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..learner.labels.delays import DelayModel
from ..learner.monitoring.reference_profile import ReferenceProfile
from ..learner.training.replay_buffer import ReplayBuffer
from ..model.arrays import Array, State, nest
from ..model.model import Model
from ..store.version import Header, Progress, Version
from .report import Report

if TYPE_CHECKING:
    from ..model.features.entities.entity_features import EntityFeatures
    from .tables.survey import Clock


@dataclass(frozen=True)
class Trained:
    model: Model
    entities: "EntityFeatures | None"
    replay_buffer: ReplayBuffer
    report: Report
    awaited: State  # the rows whose labels are still to come
    profile: ReferenceProfile  # of the table's columns, for the drift monitor
    held_out: Array  # the numbers of the validation rows
    held_out_predictions: Array
    recent: State  # a regression's latest rows, with what was predicted before they were learned
    progress: Progress = field(default_factory=Progress)  # where a captured table ends
    clock: "Clock | None" = None  # what put the table's rows in order
    early: State = field(default_factory=dict)  # its labels whose events wait, or are still to come
    delays: DelayModel | None = None
    related: State = field(default_factory=dict)  # of the related sources

    def first_version(self) -> Version:
        """Version 1, with all that a learner needs to go on from the table's end."""
        scores = self.report.latest_scores or self.report.model_scores
        header = _first_header(self.model, scores, self.progress)
        arrays = nest(
            model=self.model.state(),
            replay_buffer=self.replay_buffer.state(),
            related=self.related,
            entities=self.entities.state() if self.entities else {},
            awaited=self.awaited,
            early=self.early,
            drift_monitor=nest(profile=self.profile.state()),
            recent=self.recent,
            slow_outcomes=nest(delays=self.delays.state() if self.delays else {}),
        )
        return Version(header, arrays)


def bare_version(model: Model, replay_buffer: ReplayBuffer) -> Version:
    """The least that a learner can start from, for one that runs within the bootstrap."""
    arrays = nest(model=model.state(), replay_buffer=replay_buffer.state())
    return Version(_first_header(model, {}, Progress()), arrays)


def _first_header(model: Model, scores: dict[str, float], progress: Progress) -> Header:
    return Header(
        version=1,
        parent=None,
        model_id=str(uuid.uuid4()),
        reason="bootstrap",
        snapshot=1,
        last_promoted=1,
        scores=scores,
        progress=progress,
        model=model.describe(),
    )
