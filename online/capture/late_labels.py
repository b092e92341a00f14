"""Puts each late label in its event's row, by the join that `run` uses."""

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

_MOST_EARLY_LABELS = 100_000
_AT_ONCE = 4096


@dataclass(frozen=True)
class JoinedLabels:
    """The first four have a value for each event."""

    labels: pl.Series
    times: Array  # when a learner would have learned each
    duplicates: Array
    slots: Array  # the position that a caller has reported, 0 if it was not shown, or NaN
    early: list[tuple[Any, Any, float]]  # labels that a learner would still hold: the id, the label and the time


class LateLabels:
    """It takes events and labels in the order of the stream. The matcher knows a label by its number here."""

    def __init__(self, settings: JoinSettings) -> None:
        self._settings, self._texts = settings, [settings.default_label]
        self._matcher = Matcher(settings, math.nan if settings.default_label is None else 0)
        self._ids: list[str | None] = [None]  # of each label
        self._new: list[tuple[str | None, float, float, int, int]] = []
        self._event_times, self._journal = array("d"), [np.zeros(0, rules.NOTE)]
        self._newest = -math.inf

    def add_event(self, name: str | None, at: float, own_label: str | None, digest: int) -> None:
        if name or own_label:
            label = self._number(name, own_label) if own_label else math.nan
            self._add(name, at, label, len(self._event_times), digest)
        self._event_times.append(at)

    def add_label(self, name: str, at: float, label: str) -> None:
        self._add(name, at, self._number(name, label), rules.NO_EVENT, 0)

    def add_report(self, name: str, at: float, slot: float) -> None:
        self._add(name, at, slot, rules.A_REPORT, 0)

    def _number(self, name: str | None, label: str) -> float:
        self._ids.append(name)
        self._texts.append(label)
        return len(self._texts) - 1

    def _add(self, name: str | None, at: float, label: float, serial: int, digest: int) -> None:
        self._new.append((name, at, label, serial, digest))
        self._newest = max(self._newest, at)
        if len(self._new) >= _AT_ONCE:
            self._match()

    def _match(self) -> None:
        if self._new:
            names, *others = zip(*self._new, strict=True)
            columns = dict(zip(("time", "label", "event", "digest"), others, strict=True))
            self._keep(self._matcher.add(arrivals(columns | {"id": id_hashes(names, lambda name: name)})).notes)
            self._new = []

    def _keep(self, notes: Array) -> None:
        self._journal.append(notes[(notes["what"] <= rules.DUPLICATE) | (notes["what"] == rules.CORRECTED)])

    def _expire(self, watermark: float) -> Array:
        """Returns the notes on events since the last call."""
        more = True
        while more:
            notes, _, more = self._matcher.expire(watermark)
            self._keep(notes)
        notes, self._journal = np.concatenate(self._journal), []
        return notes

    def joined(self, held_at: float) -> JoinedLabels:
        """The topics have unread records from `held_at` on, so no wait ends after that time."""
        self._match()
        settings = self._settings
        events = np.array(self._event_times)
        # Old records may be a replay that goes on. The time of day counts only if no wait has ended without it.
        reached = self._newest if events[0] + settings.label_wait <= self._newest else time.time()
        notes = self._expire(min(math.nextafter(reached, math.inf), held_at))
        duplicates = np.zeros(len(events), bool)
        duplicates[notes["event"][notes["what"] == rules.DUPLICATE]] = True
        ready = _latest_of_each_event(notes[notes["what"] != rules.DUPLICATE])
        rows = ready["event"]
        numbers, times, slots = np.full((3, len(events)), np.nan)
        slots[rows] = ready["slot"]
        numbers[rows] = ready["label"]
        if settings.corrections or settings.default_label is not None:
            times[rows] = events[rows] + settings.label_wait
        else:
            times[rows] = np.maximum(ready["time"], events[rows])
        labels = pl.Series(self._texts, dtype=pl.String).gather(pl.Series(numbers, nan_to_null=True).cast(pl.Int64))
        return JoinedLabels(_as_numbers(labels), times, duplicates, slots, self._unused_labels())

    def _unused_labels(self) -> list[tuple[Any, Any, float]]:
        """Those whose events may still come, and those of the events that still wait. It ends every wait."""
        without_event = self._matcher.index.in_order(EARLY)
        notes = self._expire(math.inf)
        pairs = [
            (at, int(number))
            for labels in (without_event[-_MOST_EARLY_LABELS:], notes[notes["what"] == rules.READY])
            for at, number in labels[["time", "label"]].tolist()
        ]
        return [(self._ids[number], self._texts[number], at) for at, number in sorted(pairs)]


def _latest_of_each_event(notes: Array) -> Array:
    _, from_the_end = np.unique(notes["event"][::-1], return_index=True)
    return notes[len(notes) - 1 - from_the_end]


def _as_numbers(labels: pl.Series) -> pl.Series:
    for dtype in (pl.Int64, pl.Float64):
        if (numbers := labels.cast(dtype, strict=False)).cast(pl.String).equals(labels):
            return numbers
    return labels
