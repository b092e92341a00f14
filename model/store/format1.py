"""Format 1, in which a version is one safetensors file that holds everything. It is converted as it is read."""

from typing import Any

from ..arrays import State

_MODELS = "model.", "guard.good."
_IN_A_MODEL = {
    "features.edges": "layout.numeric.edges",
    "features.keys": "layout.categorical.keys",
    "features.overall": "layout.categorical.overall",
    "features.": "layout.",
    "student.": "network.",
    "teacher.timeless": "trees.knows_long_run",
    "teacher.": "trees.",
    "hedge.": "blend.",
}
_RENAMED = {model + old: model + new for model in _MODELS for old, new in _IN_A_MODEL.items()} | {
    f"{events}.{old}": f"{events}.{new}"
    for events in ("join.events", "pending.events")
    for old, new in (("statistics", "derived"), ("parts", "scores"))
}
_PARTS = {"network": {"gbdt2nn", "catnn"}, "trees": {"teacher"}, "linear": {"linear"}}


def upgrade(model: dict[str, Any], guard: dict[str, Any], saved: State) -> State:
    """The arrays under today's names. The descriptions of the model and of the guard are changed in place."""
    arrays = {_name_today(name): array for name, array in saved.items() if not name.endswith("features.fallbacks")}
    for prefix, description in zip(_MODELS, (model, guard.get("good")), strict=True):
        if description:
            left_out = set(description["settings"]["without"])
            description["parts"] = [part for part, switches in _PARTS.items() if switches - left_out]
            description["counts"]["taught_at"] = int(arrays[prefix + "layout.categorical.overall"][0, 0])
    return arrays


def _name_today(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in _RENAMED.items() if name.startswith(old)), name)
