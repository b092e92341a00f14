"""Sends one learner's rounds in order, beside its agent. Each is one Kafka transaction with its offsets.

Predictions go out at once, and a round commits only after the broker has them. With --exactly-once they are part of it.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping

import numpy as np
from aiokafka.errors import InvalidProducerEpoch, InvalidProducerIdMapping, InvalidTxnState, ProducerFenced

from ...model.errors import DeepGBMError
from ...online.distributed.assignment import TO_ALL, Outgoing
from ...online.distributed.changelog import Records
from ...online.records.answers import Answers
from .. import messages
from ..delivery import Delivery, Offsets
from ..kafka.publisher import Publisher
from .topics import InnerTopics

FENCED = ProducerFenced, InvalidProducerEpoch, InvalidProducerIdMapping, InvalidTxnState


async def send_changelog(publisher: Publisher, topic: str, number: int, records: Records) -> None:
    """Queue records for the changelog of the join with this `number`."""
    if len(records.keys):
        partitions = np.full(len(records.keys), number)
        await _send_whole(publisher, topic, messages.Outgoing(partitions, records.keys, records.values))


async def _send_whole(publisher: Publisher, topic: str, outgoing: messages.Outgoing) -> None:
    sent = await publisher.send(topic, outgoing)
    if sent.too_large:
        raise DeepGBMError(f"a record is larger than {topic!r} takes; raise its max.message.bytes")


class RoundSender:
    def __init__(
        self,
        publisher: Publisher,
        transactional_id: str | None,
        delivery: Delivery,
        topics: InnerTopics,
        exactly_once: bool,
    ) -> None:
        """`publisher` has the `transactional_id`, which a learner without partitions lacks: it only sends reports."""
        self._publisher = publisher
        self.transactional_id = transactional_id
        self._delivery = delivery
        self._topics = topics
        self._answers_wait = exactly_once and transactional_id is not None
        self._answers: list[tuple[Answers, Offsets]] = []  # for the next transaction
        self._sending: asyncio.Task[None] | None = None
        self.error: Exception | None = None  # of the first round that has failed. No later one is sent

    @property
    def is_sending(self) -> bool:
        return self._sending is not None and not self._sending.done()

    @property
    def holds_answers(self) -> bool:
        return bool(self._answers)

    async def publish(self, answers: Answers, offsets: Offsets) -> None:
        """Publish the answers to the records before `offsets`: now, or with the open round."""
        if self._answers_wait:
            self._answers.append((answers, dict(offsets)))
        else:
            await self._delivery.publish(answers, offsets)

    def send(self, outgoing: Outgoing) -> None:
        """Start to send a round, after the earlier ones."""
        answers = self._answers
        self._answers = []
        offsets: Mapping[tuple[str, int], int] = dict(outgoing.report.offsets)
        settled = None if self._answers_wait else self._delivery.acknowledged()
        self._sending = asyncio.create_task(self._send_after(self._sending, outgoing, answers, settled, offsets))

    async def _send_after(
        self,
        earlier: asyncio.Task[None] | None,
        outgoing: Outgoing,
        answers: list[tuple[Answers, Offsets]],
        acknowledged: Awaitable[object] | None,
        offsets: Offsets,
    ) -> None:
        try:
            if acknowledged:
                await acknowledged
            if earlier:
                await earlier
            if self.error:
                return
            async with self._publisher.transaction() if self.transactional_id else contextlib.nullcontext():
                for piece, its_offsets in answers:
                    await self._delivery.publish(piece, its_offsets)
                await self._queue(outgoing)
                await self._delivery.commit(offsets)
                await self._publisher.acknowledged()
        except Exception as error:
            self.error = self.error or error

    async def _queue(self, outgoing: Outgoing) -> None:
        topics = self._topics
        to_joins = [(number, data) for number, data in outgoing.messages if number != TO_ALL]
        to_all = [(0, data) for number, data in outgoing.messages if number == TO_ALL]
        for topic, addressed in ((topics.repartition, to_joins), (topics.examples, to_all)):
            if addressed:
                partitions, values = zip(*addressed, strict=True)
                await _send_whole(self._publisher, topic, messages.Outgoing(partitions, [None] * len(values), values))
        for number, records in outgoing.changelogs:
            await send_changelog(self._publisher, topics.waiting, number, records)

    def finished(self) -> Awaitable[object]:
        """Done when every round so far has committed, or one has failed."""
        return asyncio.shield(self._sending) if self._sending else asyncio.sleep(0)

    async def close(self) -> None:
        await self.finished()
        if self.transactional_id:
            await self._publisher.abandon()
