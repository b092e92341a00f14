"""Format 2 to 3: the sections have other names, and a model that stops learning has its own trees to fall back on."""

from typing import Any

import numpy as np

from ...model.arrays import State, nest, section, without
from ...model.blueprint import Blueprint
from ...model.features.decoding import RowDecoder
from ...model.features.layout import Layout
from ...model.parts.forest import Forest
from ...model.parts.plain_trees import MOST_CATEGORIES, PlainTrees
from ..version import Version
from .renaming import renamed

_RENAMED = {
    "guard.good.": "guard.last_good.",
    "guard.trial": "guard.evaluation",
    "history.": "replay_buffer.",
    "memory.": "entities.",
    "lookout.habits.": "drift_monitor.profile.",
    "lookout.": "drift_monitor.",
    "thrift.resting.evidence.pull": "compute_budget.parts.evidence.gradient",
    "thrift.pace.evidence.pull": "compute_budget.pace.evidence.gradient",
    "thrift.resting.": "compute_budget.parts.",
    "thrift.": "compute_budget.",
    "advice.": "policy.",
    "units.": "target_scale.",
}


def upgraded(version: Version) -> Version:
    arrays, header = renamed(version.arrays, _RENAMED), version.header
    for prefix, description in (("model", header.model), ("guard.last_good", header.guard.get("last_good"))):
        if description and (model := section(arrays, prefix)):
            arrays = {name: own for name, own in arrays.items() if not name.startswith(f"{prefix}.")}
            arrays |= nest(**{prefix: _model(description, model)})
    blueprint = Blueprint.restore(header.model)
    for prefix in ("replay_buffer.latest", "replay_buffer.older"):
        if ring := section(arrays, prefix):
            count, capacity = len(ring["weights"]), max(blueprint.settings.replay_buffer_rows // 2, 1)
            categories = np.zeros((count, len(blueprint.schema.category_names)), np.uint32)  # they were not kept
            cursor = np.array([min(count, capacity) % capacity, min(count, capacity)])
            arrays = nest(**{prefix: {"categories": categories, "cursor": cursor}}) | arrays
    return Version(header, {n: own for n, own in arrays.items() if not n.endswith(".knows_long_run")}, version.logs)


def _model(description: dict[str, Any], state: State) -> State:
    blueprint, state = Blueprint.restore(description), renamed(state, {"mix.": "stacker.", "rest.": "disabled."})
    layout = Layout(blueprint, section(state, "layout"))
    if not layout.sample:  # of ordinary rows, against which reasons are given. One row of medians stands in
        row = RowDecoder(blueprint.schema).blank(1)
        for column, edges in enumerate(own[np.isfinite(own)] for own in state["layout.numeric.edges"]):
            row.numbers[0, column] = edges[(len(edges) - 1) // 2] if len(edges) else np.nan
        state |= nest(layout=nest(sample=layout.arrays(row)))
    # The teacher was its own fallback, with the recent features hidden, and with a weight that two sums give.
    curvature, weighted = state["blend.sums"].tolist()
    if curvature and state["trees.knows_long_run"][0]:
        no_categories = np.zeros((0, MOST_CATEGORIES), np.uint32), np.zeros((0, 32), np.uint8)
        trees = PlainTrees(Forest(**section(state, "trees.forest")), layout.recent, *no_categories)
        weight = np.clip([(weighted + 75) / (curvature + 150)], 0, 0.5)
        state |= nest(fallback=nest(trees=trees.state()) | {"first_weight": weight})
    return without(state, "blend")
