"""What there is to publish for some records, in no particular format."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from ..model.arrays import Array
from ..model.data.schema import Schema

Rejected = list[tuple[Any, str]]  # records, each with the reason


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


@dataclass(frozen=True)
class Answers:
    """`records`, `ids` and `predictions` are aligned."""

    schema: Schema
    version: int  # of the model, as the messages give it
    records: list[Any]
    ids: Sequence[Any]
    predictions: Array
    rejected: Rejected

    def only(self, wanted: Callable[[Any], bool]) -> "Answers":
        chosen = list(map(wanted, self.records))
        records, ids = (list(itertools.compress(column, chosen)) for column in (self.records, self.ids))
        predictions, rejected = self.predictions[np.array(chosen, bool)], [p for p in self.rejected if wanted(p[0])]
        return replace(self, records=records, ids=ids, predictions=predictions, rejected=rejected)

    @staticmethod
    def join(pieces: Sequence["Answers"]) -> "Answers":
        return replace(
            pieces[0],
            records=[record for piece in pieces for record in piece.records],
            ids=[name for piece in pieces for name in piece.ids],
            predictions=np.concatenate([piece.predictions for piece in pieces]),
            rejected=[pair for piece in pieces for pair in piece.rejected],
        )

    def messages(self) -> list[Prediction]:
        records, predicted, classes = self.records, self.predictions, self.schema.classes
        if self.schema.task == "multiclass":
            answers = [classes[index] for index in predicted.argmax(axis=1).tolist()]
            shares = [dict(zip(classes, row, strict=True)) for row in predicted.tolist()]
        else:
            answers, shares = predicted[:, 0].tolist(), [None] * len(records)
        sources = [Source(record.topic, record.partition, record.offset) for record in records]
        return list(map(Prediction, self.ids, answers, [self.version] * len(records), sources, shares))
