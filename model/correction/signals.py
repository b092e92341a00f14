"""The correction's signals: what the latest labels say about the next event, beyond its base margin.

The base margin is the stacker's score, which learns only once in each mini-batch. An event's signals are an array
[SIGNALS, outputs], which holds in this order:

- the base margin, and a constant;
- for each of three half-lives, three signals from running means: of the residual, the label and the base margin;
- a fast and a slow sum of the recent residuals of the event's own values (see `field_filters`);
- the recent residual of the events that the trees treat alike (see `readout`).

Time counts labels. Events that have come since the last label, called idle, fade every signal too, so that none
outlives its news.
"""

from typing import NamedTuple, Self

import numpy as np

from ..arrays import Array, State
from ..bit_mixing import GOLDEN_RATIO, bucket_of
from ..compiled import compiled
from ..losses import Loss
from . import field_filters, readout

_HALF_LIVES = (0.25, 2.0, 16.0)  # labels: about the last one, the last few, and the last few dozen
_RATES = tuple(1 - 0.5 ** (1 / half_life) for half_life in _HALF_LIVES)
_LONGEST_IDLE = 1000.0  # events. Every running mean has faded by then, so the power need not be higher
_LEAST_LEFT = 1e-6  # a running mean that has faded below this share counts as 0

# The running means of each half-life, which is also the order of their signals.
_RESIDUAL_MEAN = 0
_TARGET_MEAN = 1
_BASE_MEAN = 2
_MEANS_PER_HALF_LIFE = 3

# Places among the signals.
BASE = 0
_CONSTANT = 1
_FIRST_MEAN = 2
_FIRST_FILTER = _FIRST_MEAN + _MEANS_PER_HALF_LIFE * len(_HALF_LIVES)
READOUT = _FIRST_FILTER + field_filters.SPEEDS
SIGNALS = READOUT + 1
# The signals that move with the event's own base margin.
OF_THE_BASE = sorted(
    [
        BASE,
        *range(_FIRST_MEAN + _TARGET_MEAN, _FIRST_FILTER, _MEANS_PER_HALF_LIFE),
        *range(_FIRST_MEAN + _BASE_MEAN, _FIRST_FILTER, _MEANS_PER_HALF_LIFE),
    ]
)

_COUNTS = np.dtype(
    [
        ("labels", "f8"),  # learned so far: the clock
        ("idle", "f8"),  # events since the last label
        ("embeddings", "f8"),  # that the readout has learned from
        ("embedding_variance", "f8"),  # their recent variance around the centre, on average over the axes
    ],
    align=True,
)


class Signals(NamedTuple):
    """All that the signals are made from, as the compiled loops take it."""

    counts: Array  # one record of `_COUNTS`
    means: Array  # [half-lives, (residual, target, base margin), outputs]
    filters: Array  # the table of `field_filters`
    centre: Array  # [axes]: the recent mean of the embeddings
    readout: Array  # [outputs, axes + 1]: the means of the readout's weights
    covariance: Array  # [axes + 1, axes + 1]: of those weights

    @classmethod
    def start(cls, outputs: int, embedding_size: int) -> Self:
        """The state before any label."""
        axes = min(embedding_size, readout.MOST_AXES)
        return cls(
            counts=np.zeros(1, _COUNTS),
            means=np.zeros((len(_HALF_LIVES), _MEANS_PER_HALF_LIFE, outputs)),
            filters=field_filters.empty_table(outputs),
            centre=np.zeros(axes),
            readout=np.zeros((outputs, axes + 1)),
            covariance=readout.prior_covariance(axes),
        )

    @classmethod
    def restore(cls, state: State) -> Self:
        """A view of a saved `state`, which learning then changes in place."""
        return cls(**state | {"counts": state["counts"].view(_COUNTS)})

    def state(self) -> State:
        return self._asdict() | {"counts": self.counts.view(np.float64)}


@compiled(allocates=False, forceinline=True)
def filter_row(key: np.uint64, field: int, row_count: int) -> np.uint64:
    """Hash a field's value to a row of a table of `row_count` rows."""
    return bucket_of((key + np.uint64(field)) * GOLDEN_RATIO, row_count)


@compiled(nogil=True)
def filter_rows(keys: Array, row_count: int) -> Array:
    """The `filter_row` of each of `keys`: uint64 [n, fields] -> uint64 [n, fields]."""
    rows = np.empty(keys.shape, np.uint64)
    for event in range(keys.shape[0]):
        for field in range(keys.shape[1]):
            rows[event, field] = filter_row(keys[event, field], field, row_count)
    return rows


@compiled(allocates=False)
def _share_left(rate: float, idle: float) -> float:
    """What is left of a running mean that forgets at `rate`, after `idle` events without a label."""
    left = (1 - rate) ** min(idle, _LONGEST_IDLE)
    return left if left > _LEAST_LEFT else 0.0


@compiled(error_model="numpy", inline="always")
def _residual(loss: Loss, expected: float, target: float) -> float:
    """How far `target` is above `expected`. Under a log link it is near the log of their ratio, and within 2 of 0."""
    if loss.log_link:
        return 2 * (target - expected) / (target + expected)
    return target - expected


@compiled(error_model="numpy", inline="always")
def read(
    state: Signals, filter_sums: Array, inputs: Array, base: Array, expected: Array, loss: Loss, signals: Array
) -> None:
    """Fill in one event's `signals` [SIGNALS, outputs].

    `base` [outputs] is its base margin, and `expected` is that through the link. `filter_sums` is from
    `field_filters.look_up`, and `inputs` from `readout.fill_inputs`, or empty if the event has no embedding.
    """
    counts = state.counts[0]
    for output in range(loss.outputs(len(base))):
        signals[BASE, output] = base[output]
        signals[_CONSTANT, output] = 1.0
        for span in range(len(_RATES)):
            left = _share_left(_RATES[span], counts.idle) if counts.idle else 1.0
            if counts.labels == 0:
                left = 0.0
            first = _FIRST_MEAN + _MEANS_PER_HALF_LIFE * span
            target_gap = _residual(loss, expected[output], state.means[span, _TARGET_MEAN, output])
            base_gap = state.means[span, _BASE_MEAN, output] - base[output]
            signals[first + _RESIDUAL_MEAN, output] = left * state.means[span, _RESIDUAL_MEAN, output]
            signals[first + _TARGET_MEAN, output] = left * target_gap
            signals[first + _BASE_MEAN, output] = left * base_gap
        for speed in range(field_filters.SPEEDS):
            signals[_FIRST_FILTER + speed, output] = filter_sums[output, speed].mean
        signals[READOUT, output] = readout.predict(state.readout[output], inputs, counts.idle)


@compiled(error_model="numpy", inline="always")
def learn_means(state: Signals, base: Array, expected: Array, target: Array, weight: float, loss: Loss) -> None:
    """Move the running means towards one label. The arrays are [outputs], and `expected` is `base` through the link."""
    means = state.means
    plain_average_rate = 1 / (state.counts[0].labels + 1)  # so that the first labels are not averaged with zeros
    for span in range(len(_RATES)):
        rate = max(_RATES[span] * min(weight, 1.0), plain_average_rate)
        for output in range(loss.outputs(len(base))):
            residual = _residual(loss, expected[output], target[output])
            means[span, _RESIDUAL_MEAN, output] += rate * (residual - means[span, _RESIDUAL_MEAN, output])
            means[span, _TARGET_MEAN, output] += rate * (target[output] - means[span, _TARGET_MEAN, output])
            means[span, _BASE_MEAN, output] += rate * (base[output] - means[span, _BASE_MEAN, output])
