"""Joins events with their late labels, by id.

The matcher pairs them in an index in memory, and says what it did in a journal of notes. The notes are carried out
on three logs, which go to the model directory: `events` has each event with its prediction, `labels` the rest of the
index, and `held` the labelled events that are not to be learned yet. A log's records go by serial numbers.

An origin names the bootstrap, or change of columns, that a model stems from, and has its schema. Logged records carry
theirs: under another origin their events are predicted again, by `predict`, and their labels' classes are renumbered.
`sources` are the events' partitions and offsets. The watermark is the record time before which no more records are
expected. A note's `slot` is the position in which a candidate was shown, and 0 if it was not.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...model.arrays import Array, nest, section
from ...model.data.reading import label_reader
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.logged import LoggedPredictions
from ...store.log import Log, LogRecords
from ...store.version import JoinCounts, Logs, Origin
from ..settings import JoinSettings
from ..sources import Sources
from . import rules
from .capacity import Capacity
from .carry_over import can_carry_labels, carried_labels, predicted_anew
from .corrections import as_corrections
from .health import JoinHealth
from .hold import Schedule
from .index import SETTLED, SHOWN, SUPERSEDED, WAITING
from .matcher import Journal, Matcher, arrivals
from .shown import in_slots
from .stamps import NO_ID, Stamps, digests

log = logging.getLogger(__name__)
Labelled = tuple[LoggedPredictions, Sources]
Predict = Callable[[Rows], LoggedPredictions]  # for events that began to wait under another bootstrap's model
_RELEASED_AT_ONCE = 4096  # held events, so that learning them holds up no prediction for long
_EVENT_OUTCOMES = {rules.DUPLICATE: "duplicate", rules.EXPIRED: "expired", rules.EVICTED: "evicted"}
_RECORDED = "id", "time", "label", "kind", "digest", "event"  # the columns of the log of labels


def default_label(schema: Schema, settings: JoinSettings) -> float | None:
    """The label that an event gets if its wait ends without one, as a number. None without --default-label."""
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
    """Compile the matcher's loops now, rather than while an event waits."""
    matcher = Matcher(JoinSettings(), math.nan)
    matcher.add(arrivals({"id": ()}))
    matcher.expire(0.0)


@dataclass
class Joined:
    """What one call on the join has settled."""

    labelled: Labelled | None = None  # ready to be learned, in order
    serials: Array | None = None  # of those, in the log of events. None with a default label, or if some were lost
    outcomes: Counter[str] = field(default_factory=Counter)
    label_outcomes: Counter[str] = field(default_factory=Counter)
    times: tuple[Array, Array] | None = None  # of the labelled: their events' times, and their labels' or NaN
    ids: Array | None = None  # of the labelled
    learnable_at: Array | None = None  # of the labelled: when each one's label came, or its wait or its hold ended
    held: Array = field(default_factory=lambda: np.zeros(0, rules.NOTE))  # labels whose events sit out their wait
    corrections: Labelled | None = None  # to be learned too: they make up for the labels that these events had first
    expired: LoggedPredictions | None = None  # events whose waits have ended without a label, if they are asked for
    unseen: Array | None = None  # the ids of events that are now known not to have been shown
    duplicates: Array | None = None  # bool, for each event that was added
    more: bool = False  # further waits are due to end
    has_news: bool = False  # the logs or the counts have changed


