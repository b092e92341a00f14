"""Format 2 to 3: the sections have other names, and a model that stops learning has its own trees to fall back on.

A version is a saved state of a learner, and a section is its arrays whose names share a prefix. The replay buffer holds
the events that are kept for refitting the trees.
"""

from typing import Any

import numpy as np

from ...model.arrays import Array, State, nest, section, without
from ...model.blueprint import Blueprint
from ...model.data.schema import Rows
from ...model.fallback import new_fallback_state
from ...model.features.decoding import RowDecoder
from ...model.features.layout import Layout
from ...model.parts.forest import Forest
from ...model.parts.plain_trees import MOST_CATEGORIES, NO_CATEGORY, PlainTrees
from ..version import Version
from .format3 import with_salts
from .renaming import renamed

# From an old prefix to the new. The first that matches counts.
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
_RENAMED_IN_A_MODEL = {"mix.": "stacker.", "rest.": "disabled."}

# Format 2 blended its teacher in by a Newton estimate of the weight. These must stay as that release had them.
_PRIOR_CURVATURE = 150
_PRIOR_WEIGHT = 0.5
_LARGEST_WEIGHT = 0.5


def upgraded(version: Version) -> Version:
    """The version in format 3: its arrays renamed, and its models and replay buffer given what they lacked."""
    header = version.header
    arrays = renamed(version.arrays, _RENAMED)
    for prefix, description in (("model", header.model), ("guard.last_good", header.guard.get("last_good"))):
        model = section(arrays, prefix)
        if description and model:
            arrays = {name: array for name, array in arrays.items() if not name.startswith(f"{prefix}.")}
            arrays |= nest(**{prefix: _model(description, model)})
    blueprint = Blueprint.restore(header.model)
    for prefix in ("replay_buffer.latest", "replay_buffer.older"):
        if ring := section(arrays, prefix):
            arrays = nest(**{prefix: _missing_from_ring(blueprint, len(ring["weights"]))}) | arrays
    arrays = {name: array for name, array in arrays.items() if not name.endswith(".knows_long_run")}
    return Version(header, arrays, version.logs)


def _missing_from_ring(blueprint: Blueprint, count: int) -> State:
    """What a half of the replay buffer with `count` rows did not save: its cursor, and the rows' categories."""
    capacity = max(blueprint.settings.replay_buffer_rows // 2, 1)
    kept = min(count, capacity)
    return {
        "categories": np.zeros((count, len(blueprint.schema.category_names)), np.uint32),
        "cursor": np.array([kept % capacity, kept]),
    }


def _model(description: dict[str, Any], state: State) -> State:
    """One model's arrays in format 3."""
    blueprint = Blueprint.restore(description)
    state = with_salts(renamed(state, _RENAMED_IN_A_MODEL))  # today's layout cannot be made without them
    layout = Layout(blueprint, section(state, "layout"))
    if not layout.sample:  # of ordinary rows, against which reasons are given
        medians = _row_of_medians(blueprint, state["layout.numeric.edges"])
        state |= nest(layout=nest(sample=layout.arrays(medians)))
    return without(state, "blend") | nest(fallback=_fallback(blueprint, layout, state))


def _row_of_medians(blueprint: Blueprint, edges: Array) -> Rows:
    """One row in which each number is the middle one of its buckets' `edges` [columns, edges]. All else is missing."""
    row = RowDecoder(blueprint.schema).blank(1)
    for column, padded in enumerate(edges):
        finite = padded[np.isfinite(padded)]
        if len(finite):
            row.numbers[0, column] = finite[(len(finite) - 1) // 2]
    return row


def _fallback(blueprint: Blueprint, layout: Layout, state: State) -> State:
    """The state of a fallback that predicts as the old blend did.

    The teacher was its own fallback, with the recent features hidden. No sample of events was kept to choose its
    weight by, so that is given: it follows from two sums.
    """
    curvature, weighted = state["blend.sums"].tolist()
    if not (curvature and state["trees.knows_long_run"][0]):
        return new_fallback_state()
    trees = PlainTrees(
        forest=Forest(**section(state, "trees.forest")),
        hidden=layout.recent,
        known=np.full((len(blueprint.schema.category_names), MOST_CATEGORIES), NO_CATEGORY, np.uint32),
        goes_left=np.zeros((0, 1), np.uint8),  # the teacher has no split on a category
    )
    weight = (weighted + _PRIOR_WEIGHT * _PRIOR_CURVATURE) / (curvature + _PRIOR_CURVATURE)
    return new_fallback_state() | nest(trees=trees.state()) | {"first_weight": np.clip([weight], 0, _LARGEST_WEIGHT)}
