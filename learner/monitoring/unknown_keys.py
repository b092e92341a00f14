"""Samples the values of keys that are no column, so that `status` can propose what to do with each.

The sample is the first `SAMPLED` events that have such keys, with their labels once those come. As it grows, each key
is judged: its role, the column that it replaces, and the loss that it would save. A full sample rests, and is then
taken anew. It stays in memory, since such a key may hold a secret. A version has only what was concluded.
"""

import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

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
from .key_gain import likely_gain
from .key_judgement import gone_columns, likely_role, replaced_column

# These four bound the sample's memory.
SAMPLED = 4096  # events
MOST_KEYS = 50
_LONGEST = 200  # characters of a key, of a value, or of a list's items together
_LONGEST_ITEM = 20  # characters

_REST_EVENTS = 500_000  # from one sample to the next, unless another key comes: fewer keep it fresher, for more CPU
_UNLABELLED_REST_EVENTS = 10_000_000  # for a sample that has no label yet, since labels may take long
_WORTHWHILE_GAIN = 0.002  # of the loss; `status` calls a smaller one nothing


class _Outcome(NamedTuple):
    """Of a sampled event whose label has come."""

    scores: Array  # [outputs]: the margins of what was published
    targets: Array  # [outputs]
    weight: float


class UnknownKeySample(Stage):
    name = "unknown_keys"

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self._keys: dict[str, None] = {}  # an ordered set
        self._start_sample(first_judged_at=1)

    def _start_sample(self, first_judged_at: int) -> None:
        """Empty the sample. It is first judged when its events and labels together reach that count."""
        self._fields: list[dict[str, Any]] = []  # each sampled event's unknown fields. A place is an index of this
        self._rows: list[Rows] = []  # those events' known features, in pieces
        self._places: dict[float, int] = {}  # by the event's source key
        self._unlabelled_places: dict[float, int] = {}  # likewise
        self._outcomes: dict[int, _Outcome] = {}  # by place
        self._descriptions: dict[str, UnknownKey | None] = {}  # from the values alone, so valid until more events come
        self._events_spanned = 0  # with or without unknown keys
        self._events_rested = 0
        self._corrections = 0
        self._next_judged_at = first_judged_at

    @property
    def has_room(self) -> bool:
        return len(self._fields) < SAMPLED

    @property
    def awaits_labels(self) -> bool:
        return bool(self._unlabelled_places)

    def add(self, rows: Rows, sources: Sources, unknown: Mapping[int, Mapping[str, Any]]) -> None:
        """Sample the events that have unknown fields, while there is room. `unknown` has those fields, by row."""
        if self._follow_new_keys(unknown) and not self.has_room:
            self._start_sample(first_judged_at=1)
        if not self.has_room:
            self._events_rested += len(rows)
            if self._events_rested < (_REST_EVENTS if self._outcomes else _UNLABELLED_REST_EVENTS):
                return
            self._start_sample(first_judged_at=SAMPLED)  # the last conclusions stand until better ones can be had
        taken = np.array(sorted(unknown)[: SAMPLED - len(self._fields)], int)
        if len(taken):
            self._rows.append(Rows(**self.context.model.layout.arrays(rows[taken])))
            for row, source_key in zip(taken.tolist(), sources[taken].event_keys.tolist(), strict=True):
                self._places[source_key] = len(self._fields)
                self._unlabelled_places[source_key] = len(self._fields)
                fields = {key: _shortened(value) for key, value in unknown[row].items() if key in self._keys}
                self._fields.append(fields)
        if self._fields:
            self._events_spanned += len(rows) if self.has_room else int(taken[-1]) + 1
            self._descriptions = {}
            self._judge_if_due()

    def _follow_new_keys(self, unknown: Mapping[int, Mapping[str, Any]]) -> bool:
        """Add the keys that come for the first time to those that are sampled. Returns whether any was added."""
        room = MOST_KEYS - len(self._keys)
        if not room or not unknown:
            return False
        new_keys = set[str]().union(*unknown.values()) - self._keys.keys()
        added = sorted(key for key in new_keys if len(key) <= _LONGEST and key.isprintable())[:room]
        self._keys |= dict.fromkeys(added)
        return bool(added)

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Keep the outcomes of the sampled events among these labelled ones."""
        if not self._unlabelled_places:
            return
        rows = []
        places = []
        for row, source_key in enumerate(sources.event_keys.tolist()):
            if source_key in self._unlabelled_places:
                rows.append(row)
                places.append(self._unlabelled_places.pop(source_key))
        if not rows:
            return
        task = self.context.model.task
        events = batch[np.array(rows)].as_answered()
        if task.outputs > 1:
            scores = np.log(np.maximum(events.predictions, 1e-9))
        else:
            scores = task.loss.margins(task.scaled(events.predictions, events))
        outcomes = map(_Outcome, scores, task.targets(events), task.weights(events).tolist())
        self._outcomes.update(zip(places, outcomes, strict=True))
        self._judge_if_due()

    def note_corrections(self, events: LoggedPredictions, earlier: Array, sources: Sources) -> None:
        """Replace the labels of sampled events, and judge again each time that the count of such changes doubles."""
        count_before = self._corrections
        latest_targets = self.context.model.task.targets(events)
        for source_key, targets in zip(sources.event_keys.tolist(), latest_targets, strict=True):
            place = self._places.get(source_key)
            if place is not None and place in self._outcomes:
                self._outcomes[place] = self._outcomes[place]._replace(targets=targets)
                self._corrections += 1
        if self._corrections.bit_length() > count_before.bit_length():
            self._judge()

    def _judge_if_due(self) -> None:
        """Judging is costly, so it waits until the sample has grown by half, or by less when it is nearly complete."""
        size = len(self._fields) + len(self._outcomes)
        if size < self._next_judged_at:
            return
        still_to_come = 2 * SAMPLED - size  # a complete sample has a label for each event
        pause = min(size // 2, max(still_to_come - 1, SAMPLED // 4))
        self._next_judged_at = size + 1 + pause
        self._judge()

    def _judge(self) -> None:
        """Put what the sample says of each key into the progress. A judgement without a gain replaces none with one."""
        progress = self.context.progress
        rows = Rows.join(self._rows)
        self._rows = [rows]
        judgements = {judgement.key: judgement for judgement in progress.unknown_columns}
        for key in self._keys:
            judgement = self._judgement(key, rows)
            if judgement is None:
                continue
            had_gain = key in judgements and judgements[key].gain is not None
            if judgement.gain is not None or not had_gain:
                judgements[key] = judgement
        progress.unknown_columns = list(judgements.values())[-MOST_KEYS:]

    def _judgement(self, key: str, rows: Rows) -> UnknownKey | None:
        """The key's description, with its likely gain once labels have come. None if no sampled event has the key."""
        column = [fields.get(key) for fields in self._fields]
        if key not in self._descriptions:
            self._descriptions[key] = self._description(key, column, rows)
        description = self._descriptions[key]
        if description is None or description.role == IGNORED or not self._outcomes:
            return description
        outcomes = self._outcomes.values()
        gain = likely_gain(
            self.context.model,
            description.role,
            values=[column[place] for place in self._outcomes],
            scores=np.array([outcome.scores for outcome in outcomes]),
            targets=np.array([outcome.targets for outcome in outcomes]),
            weights=np.array([outcome.weight for outcome in outcomes]),
        )
        return msgspec.structs.replace(description, gain=gain)

    def _description(self, key: str, column: list[Any], rows: Rows) -> UnknownKey | None:
        """What the key's values alone say. `column` has its value, or None, for each of the sampled `rows`."""
        places = [place for place, value in enumerate(column) if not is_missing(value)]
        if not places:
            return None
        model = self.context.model
        values = [column[place] for place in places]
        replaces = replaced_column(model, key, values, gone_columns(model, rows[np.array(places)]))
        share = len(places) / self._events_spanned
        return UnknownKey(key, share, likely_role(key, values), replaces, None)


