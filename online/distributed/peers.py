"""What a learner knows of all learners, itself included, from their reports."""

import math
import time
from collections.abc import Collection

from ...learner.monitoring.status import LearnerNote
from .messages import Partition, Report, TrainerNote

_SILENT_SECONDS = 15.0  # after which a learner is no longer listed. Fewer show a dead one sooner, and err more often
BACKLOG_RECORDS = 20_000  # a learner with more lag is behind. Fewer would take a busy moment for a backlog


class Peers:
    def __init__(self) -> None:
        self.trainer: TrainerNote | None = None
        self.newest = -math.inf  # the latest record time that any has read
        self._trainer_heard_at = time.monotonic()
        self._reports: dict[str, Report] = {}  # the latest, by the learner's name
        self._joined_until: dict[Partition, float] = {}

    def hear(self, report: Report) -> None:
        """Note a report. A learner whose partitions it has taken is forgotten until that reports again."""
        assert report.note
        partitions = dict(report.offsets).keys()
        self._reports = {
            name: other for name, other in self._reports.items() if partitions.isdisjoint(dict(other.offsets))
        }
        self._reports[report.note.name] = report
        self._joined_until.update(dict.fromkeys(partitions, report.joined_until))
        self.newest = max(self.newest, report.newest)
        if report.trainer:
            self.trainer = report.trainer
            self._trainer_heard_at = time.monotonic()

    @property
    def staleness(self) -> float:
        """Seconds since the trainer was heard."""
        return time.monotonic() - self._trainer_heard_at

    @property
    def learners(self) -> list[LearnerNote]:
        """The latest note of each that has not gone silent, in the order of their names."""
        reports = sorted(self._reports.items())
        return [report.note for _, report in reports if report.note and time.time() - report.time < _SILENT_SECONDS]

    @property
    def are_behind(self) -> bool:
        """Whether any has a backlog."""
        return any(sum(note.lag.values()) > BACKLOG_RECORDS for note in self.learners)

    def joined_until(self, inputs: Collection[Partition]) -> float:
        """The record time up to which all partitions are predicted and joined, as far as it has heard."""
        return min(self._joined_until.get(partition, -math.inf) for partition in inputs) if inputs else math.inf
