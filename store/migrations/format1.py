"""Format 1 to 2. In format 1 a version is one safetensors file that holds everything.

A version is a saved state of a learner. Its join holds the events and labels that wait for each other, and from format
2 on it keeps them in logs, which are append-only lists of records.
"""

import copy
import itertools

import numpy as np

from ...model.arrays import State, nest, section, without
from ..log import Log
from ..version import Logs, Version
from .renaming import renamed

_MODELS = "model.", "guard.good."  # the prefixes of the current model and of the last good one
# From an old prefix to the new. The first that matches counts.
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
_EVENTS = "join.events.", "pending.events."
_IN_EVENTS = {"statistics": "derived", "parts": "scores"}
_EARLY, _JOINED, _HELD = 1, 2, 3  # the kinds of record in the log of labels
# A model had each part unless all of these names were in its --without.
_PARTS = {"network": {"gbdt2nn", "catnn"}, "trees": {"teacher"}, "linear": {"linear"}}


def upgraded(version: Version) -> Version:
    """The version in format 2: its arrays renamed, its models' parts listed, and its join turned into logs."""
    header = copy.deepcopy(version.header)
    arrays = {name: array for name, array in version.arrays.items() if ".features.fallbacks" not in name}
    arrays = renamed(arrays, _under(_MODELS, _IN_A_MODEL) | _under(_EVENTS, _IN_EVENTS))
    for prefix, description in zip(_MODELS, (header.model, header.guard.get("last_good")), strict=True):
        if description:
            left_out = set(description["settings"]["without"])
            description["parts"] = [part for part, switches in _PARTS.items() if switches - left_out]
            time_of_last_label = arrays[prefix + "layout.categorical.overall"][0, 0]
            description["counts"]["taught_at"] = int(time_of_last_label)
    return Version(header, without(arrays, "join"), _logs(section(arrays, "join"), header.origin.to_text()))


def _under(prefixes: tuple[str, ...], renames: dict[str, str]) -> dict[str, str]:
    """The same `renames` under each of `prefixes`."""
    return {prefix + old: prefix + new for prefix, (old, new) in itertools.product(prefixes, renames.items())}


def _logs(join: State, origin: str) -> Logs:
    """The join's arrays as the records of its two logs."""
    events = Log(origin)
    labels = Log(origin)
    labels_by_kind = {_EARLY: section(join, "early"), _JOINED: section(join, "joined")}
    if stamps := section(join, "stamps"):
        waiting = section(join, "events")
        held_labels = waiting.pop("labels")  # NaN for an event that has none
        has_label = ~np.isnan(held_labels)
        labels_by_kind[_HELD] = {name: array[has_label] for name, array in (stamps | {"values": held_labels}).items()}
        contents = nest(events=waiting, sources=section(join, "sources"))
        events.append({"id": stamps["ids"], "time": stamps["times"]} | contents)
    for kind, saved in labels_by_kind.items():
        if count := len(saved.get("ids", ())):
            kinds = np.full(count, kind, "u1")
            labels.append({"id": saved["ids"], "time": saved["times"], "label": saved["values"], "kind": kinds})
    return {"events": events.save(), "labels": labels.save()}
