"""Publishes answers, and keeps the consumer group's offsets at what has been published.

Answers are predictions, choices among a request's candidates, and rejected records, which become dead letters. After a
restart a learner reads again from its last version, so it may meet records that were answered before.

A version is the learner's saved state. `offsets` give the next offset to read in each partition.
"""

import asyncio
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
        self._publisher = publisher
        self._settings = settings
        self._traffic = traffic
        self._commit = commit
        self._committed = dict(published)
        self._replaying = dict(published)
        self._schemas = schemas
        self._told_of_dead_letters = False

    async def publish(self, answers: Answers, offsets: Offsets) -> None:
        """Queue the answers that no earlier run has published. `offsets` are those that follow their records."""
        marks = self._replaying  # the published offsets that the reading has not yet passed
        if marks:
            answers = answers.only(lambda record: record.offset >= marks.get((record.topic, record.partition), 0))
            self._replaying = {partition: mark for partition, mark in marks.items() if mark > offsets.get(partition, 0)}
        await self._send(answers, offsets)

    async def _send(self, answers: Answers, offsets: Offsets) -> None:
        """Queue predictions, then choices, and then the dead letters, among which are answers that were too large."""
        rejected = list(answers.rejected)
        if self._settings.predictions and answers.records:
            rejected += await self._send_predictions(self._settings.predictions, answers)
        if answers.requests:
            rejected += await self._send_choices(answers.requests)
        if rejected:
            await self._send_dead_letters(rejected)

    async def _send_predictions(self, topic: str, answers: Answers) -> Rejected:
        """Queue the predictions for `topic`. Returns the records whose predictions are too large for it."""
        has_quantiles = bool(answers.decisions and answers.decisions.quantiles.dtype.names)
        write = await self._schemas.writer(self._settings.predictions_format, topic, answers.schema, has_quantiles)
        sent = await self._send_to(topic, messages.predictions(answers, write), answers.records)
        self._traffic.note_latency(answers.records, sent.acknowledgements)
        reason = f"its prediction, with its key, id and headers, is larger than {topic!r} takes"
        return [(answers.records[place], reason) for place in sent.too_large]

    async def _send_dead_letters(self, rejected: Rejected) -> None:
        """Queue the rejected records for the dead-letter topic. Only this delivery's first one is logged."""
        topic = self._settings.dead_letter_topic
        if not self._told_of_dead_letters:
            record, reason = rejected[0]
            where = f"{record.topic}[{record.partition}] offset {record.offset}"
            log.warning("%s goes to %r, as will others: %s", where, topic, reason)
            self._told_of_dead_letters = True
        letters = messages.dead_letters(rejected, self._publisher.rules[topic].largest_record)
        await self._send_to(topic, letters, [record for record, _ in rejected])

    async def _send_choices(self, requests: Sequence[Request]) -> Rejected:
        """Queue each request's answer, and its chosen candidates as events. Returns the requests that get none.

        An answer goes out only if its events fit their topic, so that the learner will hear of what was chosen.
        """
        settings = self._settings
        if settings.predictions_format != "json":
            reason = "a request with candidates needs --predictions-format json"
            return [(request.record, reason) for request in requests]
        largest_event = self._publisher.rules[settings.events].largest_record - messages.MOST_KEY_BYTES
        fitting = []
        rejected = []
        for request in requests:
            if max(map(len, request.events), default=0) <= largest_event:
                fitting.append(request)
            else:
                rejected.append((request.record, f"the events of its choice are larger than {settings.events!r} takes"))
        topic = settings.predictions or ""
        records = [request.record for request in fitting]
        sent = await self._send_to(topic, messages.choices(fitting), records)
        self._traffic.note_latency(records, sent.acknowledgements)
        answered = [request for place, request in enumerate(fitting) if place not in sent.too_large]
        await self._publisher.send(settings.events, messages.chosen_events(answered))
        return rejected + [(records[place], f"its answer is larger than {topic!r} takes") for place in sent.too_large]

    async def _send_to(self, topic: str, outgoing: messages.Outgoing, sources: Sequence[Any]) -> Sent:
        """Queue `outgoing`. For a compacted topic, a message without a key gets one from its record in `sources`."""
        compacted = self._publisher.rules[topic].compacted
        return await self._publisher.send(topic, messages.keyed(outgoing, sources) if compacted else outgoing)

    def settle(self, offsets: Offsets) -> Awaitable[None]:
        """Done when everything up to `offsets`, all of which has been given to `publish`, is safe."""
        return self._commit_after(self.acknowledged(), offsets)

    def acknowledged(self) -> Awaitable[Any]:
        """Done when the broker has every answer that was given to `publish` since the last call."""
        return self._publisher.acknowledged()

    async def _commit_after(self, acknowledged: Awaitable[Any], offsets: Offsets) -> None:
        await acknowledged
        await self.commit(offsets)

    async def commit(self, offsets: Offsets) -> None:
        """Commit those of `offsets` that have moved on."""
        if moved := self._ahead(offsets):
            await self._commit(moved)
            self._committed |= moved

    def _ahead(self, offsets: Offsets) -> dict[Partition, int]:
        """Those of `offsets` that are past what is committed, since the group's offsets never move back."""
        return {
            partition: offset for partition, offset in offsets.items() if offset > self._committed.get(partition, -1)
        }


class ExactDelivery(Delivery):
    """Exactly once: each batch's answers and offsets are one transaction, and `commit` adds to it."""

    async def _send(self, answers: Answers, offsets: Offsets) -> None:
        """Publish the answers and commit their offsets in one transaction, unless those are committed already."""
        if moved := self._ahead(offsets):
            async with self._publisher.transaction():
                await super()._send(answers, offsets)
                await self._commit(moved)
                await self._publisher.acknowledged()
            self._committed |= moved

    def settle(self, offsets: Offsets) -> Awaitable[None]:
        """Done at once, since `publish` has committed everything."""
        return asyncio.sleep(0)
