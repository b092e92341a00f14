"""Notices what changes in a learner's events, says each thing once, and keeps the list for `deepgbm status`.

Events are taken in windows of `WINDOW`, of which every `STRIDE`th is sampled. At a window's end its sample is compared
with the reference profile. A column that has drifted, a key that is no column and labels that have stopped each become
a `Change` in `progress.changes`, which is `ongoing` until a window no longer shows it.

The reference profile is what each column's values have lately been like. A key is a field name in an event.
"""

import logging
from collections.abc import Iterable
from dataclasses import astuple
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ...model.arrays import ABSENT, State, nest, section
from ...model.data.names import UnknownKeys, unknown_key_text
from ...model.data.schema import Rows
from ...model.features.decoding import RowDecoder
from ...store.version import Change, Version
from ..stage import Arrival, Context, Role, Stage
from . import reference_profile
from .label_silence import LabelSilence
from .reference_profile import STRIDE, WINDOW, ReferenceProfile

log = logging.getLogger(__name__)
KINDS = *reference_profile.KINDS, "unknown_key", "labels"

# These three bound what a broken producer can add to every version's header.
_KEPT_CHANGES = 200
_MOST_REASONS = 20  # for dead letters
_LONGEST_REASON = 200  # characters

_SHARED_SILENCE_WINDOWS = 16  # at least, among several learners, whose labels come in rounds
_KEY_WINDOWS = 2  # for which an unknown key stands after it was last seen, since a batch is decoded this far ahead


class _KeySighting(NamedTuple):
    nearest_column: str | None
    windows_ago: int


