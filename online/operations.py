"""What a request does to a version: pause, pin, roll back, bring in a new model, change the columns, or erase.

History only grows: the result is the next version. Versions with the same `snapshot` come from one bootstrap and have
the same columns. Beside the model and the stages, a version's arrays may hold the open mini-batch (`pending`), and from
a bootstrap's table, the rows whose labels were still to come (`awaited`) and labels without their events (`early`).

A version is a numbered, saved state of the model and of the stream's progress. A promoted one may be used by scorers,
the processes that only predict, and a pinned one makes the predictions by an operator's choice. The guard is the stage
that checks the model. `logs` hold the events that wait for labels, each under its origin: the snapshot and the schema
that it was logged with.
"""

import copy
import io

import numpy as np
from msgspec.structs import replace

from ..learner.labels.carry_over import carried_labels, predicted_anew
from ..learner.related import sources_in_common, sources_that_go_on
from ..learner.safety.guard import Guard
from ..learner.safety.guard_carry_over import guard_after_rollback, guard_passes, guard_with_columns
from ..learner.stages import STAGES
from ..model.arrays import State, nest, section, without
from ..model.data.column_change import ColumnChange, dropped_and_added, renamed
from ..model.data.schema import Schema
from ..model.erasure import Erasure
from ..model.errors import DeepGBMError
from ..model.logged import LoggedPredictions
from ..model.model import Model
from ..store.models import model_of
from ..store.requests import Request, Subject
from ..store.version import Header, Origin, Progress, RelatedProgress, Version
from .carried_version import carried_version
from .erased_version import erased_version


def carry_out(request: Request, current: Version, subject: Subject) -> Version:
    """The version that results from a request. Raises `DeepGBMError` if it cannot be carried out.

    `current` is today's state under the next version's number. `subject` is the version or the change that it names.
    """
    progress = copy.deepcopy(current.header.progress)
    progress.last_request = request.name
    if progress.sharing:
        progress.sharing.requests += 1
    header = replace(current.header, progress=progress, reason=request.action)
    result = Version(header, current.arrays, current.logs)
    if request.action in ("pause", "resume"):
        progress.paused = request.action == "pause"
    elif subject is None:  # to unpin
        progress.pinned = None
    elif isinstance(subject, ColumnChange):
        result = _with_columns(result, subject)
    elif isinstance(subject, Erasure):
        progress.erasures += 1
        if progress.sharing:  # the learners hold the waiting events
            progress.sharing.erasures[progress.erasures] = subject
        result = erased_version(result, subject)
        if guard_passes(current) and not progress.join.withholds:
            result.header.last_promoted = header.version
    elif request.action == "pin":
        if subject.header.snapshot != header.snapshot:
            raise DeepGBMError(
                f"version {request.version} is from another bootstrap, or has other columns; roll back to it instead"
            )
        progress.pinned = request.version
    elif request.action == "rollback":
        progress.rollbacks += 1
        progress.undone += max(0, _events_in_model(progress) - _events_in_model(subject.header.progress))
        result = _with_model(result, subject, snapshot=subject.header.snapshot)
    else:  # a new bootstrap, or a challenger
        progress.replaced = header.parent or header.snapshot, header.snapshot
        result = _with_model(result, subject, snapshot=header.version)
    return result


def _events_in_model(progress: Progress) -> int:
    """How many of the stream's events were learned, and not undone by a rollback."""
    return progress.outcomes.get("learned", 0) - progress.undone


def _with_model(current: Version, source: Version, snapshot: int) -> Version:
    """A promoted version with the model of `source`, and the place in the stream and waiting events of `current`."""
    header = current.header
    progress = header.progress
    pending = nest(pending=section(current.arrays, "pending"))
    if snapshot != header.snapshot:  # so the columns may differ
        new_schema = source.header.origin.schema
        progress.pinned = None
        pending = _without_unknown_classes(pending, header, new_schema)
        pending = _predicted_anew(pending, "pending", header.origin.schema, model_of(source))
        if progress.waiting:
            _check_waiting(current, new_schema)
    stages = {kind.name: kind.state_with(current, source) for kind in STAGES}
    progress.related = _related_progress(header, source.header)
    arrays = pending | nest(model=section(source.arrays, "model"), **stages)
    if not progress.outcomes:  # no learner has run, so the stream has no position or waiting events of its own
        arrays |= nest(awaited=section(source.arrays, "awaited"), early=section(source.arrays, "early"))
        progress.offsets = source.header.progress.offsets
        progress.topic_ids = source.header.progress.topic_ids
    new_header = replace(
        header,
        snapshot=snapshot,
        last_promoted=header.version,
        model=source.header.model,
        scores=source.header.scores,
        scored_events=source.header.scored_events,
        guard=guard_after_rollback(header, source.header) if header.reason == "rollback" else {},
    )
    return Version(new_header, arrays, current.logs)


