"""How a model is doing, from its directory alone: its latest version, and a learner's note in its lease.

Each entry of the status is a dict, whose `text` is for a person and whose other fields are for a program. The note is
there only while a learner runs, and is then newer than the version. The frozen model is the one that `bootstrap` or
`columns` made, which has learned nothing since.

A version is a saved state of the model and of the stream's progress. The lease is the file by which a standby sees that
the learner lives.
"""

import math
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import msgspec

from ...model.arrays import Array, State, section
from ...model.durations import spelled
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
from .related_summary import related_summary
from .unknown_keys import proposals
from .uplift import ControlGroupScores, uplift_summary

_IDLE_SECONDS = 60  # without learning, before a learner is called idle: less would flicker on a quiet topic
_FRESH_LEASES = 2  # a note that is older than this many leases is of a learner that has stopped
_IN_TIME_PER_LATE = 3  # with fewer labels in time for each late one, lateness is named as a failing join's cause


class LearnerNote(msgspec.Struct, kw_only=True):
    """How one of several learners is doing."""

    name: str
    partitions: dict[str, list[int]]
    lag: dict[str, int]
    staleness: float  # seconds since it last heard from the trainer


class RelatedNote(msgspec.Struct, kw_only=True):
    """How a related source's topic stands beside the events."""

    name: str
    topic: str
    state: str  # current, lagging or silent
    delay: float = 0.0  # seconds by which its latest record is older than the latest event
    unread: int = 0  # records


class Note(msgspec.Struct):
    """What a running learner writes with each renewal of its lease."""

    time: datetime
    lease_seconds: float
    progress: Progress
    promotable: bool
    lag: dict[str, int]
    stalls: list[str]
    learned_at: datetime | None  # when this run last learned
    label_topic: str | None
    learners: list[LearnerNote] = []
    related: list[RelatedNote] = []


def status_of(store: VersionStore) -> dict[str, Any]:
    """All the entries of `deepgbm status`. Those of features that are not in use are left out."""
    version = store.latest()
    header = version.header
    note = _fresh_note(store)
    progress = note.progress if note else header.progress
    events = _streamed_events(section(version.arrays, "recent"))
    model = model_of(version)
    frozen = _frozen_model(store, header)
    frozen_predictions = frozen.predictions(events) if events and isinstance(frozen, Model) else None
    return {
        "learner": _learner(header, progress, note),
        "behind": _behind(note),
        **_several_learners(note),
        **_related_topics(progress, note),
        "against_frozen": _against_frozen(header, progress, frozen, events, frozen_predictions),
        **_floor(model),
        **related_summary(version, model),
        **_replay(model, progress),
        "served": _served(header, progress, note),
        "join": _join(progress, note),
        "changes": msgspec.to_builtins(progress.changes),
        "unknown_keys": proposals(progress, str(store.directory)),
        "dead_letters": progress.dead_letters,
        **_coverage(version),
        **_choices(model, progress, events, frozen_predictions),
        **_uplift(version, progress),
        **delay_summary(version, progress.waiting),
    }


def latest_progress(store: VersionStore) -> Progress:
    """That of the running learner, or else that of the latest version."""
    if note := _fresh_note(store):
        return note.progress
    return store.latest_model().header.progress


def _fresh_note(store: VersionStore) -> Note | None:
    """The running learner's note. None if there is none, or if it is stale or cannot be read."""
    try:
        note = msgspec.json.decode(Lease(store, 0).holders_note() or b"null", type=Note | None)
    except msgspec.DecodeError:
        return None
    if note and _seconds_since(note.time) < _FRESH_LEASES * note.lease_seconds:
        return note
    return None


def _seconds_since(time: datetime) -> float:
    return (datetime.now(UTC) - time).total_seconds()


