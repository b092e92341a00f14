"""What an operator's request does to a version. History only grows: the result is the next version."""

import copy

import msgspec
import numpy as np
from msgspec.structs import replace

from ..learner.labels.carry_over import carried_labels, carried_over
from ..learner.safety.guard import Guard
from ..learner.stages import STAGES
from ..learner.training.refits import ReplayBufferStage, refit_now
from ..model.arrays import State, nest, section, without
from ..model.data.column_change import ColumnChange, dropped_and_added, renamed
from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError
from ..model.model import Model
from ..store.models import model_of
from ..store.requests import Request, Subject
from ..store.version import Header, Logs, Origin, Progress, Version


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
        _check_waiting(current.logs, source.header.origin.schema)
    model = nest(model=section(source.arrays, "model"), **{own.name: own.state_with(current, source) for own in STAGES})
    if not header.progress.outcomes:  # no learner has run, so the stream has no position or waiting events of its own
        model |= nest(awaited=section(source.arrays, "awaited"), early=section(source.arrays, "early"))
        header.progress.offsets, header.progress.topic_ids = (
            source.header.progress.offsets,
            source.header.progress.topic_ids,
        )
    changes = {name: getattr(source.header, name) for name in ("model", "scores", "scored_events")} | {"guard": {}}
    return Version(
        replace(header, snapshot=snapshot, last_promoted=header.version, **changes), held | model, current.logs
    )


def _with_columns(current: Version, change: ColumnChange) -> Version:
    """It is a snapshot of its own, so waiting events are carried over when their labels come."""
    header, progress, old = current.header, current.header.progress, current.header.origin.schema
    description = header.model | {"schema": msgspec.to_builtins(renamed(old, change))}
    model, arrays = Model.restore(description, section(current.arrays, "model")), without(current.arrays, Guard.name)
    schema = dropped_and_added(model.schema, change, model.settings.max_keys)
    if replace(schema, ignored=()) == replace(model.schema, ignored=()):
        model = Model.restore(description | {"schema": msgspec.to_builtins(schema)}, model.state())
    else:
        changed, columns = model.with_columns(schema)
        stages = {own.name: own.state_with_columns(section(arrays, own.name), columns) for own in STAGES}
        if change.drop:
            refit_now(changed, stages[ReplayBufferStage.name])
            changed.imitate(model)
        model, arrays = changed, without(arrays, "model", *stages) | nest(model=changed.state(), **stages)
    for name in ("pending", "awaited"):
        arrays = _converted(arrays, name, old, model)
    known = schema.columns
    progress.pinned, progress.unknown_columns = None, [own for own in progress.unknown_columns if own.key not in known]
    progress.changes = [replace(own, ongoing=False) if own.key in known else own for own in progress.changes]
    anew = {"snapshot": header.version, "last_promoted": header.version, "guard": {}}
    return Version(replace(header, model=model.describe(), **anew), arrays, current.logs)


def _converted(arrays: State, name: str, old: Schema, model: Model) -> State:
    """With the events of the section `name` as a model with other columns sees them."""
    if not (saved := section(arrays, f"{name}.events")):
        return arrays
    logged = model.predict(carried_over(Rows(**saved), old, model.schema))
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
