"""The linear part: a diagonal Kalman filter over one-hot inputs, stepped event by event.

An event has one slot, which is an id or a bucket, in each field. Its score is the sum of these weights:

- a slow and a fast weight for each of its slots;
- one weight for each pair of values of the most important fields, found by hashing;
- the bias, and the stream's level, which is a fast bias.

Every weight drifts back to its prior, and time counts learned events. `fading` describes the rows of the three tables,
and `kalman` the step.

A field is a column taken as a choice among values, and a slot is a value's row in the table of weights. Evidence is
what labels have added to the weights, in a form that several learners can add up.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from .. import kalman
from ..arrays import Array, State
from ..axes import NOWHERE, UNSEEN_SCORE, Added, Axes
from ..bit_mixing import GOLDEN_RATIO, SPLITMIX_FIRST, bucket_of
from ..blueprint import Blueprint
from ..changes import Coarse
from ..compiled import REORDERED, compiled
from ..fading import (
    FIRST_WEIGHT,
    STEPPED_AT,
    faded_weight,
    left_after,
    row_names,
    row_width,
    store_weight,
    weight_column,
)
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..losses import Loss
from .part import Encoded, Gather, Part


class _Drift(NamedTuple):
    """How one kind of weight behaves. A wider prior or a shorter time follows a change sooner, and noise too."""

    prior: float  # a variance of the score, shared among the weights of that kind that an event uses
    events: float  # the time constant


_SLOW = _Drift(prior=2.0, events=1e6)  # what lasts of a slot, and the bias
_FAST = _Drift(prior=0.3, events=1e3)  # what has lately been true of a slot
_LEVEL = _Drift(prior=0.2, events=500.0)  # what has lately been true of the whole stream
_PAIRS = _Drift(prior=0.5, events=1e5)
_SLOW_SPEED = 0  # a speed's place in a row. A pair has only this one
_FAST_SPEED = 1
_PAIR_WEIGHTS = 2**16  # which the outputs share out. More mean fewer collisions, and larger versions


class _Tables(NamedTuple):
    slots: Array  # a row for each slot
    pairs: Array  # a row for each hash of a pair of values
    bias: Array  # one row


class _FadedWeights(NamedTuple):
    """Scratch for one event's weights as of now, as arrays of `kalman.WEIGHT`."""

    slots: Array  # [outputs, fields, speeds]
    pairs: Array  # [outputs, pairs]
    bias: Array  # [outputs, speeds]


class Linear(Part[Array]):
    """Its work, which predicting and learning share, is each event's rows in the table of pairs: [n, pairs]."""

    name = "linear"
    switches = ("linear",)
    score_names = ("slow linear", "fast linear", "level")

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._task = blueprint.task
        self._settings = blueprint.settings
        self._slot_tables = layout.tables
        self._bias = state["bias"]
        self._pairs = state["pairs"]
        self._paired_fields = state["paired"]
        # For each paired field, (first row, count of rows): where its pairs with the earlier fields are hashed to.
        self._spans = state["spans"]

    @classmethod
    def start(cls, blueprint: Blueprint, layout: Layout, gains: dict[str | None, float], table: TrainingBatch) -> Self:
        """A part with every weight at its prior. It pairs the fields whose columns gain the most in the trees."""
        outputs = blueprint.task.outputs
        by_gain = np.argsort([-gains[column] for column in layout.fields], kind="stable")
        paired = by_gain[: blueprint.settings.paired_columns]
        pair_rows = _PAIR_WEIGHTS // outputs if len(paired) > 1 else 0
        layout.tables.add("linear", row_width(2, outputs))
        bias = np.zeros((1, row_width(2, outputs)))
        pairs = np.zeros((pair_rows, row_width(1, outputs)))
        spans = np.tile([0, pair_rows], (len(paired), 1))  # all share the whole table
        return cls(blueprint, layout, {"bias": bias, "pairs": pairs, "paired": paired, "spans": spans})

    def state(self) -> State:
        return {"bias": self._bias, "pairs": self._pairs, "paired": self._paired_fields, "spans": self._spans}

    def axes(self, layout: Layout) -> dict[str, Axes]:
        """An added class starts with a low bias."""
        outputs = layout.blueprint.task.outputs
        bias_row = row_names(("slow", "level"), outputs)
        slow_means = [("slow", output, "mean") for output in range(outputs)]
        first_bias = [UNSEEN_SCORE if name in slow_means else 0 for name in bias_row]
        return {
            "bias": Axes("one row", bias_row, fill=first_bias),
            "pairs": Axes("hashes of pairs", row_names(("pair",), outputs)),
            "paired": Axes("paired fields", places_in=layout.field_names),
        }

    def table_axes(self, layout: Layout) -> dict[str, Axes]:
        return {"linear": Axes("slots", row_names(("slow", "fast"), layout.blueprint.task.outputs))}

    def adapt(self, added: Added) -> None:
        """Unpair the dropped fields, and pair the added ones, up to twice the usual count in all.

        Their pairs get new rows, or they would start from others' weights.
        """
        stays = self._paired_fields != NOWHERE
        room = max(0, 2 * self._settings.paired_columns - int(stays.sum()))
        joining = added.fields[:room]
        earlier_outputs = self._task.outputs - len(added.outputs)
        new_rows = _PAIR_WEIGHTS // 2 // earlier_outputs if len(joining) else 0
        new_spans = np.tile([len(self._pairs), new_rows], (len(joining), 1))
        self._paired_fields = np.append(self._paired_fields[stays], joining)
        self._spans = np.vstack([self._spans[stays], new_spans])
        self._pairs = np.pad(self._pairs, ((0, new_rows), (0, 0)))

    def coarse(self) -> Coarse:
        """The arrays that a process which only predicts may get at low precision, and without their variances."""
        variances = slice(FIRST_WEIGHT + 1, None, 2)
        return {"layout.tables.linear": variances, "linear.pairs": variances}

    def prepare(self, encoded: Encoded) -> Array:
        """Each event's rows in the table of pairs: [n, pairs]."""
        return _pair_rows(encoded.keys, self._paired_fields, self._spans)

    def gathered(self, encoded: Encoded, works: Sequence[Array], gather: Gather) -> Array:
        return gather(works)

    def scores(self, encoded: Encoded, work: Array) -> Array:
        """The sums of each event's weights, by their speed: [n, (slow, fast, level), outputs]."""
        table = self._slot_tables["linear"]
        return _scores(table, self._pairs, self._bias, encoded.slots, work, float(encoded.clock), self._task.outputs)

    def learn(self, batch: TrainingBatch, work: Array) -> bool:
        """Take a Kalman step for each event. No step is ever discarded."""
        table = self._slot_tables["linear"]
        clock = float(batch.clock)
        _learn(table, self._pairs, self._bias, batch.slots, work, clock, batch.targets, batch.weights, self._task.loss)
        return True


