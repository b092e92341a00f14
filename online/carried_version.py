"""A version with other columns: for `deepgbm columns`, and for scorers that must stay with a version from before it.

A version is a saved state of the model and of the stages around it. A scorer is a process that only predicts.
"""

from msgspec.structs import replace

from ..learner.stages import STAGES
from ..learner.training.refits import refit_now
from ..learner.training.replay_buffer_stage import ReplayBufferStage
from ..model.arrays import nest, section, without
from ..model.carrying import loses_columns, rearranged
from ..model.data.schema import Schema
from ..model.model import Model
from ..store.version import Version


def carried_version(version: Version, schema: Schema, *, refit: bool = False) -> Version:
    """`version` with its model and its stages' states carried over to the columns of `schema`.

    A model that loses a column is reweighed to predict as it did. With `refit`, it first gets new trees.
    """
    if version.header.origin.schema == schema:
        return version
    old = Model.restore(version.header.model, section(version.arrays, "model"))
    model, old_layout = rearranged(old, schema)
    arrays = version.arrays
    if old_layout:  # else only names differ, and the arrays stay
        stages = {}
        for kind in STAGES:
            stages[kind.name] = kind.state_with_columns(section(arrays, kind.name), old_layout, model.layout)
        if loses_columns(old.schema, schema):
            if refit:
                refit_now(model, stages[ReplayBufferStage.name])
            model.imitate(old)
        arrays = without(arrays, "model", *stages) | nest(model=model.state(), **stages)
    return Version(replace(version.header, model=model.describe()), arrays, version.logs)
