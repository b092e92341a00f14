"""Answers the events of one request, all from one state of the model."""

import asyncio
import itertools
import uuid
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ...learner.policy.reasons import Explainer
from ...learner.stage import Arrival
from ...model.data.schema import Rows, Schema
from ...online.records.answers import Choice, Reply, columns_of, ignored_keys
from ...online.records.choice_requests import TooManyError
from ...online.records.events import Events
from ...online.records.record_batch import Received
from ...online.session import Session
from ..following import Following
from ..messages import event_key
from .refusal import RefusalError

if TYPE_CHECKING:
    from .outbox import Outbox

_MOST_EVENTS = 10_000
_SLICE, _EXPLAINED_SLICE = 256, 16  # events, after which other requests get a turn
_DECODED_BYTES = 2**16  # likewise


def check_count(events: int) -> None:
    if events > _MOST_EVENTS:
        raise RefusalError(413, f"a request takes up to {_MOST_EVENTS:,} events, and this one has {events:,}")


class Replies(NamedTuple):
    each: list[Reply]
    schema: Schema
    version: int


class Handler:
    def __init__(self, following: Following, outbox: "Outbox | None") -> None:
        self._following, self._outbox = following, outbox

    async def answer(self, values: Iterable[bytes], explain: int, in_list: bool) -> Replies:
        """`values` are JSON events. If one is refused, none is answered, counted or published."""
        served, outbox = self._following.current, self._outbox
        session, policy = self._following.session(served), self._following.policy
        schema, version = served.model.schema, served.header.version
        if explain and not policy.settings.explain:
            Explainer(schema)  # which refuses too many columns, and must do so before the events are kept
        asked, ids, rows, ignored = await self._decode(session, values, in_list)
        if outbox and asked:
            ids = [uuid.uuid4().hex if name is None else name for name in ids]
            await outbox.add(list(map(event_key, ids)), asked)
        session.outcomes["predicted"] += len(asked)
        session.use(served.model, version, served.entities)  # another request may have moved it on meanwhile
        # Only a published event has happened for the learner too. Any other is a question, and changes nothing.
        arrival = Arrival.EVENT if outbox else Arrival.QUESTION
        rows, replies = session.observe(rows, arrival), []
        size = _EXPLAINED_SLICE if explain else _SLICE
        for start in range(0, len(asked), size):
            if start:
                await asyncio.sleep(0)
            answer = session.answer(rows[start : start + size], arrival, explain, served.model)
            answers, *extras = columns_of(schema, answer.predictions, answer.decisions)
            replies += map(Reply, ids[start : start + size], answers, itertools.repeat(version), *extras)
        for place, keys in ignored.items():
            replies[place].ignored = keys
        return Replies(replies, schema, version)

    async def choose(self, values: Iterable[bytes], explain: int, in_list: bool) -> list[Choice]:
        """`values` are JSON requests with candidates. If one is refused, none is answered or logged."""
        served, outbox, made, events, work = self._following.current, self._outbox, [], [], 0
        for place, value in enumerate(values):
            if work >= _SLICE:
                work = 0
                await asyncio.sleep(0)
            session = self._following.session(served)
            try:
                if isinstance(fields := session.fields(Received("", 0, place, None, None, value, ())), str):
                    raise ValueError(fields)
                made.append(decided := session.chooser.choose(session, session.chooser.decode(fields), explain))
                events += session.chooser.events(decided) if outbox else ()
            except ValueError as error:
                session.outcomes["unusable"] += 1
                status = 413 if isinstance(error, TooManyError) else 422
                raise RefusalError(status, f"request {place}: " * in_list + str(error)) from None
            work += _SLICE // 8 + len(decided.ranked.rows)
        answers = [decided.answer for decided in made]
        if outbox and events:
            await outbox.add([event_key(own.id) for answer in answers for own in answer.chosen], events)
            self._following.session(served).observe(Rows.join([decided.rows for decided in made]), Arrival.EVENT)
        self._following.session(served).outcomes["request"] += len(answers)
        return answers

    async def _decode(
        self, session: Session, values: Iterable[bytes], in_list: bool
    ) -> tuple[list[bytes], list[Any], Rows, dict[int, list[str] | None]]:
        """The values, their ids, their rows, and by place their ignored keys. It stops soon after the first fault."""
        asked, ids, rows, ignored = [], [], [], {}
        for records in _slices(values):
            if asked:
                await asyncio.sleep(0)
            events = session.decode(records)
            if faults := self._faults(records, events):
                session.outcomes["unusable"] += len(faults)
                raise RefusalError(422, f"event {min(faults)}: " * in_list + faults[min(faults)])
            asked += (record.value for record in records)
            ids += events.ids
            ignored |= {record.offset: ignored_keys(fields) for record, fields in events.unknown_fields}
            rows.append(events.rows)
        return asked, ids, rows[0] if len(rows) == 1 else Rows.join(rows), ignored

    def _faults(self, records: list[Received], events: Events) -> dict[int, str]:
        faults = {record.offset: why for record, why in events.unusable}
        faults |= {record.offset: "it has candidates, so POST it to /choose" for record, _ in events.requests}
        if events.skipped:
            skipped = {record.offset for record in records}.difference(record.offset for record in events.records)
            faults = dict.fromkeys(skipped, "it is no event by --where") | faults
        if self._outbox:
            faults |= {events.records[place].offset: why for place, why in events.bad_labels.items()}
        return faults


def _slices(values: Iterable[bytes]) -> Iterator[list[Received]]:
    """At least one. The values become records, whose offsets are their places in the request."""
    records, size = [], 0
    for place, value in enumerate(values):
        if size >= _DECODED_BYTES:
            yield records
            records, size = [], 0
        records.append(Received("", 0, place, None, None, value, ()))
        size += len(value)
    yield records
