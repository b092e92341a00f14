"""DeepGBM as a part. Bootstrap trains it; here it predicts and follows the online loss.

The network itself is a `Student`. Its embedding table lies among the layout's tables, with a row for each slot. A row's
first third is its weights, and the rest is the optimiser's state.

A slot stands for one category, or id, or for one bucket of a number. The network has two branches: GBDT2NN reads some
dense features, and CatNN the slots' embeddings with all of them. A scorer is a process that only predicts.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, State, nest, section
from ..axes import Added, Axes
from ..blueprint import Blueprint
from ..changes import ALL_COLUMNS, NO_COLUMNS, Coarse
from ..examples import ReplayExamples
from ..features.encoder import TrainingBatch
from ..features.first_values import FirstValues
from ..features.layout import Layout
from ..network import surgery
from ..network.backprop import fit_ramps
from ..network.descent import Descent
from ..network.student import Activations, Student, embedding_row_names
from .part import Encoded, Part


class _Forward(NamedTuple):
    """A forward pass, kept for the update."""

    slots: Array  # whose embeddings were looked up
    activations: Activations
    dense: Array


class Network(Part[_Forward]):
    name = "network"
    switches = ("gbdt2nn", "catnn")
    score_names = ("DeepGBM",)
    optional_from = 0

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._blueprint = blueprint
        self._layout = layout
        self._tables = layout.tables
        self._student = Student(blueprint.task, state)
        readout = self._student.weights.get("gbdt2nn.readout.weight")
        self.embedding_size = 0 if readout is None else readout.size
        self._added = FirstValues(section(state, "added"))  # of added features, to fit their input ramps

    def state(self) -> State:
        return self._student.state() | nest(added=self._added.state)

    def axes(self, layout: Layout) -> dict[str, Axes]:
        return surgery.axes(layout) | nest(added=FirstValues.axes(layout.features))

    def table_axes(self, layout: Layout) -> dict[str, Axes]:
        weights_in_row = self._tables["embeddings"].shape[1] // 3
        embedding_size = weights_in_row - self._blueprint.task.outputs
        return {"embeddings": Axes("slots", embedding_row_names(layout.blueprint.task.outputs, embedding_size))}

    def adapt(self, added: Added) -> None:
        """Connect the network to the added features and fields, and begin to gather those features' values."""
        state = surgery.connected(self._student.state(), added, self._blueprint.settings)
        self._student = Student(self._blueprint.task, state)
        self._added.adapt(added.features)

    def coarse(self) -> Coarse:
        """The arrays that scorers may get at low precision, each with the columns that they do not need.

        They need the weights to a few digits only, and none of the optimiser's state.
        """
        weights = dict.fromkeys(nest(network=nest(weights=self._student.weights)), NO_COLUMNS)
        optimiser = slice(self._tables["embeddings"].shape[1] // 3, None)
        unneeded = dict.fromkeys(("network.moments", "network.lead"), ALL_COLUMNS)
        return weights | unneeded | {"layout.tables.embeddings": optimiser}

    def prepare(self, encoded: Encoded) -> _Forward:
        """Run the network. An id that has no embedding of its own yet uses its column's fallback."""
        slots = self._layout.embedding_slots(encoded.slots)
        activations = self._student.forward(encoded.dense, self._tables["embeddings"], slots)
        return _Forward(slots, activations, encoded.dense)

    def scores(self, encoded: Encoded, work: _Forward) -> Array:
        return work.activations.scores[:, None]

    def embeddings(self, work: _Forward) -> Array:
        """GBDT2NN's leaf embeddings of all groups, side by side: [n, groups * leaf embedding]."""
        assert work.activations.gbdt2nn
        by_event = work.activations.gbdt2nn.values[-1].swapaxes(0, 1).copy()
        return by_event.reshape(len(by_event), self.embedding_size)

    def learn(self, batch: TrainingBatch, work: _Forward) -> bool:
        """One step of gradient descent on the task loss. False if it was discarded for not being finite."""
        settings = self._blueprint.settings
        embeddings = self._tables["embeddings"]
        with np.errstate(all="ignore"):
            row_gradients = self._student.backward(work.activations, batch.targets, batch.weights)
        # A mini-batch that closed early has a noisier gradient, and takes a shorter step.
        scale = min(1.0, len(batch.targets) / settings.online_batch_size) ** 0.5
        finite = self._student.step(row_gradients, embeddings, work.slots, Descent.online(settings), scale)
        # An id starts from its fallback, so that its predictions do not jump when it earns an embedding.
        used_fallback = work.slots != batch.slots
        embeddings[batch.slots[used_fallback]] = embeddings[work.slots[used_fallback]]
        self._fit_added_features(work.dense)
        return finite

    def replay(self, examples: ReplayExamples, random: np.random.Generator) -> None:
        """One step on rows that it has learned before. Rare ids are mostly hidden, so as not to be learned by heart."""
        layout = self._layout
        slots = layout.embedding_slots(layout.replayed_slots(examples))
        slots = layout.with_ids_dropped(slots, random)
        self._student.replay(examples, self._tables["embeddings"], slots, Descent.online(self._blueprint.settings))
        self._tables.touched.add(slots)

    def _fit_added_features(self, dense: Array) -> None:
        """Gather the values of features that were added after the bootstrap, and fit their ramps when enough came."""
        pieces_of_branches = {"gbdt2nn": self._blueprint.settings.input_pieces, "catnn": 0}
        for feature, values in self._added.add(dense):
            for branch, pieces in pieces_of_branches.items():
                if ramps := section(self._student.state(), f"constants.{branch}.encoding"):
                    fit_ramps(ramps["centres"][feature], ramps["slopes"][feature], values, pieces)
