"""Answers the events of one HTTP request, all from one state of the model.

With --events there is an outbox, which keeps the events on disk for Kafka before they are answered. A long request is
worked through in slices, between which others get a turn. `explain` is how many reasons an answer gets, and `in_list`
whether the body was a JSON list, so that an error must say which of its items is at fault.
"""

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
    from ..related.copies import RelatedCopies
    from .outbox import Outbox

_MOST_EVENTS = 10_000  # in a request, which bounds its memory and its time
# Other requests get a turn after this much work. Less keeps them quicker, and makes a long request slower.
_SLICE = 256  # events predicted
_EXPLAINED_SLICE = 16  # events predicted with reasons
_DECODED_BYTES = 2**16
_EVENTS_PER_CHOICE = _SLICE // 8  # the work that a request to choose counts as, beside its candidates


def check_count(events: int) -> None:
    if events > _MOST_EVENTS:
        raise RefusalError(413, f"a request takes up to {_MOST_EVENTS:,} events, and this one has {events:,}")


class Replies(NamedTuple):
    each: list[Reply]
    schema: Schema
    version: int


class Handler:
    def __init__(self, following: Following, outbox: "Outbox | None", related: "RelatedCopies | None" = None) -> None:
        self._related = related
        self._following = following
        self._outbox = outbox

    async def answer(self, values: Iterable[bytes], explain: int, in_list: bool) -> Replies:
        """Predict the JSON events in `values`. If one is refused, none is answered, counted or published."""
        served = self._following.current
        outbox = self._outbox
        session = self._following.session(served)
        policy = self._following.policy
        schema = served.model.schema
        version = served.header.version
        if explain and not policy.settings.explain:
            Explainer(schema)  # which refuses too many columns, and must do so before the events are kept
        asked, ids, rows, ignored = await self._decode(session, values, in_list)
        if outbox and asked:
            ids = [uuid.uuid4().hex if name is None else name for name in ids]
            await outbox.add(list(map(event_key, ids)), asked)
        session.outcomes["predicted"] += len(asked)
        session.use(served.model, version, served.operators)  # another request may have moved it on meanwhile
        # Only a published event has happened for the learner too. Any other is a question, and changes nothing.
        arrival = Arrival.EVENT if outbox else Arrival.QUESTION
        if self._related:
            self._related.before_request()
        rows = session.observe(rows, arrival)
        replies = []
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
        """Choose among the candidates of each JSON request in `values`.

        If one is refused, none is answered or logged.
        """
        served = self._following.current
        outbox = self._outbox
        if self._related:
            self._related.before_request()
        made = []
        events = []
        work = 0
        for place, value in enumerate(values):
            if work >= _SLICE:
                work = 0
                await asyncio.sleep(0)
            session = self._following.session(served)
            try:
                fields = session.fields(_as_record(place, value))
                if isinstance(fields, str):  # why it cannot be read
                    raise ValueError(fields)
                decided = session.chooser.choose(session, session.chooser.decode(fields), explain)
                made.append(decided)
                if outbox:
                    events += session.chooser.events(decided)
            except ValueError as error:
                session.outcomes["unusable"] += 1
                status = 413 if isinstance(error, TooManyError) else 422
                raise RefusalError(status, f"request {place}: {error}" if in_list else str(error)) from None
            work += _EVENTS_PER_CHOICE + len(decided.ranked.rows)
        answers = [decided.answer for decided in made]
        if outbox and events:
            keys = [event_key(candidate.id) for answer in answers for candidate in answer.chosen]
            await outbox.add(keys, events)
            self._following.session(served).observe(Rows.join([decided.rows for decided in made]), Arrival.EVENT)
        self._following.session(served).outcomes["request"] += len(answers)
        return answers

    async def _decode(
        self, session: Session, values: Iterable[bytes], in_list: bool
    ) -> tuple[list[bytes], list[Any], Rows, dict[int, list[str] | None]]:
        """Decode the events, and refuse the request at the first slice with a fault.

        Returns the values, their ids, their rows, and the ignored keys by an event's place in the request.
        """
        asked = []
        ids = []
        rows = []
        ignored = {}
        for records in _slices(values):
            if asked:
                await asyncio.sleep(0)
            events = session.decode(records)
            if faults := self._faults(records, events):
                session.outcomes["unusable"] += len(faults)
                first = min(faults)
                raise RefusalError(422, f"event {first}: {faults[first]}" if in_list else faults[first])
            asked += (record.value for record in records)
            ids += events.ids
            ignored |= {record.offset: ignored_keys(fields) for record, fields in events.unknown_fields}
            rows.append(events.rows)
        all_rows = rows[0] if len(rows) == 1 else Rows.join(rows)
        return asked, ids, all_rows, ignored

    def _faults(self, records: list[Received], events: Events) -> dict[int, str]:
        """The reason for each of `records` that cannot be answered, by its place in the request."""
        faults = {record.offset: why for record, why in events.unusable}
        faults |= {record.offset: "it has candidates, so POST it to /choose" for record, _ in events.requests}
        if events.skipped:
            skipped = {record.offset for record in records}.difference(record.offset for record in events.records)
            faults = dict.fromkeys(skipped, "it is no event by --where") | faults
        if self._outbox:
            faults |= {events.records[place].offset: why for place, why in events.bad_labels.items()}
        return faults


def _as_record(place: int, value: bytes) -> Received:
    return Received(topic="", partition=0, offset=place, timestamp=None, key=None, value=value, headers=())


def _slices(values: Iterable[bytes]) -> Iterator[list[Received]]:
    """The values as records, in at least one slice of about `_DECODED_BYTES`. An offset is a place in the request."""
    records = []
    size = 0
    for place, value in enumerate(values):
        if size >= _DECODED_BYTES:
            yield records
            records = []
            size = 0
        records.append(_as_record(place, value))
        size += len(value)
    yield records