class _Fetched(NamedTuple):
    """Events that were read from a log, in the order in which they were asked for."""

    logged: LoggedPredictions
    sources: Sources
    places: Array  # of these among the serial numbers that were asked for
    pieces: list[LogRecords]  # as they lie in the log
    order: Array  # which puts the pieces' rows in the order of the others

    def column(self, name: str) -> Array:
        """One column of the log for these events, in the order of `logged`."""
        return np.concatenate([piece.columns[name] for piece in self.pieces])[self.order]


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

        An event stays in its log until its grace period ends, for a correction. With `final_labels` none will come,
        and the join will not be saved.
        """
        self._final_labels = final_labels
        self.origin = origin
        self._origin_text = origin.to_text()
        default = default_label(origin.schema, settings)
        self._default = math.nan if default is None else default
        self._wait_sat_out = settings.label_wait if settings.waits_are_sat_out else None
        self._logs = {name: Log(self._origin_text, saved.get(name)) for name in ("events", "labels", "held")}
        self._events, self._labels, self._held = self._logs.values()
        self._schedule = Schedule()
        for records in self._held.scan():
            self._schedule.add(records.serials, records.columns["due"])
        self._matcher = Matcher(settings, self._default)
        self._restore_index()
        self._capacity = Capacity(settings.max_waiting, free_bytes, self._matcher.most_of_a_kind)
        self._health = JoinHealth(settings, origin.schema, self._default)
        self.counts = JoinCounts()  # its owner replaces them with those that it saves
        self.gives_expired = False  # whether it reads the expired events back, for a stage that counts them
        self.shortest_lag = 0  # of the latest labels, in events that came after theirs. 0 with a default label
        self.guarded = False  # whether a guard rolls back what is learned while the join mislabels

    def _restore_index(self) -> None:
        """Rebuild the matcher's index from the logs.

        An event in the log of events waits, unless the log of labels says that it is settled.
        """
        settled = [np.zeros(0, np.int64)]
        labels = []
        obsolete = []
        for records in self._labels.scan():
            kinds = records.columns["kind"]
            saved = arrivals(records.columns | {"record": records.serials})
            is_event = kinds == SETTLED
            settled.append(saved["event"][is_event])
            if not self._can_carry(records.origin):
                self._labels.drop(records.serials)  # a model for other labels has taken over, while nothing waited
                obsolete.append(settled[-1])
                continue
            is_label = kinds != SHOWN
            saved["label"][is_label] = self.carried_labels(saved["label"][is_label], records.origin)
            self._matcher.restore(kinds[is_event], saved[is_event])
            labels.append((kinds[~is_event], saved[~is_event]))
        serials = np.sort(np.concatenate(settled))
        self._lost_after_learning = int((serials >= 0).sum())
        for records in self._events.scan():
            waits = serials.searchsorted(records.serials) == serials.searchsorted(records.serials, "right")
            waiting = arrivals(records.columns | {"event": records.serials})[waits]
            self._matcher.restore(np.full(len(waiting), WAITING, np.uint8), waiting)
            self._lost_after_learning -= len(waits) - len(waiting)
        for serials in obsolete:
            self._events.drop(serials[serials != rules.NO_EVENT])
        for kinds, saved in labels:
            self._matcher.restore(kinds, saved)

    def carried_labels(self, labels: Array, origin: str) -> Array:
        """Labels that were logged under `origin`, as this model's classes number them."""
        if origin == self._origin_text:
            return labels
        return carried_labels(labels, Origin.from_text(origin).schema, self.origin.schema)

    def _can_carry(self, origin: str) -> bool:
        """Whether labels that were logged under `origin` can be turned into this model's."""
        return origin == self._origin_text or can_carry_labels(Origin.from_text(origin).schema, self.origin.schema)

    def __len__(self) -> int:
        """How many events wait for a label or are held."""
        return self._matcher.waiting + len(self._schedule)

    @property
    def full(self) -> bool:
        return self._matcher.waiting >= self._capacity.events

    @property
    def over_cap(self) -> bool:
        """Whether the index has more entries of some kind, such as events or labels, than there is room for."""
        return self._matcher.most_of_a_kind > self._capacity.events

    @property
    def newest(self) -> float:
        """The time of the last event that began to wait."""
        index = self._matcher.index
        places = [index.queues["newest"][kind] for kind in (WAITING, SUPERSEDED) if index.size(kind)]
        return float(index.entries["time"][places].max(initial=-math.inf))

    @property
    def lost(self) -> dict[str, dict[str, int]]:
        """How many saved `events`, `labels` and `held` events could not be read, by segment."""
        return {name: kept.lost for name, kept in self._logs.items()}

    @property
    def lost_events(self) -> int:
        """How many of the saved events that could not be read were still to be learned."""
        return max(0, sum([*self._events.lost.values(), *self._held.lost.values()]) - self._lost_after_learning)

    def add(
        self,
        events: tuple[LoggedPredictions, Sources, Stamps] | None,
        labels: tuple[Stamps, Array] | None,
        predict: Predict,
    ) -> Joined:
        """Takes in events and labels that have come together. Every event has an id, or brings its label."""
        new_events = new_labels = arrivals({"id": ()})
        if events:
            logged, sources, stamps = events
            arrays = logged.state()
            labels_in_events = arrays.pop("labels")
            serials = self._events.next_serial + np.arange(len(stamps))
            keys = {"id": stamps.ids, "time": stamps.times, "digest": digests(logged, self.origin.schema)}
            self._events.append(keys | nest(events=arrays, sources=sources.state()))
            unlabelled = np.isnan(labels_in_events)
            self._health.sample.add(stamps.ids[unlabelled], stamps.times[unlabelled])
            new_events = arrivals(keys | {"label": labels_in_events, "event": serials})
        if labels:
            new_labels = arrivals({"id": labels[0].ids, "time": labels[0].times, "label": labels[1]})
        journal = self._matcher.add(np.concatenate([new_events, new_labels]), self._labels.next_serial)
        joined = self._settle(journal, predict)
        if joined.outcomes["duplicate"]:
            duplicates = journal.notes[journal.notes["what"] == rules.DUPLICATE]
            joined.duplicates = np.isin(new_events["event"], duplicates["event"])
        return joined

    def add_reports(self, stamps: Stamps, slots: Array, predict: Predict) -> Joined:
        """Take in reports of the positions in which chosen candidates were really shown, with 0 for nowhere.

        A report counts for a candidate that is not yet learned.
        """
        reports = arrivals({"id": stamps.ids, "time": stamps.times, "label": slots, "event": rules.A_REPORT})
        joined = self._settle(self._matcher.add(reports, self._labels.next_serial), predict)
        joined.label_outcomes["report"] = len(slots)
        return joined

    def hold(self, joined: Joined, due: Array) -> Joined:
        """Move the labelled events of `joined` to the log of held events, each until its time in `due`.

        Even those that are due now wait for `release`, so that the classes stay mixed.
        """
        if joined.labelled:
            logged, sources = joined.labelled
            first = self._held.next_serial
            events = nest(events=logged.replace(labels=None).state(), sources=sources.state())
            numbers = np.full(len(due), -1) if joined.serials is None else joined.serials
            self._held.append({"due": due, "label": logged.labels, "number": numbers} | events)
            self._schedule.add(np.arange(first, self._held.next_serial), due)
        return replace(joined, labelled=None)

    def release(self, watermark: float, predict: Predict) -> Joined:
        """Take a batch of the held events that are due by `watermark` out of their log, to be learned.

        Those that cannot be read back are counted as lost.
        """
        serials = self._schedule.take(watermark, _RELEASED_AT_ONCE)
        if not len(serials):
            return Joined()
        joined = Joined(more=len(serials) >= _RELEASED_AT_ONCE, has_news=True)
        joined.outcomes["lost"] = len(serials)
        if found := self._fetch(self._held, serials, predict):
            labels = np.concatenate(
                [self.carried_labels(piece.columns["label"], piece.origin) for piece in found.pieces]
            )
            joined.labelled = found.logged.replace(labels=labels[found.order]), found.sources
            joined.learnable_at = found.column("due")
            numbers = found.column("number")  # their serials in the log of events, or -1 if `hold` was given none
            joined.serials = numbers if numbers.min() >= 0 else None
            joined.outcomes["lost"] -= len(found.places)
        self._held.drop(serials)
        return joined

    def expire(self, watermark: float, predict: Predict) -> Joined:
        """End the waits that are over by `watermark`. Beyond the cap, the oldest entries go too."""
        self._capacity.grow(self._matcher.most_of_a_kind, self._events.record_bytes)
        return self._settle(self._matcher.expire(watermark, self._capacity.events, self._labels.next_serial), predict)

    def _settle(self, journal: Journal, predict: Predict) -> Joined:
        """Carry the matcher's journal out on the logs."""
        joined = Joined(label_outcomes=Counter(journal.label_outcomes), more=journal.more)
        notes = journal.notes
        joined.has_news = len(notes) > 0 or any(journal.label_outcomes.values())
        if not len(notes):
            return joined
        what = notes["what"].copy()
        counts = np.bincount(what, minlength=rules.NOTE_KINDS).tolist()
        joined.outcomes.update({name: counts[code] for code, name in _EVENT_OUTCOMES.items()})
        joined.outcomes["expired"] -= counts[rules.REVIVED]
        if counts[rules.UNSEEN]:
            joined.unseen = notes["id"][what == rules.UNSEEN]
        if counts[rules.EXPIRED] and self.gives_expired:
            expired = self._fetch(self._events, notes["event"][what == rules.EXPIRED], predict)
            joined.expired = expired.logged if expired else None
        if counts[rules.HELD]:
            joined.held = notes[what == rules.HELD]
        if counts[rules.FOUND] or counts[rules.CORRECTED] or counts[rules.STRAY]:
            found = notes[(what == rules.FOUND) | (what == rules.CORRECTED)]
            self._health.note_labels(self.counts, found, notes[what == rules.STRAY])
        if counts[rules.CORRECTED]:
            shown = notes[(what == rules.CORRECTED) & (notes["slot"] != 0)]
            joined.corrections = self._corrections(shown, predict)
            made = len(joined.corrections[0]) if joined.corrections else 0
            joined.label_outcomes.update(corrected=made, corrected_too_late=counts[rules.CORRECTED] - made)
        if counts[rules.READY] or counts[rules.DEFAULTED]:
            self._add_labelled(joined, notes[what <= rules.DEFAULTED], predict)
        self._update_logs(notes, what)
        self._health.judge(self.counts)
        if self.guarded and self.counts.mislabelling and counts[rules.DEFAULTED]:
            self._note_undone(int(notes["event"][what == rules.DEFAULTED].max()))
        return joined

    def _note_undone(self, newest: int) -> None:
        """The events up to the serial number `newest` have got default labels that the guard will take back."""
        first, last = self.counts.undone_events
        silence_began = newest - self.counts.silent_for + 1
        self.counts.undone_events = (first if first <= silence_began <= last + 1 else silence_began), newest

    def _add_labelled(self, joined: Joined, notes: Array, predict: Predict) -> None:
        """Gives `joined` the events of these notes, which are to be learned."""
        unseen = notes["slot"] == 0
        if unseen.any():
            joined.outcomes["not_shown"] = int(unseen.sum())
            notes = notes[~unseen]
        defaulted = notes["what"] == rules.DEFAULTED
        joined.label_outcomes["defaulted"] = int(defaulted.sum())
        serials = notes["event"].copy()
        if found := self._fetch(self._events, serials, predict):
            notes = notes[found.places]
            logged = in_slots(found.logged, notes["slot"], self.origin.schema, predict)
            joined.labelled = logged.replace(labels=notes["label"].copy()), found.sources
            joined.times = found.column("time"), notes["time"]
            joined.ids = notes["id"]
            joined.learnable_at = self._learnable_at(*joined.times)
        lost = len(serials) - (len(joined.labelled[0]) if joined.labelled else 0)
        if lost:
            log.error("%s waiting events were damaged on disk, and cannot be learned", f"{lost:,}")
            joined.outcomes["lost"] = lost
        elif joined.labelled:
            if math.isnan(self._default):
                joined.serials = serials
                self.shortest_lag = self._events.next_serial - int(serials.max())
            self._health.note_ready(self.counts, defaulted, joined.labelled[0].predictions)

    def _learnable_at(self, event_times: Array, label_times: Array) -> Array:
        """When in the stream each of these events may be learned, unless it is held back."""
        return label_times if self._wait_sat_out is None else event_times + self._wait_sat_out

    def _update_logs(self, notes: Array, what: Array) -> None:
        """Drops the events that are no longer needed, and keeps the log of labels as the index is."""
        leaves = (what == rules.DUPLICATE) | (what == rules.EVICTED)
        if self._final_labels:
            leaves |= (what <= rules.DEFAULTED) | ((what == rules.FORGOTTEN) & np.isnan(notes["label"]))
        else:
            # An event without an id has no entry, and so no grace period.
            leaves |= (what == rules.FORGOTTEN) | ((what == rules.READY) & (notes["id"] == NO_ID))
            recorded = notes[what == rules.RECORDED]
            self._labels.append({name: recorded[name].copy() for name in _RECORDED})
            self._labels.drop(notes["record"][what == rules.ERASED])
        serials = notes["event"][leaves]
        self._events.drop(serials[serials != rules.NO_EVENT])

    def _corrections(self, notes: Array, predict: Predict) -> Labelled | None:
        """The rows that teach the model these notes' corrected labels, for the events that are still in the log."""
        serials = np.unique(notes["event"][notes["event"] != rules.NO_EVENT])
        found = self._fetch(self._events, serials, predict)
        if not found:
            return None
        serials = serials[found.places]
        notes = notes[np.isin(notes["event"], serials)]
        rows = serials.searchsorted(notes["event"])  # an event may be corrected twice
        logged = in_slots(found.logged[rows], notes["slot"], self.origin.schema, predict)
        relabelled = logged.replace(labels=notes["label"].copy())
        corrections = as_corrections(relabelled, notes["earlier"], self.origin.schema)
        # Where the default label was rolled back, its difference alone would teach the model only the other outcome.
        first, last = self.counts.undone_events
        undone = (first <= notes["event"]) & (notes["event"] <= last)
        weights = np.where(undone, 0.0, corrections.weights)
        return corrections.replace(weights=weights), found.sources[rows].corrections()

    def _fetch(self, kept: Log, serials: Array, predict: Predict) -> _Fetched | None:
        """Reads the events with these serial numbers from a log. Damaged ones are left out; None if all are."""
        pieces = [records for records in kept.read(serials) if len(records.serials)]
        if not pieces:
            return None
        logged = LoggedPredictions.join([self._as_logged(records, predict) for records in pieces])
        sources = Sources.join([Sources(**section(records.columns, "sources")) for records in pieces])
        read = np.concatenate([records.serials for records in pieces])
        by_serial = serials.argsort()
        places = by_serial[serials[by_serial].searchsorted(read)]
        order = places.argsort()
        return _Fetched(logged[order], sources[order], places[order], pieces, order)

    def _as_logged(self, records: LogRecords, predict: Predict) -> LoggedPredictions:
        """The records' events without labels. Those that another snapshot's model had predicted are predicted again."""
        saved = LoggedPredictions(**section(records.columns, "events"), labels=np.full(len(records.serials), np.nan))
        if records.origin == self._origin_text:
            return saved
        origin = Origin.from_text(records.origin)
        if origin == self.origin:
            return saved
        return predicted_anew(saved, origin.schema, self.origin.schema, predict)

    def save(self) -> Logs:
        """The logs, for a version. That of held events is left out until there has been one."""
        return {name: kept.save() for name, kept in self._logs.items() if name != "held" or kept.next_serial}

    def note_written(self, saved: Logs, written: Logs) -> None:
        """What `save` gave is now on disk as `written`, so memory can let it go."""
        for name in saved:
            self._logs[name].note_written(saved[name], written[name])