def _related_progress(current: Header, source: Header) -> dict[str, RelatedProgress]:
    """Where the related topics stand under the model of `source`. Each source's offsets go with its state."""
    running = sources_that_go_on(current, source)
    brought_in = {name: place for name, place in source.progress.related.items() if name not in running}
    return brought_in | {name: place for name, place in current.progress.related.items() if name in running}


def _with_columns(current: Version, change: ColumnChange) -> Version:
    """`current` after a change of columns. It begins a snapshot, so waiting events are carried over when labelled.

    It is promoted only if any other version would be. A pin stays, and so does the guard's last good state.
    """
    old_schema = current.header.origin.schema
    schema = dropped_and_added(renamed(old_schema, change), change, _model_in(current).settings.max_keys)
    changed = carried_version(current, schema, refit=True)
    guard_description, guard_arrays = guard_with_columns(current, schema)
    arrays = without(changed.arrays, Guard.name) | nest(guard=guard_arrays)
    if change.related:
        arrays |= nest(related=dict(np.load(io.BytesIO(change.related_state), allow_pickle=False)))
    model = _model_in(changed)
    for name in ("pending", "awaited"):
        arrays = _predicted_anew(arrays, name, old_schema, model)
    progress = current.header.progress
    _end_reports_of_known_keys(progress, schema)
    running = sources_in_common(old_schema, schema)
    progress.related = {name: place for name, place in progress.related.items() if name in running}
    header = replace(changed.header, snapshot=changed.header.version, guard=guard_description)
    if guard_passes(current) and not progress.join.withholds:
        header.last_promoted = header.version
    return Version(header, arrays, current.logs)


def _end_reports_of_known_keys(progress: Progress, schema: Schema) -> None:
    """Keep `status` from reporting as unknown the keys that are columns of `schema` now."""
    columns = schema.columns
    progress.unknown_columns = [unknown for unknown in progress.unknown_columns if unknown.key not in columns]
    progress.changes = [
        replace(change, ongoing=False) if change.key in columns else change for change in progress.changes
    ]


def _model_in(version: Version) -> Model:
    """The version's model. It shares the version's arrays, so it must not learn."""
    return Model.restore(version.header.model, section(version.arrays, "model"))


def _predicted_anew(arrays: State, name: str, old: Schema, model: Model) -> State:
    """`arrays`, with the events of section `name` carried from the `old` columns to `model`, and predicted by it."""
    saved = section(arrays, f"{name}.events")
    if not saved:
        return arrays
    logged = predicted_anew(LoggedPredictions(**saved), old, model.schema, model.predict)
    others = {key: array for key, array in arrays.items() if not key.startswith(f"{name}.events.")}
    return others | nest(**{name: nest(events=logged.state())})


def _without_unknown_classes(pending: State, header: Header, new: Schema) -> State:
    """The open mini-batch without events of an added class that is rolled back. `header` counts them as bad labels."""
    old_classes = header.origin.schema.classes
    loses_last_classes = 2 < len(new.classes) < len(old_classes) and new.classes == old_classes[: len(new.classes)]
    if not (pending and loses_last_classes):
        return pending
    kept = pending["pending.events.labels"] < len(new.classes)
    header.progress.pending = int(kept.sum())
    header.progress.outcomes["bad_label"] += int((~kept).sum())
    if not kept.any():
        return {}
    return {name: array[kept] for name, array in pending.items()}


def _check_waiting(current: Version, new: Schema) -> None:
    """Raise now if the labels of any waiting events could not be carried over to the `new` schema when they come."""
    origins = {current.header.origin.to_text()} if current.header.progress.sharing else set()
    for log in current.logs.values():
        for chunk in log.chunks:
            if len(log.alive.within(chunk.first, chunk.last)):
                origins.add(chunk.form.origin)
    for origin in origins:
        old = Origin.from_text(origin).schema
        every_label = np.arange(len(old.classes), dtype=float)
        carried_labels(every_label, old, new)
