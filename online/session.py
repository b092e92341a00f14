"""Records in, answers out, with no Kafka: a session decodes records, and takes their rows through a pipeline.

This one only predicts, for a scorer, the server and `Predictor`. `LearningSession` also learns.

A pipeline is the stages around the model. A scorer is a process that only predicts, and a version is a saved state of
the model. Rows are observed when the feature operators have added their features, such as counts of a customer's past.
`arrival` says whether they are events of the stream, which stay counted, or mere questions. A request is a record that
asks for a choice among candidates, and a dead letter is one that is rejected.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..learner.answer import Answer, Arrival, Decisions
from ..learner.pipeline import Pipeline, build_pipeline
from ..learner.policy.decisions import DecisionPolicy
from ..learner.policy.quantiles import Quantiles
from ..learner.policy.reasons import Explainer
from ..learner.related import Related
from ..learner.settings import ChoiceSettings, PolicySettings
from ..learner.stage import Context, OperatorStates, Role
from ..model.arrays import Array, State, nest
from ..model.data.choices import COUNT
from ..model.data.schema import Rows, Schema
from ..model.features.decoding import RowDecoder
from ..model.model import Model
from ..store.version import Version
from .chooser import Chooser
from .records.answers import Answers, Rejected, Request, Source
from .records.codecs.codec import Fields
from .records.events import EventDecoder, Events
from .records.record import Record
from .records.record_batch import numbers_of
from .records.router import InputSettings

_ROWS_AT_ONCE = 256  # in one pass of the model. More take more working memory, and fewer more calls


class Session:
    role: ClassVar[Role] = Role.SCORER

    def __init__(
        self,
        model: Model,
        version: int,
        operators: OperatorStates | None = None,
        inputs: InputSettings | None = None,
        policy: PolicySettings | None = None,
        *,
        policy_state: State | None = None,
        calibrate_on: Version | None = None,
    ) -> None:
        """Predict with `model`, and put the number `version` in the answers.

        `operators` are what `restore_operators` gives for that version; the session only reads them. `policy_state` has
        the moving threshold to go on from. The policy's quantiles are fitted to the events in `calibrate_on`, or else
        come later, by `use_quantiles`.
        """
        context = Context(
            self.role, model, policy or PolicySettings(), version=calibrate_on, operator_states=operators or {}
        )
        pipeline = build_pipeline(context, nest(**{DecisionPolicy.name: policy_state or {}}))
        self._set_up(pipeline, version, inputs or InputSettings())

    def _set_up(self, pipeline: Pipeline, version: int, inputs: InputSettings) -> None:
        """Make what every kind of session has around its pipeline: the decoder, the chooser and the counts."""
        self.pipeline = pipeline
        self.version = version  # the number that answers carry
        self._inputs = inputs
        schema = pipeline.context.model.schema
        self._decoder = EventDecoder(schema, inputs)
        self._decoder.want_unknown_values(False)
        self.chooser = Chooser(schema, inputs.choosing or ChoiceSettings(), self._decoder.used)
        self.outcomes = {"predicted": 0, "unusable": 0, "tombstone": 0, "skipped": 0, "request": 0}

    @property
    def model(self) -> Model:
        return self.pipeline.context.model

    @property
    def schema(self) -> Schema:
        return self.model.schema

    @property
    def policy(self) -> DecisionPolicy | None:
        """The stage that makes decisions and gives reasons, if the pipeline has it."""
        return self.pipeline.stage(DecisionPolicy)

    @property
    def quantiles(self) -> Quantiles | None:
        """The stage that gives quantiles, if the pipeline has it."""
        return self.pipeline.stage(Quantiles)

    @property
    def related(self) -> Related | None:
        """The operator that keeps the related sources, if the model has any."""
        return self.pipeline.stage(Related)

    def take_related(self, name: str, rows: Rows, known: Array, deleted: Array | None = None) -> None:
        """Take rows of the related source `name`, decoded by its schema. Only events that are known later see them.

        `known` [n] are the records' timestamps, in seconds. `deleted` [n] marks those that take a key out of a lookup.
        """
        self.pipeline.needed(Related).take(name, rows, known, deleted)

    def use(self, model: Model, version: int, operators: OperatorStates) -> None:
        """Predict from now on with another state of the learner, which has the same schema."""
        self.version = version
        self.pipeline.follow(model, operators)

    def use_quantiles(self, quantiles: Quantiles) -> None:
        """Give from now on quantiles that were fitted elsewhere, as on another thread. The other stages stay."""
        others = [stage for stage in self.pipeline.stages if not isinstance(stage, Quantiles)]
        self.pipeline = build_pipeline(self.pipeline.context, {}, running=[*others, quantiles])

    def warm_up(self) -> None:
        """Compile the inner loops now, rather than while an event waits."""
        self.model.warm_up(self.role.learns)
        self.pipeline.warm_up()
        self._decoder.warm_up()
        if self.schema.candidates:
            self.chooser.warm_up()
        if self.pipeline.context.policy.explain:
            blank_row = RowDecoder(self.schema).blank(1)
            Explainer(self.schema).contributions(self.model, blank_row, self.model.predictions(blank_row))

    def decode(self, records: Sequence[Record]) -> Events:
        """Decode records for a caller who is told of their unknown keys, as the server's is."""
        self._decoder.want_unknown_values(True)
        return self._decoder.decode(records)

    def fields(self, record: Record) -> Fields | str:
        """One record's fields, or the reason why it cannot be read."""
        return self._decoder.fields(record)

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        """`rows` with the features that the operators add. Events stay counted, and questions only for this call."""
        return self.pipeline.observe(rows, arrival)

    def answer(self, rows: Rows, arrival: Arrival, reasons: int | None = None, model: Model | None = None) -> Answer:
        """Predict observed rows. `model` is for a caller that must stay with one while the session moves on."""
        return self.pipeline.answer(model or self.model, rows, arrival, reasons)

    def answer_all(self, rows: Rows, arrival: Arrival) -> tuple[Array, Decisions | None]:
        """The predictions [n, outputs] and decisions for any number of observed rows, in bounded working memory."""
        predictions = np.empty((len(rows), self.model.task.outputs))
        decisions = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            span = slice(start, start + _ROWS_AT_ONCE)
            answer = self.answer(rows[span], arrival)
            predictions[span] = answer.predictions
            if answer.decisions is not None:
                decisions.append(answer.decisions)
        return predictions, Decisions.join(decisions) if decisions else None

    def predict(self, rows: Rows) -> Array:
        """Predict rows as if they came next, in time order, and change nothing. Returns [n, outputs]."""
        predictions, _ = self.answer_all(self.observe(rows, Arrival.QUESTION), Arrival.QUESTION)
        return predictions

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        """Decode, count and answer a batch of a topic's records, which are in time order. `clock` is the time now."""
        events = self._timed(self._decoder.decode(records))
        self._count(events)
        self.outcomes["predicted"] += len(events.records)
        predictions, decisions = self.answer_all(self.observe(events.rows, Arrival.EVENT), Arrival.EVENT)
        return self._answers(events, predictions, events.unusable, decisions)

    def _timed(self, events: Events) -> Events:
        """`events`, whose rows have their records' timestamps if those say which related rows they see."""
        if self.schema.related:
            events.rows = events.rows.replace(known=numbers_of(events.records, "timestamp") / 1000)
        return events

    def _count(self, events: Events) -> None:
        """Count the records of a decoded batch that gave no event."""
        self.outcomes["skipped"] += events.skipped
        self.outcomes["tombstone"] += events.tombstones
        self.outcomes["unusable"] += len(events.unusable)

    def _answers(self, events: Events, predictions: Array, rejected: Rejected, decisions: Decisions | None) -> Answers:
        """All that is to be published for a batch: predictions, dead letters, and the choices for its requests."""
        requests, refused = self._choose(events.requests) if self._inputs.choosing else ([], [])
        self.outcomes["request"] += len(events.requests) - len(refused)
        self.outcomes["unusable"] += len(refused)
        answers = Answers(
            self.schema, self.version, events.records, events.ids, predictions, rejected + refused, decisions, requests
        )
        if events.rows.choices is None:
            return answers
        # A chosen candidate's event gets no prediction of its own, since the answer to its request had one.
        is_ordinary_event = np.isnan(events.rows.choices[:, COUNT])
        return answers.marked(is_ordinary_event)

    def _choose(self, asked: Sequence[tuple[Any, Fields]]) -> tuple[list[Request], Rejected]:
        """Answer records that have candidates. Returns the answered requests, and the refused with their reasons."""
        requests = []
        refused = []
        for record, fields in asked:
            try:
                request = self.chooser.decode(fields, self._default_id(record))
                decided = self.chooser.choose(self, request, self.pipeline.context.policy.explain)
                decided.answer.source = Source(record.topic, record.partition, record.offset)
                requests.append(Request(record, decided.answer, self.chooser.events(decided)))
            except ValueError as error:
                refused.append((record, str(error)))
        return requests, refused

    def _default_id(self, record: Any) -> Any:
        """The id of a request whose fields have none: its key, or else its place in the topic, which a crash keeps."""
        if record.key:
            return self._inputs.formats.id_in_key(record, self.schema.id)
        return f"{record.topic}/{record.partition}/{record.offset}"
