"""How a model is doing, from its directory alone: its latest version, and a learner's note in its lease."""

from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import msgspec

from ...model.arrays import Array, State, section
from ...model.errors import DamagedVersionError, DeepGBMError, MissingVersionError
from ...model.logged import LoggedPredictions
from ...model.losses import loss_of
from ...model.model import Model
from ...store.directory import VersionStore
from ...store.lease import Lease
from ...store.models import model_of
from ...store.version import Header, Progress, Version
from ..labels.one_class import one_class_text
from ..labels.slow_outcomes import delay_summary
from ..policy.quantiles import Quantiles, coverage
from .choice_scores import choice_summary, unshown_hint
from .comparison import compare
from .unknown_keys import proposals

_IDLE_SECONDS = 60


class LearnerNote(msgspec.Struct, kw_only=True):
    """Of one of several."""

    name: str
    partitions: dict[str, list[int]]
    lag: dict[str, int]
    staleness: float  # seconds since it last heard from the reducer


class Note(msgspec.Struct):
    time: datetime
    lease_seconds: float
    progress: Progress
    promotable: bool
    lag: dict[str, int]
    stalls: list[str]
    learned_at: datetime | None  # when this run last learned
    label_topic: str | None
    learners: list[LearnerNote] = []


def status_of(store: VersionStore) -> dict[str, Any]:
    """Each entry's `text` is for a person, and the rest for a program."""
    version, note = store.latest(), _fresh_note(store)
    header = version.header
    progress = note.progress if note else header.progress
    events, frozen = _streamed(section(version.arrays, "recent")), _frozen(store, header)
    expected = frozen.predictions(events) if events and isinstance(frozen, Model) else None
    return {
        "learner": _learner(header, progress, note),
        "behind": _behind(note),
        **({"learners": list(map(_one_of_several, note.learners))} if note and note.learners else {}),
        "against_frozen": _against_frozen(header, progress, frozen, events, expected),
        "served": _served(header, progress, note),
        "join": _join(progress, note),
        "changes": msgspec.to_builtins(progress.changes),
        "unknown_keys": proposals(progress, str(store.directory)),
        "dead_letters": progress.dead_letters,
        **_coverage(version),
        **_choices(version, progress, events, expected),
        **delay_summary(version, progress.waiting),
    }


def latest_progress(store: VersionStore) -> Progress:
    return note.progress if (note := _fresh_note(store)) else store.latest_model().header.progress


def _fresh_note(store: VersionStore) -> Note | None:
    with suppress(msgspec.DecodeError):
        note = msgspec.json.decode(Lease(store, 0).holders_note() or b"null", type=Note | None)
        return note if note and _age(note.time) < 2 * note.lease_seconds else None
    return None


def _age(time: datetime) -> float:
    return (datetime.now(UTC) - time).total_seconds()


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _learner(header: Header, progress: Progress, note: Note | None) -> dict[str, Any]:
    stopped = any(change.kind == "labels" and change.ongoing for change in progress.changes)
    if not note:
        state, text = "stopped", f"none is running; version {header.version} is from {header.time:%Y-%m-%d %H:%M} UTC"
    elif note.stalls:
        state, text = "stalled", f"stalled: {note.stalls[0]}"
    elif progress.paused:
        state, text = "paused", "paused; `deepgbm resume` has it learn again"
    elif stopped or not note.learned_at or _age(note.learned_at) > _IDLE_SECONDS:
        since = f"{note.learned_at:%Y-%m-%d %H:%M} UTC" if note.learned_at else "it started"
        state, text = "idle", f"running, but it has had no label to learn since {since}"
    else:
        state, text = "learning", "learning"
    counts = _listed(progress.outcomes)
    return {"state": state, "outcomes": progress.outcomes, "text": text + f". Events: {counts}" * bool(counts)}


def _behind(note: Note | None) -> dict[str, Any]:
    if not (note and note.lag):
        return {"records": None, "text": "known only while a learner reads"}
    return {"records": note.lag, "text": ", ".join(f"{lag:,} records of {topic!r}" for topic, lag in note.lag.items())}


