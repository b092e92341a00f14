"""Records in, answers out, with no Kafka. This session only predicts; `LearningSession` also learns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from ..learner.entities import SavedEntities
from ..learner.pipeline import Pipeline
from ..learner.policy.decisions import DecisionPolicy, Decisions
from ..learner.policy.quantiles import Quantiles
from ..learner.policy.reasons import Explainer
from ..learner.settings import ChoiceSettings
from ..learner.stage import Answer, Arrival, Stage
from ..model.arrays import Array
from ..model.data.choices import COUNT
from ..model.data.schema import Rows, Schema
from ..model.features.decoding import RowDecoder
from ..model.model import Model
from .chooser import Chooser
from .records.answers import Answers, Rejected, Request, Source
from .records.codecs.codec import Fields
from .records.events import EventDecoder, Events
from .records.record import Record
from .records.router import InputSettings

if TYPE_CHECKING:
    from ..model.features.entities.entity_features import EntityFeatures

_AT_ONCE = 256  # rows


class Session:
    _correction: Stage | None = None

    def __init__(
        self,
        model: Model,
        version: int,
        entities: "EntityFeatures | None" = None,
        inputs: InputSettings | None = None,
        policy: DecisionPolicy | None = None,
        quantiles: Quantiles | None = None,
    ) -> None:
        """A model with entities needs its `entities`, which this session only reads."""
        self._served, self._entities, self.policy = model, SavedEntities(entities), policy
        self.use_quantiles(quantiles)
        self._inputs = inputs = inputs or InputSettings()
        self._decoder = EventDecoder(model.schema, inputs)
        self._decoder.want_unknown_values(False)
        self.chooser = Chooser(
            model.schema, inputs.choosing or ChoiceSettings(), self._decoder.derive, self._decoder.used
        )
        self.version = version  # the number that answers carry
        self.outcomes = {"predicted": 0, "unusable": 0, "tombstone": 0, "skipped": 0, "request": 0}

    @property
    def model(self) -> Model:
        return self._served

    @property
    def schema(self) -> Schema:
        return self.model.schema

    def use(self, model: Model, version: int, entities: "EntityFeatures | None" = None) -> None:
        """Predict with another state of the same schema from now on."""
        self._served, self.version, self._entities.features = model, version, entities

    def use_quantiles(self, quantiles: Quantiles | None) -> None:
        self.quantiles = quantiles
        self._pipeline = Pipeline([self._entities, *filter(None, [self._correction, quantiles, self.policy])])

    def warm_up(self) -> None:
        """Compile the inner loops now, rather than while an event waits."""
        self.model.warm_up()
        self._entities.warm_up()
        self._decoder.warm_up()
        if self.schema.candidates:
            self.chooser.warm_up()
        if self.policy:
            self.policy.warm_up()
            if self.policy.settings.explain:
                rows = RowDecoder(self.schema).blank(1)
                Explainer(self.schema).contributions(self.model, rows, self.model.predictions(rows))

    def decode(self, records: Sequence[Record]) -> Events:
        """For a caller, who is told of unknown keys."""
        self._decoder.want_unknown_values(True)
        return self._decoder.decode(records)

    def fields(self, record: Record) -> Fields | str:
        return self._decoder.fields(record)

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        """With their entity features. Questions are counted in time order, and for this call alone."""
        return self._pipeline.observe(rows, arrival)

    def answer(self, rows: Rows, arrival: Arrival, reasons: int | None = None, model: Model | None = None) -> Answer:
        """For observed rows. `model` is for a caller that must stay with one while the session moves on."""
        return self._pipeline.answer(model or self.model, rows, arrival, reasons)

    def answer_all(self, rows: Rows, arrival: Arrival) -> tuple[Array, Decisions | None]:
        """The predictions and decisions for any number of observed rows, in bounded working memory."""
        predictions, decisions = np.empty((len(rows), self.model.task.outputs)), []
        for start in range(0, len(rows), _AT_ONCE):
            answer = self.answer(rows[(span := slice(start, start + _AT_ONCE))], arrival)
            predictions[span] = answer.predictions
            decisions += [] if answer.decisions is None else [answer.decisions]
        return predictions, Decisions.join(decisions) if decisions else None

    def predict(self, rows: Rows) -> Array:
        """[n, outputs], for rows that are taken to come next, in time order. It changes nothing."""
        return self.answer_all(self.observe(rows, Arrival.QUESTION), Arrival.QUESTION)[0]

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        """`records` are in time order, and `clock` is the time of day."""
        events = self._counted(self._decoder.decode(records))
        self.outcomes["predicted"] += len(events.records)
        predictions, decisions = self.answer_all(self.observe(events.rows, Arrival.EVENT), Arrival.EVENT)
        return self._answers(events, predictions, events.unusable, decisions)

    def _answers(self, events: Events, predictions: Array, rejected: Rejected, decisions: Decisions | None) -> Answers:
        requests, refused = self._choose(events.requests) if self._inputs.choosing else ([], [])
        self.outcomes["request"] += len(events.requests) - len(refused)
        self.outcomes["unusable"] += len(refused)
        given = events.records, events.ids, predictions, rejected + refused, decisions, requests
        answers, logged = Answers(self.schema, self.version, *given), events.rows.choices
        # The answer to its request had a chosen candidate's prediction.
        return answers if logged is None else answers.marked(np.isnan(logged[:, COUNT]))

    def _choose(self, asked: Sequence[tuple[Any, Fields]]) -> tuple[list[Request], Rejected]:
        requests, refused, reasons = [], [], self.policy.settings.explain if self.policy else 0
        for record, fields in asked:
            source = Source(record.topic, record.partition, record.offset)
            name = "/".join(map(str, msgspec.structs.astuple(source)))  # the same after a crash
            try:
                key = self._inputs.formats.id_in_key(record, self.schema.id) if record.key else name
                decided = self.chooser.choose(self, self.chooser.decode(fields, key), reasons)
                decided.answer.source = source
                requests.append(Request(record, decided.answer, self.chooser.events(decided)))
            except ValueError as error:
                refused.append((record, str(error)))
        return requests, refused

    def _counted(self, events: Events) -> Events:
        self.outcomes["skipped"] += events.skipped
        self.outcomes["tombstone"] += events.tombstones
        self.outcomes["unusable"] += len(events.unusable)
        return events
