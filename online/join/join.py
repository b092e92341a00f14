"""Joins events with their late labels, by id.

A pair joins if its two record times are within the wait of each other. The watermark only says when to stop
waiting, so the pairs do not depend on how fast, or in which batches, the records come.

With a default label, a joined event also sits out its wait. Clicks would otherwise be learned long before
the impressions that got none, and a model would see nothing but clicks at its start.
"""

import math
from collections import OrderedDict
from typing import Any

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.data.schema import Schema
from ...model.data.values import LabelReader
from ...model.errors import DeepGBMError
from ...model.model import Forecast
from ...model.store.version import Progress
from ..records import Sources
from ..settings import JoinSettings
from .stamps import NO_ID, Stamps

Labelled = tuple[Forecast, Sources]


def default_label(schema: Schema, settings: JoinSettings) -> float | None:
    try:
        label = LabelReader(schema.classes)(settings.default_label)
    except ValueError as error:
        raise DeepGBMError(f"--default-label {error}") from None
    return None if math.isnan(label) else label


class _Shelf:
    """Waiting events, each in a row of arrays that is used again when the event leaves."""

    def __init__(self) -> None:
        self._rows: Labelled | None = None
        self._free: list[int] = []

    def put(self, forecast: Forecast, sources: Sources) -> list[int]:
        self._rows = self._rows or (forecast[np.arange(0)], sources[np.arange(0)])
        if (missing := len(forecast) - len(self._free)) > 0:
            size = len(self._rows[0])
            self._rows = self._rows[0].with_room(size + missing), self._rows[1].with_room(size + missing)
            self._free += range(size, len(self._rows[0]))
        places = self._free[len(self._free) - len(forecast) :]
        del self._free[len(self._free) - len(forecast) :]
        index = np.array(places, np.int64)
        self._rows[0][index], self._rows[1][index] = forecast, sources
        return places

    def look(self, places: list[int]) -> Labelled:
        assert self._rows
        index = np.array(places, np.int64)
        return self._rows[0][index], self._rows[1][index]

    @property
    def labels(self) -> Array:
        assert self._rows
        return self._rows[0].labels

    def free(self, place: int) -> None:
        self._free.append(place)


