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
        self._task, self._tables = blueprint.task, layout.tables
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
        return _hash_pairs(encoded.keys, self._paired, self._spans)

    def scores(self, encoded: Encoded, work: Array) -> Array:
        weights = self._tables["linear"], encoded.slots, self._bias, self._pairs, work
        return _scores(*weights, float(encoded.clock), self._task.outputs)

    def learn(self, batch: TrainingBatch, work: Array) -> bool:
        weights = self._tables["linear"], batch.slots, self._bias, self._pairs, work
        outputs = self._task.outputs
        room = np.empty((outputs, 2 + 2 * batch.slots.shape[1] + work.shape[1], 2)), np.empty((2, outputs))
        _learn(*weights, float(batch.clock), batch.targets, batch.weights, self._task.loss, *room)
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
    u, place = np.uint64, 0
    hashed = np.empty((len(keys), len(paired) * (len(paired) - 1) // 2), np.uint32)
    for index, first in enumerate(paired):
        start, rows = u(spans[index, 0]), u(spans[index, 1])
        for second in paired[:index]:
            for event in range(len(keys)):
                mixed = (keys[event, first] * u(0x9E3779B97F4A7C15) + keys[event, second]) * u(0xBF58476D1CE4E5B9)
                hashed[event, place] = start + (((mixed >> u(32)) * rows) >> u(32))
            place += 1
    return hashed


@compiled(nogil=True, error_model="numpy")
def _scores(
    table: Array, slots: Array, bias: Array, pairs: Array, pair_slots: Array, now: float, outputs: int
) -> Array:
    """The rows lie far apart. Fetched in loops that do nothing else, many are on their way at once."""
    count = len(slots)
    scores, slow, fast = np.empty((count, 3, outputs)), np.empty(count), np.empty(count)
    ages, slow_means, fast_means = np.empty(count), np.empty(count), np.empty(count)
    for output in range(outputs):
        first, second = 1 + 2 * output, 1 + 2 * (outputs + output)
        slow.fill(left_after(now - bias[0, 0], _SLOW.events) * bias[0, first])
        fast.fill(0)
        for field in range(slots.shape[1]):
            for event in range(count):
                slot = np.uint64(slots[event, field])
                ages[event] = table[slot, 0]
                slow_means[event], fast_means[event] = table[slot, first], table[slot, second]
            for event in range(count):
                slow[event] += left_after(now - ages[event], _SLOW.events) * slow_means[event]
                fast[event] += left_after(now - ages[event], _FAST.events) * fast_means[event]
        for pair in range(pair_slots.shape[1]):
            for event in range(count):
                slot = pair_slots[event, pair]
                ages[event], slow_means[event] = pairs[slot, 0], pairs[slot, first]
            for event in range(count):
                slow[event] += left_after(now - ages[event], _PAIRS.events) * slow_means[event]
        level = left_after(now - bias[0, 0], _LEVEL.events) * bias[0, second]
        for event in range(count):
            scores[event, 0, output], scores[event, 1, output] = slow[event], fast[event]
            scores[event, 2, output] = level
    return scores


@compiled(inline="always")
def _age(rows: Array, row: int, place: int, events: float, now: float, aged: Array, copy: int) -> tuple[float, float]:
    """Copy a weight as it has drifted until `now`. Returns its mean, and the share of its prior variance lost."""
    left = left_after(now - rows[row, 0], events)
    mean, lost = left * rows[row, place], left * left * rows[row, place + 1]
    aged[copy, 0], aged[copy, 1] = mean, lost
    return mean, lost


@compiled(inline="always")
def _move(rows: Array, row: int, place: int, step: float, certainty: float, aged: Array, copy: int) -> None:
    """From the weight's aged copy. So two pairs of one event that share a row, which is rare, move it once."""
    mean, lost = aged[copy, 0], aged[copy, 1]
    rows[row, place], rows[row, place + 1] = mean + (1 - lost) * step, lost + (1 - lost) * (1 - lost) * certainty


@compiled(allocates=False, nogil=True, error_model="numpy", fastmath=REORDERED)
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
    room: Array,
    sums: Array,
) -> None:
    """`room` [outputs, weights, 2] is for one event's weights as of now, and `sums` [2, outputs] for their sums."""
    outputs, fields, pair_count = loss.outputs(targets.shape[1]), slots.shape[1], pair_slots.shape[1]
    slow, fast, paired = _SLOW.prior / fields, _FAST.prior / fields, _PAIRS.prior / max(pair_count, 1)
    expected, variances = sums[0], sums[1]
    for event in range(len(slots)):
        now = clock + event
        for output in range(outputs):
            first, second, aged = 1 + 2 * output, 1 + 2 * (outputs + output), room[output]
            a, b = _age(bias, 0, first, _SLOW.events, now, aged, 0), _age(bias, 0, second, _LEVEL.events, now, aged, 1)
            mean, variance = a[0] + b[0], _SLOW.prior * (1 - a[1]) + _LEVEL.prior * (1 - b[1])
            for field in range(fields):
                slot = np.uint64(slots[event, field])
                a = _age(table, slot, first, _SLOW.events, now, aged, 2 + 2 * field)
                b = _age(table, slot, second, _FAST.events, now, aged, 3 + 2 * field)
                mean, variance = mean + (a[0] + b[0]), variance - (slow * a[1] + fast * b[1])
            for pair in range(pair_count):
                a = _age(pairs, pair_slots[event, pair], first, _PAIRS.events, now, aged, 2 + 2 * fields + pair)
                mean, variance = mean + a[0], variance - paired * a[1]
            expected[output], variances[output] = mean, variance + (slow + fast) * fields + paired * pair_count
        loss.link(expected)
        for output in range(outputs):
            first, second, aged = 1 + 2 * output, 1 + 2 * (outputs + output), room[output]
            curvature = weights[event] * loss.curvature(expected[output], targets[event, output])
            damping = 1 / (1 + curvature * variances[output])
            step = -weights[event] * loss.gradient(expected[output], targets[event, output]) * damping
            certainty, bias[0, 0] = curvature * damping, now
            _move(bias, 0, first, _SLOW.prior * step, _SLOW.prior * certainty, aged, 0)
            _move(bias, 0, second, _LEVEL.prior * step, _LEVEL.prior * certainty, aged, 1)
            for field in range(fields):
                slot = np.uint64(slots[event, field])
                table[slot, 0] = now
                _move(table, slot, first, slow * step, slow * certainty, aged, 2 + 2 * field)
                _move(table, slot, second, fast * step, fast * certainty, aged, 3 + 2 * field)
            for pair in range(pair_count):
                row = pair_slots[event, pair]
                pairs[row, 0] = now
                _move(pairs, row, first, paired * step, paired * certainty, aged, 2 + 2 * fields + pair)
