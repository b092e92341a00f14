"""Notices what changes in a learner's events, says each thing once, and keeps the list for `deepgbm status`."""

import logging
from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np
from msgspec.structs import replace

from ...model.arrays import State, nest, section
from ...model.data.names import UnknownKeys, unknown_key_text
from ...model.data.schema import Rows
from ...model.features.decoding import RowDecoder
from ...model.features.layout import Layout
from ...store.version import Change, Version
from ..stage import Arrival, Context, Stage
from . import reference_profile
from .reference_profile import STRIDE, WINDOW, ReferenceProfile

log = logging.getLogger(__name__)
KINDS = *reference_profile.KINDS, "unknown_key", "labels"
_KEPT_CHANGES, _MOST_REASONS = 200, 20
_LABELS_TO_MISS = 30
_KEY_WINDOWS = 2  # a batch is decoded this far ahead


class DriftMonitor(Stage):
    name, immutable_state = "drift_monitor", True

    def __init__(self, context: Context, state: State) -> None:
        self.context, self._progress = context, context.progress
        self._schema = schema = context.model.schema
        self.has_just_drifted = (
            False  # a column has, among the rows that it last observed, even if that is not yet told
        )
        self._profile = ReferenceProfile(schema, section(state, "profile"))
        # Labels in a usual window; windows in a row without one, and the longest such run that ended.
        self._rate, self._silence, self._longest_silence = state.get("labels", np.zeros(3)).tolist()
        self._window = [Rows(**window)] if (window := section(state, "window")) else []
        self._events, self._labels = state.get("counts", np.zeros(2, int)).tolist()
        self._unknown: dict[str, tuple[str | None, int]] = {}  # each key's nearest column, and windows since it came

    def state(self) -> State:
        window = Rows.join(self._window).state() if self._window else {}
        return nest(profile=self._profile.state(), window=window) | {
            "counts": np.array([self._events, self._labels]),
            "labels": np.array([self._rate, self._silence, self._longest_silence]),
        }

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        return section(source.arrays, cls.name)

    def warm_up(self) -> None:
        ReferenceProfile(self._schema, {}).look(self.context.model.layout, RowDecoder(self._schema).blank(2))

    def count_late_labels(self, count: int) -> None:
        self._labels += count

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        start, self.has_just_drifted = 0 if arrival.happened else len(rows), False
        while start < len(rows):
            stop = min(len(rows), start + WINDOW - self._events)
            self._labels += int(np.count_nonzero(~np.isnan(rows.labels[start:stop])))
            looked_at = slice(start + -self._events % STRIDE, stop, STRIDE)
            arrays = {name: getattr(rows, name)[looked_at] for name in ("numbers", "categories")}
            first_tokens = {"tokens": rows.tokens[looked_at, :, :1]} if self._schema.token_columns else {}
            if looked_at.start < stop:
                self._window.append(Rows(**arrays, **first_tokens))
            self._events, start = self._events + stop - start, stop
            if self._events == WINDOW:
                self._close_window(self.context.model.layout)
                self.has_just_drifted |= self._profile.has_new_alert
        return rows

    def note_keys(self, unknown: UnknownKeys) -> None:
        if unknown.seen:
            self._unknown |= {key: (unknown.named[key], 0) for key in sorted(unknown.seen)}
            unknown.seen.clear()
            self._begin(self._unknown_keys())

    def note_dead_letters(self, reasons: Iterable[str]) -> None:
        counts = self._progress.dead_letters
        for whole in reasons:
            reason = _storable(whole.partition(": ")[0][:200])  # what follows is the value
            if reason not in counts and len(counts) < _MOST_REASONS:
                log.warning("a new reason for dead letters: %s", _storable(whole))
            elif reason not in counts:
                reason = "other"
            counts[reason] = counts.get(reason, 0) + 1

    def _close_window(self, layout: Layout) -> None:
        now = datetime.now(UTC)
        found = [Change(*alert, now) for alert in self._profile.look(layout, Rows.join(self._window))]
        chosen = (*self._schema.candidates, self._schema.position)  # the model itself shifts these
        found = [change for change in found if change.kind == "missing" or change.column not in chosen]
        self._unknown = {key: (near, age + 1) for key, (near, age) in self._unknown.items() if age < _KEY_WINDOWS}
        found += self._unknown_keys()
        if self._labels_stopped():
            text = f"the labels have stopped: none in {self._schema.label!r} for {self._silence * WINDOW:,.0f} events"
            found.append(
                Change(
                    "labels",
                    self._schema.label,
                    f"{text}, after {100 * self._rate / WINDOW:.3g} for every 100 events",
                    now,
                )
            )
        self._window, self._events, self._labels, standing = [], 0, 0, set(map(_subject, found))
        for place, change in enumerate(changes := self._progress.changes):
            if change.ongoing and _subject(change) not in standing:
                changes[place] = replace(change, ongoing=False)
                if not change.key:
                    log.info(
                        "no longer a change: %r is as it was, or has stayed long enough to be usual", change.column
                    )
        self._begin(found)

    def _unknown_keys(self) -> list[Change]:
        return [
            Change("unknown_key", near or "", unknown_key_text(key, near), datetime.now(UTC), _storable(key))
            for key, (near, _) in self._unknown.items()
        ]

    def _begin(self, found: list[Change]) -> None:
        changes = self._progress.changes
        ongoing = {_subject(change) for change in changes if change.ongoing}
        for change in found:
            if _subject(change) not in ongoing and len(ongoing) < _KEPT_CHANGES:
                ongoing.add(_subject(change))
                if change.key:  # one that comes and goes has one entry
                    changes[:] = [own for own in changes if own.key != change.key]
                else:
                    log.warning("%s", change.text)
                changes.append(change)
        while len(changes) > _KEPT_CHANGES:
            changes.remove(next(change for change in changes if not change.ongoing))

    def _labels_stopped(self) -> bool:
        """Labels that come in nightly batches have stopped only once they are twice as late as ever before."""
        if self._labels:
            rate = self._labels / (self._silence + 1)
            self._rate += (rate - self._rate) / 8 if self._rate else rate
            self._silence, self._longest_silence = 0, max(self._silence, self._longest_silence * 0.999)
            return False
        self._silence += bool(self._rate)
        return self._silence >= 2 + 2 * self._longest_silence and self._silence * self._rate >= _LABELS_TO_MISS


def _storable(text: str) -> str:
    """JSON lets a key hold half a surrogate pair, and UTF-8 does not."""
    return text.encode(errors="backslashreplace").decode()


def _subject(change: Change) -> tuple[str, str]:
    return change.column, change.key
