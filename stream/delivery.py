"""Publishes answers, and keeps the consumer group's offsets at what has been published."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ..online.records.answers import Answers, Rejected, Request
from . import messages
from .kafka.cluster import Partition
from .kafka.publisher import Publisher, Sent
from .monitoring.metrics import Traffic
from .schemas import Schemas
from .settings import ServiceSettings

log = logging.getLogger(__name__)
Offsets = Mapping[Partition, int]


def partition_transactions(stem: str, partition: Partition) -> str:
    """With several learners each partition has a transactional id, by which its next owner fences off its last."""
    return "{}-{}-{}".format(stem, *partition)


class Delivery:
    """At least once: offsets are committed some time after the broker has acknowledged what precedes them."""

    def __init__(
        self,
        publisher: Publisher,
        settings: ServiceSettings,
        traffic: Traffic,
        schemas: Schemas,
        published: Offsets,
        commit: Callable[[Offsets], Awaitable[None]],
    ) -> None:
        """Records below the `published` offsets were answered by an earlier run, and are not answered again."""
        self._publisher, self._settings, self._traffic, self._commit = publisher, settings, traffic, commit
        self._committed, self._replaying = dict(published), dict(published)
        self._schemas, self._told_of_dead_letters = schemas, False

    def is_behind(self, committed: Offsets) -> bool:
        """Whether the group's `committed` offsets show that another process has published since this one."""
        return any(offset > self._committed.get(partition, 0) for partition, offset in committed.items())

    async def publish(self, answers: Answers, offsets: Offsets) -> None:
        """`offsets` are those that follow the records of `answers`."""
        if marks := self._replaying:
            answers = answers.only(lambda record: record.offset >= marks.get((record.topic, record.partition), 0))
            self._replaying = {p: mark for p, mark in marks.items() if mark > offsets.get(p, 0)}
        await self._send(answers, offsets)

    async def _send(self, answers: Answers, offsets: Offsets) -> None:
        rejected = answers.rejected
        if (topic := self._settings.predictions) and answers.records:
            quantiles = bool(answers.decisions and answers.decisions.quantiles.dtype.names)
            write = await self._schemas.writer(self._settings.predictions_format, topic, answers.schema, quantiles)
            sent = await self._send_to(topic, messages.predictions(answers, write), answers.records)
            self._traffic.note_latency(answers.records, sent.acknowledgements)
            reason = f"its prediction, with its key, id and headers, is larger than {topic!r} takes"
            rejected = [*rejected, *((answers.records[place], reason) for place in sent.too_large)]
        if answers.requests:
            rejected = [*rejected, *await self._send_choices(answers.requests)]
        if rejected:
            topic = self._settings.dead_letter_topic
            if not self._told_of_dead_letters:
                record, reason = rejected[0]
                where = f"{record.topic}[{record.partition}] offset {record.offset}"
                log.warning("%s goes to %r, as will others: %s", where, topic, reason)
                self._told_of_dead_letters = True
            letters = messages.dead_letters(rejected, self._publisher.rules[topic].largest_record)
            await self._send_to(topic, letters, [record for record, _ in rejected])

    async def _send_choices(self, requests: Sequence[Request]) -> Rejected:
        """An answer goes out only if the learner will hear of what it chose."""
        settings, rules = self._settings, self._publisher.rules
        if settings.predictions_format != "json":
            return [(own.record, "a request with candidates needs --predictions-format json") for own in requests]
        largest = rules[settings.events].largest_record - messages.MOST_KEY_BYTES
        fits = [max(map(len, own.events), default=0) <= largest for own in requests]
        why = f"the events of its choice are larger than {settings.events!r} takes"
        rejected = [(own.record, why) for own, fitting in zip(requests, fits, strict=True) if not fitting]
        requests, topic = [*itertools.compress(requests, fits)], settings.predictions or ""
        sent = await self._send_to(topic, messages.choices(requests), records := [own.record for own in requests])
        self._traffic.note_latency(records, sent.acknowledgements)
        answered = [own for place, own in enumerate(requests) if place not in sent.too_large]
        await self._publisher.send(settings.events, messages.chosen_events(answered))
        return rejected + [(records[place], f"its answer is larger than {topic!r} takes") for place in sent.too_large]

    async def _send_to(self, topic: str, outgoing: messages.Outgoing, sources: Sequence[Any]) -> Sent:
        compacted = self._publisher.rules[topic].compacted
        return await self._publisher.send(topic, messages.keyed(outgoing, sources) if compacted else outgoing)

    def settle(self, offsets: Offsets) -> Awaitable[None]:
        """Done when everything up to `offsets`, all of which has been given to `publish`, is safe."""
        return self._settle(self._publisher.acknowledged(), offsets)

    async def _settle(self, acknowledged: Awaitable[Any], offsets: Offsets) -> None:
        await acknowledged
        if moved := self._ahead(offsets):
            await self._commit(moved)
            self._committed |= moved

    def _ahead(self, offsets: Offsets) -> dict[Partition, int]:
        """The group's offsets never move back."""
        return {
            partition: offset for partition, offset in offsets.items() if offset > self._committed.get(partition, -1)
        }


class ExactDelivery(Delivery):
    """Exactly once: each batch's answers and offsets are one transaction, and `commit` adds to it."""

    async def _send(self, answers: Answers, offsets: Offsets) -> None:
        if moved := self._ahead(offsets):
            async with self._publisher.transaction():
                await super()._send(answers, offsets)
                await self._commit(moved)
                await self._publisher.acknowledged()
            self._committed |= moved

    def settle(self, offsets: Offsets) -> Awaitable[None]:
        return asyncio.sleep(0)
