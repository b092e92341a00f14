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
from .corrections import as_corrections
from .health import JoinHealth
from .hold import Schedule
from .index import HELD, JOINED, WAITING, add_all
from .matcher import Matcher, arrivals, interleaved
from .shown import in_slots
from .stamps import Stamps, digests

log = logging.getLogger(__name__)
Labelled = tuple[LoggedPredictions, Sources]
Predict = Callable[[Rows], LoggedPredictions]  # for events that began to wait under another bootstrap's model
_RELEASED_AT_ONCE = 4096
_INDEXED = {"id", "time", "digest"}
_EVENT_OUTCOMES = {rules.DUPLICATE: "duplicate", rules.EXPIRED: "expired", rules.EVICTED: "evicted"}
_LABEL_OUTCOMES = {
    rules.JOINS: "joined",
    rules.DEFAULTED: "defaulted",
    rules.REPEATED: "duplicate",
    rules.CORRECTS: "corrected",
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


def _events_of(labels: LogRecords) -> Array:
    """For each record, the serial number of the learned event that is kept for it, or -1."""
    return labels.columns.get("event", np.full(len(labels.serials), -1))


@dataclass
class Joined:
    """What one call on the join has settled."""

    labelled: Labelled | None = None  # ready to be learned, in order
    serials: Array | None = None  # of those, which count the events as they came. None if all get a label
    outcomes: Counter[str] = field(default_factory=Counter)
    label_outcomes: Counter[str] = field(default_factory=Counter)
    times: tuple[Array, Array] | None = None  # of those: their events', and their labels' or NaN
    held: Array = field(default_factory=lambda: np.zeros(0, rules.NOTE))  # labels whose events sit out their wait
    corrections: Labelled | None = None  # to be learned too: they make up for the labels that these events had first
    unseen: Array | None = None  # the ids of events that are now known not to have been shown
    duplicates: Array | None = None  # bool, for each event that was added
    more: bool = False  # further waits are due to end


class LabelJoin:
    def __init__(
        self,
        settings: JoinSettings,
        origin: Origin,
        saved: Logs,
        free_bytes: Callable[[], int] | None,
        final_labels: bool = False,
    ) -> None:
        """`free_bytes` tells the room on the disk that the logs are written to, if they are.

        A learned event stays in its log until its wait ends, for a correction, unless there are only `final_labels`.
        """
        self._final_labels = final_labels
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
        self._restore_index()
        self._capacity = Capacity(settings.max_waiting, free_bytes, self._most_of_a_kind)
        self._health = JoinHealth(settings, origin.schema, self._default)
        self.counts = JoinCounts()  # its owner replaces them with those that it saves

    def _restore_index(self) -> None:
        kept = [np.zeros(0, np.int64)]
        for records in self._labels.scan():
            if len(records.serials):
                self._load(records, records.columns["kind"], self._labels_of(records))
                kept.append(_events_of(records))
        learned = np.sort(np.concatenate(kept))
        self._lost_after_learning = int((learned >= 0).sum())
        for records in self._events.scan():
            waits = learned.searchsorted(records.serials) == learned.searchsorted(records.serials, "right")
            columns, count = (
                {name: records.columns[name][waits] for name in _INDEXED & records.columns.keys()},
                waits.sum(),
            )
            own = LogRecords(records.origin, records.serials[waits], columns)
            self._load(own, np.full(count, WAITING, np.uint8), np.full(count, np.nan))
            self._lost_after_learning -= len(waits) - int(count)

    def _labels_of(self, records: LogRecords) -> Array:
        if records.origin == self._origin_text:
            return records.columns["label"]
        return carried_labels(records.columns["label"], Origin.from_text(records.origin).schema, self.origin.schema)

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

    @property
    def lost_events(self) -> int:
        """Those of them that were still to be learned."""
        return max(0, sum([*self._events.lost.values(), *self._held.lost.values()]) - self._lost_after_learning)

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

    def add_reports(self, stamps: Stamps, slots: Array, predict: Predict) -> Joined:
        """Where chosen candidates were really shown, or 0 for nowhere. It counts for those not yet learned."""
        reports = arrivals({"id": stamps.ids, "time": stamps.times, "label": slots, "serial": rules.A_REPORT})
        joined = self._settle(self._matcher.add(reports, self._labels.next_serial), predict)
        joined.label_outcomes["report"] = len(slots)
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
            labels, order = np.concatenate([*map(self._labels_of, pieces)]), places.argsort()
            joined.labelled = logged.replace(labels=labels)[order], sources[order]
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
        joined.unseen = notes["id"][what == rules.UNSEEN] if counts[rules.UNSEEN] else None
        joined.outcomes.update({name: counts[code] for code, name in _EVENT_OUTCOMES.items()})
        joined.label_outcomes.update({name: counts[code] for code, name in _LABEL_OUTCOMES.items()})
        leaving = serials[what <= rules.EVICTED]
        if counts[rules.REMEMBERED]:
            new = notes[what == rules.REMEMBERED]
            if self._final_labels:
                new["event"] = -1
            names = "id", "time", "label", "kind", "digest", "event", "delay"
            self._labels.append({name: new[name].copy() for name in names})
            joined.held, leaving = new[new["kind"] == HELD], np.setdiff1d(leaving, new["event"])
        if counts[rules.CORRECTS_LEARNED]:
            wanted = (what == rules.CORRECTS_LEARNED) & (notes["slot"] != 0)
            joined.corrections = self._corrections(notes[wanted], predict) if wanted.any() else None
            made = len(joined.corrections[0]) if joined.corrections else 0
            joined.label_outcomes.update(corrected=made, corrected_too_late=counts[rules.CORRECTS_LEARNED] - made)
        if counts[rules.FORGOTTEN]:
            forgotten = notes[what == rules.FORGOTTEN]
            if not self._final_labels:
                ended = self._labels.read(forgotten["serial"][forgotten["kind"] == JOINED])
                leaving = np.concatenate([leaving, *map(_events_of, ended)])
            self._labels.drop(forgotten["serial"])
        ready = np.flatnonzero(what <= rules.DEFAULTED)
        if (unseen := notes["slot"][ready] == 0).any():
            joined.label_outcomes["defaulted"] -= int((what[ready[unseen]] == rules.DEFAULTED).sum())
            joined.outcomes["not_shown"], ready = int(unseen.sum()), ready[~unseen]
        if len(ready):
            if found := self._fetch(self._events, serials[ready], predict):
                logged, sources, pieces, places = found
                own, order = notes[ready[np.sort(places)]], places.argsort()
                logged = in_slots(logged[order], own["slot"], self.origin.schema, predict)
                joined.labelled = logged.replace(labels=own["label"].copy()), sources[order]
                joined.times = np.concatenate([piece.columns["time"] for piece in pieces])[order], own["time"]
            if lost := len(ready) - (len(joined.labelled[0]) if joined.labelled else 0):
                log.error("%s waiting events were damaged on disk, and cannot be learned", f"{lost:,}")
                joined.outcomes["lost"] = lost
            elif joined.labelled:
                joined.serials = serials[ready] if math.isnan(self._default) else None
                self._health.note_ready(self.counts, what[ready] == rules.DEFAULTED, joined.labelled[0].predictions)
        self._events.drop(leaving[leaving >= 0])
        if counts[rules.JOINS] or counts[rules.STRAY]:
            self._health.note_labels(self.counts, notes[what == rules.JOINS], notes[what == rules.STRAY])
        self._health.judge(self.counts)
        return joined

    def _corrections(self, notes: Array, predict: Predict) -> Labelled | None:
        """Of those whose events are still in the log."""
        events = {
            label: event
            for records in self._labels.read(np.unique(notes["serial"]))
            for label, event in zip(records.serials.tolist(), _events_of(records).tolist(), strict=True)
        }
        wanted = np.array([events.get(serial, -1) for serial in notes["serial"].tolist()])
        serials = np.unique(wanted[wanted >= 0])
        if not (found := self._fetch(self._events, serials, predict)):
            return None
        logged, sources, _, places = found
        at_hand = np.isin(wanted, serials[places])
        rows = places.argsort()[np.sort(serials[places]).searchsorted(wanted[at_hand])]
        logged = in_slots(logged[rows], notes["slot"][at_hand], self.origin.schema, predict)
        relabelled = logged.replace(labels=notes["label"][at_hand])
        return as_corrections(relabelled, notes["earlier"][at_hand], self.origin.schema), sources[rows].corrections()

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