def _listed(counts: dict[str, int]) -> str:
    """The counts in words, as in "1,200 learned, 3 unusable". Counts of 0 are left out."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def _learner(header: Header, progress: Progress, note: Note | None) -> dict[str, Any]:
    """The entry on whether a learner runs and learns, and on what became of the events."""
    labels_stopped = any(change.kind == "labels" and change.ongoing for change in progress.changes)
    if not note:
        state = "stopped"
        text = f"none is running; version {header.version} is from {header.time:%Y-%m-%d %H:%M} UTC"
    elif note.stalls:
        state = "stalled"
        text = f"stalled: {note.stalls[0]}"
    elif progress.paused:
        state = "paused"
        text = "paused; `deepgbm resume` has it learn again"
    elif labels_stopped or not note.learned_at or _seconds_since(note.learned_at) > _IDLE_SECONDS:
        state = "idle"
        since = f"{note.learned_at:%Y-%m-%d %H:%M} UTC" if note.learned_at else "it started"
        text = f"running, but it has had no label to learn since {since}"
    else:
        state = "learning"
        text = "learning"
    if counts := _listed(progress.outcomes):
        text += f". Events: {counts}"
    if progress.unsampled:
        text += f". A sample stood for {progress.unsampled:,} of the learned"
    return {"state": state, "outcomes": progress.outcomes, "text": text}


def _behind(note: Note | None) -> dict[str, Any]:
    """The entry on the consumer's lag in each topic."""
    if not (note and note.lag):
        return {"records": None, "text": "known only while a learner reads"}
    return {"records": note.lag, "text": ", ".join(f"{lag:,} records of {topic!r}" for topic, lag in note.lag.items())}


def _several_learners(note: Note | None) -> dict[str, Any]:
    """Where several learners share the topic, a list of each one's partitions, lag and staleness."""
    if not (note and note.learners):
        return {}
    entries = []
    for learner in note.learners:
        partitions = ", ".join(f"{topic!r} {numbers}" for topic, numbers in learner.partitions.items())
        text = (
            f"{learner.name}: {partitions or 'no partition'}; "
            f"{sum(learner.lag.values()):,} records behind; {learner.staleness:.1f} s stale"
        )
        entries.append(msgspec.structs.asdict(learner) | {"text": text})
    return {"learners": entries}


def _related_topics(progress: Progress, note: Note | None) -> dict[str, Any]:
    """Where related topics are read, a list of how each stands, and what became of its records."""
    running = {each.name: each for each in note.related} if note else {}
    entries = []
    for name, place in progress.related.items():
        standing = running.get(name) or RelatedNote(name=name, topic=place.topic, state="stopped")
        text = f"{name}, from {place.topic!r}: {standing.state}"
        if standing.state in ("lagging", "silent"):
            text += f", {spelled(round(standing.delay))} behind the events, with {standing.unread:,} records unread"
            text += "; predictions go on without its latest rows"
        text += f". Records: {_listed(place.outcomes) or 'none yet'}"
        entries.append(msgspec.structs.asdict(standing) | {"outcomes": place.outcomes, "text": text})
    return {"related_topics": entries} if entries else {}


def _frozen_model(store: VersionStore, header: Header) -> Model | DeepGBMError:
    """The frozen model, or the error that says why it cannot be read. The rest of the status does not need it."""
    try:
        return model_of(store.read_model(header.snapshot).version).for_serving()
    except (DamagedVersionError, MissingVersionError) as error:
        return error


def _against_frozen(
    header: Header,
    progress: Progress,
    frozen: Model | DeepGBMError,
    events: LoggedPredictions | None,
    frozen_predictions: Array | None,
) -> dict[str, Any]:
    """The entry on whether the live model has predicted the latest `events` better than the frozen one does."""
    if progress.join.misleading or header.progress.join.misleading:
        return {"verdict": None, "text": "not known, since the latest labels are not the whole truth"}
    if events and isinstance(frozen, DeepGBMError):
        return {"verdict": None, "text": str(frozen)}
    comparison = None
    if events and frozen_predictions is not None:
        loss = loss_of(header.origin.schema)
        comparison = compare(loss, events.predictions, frozen_predictions, events.labels, events.weights)
    if not comparison:
        return {"verdict": None, "text": "not known until a version holds labelled events"}
    text = comparison.sentence(f"up to version {header.version}, the live model", f"frozen version {header.snapshot}")
    return {"verdict": comparison.verdict, **asdict(comparison), "text": text.removesuffix(".")}


def _choices(
    model: Model, progress: Progress, events: LoggedPredictions | None, frozen_predictions: Array | None
) -> dict[str, Any]:
    """The entry on how the logged choices have done, or else a hint if unshown candidates seem to be learned."""
    has_default_labels = progress.label_outcomes.get("defaulted") and not progress.join.misleading
    if not events or (events.choices is None and not has_default_labels):
        return {}
    if summary := choice_summary(model, events):
        return summary
    if has_default_labels and frozen_predictions is not None:
        return unshown_hint(model, events, frozen_predictions)
    return {}