class LabelJoin:
    """Each method takes records in; `drain` hands over the events that have got their labels."""

    def __init__(self, settings: JoinSettings, default: float | None, progress: Progress, state: State) -> None:
        self.settings = settings
        self._wait, self._cap, self._default = settings.label_wait, settings.max_waiting, default
        self._outcomes, self._label_outcomes = progress.outcomes, progress.label_outcomes
        self._shelf = _Shelf()
        self._waiting: OrderedDict[int, tuple[float, int]] = OrderedDict()  # id -> time, place on the shelf
        self._early = _entries(section(state, "early"))  # id -> time, label
        self._joined = _entries(section(state, "joined"))  # id -> the event's time, its label
        self._ready: list[tuple[int, float]] = []
        if stamps := section(state, "stamps"):
            places = self._shelf.put(Forecast(**section(state, "events")), Sources(**section(state, "sources")))
            self._waiting = _entries(stamps | {"values": np.array(places)})

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def full(self) -> bool:
        return len(self._waiting) >= self._cap

    @property
    def newest(self) -> float:
        """The time of the last event that began to wait."""
        return next(reversed(self._waiting.values()))[0] if self._waiting else -math.inf

    def add_events(self, forecast: Forecast, sources: Sources, stamps: Stamps) -> None:
        """Every event has an id or a label of its own."""
        places, wait = self._shelf.put(forecast, sources), self._wait
        columns = stamps.ids.tolist(), stamps.times.tolist(), forecast.labels.tolist(), places
        for key, time, own_label, place in zip(*columns, strict=True):
            if key == NO_ID:
                self._ready.append((place, own_label))
                continue
            if (twin := self._waiting.get(key) or self._joined.get(key)) and abs(time - twin[0]) <= wait:
                self._drop(place, "duplicate")
                continue
            if key in self._waiting:
                self._end_wait(self._waiting.pop(key)[1])
            if own_label == own_label:
                self._ready.append((place, own_label))
                self._remember(key, time, own_label)
            elif (early := self._early.get(key)) and abs(time - early[0]) <= wait:
                del self._early[key]
                self._waiting[key] = time, place
                self._join(key, early[1])
            else:
                self._waiting[key] = time, place

    def add_labels(self, stamps: Stamps, labels: Array) -> None:
        wait, outcomes = self._wait, self._label_outcomes
        for key, time, label in zip(stamps.ids.tolist(), stamps.times.tolist(), labels.tolist(), strict=True):
            if (event := self._waiting.get(key)) and abs(time - event[0]) <= wait:
                if math.isnan(self._shelf.labels[event[1]]):
                    self._join(key, label)
                else:
                    outcomes["duplicate"] += 1
            elif (twin := self._early.get(key) or self._joined.get(key)) and abs(time - twin[0]) <= wait:
                outcomes["duplicate"] += 1
                if self._early.pop(key, None):  # the repeat may be in time for an event that the first is not
                    self._early[key] = max(time, twin[0]), twin[1]
            else:
                outcomes["unmatched"] += self._early.pop(key, None) is not None
                self._early[key] = time, label

    def expire(self, watermark: float) -> None:
        """No record before `watermark` is still to come. Beyond the cap, the oldest entries go too."""
        limit = watermark - self._wait
        while self._waiting and next(iter(self._waiting.values()))[0] < limit:
            self._end_wait(self._waiting.popitem(last=False)[1][1])
        while len(self._waiting) > self._cap:
            self._drop(self._waiting.popitem(last=False)[1][1], "evicted")  # its label may still come
        for entries in (self._early, self._joined):
            while entries and (len(entries) > self._cap or next(iter(entries.values()))[0] < limit):
                entries.popitem(last=False)
                self._label_outcomes["unmatched"] += entries is self._early

    def drain(self) -> Labelled | None:
        if not self._ready:
            return None
        (places, labels), self._ready = zip(*self._ready, strict=True), []
        forecast, sources = self._shelf.look(list(places))
        forecast.labels[:] = labels
        for place in places:
            self._shelf.free(place)
        return forecast, sources

    def _join(self, key: int, label: float) -> None:
        self._label_outcomes["joined"] += 1
        if self._default is None:
            time, place = self._waiting.pop(key)
            self._ready.append((place, label))
            self._remember(key, time, label)
        else:
            self._shelf.labels[self._waiting[key][1]] = label

    def _remember(self, key: int, time: float, label: float) -> None:
        self._joined.pop(key, None)
        self._joined[key] = time, label

    def _end_wait(self, place: int) -> None:
        if not math.isnan(label := self._shelf.labels[place]):
            self._ready.append((place, label))
        elif self._default is None:
            self._drop(place, "expired")
        else:
            self._ready.append((place, self._default))
            self._label_outcomes["defaulted"] += 1

    def _drop(self, place: int, outcome: str) -> None:
        self._shelf.free(place)
        self._outcomes[outcome] += 1

    def state(self) -> State:
        """New arrays. Call it after `drain`."""
        state = nest(early=_arrays(self._early), joined=_arrays(self._joined))
        if self._waiting:
            stamps = _arrays(self._waiting)
            forecast, sources = self._shelf.look(stamps.pop("values").astype(np.int64).tolist())
            state |= nest(stamps=stamps, events=forecast.state(), sources=sources.state())
        return state


def _arrays(entries: OrderedDict[int, Any]) -> State:
    pairs = np.fromiter(entries.values(), np.dtype((np.float64, 2)), len(entries))
    return {"ids": np.fromiter(entries, np.uint64, len(entries)), "times": pairs[:, 0], "values": pairs[:, 1]}


def _entries(state: State) -> OrderedDict[int, Any]:
    if not state:
        return OrderedDict()
    pairs = zip(state["times"].tolist(), state["values"].tolist(), strict=True)
    return OrderedDict(zip(state["ids"].tolist(), pairs, strict=True))
