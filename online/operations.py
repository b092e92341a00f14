"""What an operator's request does to a version. History only grows: the result is the next version."""

import copy

import numpy as np
from msgspec.structs import replace

from ..learner.labels.carry_over import carried_labels, carried_over
from ..learner.stages import STAGES
from ..model.arrays import State, nest, section
from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError
from ..model.model import Model
from ..store.models import model_of
from ..store.requests import Request
from ..store.version import Logs, Origin, Progress, Version


def carry_out(request: Request, current: Version, subject: Version | None) -> Version:
    """`current` is today's state under the next version's number. `subject` is what the request names."""
    progress = copy.deepcopy(current.header.progress)
    progress.last_request = request.name
    header = replace(current.header, progress=progress, reason=request.action)
    if request.action in ("pause", "resume"):
        progress.paused = request.action == "pause"
    elif subject is None:
        progress.pinned = None
    elif request.action == "pin":
        if subject.header.snapshot != header.snapshot:
            raise DeepGBMError(f"version {request.version} is from another bootstrap; roll back to it instead")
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
        held = _converted(held, header.origin.schema, model_of(source))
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


def _converted(held: State, old: Schema, model: Model) -> State:
    """The open mini-batch as another bootstrap's model sees it."""
    if not (saved := section(held, "pending.events")):
        return held
    logged = model.predict(carried_over(Rows(**saved), old, model.schema))
    others = {name: array for name, array in held.items() if not name.startswith("pending.events.")}
    return others | nest(pending=nest(events=logged.state()))


def _check_waiting(logs: Logs, new: Schema) -> None:
    """Waiting events are carried over one by one, when their labels come. That must be possible."""
    live = (chunk for log in logs.values() for chunk in log.chunks if len(log.alive.within(chunk.first, chunk.last)))
    for origin in {chunk.form.origin for chunk in live}:
        carried_labels(np.zeros(0), Origin.from_text(origin).schema, new)
