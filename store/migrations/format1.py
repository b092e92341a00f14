"""Format 1 to 2. In format 1 a version is one safetensors file that holds everything."""

import copy

import numpy as np

from ...model.arrays import State, nest, section, without
from ..log import Log
from ..version import Logs, Version
from .renaming import renamed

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
_EARLY, _JOINED, _HELD = 1, 2, 3  # the kinds of record in the log of labels
_PARTS = {"network": {"gbdt2nn", "catnn"}, "trees": {"teacher"}, "linear": {"linear"}}


def upgraded(version: Version) -> Version:
    header = copy.deepcopy(version.header)
    arrays = renamed({n: array for n, array in version.arrays.items() if ".features.fallbacks" not in n}, _RENAMED)
    for prefix, description in zip(_MODELS, (header.model, header.guard.get("last_good")), strict=True):
        if description:
            left_out = set(description["settings"]["without"])
            description["parts"] = [part for part, switches in _PARTS.items() if switches - left_out]
            description["counts"]["taught_at"] = int(arrays[prefix + "layout.categorical.overall"][0, 0])
    return Version(header, without(arrays, "join"), _logs(section(arrays, "join"), header.origin.to_text()))


def _logs(join: State, origin: str) -> Logs:
    """The join's arrays as the records of its two logs."""
    events, labels = Log(origin), Log(origin)
    kinds = {_EARLY: section(join, "early"), _JOINED: section(join, "joined")}
    if stamps := section(join, "stamps"):
        logged, sources = section(join, "events"), section(join, "sources")
        held = logged.pop("labels")
        kinds[_HELD] = {name: array[~np.isnan(held)] for name, array in (stamps | {"values": held}).items()}
        events.append({"id": stamps["ids"], "time": stamps["times"]} | nest(events=logged, sources=sources))
    for kind, saved in kinds.items():
        if len(ids := saved.get("ids", ())):
            columns = {
                "id": ids,
                "time": saved["times"],
                "label": saved["values"],
                "kind": np.full(len(ids), kind, "u1"),
            }
            labels.append(columns)
    return {"events": events.save(), "labels": labels.save()}
