"""`deepgbm run --distributed`: an agent that predicts and learns its share of the partitions, for the reducer.

Each learner's mapper works in rounds, and ends each by leaving a contribution in the model directory. One learner is
also the reducer: it merges the contributions, writes the model, and answers with receipts. A share is a learner's work
on one assignment of partitions. After a rebalance or a refusal, a new share starts from the model's offsets.

The mapper is the session that predicts and learns here. The lease is the file that shows which learner writes the
model, and the live model is the reducer's weights right now. To rest is to ask the directory less often while there is
no work. A share is `broken` if its offsets may not be committed, and `unheard` if the reducer has missed some of it.
"""

import asyncio
import functools
import logging
import math
import os
import socket
import time
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer
from aiokafka.errors import CommitFailedError, IllegalStateError, InvalidTxnState, ProducerFenced
from prometheus_client.core import GaugeMetricFamily, Metric

from ...learner.monitoring.status import LearnerNote
from ...model.errors import StorageError
from ...online.distributed.contribution import Receipt
from ...online.distributed.mapper import ROUND_EVENTS, MapperSession
from ...store import contributions
from ...store.pace import REST_SECONDS, Beat
from ..delivery import Delivery, ExactDelivery, Offsets, partition_transactions
from ..following import Following
from ..kafka.cluster import Cluster, Partition
from ..kafka.positions import partitions_of
from ..kafka.publisher import Publisher
from ..kafka.reader import BATCH_RECORDS, Batch
from ..kafka.shared_reader import SharedReader
from ..monitoring.metrics import decision_metrics, version_metrics
from .reducing import ReducingAgent
from .share import Share

log = logging.getLogger(__name__)
_LOOK_SECONDS = 0.1  # between looks for a receipt: shorter hears sooner, and asks the store more often
_ROUND_SECONDS = 0.5  # a round's longest time: shorter reaches the model sooner, in more files
_PATIENCE_SECONDS = 5.0  # of silence, after which the reducer counts as away
_EMPTY_ROUND_SECONDS = 30.0  # between the contributions of a learner that rests, each of which takes three requests
_MOST_UNMERGED = 8 * ROUND_EVENTS  # events by which it may run ahead of the reducer: more waits less, on a staler model
_TAKEN_AWAY = CommitFailedError, IllegalStateError, InvalidTxnState, ProducerFenced  # by a rebalance