def _one_of_several(own: LearnerNote) -> dict[str, Any]:
    partitions = ", ".join(f"{topic!r} {numbers}" for topic, numbers in own.partitions.items()) or "no partition"
    text = f"{own.name}: {partitions}; {sum(own.lag.values()):,} records behind; {own.staleness:.1f} s stale"
    return msgspec.structs.asdict(own) | {"text": text}


def _frozen(store: VersionStore, header: Header) -> Model | DeepGBMError:
    try:
        return model_of(store.read_model(header.snapshot).version).for_serving()
    except (DamagedVersionError, MissingVersionError) as error:
        return error


def _against_frozen(
    header: Header,
    progress: Progress,
    frozen: Model | DeepGBMError,
    events: LoggedPredictions | None,
    expected: Array | None,
) -> dict[str, Any]:
    """`expected` is what the frozen model predicts for `events`."""
    if progress.join.misleading or header.progress.join.misleading:
        return {"verdict": None, "text": "not known, since the latest labels are not the whole truth"}
    if events and isinstance(frozen, DeepGBMError):
        return {"verdict": None, "text": str(frozen)}
    comparison = None
    if events and expected is not None:
        comparison = compare(loss_of(header.origin.schema), events.predictions, expected, events.labels, events.weights)
    if not comparison:
        return {"verdict": None, "text": "not known until a version holds labelled events"}
    text = comparison.sentence(f"up to version {header.version}, the live model", f"frozen version {header.snapshot}")
    return {"verdict": comparison.verdict, **asdict(comparison), "text": text.removesuffix(".")}


def _choices(
    version: Version, progress: Progress, events: LoggedPredictions | None, expected: Array | None
) -> dict[str, Any]:
    defaulted = progress.label_outcomes.get("defaulted") and not progress.join.misleading
    if not (events and (defaulted or events.choices is not None)):
        return {}
    model = model_of(version)
    hint = unshown_hint(model, events, expected) if defaulted and expected is not None else {}
    return choice_summary(model, events) or hint


def _streamed(arrays: State) -> LoggedPredictions | None:
    events = LoggedPredictions(**arrays) if arrays else None
    return events[events.inherited != 1] if events and events.inherited is not None else events


def _coverage(version: Version) -> dict[str, Any]:
    if not (shares := coverage(section(version.arrays, Quantiles.name))):
        return {}
    text = ", ".join(f"{share:.1%} for {level}" for level, share in shares.items())
    return {"quantiles": {"coverage": shares, "text": f"the latest labels at or below each: {text}"}}


def _served(header: Header, progress: Progress, note: Note | None) -> dict[str, Any]:
    withheld = header.last_promoted != header.version or bool(note and not note.promotable)
    if progress.pinned:
        reason, why = "pinned", "it is pinned; `deepgbm unpin` lifts that"
    elif withheld and progress.join.only_class:
        reason, why = "join_failing", "nothing later is promoted while only one class is reported"
    elif withheld and progress.join.failing:
        reason, why = "join_failing", "nothing later is promoted while labels miss their events"
    elif withheld:
        reason, why = "guard", "nothing later is promoted while the guard doubts the latest labels"
    else:
        reason, why = "latest", "it is the latest, and has passed the guard's check"
    return {"version": header.serving, "reason": reason, "text": f"version {header.serving}: {why}"}


def _join(progress: Progress, note: Note | None) -> dict[str, Any]:
    join, counts = progress.join, _listed(progress.label_outcomes)
    if join.only_class:
        state, text = "failing", f"failing: {one_class_text(join.only_class)}"
    elif not (progress.waiting or counts or (note and note.label_topic)):
        state, text = "unused", "not in use"
    else:
        cause = "labels come too late" if join.late > join.in_time / 3 else "labels match no event"
        cause = "every event gets the default label" if join.matched >= join.stray and not join.late else cause
        state, text = ("failing", f"failing: {cause}") if join.failing else ("working", "working")
        text += f". {progress.waiting:,} events wait. Labels: {counts or 'none yet'}"
    return {"state": state, "waiting": progress.waiting, "label_outcomes": progress.label_outcomes, "text": text}
