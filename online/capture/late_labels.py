"""Puts each late label in its event's row of a captured table, by the join that `run` uses.

The join's `Matcher` takes arrivals: events, labels, and callers' reports of where a candidate was shown. It answers
with notes on what became of each event, which are listed in `learner/labels/rules.py`. It holds only numbers, so it
knows an event by its row, and a label by its index in a list here. Times are seconds since 1970.
"""

import math
import time
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from ...learner.labels import rules
from ...learner.labels.index import EARLY
from ...learner.labels.matcher import Matcher, arrivals
from ...learner.settings import JoinSettings
from ...model.arrays import Array
from ...model.data.values import id_hashes

_MOST_EARLY_LABELS = 100_000  # without an event, of which the latest are saved; it bounds the table's metadata
_ARRIVALS_AT_ONCE = 4096  # it trades memory against the fixed cost of a call to the matcher
_DEFAULT_LABEL_INDEX = 0
_NO_DIGEST = 0
_KEPT_NOTES = (rules.READY, rules.DEFAULTED, rules.DUPLICATE, rules.CORRECTED)


@dataclass(frozen=True)
class JoinedLabels:
    """The first four have a value for each event."""

    labels: pl.Series
    times: Array  # when a learner would have learned each
    duplicates: Array
    slots: Array  # the position that a caller has reported, 0 if it was not shown, or NaN
    early: list[tuple[Any, Any, float]]  # labels that a learner would still hold: the id, the label and the time


class LateLabels:
    """It takes events, labels and reports in the order of the stream."""

    def __init__(self, settings: JoinSettings) -> None:
        self._settings = settings
        self._matcher = Matcher(settings, math.nan if settings.default_label is None else _DEFAULT_LABEL_INDEX)
        self._label_texts = [settings.default_label]
        self._label_ids: list[str | None] = [None]  # of the event that each label is for
        self._event_times = array("d")
        self._newest_time = -math.inf
        self._queued: list[tuple[str | None, float, float, int, int]] = []  # the arguments of `_queue`
        self._notes = [np.zeros(0, rules.NOTE)]

    def add_event(self, event_id: str | None, at: float, label: str | None, digest: int) -> None:
        """Add the table's next row. It may carry a `label` itself, and the `digest` of its fields tells a duplicate."""
        if event_id or label:
            label_index = self._store_label(event_id, label) if label else math.nan
            self._queue(event_id, at, label_index, len(self._event_times), digest)
        self._event_times.append(at)

    def add_label(self, event_id: str, at: float, label: str) -> None:
        """Add a label that came at the time `at`, for the event with this id."""
        self._queue(event_id, at, self._store_label(event_id, label), rules.NO_EVENT, _NO_DIGEST)

    def add_report(self, event_id: str, at: float, slot: float) -> None:
        """Add a caller's report of the position in which it showed a chosen candidate."""
        self._queue(event_id, at, slot, rules.A_REPORT, _NO_DIGEST)

    def _store_label(self, event_id: str | None, label: str) -> int:
        """Keep a label's text, and return the index by which the matcher knows it."""
        self._label_ids.append(event_id)
        self._label_texts.append(label)
        return len(self._label_texts) - 1

    def _queue(self, event_id: str | None, at: float, label: float, row: int, digest: int) -> None:
        """Queue an arrival for the matcher. A label has `NO_EVENT` as its `row`, and a report `A_REPORT`."""
        self._queued.append((event_id, at, label, row, digest))
        self._newest_time = max(self._newest_time, at)
        if len(self._queued) >= _ARRIVALS_AT_ONCE:
            self._match_queued()

    def _match_queued(self) -> None:
        """Give the queued arrivals to the matcher, and keep its notes."""
        if not self._queued:
            return
        event_ids, times, labels, rows, digests = zip(*self._queued, strict=True)
        hashes = id_hashes(event_ids, lambda event_id: event_id)
        columns = {"id": hashes, "time": times, "label": labels, "event": rows, "digest": digests}
        self._keep_notes(self._matcher.add(arrivals(columns)).notes)
        self._queued = []

    def _keep_notes(self, notes: Array) -> None:
        """Keep the notes that give an event a label, or call it a duplicate."""
        self._notes.append(notes[np.isin(notes["what"], _KEPT_NOTES)])

    def _end_waits(self, watermark: float) -> Array:
        """End the waits that are over by `watermark`. Returns all notes that were kept since the last call."""
        more = True
        while more:
            notes, _, more = self._matcher.expire(watermark)
            self._keep_notes(notes)
        kept = np.concatenate(self._notes)
        self._notes = []
        return kept

    def joined(self, held_at: float) -> JoinedLabels:
        """Finish the join. The topics have unread records from the time `held_at` on, so no wait ends after it."""
        self._match_queued()
        settings = self._settings
        event_times = np.array(self._event_times)
        # Old records may be a replay that goes on. The time of day counts only if no wait has ended without it.
        some_wait_ended = event_times[0] + settings.label_wait <= self._newest_time
        now = self._newest_time if some_wait_ended else time.time()
        notes = self._end_waits(min(math.nextafter(now, math.inf), held_at))

        count = len(event_times)
        is_duplicate = notes["what"] == rules.DUPLICATE
        duplicates = np.zeros(count, bool)
        duplicates[notes["event"][is_duplicate]] = True

        labelled = _latest_of_each_event(notes[~is_duplicate])
        rows = labelled["event"]
        slots = np.full(count, np.nan)
        slots[rows] = labelled["slot"]
        label_indexes = np.full(count, np.nan)
        label_indexes[rows] = labelled["label"]
        learned_at = np.full(count, np.nan)
        if settings.corrections or settings.default_label is not None:  # every event then sits out its wait
            learned_at[rows] = event_times[rows] + settings.label_wait
        else:
            learned_at[rows] = np.maximum(labelled["time"], event_times[rows])
        return JoinedLabels(self._labels_at(label_indexes), learned_at, duplicates, slots, self._unused_labels())

    def _labels_at(self, indexes: Array) -> pl.Series:
        """The stored labels at `indexes`, as a table's column. NaN gives a null."""
        texts = pl.Series(self._label_texts, dtype=pl.String)
        return _as_numbers(texts.gather(pl.Series(indexes, nan_to_null=True).cast(pl.Int64)))

    def _unused_labels(self) -> list[tuple[Any, Any, float]]:
        """The id, text and time of each label whose event may still come, or still waits. It ends every wait."""
        without_event = self._matcher.index.in_order(EARLY)
        notes = self._end_waits(math.inf)
        of_waiting_events = notes[notes["what"] == rules.READY]
        unused = without_event[-_MOST_EARLY_LABELS:][["time", "label"]].tolist()
        unused += of_waiting_events[["time", "label"]].tolist()
        return [(self._label_ids[int(index)], self._label_texts[int(index)], at) for at, index in sorted(unused)]


def _latest_of_each_event(notes: Array) -> Array:
    """The last of each event's notes, so that a correction outranks the label before it."""
    _, from_the_end = np.unique(notes["event"][::-1], return_index=True)
    return notes[len(notes) - 1 - from_the_end]


def _as_numbers(labels: pl.Series) -> pl.Series:
    """The texts as integers or floats, if those spell every one the same again. Otherwise they stay texts."""
    for dtype in (pl.Int64, pl.Float64):
        numbers = labels.cast(dtype, strict=False)
        if numbers.cast(pl.String).equals(labels):
            return numbers
    return labels
