"""Records in, answers out, with no Kafka. This session only predicts; `LearningSession` also learns."""

from collections.abc import Sequence

from ..model.arrays import Array
from ..model.data.schema import Rows, Schema
from ..model.model import Model
from .answers import Answers
from .events import EventDecoder, Events
from .records import Record


class Session:
    def __init__(self, model: Model, version: int) -> None:
        self._served, self._decoder = model, EventDecoder(model.schema)
        self.version = version  # the number that answers carry
        self.outcomes = {"predicted": 0, "unusable": 0, "tombstone": 0}

    @property
    def model(self) -> Model:
        return self._served

    @property
    def schema(self) -> Schema:
        return self.model.schema

    def use(self, model: Model, version: int) -> None:
        """Predict with another state from now on."""
        if model is not self.model and model.schema != self.schema:
            self._decoder = EventDecoder(model.schema)
        self._served, self.version = model, version

    def warm_up(self) -> None:
        """Compile the inner loops now, rather than while an event waits."""
        self.model.warm_up()

    def predict(self, rows: Rows) -> Array:
        """[n, outputs]. It changes nothing."""
        return self.model.predictions(rows)

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        """`records` are in time order, and `clock` is the time of day."""
        events = self._decode(records)
        self.outcomes["predicted"] += len(events.records)
        predictions = self.predict(events.rows)
        return Answers(self.schema, self.version, events.records, events.ids, predictions, events.unusable)

    def _decode(self, records: Sequence[Record]) -> Events:
        events = self._decoder.decode(records)
        self.outcomes["tombstone"] += events.tombstones
        self.outcomes["unusable"] += len(events.unusable)
        return events
