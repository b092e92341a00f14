"""Decides which label belongs to which event. `run`, `backtest` and `capture` all pair their records here.

An arrival is an event, a label, or a report of where a chosen candidate was shown. Each call returns a journal, whose
notes tell the caller what to learn and what to log. The watermark is the record time before which no more records are
expected.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...model.arrays import Array
from ..settings import JoinSettings
from . import rules
from .index import EARLY, SETTLED, SHOWN, SUPERSEDED, UNMATCHED, WAITING, Index
from .pairing import Window

MOST_KEPT = 2_000_000  # events in their grace period, unless --max-waiting is given; 140 MB, and as much for labels
_EXPIRY_STEP = 4096  # waits, so that learning their events holds up no prediction for long
_ABSENT = {"id": 0, "time": 0, "label": np.nan, "event": rules.NO_EVENT, "record": 0, "digest": 0}


def arrivals(columns: Mapping[str, Any]) -> Array:
    """An array of `rules.ARRIVAL`, from columns named as its fields. Without the column `event` they are labels."""
    found = np.empty(len(columns["id"]), rules.ARRIVAL)
    for name, absent in _ABSENT.items():
        found[name] = columns.get(name, absent)
    return found


class Journal(NamedTuple):
    """What one call has done."""

    notes: Array  # of `rules.NOTE`
    label_outcomes: dict[str, int]  # but for those that the notes tell of: default labels, and corrections to learn
    more: bool = False  # further waits are due to end


class Matcher:
    """It knows an event by its serial number alone. Entries for the log of labels are numbered from `next_record`."""

    def __init__(self, settings: JoinSettings, default: float) -> None:
        """`default` is the default label, or NaN."""
        self.index = Index.empty()
        self._settings = settings
        self._default = float(default)
        self._window = Window(float(settings.label_wait), float(settings.lateness))

    @property
    def waiting(self) -> int:
        return self.index.size(WAITING) + self.index.size(SUPERSEDED)

    @property
    def most_of_a_kind(self) -> int:
        """The largest of the counts that `expire` holds to its cap."""
        return max(self.waiting, *map(self.index.size, (EARLY, SETTLED, UNMATCHED, SHOWN)))

    def restore(self, kinds: Array, saved: Array) -> None:
        """Put saved arrivals back in the index, as entries of these `kinds`. Events must come before labels."""
        self.index.make_room(len(saved))
        rules.restore(self.index, self._window, kinds, saved)

    def add(self, arrivals: Array, next_record: int = 0) -> Journal:
        """Take in a batch of arrivals, and pair those that belong together."""
        self.index.make_room(2 * len(arrivals))  # an event may bring a label
        step = self._step(len(arrivals), next_record)
        rules.arrive(self.index, step, arrivals, np.zeros(len(arrivals), np.int64))
        return _journal(step)

    def expire(self, watermark: float, cap: int = sys.maxsize, next_record: int = 0) -> Journal:
        """End up to some thousand waits that are over by `watermark`. The journal says if more are due."""
        step = self._step(_EXPIRY_STEP, next_record)
        return _journal(step, rules.expire(self.index, step, float(watermark), cap, _EXPIRY_STEP))

    def _step(self, records: int, next_record: int) -> rules.Step:
        """The settings for one call of the rules, with an empty journal that has room for so many `records`."""
        settings = self._settings
        counts = np.zeros(1, rules.COUNTS)
        counts["next_record"] = next_record
        return rules.Step(
            self._window,
            settings.grace_seconds,
            self._default,
            settings.corrections,
            settings.max_waiting or MOST_KEPT,
            np.empty(rules.NOTES_PER_RECORD * records, rules.NOTE),
            counts,
        )


def _journal(step: rules.Step, more: bool = False) -> Journal:
    """The notes and the counts that the rules have written into `step`."""
    notes, _, *outcomes = step.counts[0].item()
    return Journal(step.notes[:notes], dict(zip(rules.LABEL_OUTCOMES, outcomes, strict=True)), more)