class DistributedAgent(ReducingAgent):
    _receipt: Receipt
    _mapper: MapperSession

    async def begin(self) -> SharedReader:
        """Start to follow the model and to wait for the lease, and join the group once there is a reducer."""
        settings = self._settings
        self._ended = asyncio.Event()
        self._share: Share | None = None
        self._last_receipt = b""
        self._next_receipt = -math.inf  # when it is due at the latest
        self._beat = Beat(self._store.pace, _EMPTY_ROUND_SECONDS)
        self._sending: asyncio.Task[None] | None = None
        self._following = Following(self._store, self.role, self._options.inputs, self._options.policy, MapperSession)
        self.app.consumer_options |= {"session_timeout_ms": 10_000, "heartbeat_interval_ms": 1000}
        saved = self._session.progress.offsets
        learned = {(topic, index): saved.get(topic, {}).get(index, 0) for topic, index in partitions_of(self.inputs)}
        await asyncio.to_thread(self.check_group, learned)
        await asyncio.to_thread(self._session.warm_up)
        self._following.session().warm_up()
        if settings.predictions:  # now, so that no transaction waits for the registry
            schema = self._session.schema
            quantiles = bool(self._options.policy.quantiles)
            await self.schemas.writer(settings.predictions_format, settings.predictions, schema, quantiles)
        self._store.pace.note_work()
        self._reducing = self.spawn(self.reduce(self._ended))
        self.spawn(self._following.follow(self.health, settings.delta_seconds))
        self.spawn(self._listen())
        self.monitor.add(self)
        await self._wait_for_a_reducer()
        self._publisher = Publisher(self.kafka, self.rules, self.health)
        await self._publisher.start()
        log.info("learning from %r as one of the group %r", settings.events, self.group)
        self._reader = SharedReader(list(self.inputs))
        return self._reader

    async def _listen(self) -> None:
        """Read the receipts of another learner, until this one becomes the reducer."""
        while not self._reducer:
            with suppress(StorageError, msgspec.DecodeError):
                receipt = await asyncio.to_thread(contributions.read_receipt, self._store)
                if receipt and not self._reducer:
                    self._hear(receipt)
            await self._store.pace.sleep(_LOOK_SECONDS, self._seconds_to_next_receipt)

    def _hear(self, receipt: bytes) -> None:
        """Take in a receipt. The first may be a dead reducer's last, so only a change shows that one lives."""
        if receipt == self._last_receipt:
            return
        heard = msgspec.msgpack.decode(receipt, type=Receipt)
        if self._last_receipt:
            self._next_receipt = time.monotonic() + heard.rest
            if heard.has_news_since(self._receipt):
                self._following.wake()
        self._receipt = heard
        self._last_receipt = receipt

    @property
    def _seconds_to_next_receipt(self) -> float:
        """How long to rest: a little past the next receipt, or longer if the reducer has gone silent."""
        if self._staleness > _PATIENCE_SECONDS:
            return REST_SECONDS
        return self._next_receipt + _ROUND_SECONDS - time.monotonic()

    @property
    def _staleness(self) -> float:
        """Seconds since it heard from the reducer, but for a rest that the reducer has announced."""
        return max(0.0, time.monotonic() - self._next_receipt)

    async def _wait_for_a_reducer(self) -> None:
        """Wait until a reducer is heard, and then a while for its live model.

        To join the group before that would keep a learner without --distributed from committing.
        """
        began = time.monotonic()
        while self._staleness > _PATIENCE_SECONDS:
            announced_rest = self._receipt.rest if self._last_receipt else 0
            if not self.monitor.standby and time.monotonic() - began > _PATIENCE_SECONDS + announced_rest:
                log.info("a learner without --distributed may be writing the model; waiting as a standby")
                self.monitor.standby = True
            await asyncio.sleep(_LOOK_SECONDS)
        self.monitor.standby = False
        began = time.monotonic()
        self._following.wake()
        while not self._following.current.live and time.monotonic() - began < _PATIENCE_SECONDS:
            await asyncio.sleep(_LOOK_SECONDS)

    async def handle(self, batch: Batch) -> None:
        """Predict, publish and learn a batch, and end the round when it is full or old."""
        try:
            had_rested = bool(batch.records) and await self._following.ready()
            share = await self._present_share()
            if not share:
                return
            if had_rested:  # the open round began with the model from before the rest
                self._end_round(share)
            if share.reader and batch.reader is share.reader:
                self._lag = self.traffic.lag
                await share.publish(self._mapper.take(batch.records, time.time()), batch)
            if self._mapper.events >= ROUND_EVENTS or time.monotonic() - self._round_began >= _ROUND_SECONDS:
                self._end_round(share)
        except _TAKEN_AWAY:
            if self._share:
                self._share.broken = True

    async def _present_share(self) -> Share | None:
        """The share to work on: the current one if it still holds, or else a new one.

        None while it has to start again, and cannot yet.
        """
        share = self._share
        receipt = self._receipt
        served = self._following.current
        assigned = self._reader.assigned
        reducer_lives = self._staleness < _PATIENCE_SECONDS
        session = self._following.session(served)
        self._reader.newest = receipt.newest
        if share and share.assigned is assigned and not share.broken and session is self._mapper:
            too_far_ahead = share.unmerged_events(receipt.merged) > _MOST_UNMERGED
            # It keeps to the pace of a reducer that lives, and without one it goes on predicting.
            self._reader.paused = too_far_ahead and reducer_lives
            share.unheard = share.unheard or (too_far_ahead and not reducer_lives)
            if not (reducer_lives and (share.unheard or share.run in receipt.refused)):
                return share
        self._share = self._reader.wanted = None
        self._following.wake()
        if share:
            await share.close()
        if assigned is None or (reducer_lives and receipt.snapshot != served.header.snapshot):
            return None
        assert isinstance(session, MapperSession)
        self._share = await self._new_share(assigned, receipt)
        self._mapper = session
        session.begin(self._share.run, served, receipt.paused)
        self._reader.paused = False
        self._round_began = time.monotonic()
        self._lag = {}
        self._reader.wanted = (assigned, self._share.reader) if self._share.reader else None
        return self._share

    async def _new_share(self, assigned: list[Partition], receipt: Receipt) -> Share:
        """A share that reads from where the model ends, and publishes from where the group does."""
        settings = self._settings
        publishers: dict[Partition, Publisher] = {}

        async def check_owner(partition: Partition) -> None:
            committed = await asyncio.to_thread(self._committed, [partition])
            if deliveries[partition].is_behind(committed):
                raise ProducerFenced()

        def add_offsets(publisher: Publisher, offsets: Offsets) -> Awaitable[None]:
            return publisher.add_offsets(self.as_commits(offsets), self.group)

        transactional = assigned if settings.exactly_once else []
        for partition in transactional:
            transactions = partition_transactions(self._transactions, partition)
            check = functools.partial(check_owner, partition)
            publishers[partition] = Publisher(self.kafka, self.rules, self.health, transactions, check)
        await asyncio.gather(*(publisher.start() for publisher in publishers.values()))
        published = await asyncio.to_thread(self._committed, assigned)  # only now are the last owners fenced off
        shared = settings, self.traffic, self.schemas
        deliveries: dict[Partition | None, Delivery] = {}
        for partition, publisher in publishers.items():
            commit = functools.partial(add_offsets, publisher)
            deliveries[partition] = ExactDelivery(publisher, *shared, {partition: published.get(partition, 0)}, commit)
        if not publishers:
            deliveries[None] = Delivery(self._publisher, *shared, published, self.commit)
        starts = {(topic, index): receipt.offsets.get(topic, {}).get(index, 0) for topic, index in assigned}
        reader = self._reader_from(starts, BATCH_RECORDS, receipt.newest) if starts else None
        log.info("learning partitions %s", ", ".join(f"{topic}[{index}]" for topic, index in assigned) or "none")
        return Share(assigned, starts, reader, deliveries, [*publishers.values()])

    def _committed(self, assigned: list[Partition]) -> dict[Partition, int]:
        """The consumer group's committed offsets in these partitions."""
        with Cluster(self.kafka) as cluster:
            return cluster.committed(self.group, assigned) if assigned else {}

    def _end_round(self, share: Share) -> None:
        """Close the round, start the next, and send the contribution once its answers are safe."""
        place, settled = share.end_round(self._mapper.events)
        worth_sending = self._beat.due or place["starts"] != place["ends"]
        if worth_sending:
            place["rest"] = self._beat.announce()
        partitions: dict[str, list[int]] = {}
        for topic, index in share.assigned:
            partitions.setdefault(topic, []).append(index)
        name = f"{socket.gethostname()}:{os.getpid()}"
        note = LearnerNote(name=name, partitions=partitions, lag=self._lag, staleness=self._staleness)
        contribution, arrays = self._mapper.end_round(share.number, note=note, **place)
        self._mapper.begin_round(self._following.current, self._receipt.paused)
        data = contribution.to_bytes(arrays) if worth_sending and not share.unheard else None
        self._round_began = time.monotonic()
        self._sending = self.spawn(self._send(share, share.number, data, settled, self._sending))

    async def _send(
        self, share: Share, number: int, data: bytes | None, settled: Awaitable[Any], earlier: asyncio.Task[None] | None
    ) -> None:
        """Leave a contribution for the reducer, after its answers are `settled` and the `earlier` one is sent.

        So the model never has an event that may be predicted again.
        """
        try:
            await settled
            if earlier:
                await asyncio.wait([earlier])
            if data and not (share.broken or share.unheard):
                with self._looking_at_store():
                    await asyncio.to_thread(contributions.leave, self._store, share.run, number, data)
        except _TAKEN_AWAY:
            share.broken = True
        except StorageError:
            share.unheard = True

    async def finish(self) -> None:
        """Hand in the last round, let the reducer write a version if it runs here, and leave the group."""
        share = self._share
        if share and not share.broken and share.assigned is self._reader.assigned:
            self._end_round(share)
        if self._sending:
            await self._sending
        await self._following.keep_threshold()
        if self._reducer:
            self._store.pace.note_work()
            self._ended.set()
            await self._reducing
        else:
            self._reducing.cancel()
        await self.app.with_consumer(AIOKafkaConsumer.stop)  # leaving the group spares the others its timeout

    def collect(self) -> Iterator[Metric]:
        """The metrics of this learner's share. In the reducer, others give those of the version and the decisions."""
        about = "1 for each partition that this learner has."
        partitions = GaugeMetricFamily("deepgbm_learner_partition", about, labels=["topic", "partition"])
        share = self._share
        assigned = share.assigned if share else []
        for topic, index in assigned:
            partitions.add_metric([topic, str(index)], 1)
        yield partitions
        yield GaugeMetricFamily("deepgbm_reducer", "1 in the learner that merges and writes.", bool(self._reducer))
        yield GaugeMetricFamily(
            "deepgbm_staleness_seconds", "Since this learner heard from the reducer, or expected to.", self._staleness
        )
        yield GaugeMetricFamily(
            "deepgbm_live", "1 while it follows the reducer's deltas.", bool(self._following.current.live)
        )
        if not self._reducer:
            yield from version_metrics(self._following.current.header)
            yield from decision_metrics(self._following.policy)
        elif policy := self._session.policy:  # the reducer's metrics follow, and the decisions are this half's
            policy.decisions = self._following.policy.decisions
            policy.threshold = self._following.policy.threshold
