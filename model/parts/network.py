"""DeepGBM as a part. Bootstrap trains it; here it predicts and follows the online loss."""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, State, nest, section
from ..blueprint import Blueprint
from ..changes import ALL_COLUMNS, NO_COLUMNS, Coarse
from ..column_map import ColumnMap
from ..features.encoder import TrainingBatch
from ..features.first_values import FirstValues
from ..features.layout import Layout
from ..network import surgery
from ..network.backprop import fit_ramps
from ..network.descent import Descent
from ..network.student import Activations, Student
from .part import Encoded, Part


class _Forward(NamedTuple):
    slots: Array  # whose embeddings were looked up
    activations: Activations
    dense: Array


class Network(Part[_Forward]):
    name, switches, score_names = "network", ("gbdt2nn", "catnn"), ("DeepGBM",)
    optional_from, learns_from = 0, "a sample"

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._blueprint, self._layout, self._tables = blueprint, layout, layout.tables
        self._student = Student(blueprint.task, state)
        readout = self._student.weights.get("gbdt2nn.readout.weight")
        self.embedding_size = 0 if readout is None else readout.size
        self._added = FirstValues(section(state, "added"))

    def state(self) -> State:
        return self._student.state() | nest(added=self._added.state)

    def state_with_columns(self, columns: ColumnMap, layout: Layout) -> State:
        table = layout.tables["embeddings"]
        layout.tables["embeddings"] = columns.with_classes(table, columns.outputs + table.shape[1] // 3 * np.arange(3))
        added = self._added.with_columns(columns.features) if self.embedding_size else {}
        return surgery.with_columns(self._student.state(), columns) | nest(added=added)

    def coarse(self) -> Coarse:
        weights = dict.fromkeys(nest(network=nest(weights=self._student.weights)), NO_COLUMNS)
        optimiser = slice(self._tables["embeddings"].shape[1] // 3, None)
        return weights | {"network.moments": ALL_COLUMNS, "layout.tables.embeddings": optimiser}

    def prepare(self, encoded: Encoded) -> _Forward:
        slots = self._layout.embedding_slots(encoded.slots)
        return _Forward(slots, self._student.forward(encoded.dense, self._tables["embeddings"], slots), encoded.dense)

    def scores(self, encoded: Encoded, work: _Forward) -> Array:
        return work.activations.scores[:, None]

    def embeddings(self, work: _Forward) -> Array:
        assert work.activations.gbdt2nn
        return np.concatenate(work.activations.gbdt2nn.values[-1], axis=1)

    def learn(self, batch: TrainingBatch, work: _Forward) -> bool:
        settings, embeddings = self._blueprint.settings, self._tables["embeddings"]
        with np.errstate(all="ignore"):
            by_row = self._student.backward(work.activations, batch.targets, batch.weights)
        # A mini-batch that closed early has a noisier gradient, and takes a shorter step.
        scale = min(1.0, len(batch.targets) / settings.online_batch_size) ** 0.5
        finite = self._student.step(by_row, embeddings, work.slots, Descent.online(settings), scale)
        # An id starts from its fallback, so that its predictions do not jump when it earns an embedding.
        young = work.slots != batch.slots
        embeddings[batch.slots[young]] = embeddings[work.slots[young]]
        for feature, values in self._added.add(work.dense):
            ramps = section(self._student.state(), "constants.gbdt2nn.encoding")
            fit_ramps(ramps["centres"][feature], ramps["slopes"][feature], values, settings.input_pieces)
        return finite
