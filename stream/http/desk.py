"""Answers the events of one request, all from one state of the model."""

import asyncio
import itertools
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...model.data.schema import Schema
from ...online.answers import Reply, columns_of
from ...online.events import Events
from ...online.record_columns import Received
from ..following import Following
from .refusal import RefusalError

if TYPE_CHECKING:
    from .outbox import Outbox

_MOST_EVENTS = 10_000
_SLICE, _EXPLAINED_SLICE = 256, 16  # events, after which other requests get a turn
_KEY_CHARACTERS = 1024


def check_count(events: int) -> None:
    if events > _MOST_EVENTS:
        raise RefusalError(413, f"a request takes up to {_MOST_EVENTS:,} events, and this one has {events:,}")


class Replies(NamedTuple):
    each: list[Reply]
    schema: Schema
    version: int
    dropped: bool  # the events were to be published, and there was no room


class Desk:
    def __init__(self, following: Following, outbox: "Outbox | None") -> None:
        self._following, self._outbox = following, outbox

    async def answer(self, values: Sequence[bytes], explain: int, in_list: bool) -> Replies:
        """`values` are JSON events. If one is refused, none is answered, counted or published."""
        check_count(len(values))
        following, served, outbox = self._following, self._following.current, self._outbox
        session, schema, version = following.session(served), served.model.schema, served.header.version
        # As records, whose offsets are their places in the request.
        asked = [Received("", 0, place, None, None, value, ()) for place, value in enumerate(values)]
        events = session.decode(asked)
        if faults := self._faults(len(asked), events):
            session.outcomes["unusable"] += len(faults)
            raise RefusalError(422, f"event {min(faults)}: " * in_list + faults[min(faults)])
        session.outcomes["predicted"] += len(asked)
        ids, dropped = events.ids, False
        if outbox and ids:
            ids = [uuid.uuid4().hex if name is None else name for name in ids]
            dropped = not outbox.add(list(map(_key, ids)), values)
        # Only a published event has happened for the learner too. Any other is a question, and changes nothing.
        rows, replies = session.recall(events.rows, counting=bool(outbox)), []
        adviser, size = following.adviser, _EXPLAINED_SLICE if explain else _SLICE
        for start in range(0, len(asked), size):
            if start:
                await asyncio.sleep(0)
                following.session(served)  # the adviser follows its schema
            predictions = served.model.predictions(own := rows[start : start + size])
            advice = adviser.decide(predictions) if explain or adviser.settings.decides else None
            if advice and explain:
                adviser.explain(advice, np.ones(len(own), bool), served.model, own, predictions, explain)
            answers, *extras = columns_of(schema, predictions, advice)
            replies += map(Reply, ids[start : start + size], answers, itertools.repeat(version), *extras)
        return Replies(replies, schema, version, dropped)

    def _faults(self, count: int, events: Events) -> dict[int, str]:
        faults = {record.offset: why for record, why in events.unusable}
        if events.skipped:
            skipped = set(range(count)).difference(record.offset for record in events.records)
            faults = dict.fromkeys(skipped, "it is no event by --where") | faults
        if self._outbox:
            faults |= {events.records[place].offset: why for place, why in events.bad_labels.items()}
        return faults


def _key(name: Any) -> bytes:
    """An event without an id is joined by its key."""
    return str(name)[:_KEY_CHARACTERS].encode(errors="backslashreplace")