@compiled(nogil=True)
def _pair_rows(keys: Array, paired_fields: Array, spans: Array) -> Array:
    """Hash each pair of an event's paired fields to a row of the table of pairs: keys [n, fields] -> [n, pairs].

    `spans` has, for each paired field, the first row and the count of rows for its pairs with the earlier ones.
    """
    pair_count = len(paired_fields) * (len(paired_fields) - 1) // 2
    rows = np.empty((len(keys), pair_count), np.uint32)
    pair = 0
    for place, field in enumerate(paired_fields):
        first_row = np.uint64(spans[place, 0])
        row_count = spans[place, 1]
        for earlier_field in paired_fields[:place]:
            for event in range(len(keys)):
                hashed = (keys[event, field] * GOLDEN_RATIO + keys[event, earlier_field]) * SPLITMIX_FIRST
                rows[event, pair] = first_row + bucket_of(hashed, row_count)
            pair += 1
    return rows


@compiled(nogil=True, error_model="numpy")
def _scores(table: Array, pairs: Array, bias: Array, slots: Array, pair_rows: Array, now: float, outputs: int) -> Array:
    """Add up each event's weights as of `now`: [n, (slow, fast, level), outputs]. Slow includes the bias and the pairs.

    `slots` [n, fields] are rows of `table`, and `pair_rows` [n, pairs] of `pairs`. They lie far apart in memory, so
    they are fetched in loops that do nothing else, where many cache misses overlap.
    """
    events = len(slots)
    scores = np.empty((events, 3, outputs))
    slow_scores = np.empty(events)
    fast_scores = np.empty(events)
    stepped_at = np.empty(events)
    slow_means = np.empty(events)
    fast_means = np.empty(events)
    for output in range(outputs):
        slow_column = weight_column(_SLOW_SPEED, output, outputs)
        fast_column = weight_column(_FAST_SPEED, output, outputs)
        slow_scores.fill(faded_weight(bias, 0, slow_column, now, _SLOW.events).mean)
        fast_scores.fill(0)
        for field in range(slots.shape[1]):
            for event in range(events):
                slot = np.uint64(slots[event, field])  # unsigned, to spare the check for a negative index
                stepped_at[event] = table[slot, STEPPED_AT]
                slow_means[event] = table[slot, slow_column]
                fast_means[event] = table[slot, fast_column]
            for event in range(events):
                slow_scores[event] += left_after(now - stepped_at[event], _SLOW.events) * slow_means[event]
                fast_scores[event] += left_after(now - stepped_at[event], _FAST.events) * fast_means[event]
        for pair in range(pair_rows.shape[1]):
            for event in range(events):
                row = pair_rows[event, pair]
                stepped_at[event] = pairs[row, STEPPED_AT]
                slow_means[event] = pairs[row, slow_column]
            for event in range(events):
                slow_scores[event] += left_after(now - stepped_at[event], _PAIRS.events) * slow_means[event]
        level = faded_weight(bias, 0, fast_column, now, _LEVEL.events).mean
        for event in range(events):
            scores[event, 0, output] = slow_scores[event]
            scores[event, 1, output] = fast_scores[event]
            scores[event, 2, output] = level
    return scores


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def _learn(
    table: Array,
    pairs: Array,
    bias: Array,
    slots: Array,
    pair_rows: Array,
    clock: float,
    targets: Array,
    event_weights: Array,
    loss: Loss,
) -> None:
    """Take a Kalman step for each event in turn, in place. The first event is at the time `clock`.

    `slots` [n, fields] are rows of `table`, and `pair_rows` [n, pairs] of `pairs`. `targets` are [n, outputs].
    """
    outputs = loss.outputs(targets.shape[1])
    tables = _Tables(table, pairs, bias)
    faded = _FadedWeights(
        np.empty((outputs, slots.shape[1], 2), kalman.WEIGHT),
        np.empty((outputs, pair_rows.shape[1]), kalman.WEIGHT),
        np.empty((outputs, 2), kalman.WEIGHT),
    )
    expected = np.empty(outputs)
    variances = np.empty(outputs)
    for event in range(len(slots)):
        now = clock + event
        for output in range(outputs):
            expected[output], variances[output] = _look_up(tables, slots, pair_rows, event, output, outputs, now, faded)
        loss.link(expected)
        for output in range(outputs):
            error = -event_weights[event] * loss.gradient(expected[output], targets[event, output])
            curvature = event_weights[event] * loss.curvature(expected[output], targets[event, output])
            news = kalman.innovation(error, curvature, variances[output])
            _step(tables, slots, pair_rows, event, output, outputs, now, faded, news)


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED, forceinline=True)
def _look_up(
    tables: _Tables,
    slots: Array,
    pair_rows: Array,
    event: int,
    output: int,
    outputs: int,
    now: float,
    faded: _FadedWeights,
) -> tuple[float, float]:
    """Copy one event's weights for one output to `faded`, as of `now`. Return the mean and variance of their sum."""
    slow_column = weight_column(_SLOW_SPEED, output, outputs)
    fast_column = weight_column(_FAST_SPEED, output, outputs)
    bias = faded_weight(tables.bias, 0, slow_column, now, _SLOW.events)
    level = faded_weight(tables.bias, 0, fast_column, now, _LEVEL.events)
    kalman.assign(faded.bias[output, _SLOW_SPEED], bias)
    kalman.assign(faded.bias[output, _FAST_SPEED], level)
    mean = bias.mean + level.mean
    variance = _SLOW.prior * (1 - bias.explained) + _LEVEL.prior * (1 - level.explained)

    fields = slots.shape[1]
    for field in range(fields):
        slot = np.uint64(slots[event, field])  # unsigned, to spare the check for a negative index
        slow = faded_weight(tables.slots, slot, slow_column, now, _SLOW.events)
        fast = faded_weight(tables.slots, slot, fast_column, now, _FAST.events)
        kalman.assign(faded.slots[output, field, _SLOW_SPEED], slow)
        kalman.assign(faded.slots[output, field, _FAST_SPEED], fast)
        mean += slow.mean + fast.mean
        variance += _SLOW.prior / fields * (1 - slow.explained) + _FAST.prior / fields * (1 - fast.explained)

    pair_count = pair_rows.shape[1]
    for pair in range(pair_count):
        weight = faded_weight(tables.pairs, pair_rows[event, pair], slow_column, now, _PAIRS.events)
        kalman.assign(faded.pairs[output, pair], weight)
        mean += weight.mean
        variance += _PAIRS.prior / pair_count * (1 - weight.explained)
    return mean, variance


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED, forceinline=True)
def _step(
    tables: _Tables,
    slots: Array,
    pair_rows: Array,
    event: int,
    output: int,
    outputs: int,
    now: float,
    faded: _FadedWeights,
    news: kalman.Innovation,
) -> None:
    """Step one event's weights for one output by its label's `news`, and write them to `tables` with the time `now`.

    Each starts from its copy in `faded`. So two pairs of the event that share a row, which is rare, move it once.
    """
    slow_column = weight_column(_SLOW_SPEED, output, outputs)
    fast_column = weight_column(_FAST_SPEED, output, outputs)
    bias = kalman.diagonal_step(faded.bias[output, _SLOW_SPEED], _SLOW.prior, 1.0, news)
    level = kalman.diagonal_step(faded.bias[output, _FAST_SPEED], _LEVEL.prior, 1.0, news)
    tables.bias[0, STEPPED_AT] = now
    store_weight(tables.bias, 0, slow_column, bias)
    store_weight(tables.bias, 0, fast_column, level)

    fields = slots.shape[1]
    for field in range(fields):
        slot = np.uint64(slots[event, field])
        slow = kalman.diagonal_step(faded.slots[output, field, _SLOW_SPEED], _SLOW.prior / fields, 1.0, news)
        fast = kalman.diagonal_step(faded.slots[output, field, _FAST_SPEED], _FAST.prior / fields, 1.0, news)
        tables.slots[slot, STEPPED_AT] = now
        store_weight(tables.slots, slot, slow_column, slow)
        store_weight(tables.slots, slot, fast_column, fast)

    pair_count = pair_rows.shape[1]
    for pair in range(pair_count):
        row = pair_rows[event, pair]
        weight = kalman.diagonal_step(faded.pairs[output, pair], _PAIRS.prior / pair_count, 1.0, news)
        tables.pairs[row, STEPPED_AT] = now
        store_weight(tables.pairs, row, slow_column, weight)
