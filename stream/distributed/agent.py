"""`deepgbm run --distributed`: an agent that predicts and learns its share of the partitions, for the reducer."""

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
from ..delivery import Delivery, ExactDelivery, partition_transactions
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
_LOOK_SECONDS, _ROUND_SECONDS, _PATIENCE = 0.1, 0.5, 5.0
_EMPTY_ROUND_SECONDS = 30.0  # between the contributions of a learner that rests, each of which takes three requests
_MOST_UNMERGED = 8 * ROUND_EVENTS
_TAKEN_AWAY = CommitFailedError, IllegalStateError, InvalidTxnState, ProducerFenced  # by a rebalance


class DistributedAgent(ReducingAgent):
    _receipt: Receipt
    _mapper: MapperSession

    async def begin(self) -> SharedReader:
        settings, self._ended = self._settings, asyncio.Event()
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
            schema, quantiles = self._session.schema, bool(self._options.policy.quantiles)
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
        """For another learner's receipts."""
        while not self._reducer:
            with suppress(StorageError, msgspec.DecodeError):
                receipt = await asyncio.to_thread(contributions.read_receipt, self._store)
                if receipt and not self._reducer:
                    self._hear(receipt)
            await self._store.pace.sleep(_LOOK_SECONDS, self._seconds_to_next_receipt)

    def _hear(self, receipt: bytes) -> None:
        """The first receipt may be a dead reducer's last, so only a change shows that one lives."""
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
        """A little more, so that one look finds it. A reducer that has long been silent is not worth many looks."""
        if self._staleness > _PATIENCE:
            return REST_SECONDS
        return self._next_receipt + _ROUND_SECONDS - time.monotonic()

    @property
    def _staleness(self) -> float:
        """Seconds since it heard from the reducer, but for a rest that the reducer has announced."""
        return max(0.0, time.monotonic() - self._next_receipt)

    async def _wait_for_a_reducer(self) -> None:
        """A member of the group would keep a single learner from committing."""
        began = time.monotonic()
        while self._staleness > _PATIENCE:
            if not self.monitor.standby and time.monotonic() - began > _PATIENCE + (
                self._receipt.rest if self._last_receipt else 0
            ):
                log.info("a learner without --distributed may be writing the model; waiting as a standby")
                self.monitor.standby = True
            await asyncio.sleep(_LOOK_SECONDS)
        self.monitor.standby, began = False, time.monotonic()
        self._following.wake()
        while not self._following.current.live and time.monotonic() - began < _PATIENCE:
            await asyncio.sleep(_LOOK_SECONDS)

    async def handle(self, batch: Batch) -> None:
        """The way of an event, as far as the reducer."""
        try:
            had_rested = bool(batch.records) and await self._following.ready()
            if not (share := await self._present_share()):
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
        """None while it has to start again, and cannot yet."""
        share, receipt, served = self._share, self._receipt, self._following.current
        assigned, listening = self._reader.assigned, self._staleness < _PATIENCE
        session, self._reader.newest = self._following.session(served), receipt.newest
        if share and share.assigned is assigned and not share.broken and session is self._mapper:
            too_many = share.unmerged_events(receipt.merged) > _MOST_UNMERGED
            # It keeps to the pace of a reducer that lives, and without one it goes on predicting.
            self._reader.paused, share.unheard = too_many and listening, share.unheard or (too_many and not listening)
            if not (listening and (share.unheard or share.run in receipt.refused)):
                return share
        self._share = self._reader.wanted = None
        self._following.wake()
        if share:
            await share.close()
        if assigned is None or (listening and receipt.snapshot != served.header.snapshot):
            return None
        assert isinstance(session, MapperSession)
        self._share, self._mapper = await self._new_share(assigned, receipt), session
        session.begin(self._share.run, served, receipt.paused)
        self._reader.paused, self._round_began, self._lag = False, time.monotonic(), {}
        self._reader.wanted = (assigned, self._share.reader) if self._share.reader else None
        return self._share

    async def _new_share(self, assigned: list[Partition], receipt: Receipt) -> Share:
        """It reads from where the model ends, and publishes from where the group does."""
        settings, publishers = self._settings, dict[Partition, Publisher]()

        async def check_owner(partition: Partition) -> None:
            committed = await asyncio.to_thread(self._committed, [partition])
            if deliveries[partition].is_behind(committed):
                raise ProducerFenced()

        for partition in assigned if settings.exactly_once else ():
            transactions = partition_transactions(self._transactions, partition)
            check = functools.partial(check_owner, partition)
            publishers[partition] = Publisher(self.kafka, self.rules, self.health, transactions, check)
        await asyncio.gather(*(own.start() for own in publishers.values()))
        published = await asyncio.to_thread(self._committed, assigned)  # only now are the last owners fenced off
        shared = settings, self.traffic, self.schemas
        deliveries: dict[Partition | None, Delivery] = {
            partition: ExactDelivery(
                own,
                *shared,
                {partition: published.get(partition, 0)},
                lambda offsets, own=own: own.add_offsets(self.as_commits(offsets), self.group),
            )
            for partition, own in publishers.items()
        } or {None: Delivery(self._publisher, *shared, published, self.commit)}
        starts = {(topic, index): receipt.offsets.get(topic, {}).get(index, 0) for topic, index in assigned}
        reader = self._reader_from(starts, BATCH_RECORDS, receipt.newest) if starts else None
        log.info("learning partitions %s", ", ".join("{}[{}]".format(*own) for own in assigned) or "none")
        return Share(assigned, starts, reader, deliveries, [*publishers.values()])

    def _committed(self, assigned: list[Partition]) -> dict[Partition, int]:
        with Cluster(self.kafka) as cluster:
            return cluster.committed(self.group, assigned) if assigned else {}

    def _end_round(self, share: Share) -> None:
        place, settled = share.end_round(self._mapper.events)
        worth_sending = self._beat.due or place["starts"] != place["ends"]
        if worth_sending:
            place["rest"] = self._beat.announce()
        partitions = {topic: [index for name, index in share.assigned if name == topic] for topic, _ in share.assigned}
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
        """Only once its answers are safe, so that the model never has an event that may be predicted again."""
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
        if (share := self._share) and not share.broken and share.assigned is self._reader.assigned:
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
        about = "1 for each partition that this learner has."
        partitions = GaugeMetricFamily("deepgbm_learner_partition", about, labels=["topic", "partition"])
        for topic, index in share.assigned if (share := self._share) else ():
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
            policy.decisions, policy.threshold = self._following.policy.decisions, self._following.policy.threshold
