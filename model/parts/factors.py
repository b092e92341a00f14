"""A factorisation machine (Rendle, 2010) learned by a diagonal Kalman filter: it finds which ids go together.

Gradient steps of one size are too short for a new id and too long for an old one, and factors that start near zero
give each other no gradient. A filter moves each weight by how uncertain it is, so an id finds its place within its
first labels.

An event has one slot, which is an id or a bucket, in each field. Its score is the stream's level, plus each slot's
single weight, plus the dot product of the factors of each two slots of the paired fields. The table of weights is
[slots, outputs, 1 + factors]: the single weight, and then the factors. Each is a `kalman.Weight`.

A field is a column taken as a choice among values, and a slot is a value's row in that table.
"""

import itertools
from typing import Self

import numpy as np

from .. import kalman
from ..arrays import Array, State
from ..axes import NOWHERE, UNSEEN_SCORE, Added, Axes
from ..bit_mixing import GOLDEN_RATIO, SPLITMIX_FIRST, SPLITMIX_SECOND
from ..blueprint import Blueprint
from ..changes import Coarse
from ..compiled import compiled
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..losses import Loss, safe_curvature
from ..named_fields import with_fields, without_fields
from .part import Encoded, Part

_PAIRED_FIELDS = 4  # those with the most values, whose pairs are too many to learn one by one
_FACTORS = 8  # for each slot, shared out among the classes. More can tell more patterns apart, and cost more CPU
_FEWEST_FACTORS = 2  # for each class, however many there are
# Prior variances. A wider one learns from fewer labels, and takes more noise for news.
_FACTOR_PRIOR = 0.5  # of each factor, where there is one pair of fields
_SINGLE_PRIOR = 0.5  # of the sum of an event's single weights
_LEVEL_PRIOR = 1.0
_FIRST_SPREAD = 0.15  # of a new slot's factors, in prior standard deviations. At 0 they would have no gradient
# The share of its explained variance that a weight regains with each of its labels, so that it never stops learning.
_SLOT_DRIFT = 1e-4
_LEVEL_DRIFT = 4e-4

_SINGLE = 0  # places on the table's last axis
_FIRST_FACTOR = 1


