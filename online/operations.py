"""What an operator's request does to a version. History only grows: the result is the next version."""

import copy

import numpy as np
from msgspec.structs import replace

from ..learner.labels.carry_over import carried_labels, carried_over
from ..learner.safety.guard import Guard
from ..learner.safety.guard_carry_over import guard_after_rollback, guard_passes, guard_with_columns
from ..learner.stages import STAGES
from ..model.arrays import State, nest, section, without
from ..model.data.column_change import ColumnChange, dropped_and_added, renamed
from ..model.data.schema import Schema
from ..model.errors import DeepGBMError
from ..model.logged import LoggedPredictions
from ..model.model import Model
from ..store.models import model_of
from ..store.requests import Request, Subject
from ..store.version import Header, Logs, Origin, Progress, Version
from .carried_version import carried_version


def carry_out(request: Request, current: Version, subject: Subject) -> Version:
    """`current` is today's state under the next version's number. `subject` is what the request names."""
    progress = copy.deepcopy(current.header.progress)
    progress.last_request = request.name
    header = replace(current.header, progress=progress, reason=request.action)
    if request.action in ("pause", "resume"):
        progress.paused = request.action == "pause"
    elif subject is None:
        progress.pinned = None
    elif isinstance(subject, ColumnChange):
        return _with_columns(Version(header, current.arrays, current.logs), subject)
    elif request.action == "pin":
        if subject.header.snapshot != header.snapshot:
            raise DeepGBMError(
                f"version {request.version} is from another bootstrap, or has other columns; roll back to it instead"
            )
        progress.pinned = request.version
    else:
        if request.action == "rollback":
            progress.rollbacks += 1
            progress.undone += max(0, _kept(progress) - _kept(subject.header.progress))
        snapshot = subject.header.snapshot if request.action == "rollback" else header.version
        return _with_model(Version(header, current.arrays, current.logs), subject, snapshot)
    return Version(header, current.arrays, current.logs)


def _kept(progress: Progress) -> int:
    return progress.outcomes.get("learned", 0) - progress.undone


def _with_model(current: Version, source: Version, snapshot: int) -> Version:
    """The model of `source` with the progress of `current`."""
    header, held = current.header, nest(pending=section(current.arrays, "pending"))
    if snapshot != header.snapshot:
        header.progress.pinned = None
        held = _without_unknown_classes(held, header, source.header.origin.schema)
        held = _converted(held, "pending", header.origin.schema, model_of(source))
        if header.progress.waiting:
            _check_waiting(current.logs, source.header.origin.schema)
    model = nest(model=section(source.arrays, "model"), **{own.name: own.state_with(current, source) for own in STAGES})
    if not header.progress.outcomes:  # no learner has run, so the stream has no position or waiting events of its own
        model |= nest(awaited=section(source.arrays, "awaited"), early=section(source.arrays, "early"))
        header.progress.offsets, header.progress.topic_ids = (
            source.header.progress.offsets,
            source.header.progress.topic_ids,
        )
    changes = {name: getattr(source.header, name) for name in ("model", "scores", "scored_events")}
    changes["guard"] = guard_after_rollback(header, source.header) if header.reason == "rollback" else {}
    return Version(
        replace(header, snapshot=snapshot, last_promoted=header.version, **changes), held | model, current.logs
    )


def _with_columns(current: Version, change: ColumnChange) -> Version:
    """It is a snapshot of its own, so waiting events are carried over when their labels come.

    It is promoted only if any other version would be. A pin stays, and so does the guard's last good state.
    """
    progress, old = current.header.progress, current.header.origin.schema
    schema = dropped_and_added(renamed(old, change), change, _model_in(current).settings.max_keys)
    changed = carried_version(current, schema, refit=True)
    guard, guard_arrays = guard_with_columns(current, schema)
    arrays = without(changed.arrays, Guard.name) | nest(guard=guard_arrays)
    model = _model_in(changed)
    for name in ("pending", "awaited"):
        arrays = _converted(arrays, name, old, model)
    progress.unknown_columns = [column for column in progress.unknown_columns if column.key not in schema.columns]
    progress.changes = [
        replace(seen, ongoing=False) if seen.key in schema.columns else seen for seen in progress.changes
    ]
    header = replace(changed.header, snapshot=changed.header.version, guard=guard)
    if guard_passes(current) and not progress.join.withholds:
        header.last_promoted = header.version
    return Version(header, arrays, current.logs)


def _model_in(version: Version) -> Model:
    """It shares the version's arrays, so it must not learn."""
    return Model.restore(version.header.model, section(version.arrays, "model"))


def _converted(arrays: State, name: str, old: Schema, model: Model) -> State:
    """With the events of the section `name` as a model with other columns sees them."""
    if not (saved := section(arrays, f"{name}.events")):
        return arrays
    logged = model.predict(carried_over(LoggedPredictions(**saved), old, model.schema))
    if model.schema.classes[: len(old.classes)] == old.classes:  # so that decisions and corrections still count
        logged = logged.replace(**{field: saved[field] for field in ("flagged", "relabelled") if field in saved})
    others = {own: array for own, array in arrays.items() if not own.startswith(f"{name}.events.")}
    return others | nest(**{name: nest(events=logged.state())})


def _without_unknown_classes(held: State, header: Header, new: Schema) -> State:
    """When an added class is rolled back, its events in the open mini-batch count as having a bad label."""
    old, progress = header.origin.schema.classes, header.progress
    if not (held and 2 < len(new.classes) < len(old) and new.classes == old[: len(new.classes)]):
        return held
    kept = held["pending.events.labels"] < len(new.classes)
    progress.pending, progress.outcomes["bad_label"] = (
        int(kept.sum()),
        progress.outcomes["bad_label"] + int((~kept).sum()),
    )
    return {name: array[kept] for name, array in held.items()} if kept.any() else {}


def _check_waiting(logs: Logs, new: Schema) -> None:
    """Waiting events are carried over one by one, when their labels come. That must be possible."""
    live = (chunk for log in logs.values() for chunk in log.chunks if len(log.alive.within(chunk.first, chunk.last)))
    for origin in {chunk.form.origin for chunk in live}:
        old = Origin.from_text(origin).schema
        carried_labels(np.arange(len(old.classes), dtype=float), old, new)
