"""What the guard keeps when an operator changes the columns or rolls back, so that wrong labels are still undone.

A version holds the guard in two parts: its description in the header, with its status, and its arrays, which are the
last good state of the model and the open evaluation.

A version is a saved state of the learner, and its origin has the model's schema. The last good state is the guard's
copy of the model from when all was well. A decayed model is one whose recent statistics have faded.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from ...model.arrays import State, nest, section, without
from ...model.carrying import carried_model, loses_columns
from ...model.data.schema import Rows, Schema
from ...model.model import Model
from ...store.version import Header, Version
from .guard import Guard
from .verdict import GuardState


def guard_passes(version: Version) -> bool:
    """Whether the guard, as it was saved in `version`, lets that model be promoted."""
    evaluation = section(version.arrays, Guard.name).get("evaluation", ())
    return _status(version.header).passes(evaluating=len(evaluation) > 0)


def guard_with_columns(version: Version, schema: Schema) -> tuple[dict[str, Any], State]:
    """The guard's description and arrays, with a last good state that has the columns of `schema`."""
    description = version.header.guard
    state = section(version.arrays, Guard.name)
    if "last_good" not in description:
        return description, {}
    before = Model.restore(description["last_good"], section(state, "last_good"))
    after = carried_model(before, schema)
    status = _status(version.header)
    if loses_columns(before.schema, schema):  # a higher loss is then no fault of the labels
        growth = _loss_growth(before, after)
        status = replace(status, recent_loss=growth * status.recent_loss, usual_loss=growth * status.usual_loss)
    arrays = nest(last_good=after.state())
    if before.task.outputs == after.task.outputs:
        arrays["evaluation"] = state["evaluation"]
    return {"status": msgspec.to_builtins(status), "last_good": after.describe()}, arrays


def guard_after_rollback(current: Header, source: Header) -> dict[str, Any]:
    """The guard's description, once an operator has brought back the model of `source`.

    If both models have the same task, it keeps the usual loss. Else it would take the loss on wrong labels for usual.
    """
    old = current.origin.schema
    new = source.origin.schema
    if (old.task, old.loss, old.label) != (new.task, new.loss, new.label):
        return {}
    status = _status(current).settled()
    return {"status": msgspec.to_builtins(replace(status, recent_loss=status.usual_loss))}


def _status(header: Header) -> GuardState:
    return msgspec.convert(header.guard.get("status", {}), GuardState)


def _loss_growth(before: Model, after: Model) -> float:
    """The factor, at least 1, by which the loss on a sample of learned events has grown from `before` to `after`."""
    if not before.fallback.sample:
        return 1.0
    loss_before = _sample_loss(before)
    return max(_sample_loss(after) / loss_before, 1.0) if loss_before > 0 else 1.0


def _sample_loss(model: Model) -> float:
    """The summed loss of the decayed model, on the sample of learned events that its fallback keeps."""
    sample = model.fallback.sample
    margins = model.base_margins(model.decayed().predict(Rows(**without(sample, "targets"))))
    return float(sample["weights"] @ model.task.losses(margins, sample["targets"]))
