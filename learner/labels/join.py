"""Joins events with their late labels, by id. An index is in memory, and the events themselves are in a log."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ...model.arrays import Array, nest, section
from ...model.data.reading import label_reader
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.model import LoggedPredictions
from ...store.log import Log, LogRecords
from ...store.version import JoinCounts, Logs, Origin
from ..settings import JoinSettings
from ..sources import Sources
from . import rules
from .capacity import Capacity
from .carry_over import carried_labels, carried_over
from .health import JoinHealth
from .index import WAITING, add_all
from .matcher import Matcher, arrivals, interleaved
from .stamps import Stamps, digests

log = logging.getLogger(__name__)
Labelled = tuple[LoggedPredictions, Sources]
Predict = Callable[[Rows], LoggedPredictions]  # for events that began to wait under another bootstrap's model
_EVENT_OUTCOMES = {rules.DUPLICATE: "duplicate", rules.EXPIRED: "expired", rules.EVICTED: "evicted"}
_LABEL_OUTCOMES = {
    rules.JOINS: "joined",
    rules.DEFAULTED: "defaulted",
    rules.REPEATED: "duplicate",
    rules.CORRECTS: "corrected",
    rules.CORRECTS_TOO_LATE: "corrected_too_late",
    rules.UNMATCHED: "unmatched",
}


def default_label(schema: Schema, settings: JoinSettings) -> float | None:
    if settings.default_label is None:
        return None
    try:
        label = label_reader(schema)(settings.default_label)
    except ValueError as error:
        raise DeepGBMError(f"--default-label {error}") from None
    if math.isnan(label):
        raise DeepGBMError(f"--default-label {settings.default_label!r} stands for a missing label in this model")
    return label


def compile_rules() -> None:
    """Now, rather than while an event waits."""
    matcher = Matcher(JoinSettings(), math.nan)
    matcher.add(arrivals({"id": ()}))
    matcher.expire(0.0)


@dataclass
class Joined:
    """What one call on the join has settled."""

    labelled: Labelled | None = None  # ready to be learned, in order
    serials: Array | None = None  # of those, which count the events as they came. None if all get a label
    outcomes: Counter[str] = field(default_factory=Counter)
    label_outcomes: Counter[str] = field(default_factory=Counter)
    more: bool = False  # further waits are due to end


class LabelJoin:
    def __init__(
        self, settings: JoinSettings, origin: Origin, saved: Logs, free_bytes: Callable[[], int] | None
    ) -> None:
        """`free_bytes` tells the room on the disk that the logs are written to, if they are."""
        self._settings, self.origin, self._origin_text = settings, origin, origin.to_text()
        default = default_label(origin.schema, settings)
        self._default = math.nan if default is None else default
        self._logs = {name: Log(self._origin_text, saved.get(name)) for name in ("events", "labels")}
        self._events, self._labels = self._logs.values()
        self._matcher = Matcher(settings, self._default)
        self._index = self._matcher.index
        for records in self._events.scan():
            count = len(records.serials)
            self._load(records, np.full(count, WAITING, np.uint8), np.full(count, np.nan))
        for records in self._labels.scan():
            if len(records.serials):
                labels = carried_labels(
                    records.columns["label"], Origin.from_text(records.origin).schema, origin.schema
                )
                self._load(records, records.columns["kind"], labels)
        self._capacity = Capacity(settings.max_waiting, free_bytes, self._most_of_a_kind)
        self._health = JoinHealth(settings, origin.schema, self._default)
        self.counts = JoinCounts()  # its owner replaces them with those that it saves
        self._told_of_corrections = False

    def _load(self, records: LogRecords, kinds: Array, labels: Array) -> None:
        self._index.make_room(len(kinds))
        add_all(self._index, kinds, arrivals(records.columns | {"label": labels, "serial": records.serials}))

    def __len__(self) -> int:
        return self._index.size(WAITING)

    @property
    def full(self) -> bool:
        return len(self) >= self._capacity.events

    @property
    def over_cap(self) -> bool:
        return self._most_of_a_kind > self._capacity.events

    @property
    def _most_of_a_kind(self) -> int:
        return int(self._index.orders["size"].max())

    @property
    def newest(self) -> float:
        """The time of the last event that began to wait."""
        return float(self._index.entries["time"][self._index.orders["newest"][WAITING]]) if len(self) else -math.inf

    @property
    def lost(self) -> dict[str, dict[str, int]]:
        """How many saved `events` and `labels` could not be read, by segment."""
        return {name: own.lost for name, own in self._logs.items()}

    def add(
        self,
        events: tuple[LoggedPredictions, Sources, Stamps] | None,
        labels: tuple[Stamps, Array] | None,
        predict: Predict,
    ) -> Joined:
        """Records that have come together. Every event has an id or a label of its own."""
        came = [arrivals({"id": ()})] * 2
        if events:
            logged, sources, stamps = events
            arrays, serials = logged.state(), self._events.next_serial + np.arange(len(stamps))
            own_labels = arrays.pop("labels")
            keys = {"id": stamps.ids, "time": stamps.times, "digest": digests(logged, self.origin.schema)}
            self._events.append(keys | nest(events=arrays, sources=sources.state()))
            unlabelled = np.isnan(own_labels)
            self._health.sample.add(stamps.ids[unlabelled], stamps.times[unlabelled])
            came[0] = arrivals(keys | {"label": own_labels, "serial": serials})
        if labels:
            came[1] = arrivals({"id": labels[0].ids, "time": labels[0].times, "label": labels[1]})
        return self._settle(self._matcher.add(interleaved(*came), self._labels.next_serial), predict)

    def expire(self, watermark: float, predict: Predict) -> Joined:
        """No record before `watermark` is still to come. Beyond the cap, the oldest entries go too."""
        self._capacity.grow(self._most_of_a_kind, self._events.record_bytes)
        notes, more = self._matcher.expire(watermark, self._capacity.events, self._labels.next_serial)
        return replace(self._settle(notes, predict), more=more)

    def _settle(self, notes: Array, predict: Predict) -> Joined:
        """Carry the matcher's journal out on the logs."""
        joined = Joined()
        if not len(notes):
            return joined
        what, serials = notes["what"].copy(), notes["serial"].copy()
        counts = np.bincount(what, minlength=rules.FORGOTTEN + 1).tolist()
        joined.outcomes.update({name: counts[code] for code, name in _EVENT_OUTCOMES.items()})
        joined.label_outcomes.update({name: counts[code] for code, name in _LABEL_OUTCOMES.items()})
        if counts[rules.REMEMBERED]:
            new = np.flatnonzero(what == rules.REMEMBERED)
            self._labels.append({name: notes[name][new] for name in ("id", "time", "label", "kind", "digest")})
        if counts[rules.FORGOTTEN]:
            self._labels.drop(serials[what == rules.FORGOTTEN])
        if len(ready := np.flatnonzero(what <= rules.DEFAULTED)):
            joined.labelled = self._fetch(serials[ready], notes["label"][ready], predict)
            if lost := len(ready) - (len(joined.labelled[0]) if joined.labelled else 0):
                log.error("%s waiting events were damaged on disk, and cannot be learned", f"{lost:,}")
                joined.outcomes["lost"] = lost
            elif joined.labelled:
                joined.serials = serials[ready] if math.isnan(self._default) else None
                self._health.note_ready(self.counts, what[ready] == rules.DEFAULTED, joined.labelled[0].predictions)
        self._events.drop(serials[what <= rules.EVICTED])
        if counts[rules.JOINS] or counts[rules.STRAY]:
            self._health.note_labels(self.counts, notes[what == rules.JOINS], notes[what == rules.STRAY])
        self._health.judge(self.counts)
        if counts[rules.CORRECTS_TOO_LATE] and not self._told_of_corrections:
            log.warning("a label corrects an event that is already learned; --corrections waits for such labels")
            self._told_of_corrections = True
        return joined

    def _fetch(self, serials: Array, labels: Array, predict: Predict) -> Labelled | None:
        pieces = [records for records in self._events.read(serials) if len(records.serials)]
        if not pieces:
            return None
        logged = LoggedPredictions.join([self._forecast(records, predict) for records in pieces])
        sources = Sources.join([Sources(**section(records.columns, "sources")) for records in pieces])
        by_serial = serials.argsort()
        places = by_serial[serials[by_serial].searchsorted(np.concatenate([records.serials for records in pieces]))]
        order = places.argsort()
        return logged[order].replace(labels=labels[places[order]]), sources[order]

    def _forecast(self, records: LogRecords, predict: Predict) -> LoggedPredictions:
        saved = LoggedPredictions(**section(records.columns, "events"), labels=np.full(len(records.serials), np.nan))
        if records.origin == self._origin_text or (origin := Origin.from_text(records.origin)) == self.origin:
            return saved
        return predict(carried_over(saved, origin.schema, self.origin.schema))

    def save(self) -> Logs:
        return {name: own.save() for name, own in self._logs.items()}

    def note_written(self, saved: Logs, written: Logs) -> None:
        for name, own in self._logs.items():
            own.note_written(saved[name], written[name])
