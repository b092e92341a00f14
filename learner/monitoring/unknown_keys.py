"""Samples the values of keys that are no column, so that `status` can propose what to do with each.

The sample stays in memory, since such a key may hold a secret. A version has only what was concluded.
"""

import shlex
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from ...model.arrays import Array, State
from ...model.data.column_change import IGNORED
from ...model.data.schema import Rows
from ...model.data.values import is_missing, shown
from ...model.logged import LoggedPredictions
from ...store.version import Progress, UnknownKey
from ..sources import Sources
from ..stage import Context, Stage
from .key_judgement import gone_columns, likely_gain, likely_role, replaced_column

SAMPLED, MOST_KEYS = 4096, 50
_LONGEST = 200  # characters of a value, or items of a list and their characters together
_REST = 500_000  # events from one sample to the next, unless another key comes
_WORTHWHILE = 0.002  # of the loss


class UnknownKeySample(Stage):
    name = "unknown_keys"

    def __init__(self, context: Context, state: State) -> None:
        self.context, self._keys = context, dict[str, None]()
        self._begin(first_judged_at=1)

    def _begin(self, first_judged_at: int) -> None:
        self._fields: list[dict[str, Any]] = []
        self._rows: list[Rows] = []
        self._unlabelled: dict[float, int] = {}  # by its source's key, an event's place in `_fields`
        self._places: dict[float, int] = {}  # likewise, with the labelled ones
        # By that place: the score, the target and the weight.
        self._outcomes: dict[int, tuple[Array, Array, float]] = {}
        self._described: dict[str, UnknownKey | None] = {}  # by the values alone, until more events come
        self._events = self._rested = self._corrections = 0
        self._judged_at = first_judged_at  # events and labels together

    @property
    def has_room(self) -> bool:
        return len(self._fields) < SAMPLED

    @property
    def awaits_labels(self) -> bool:
        return bool(self._unlabelled)

    def add(self, rows: Rows, sources: Sources, unknown: Mapping[int, Mapping[str, Any]]) -> None:
        """`unknown` has those fields of `rows`, by their place."""
        if len(self._keys) < MOST_KEYS and (
            new := {key for own in unknown.values() for key in own} - self._keys.keys()
        ):
            self._keys |= dict.fromkeys(sorted(key for key in new if len(key) <= _LONGEST and key.isprintable()))
            self._keys = dict.fromkeys([*self._keys][:MOST_KEYS])
            if len(self._fields) == SAMPLED and not new.isdisjoint(self._keys):
                self._begin(1)
        if len(self._fields) == SAMPLED:
            self._rested += len(rows)
            if self._rested < _REST * (1 if self._outcomes else 20):  # labels may take long
                return
            self._begin(SAMPLED)
        places = np.array(sorted(unknown)[: SAMPLED - len(self._fields)], int)
        if len(places):
            self._rows.append(Rows(**self.context.model.layout.arrays(rows[places])))
            for place, source in zip(places.tolist(), sources[places].event_keys.tolist(), strict=True):
                self._unlabelled[source] = self._places[source] = len(self._fields)
                self._fields.append({key: _short(own) for key, own in unknown[place].items() if key in self._keys})
        if self._fields:
            self._events += len(rows) if len(self._fields) < SAMPLED else int(places[-1]) + 1
            self._described = {}
            self._judge_if_due()

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        if not self._unlabelled:
            return
        keys = sources.event_keys.tolist()
        found = {row: self._unlabelled.pop(key) for row, key in enumerate(keys) if key in self._unlabelled}
        if found:
            task, batch = self.context.model.task, batch[np.array([*found])].as_answered()
            scores = task.loss.margins(task.scaled(batch.predictions, batch))
            if task.outputs > 1:
                scores = np.log(np.maximum(batch.predictions, 1e-9))
            outcomes = zip(scores, task.targets(batch), task.weights(batch).tolist(), strict=True)
            self._outcomes.update(zip(found.values(), outcomes, strict=True))
            self._judge_if_due()

    def note_corrections(self, events: LoggedPredictions, earlier: Array, sources: Sources) -> None:
        corrected_before = self._corrections
        for key, target in zip(sources.event_keys.tolist(), self.context.model.task.targets(events), strict=True):
            place = self._places.get(key)
            if place is not None and place in self._outcomes:
                scores, _, weight = self._outcomes[place]
                self._outcomes[place] = scores, target, weight
                self._corrections += 1
        if self._corrections.bit_length() > corrected_before.bit_length():  # each time that their number doubles
            self._judge()

    def _judge_if_due(self) -> None:
        size = len(self._fields) + len(self._outcomes)
        if size >= self._judged_at:
            self._judged_at = size + 1 + min(size // 2, max(2 * SAMPLED - size - 1, SAMPLED // 4))
            self._judge()

    def _judge(self) -> None:
        progress, rows = self.context.progress, Rows.join(self._rows)
        known, self._rows = {own.key: own for own in progress.unknown_columns}, [rows]
        for own in filter(None, (self._judged(key, rows) for key in self._keys)):
            if own.gain is not None or own.key not in known or known[own.key].gain is None:
                known[own.key] = own
        progress.unknown_columns = [*known.values()][-MOST_KEYS:]

    def _judged(self, key: str, rows: Rows) -> UnknownKey | None:
        column = [fields.get(key) for fields in self._fields]
        if key not in self._described:
            self._described[key] = self._describe(key, column, rows)
        if not (own := self._described[key]) or not self._outcomes or own.role == IGNORED:
            return own
        outcomes = map(np.array, zip(*self._outcomes.values(), strict=True))
        gain = likely_gain(self.context.model, own.role, [column[place] for place in self._outcomes], *outcomes)
        return msgspec.structs.replace(own, gain=gain)

    def _describe(self, key: str, column: list[Any], rows: Rows) -> UnknownKey | None:
        if not (present := [place for place, own in enumerate(column) if not is_missing(own)]):
            return None
        model, given = self.context.model, [column[place] for place in present]
        replaces = replaced_column(model, key, given, gone_columns(model, rows[np.array(present)]))
        return UnknownKey(key, len(present) / self._events, likely_role(key, given), replaces, None)


def _short(value: Any) -> Any:
    if isinstance(value, list):
        return [{} if isinstance(own, list | dict) else str(own)[:20] for own in value[: _LONGEST // 20]]
    return {} if isinstance(value, dict) else value[:_LONGEST] if isinstance(value, str) else value


def proposals(progress: Progress, directory: str) -> list[dict[str, Any]]:
    """For `status`: the keys that still come, with the most promising first."""
    ended, found = {change.key for change in progress.changes if not change.ongoing}, []
    for own in sorted(progress.unknown_columns, key=lambda own: (not own.replaces, -(own.gain or 0))):
        if own.key in ended:
            continue
        useless = own.role == IGNORED or (own.gain is not None and own.gain < _WORTHWHILE)
        flag = ["--rename", f"{own.replaces}={own.key}"] if own.replaces else ["--add", f"{own.key}:{own.role}"]
        command = shlex.join(["deepgbm", "columns", directory, *flag])
        what = f"seems to replace {shown(own.replaces)}" if own.replaces else f"seems {own.role}"
        what = "seems to be no feature" if own.role == IGNORED and not own.replaces else what
        gain = (
            ""
            if own.gain is None
            else f", and would save {'nothing' if useless else f'about {own.gain:.1%} of the loss'}"
        )
        text = f"{shown(own.key)} is in {own.share:.0%} of the events. It {what}{gain}: {command}"
        found.append(msgspec.structs.asdict(own) | {"command": command, "text": text})
    return found