class Factors(Part[None]):
    name = "factors"
    switches = ("factors",)
    score_names = ("factor pairs", "factor singles")
    first_share = 0
    optional_from = 65_536  # learned events: it takes long to find which ids go together

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._task = blueprint.task
        self._layout = layout
        self._slot_tables = layout.tables
        self._level = with_fields(state["level"], kalman.WEIGHT)  # [outputs]
        self._paired_fields = state["paired"]

    @classmethod
    def used_by(cls, blueprint: Blueprint) -> bool:
        several_ids = len(blueprint.schema.categorical) > 1
        return several_ids and blueprint.settings.preset != "paper" and super().used_by(blueprint)

    @classmethod
    def start(cls, blueprint: Blueprint, layout: Layout, gains: dict[str | None, float], table: TrainingBatch) -> Self:
        """A part with every weight at its prior. It adds its table to `layout`."""
        outputs = blueprint.task.outputs
        factors = max(_FACTORS // outputs, _FEWEST_FACTORS)
        width = outputs * (1 + factors) * 2  # a weight is a mean and an explained share
        layout.tables["factors"] = np.zeros((len(layout.tables), width), np.float32)
        return cls(blueprint, layout, {"level": np.zeros((outputs, 2)), "paired": _most_varied_fields(layout)})

    def state(self) -> State:
        return {"level": without_fields(self._level), "paired": self._paired_fields}

    def axes(self, layout: Layout) -> dict[str, Axes]:
        """An added class starts with a low level."""
        outputs = range(layout.blueprint.task.outputs)
        return {
            "level": Axes(outputs, "Weight", fill=kalman.Weight(mean=UNSEEN_SCORE, explained=0)),
            "paired": Axes("paired fields", places_in=layout.field_names),
        }

    def table_axes(self, layout: Layout) -> dict[str, Axes]:
        outputs = range(layout.blueprint.task.outputs)
        single_and_factors = range(self._table().shape[2])
        return {"factors": Axes("slots", list(itertools.product(outputs, single_and_factors, kalman.Weight._fields)))}

    def adapt(self, added: Added) -> None:
        """Paired fields stay so, and those that now have the most values join them, up to twice the usual count."""
        paired = [field for field in self._paired_fields.tolist() if field != NOWHERE]
        for field in _most_varied_fields(self._layout).tolist():
            if field not in paired:
                paired.append(field)
        self._paired_fields = np.array(paired[: 2 * _PAIRED_FIELDS])

    def coarse(self) -> Coarse:
        """A scorer's deltas can do without the columns of the variances, which only learning reads."""
        return {"layout.tables.factors": slice(1, None, 2)}

    def prepare(self, encoded: Encoded) -> None:
        """Predicting and learning share no work."""

    def scores(self, encoded: Encoded, work: None) -> Array:
        """The sum of the factors' products, and the level plus the single weights: [n, 2, outputs]."""
        return _scores(self._table(), self._level, self._paired_fields, encoded.slots)

    def learn(self, batch: TrainingBatch, work: None) -> bool:
        """Take a Kalman step for each event. No step is ever discarded."""
        keys = self._layout.keys(batch.rows, batch.slots)
        loss = self._task.loss
        _learn(self._table(), self._level, self._paired_fields, batch.slots, keys, batch.targets, batch.weights, loss)
        return True

    def _table(self) -> Array:
        """A view of the layout's flat table as weights, [slots, outputs, 1 + factors]."""
        flat = self._slot_tables["factors"]
        return flat.view(kalman.WEIGHT32).reshape(len(flat), self._task.outputs, -1)


def _most_varied_fields(layout: Layout) -> Array:
    return np.argsort(-layout.table_variety, kind="stable")[:_PAIRED_FIELDS]


@compiled(nogil=True)
def _scores(table: Array, level: Array, paired_fields: Array, slots: Array) -> Array:
    """`slots` [n, fields] -> [n, 2, outputs]: the sum of the factors' products, and the level plus the singles."""
    scores = np.zeros((len(slots), 2, len(level)))
    for event in range(len(slots)):
        for output in range(len(level)):
            products = 0.0
            for factor in range(_FIRST_FACTOR, table.shape[2]):
                earlier_fields = 0.0  # the sum of their values of this factor, so that all pairs take one pass
                for field in paired_fields:
                    value = table[slots[event, field], output, factor].mean
                    products += value * earlier_fields
                    earlier_fields += value
            singles = level[output].mean
            for field in range(slots.shape[1]):
                singles += table[slots[event, field], output, _SINGLE].mean
            scores[event, 0, output] = products
            scores[event, 1, output] = singles
    return scores


@compiled()
def _draw_factors(row: Array, key: int, spread: float) -> None:
    """Give a new slot's `row` [outputs, 1 + factors] uniform random factors, with the standard deviation `spread`.

    They are a hash of the value's `key`, so they do not depend on when, or by which learner, it was first seen.
    """
    width = spread * 12**0.5  # of a uniform law with that deviation
    for output in range(row.shape[0]):
        for factor in range(_FIRST_FACTOR, row.shape[1]):
            place = np.uint64(output * row.shape[1] + factor)
            hashed = (np.uint64(key) + place * GOLDEN_RATIO) * SPLITMIX_FIRST
            hashed = (hashed ^ (hashed >> np.uint64(29))) * SPLITMIX_SECOND
            row[output, factor].mean = width * (hashed / 2.0**64 - 0.5)


@compiled(nogil=True, error_model="numpy")
def _learn(
    table: Array,
    level: Array,
    paired_fields: Array,
    slots: Array,
    keys: Array,
    targets: Array,
    event_weights: Array,
    loss: Loss,
) -> None:
    """Take a Kalman step for each event in turn, in place. `slots` and `keys` are [n, fields].

    The score is linearised around the present means: a factor's input is the sum of that factor over the other fields.
    """
    outputs = len(level)
    fields = slots.shape[1]
    pair_count = len(paired_fields) * (len(paired_fields) - 1) / 2
    factor_prior = _FACTOR_PRIOR / pair_count**0.25
    single_prior = _SINGLE_PRIOR / fields
    expected = np.empty(outputs)
    variances = np.empty(outputs)
    factor_sums = np.empty((outputs, table.shape[2]))  # over the event's paired fields
    for event in range(len(slots)):
        for field in paired_fields:
            slot = slots[event, field]
            is_new = table[slot, 0, _FIRST_FACTOR].mean == 0
            if is_new:
                _draw_factors(table[slot], keys[event, field], _FIRST_SPREAD * factor_prior**0.5)

        # The mean and the variance of each output's score.
        for output in range(outputs):
            mean = level[output].mean
            variance = _LEVEL_PRIOR * (1 - level[output].explained)
            for field in range(fields):
                single = table[slots[event, field], output, _SINGLE]
                mean += single.mean
                variance += single_prior * (1 - single.explained)
            for factor in range(_FIRST_FACTOR, table.shape[2]):
                factor_sum = 0.0
                for field in paired_fields:
                    value = table[slots[event, field], output, factor].mean
                    mean += value * factor_sum
                    factor_sum += value
                for field in paired_fields:
                    weight = table[slots[event, field], output, factor]
                    others = factor_sum - weight.mean
                    variance += factor_prior * (1 - weight.explained) * others * others
                factor_sums[output, factor] = factor_sum
            expected[output] = mean
            variances[output] = variance
        loss.link(expected)

        # The step.
        for output in range(outputs):
            error = -loss.gradient(expected[output], targets[event, output])
            curvature = safe_curvature(loss, loss.curvature(expected[output], targets[event, output]), error)
            news = kalman.innovation(event_weights[event] * error, event_weights[event] * curvature, variances[output])
            _step_and_drift(level[output], _LEVEL_PRIOR, 1.0, news, _LEVEL_DRIFT)
            for field in range(fields):
                _step_and_drift(table[slots[event, field], output, _SINGLE], single_prior, 1.0, news, _SLOT_DRIFT)
            for field in paired_fields:
                slot = slots[event, field]
                for factor in range(_FIRST_FACTOR, table.shape[2]):
                    weight = table[slot, output, factor]
                    others = factor_sums[output, factor] - weight.mean
                    _step_and_drift(weight, factor_prior, others, news, _SLOT_DRIFT)


@compiled(inline="always")
def _step_and_drift(record: kalman.Weight, prior: float, value: float, news: kalman.Innovation, drift: float) -> None:
    """Step an array's weight in place, and give it back the share `drift` of its explained variance."""
    stepped = kalman.diagonal_step(record, prior, value, news)
    kalman.assign(record, kalman.Weight(stepped.mean, stepped.explained * (1 - drift)))