class DriftMonitor(Stage):
    name = "drift_monitor"
    immutable_state = True

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self._progress = context.progress
        self._schema = context.model.schema
        self.has_just_drifted = False  # a column has, in the rows that were last observed, even if that is not yet told
        self._profile = ReferenceProfile(self._schema, section(state, "profile"))
        self._silence = LabelSilence(*state.get("labels", np.zeros(3)).tolist())
        self._unknown_keys: dict[str, _KeySighting] = {}

        # The open window.
        saved_sample = section(state, "window")
        self._sampled = [Rows(**saved_sample)] if saved_sample else []
        self._window_events, self._window_labels = state.get("counts", np.zeros(2, int)).tolist()

    def state(self) -> State:
        sample = Rows.join(self._sampled).state() if self._sampled else {}
        return nest(profile=self._profile.state(), window=sample) | {
            "counts": np.array([self._window_events, self._window_labels]),
            "labels": np.array(astuple(self._silence)),
        }

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """The profile belongs to the model, so it comes along with the model of `source`."""
        return section(source.arrays, cls.name)

    def warm_up(self) -> None:
        """Compile the profile's loops, on a profile that is then thrown away."""
        ReferenceProfile(self._schema, {}).add_window(self.context.model.layout, RowDecoder(self._schema).blank(2))

    def count_late_labels(self, count: int) -> None:
        self._window_labels += count

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        """Add the events to the open window, and close it each time that it fills. The rows pass unchanged."""
        self.has_just_drifted = False
        if not arrival.happened or self.context.role is Role.JOINER:  # the trainer watches all learners' events
            return rows
        count = len(rows)
        start = 0
        while start < count:
            stop = min(count, start + WINDOW - self._window_events)
            self._add_to_window(rows, start, stop)
            if self._window_events == WINDOW:
                self._close_window()
            start = stop
        return rows

    def _add_to_window(self, rows: Rows, start: int, stop: int) -> None:
        """Count the events from `start` to `stop` and their labels, and keep the features of the sampled ones."""
        self._window_labels += int(np.count_nonzero(~np.isnan(rows.labels[start:stop])))
        until_next_sampled = -self._window_events % STRIDE
        sampled = slice(start + until_next_sampled, stop, STRIDE)
        if sampled.start < stop:
            # The first token tells whether a text is missing.
            tokens = rows.tokens[sampled, :, :1] if self._schema.token_columns else ABSENT
            self._sampled.append(
                Rows(numbers=rows.numbers[sampled], categories=rows.categories[sampled], tokens=tokens)
            )
        self._window_events += stop - start

    def note_keys(self, unknown: UnknownKeys) -> None:
        """Report at once the keys that the decoder has seen and that are no column. It empties `unknown.seen`."""
        if not unknown.seen:
            return
        for key in sorted(unknown.seen):
            self._unknown_keys[key] = _KeySighting(unknown.named[key], windows_ago=0)
        unknown.seen.clear()
        self._begin_changes(self._key_changes())

    def note_dead_letters(self, reasons: Iterable[str]) -> None:
        """Count the refused records by their reason, and log each reason once."""
        counts = self._progress.dead_letters
        for message in reasons:
            if count_reason(counts, message):
                log.warning("a new reason for dead letters: %s", _storable(message))

    def _close_window(self) -> None:
        """Find the changes that stand at the end of a full window, update the list, and open the next window."""
        self._age_unknown_keys()
        self._silence.add_window(self._window_labels)
        alerts = self._profile.add_window(self.context.model.layout, Rows.join(self._sampled))
        self.has_just_drifted |= self._profile.has_just_departed
        standing = self._column_changes(alerts) + self._key_changes()
        least_silence = _SHARED_SILENCE_WINDOWS if self._progress.sharing else 0
        if self._silence.labels_have_stopped and self._silence.windows >= least_silence:
            standing.append(self._silence_change())
        self._end_changes_except(standing)
        self._begin_changes(standing)
        self._sampled = []
        self._window_events = 0
        self._window_labels = 0

    def _age_unknown_keys(self) -> None:
        """A window has passed. Forget the keys that have not come for a while."""
        self._unknown_keys = {
            key: _KeySighting(sighting.nearest_column, sighting.windows_ago + 1)
            for key, sighting in self._unknown_keys.items()
            if sighting.windows_ago < _KEY_WINDOWS
        }

    def _column_changes(self, alerts: list[reference_profile.Alert]) -> list[Change]:
        """The alerts as changes. The model's own choices shift some columns, so those count only if missing."""
        now = datetime.now(UTC)
        chosen_columns = (*self._schema.candidates, self._schema.position)
        return [
            Change(alert.kind, alert.column, alert.text, now)
            for alert in alerts
            if alert.kind == "missing" or alert.column not in chosen_columns
        ]

    def _key_changes(self) -> list[Change]:
        """A change for each unknown key that has lately come."""
        now = datetime.now(UTC)
        return [
            Change("unknown_key", nearest_column or "", unknown_key_text(key, nearest_column), now, _storable(key))
            for key, (nearest_column, _) in self._unknown_keys.items()
        ]

    def _silence_change(self) -> Change:
        """The entry for `deepgbm status` that says that the labels have stopped."""
        label = self._schema.label
        text = (
            f"the labels have stopped: none in {label!r} for {self._silence.windows * WINDOW:,.0f} events, "
            f"after {100 * self._silence.usual_rate / WINDOW:.3g} for every 100 events"
        )
        return Change("labels", label, text, datetime.now(UTC))

    def _end_changes_except(self, standing: list[Change]) -> None:
        """Mark as over each ongoing change that is not among the `standing` ones."""
        subjects = {_subject(change) for change in standing}
        changes = self._progress.changes
        for place, change in enumerate(changes):
            if change.ongoing and _subject(change) not in subjects:
                changes[place] = replace(change, ongoing=False)
                if not change.key:
                    log.info(
                        "no longer a change: %r is as it was, or has stayed long enough to be usual", change.column
                    )

    def _begin_changes(self, found: list[Change]) -> None:
        """Add to the list those that are not ongoing already. The oldest that have ended make room."""
        changes = self._progress.changes
        ongoing = {_subject(change) for change in changes if change.ongoing}
        for change in found:
            if _subject(change) in ongoing or len(ongoing) >= _KEPT_CHANGES:
                continue
            ongoing.add(_subject(change))
            if change.key:  # an unknown key that comes and goes has one entry
                changes[:] = [earlier for earlier in changes if earlier.key != change.key]
            else:
                log.warning("%s", change.text)
            changes.append(change)
        while len(changes) > _KEPT_CHANGES:
            oldest_ended = next(change for change in changes if not change.ongoing)
            changes.remove(oldest_ended)


def count_reason(counts: dict[str, int], message: str) -> bool:
    """Count a dead letter's reason, and say whether it is new. Too many reasons count as "other"."""
    without_value = message.partition(": ")[0]
    reason = _storable(without_value[:_LONGEST_REASON])
    is_new = reason not in counts
    if is_new and len(counts) >= _MOST_REASONS:
        reason = "other"
        is_new = False
    counts[reason] = counts.get(reason, 0) + 1
    return is_new


def _storable(text: str) -> str:
    """`text` with what UTF-8 cannot hold escaped: JSON lets a key have half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


def _subject(change: Change) -> tuple[str, str]:
    """What a change is about. Two with the same subject are one change."""
    return change.column, change.key
