"""What there is to publish for a batch of records, in no particular format: predictions, choices and dead letters.

A choice answers a request, a record that lists candidates to choose from. A dead letter is a record that is rejected,
with the reason. `decisions` hold what goes with predictions: a flag and its threshold, which is NaN if there is none,
reasons and quantiles.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ...learner.policy.decisions import Decisions, Reason
from ...model.arrays import Array
from ...model.data.schema import Schema
from .record_batch import RecordBatch, marked, numbers_of, topics_of

Rejected = list[tuple[Any, str]]  # records, each with the reason
# These bound the size of a reply that names an event's unknown keys.
_MOST_IGNORED_KEYS = 20
_MOST_KEY_CHARACTERS = 200


class Source(msgspec.Struct, gc=False):
    """Where the record that is answered stands in Kafka."""

    topic: str
    partition: int
    offset: int


class Prediction(msgspec.Struct, omit_defaults=True, gc=False):
    """A message on the topic of predictions."""

    id: Any
    prediction: float | str
    model_version: int
    source: Source
    probabilities: dict[str, float] | None = None
    decision: bool | None = None
    threshold: float | None = None
    reasons: list[Reason] | None = None
    quantiles: dict[str, float] | None = None


class Reply(msgspec.Struct, omit_defaults=True, gc=False):
    """A prediction for a caller, which has no place in a topic."""

    id: Any
    prediction: float | str
    model_version: int
    probabilities: dict[str, float] | None = None
    decision: bool | None = None
    threshold: float | None = None
    reasons: list[Reason] | None = None
    quantiles: dict[str, float] | None = None
    ignored: list[str] | None = None  # the event's keys that are no column


def ignored_keys(keys: Iterable[str]) -> list[str] | None:
    """The keys as a reply names them: the first few in order, shortened, and valid as UTF-8. None if there are none."""
    first_keys = sorted(keys)[:_MOST_IGNORED_KEYS]
    return [key[:_MOST_KEY_CHARACTERS].encode(errors="backslashreplace").decode() for key in first_keys] or None


class Chosen(msgspec.Struct, omit_defaults=True, gc=False):
    """One of the candidates in a `Choice`."""

    id: str  # of the event that it becomes
    index: int  # among the request's candidates
    position: int
    prediction: float
    propensity: float
    reasons: list[Reason] | None = None


class Choice(msgspec.Struct, omit_defaults=True, gc=False):
    """The answer to a request with candidates."""

    id: Any
    model_version: int
    chosen: list[Chosen]
    group: str | None = None  # with --holdout: "control" or "model"
    source: Source | None = None
    ignored: list[str] | None = None


class Request(NamedTuple):
    """A request with candidates that came on a topic, and what to publish for it."""

    record: Any
    answer: Choice
    events: list[bytes]  # for that same topic, one for each of the chosen


@dataclass(frozen=True)
class Answers:
    """`records`, `ids` and `predictions` are aligned."""

    schema: Schema
    version: int  # of the model, as the messages give it
    records: Sequence[Any]
    ids: Sequence[Any]
    predictions: Array
    rejected: Rejected
    decisions: Decisions | None = None
    requests: Sequence[Request] = ()

    def only(self, wanted: Callable[[Any], bool]) -> "Answers":
        """The predictions, dead letters and requests of the records for which `wanted` is true."""
        marks = np.array([wanted(record) for record in self.records], bool)
        return self.marked(marks)._with_others_of(wanted)

    def of_partition(self, topic: str, partition: int) -> "Answers":
        """The predictions, dead letters and requests of the records from one partition."""
        marks = (numbers_of(self.records, "partition") == partition) & (topics_of(self.records) == topic)
        return self.marked(marks)._with_others_of(lambda record: (record.topic, record.partition) == (topic, partition))

    def _with_others_of(self, wanted: Callable[[Any], bool]) -> "Answers":
        """All the predictions, but only the dead letters and requests whose records are `wanted`."""
        rejected = [(record, reason) for record, reason in self.rejected if wanted(record)]
        requests = [request for request in self.requests if wanted(request.record)]
        return replace(self, rejected=rejected, requests=requests)

    def marked(self, marks: Array) -> "Answers":
        """Only the predictions whose mark is true, with all the dead letters and requests."""
        if marks.all():
            return self
        return replace(
            self,
            records=marked(self.records, marks),
            ids=marked(self.ids, marks),
            predictions=self.predictions[marks],
            decisions=None if self.decisions is None else self.decisions[marks],
        )

    @staticmethod
    def join(pieces: Sequence["Answers"]) -> "Answers":
        """All of `pieces` in order, under the first one's schema and version."""
        decisions = [piece.decisions for piece in pieces if piece.decisions]
        return replace(
            pieces[0],
            decisions=Decisions.join(decisions) if decisions else None,
            records=RecordBatch.join(piece.records for piece in pieces),
            ids=[event_id for piece in pieces for event_id in piece.ids],
            predictions=np.concatenate([piece.predictions for piece in pieces]),
            rejected=[pair for piece in pieces for pair in piece.rejected],
            requests=[request for piece in pieces for request in piece.requests],
        )

    def messages(self) -> list[Prediction]:
        """A message for each prediction."""
        predicted, *optional_fields = columns_of(self.schema, self.predictions, self.decisions)
        partitions = numbers_of(self.records, "partition").tolist()
        offsets = numbers_of(self.records, "offset").tolist()
        sources = map(Source, topics_of(self.records), partitions, offsets)
        return list(map(Prediction, self.ids, predicted, itertools.repeat(self.version), sources, *optional_fields))


def columns_of(schema: Schema, predictions: Array, decisions: Decisions | None) -> list[list[Any]]:
    """The messages' fields for `predictions` [events, outputs], as a list of values for each field.

    The fields are `prediction` and `probabilities`. With `decisions`, there follow `decision`, `threshold`, `reasons`
    and `quantiles`.
    """
    unset = [None] * len(predictions)
    if schema.task == "multiclass":
        predicted = [schema.classes[index] for index in predictions.argmax(axis=1).tolist()]
        probabilities = [dict(zip(schema.classes, row, strict=True)) for row in predictions.tolist()]
    else:
        predicted = predictions[:, 0].tolist()
        probabilities = unset
    if not decisions:
        return [predicted, probabilities]
    has_threshold = not np.isnan(decisions.thresholds[0])
    flagged = decisions.flagged.tolist() if has_threshold else unset
    thresholds = decisions.thresholds.tolist() if has_threshold else unset
    quantiles = unset
    if levels := decisions.quantiles.dtype.names:
        quantiles = [dict(zip(levels, row, strict=True)) for row in decisions.quantiles.tolist()]
    return [predicted, probabilities, flagged, thresholds, decisions.reasons.tolist(), quantiles]
