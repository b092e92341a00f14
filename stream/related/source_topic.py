"""One related source's topic: it takes the records into a session, and knows how far they have come.

Times are the records' timestamps in seconds since 1970, and `now` is the time of day. A source is a lookup, in which a
key's latest row counts, or an activity, whose rows add up.
"""

import logging
import math
import time
from collections import Counter, defaultdict

import numpy as np

from ...learner.monitoring.status import RelatedNote
from ...model.arrays import Array
from ...model.data.schema import RelatedSource, Rows
from ...online.records.answers import Rejected
from ...online.records.codecs.formats import Formats
from ...online.records.record_batch import RecordBatch, numbers_of
from ...online.records.related import RelatedDecoder
from ...online.session import Session
from ...store.version import RelatedProgress
from ..kafka.reader import BATCH_RECORDS
from .feed import TopicFeed

log = logging.getLogger(__name__)
# A waiting fetch is answered as soon as a record is written, so an empty answer holds until the next is due.
_FRESH_SECONDS = 0.5
_UNHEARD_SECONDS = 10.0  # without a record or the topic's end, after which no event waits for it any more
_GAP_FACTOR = 3  # times an activity's longest gap so far, after which it counts as stopped


class SourceTopic:
    def __init__(
        self,
        source: RelatedSource,
        progress: RelatedProgress,
        feed: TopicFeed,
        formats: Formats,
        patience: float,
        erased_at: float | None,
    ) -> None:
        """It keeps `progress` up to date. An activity may be `patience` seconds behind the events without a word.

        Records of erased keys are skipped if they are from before `erased_at`, as those that a rollback reads again.
        """
        self._erased_at = erased_at
        self.name = source.name
        self.progress = progress
        self.feed = feed
        self._is_lookup = source.is_lookup
        self._decoder = RelatedDecoder(source, formats)
        self._decoder.warm_up()
        self.reached = -math.inf  # the time of the latest record that was taken
        self.is_overtaken = False  # events no longer wait for it
        self._complete_at = -math.inf  # the time of day at which the topic had no record that is not yet taken
        self._taken_at = -math.inf  # the time of day of the latest record's taking
        self._heard_at = time.time()  # likewise, or when it was last complete
        self._unread = 0  # records
        self._longest_gap = patience / _GAP_FACTOR
        self._patience = patience
        self._partition_times: dict[int, float] = defaultdict(float)

    def is_complete(self, now: float) -> bool:
        """Whether all that the topic holds has been taken."""
        return self._complete_at > now - _FRESH_SECONDS

    def take(self, session: Session, now: float) -> tuple[Counter[str], Rejected]:
        """Give the session about a batch of records, if any are at hand. Returns their outcomes, and the unusable."""
        pieces = []
        while True:
            batch = self.feed.next()
            pieces.append(batch.records)
            if not batch.records or sum(map(len, pieces)) >= BATCH_RECORDS:
                break
        records = RecordBatch.join(pieces)
        outcomes, rejected = self._take_records(session, records, now) if records else (Counter[str](), [])
        self.progress.offsets = {index: offset for (_, index), offset in batch.offsets.items()}
        self._unread = sum(max(0, end - batch.offsets[partition]) for partition, end in batch.ends.items())
        self._complete_at = batch.complete_at
        if self.is_complete(now):
            self.is_overtaken = False
        if records or self.is_complete(now):
            self._heard_at = now
        elif now - self._heard_at > _UNHEARD_SECONDS:
            self.overtake()
        return outcomes, rejected

    def overtake(self) -> None:
        """Have events go on without it, until it has caught up."""
        if not self.is_overtaken:
            log.warning("the related topic %r lags; going on without waiting for it", self.progress.topic)
        self.is_overtaken = True

    def _take_records(self, session: Session, records: RecordBatch, now: float) -> tuple[Counter[str], Rejected]:
        """Give the session the rows of `records`, but for erased ones and those from a table. Count the outcomes."""
        times = numbers_of(records, "timestamp") / 1000
        if self._is_lookup:
            times = self._in_partition_order(times, numbers_of(records, "partition"))
        places, rows, deleted, rejected = self._decoder.decode(records)
        known = times[places]
        counts = np.ones(len(rows), bool)
        if self.progress.counts_after is not None:
            counts &= self._happened(rows, known).round(3) > self.progress.counts_after
        if self._erased_at is not None and (known <= self._erased_at).any():
            counts &= (known > self._erased_at) | ~session.model.layout.were_erased(rows.categories)
        if not counts.all():
            rows = rows[counts]
            known = known[counts]
            deleted = deleted[counts]
        session.take_related(self.name, rows, known, deleted)

        outcomes = Counter(counted=int((~deleted).sum()), deleted=int(deleted.sum()), unusable=len(rejected))
        outcomes["skipped"] = len(records) - outcomes.total()
        for name, count in outcomes.items():
            self.progress.outcomes[name] = self.progress.outcomes.get(name, 0) + count
        self._note_times(times, now)
        return outcomes, rejected

    def _happened(self, rows: Rows, known: Array) -> Array:
        """The rows' own times, or else when they were `known`. A lookup's update may have kept its row's old time."""
        if self._is_lookup or rows.times is None:
            return known
        return np.where(np.isnan(rows.times), known, rows.times)

    def _in_partition_order(self, times: Array, partitions: Array) -> Array:
        """`times`, raised so that none is before an earlier one of its partition: of a key's rows the last must win."""
        for partition in np.unique(partitions).tolist():
            places = np.flatnonzero(partitions == partition)
            times[places] = np.maximum.accumulate(np.maximum(times[places], self._partition_times[partition]))
            self._partition_times[partition] = float(times[places[-1]])
        return times

    def _note_times(self, times: Array, now: float) -> None:
        """Move `reached` on, and learn the usual gaps. An outage counts only so far as it had gone unremarked."""
        reached = np.maximum.accumulate(np.maximum(times, self.reached))
        gaps = np.diff(reached, prepend=reached[0] if self.reached == -math.inf else self.reached)
        self._longest_gap = float(np.clip(gaps.max(), self._longest_gap, _GAP_FACTOR * self._longest_gap))
        self.reached = float(reached[-1])
        self._taken_at = now

    def note(self, first_event: float, newest_event: float, now: float) -> RelatedNote:
        """How it stands beside the events of this run, whose times these are, or -inf before the first."""
        since = self.reached if self.reached > -math.inf else first_event
        delay = newest_event - since if newest_event > since else 0.0
        has_stopped = not self._is_lookup and delay > _GAP_FACTOR * self._longest_gap
        is_far_behind = self._unread and delay > self._patience
        state = "current"
        if self.is_overtaken or is_far_behind or (has_stopped and now - self._taken_at < self._patience):
            state = "lagging"
        elif has_stopped:
            state = "silent"
        return RelatedNote(name=self.name, topic=self.progress.topic, state=state, delay=delay, unread=self._unread)
