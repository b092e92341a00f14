"""The part of a distributed learner that takes over the partitions which Kafka gives it, and lets them go.

Where a partition stands follows from the latest version and the later reports in the topic of examples. The consumer
group's offsets say only what is published, as for a single learner.
"""

import asyncio
import logging
import math
import os
import socket
import time
import uuid
from collections.abc import Awaitable
from contextlib import suppress

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import CommitFailedError, IllegalStateError

from ...learner.monitoring.status import LearnerNote
from ...model.errors import DeepGBMError, StorageError
from ...online.distributed.assignment import Assignment
from ...online.distributed.partition_join import PartitionJoin
from ...online.records.record import MAX_RECORD_BYTES
from ..delivery import Delivery, Offsets
from ..kafka import positions
from ..kafka.cluster import Cluster, Partition
from ..kafka.publisher import Publisher
from ..kafka.reader import GapError
from .fencing import fence_off, owners_of
from .following import FollowingAgent
from .handover import restore_joins
from .inner_reader import MessageReader
from .paced_reader import PacedReader
from .sender import FENCED, RoundSender

log = logging.getLogger(__name__)
_STORE_SECONDS = 2.0  # for which new partitions wait for a look at the store
_ORIGIN_ROOM = 0.25  # of a message, which its table leaves for the model's schema


