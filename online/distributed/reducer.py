"""Merges the learners' contributions into the one model, each once."""

import math
import time
from typing import Any

from ...learner.labels.stamps import Stamps
from ...learner.monitoring.status import LearnerNote
from ...learner.monitoring.unknown_keys import MOST_KEYS
from ...learner.sources import Sources
from ...learner.stage import Arrival
from ...model.arrays import State, section
from ...model.changes import Coarse
from ...model.data.schema import Rows
from ...model.local_model import add_evidence
from ...model.logged import LoggedPredictions
from ..follower import MERGED
from ..learning_session import LearningSession
from .contribution import Contribution, Receipt

_KEPT_RUNS = 256
_SILENT_SECONDS = 15.0  # after which a learner is no longer listed
_WITH_VARIANCES = "model.layout.tables.linear", "model.linear.pairs", "model.layout.tables.factors"


class Reducer:
    def __init__(self) -> None:
        self._merged: dict[str, int] = {}
        self._refused: list[str] = []
        self._watermarks: dict[tuple[str, int], float] = {}
        self._notes: dict[str, tuple[float, LearnerNote]] = {}  # by the learner's name, with when the next is due

    def merge(self, session: LearningSession, contribution: Contribution) -> int:
        """Returns how many records it covers, or 0 if it is refused."""
        progress, task, arrays = session.progress, session.model.task, contribution.arrays
        self._notes[contribution.note.name], evidence = (
            (time.monotonic() + contribution.rest, contribution.note),
            section(arrays, "evidence"),
        )
        starts = [(topic, index, start) for topic, own in contribution.starts.items() for index, start in own.items()]
        follows = all(progress.offsets.get(topic, {}).get(index, 0) == start for topic, index, start in starts)
        suits = not evidence or (not progress.paused and contribution.label_unit == (task.label_mean, task.label_scale))
        if not (follows and suits and contribution.snapshot == session.snapshot) or contribution.run in self._refused:
            self.refuse(contribution.run)
            return 0
        self._take_rows(session, arrays)
        if evidence:
            add_evidence(session.model, evidence)
            progress.outcomes["learned"] += int(evidence["events"][0])
            progress.learned_checksum = (progress.learned_checksum + contribution.checksum) % 2**64
        self._count(session, contribution)
        for topic, index, _ in starts:
            progress.offsets.setdefault(topic, {})[index] = contribution.ends[topic][index]
            self._watermarks[topic, index] = contribution.watermark
        self._merged.pop(contribution.run, None)
        self._merged = dict([*self._merged.items(), (contribution.run, contribution.number)][-_KEPT_RUNS:])
        return sum(contribution.ends[topic][index] - start for topic, index, start in starts)

    def refuse(self, run: str) -> None:
        self._refused = [*dict.fromkeys([*self._refused, run])][-_KEPT_RUNS:]

    @staticmethod
    def _take_rows(session: LearningSession, arrays: State) -> None:
        labels, reports = (
            (Stamps(own["ids"], own["times"]), own["values"]) if (own := section(arrays, name)) else None
            for name in ("labels", "reports")
        )
        if reports:
            session.take_reports(*reports)
        if events := section(arrays, "events"):
            logged, stamps = LoggedPredictions(**events), section(arrays, "stamps")
            session.observe(logged, Arrival.EVENT)  # to count them; they are learned with the features that they had
            session.arrivals.add(Rows(**session.model.layout.arrays(logged)))
            sources = Sources(**section(arrays, "sources"))
            session.take_predicted(logged, sources, Stamps(**stamps) if stamps else None, labels)
        elif labels:
            session.take_labels(*labels)

    def _count(self, session: LearningSession, contribution: Contribution) -> None:
        progress = session.progress
        for counts, more in (
            (progress.outcomes, contribution.outcomes),
            (progress.label_outcomes, contribution.label_outcomes),
        ):
            for name, count in more.items():
                counts[name] += count
        progress.unknown_keys += contribution.unknown_keys
        known = {own.key: own for own in (*progress.unknown_columns, *contribution.unknown_columns)}
        progress.unknown_columns = [*known.values()][-MOST_KEYS:]
        session.note_others(
            *([own.decode() for own in some] for some in (contribution.dead_letters, contribution.named_keys))
        )

    def watermark(self, partitions: list[tuple[str, int]]) -> float:
        return min(self._watermarks.get(partition, -math.inf) for partition in partitions)

    def described(self, session: LearningSession) -> tuple[dict[str, Any], Coarse]:
        """For a delta. The learners need the variances that a scorer does without."""
        description, coarse = session.describe_model()
        return description | {MERGED: self._merged}, {n: own for n, own in coarse.items() if n not in _WITH_VARIANCES}

    def receipt(self, session: LearningSession, rest: float = 0.0) -> Receipt:
        return Receipt(
            time=time.time(),
            offsets=session.progress.offsets,
            snapshot=session.snapshot,
            paused=session.progress.paused,
            newest=session.newest_waiting,
            merged=self._merged,
            refused=self._refused,
            rest=rest,
        )

    @property
    def learners(self) -> list[LearnerNote]:
        self._notes = {name: own for name, own in self._notes.items() if time.monotonic() - own[0] < _SILENT_SECONDS}
        return [note for _, note in sorted(self._notes.values(), key=lambda own: own[1].name)]
