"""A version without what it keeps under the erased keys: in the model, in each stage, and among the waiting events."""

import copy
import time

import numpy as np
from msgspec.structs import replace

from ..learner.labels.erased_logs import erased_logs
from ..learner.sources import Sources
from ..learner.stages import STAGES
from ..model.arrays import State, nest, section
from ..model.erasure import Erasure
from ..store.models import model_of
from ..store.version import Version


def erased_version(version: Version, erasure: Erasure) -> Version:
    """`version` itself stays as it is. Erased events that were still to be learned are counted as `forgotten`."""
    model = model_of(version)
    model.forget(erasure)
    stages = {kind.name: kind.state_without(version, erasure) for kind in STAGES}
    unlearned = {}
    counts = {}
    for name in ("pending", "awaited", "early"):
        unlearned[name], counts[name] = _without_events(section(version.arrays, name), erasure)
    logs, waiting = erased_logs(version.logs, erasure)

    progress = copy.deepcopy(version.header.progress)
    progress.erased_at = time.time()
    progress.waiting -= waiting
    progress.pending = len(unlearned["pending"].get("sources.offsets", ()))
    if forgotten := waiting + counts["pending"]:
        progress.outcomes["forgotten"] = progress.outcomes.get("forgotten", 0) + forgotten
    arrays = nest(model=model.state(), **stages, **unlearned)
    return Version(replace(version.header, progress=progress), arrays, logs)


def _without_events(state: State, erasure: Erasure) -> tuple[State, int]:
    """Events or labels, whose arrays all have a row for each, without the erased. Also how many events those were."""
    if not state:
        return state, 0
    erased = np.zeros(len(next(iter(state.values()))), bool)
    if "events.categories" in state:
        erased |= erasure.of_rows(state["events.categories"])
    if "ids" in state:
        erased |= erasure.has_ids(state["ids"])
    remaining = {} if erased.all() else {name: array[~erased] for name, array in state.items()}
    if "sources.offsets" in state:
        erased &= ~Sources(**section(state, "sources")).corrects  # their events have been counted
    return remaining, int(erased.sum())