class OwningAgent(FollowingAgent):
    _reader: PacedReader
    _messages: MessageReader
    _publisher: Publisher  # without transactions
    _assigned: list[Partition] | None = None  # the reader's list, for which it has an assignment
    _assignment: Assignment | None = None
    _sender: RoundSender | None = None
    _last_joins: tuple[str | None, dict[int, PartitionJoin]] = None, {}  # with the transactional id that had them
    _lag: dict[str, int]
    _last_gap = ""  # records that were gone: they are lost if the latest version needs them too
    _round_began = -math.inf
    _reported_until = -math.inf  # the `joined_until` of its last report

    @property
    def _examples(self) -> Partition:
        return self._topics.examples, 0

    async def _receive(self) -> None:
        """Fetch the others' messages, and hear their reports at once."""
        try:
            messages = await self._messages.receive()
        except GapError as gap:
            if self._active.trains or str(gap) == self._last_gap:
                raise
            self._last_gap = str(gap)
            return await self._start_again()
        for message in messages:
            self._requests_heard = max(self._requests_heard, message.requests)
            if message.report:
                self._peers.hear(message.report)

    async def _start_again(self) -> None:
        """Go on from the latest version. After a long freeze, the others have learned and deleted what was to read."""
        log.warning("this learner has fallen behind the topics between the learners; joining the group again")
        async with self._handling:
            await self._let_go()
            self._is_void = True
            await self.app.with_consumer(self._reader.join_again)

    def _take_messages(self) -> None:
        """Take in the messages to all, but for those of a later model."""
        session = self._active
        if session.trains:
            session.sharing.requests = max(session.sharing.requests, self._requests_heard)
        unread = self._messages.unread[self._examples]
        while unread and unread[0][1].requests <= session.sharing.requests:
            _, message = unread.popleft()
            session.take_message(message)
        session.sharing.examples_offset = self._messages.next_offset(self._examples)

    def _read_inner_topics(self) -> None:
        """Read on from where the session and the joins stand."""
        joins = self._assignment.joins if self._assignment else {}
        offsets = {(self._topics.repartition, number): join.repartition_offset for number, join in joins.items()}
        self._messages.read_from(offsets | {self._examples: self._active.sharing.examples_offset})

    # Taking partitions over

    async def _fence_earlier_owners(self, assigned: list[Partition]) -> dict[Partition, str]:
        """Returns their transactional ids. All that they have committed is in the topics by then."""
        with suppress(StorageError, TimeoutError):  # it goes on predicting without the store
            sharing = await asyncio.wait_for(asyncio.to_thread(self._latest_sharing), _STORE_SECONDS)
            self._is_void |= not sharing or sharing.epoch != self._active.sharing.epoch
        owners = await self._ask_cluster(lambda cluster: owners_of(cluster, self.group, assigned))
        await fence_off(self.kafka, self.health, owners.values())
        return owners

    async def _take_over(self, assigned: list[Partition], owners: dict[Partition, str]) -> None:
        """Go on in these partitions from where the session says that they stand, unless they move on meanwhile."""
        session = self._active
        settings = self._settings
        starts = await self._ask_cluster(lambda cluster: self._starts(cluster, assigned))
        sender = await self._sender_for(assigned, starts)
        if sender is None:
            return
        numbers = {index for topic, index in assigned if topic == settings.events}
        numbers &= set(range(len(session.sharing.waiting)))
        last_id, last_joins = self._last_joins
        self._last_joins = None, {}
        joins = {
            number: join
            for number, join in last_joins.items()
            if number in numbers and owners.get((settings.events, number)) == last_id
        }
        del last_joins
        restoring = restore_joins(session, self.kafka, numbers - joins.keys(), settings.accept_gap)
        joins |= await asyncio.to_thread(asyncio.run, restoring)
        if self._reader.assigned is not assigned:
            self._last_joins = sender.transactional_id, joins
            return await sender.close()
        newest = max([self._peers.newest, *(join.newest for join in joins.values())])
        self._assignment = Assignment(starts, joins, positions.partitions_of(self.inputs), newest=newest)
        self._assigned = assigned
        self._sender = sender
        self._lag = {}
        session.work_on(self._assignment)
        self._read_inner_topics()

    def _starts(self, cluster: Cluster, assigned: list[Partition]) -> dict[Partition, int]:
        progress = self._active.progress
        self.inputs = cluster.require(self.inputs)  # the rebalance may be for new partitions
        offsets = positions.place(progress, cluster, self.inputs, "earliest", self._settings.accept_gap, None)
        return {partition: offsets.get(partition, 0) for partition in assigned}

    async def _sender_for(self, assigned: list[Partition], starts: dict[Partition, int]) -> RoundSender | None:
        """A sender whose transactional id the group's offsets name. None if the partitions have moved on."""
        settings = self._settings
        shared = settings, self.traffic, self.schemas
        if not assigned:
            delivery = Delivery(self._publisher, *shared, {}, self.commit)
            return RoundSender(self._publisher, None, delivery, self._topics, settings.exactly_once)
        name = f"{self._transactions}-{uuid.uuid4().hex[:12]}"
        publisher = Publisher(self.kafka, self.rules, self.health, name)
        await publisher.start()
        committed = await self._ask_cluster(lambda cluster: cluster.committed(self.group, assigned))
        published = {partition: max(start, committed.get(partition, 0)) for partition, start in starts.items()}

        async def claim(consumer: AIOKafkaConsumer) -> bool:
            """The brokers refuse this commit, unlike a transaction's, from a member of an earlier generation."""
            with suppress(CommitFailedError, IllegalStateError):
                if self._reader.assigned is assigned:
                    await consumer.commit(self.as_commits(published, name))
                    return True
            return False

        def add_offsets(offsets: Offsets) -> Awaitable[None]:
            return publisher.add_offsets(self.as_commits(offsets, name), self.group)

        if not await self.app.with_consumer(claim):
            await publisher.abandon()
            if self._reader.assigned is assigned:
                await self.app.with_consumer(self._reader.join_again)
            return None
        delivery = Delivery(publisher if settings.exactly_once else self._publisher, *shared, published, add_offsets)
        return RoundSender(publisher, name, delivery, self._topics, settings.exactly_once)

    # Rounds

    def _end_round(self) -> None:
        """Close the open round, and start to send it."""
        assert self._sender
        session = self._active
        partitions: dict[str, list[int]] = {}
        for topic, index in self._assigned or ():
            partitions.setdefault(topic, []).append(index)
        name = f"{socket.gethostname()}:{os.getpid()}"
        note = LearnerNote(name=name, partitions=partitions, lag=self._lag, staleness=self._staleness)
        largest = min(MAX_RECORD_BYTES, *(self.rules[topic].largest_record for topic in self._topics))
        trainer = self._trainer_note() if session.trains else None
        outgoing = session.end_round(note, trainer, int((1 - _ORIGIN_ROOM) * largest))
        self._sender.send(outgoing)
        self._round_began = time.monotonic()
        self._reported_until = outgoing.report.joined_until

    @property
    def _staleness(self) -> float:
        return 0.0 if self._active.trains else self._peers.staleness

    def _settle(self) -> Awaitable[None]:
        sender = self._sender if self._has_claimed and self._active is self._session else None
        if not sender:
            return asyncio.sleep(0)
        if self._active.has_news:
            self._end_round()
        finished = sender.finished()

        async def committed() -> None:
            await finished
            self._raise_or_void(sender)

        return committed()

    def _raise_or_void(self, sender: RoundSender) -> None:
        """Raise if a round has failed, unless a joiner was only fenced off: its session is then void."""
        if not sender.error:
            return
        if not isinstance(sender.error, FENCED):
            raise sender.error
        if self._active.trains:
            raise DeepGBMError("the trainer lost its partitions with work under way; the next goes on from the version")
        self._is_void = True

    async def _let_go(self) -> None:
        """Commit the open round and stop working on the partitions. The joins are kept, in case that they come back."""
        sender = self._sender
        if not (sender and self._assignment):
            return
        self._reader.wanted = None
        self._end_round()
        await sender.close()
        self._raise_or_void(sender)
        if not sender.error:
            self._last_joins = sender.transactional_id, self._assignment.joins
        self._sender = self._assignment = self._assigned = None
