"""Joins events with their late labels, by id. An index is in memory, and the events themselves are in a log."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ...model.arrays import Array, nest, section, without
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
from .hold import Schedule
from .index import HELD, WAITING, add_all
from .matcher import Matcher, arrivals, interleaved
from .stamps import Stamps, digests

log = logging.getLogger(__name__)
Labelled = tuple[LoggedPredictions, Sources]
Predict = Callable[[Rows], LoggedPredictions]  # for events that began to wait under another bootstrap's model
_RELEASED_AT_ONCE = 4096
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
    times: tuple[Array, Array] | None = None  # of those: their events', and their labels' or NaN
    held: Array = field(default_factory=lambda: np.zeros(0, rules.NOTE))  # labels whose events sit out their wait
    duplicates: Array | None = None  # bool, for each event that was added
    more: bool = False  # further waits are due to end


class LabelJoin:
    def __init__(
        self, settings: JoinSettings, origin: Origin, saved: Logs, free_bytes: Callable[[], int] | None
    ) -> None:
        """`free_bytes` tells the room on the disk that the logs are written to, if they are."""
        self._settings, self.origin, self._origin_text = settings, origin, origin.to_text()
        default = default_label(origin.schema, settings)
        self._default = math.nan if default is None else default
        self._logs = {name: Log(self._origin_text, saved.get(name)) for name in ("events", "labels", "held")}
        self._events, self._labels, self._held = self._logs.values()
        self._schedule = Schedule()
        for records in self._held.scan():
            self._schedule.add(records.serials, records.columns["due"])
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
        return self._index.size(WAITING) + len(self._schedule)

    @property
    def full(self) -> bool:
        return self._index.size(WAITING) >= self._capacity.events

    @property
    def over_cap(self) -> bool:
        return self._most_of_a_kind > self._capacity.events

    @property
    def _most_of_a_kind(self) -> int:
        return int(self._index.orders["size"].max())

    @property
    def newest(self) -> float:
        """The time of the last event that began to wait."""
        newest = self._index.orders["newest"][WAITING]
        return float(self._index.entries["time"][newest]) if self._index.size(WAITING) else -math.inf

    @property
    def lost(self) -> dict[str, dict[str, int]]:
        """How many saved `events`, `labels` and `held` events could not be read, by segment."""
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
        joined = self._settle(notes := self._matcher.add(interleaved(*came), self._labels.next_serial), predict)
        if joined.outcomes["duplicate"]:
            joined.duplicates = np.isin(came[0]["serial"], notes["serial"][notes["what"] == rules.DUPLICATE])
        return joined

    def hold(self, joined: Joined, due: Array) -> Joined:
        """Keep its labelled events for `release`, also those that are `due` now, so that the classes stay mixed."""
        if joined.labelled:
            (logged, sources), first = joined.labelled, self._held.next_serial
            events = nest(events=without(logged.state(), "labels"), sources=sources.state())
            numbers = np.full(len(due), -1) if joined.serials is None else joined.serials
            self._held.append({"due": due, "label": logged.labels, "number": numbers} | events)
            self._schedule.add(np.arange(first, self._held.next_serial), due)
        return replace(joined, labelled=None)

    def release(self, watermark: float, predict: Predict) -> Joined:
        """The held events that are due."""
        if not len(serials := self._schedule.take(watermark, _RELEASED_AT_ONCE)):
            return Joined()
        joined = Joined(more=len(serials) >= _RELEASED_AT_ONCE)
        if found := self._fetch(self._held, serials, predict):
            logged, sources, pieces, places = found
            labels = (
                carried_labels(own.columns["label"], Origin.from_text(own.origin).schema, self.origin.schema)
                if own.origin != self._origin_text
                else own.columns["label"]
                for own in pieces
            )
            order = places.argsort()
            joined.labelled = logged.replace(labels=np.concatenate(list(labels)))[order], sources[order]
            numbers = np.concatenate([own.columns["number"] for own in pieces])[order]
            joined.serials = numbers if numbers.min() >= 0 else None
        joined.outcomes["lost"] = len(serials) - (len(found[0]) if found else 0)
        self._held.drop(serials)
        return joined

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
            joined.held = notes[new[notes["kind"][new] == HELD]]
        if counts[rules.FORGOTTEN]:
            self._labels.drop(serials[what == rules.FORGOTTEN])
        if len(ready := np.flatnonzero(what <= rules.DEFAULTED)):
            if found := self._fetch(self._events, serials[ready], predict):
                logged, sources, pieces, places = found
                own, order = notes[ready[np.sort(places)]], places.argsort()
                joined.labelled = logged[order].replace(labels=own["label"].copy()), sources[order]
                joined.times = np.concatenate([piece.columns["time"] for piece in pieces])[order], own["time"]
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

    def _fetch(
        self, kept: Log, serials: Array, predict: Predict
    ) -> tuple[LoggedPredictions, Sources, list[LogRecords], Array] | None:
        """Those that are whole, as they lie in the log. Last come their records, and their places among `serials`."""
        if not (pieces := [records for records in kept.read(serials) if len(records.serials)]):
            return None
        logged = LoggedPredictions.join([self._forecast(records, predict) for records in pieces])
        sources = Sources.join([Sources(**section(records.columns, "sources")) for records in pieces])
        by_serial = serials.argsort()
        places = by_serial[serials[by_serial].searchsorted(np.concatenate([records.serials for records in pieces]))]
        return logged, sources, pieces, places

    def _forecast(self, records: LogRecords, predict: Predict) -> LoggedPredictions:
        saved = LoggedPredictions(**section(records.columns, "events"), labels=np.full(len(records.serials), np.nan))
        if records.origin == self._origin_text or (origin := Origin.from_text(records.origin)) == self.origin:
            return saved
        return predict(carried_over(saved, origin.schema, self.origin.schema))

    def save(self) -> Logs:
        return {name: own.save() for name, own in self._logs.items() if name != "held" or own.next_serial}

    def note_written(self, saved: Logs, written: Logs) -> None:
        for name, own in saved.items():
            self._logs[name].note_written(own, written[name])
