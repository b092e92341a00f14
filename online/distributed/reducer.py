"""Merges the contributions of several learners into the one model, each once.

A contribution has rows, which the reducer's session learns as its own, and sufficient statistics, or `evidence`, for
the events that the learner has learned itself. A run is one learner's work from one start in the model's offsets.

The session is the reducer's model and progress in memory, and its snapshot is the version from `bootstrap` or `columns`
that it has learned on from. A receipt tells the learners what was merged, and a delta gives them the model's changes. A
watermark is the record time before which no more records are expected. A report says where a candidate was shown.
"""

import math
import time
from typing import Any, NamedTuple

from ...learner.answer import Arrival
from ...learner.labels.stamps import Stamps
from ...learner.monitoring.status import LearnerNote
from ...learner.monitoring.unknown_keys import MOST_KEYS
from ...learner.sources import Sources
from ...model.arrays import Array, State, section
from ...model.changes import Coarse
from ...model.data.schema import Rows
from ...model.local_model import add_evidence
from ...model.logged import LoggedPredictions
from ..follower import MERGED
from ..learning_session import LearningSession, add_counts
from .contribution import Contribution, Receipt

_KEPT_RUNS = 256  # the latest that are remembered, which bounds the size of a receipt and of a delta
_SILENT_SECONDS = 15.0  # after which a learner is no longer listed. Fewer show a dead one sooner, and err more often
_WITH_VARIANCES = "model.layout.tables.linear", "model.linear.pairs", "model.layout.tables.factors"


class _Heard(NamedTuple):
    """The latest word from one learner."""

    note: LearnerNote
    silent_from: float  # when it came, plus the rest that it announced


class Reducer:
    def __init__(self) -> None:
        self._merged: dict[str, int] = {}  # by run, the number of its latest contribution; the latest run last
        self._refused: list[str] = []  # runs
        self._watermarks: dict[tuple[str, int], float] = {}  # by topic and partition
        self._heard: dict[str, _Heard] = {}  # by the learner's name

    def merge(self, session: LearningSession, contribution: Contribution) -> int:
        """Merge a contribution into the session, or refuse its run. Returns how many records were merged."""
        self._heard[contribution.note.name] = _Heard(contribution.note, time.monotonic() + contribution.rest)
        arrays = contribution.arrays
        evidence = section(arrays, "evidence")
        if contribution.run in self._refused or not _fits(session, contribution, has_evidence=bool(evidence)):
            self.refuse(contribution.run)
            return 0
        _take_rows(session, arrays)
        if evidence:
            progress = session.progress
            add_evidence(session.model, evidence)
            progress.outcomes["learned"] += int(evidence["events"][0])
            progress.learned_checksum = (progress.learned_checksum + contribution.checksum) % 2**64
        _take_counts(session, contribution)
        self._note_merged(contribution)
        return self._move_offsets(session, contribution)

    def _note_merged(self, contribution: Contribution) -> None:
        """Remember this as its run's latest contribution, and forget the runs that have been silent longest."""
        others = [(run, number) for run, number in self._merged.items() if run != contribution.run]
        latest_last = [*others, (contribution.run, contribution.number)]
        self._merged = dict(latest_last[-_KEPT_RUNS:])

    def _move_offsets(self, session: LearningSession, contribution: Contribution) -> int:
        """Move the model's offsets and the watermarks to the contribution's end. Returns by how many records."""
        records = 0
        for topic, partition, start in contribution.partition_starts():
            end = contribution.ends[topic][partition]
            session.progress.offsets.setdefault(topic, {})[partition] = end
            self._watermarks[topic, partition] = contribution.watermark
            records += end - start
        return records

    def refuse(self, run: str) -> None:
        """Merge nothing more of this run. The next receipt tells its learner to start again."""
        if run not in self._refused:
            self._refused = [*self._refused, run][-_KEPT_RUNS:]

    def watermark(self, partitions: list[tuple[str, int]]) -> float:
        """The time before which no record is still to come in any of these partitions."""
        return min(self._watermarks.get(partition, -math.inf) for partition in partitions)

    def described(self, session: LearningSession) -> tuple[dict[str, Any], Coarse]:
        """What a delta needs beside the arrays: the model's description with the merged runs, and what may be coarse.

        Unlike scorers, the learners need the weights' variances, so the tables that have those are sent exactly.
        """
        description, coarse = session.describe_model()
        still_coarse = {name: columns for name, columns in coarse.items() if name not in _WITH_VARIANCES}
        return description | {MERGED: self._merged}, still_coarse

    def receipt(self, session: LearningSession, rest: float = 0.0) -> Receipt:
        """What the learners are told of the model's place in the stream. The next may be `rest` seconds later."""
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
        """The latest note of each learner, in the order of their names. Those that have gone silent are forgotten."""
        now = time.monotonic()
        self._heard = {name: heard for name, heard in self._heard.items() if now - heard.silent_from < _SILENT_SECONDS}
        return [self._heard[name].note for name in sorted(self._heard)]


def _fits(session: LearningSession, contribution: Contribution, *, has_evidence: bool) -> bool:
    """Whether a contribution is for the session's snapshot, and starts where the model ends in every partition.

    Evidence must also be in the label's present unit, and must not come during a pause.
    """
    progress = session.progress
    if contribution.snapshot != session.snapshot:
        return False
    for topic, partition, start in contribution.partition_starts():
        if progress.offsets.get(topic, {}).get(partition, 0) != start:
            return False
    if not has_evidence:
        return True
    task = session.model.task
    return not progress.paused and contribution.label_unit == (task.label_mean, task.label_scale)


def _take_rows(session: LearningSession, arrays: State) -> None:
    """Give the session a contribution's reports, predicted events and late labels, as if it had read them itself."""
    labels = _late_records(section(arrays, "labels"))
    if reports := _late_records(section(arrays, "reports")):
        session.take_reports(*reports)
    if events := section(arrays, "events"):
        logged = LoggedPredictions(**events)
        session.observe(logged, Arrival.EVENT)  # to count them; they are learned with the features that they had
        session.arrivals.add(Rows(**session.model.layout.arrays(logged)))
        sources = Sources(**section(arrays, "sources"))
        stamps = section(arrays, "stamps")
        session.take_predicted(logged, sources, Stamps(**stamps) if stamps else None, labels)
    elif labels:
        session.take_labels(*labels)


def _late_records(arrays: State) -> tuple[Stamps, Array] | None:
    """A contribution's section of labels or of reports as the join takes them, or None if it is empty."""
    if not arrays:
        return None
    return Stamps(arrays["ids"], arrays["times"]), arrays["values"]


def _take_counts(session: LearningSession, contribution: Contribution) -> None:
    """Add to the session what the learner has counted: outcomes, unknown keys, and reasons for dead letters."""
    progress = session.progress
    add_counts(progress.outcomes, contribution.outcomes)
    add_counts(progress.label_outcomes, contribution.label_outcomes)
    progress.unknown_keys += contribution.unknown_keys
    by_key = {column.key: column for column in (*progress.unknown_columns, *contribution.unknown_columns)}
    progress.unknown_columns = list(by_key.values())[-MOST_KEYS:]
    reasons = [reason.decode() for reason in contribution.dead_letters]
    keys = [key.decode() for key in contribution.named_keys]
    session.note_others(reasons, keys)
