"""Keeps a session's related sources in step with its events.

An event must see the related records from before its timestamp. So events wait until each related topic has been read
that far, or to its end. They do not wait long: a topic that holds them up is overtaken until it has caught up.

Records are queued in the session, and count when an event passes them. If no event comes and a queue is full, they
count by the stream's clock. Times are timestamps in seconds since 1970, and `now` is the time of day.
"""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...learner.monitoring.status import RelatedNote
from ...learner.related import Related
from ...model.data.schema import RelatedSource
from ...online.records.answers import Answers, Rejected
from ...online.records.codecs.formats import Formats
from ...online.records.merge import StreamClock
from ...online.records.record_batch import RecordBatch, numbers_of
from ...online.session import Session
from ...store.version import Header, Progress, RelatedProgress
from ..kafka import positions
from ..kafka.cluster import Cluster, Partition
from ..kafka.reader import Batch
from ..monitoring.metrics import by_label
from ..settings import KafkaSettings
from .feed import TopicFeed
from .source_topic import SourceTopic

log = logging.getLogger(__name__)
_ROWS_AHEAD = 2**14  # of a source that are queued for events to come. More take fewer steps, and enlarge each version
_LIVE_SECONDS = 60.0  # an event is live if it was written this lately, and during this run. Else it is a backlog's
_LIVE_PATIENCE_SECONDS = 2.0  # the longest that live events wait for a related topic
_WAIT_SECONDS = 0.002  # between looks at a topic for which events wait
IDLE_SECONDS = 0.05  # between looks at the topics while they have nothing to take
_STATES = "current", "lagging", "silent"


