"""Takes records into a learner: decodes them, has events predicted, and counts what becomes of each."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ..model.arrays import Array
from ..model.data import values
from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError
from .codecs.json import EventDecoder, Events, Rejected
from .join.join import NO_ID, Stamps
from .learner import Learner
from .records import Record, Sources, record_times
from .window import Recent

_SLICE = 512  # records; within a slice, labels are learned after all its events are predicted


@dataclass(frozen=True)
class Answers:
    """What there is to publish. `records`, `ids` and `predictions` are aligned."""

    records: list[Any]
    ids: Sequence[Any]
    predictions: Array
    rejected: Rejected

    def only(self, wanted: Callable[[Any], bool]) -> "Answers":
        chosen = list(map(wanted, self.records))
        records, ids = (list(itertools.compress(column, chosen)) for column in (self.records, self.ids))
        rejected = [pair for pair in self.rejected if wanted(pair[0])]
        return Answers(records, ids, self.predictions[np.array(chosen, bool)], rejected)

    @classmethod
    def join(cls, parts: Sequence["Answers"]) -> "Answers":
        return cls(
            [record for part in parts for record in part.records],
            [name for part in parts for name in part.ids],
            np.concatenate([part.predictions for part in parts]),
            [pair for part in parts for pair in part.rejected],
        )


class Intake:
    def __init__(self, learner: Learner, label_topic: str | None = None) -> None:
        self.learner, self._label_topic = learner, label_topic
        schema = learner.model.schema
        if label_topic and not schema.id:
            raise DeepGBMError("--labels needs a model that was bootstrapped with --id, to join labels by")
        self._events = EventDecoder(schema)
        self._labels = EventDecoder(Schema(task=schema.task, label=schema.label, classes=schema.classes, id=schema.id))
        self.arrivals: Recent[Rows] = Recent(learner.settings.score_window)

    def take(self, records: Sequence[Record], clock: float) -> Answers:
        """`records` are in time order, and `clock` is the time now."""
        if not self._label_topic:
            events = self._decode(records)
            return self._answers(events, self.learner.process(events.rows, Sources.of(events.records)))
        parts = []
        for start in range(0, max(len(records), 1), _SLICE):
            mixed = records[start : start + _SLICE]
            answers = self._take_events([record for record in mixed if record.topic != self._label_topic], clock)
            answers.rejected.extend(self._take_labels([r for r in mixed if r.topic == self._label_topic], clock))
            parts.append(answers)
        return Answers.join(parts)

    def _decode(self, records: Sequence[Record]) -> Events:
        events, progress = self._events.decode(records), self.learner.progress
        progress.outcomes["tombstone"] += events.tombstones
        progress.outcomes["unusable"] += len(events.unusable)
        progress.outcomes["bad_label"] += len(events.bad_labels)
        progress.unknown_keys += events.unknown_keys
        if not self._label_topic:
            progress.outcomes["unlabelled"] += int(np.isnan(events.rows.labels).sum()) - len(events.bad_labels)
        self.arrivals.add(events.rows)
        return events

    @staticmethod
    def _answers(events: Events, predictions: Array) -> Answers:
        bad_labels = [(events.records[position], why) for position, why in events.bad_labels.items()]
        return Answers(events.records, events.ids, predictions, events.unusable + bad_labels)

    def _take_events(self, records: Sequence[Record], clock: float) -> Answers:
        events, learner = self._decode(records), self.learner
        if not events.records:
            return self._answers(events, np.zeros((0, learner.model.task.outputs)))
        forecast, predictions = learner.predict(events.rows)
        stamps = _stamps(events, clock)
        learnable = (stamps.ids != NO_ID) | ~np.isnan(forecast.labels)
        learnable[list(events.bad_labels)] = False
        learner.progress.outcomes["unlabelled"] += int((~learnable).sum()) - len(events.bad_labels)
        learner.join.add_events(forecast[learnable], Sources.of(events.records)[learnable], stamps[learnable])
        return self._answers(events, predictions)

    def _take_labels(self, records: Sequence[Record], clock: float) -> Rejected:
        decoded, schema = self._labels.decode(records), self.learner.model.schema
        stamps, labels = _stamps(decoded, clock), decoded.rows.labels
        usable, rejected = (stamps.ids != NO_ID) & ~np.isnan(labels), decoded.unusable
        for position in np.flatnonzero(~usable).tolist():
            missing = schema.id if stamps.ids[position] == NO_ID else schema.label
            rejected.append(
                (decoded.records[position], decoded.bad_labels.get(position, f"field {missing!r} is missing"))
            )
        outcomes = self.learner.progress.label_outcomes
        outcomes["tombstone"] += decoded.tombstones
        outcomes["unusable"] += len(rejected)
        self.learner.take_labels(stamps[usable], labels[usable])
        return rejected


def _stamps(events: Events, clock: float) -> Stamps:
    names = map(values.spelling, events.ids)
    ids = [xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) if name else NO_ID for name in names]
    return Stamps(np.array(ids, np.uint64), record_times(events.records, clock))