def _shortened(value: Any) -> Any:
    """A JSON value, cut to a bounded size. What is nested becomes an empty dict, which still shows that it was."""
    if isinstance(value, str):
        return value[:_LONGEST]
    if isinstance(value, dict):
        return {}
    if isinstance(value, list):
        items = value[: _LONGEST // _LONGEST_ITEM]
        return [{} if isinstance(item, list | dict) else str(item)[:_LONGEST_ITEM] for item in items]
    return value


def proposals(progress: Progress, directory: str) -> list[dict[str, Any]]:
    """For `status`: what to do with each unknown key that still comes. Renames are first, and then the most gain."""
    ended = {change.key for change in progress.changes if not change.ongoing}
    coming = [judgement for judgement in progress.unknown_columns if judgement.key not in ended]
    coming.sort(key=lambda judgement: (not judgement.replaces, -(judgement.gain or 0)))
    return [_proposal(judgement, directory) for judgement in coming]


def _proposal(judgement: UnknownKey, directory: str) -> dict[str, Any]:
    """A key's judgement, with the command that acts on it and a sentence for a person."""
    if judgement.replaces:
        flag = ["--rename", f"{judgement.replaces}={judgement.key}"]
        finding = f"seems to replace {shown(judgement.replaces)}"
    else:
        flag = ["--add", f"{judgement.key}:{judgement.role}"]
        finding = "seems to be no feature" if judgement.role == IGNORED else f"seems {judgement.role}"
    if judgement.gain is not None:
        if judgement.role == IGNORED or judgement.gain < _WORTHWHILE_GAIN:
            finding += ", and would save nothing"
        else:
            finding += f", and would save about {judgement.gain:.1%} of the loss"
    command = shlex.join(["deepgbm", "columns", directory, *flag])
    text = f"{shown(judgement.key)} is in {judgement.share:.0%} of the events. It {finding}: {command}"
    return msgspec.structs.asdict(judgement) | {"command": command, "text": text}