class RelatedTopics:
    def __init__(
        self, kafka: KafkaSettings, topics: Mapping[str, str], formats: Formats, lateness: float, patience: float
    ) -> None:
        """`topics` are by their sources' names. An activity may be `patience` seconds behind without a word."""
        self._kafka = kafka
        self.topics = topics
        self._formats = formats
        self._lateness = lateness
        self._patience = patience
        self.session: Session | None = None  # that the records go to
        self._sources: list[SourceTopic] = []
        self._rejected: Rejected = []
        self._outcomes: dict[str, Counter[str]] = defaultdict(Counter)  # of this process, by source
        self._started = time.time()
        self._clock: StreamClock | None = None
        self._events_are_behind = True  # so the stream's clock says nothing of the next one's time
        self._first_event = self._newest_event = -math.inf

    def open(self, session: Session, progress: Progress, accept_gap: bool, group: str | None = None) -> None:
        """Read into `session` from where `progress` says that its sources are, and keep that up to date. It blocks."""
        self.close()
        sources = [source for source in session.schema.related if source.name in self.topics]
        for name in self.topics.keys() - {source.name for source in sources}:
            log.warning("the model has no features of the related source %r, so its topic is not read", name)
        with Cluster(self._kafka) as cluster:
            placed = [self._placed(cluster, source, session, progress, accept_gap, group) for source in sources]
        opened = []
        for source, place in zip(sources, placed, strict=True):
            progress.related[source.name] = place
            feed = TopicFeed(self._kafka, place.partition_offsets, self._formats, self._lateness, accept_gap)
            opened.append(SourceTopic(source, place, feed, self._formats, self._patience, progress.erased_at))
        self.session = session
        self._sources = opened

    def _placed(
        self,
        cluster: Cluster,
        source: RelatedSource,
        session: Session,
        progress: Progress,
        accept_gap: bool,
        group: str | None,
    ) -> RelatedProgress:
        """Where to read a source. A topic that is new to it is read whole, less the rows that it has from elsewhere."""
        topic = self.topics[source.name]
        shapes = cluster.require([topic])
        place = progress.related.get(source.name)
        saved = Progress()
        if place and place.topic == topic:
            saved.offsets = {topic: place.offsets}
            saved.topic_ids = {topic: place.topic_id} if place.topic_id else {}
        else:
            newest = session.pipeline.needed(Related).current.sources[source.name].seconds("newest")
            newest = min(newest, time.time())  # a row with a wrong date must not have all that come skipped
            place = RelatedProgress(topic=topic, counts_after=newest if newest > -math.inf else None)
        offsets = positions.place(saved, cluster, shapes, "earliest", accept_gap, group)
        place.offsets = {index: offset for (_, index), offset in offsets.items()}
        place.topic_id = shapes[topic].id
        return place

    def close(self) -> None:
        for source in self._sources:
            source.feed.close()
        self._sources = []
        self.session = None

    def set_clock(self, header: Header, has_events: bool) -> None:
        """Go on from a version's stream time. Without one the stream is taken to be live, if it ever `has_events`."""
        if header.progress.stream_time is not None:
            self._clock = StreamClock(header.progress.stream_time, header.time.timestamp())
        elif has_events:
            self._clock = StreamClock(time.time(), time.time())

    @property
    def offsets(self) -> dict[Partition, int]:
        """The next offset to take in each partition."""
        offsets = {}
        for source in self._sources:
            offsets |= source.progress.partition_offsets
        return offsets

    @property
    def has_rejected(self) -> bool:
        return bool(self._rejected)

    def collect_rejected(self) -> Rejected:
        """Hand over the unusable records since the last call."""
        rejected = self._rejected
        self._rejected = []
        return rejected

    # With events

    async def answer(self, session: Session, batch: Batch) -> Answers:
        """Have `session` take a batch of events, each after the related records from before it."""
        records = RecordBatch.of(batch.records)
        times = numbers_of(records, "timestamp") / 1000
        reached = np.maximum.accumulate(times)
        pieces = []
        start = 0
        while start < len(records):
            covered = await self._catch_up(times[start:].min(), reached[start], reached[-1])
            stop = int(reached.searchsorted(covered, side="right"))
            pieces.append(session.take(records[start:stop], time.time()))
            start = stop
        self.note_events(float(reached[0]), float(reached[-1]))
        return Answers.join(pieces) if len(pieces) > 1 else pieces[0]

    def note_events(self, first: float, newest: float) -> None:
        """Events of these times have been answered."""
        if self._first_event == -math.inf:
            self._first_event = first
            self._clock = StreamClock(newest, time.time())
        self._newest_event = max(self._newest_event, newest)
        if self._clock:
            self._clock.note(newest, time.time())
            self._clock.forget_before(time.time())

    def note_lag(self, batch: Batch) -> None:
        """Note whether more events are to be read than `batch` has brought."""
        self._events_are_behind = batch.complete_at == -math.inf

    async def _catch_up(self, earliest: float, first: float, last: float) -> float:
        """Take the records before the time `last`. Returns the time up to which events may now be predicted.

        That is less than `last` if a queue is full, and at least `first`. No event to come is before `earliest`.
        """
        is_live = first > max(self._started, time.time() - _LIVE_SECONDS)
        deadline = time.monotonic() + _LIVE_PATIENCE_SECONDS if is_live else math.inf
        for source in self._sources:
            if source.reached < last and self._take(source) and not is_live:
                source.is_overtaken = False
        while awaited := [source for source in self._awaited() if source.reached < last]:
            source = min(awaited, key=lambda source: source.reached)
            if self._queued(source) >= _ROWS_AHEAD:
                if source.reached >= first:
                    return source.reached
                self._advance(earliest)
            has_moved = self._take(source)
            if time.monotonic() > deadline:
                source.overtake()
            await asyncio.sleep(0 if has_moved else _WAIT_SECONDS)
        return math.inf

    def _awaited(self) -> list[SourceTopic]:
        """The sources that may have more records, and are waited for."""
        now = time.time()
        return [source for source in self._sources if not (source.is_complete(now) or source.is_overtaken)]

    # Between events

    async def follow(self, lock: asyncio.Lock, is_over: Callable[[], bool]) -> None:
        """Take the records as they come, under the `lock` that is held for a batch of events, until it `is_over`."""
        while True:
            async with lock:
                if is_over():
                    return
                has_moved = self._step()
            await asyncio.sleep(0 if has_moved else IDLE_SECONDS)

    def _step(self) -> bool:
        """Count what the events have passed, and take more where there is room. Returns whether any came."""
        until = self._newest_event
        is_full = any(self._queued(source) >= _ROWS_AHEAD for source in self._sources)
        if is_full and self._clock and not self._events_are_behind:
            until = max(until, self._clock.reached(time.time()))
        return self._move_on(until - self._lateness)

    def count_all(self) -> bool:
        """Take what is at hand and count it, for a process whose events all happen now. Returns whether any came."""
        return self._move_on(math.inf)

    async def read_to_end(self) -> None:
        """Count all that the topics hold now."""
        started = time.time()
        while any(source.reached < started for source in self._awaited()):
            await asyncio.sleep(0 if self.count_all() else _WAIT_SECONDS)

    def _move_on(self, until: float) -> bool:
        """Take from each source that has room, and count the rows before `until`. Returns whether any record came."""
        wanted = [source for source in self._sources if self._queued(source) < _ROWS_AHEAD]
        # No queue shrinks until the source that is furthest behind has been read on, even if its own is full.
        furthest_behind = min(self._awaited(), key=lambda source: source.reached, default=None)
        if furthest_behind and furthest_behind.reached < until and furthest_behind not in wanted:
            wanted.append(furthest_behind)
        counts = [self._take(source) for source in wanted]
        self._advance(until)
        return any(counts)

    def _take(self, source: SourceTopic) -> int:
        """Give the session some of a source's records, if any are at hand. Returns how many."""
        assert self.session
        outcomes, rejected = source.take(self.session, time.time())
        self._outcomes[source.name].update(outcomes)
        self._rejected += rejected
        return outcomes.total()

    def _queued(self, source: SourceTopic) -> int:
        assert self.session
        return len(self.session.pipeline.needed(Related).current.sources[source.name].queue)

    def _advance(self, until: float) -> None:
        """Count the queued rows before `until`, as far as all sources are read: a row may get columns from another."""
        until = min([until, *(source.reached for source in self._awaited())])
        if self.session and until > -math.inf and any(map(self._queued, self._sources)):
            self.session.pipeline.needed(Related).advance(until)

    # Monitoring

    def notes(self) -> list[RelatedNote]:
        """How each source stands. While the topics cannot be opened, all lag."""
        if not self.session:
            return [RelatedNote(name=name, topic=topic, state="lagging") for name, topic in self.topics.items()]
        return [source.note(self._first_event, self._newest_event, time.time()) for source in self._sources]

    def collect(self) -> Iterator[Metric]:
        """The metrics for Prometheus."""
        notes = self.notes()
        states = GaugeMetricFamily(
            "deepgbm_related_state", "1 for the state that a related source is in.", labels=["source", "state"]
        )
        for note in notes:
            for state in _STATES:
                states.add_metric([note.name, state], state == note.state)
        yield states
        about = "How much older a related source's latest record is than the latest event."
        delays = {note.name: note.delay for note in notes}
        yield by_label(GaugeMetricFamily, "deepgbm_related_delay_seconds", about, "source", delays)
        about = "Related records taken in, by outcome."
        records = CounterMetricFamily("deepgbm_related_records", about, labels=["source", "outcome"])
        for name, outcomes in self._outcomes.copy().items():
            for outcome, count in dict(outcomes).items():
                records.add_metric([name, outcome], count)
        yield records
