"""What there is to publish for some records, in no particular format."""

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
_MOST_IGNORED = 20


class Source(msgspec.Struct, gc=False):
    topic: str
    partition: int
    offset: int


class Prediction(msgspec.Struct, omit_defaults=True, gc=False):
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
    return [key[:200].encode(errors="backslashreplace").decode() for key in sorted(keys)[:_MOST_IGNORED]] or None


class Chosen(msgspec.Struct, omit_defaults=True, gc=False):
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
    source: Source | None = None
    ignored: list[str] | None = None


class Request(NamedTuple):
    """One that came on a topic."""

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
        rejected, requests = ([own for own in some if wanted(own[0])] for some in (self.rejected, self.requests))
        return replace(self.marked(np.array([*map(wanted, self.records)], bool)), rejected=rejected, requests=requests)

    def of_partition(self, topic: str, partition: int) -> "Answers":
        here = (numbers_of(self.records, "partition") == partition) & (topics_of(self.records) == topic)
        rejected, requests = (
            [own for own in some if (own[0].topic, own[0].partition) == (topic, partition)]
            for some in (self.rejected, self.requests)
        )
        return replace(self.marked(here), rejected=rejected, requests=requests)

    def marked(self, marks: Array) -> "Answers":
        """With only these of the predictions."""
        if marks.all():
            return self
        records, ids = marked(self.records, marks), marked(self.ids, marks)
        decisions = None if self.decisions is None else self.decisions[marks]
        return replace(self, records=records, ids=ids, predictions=self.predictions[marks], decisions=decisions)

    @staticmethod
    def join(pieces: Sequence["Answers"]) -> "Answers":
        decisions = [piece.decisions for piece in pieces if piece.decisions]
        return replace(
            pieces[0],
            decisions=Decisions.join(decisions) if decisions else None,
            records=RecordBatch.join(piece.records for piece in pieces),
            ids=[name for piece in pieces for name in piece.ids],
            predictions=np.concatenate([piece.predictions for piece in pieces]),
            rejected=[pair for piece in pieces for pair in piece.rejected],
            requests=[request for piece in pieces for request in piece.requests],
        )

    def messages(self) -> list[Prediction]:
        answers, *extras = columns_of(self.schema, self.predictions, self.decisions)
        places = (numbers_of(self.records, name).tolist() for name in ("partition", "offset"))
        sources = map(Source, topics_of(self.records), *places)
        return list(map(Prediction, self.ids, answers, itertools.repeat(self.version), sources, *extras))


def columns_of(schema: Schema, predictions: Array, decisions: Decisions | None) -> list[list[Any]]:
    """The field `prediction` of each message, and then the fields from `probabilities` on."""
    nothing = [None] * len(predictions)
    if schema.task == "multiclass":
        answers = [schema.classes[index] for index in predictions.argmax(axis=1).tolist()]
        columns = [answers, [dict(zip(schema.classes, row, strict=True)) for row in predictions.tolist()]]
    else:
        columns = [predictions[:, 0].tolist(), nothing]
    if not decisions:
        return columns
    decided = (
        [nothing] * 2
        if np.isnan(decisions.thresholds[0])
        else [decisions.flagged.tolist(), decisions.thresholds.tolist()]
    )
    levels = decisions.quantiles.dtype.names
    quantiles = [dict(zip(levels, row, strict=True)) for row in decisions.quantiles.tolist()] if levels else nothing
    return [*columns, *decided, decisions.reasons.tolist(), quantiles]