def _uplift(version: Version, progress: Progress) -> dict[str, Any]:
    """The entry on what the model's choices have gained over the control group's."""
    summary = uplift_summary(section(version.arrays, ControlGroupScores.name))
    if summary and progress.join.misleading:
        return {"uplift": {"verdict": None, "text": "not known, since the latest labels are not the whole truth"}}
    return summary


def _replay(model: Model, progress: Progress) -> dict[str, Any]:
    """The entry on how many old rows the network was trained on again, if it is to be."""
    if not (model.settings.replays or progress.replayed):
        return {}
    learned = progress.outcomes.get("learned", 0)
    text = f"{progress.replayed:,} old rows"
    if learned:
        text += f", {progress.replayed / learned:.1f} for each learned event"
    text += f" (--replay {model.settings.replay}, while there is no lag)"
    return {"replay": {"rows": progress.replayed, "limit": model.settings.replay, "text": text}}


def _floor(model: Model) -> dict[str, Any]:
    """The entry on the predictors that the published prediction is mixed of, with their weights and recent losses."""
    scores = model.predictor_scores()
    if not scores:
        return {}
    predictors = {}
    texts = []
    for name, (weight, loss) in scores.items():
        if math.isnan(loss):
            predictors[name] = {"weight": weight, "loss": None}
            texts.append(f"{name} {weight:.0%}")
        else:
            predictors[name] = {"weight": weight, "loss": loss}
            texts.append(f"{name} {weight:.0%} ({model.task.loss.title} {loss:.4g})")
    return {"floor": {"predictors": predictors, "text": ", ".join(texts)}}


def _streamed_events(saved: State) -> LoggedPredictions | None:
    """Of a version's recent events, those that the live model predicted: not the ones inherited from a table."""
    if not saved:
        return None
    events = LoggedPredictions(**saved)
    return events if events.inherited is None else events[events.inherited != 1]


def _coverage(version: Version) -> dict[str, Any]:
    """The entry on the share of the labels that were at or below each published quantile."""
    shares = coverage(section(version.arrays, Quantiles.name))
    if not shares:
        return {}
    text = ", ".join(f"{share:.1%} for {level}" for level, share in shares.items())
    return {"quantiles": {"coverage": shares, "text": f"the latest labels at or below each: {text}"}}


def _served(header: Header, progress: Progress, note: Note | None) -> dict[str, Any]:
    """The entry on which version the scorers use, and why."""
    withheld = header.last_promoted != header.version or (note is not None and not note.promotable)
    if progress.pinned:
        reason = "pinned"
        why = "it is pinned; `deepgbm unpin` lifts that"
    elif not withheld:
        reason = "latest"
        why = "it is the latest, and has passed the guard's check"
    elif progress.join.only_class:
        reason = "join_failing"
        why = "nothing later is promoted while only one class is reported"
    elif progress.join.failing:
        reason = "join_failing"
        why = "nothing later is promoted while labels miss their events"
    else:
        reason = "guard"
        why = "nothing later is promoted while the guard doubts the latest labels"
    return {"version": header.serving, "reason": reason, "text": f"version {header.serving}: {why}"}


def _join(progress: Progress, note: Note | None) -> dict[str, Any]:
    """The entry on whether late labels find their events."""
    label_counts = _listed(progress.label_outcomes)
    in_use = progress.waiting or label_counts or (note and note.label_topic)
    figures = f"{progress.waiting:,} events wait. Labels: {label_counts or 'none yet'}"
    if progress.join.only_class:
        state = "failing"
        text = f"failing: {one_class_text(progress.join.only_class)}"
    elif not in_use:
        state = "unused"
        text = "not in use"
    elif progress.join.failing:
        state = "failing"
        text = f"failing: {_cause_of_failing_join(progress)}. {figures}"
    else:
        state = "working"
        text = f"working. {figures}"
    return {"state": state, "waiting": progress.waiting, "label_outcomes": progress.label_outcomes, "text": text}


def _cause_of_failing_join(progress: Progress) -> str:
    """Why the labels are not finding their events, in a few words."""
    join = progress.join
    if join.matched >= join.stray and not join.late:
        return "every event gets the default label"
    if join.late > join.in_time / _IN_TIME_PER_LATE:
        return "labels come too late"
    return "labels match no event"
