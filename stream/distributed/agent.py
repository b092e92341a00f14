"""`deepgbm run --distributed`: one of several learners, which predicts and joins its partitions for a shared trainer.

`handle` takes the batches of its partitions. Beside it, `_exchange` takes the other learners' messages, and makes every
change of state: new partitions, a new session, and becoming the trainer. Each holds the agent's lock while it works.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator

from aiokafka import AIOKafkaConsumer
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...model.errors import DeepGBMError
from ...online.distributed.live_model import LiveModel
from ...online.distributed.pacing import MOST_AHEAD, Pacing, fastest_rate, tolerated_seconds
from ...online.distributed.peers import Peers
from ...online.distributed.session import SharedSession
from ...online.records.record import record_times
from ..kafka.cluster import Cluster, Partition
from ..kafka.positions import partitions_of
from ..kafka.publisher import Publisher
from ..kafka.reader import BATCH_RECORDS, Batch
from ..monitoring.metrics import decision_metrics
from ..writing import EXPIRY_STEPS
from .inner_reader import MessageReader
from .owning import OwningAgent
from .paced_reader import PacedReader
from .topics import InnerTopics

log = logging.getLogger(__name__)
_ROUND_SECONDS = 0.25  # a round's usual length: shorter passes labels on sooner, in more transactions
_QUIET_ROUND_SECONDS = 1.0  # that of a round in which nothing happens. It still moves the others' watermarks
_HURRIED_ROUND_SECONDS = 0.02  # and that of one for which others wait
_LAST_MESSAGES_SECONDS = 3.0  # for which a trainer that stops still reads what the others have sent
_CONSUMER_OPTIONS = {
    "session_timeout_ms": 10_000,
    "heartbeat_interval_ms": 1000,
    "rebalance_timeout_ms": 60_000,  # within which each learner commits its round
    "max_poll_interval_ms": 2**31 - 1,  # one without partitions never polls
}


class DistributedAgent(OwningAgent):
    _repartitioned_ends: dict[Partition, int] | None = None  # that the joins must reach before it reads its partitions

    async def begin(self) -> PacedReader:
        """Make the topics, and wait for the lease. It joins the group once some learner has shared the model."""
        settings = self._settings
        self.app.consumer_options |= _CONSUMER_OPTIONS
        self._topics = InnerTopics.of(self.group)
        self._peers = Peers()
        self._live = LiveModel(self._store)
        self._lag = {}
        self._has_left: asyncio.Future[None] = self._loop.create_future()
        await self._ask_cluster(self._prepare_inner_topics)
        await self._warm_up()
        self._publisher = Publisher(self.kafka, self.rules, self.health)
        await self._publisher.start()
        del self._session  # until it has claimed the model
        self._claiming = self.spawn(self._become_trainer())
        self._active = await self._first_session()
        self._topics.require_partitions(self.inner_topics, len(self._active.sharing.waiting))
        self._messages = await MessageReader(self.kafka, settings.accept_gap).__aenter__()
        self._messages.epoch = self._active.sharing.epoch
        self._reader = PacedReader(list(self.inputs), self._before_rebalance)
        await self._work_with(self._active)
        self._read_inner_topics()
        if self.related:
            header = await self._until_the_store_answers(lambda: self._store.latest_model().header)
            saved = header.progress.offsets
            self.follow_related(self.related, header, saved.get(settings.events, {}).values())
        self._exchanging = self.spawn(self._exchange())
        self.spawn(self._follow_trainer())
        self.monitor.add(self)
        log.info("learning from %r as one of the group %r", settings.events, self.group)
        return self._reader

    def _prepare_inner_topics(self, cluster: Cluster) -> None:
        """Refuse another model's group, and create the topics between the learners if they are missing."""
        session = self._session
        saved = session.progress.offsets
        learned = {(topic, index): saved.get(topic, {}).get(index, 0) for topic, index in partitions_of(self.inputs)}
        self.check_group(learned)
        events = self.inputs[self._settings.events]
        self.inner_topics = self._topics.ensure(cluster, events, session.label_wait + session.grace)
        self.rules |= {topic: cluster.rules(topic) for topic in self._topics}

    # Handling the batches of its partitions

    async def handle(self, batch: Batch) -> None:
        """Predict and publish a batch, and give its events and labels to the joins."""
        assignment = self._assignment
        sender = self._sender
        wanted = self._reader.wanted
        if not (assignment and sender and wanted and batch.reader is wanted[1] and batch.offsets):
            return
        if self._active.round.records > MOST_AHEAD:  # the brokers are slower than this learner
            await sender.finished()
        if batch.records:
            answers = await self._answers(self._active, batch)
            await sender.publish(self._with_related_dead_letters(self._active, answers), batch.offsets)
            assignment.newest = max(assignment.newest, record_times(batch.records, time.time()).max())
            self._store.pace.note_work()
        assignment.offsets |= {(topic, index): offset for (topic, index), offset in batch.offsets.items()}
        assignment.read_until = max(assignment.read_until, float(batch.read_until))
        assignment.labels_until = float(batch.labels_until)
        assignment.is_complete = batch.complete_at > -math.inf
        assignment.watermark = float(batch.watermark)
        self._lag = self.traffic.lag
        await self._let_predictions_go()
        await self._step()
        if self._active.trains and batch.leaves_no_lag and not self._peers.are_behind:
            self._use_idle_time(is_quiet=not batch.records)

    async def _step(self) -> None:
        """Take in the others' messages, run the joins, end the round if that is due, and do the trainer's work."""
        session = self._active
        assignment = session.assignment
        assert self._sender
        now = time.monotonic()
        self._take_messages()
        self._take_repartitioned()
        if self._settings.labels:
            session.run_joins(EXPIRY_STEPS)
        session.learn_due(math.inf if assignment.is_complete or not assignment.offsets else assignment.read_until)
        session.tick(now)
        if self.related and self.related.has_rejected:
            await self._sender.publish(self._with_related_dead_letters(session, session.take((), time.time())), {})
        if not self._sender.is_sending and now - self._round_began >= self._round_seconds():
            self._end_round()
        self._reader.newest = self._peers.newest
        if self._reader.pacing:
            self._set_pace(self._reader.pacing)
        if session.trains:
            await self._train(now)
            if self._session is not session:
                await self._work_with(self._trainer)

    def _set_pace(self, pacing: Pacing) -> None:
        """Tell the reader how far the slowest learner has got, and how far this one may be ahead of that."""
        session = self._active
        assignment = session.assignment
        others = [partition for partition in assignment.inputs if partition not in assignment.offsets]
        lead = assignment.lead.seconds(assignment.read_until)
        pacing.slowest = min(session.joined_until, self._peers.joined_until(others))
        pacing.tolerated_seconds = tolerated_seconds(session.schema, lead)
        pacing.fastest_rate = fastest_rate(session.progress, max(len(self._peers.learners), 1))
        if wanted := self._reader.wanted:
            wanted[1].label_lead = lead

    def _take_repartitioned(self) -> None:
        """Give each join the messages that have come for it, but for those of a later model."""
        session = self._active
        for number, join in session.assignment.joins.items():
            partition = self._topics.repartition, number
            unread = self._messages.unread[partition]
            messages = []
            while unread and unread[0][1].requests <= session.sharing.requests:
                messages.append(unread.popleft()[1])
            session.take_repartitioned(number, messages)
            join.repartition_offset = self._messages.next_offset(partition)

    def _round_seconds(self) -> float:
        """How long the open round may last."""
        assert self._sender
        session = self._active
        pacing = self._reader.pacing
        has_moved = session.joined_until > self._reported_until
        if self._sender.holds_answers:
            return 0.0
        if pacing and (session.has_news or has_moved):
            is_awaited = not session.round.records and self._peers.are_behind and not any(self._lag.values())
            if pacing.is_waiting or is_awaited or 2 * session.round.records >= pacing.most_ahead:
                return _HURRIED_ROUND_SECONDS
        return _ROUND_SECONDS if session.has_news else _QUIET_ROUND_SECONDS

    # The others' messages, and changes of state

    async def _exchange(self) -> None:
        while not self._stopping.is_set():
            await self._renew_session()
            assigned = self._reader.assigned
            if assigned is not None and assigned is not self._assigned:
                await self._begin_assignment(assigned)
            if not self._is_outdated:
                await self._receive()
            async with self._handling:
                await self._go_on()

    async def _go_on(self) -> None:
        """Do what the latest messages allow."""
        if self._sender and (self._sender.error or self._reader.assigned is not self._assigned):
            was_fenced = self._sender.error is not None and self._reader.assigned is self._assigned
            await self._let_go()
            if was_fenced:
                log.warning("this learner's partitions have gone to others; joining the group again")
                await self.app.with_consumer(self._reader.join_again)
        if not self._assignment:
            self._take_messages()
            return self._active.learn_due(math.inf)
        await self._step()
        ends = self._repartitioned_ends
        if ends is not None and all(self._messages.next_offset(partition) >= end for partition, end in ends.items()):
            self._repartitioned_ends = None
            self._start_reading()

    async def _before_rebalance(self) -> None:
        async def let_go() -> None:
            async with self._handling:
                await self._let_go()

        if self._sender:  # `finish` holds the lock while it stops the consumer, which waits for this
            await asyncio.wait([self.spawn(let_go()), self._has_left], return_when=asyncio.FIRST_COMPLETED)

    async def _begin_assignment(self, assigned: list[Partition]) -> None:
        """Read all that the partitions' earlier owners have sent, and take them over."""
        async with self._handling:
            await self._let_go()
        owners = await self._fence_earlier_owners(assigned)
        repartitioned = [(self._topics.repartition, number) for number in range(len(self._active.sharing.waiting))]
        ends = await self._ask_cluster(lambda cluster: cluster.offsets([self._examples, *repartitioned], "latest"))
        while self._is_outdated or self._active.sharing.examples_offset < ends[self._examples]:
            if self._reader.assigned is not assigned or self._stopping.is_set():
                return
            await self._renew_session()
            await self._receive()
            async with self._handling:
                self._take_messages()
                self._active.learn_due(math.inf)
        await self._take_over(assigned, owners)
        if self._assignment:
            self._repartitioned_ends = {partition: ends[partition] for partition in self._joins_partitions()}

    def _joins_partitions(self) -> list[Partition]:
        return [(self._topics.repartition, number) for number in self._active.assignment.joins]

    def _start_reading(self) -> None:
        """Read its partitions, now that its joins have all that their earlier owners have read."""
        session = self._active
        assignment = session.assignment
        if assignment.offsets:
            self._reader.pacing = None if assignment.is_alone else Pacing()
            reader = self._reader_from(session, assignment.offsets, BATCH_RECORDS, assignment.newest)
            self._reader.wanted = self._assigned, reader
        names = ", ".join(f"{topic}[{index}]" for topic, index in assignment.offsets)
        log.info("learning partitions %s", names or "none")

    async def _renew_session(self) -> None:
        """Switch to the trainer's session once it has the lease, or replace a joiner's that is outdated."""
        if self._has_claimed and not self._active.trains:
            session = self._trainer
        elif self._is_outdated:
            session = await self._newer_session()
        else:
            return
        if session is None:
            return
        async with self._handling:
            if self._sender:  # the new session reads this round back, as another learner's
                self._end_round()
                await self._sender.finished()
                if self._sender.error:
                    await self._go_on()
            await self._work_with(session)
            self._read_inner_topics()

    async def _work_with(self, session: SharedSession) -> None:
        if session.sharing.epoch != self._messages.epoch:
            raise DeepGBMError(f"other learners have had {self._store.directory} while this one was away")
        if session.policy and self._active.policy:
            session.policy.decisions = self._active.policy.decisions  # the process's counter, which must not fall
        session.shared_cpu_seconds = self._active.shared_cpu_seconds
        self._active = session
        if self._assignment:
            session.work_on(self._assignment)
        await self._open_related(session)

    async def finish(self) -> None:
        """Commit the last round and leave the group. The trainer then learns what has come, and writes a version."""
        self._exchanging.cancel()
        await self._let_go()
        self._has_left.set_result(None)
        await self.app.with_consumer(AIOKafkaConsumer.stop)  # leaving the group spares the others its timeout
        if not self._has_claimed:
            self._claiming.cancel()
            return
        if not self._active.trains:
            await self._work_with(self._trainer)
        self._read_inner_topics()
        ends = await self._ask_cluster(lambda cluster: cluster.offsets([self._examples], "latest"))
        deadline = time.monotonic() + _LAST_MESSAGES_SECONDS
        while not self._messages.has_reached(ends) and time.monotonic() < deadline:
            await self._receive()
            self._take_messages()
        await self._end_writing()

    def collect(self) -> Iterator[Metric]:
        """The metrics of this learner's share of the work. The trainer has those of the model too."""
        session = self._active
        about = "1 for each partition that this learner has."
        partitions = GaugeMetricFamily("deepgbm_learner_partition", about, labels=["topic", "partition"])
        for topic, index in self._assigned or ():
            partitions.add_metric([topic, str(index)], 1)
        yield partitions
        note = self._peers.trainer
        is_live = session.trains or (note is not None and self._live.follows(note.delta_writer))
        for name, about, value in (
            ("reducer", "1 in the trainer, the learner that writes the model.", session.trains),
            ("staleness_seconds", "Since this learner heard from the trainer.", self._staleness),
            ("live", "1 while it has the trainer's live model.", is_live),
            (
                "sample_share",
                "The share of the ordinary labelled events that the trainer gets.",
                session.sharing.sample_share,
            ),
        ):
            yield GaugeMetricFamily(f"deepgbm_{name}", about, value)
        about = "CPU time for taking in the other learners' examples and entities."
        yield CounterMetricFamily("deepgbm_examples_cpu_seconds", about, session.shared_cpu_seconds)
        if not self._has_claimed:
            yield GaugeMetricFamily("deepgbm_model_version", "The version that its answers carry.", session.version)
            yield from decision_metrics(session.policy)
