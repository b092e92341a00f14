"""The learner: predicts on arrival, and learns in mini-batches. Time is passed in."""

import copy

import numpy as np

from ..model.arrays import Array, nest, section
from ..model.model import Forecast, Model
from ..model.schema import Rows
from ..model.version import Header, Progress, Version
from .events import Events
from .records import Sources
from .settings import LearnerSettings
from .window import RecentEvents

OUTCOMES = ("learned", "unlabelled", "bad_label", "unusable", "tombstone")


class Learner:
    """Every record taken in is either counted under one outcome or in the pending mini-batch."""

    def __init__(self, model: Model, progress: Progress, settings: LearnerSettings) -> None:
        self.model = model
        self.progress = progress
        self.settings = settings
        self.recent = RecentEvents(settings.score_window)
        self.pending_count = 0
        self._pending: list[tuple[Forecast, Sources]] = []
        self._pending_since = 0.0
        progress.outcomes = dict.fromkeys(OUTCOMES, 0) | progress.outcomes

    def take(self, events: Events, now: float) -> Array:
        """Predict the events, learn from those that have labels, and return the predictions."""
        outcomes = self.progress.outcomes
        outcomes["tombstone"] += events.tombstones
        outcomes["unusable"] += len(events.unusable)
        outcomes["bad_label"] += len(events.bad_labels)
        outcomes["unlabelled"] += int(np.isnan(events.rows.labels).sum()) - len(events.bad_labels)
        self.progress.unknown_keys += events.unknown_keys
        return self.process(events.rows, Sources.of(events.records), now)

    def process(self, rows: Rows, sources: Sources, now: float) -> Array:
        """Stops to learn wherever a mini-batch fills, so the result does not depend on how rows arrive."""
        predictions = np.empty((len(rows), self.model.task.outputs))
        labelled = np.flatnonzero(~np.isnan(rows.labels))
        start = 0
        while start < len(rows):
            last = labelled.searchsorted(start) + self._room - 1
            stop = labelled[last] + 1 if last < len(labelled) else len(rows)
            forecast = self.model.predict(rows[start:stop])
            predictions[start:stop] = forecast.predictions
            self.absorb(forecast, sources[start:stop], now)
            start = stop
        return predictions

    def absorb(self, forecast: Forecast, sources: Sources, now: float) -> None:
        """Add the labelled ones of predicted events to the mini-batch, and learn each time that it fills."""
        if (unlabelled := np.isnan(forecast.labels)).any():
            forecast, sources = forecast[~unlabelled], sources[~unlabelled]
        start = 0
        while start < len(forecast):
            part = slice(start, start := min(start + self._room, len(forecast)))
            if not self._pending:
                self._pending_since = now
            self._pending.append((forecast[part], sources[part]))
            self.pending_count += part.stop - part.start
            if self.pending_count >= self.model.settings.online_batch_size:
                self.flush()

    def tick(self, now: float) -> None:
        """Learn a mini-batch that has waited long enough."""
        if self._pending and now - self._pending_since >= self.settings.batch_wait:
            self.flush()

    def flush(self) -> None:
        """Learn the pending mini-batch, full or not."""
        if not self._pending:
            return
        batch, sources = self._joined_pending()
        self._pending, self.pending_count = [], 0
        self.recent.add(batch)
        self.model.learn(batch)
        progress = self.progress
        progress.updates += 1
        progress.outcomes["learned"] += len(batch)
        progress.learned_checksum = (progress.learned_checksum + sources.checksum()) % 2**64

    @property
    def _room(self) -> int:
        return max(1, self.model.settings.online_batch_size - self.pending_count)

    def _joined_pending(self) -> tuple[Forecast, Sources]:
        forecasts, sources = zip(*self._pending, strict=True)
        return Forecast.join(forecasts), Sources.join(sources)

    def save(self, parent: Header, number: int, reason: str) -> Version:
        """A copy of everything, which later learning does not change."""
        arrays = self.model.state()
        if self._pending:
            forecast, sources = self._joined_pending()
            arrays |= nest(pending=forecast.state(), pending_sources=sources.state())
        header = Header(
            version=number,
            parent=parent.version,
            model_id=parent.model_id,
            reason=reason,
            scores=self.recent.scores(self.model.task.name),
            progress=copy.deepcopy(self.progress),
            model=self.model.describe(),
        )
        return Version(header, {name: array.copy() for name, array in arrays.items()})

    @classmethod
    def restore(cls, version: Version, settings: LearnerSettings, now: float) -> "Learner":
        model = Model.restore(version.header.model, version.arrays)
        learner = cls(model, copy.deepcopy(version.header.progress), settings)
        if pending := section(version.arrays, "pending"):
            learner._pending = [(Forecast(**pending), Sources(**section(version.arrays, "pending_sources")))]
            learner.pending_count, learner._pending_since = len(pending["labels"]), now
        return learner
