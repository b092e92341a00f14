"""The linear part: weights for every slot and for pairs of important fields, stepped event by event.

It is a Kalman filter with a diagonal covariance. Every weight drifts back to zero, and its variance back to
the prior, with its own time constant; a step moves each weight in proportion to its variance.
"""

from typing import NamedTuple, Self

import numpy as np

from ..arrays import Array, State
from ..blueprint import Blueprint
from ..changes import Coarse
from ..column_map import ADDED, UNSEEN_SCORE, ColumnMap, destinations
from ..compiled import REORDERED, compiled
from ..evidence import aged, evidence_between, with_evidence
from ..fading import left_after
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..features.slots import Touches
from ..losses import Loss
from .part import Encoded, Part


class _Drift(NamedTuple):
    prior: float  # a variance, shared among the weights of that kind that an event uses
    events: float  # the time constant


_PAIR_ROWS = 2**16
_SLOW, _FAST, _LEVEL, _PAIRS = _Drift(2.0, 1e6), _Drift(0.3, 1e3), _Drift(0.2, 500.0), _Drift(0.5, 1e5)
_DRIFTS = {"slots": (_SLOW, _FAST), "pairs": (_PAIRS,), "bias": (_SLOW, _LEVEL)}


class Linear(Part[Array]):
    """A row is the time of its last step, then [speed, output, (mean, share of the prior variance lost)].

    A slot's row and the bias have a slow and a fast speed. A pair, which is hashed to its row, has one. The
    part's work is the row of each pair.
    """

    name, switches, score_names = "linear", ("linear",), ("slow linear", "fast linear", "level")
    learns_from = "evidence"

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._task, self._layout, self._tables = blueprint.task, layout, layout.tables
        self._bias, self._pairs, self._paired = state["bias"], state["pairs"], state["paired"]
        # For each paired field, the first row and the rows of its pairs with the earlier ones.
        self._spans = state.get("spans", np.tile([0, len(self._pairs)], (len(self._paired), 1)))

    @classmethod
    def start(cls, blueprint: Blueprint, layout: Layout, gains: dict[str | None, float], table: TrainingBatch) -> Self:
        outputs = blueprint.task.outputs
        paired = np.argsort([-gains[column] for column in layout.fields], kind="stable")[
            : blueprint.settings.paired_columns
        ]
        pairs = np.zeros((_PAIR_ROWS // outputs if len(paired) > 1 else 0, 1 + 2 * outputs))
        layout.tables.add("linear", 1 + 4 * outputs)
        return cls(blueprint, layout, {"bias": np.zeros((1, 1 + 4 * outputs)), "pairs": pairs, "paired": paired})

    def state(self) -> State:
        return {"bias": self._bias, "pairs": self._pairs, "paired": self._paired, "spans": self._spans}

    def state_with_columns(self, columns: ColumnMap, layout: Layout) -> State:
        """The pairs of added fields get rows of their own, or they would start from the weights of others."""
        paired, ends = destinations(columns.fields, self._paired), 1 + 2 * columns.outputs * np.arange(1, 3)
        room = max(0, 2 * columns.new.settings.paired_columns - int((paired >= 0).sum()))
        added = np.flatnonzero(columns.fields == ADDED)[:room]
        rows = _PAIR_ROWS // 2 // columns.outputs * bool(len(added))
        layout.tables["linear"] = columns.with_classes(layout.tables["linear"], ends, 2)
        bias = columns.with_classes(self._bias, ends, 2)
        bias[0, ends[0] : ends[0] + 2 * columns.added_classes : 2] = UNSEEN_SCORE
        return {
            "bias": bias,
            "pairs": np.pad(columns.with_classes(self._pairs, ends[0], 2), ((0, rows), (0, 0))),
            "paired": np.append(paired[paired >= 0], added),
            "spans": np.vstack([self._spans[paired >= 0], np.tile([len(self._pairs), rows], (len(added), 1))]),
        }

    def coarse(self) -> Coarse:
        return dict.fromkeys(("layout.tables.linear", "linear.pairs"), slice(2, None, 2))  # the variances

    def prepare(self, encoded: Encoded) -> Array:
        return _hash_pairs(self._layout.keys(encoded.rows, encoded.slots), self._paired, self._spans)

    def scores(self, encoded: Encoded, work: Array) -> Array:
        weights = self._tables["linear"], encoded.slots.view(np.uint64), self._bias, self._pairs, work
        return _scores(*weights, float(encoded.clock), self._task.outputs)

    def learn(self, batch: TrainingBatch, work: Array) -> bool:
        weights = self._tables["linear"], batch.slots.view(np.uint64), self._bias, self._pairs, work
        _learn(*weights, float(batch.clock), batch.targets, batch.weights, self._task.loss)
        return True

    def evidence(self, base: Self, touched: Touches) -> State:
        pairs, outputs = np.flatnonzero(self._pairs[:, 0] != base._pairs[:, 0]), self._task.outputs
        both = {
            "slots": (base._tables.rows("linear", touched.slots), self._tables["linear"][touched.slots]),
            "pairs": (base._pairs[pairs], self._pairs[pairs]),
            "bias": (base._bias, self._bias),
        }
        found: State = {"pair_rows": pairs.astype(np.int32)}
        for name, (before, after) in both.items():
            now = after[:, 0]
            found[name] = evidence_between(_aged(before, now, name, outputs), _aged(after, now, name, outputs))
            found[f"{name}_ages"] = (touched.clock - now).astype(np.float32)
        return found

    def add_evidence(self, evidence: State, touched: Touches) -> None:
        tables = {"slots": self._tables["linear"], "pairs": self._pairs, "bias": self._bias}
        for (name, table), rows in zip(tables.items(), (touched.slots, evidence["pair_rows"], [0]), strict=True):
            before = table[rows]
            now = before[:, 0] = np.maximum(before[:, 0], touched.clock - evidence[f"{name}_ages"].astype(float))
            weights = with_evidence(_aged(table[rows], now, name, self._task.outputs), evidence[name])
            before[:, 1:] = weights.reshape(len(before), table.shape[1] - 1)
            table[rows] = before


def _aged(rows: Array, now: Array, name: str, outputs: int) -> Array:
    """[rows, speeds, outputs, 2]"""
    time_constants = np.array([drift.events for drift in _DRIFTS[name]])
    left = left_after((now - rows[:, 0])[:, None, None] / time_constants[:, None], 1.0)
    return aged(rows[:, 1:].reshape(len(rows), len(time_constants), outputs, 2), left)


@compiled(nogil=True)
def _hash_pairs(keys: Array, paired: Array, spans: Array) -> Array:
    u = np.uint64
    hashed = np.empty((len(keys), len(paired) * (len(paired) - 1) // 2), np.uint64)
    for event in range(len(keys)):
        place = 0
        for index, first in enumerate(paired):
            for second in paired[:index]:
                mixed = (keys[event, first] * u(0x9E3779B97F4A7C15) + keys[event, second]) * u(0xBF58476D1CE4E5B9)
                hashed[event, place] = u(spans[index, 0]) + (((mixed >> u(32)) * u(spans[index, 1])) >> u(32))
                place += 1
    return hashed


@compiled(nogil=True, error_model="numpy")
def _scores(
    table: Array, slots: Array, bias: Array, pairs: Array, pair_slots: Array, now: float, outputs: int
) -> Array:
    scores = np.empty((len(slots), 3, outputs))
    # The rows lie far apart. Fetched in a loop that does nothing else, many are on their way at once.
    pairs_left = np.empty(pair_slots.shape)
    for event in range(len(slots)):
        for pair in range(pair_slots.shape[1]):
            pairs_left[event, pair] = pairs[pair_slots[event, pair], 0]
    for event in range(len(slots)):
        for pair in range(pair_slots.shape[1]):
            pairs_left[event, pair] = left_after(now - pairs_left[event, pair], _PAIRS.events)
    for event in range(len(slots)):
        for output in range(outputs):
            first, second = 1 + 2 * output, 1 + 2 * (outputs + output)
            slow, fast = left_after(now - bias[0, 0], _SLOW.events) * bias[0, first], 0.0
            for field in range(slots.shape[1]):
                slot = slots[event, field]
                slow += left_after(now - table[slot, 0], _SLOW.events) * table[slot, first]
                fast += left_after(now - table[slot, 0], _FAST.events) * table[slot, second]
            for pair in range(pair_slots.shape[1]):
                slow += pairs_left[event, pair] * pairs[pair_slots[event, pair], first]
            scores[event, 0, output], scores[event, 1, output] = slow, fast
            scores[event, 2, output] = left_after(now - bias[0, 0], _LEVEL.events) * bias[0, second]
    return scores


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def _learn(
    table: Array,
    slots: Array,
    bias: Array,
    pairs: Array,
    pair_slots: Array,
    clock: float,
    targets: Array,
    weights: Array,
    loss: Loss,
) -> None:
    outputs, fields, pair_count = targets.shape[1], slots.shape[1], pair_slots.shape[1]
    slow, fast, paired = _SLOW.prior / fields, _FAST.prior / fields, _PAIRS.prior / max(pair_count, 1)
    expected, variances = np.empty(outputs), np.empty(outputs)

    def age(rows: Array, slot: int, place: int, now: float, time_constant: float, prior: float) -> tuple[float, float]:
        """Let a weight drift until `now`. Returns its mean and its variance."""
        left = left_after(now - rows[slot, 0], time_constant)
        rows[slot, place] *= left
        rows[slot, place + 1] *= left * left
        return rows[slot, place], prior * (1 - rows[slot, place + 1])

    def move(rows: Array, slot: int, place: int, now: float, prior: float, step: float, certainty: float) -> None:
        kept = 1 - rows[slot, place + 1]
        rows[slot, 0] = now
        rows[slot, place] += prior * kept * step
        rows[slot, place + 1] += prior * kept * kept * certainty

    for event in range(len(slots)):
        now = clock + event
        for output in range(outputs):
            first, second = 1 + 2 * output, 1 + 2 * (outputs + output)
            a, b = (
                age(bias, 0, first, now, _SLOW.events, _SLOW.prior),
                age(bias, 0, second, now, _LEVEL.events, _LEVEL.prior),
            )
            mean, variance = a[0] + b[0], a[1] + b[1]
            for field in range(fields):
                slot = slots[event, field]
                a, b = (
                    age(table, slot, first, now, _SLOW.events, slow),
                    age(table, slot, second, now, _FAST.events, fast),
                )
                mean, variance = mean + (a[0] + b[0]), variance + (a[1] + b[1])
            for pair in range(pair_count):
                a = age(pairs, pair_slots[event, pair], first, now, _PAIRS.events, paired)
                mean, variance = mean + a[0], variance + a[1]
            expected[output], variances[output] = mean, variance
        loss.link(expected)
        for output in range(outputs):
            first, second = 1 + 2 * output, 1 + 2 * (outputs + output)
            curvature = weights[event] * loss.curvature(expected[output], targets[event, output])
            damping = 1 / (1 + curvature * variances[output])
            step = -weights[event] * loss.gradient(expected[output], targets[event, output]) * damping
            certainty = curvature * damping
            move(bias, 0, first, now, _SLOW.prior, step, certainty)
            move(bias, 0, second, now, _LEVEL.prior, step, certainty)
            for field in range(fields):
                move(table, slots[event, field], first, now, slow, step, certainty)
                move(table, slots[event, field], second, now, fast, step, certainty)
            for pair in range(pair_count):
                move(pairs, pair_slots[event, pair], first, now, paired, step, certainty)
