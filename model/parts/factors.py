"""CatNN's factorisation machine as a Kalman filter: it finds which ids go together, from few events of each pair.

Gradient steps of one size are too short for a new id and too long for an old one, and factors that start near zero
give each other no gradient. A filter moves each weight by how uncertain it is, so an id finds its place within its
first labels.
"""

from typing import Self

import numpy as np

from ..arrays import Array, State
from ..blueprint import Blueprint
from ..changes import Coarse
from ..column_map import UNSEEN_SCORE, ColumnMap, destinations
from ..compiled import compiled
from ..evidence import evidence_between, with_evidence
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..features.slots import Touches
from ..losses import Loss, safe_curvature
from .part import Encoded, Part

_FIELDS = 4  # that have factors: those with the most values, whose pairs are too many to learn one by one
_FACTORS, _FEWEST_FACTORS = 8, 2  # the classes share them out
_FACTOR_PRIOR, _FIRST_SPREAD = 0.5, 0.15  # a variance, and the factors' first spread as a share of its root
_SINGLE_PRIOR = 0.5  # a variance that the fields share
_DRIFT = 1e-4  # the share of its prior variance that a weight regains with each of its labels
_LEVEL_DRIFT = 4e-4


class Factors(Part[None]):
    """A slot's row is [output, (its own weight, then its factors), (mean, share of the prior variance lost)]."""

    name, switches, score_names = "factors", ("factors",), ("factor pairs", "factor singles")
    first_share, learns_from = 0, "evidence"
    optional_from = 65_536  # it takes long to find which ids go together

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._task, self._layout, self._tables = blueprint.task, layout, layout.tables
        self._level, self._paired = state["level"], state["paired"]

    @classmethod
    def used_by(cls, blueprint: Blueprint) -> bool:
        several_ids = len(blueprint.schema.categorical) > 1
        return several_ids and blueprint.settings.preset != "paper" and super().used_by(blueprint)

    @classmethod
    def start(cls, blueprint: Blueprint, layout: Layout, gains: dict[str | None, float], table: TrainingBatch) -> Self:
        outputs = blueprint.task.outputs
        width = 2 * outputs * (1 + max(_FACTORS // outputs, _FEWEST_FACTORS))
        layout.tables["factors"] = np.zeros((len(layout.tables), width), np.float32)
        paired = np.argsort(-layout.table_variety, kind="stable")[:_FIELDS]
        return cls(blueprint, layout, {"level": np.zeros((outputs, 2)), "paired": paired})

    def state(self) -> State:
        return {"level": self._level, "paired": self._paired}

    def state_with_columns(self, columns: ColumnMap, layout: Layout) -> State:
        table, paired = layout.tables["factors"], destinations(columns.fields, self._paired)
        layout.tables["factors"] = columns.with_classes(table, table.shape[1], table.shape[1] // columns.outputs)
        best = np.argsort(-layout.table_variety, kind="stable")[:_FIELDS].tolist()
        paired = list(dict.fromkeys([*paired[paired >= 0].tolist(), *best]))[: 2 * _FIELDS]
        level = columns.with_classes(self._level, columns.outputs, axis=0)
        level[columns.outputs :, 0] = UNSEEN_SCORE
        return {"level": level, "paired": np.array(paired)}

    def coarse(self) -> Coarse:
        return {"layout.tables.factors": slice(1, None, 2)}  # the variances

    def prepare(self, encoded: Encoded) -> None:
        pass

    def scores(self, encoded: Encoded, work: None) -> Array:
        return _scores(self._rows(), encoded.slots, self._paired, self._level)

    def learn(self, batch: TrainingBatch, work: None) -> bool:
        keys, rows = self._layout.keys(batch.rows, batch.slots), self._rows()
        _learn(rows, batch.slots, keys, self._paired, self._level, batch.targets, batch.weights, self._task.loss)
        return True

    def evidence(self, base: Self, touched: Touches) -> State:
        after = self._rows()[touched.slots]
        before = base._tables.rows("factors", touched.slots).reshape(after.shape)
        return {
            "slots": evidence_between(_drifted(before, _DRIFT, touched.sightings[:, None, None]), after),
            "level": evidence_between(_drifted(base._level, _LEVEL_DRIFT, touched.events), self._level),
        }

    def add_evidence(self, evidence: State, touched: Touches) -> None:
        rows, slots = self._rows(), touched.slots
        rows[slots] = with_evidence(_drifted(rows[slots], _DRIFT, touched.sightings[:, None, None]), evidence["slots"])
        self._level[:] = with_evidence(_drifted(self._level, _LEVEL_DRIFT, touched.events), evidence["level"])

    def _rows(self) -> Array:
        table = self._tables["factors"]
        return table.reshape(len(table), self._task.outputs, -1, 2)


def _drifted(weights: Array, drift: float, labels: Array | int) -> Array:
    drifted = weights.astype(np.float64)
    drifted[..., 1] *= (1 - drift) ** labels
    return drifted


@compiled(nogil=True)
def _scores(table: Array, slots: Array, paired: Array, level: Array) -> Array:
    scores = np.zeros((len(slots), 2, len(level)))
    for event in range(len(slots)):
        for output in range(len(level)):
            pairs, singles = 0.0, level[output, 0]
            for factor in range(1, table.shape[2]):
                total = 0.0
                for field in paired:
                    value = table[slots[event, field], output, factor, 0]
                    pairs, total = pairs + value * total, total + value
            for field in range(slots.shape[1]):
                singles += table[slots[event, field], output, 0, 0]
            scores[event, 0, output], scores[event, 1, output] = pairs, singles
    return scores


@compiled()
def _scatter(row: Array, key: int, spread: float) -> None:
    """A value's first factors come from its key, so they do not depend on when it was first seen."""
    u = np.uint64
    for output in range(row.shape[0]):
        for factor in range(1, row.shape[1]):
            mixed = (u(key) + u(output * row.shape[1] + factor) * u(0x9E3779B97F4A7C15)) * u(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> u(29))) * u(0x94D049BB133111EB)
            row[output, factor, 0] = spread * 12**0.5 * (mixed / 2.0**64 - 0.5)


@compiled(nogil=True, error_model="numpy")
def _learn(
    table: Array,
    slots: Array,
    keys: Array,
    paired: Array,
    level: Array,
    targets: Array,
    weights: Array,
    loss: Loss,
) -> None:
    outputs, size, fields = len(level), table.shape[2], slots.shape[1]
    prior, single = _FACTOR_PRIOR / (len(paired) * (len(paired) - 1) / 2) ** 0.25, _SINGLE_PRIOR / fields
    expected, variances, sums = np.empty(outputs), np.empty(outputs), np.empty((outputs, size))
    for event in range(len(slots)):
        for field in paired:
            if table[slots[event, field], 0, 1, 0] == 0:
                _scatter(table[slots[event, field]], keys[event, field], _FIRST_SPREAD * prior**0.5)
        for output in range(outputs):
            mean, variance = level[output, 0], 1 - level[output, 1]
            for field in range(fields):
                slot = slots[event, field]
                mean += table[slot, output, 0, 0]
                variance += single * (1 - table[slot, output, 0, 1])
            for factor in range(1, size):
                total = 0.0
                for field in paired:
                    value = table[slots[event, field], output, factor, 0]
                    mean, total = mean + value * total, total + value
                for field in paired:
                    slot = slots[event, field]
                    others = total - table[slot, output, factor, 0]
                    variance += prior * (1 - table[slot, output, factor, 1]) * others * others
                sums[output, factor] = total
            expected[output], variances[output] = mean, variance
        loss.link(expected)
        for output in range(outputs):
            error = -loss.gradient(expected[output], targets[event, output])
            spread = safe_curvature(loss, loss.curvature(expected[output], targets[event, output]), error)
            damping = weights[event] / (1 + weights[event] * spread * variances[output])
            step, certainty = error * damping, spread * damping
            kept = 1 - level[output, 1]
            level[output, 0] += kept * step
            level[output, 1] = (level[output, 1] + kept * kept * certainty) * (1 - _LEVEL_DRIFT)
            for field in range(fields):
                _move(table, slots[event, field], output, 0, single, 1.0, step, certainty)
            for field in paired:
                slot = slots[event, field]
                for factor in range(1, size):
                    others = sums[output, factor] - table[slot, output, factor, 0]
                    _move(table, slot, output, factor, prior, others, step, certainty)


@compiled(inline="always")
def _move(
    table: Array, slot: int, output: int, place: int, prior: float, slope: float, step: float, certainty: float
) -> None:
    lost = table[slot, output, place, 1]
    gain = prior * (1 - lost) * slope
    table[slot, output, place, 0] += gain * step
    table[slot, output, place, 1] = (lost + (1 - lost) * gain * slope * certainty) * (1 - _DRIFT)
