"""Decides which label belongs to which event. `run`, `backtest` and `capture` all pair their records here."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...model.arrays import Array
from ..settings import JoinSettings
from . import rules
from .index import ARRIVAL, Index

_PAST_IDS = 2**20
_EXPIRY_STEP = 4096
_ABSENT = {"id": 0, "time": 0, "label": np.nan, "serial": rules.A_LABEL, "digest": 0, "delay": -np.inf}


def arrivals(columns: Mapping[str, Any]) -> Array:
    """From columns that are named as the fields of `ARRIVAL`. Without serial numbers they are labels."""
    found = np.empty(len(columns["id"]), ARRIVAL)
    for name, absent in _ABSENT.items():
        found[name] = columns.get(name, absent)
    return found


def interleaved(events: Array, labels: Array) -> Array:
    """In order of time, but that each kind keeps its own order. At the same time, the event is first."""
    if not (len(events) and len(labels)):
        return events if len(events) else labels
    times = np.concatenate([np.maximum.accumulate(own["time"]) for own in (events, labels)])
    return np.concatenate([events, labels])[times.argsort(kind="stable")]


class Matcher:
    """It knows an event by its serial number alone. Each call returns a journal of `rules.NOTE`."""

    def __init__(self, settings: JoinSettings, default: float) -> None:
        """`default` is the default label, or NaN."""
        self.index = Index.empty()
        self._rules = settings.label_wait, settings.lateness, default, settings.corrections
        self._past_ids = np.zeros(_PAST_IDS, np.uint32)

    def add(self, arrivals: Array, next_serial: int = 0) -> Array:
        """Entries that are not waiting events get the serial numbers from `next_serial` on."""
        rules.arrive(self.index, step := self._start(len(arrivals), next_serial), arrivals)
        return step.notes[: step.counts[0]]

    def expire(self, watermark: float, cap: int = sys.maxsize, next_serial: int = 0) -> tuple[Array, bool]:
        """No record before `watermark` is still to come. It ends some thousand waits, and says if more are due."""
        step = self._start(_EXPIRY_STEP, next_serial)
        more = rules.expire(self.index, step, watermark - step.wait, cap, _EXPIRY_STEP)
        return step.notes[: step.counts[0]], more

    def _start(self, records: int, next_serial: int) -> rules.Step:
        self.index.make_room(2 * records)
        notes = np.empty(rules.NOTES_PER_RECORD * records, rules.NOTE)
        return rules.Step(*self._rules, self._past_ids, notes, np.array([0, next_serial]))
