"""Format 3 to 4: arrays that could be absent are always saved, and the block filter's keys are hashes.

A version is a saved state of a learner, and a section is its arrays whose names share a prefix. `format3_logs` converts
the logs of its join.
"""

import numpy as np

from ...model.arrays import Array, State, nest, section, without
from ...model.blueprint import Blueprint
from ...model.features.layout import Layout
from ...model.parts.block_table import hashed_keys
from ...model.parts.plain_trees import MOST_CATEGORIES, NO_CATEGORY
from ..version import Version
from .format3_logs import upgraded_logs

# The keys of the latest labelled events, by which a corrected label finds its event's weight in a section's counts.
_KEYS_OF_COUNTS = {"policy": ("alert_keys", "positive_keys"), "quantiles": ("covered_keys",)}
_NOWCAST = "slow_outcomes.nowcast"


def upgraded(version: Version) -> Version:
    """The version in format 4."""
    header = version.header
    arrays = dict(version.arrays)
    for prefix, description in (("model", header.model), ("guard.last_good", header.guard.get("last_good"))):
        model = section(arrays, prefix)
        if description:
            description["settings"].setdefault("deep_features", False)  # its CatNN reads the embeddings alone
        if description and model:
            arrays |= nest(**{prefix: _model(Blueprint.restore(description), model)})
    for prefix, names in _KEYS_OF_COUNTS.items():
        if section(arrays, prefix):
            arrays |= {f"{prefix}.{name}": np.zeros(0) for name in names}
    if nowcast := section(arrays, _NOWCAST):
        arrays = {name: array for name, array in arrays.items() if not name.startswith(_NOWCAST)}
        arrays |= nest(**{_NOWCAST: _nowcast(nowcast)})
    if "replay_buffer.latest.categories" in arrays:
        arrays |= _whole_hashes(arrays)
    return Version(header, arrays, upgraded_logs(version.logs))


def with_salts(model: State) -> State:
    """A model's arrays with the salts of its text filter. Until the columns changed, each was its group's place."""
    priors = model.get("layout.text.filter.priors")
    if priors is None:
        return model
    return {"layout.text.filter.salts": np.arange(len(priors))} | model


def _model(blueprint: Blueprint, saved: State) -> State:
    """One model's arrays in format 4."""
    model = dict(with_salts(saved))
    if "linear.pairs" in model and "linear.spans" not in model:  # all pairs shared the whole table
        model["linear.spans"] = np.tile([0, len(model["linear.pairs"])], (len(model["linear.paired"]), 1))
    if not len(model.get("layout.table_variety", ())):  # a model that began in format 1 has not counted it
        fields = Layout(blueprint, section(model, "layout")).fields
        model["layout.table_variety"] = np.zeros(len(fields))
    known = model.get("fallback.trees.known")
    if known is not None and not len(known):  # trees that began in format 2 split on no category
        columns = len(blueprint.schema.category_names)
        model["fallback.trees.known"] = np.full((columns, MOST_CATEGORIES), NO_CATEGORY, np.uint32)
    if block_filter := section(model, "interactions.filter"):
        model["interactions.filter.keys"] = _hashed_block_keys(block_filter["keys"], block_filter["groups"])
    return model


def _whole_hashes(arrays: State) -> State:
    """The categories in the replay buffer, which had only the low halves of their hashes. The ids have the rest."""
    ids = arrays["model.layout.categorical.keys"]
    by_low_half = dict(zip(ids.astype(np.uint32).tolist(), ids.tolist(), strict=True))
    whole = {}
    for name in arrays.keys() & {"replay_buffer.latest.categories", "replay_buffer.older.categories"}:
        hashes = [by_low_half.get(low_half, low_half) for low_half in arrays[name].ravel().tolist()]
        whole[name] = np.array(hashes, np.uint64).reshape(arrays[name].shape)
    return whole


def _nowcast(saved: State) -> State:
    """The nowcast's arrays, with its sample in a section of its own. The times of its labels were not kept."""
    stride, clock, since_run, turn, open_share = saved["counts"].tolist()
    sample = without(saved, "counts", "offsets")
    events = len(sample.get("ids", ()))
    if events:
        sample["reported_at"] = np.full(events, np.nan)
    sample["counts"] = np.array([stride, clock])
    return nest(sample=sample) | {
        "counts": np.array([since_run, turn, open_share, events]),
        "offsets": saved["offsets"],
    }


def _hashed_block_keys(values: Array, groups: Array) -> Array:
    """The keys of the blocks that had these `values` as keys, or 0 if they were free. Each block stays where it is.

    A row of `groups` begins with the group's first block and its count of blocks. Those of a dropped group become free.
    """
    keys = np.zeros_like(values)
    for first_block, blocks in groups[:, :2].tolist():
        taken = first_block + np.flatnonzero(values[first_block : first_block + blocks])
        keys[taken] = hashed_keys(values[taken], np.array([first_block]))
    return keys
