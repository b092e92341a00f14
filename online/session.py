"""Records in, answers out, with no Kafka. This session only predicts; `LearningSession` also learns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..model.arrays import Array
from ..model.data.schema import Rows, Schema
from ..model.model import Model
from .advice import Adviser
from .answers import Answers
from .events import EventDecoder, Events
from .intake import Feed
from .records import Record

if TYPE_CHECKING:
    from ..model.memory.memory import Memory, OwnEvents


class Session:
    def __init__(
        self,
        model: Model,
        version: int,
        memory: "Memory | None" = None,
        feed: Feed | None = None,
        adviser: Adviser | None = None,
    ) -> None:
        """A model with keys needs its `memory`, which this session only reads."""
        self._served, self._memory, self._feed, self.adviser = model, memory, feed, adviser
        self._decoder = EventDecoder(model.schema, feed)
        self._own_events: OwnEvents | None = None
        self.version = version  # the number that answers carry
        self.outcomes = {"predicted": 0, "unusable": 0, "tombstone": 0, "skipped": 0}

    @property
    def model(self) -> Model:
        return self._served

    @property
    def schema(self) -> Schema:
        return self.model.schema

    def use(self, model: Model, version: int, memory: "Memory | None" = None) -> None:
        """Predict with another state from now on."""
        if model is not self.model and model.schema != self.schema:
            self._decoder, self._own_events = EventDecoder(model.schema, self._feed), None
        self._served, self.version, self._memory = model, version, memory

    def warm_up(self) -> None:
        """Compile the inner loops now, rather than while an event waits."""
        self.model.warm_up()
        self._decoder.decode([])
        if self._memory:
            self._memory.warm_up()
        if self.adviser:
            self.adviser.warm_up(self.model)

    def decode(self, records: Sequence[Record]) -> Events:
        return self._decoder.decode(records)

    def recall(self, rows: Rows, counting: bool = False) -> Rows:
        """With what is remembered of their keys. With `counting`, they also count for the rows of later calls."""
        if not (self._memory and counting):
            return self._memory.recall_table(rows) if self._memory else rows
        self._own_events = self._own_events or self._memory.no_own_events()
        return self._memory.recall(rows, self._own_events)

    def predict(self, rows: Rows) -> Array:
        """[n, outputs], for rows that are taken to come next, in time order. It changes nothing."""
        return self.model.predictions(self.recall(rows))

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        """`records` are in time order, and `clock` is the time of day."""
        events = self._counted(self._decoder.decode(records))
        self.outcomes["predicted"] += len(events.records)
        predictions, advice = self.model.predictions(rows := self.recall(events.rows, counting=True)), None
        if adviser := self.adviser:
            advice = adviser.decide(predictions)
            adviser.explain(advice, adviser.wanting_reasons(advice), self.model, rows, predictions)
        return Answers(self.schema, self.version, events.records, events.ids, predictions, events.unusable, advice)

    def _counted(self, events: Events) -> Events:
        self.outcomes["skipped"] += events.skipped
        self.outcomes["tombstone"] += events.tombstones
        self.outcomes["unusable"] += len(events.unusable)
        return events
