"""A Kalman filter whose weights come in blocks, with a full covariance within each.

An event uses one block of each group. A group has a block for each of its keys, and the idlest makes way when the group
is full. A block is a row of means and then their covariance, in units of the prior's standard deviations.

Certainty fades slowly. When the errors begin to point one way, the world has changed, and much of it goes at once.
"""

from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..compiled import REORDERED, compiled
from ..losses import Loss

ROW = 16  # values in a row of the pool, which is what a delta has or lacks
FIRST_KEY, KEYS, FIRST_ROW, ROWS, FIRST_INPUT, SIZE = range(6)  # the columns of `BlockFilter.groups`
_CLOCK, _EVIDENCE = range(2)
_PROBES = 8
_DRIFT, _DRIFT_KEYS = 2e-6, 1000  # the share of certainty that an event takes, where a group has up to this many keys
_DRIFTING_VARIANCE = 0.5  # a weight with a wider prior is no more likely to move
_SHORTEST_FADE = 1e-3
_TREND_SIZE, _TREND_RATE, _TREND_FADE = 8, 0.03, 0.01  # the weights whose errors are followed, by a quick gradient step
_CHANGE = 8.0  # the log likelihood that those steps must gain


class BlockFilter(NamedTuple):
    groups: Array  # int64 [groups, 6]
    priors: Array  # float32 [groups, largest size]: standard deviations
    drifts: Array  # for each group
    keys: Array  # uint64 [blocks]; 0 is none
    times: Array  # [blocks, 2]: the clock when each last faded, and when it last learned
    trends: Array  # float32 [blocks, some weights]
    pool: Array  # float32 [rows, ROW]
    counts: Array  # the clock, and the evidence of a change

    @classmethod
    def start(cls, groups: list[tuple[int, int, int, Array]]) -> "BlockFilter":
        """A group is its usual keys, its room for keys, its first input, and the prior variance of each weight."""
        table, priors = np.zeros((len(groups), 6), np.int64), np.zeros((len(groups), max(len(g[3]) for g in groups)))
        for place, (_, room, first, variances) in enumerate(groups):
            size = len(variances)
            table[place, [KEYS, ROWS, FIRST_INPUT, SIZE]] = room, -(-size * (size + 1) // ROW), first, size
            priors[place, :size] = np.sqrt(variances)
        blocks, rows = table[:, KEYS].cumsum(), (table[:, KEYS] * table[:, ROWS]).cumsum()
        table[1:, FIRST_KEY], table[1:, FIRST_ROW] = blocks[:-1], rows[:-1]
        return cls(
            table,
            priors.astype(np.float32),
            np.array([_DRIFT / max(usual / _DRIFT_KEYS, 1) for usual, *_ in groups]),
            np.zeros(blocks[-1], np.uint64),
            np.zeros((blocks[-1], 2)),
            np.zeros((blocks[-1], _TREND_SIZE), np.float32),
            np.zeros((rows[-1], ROW), np.float32),
            np.zeros(2),
        )

    def rows_of(self, group: int, blocks: Array) -> Array:
        """Those of the pool."""
        first_key, _, first_row, rows, *_ = self.groups[group]
        return (first_row + (np.unique(blocks)[:, None] - first_key) * rows + np.arange(rows)).ravel()


@compiled(inline="always")
def _find(state: BlockFilter, group: int, key: np.uint64) -> int:
    """The key's block. If it has none, the one that it would take."""
    first, count = state.groups[group, FIRST_KEY], state.groups[group, KEYS]
    start, idlest = np.int64((key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(33)), -1
    for probe in range(min(_PROBES, count)):
        block = first + (start + probe) % count
        if state.keys[block] == key or not state.keys[block]:
            return block
        if idlest < 0 or state.times[block, 1] < state.times[idlest, 1]:
            idlest = block
    return idlest


@compiled(inline="always")
def _values(state: BlockFilter, group: int, block: int) -> Array:
    """[1 + size, size]"""
    own = state.groups[group]
    start, size = (own[FIRST_ROW] + (block - own[FIRST_KEY]) * own[ROWS]) * ROW, own[SIZE]
    return state.pool.reshape(-1)[start : start + size * (size + 1)].reshape(size + 1, size)


@compiled(inline="always")
def _faded(state: BlockFilter, group: int, block: int) -> float:
    """The share of its certainty that a block has lost since it last faded."""
    return 1 - np.exp(state.drifts[group] * (state.times[block, 0] - state.counts[_CLOCK]))


@compiled(inline="always")
def _kept(faded: float, prior: float) -> float:
    return np.sqrt(1 - faded * min(1.0, _DRIFTING_VARIANCE / (prior * prior)))


@compiled(nogil=True, fastmath=REORDERED)
def _project(values: Array, inputs: Array, gains: Array) -> float:
    """`gains` become the covariance times `inputs`. Returns the variance."""
    variance = 0.0
    for row in range(values.shape[1]):
        total = np.float32(0)
        for column in range(values.shape[1]):
            total += values[1 + row, column] * inputs[column]
        gains[row] = total
        variance += total * inputs[row]
    return max(variance, 0.0)


@compiled(inline="always")
def moderation(loss: Loss, variance: float) -> float:
    """A chance that is averaged over the doubt in its score lies nearer to a half, as this share of the score does."""
    return 1.0 if loss.free_variance else 1 / np.sqrt(1 + np.pi * variance / 8)


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def predict(state: BlockFilter, keys: Array, inputs: Array, loss: Loss) -> Array:
    """[2, n]: the scores, and their standard deviations."""
    found, scaled = np.zeros((2, len(keys))), np.empty(state.priors.shape[1], np.float32)
    gains = scaled.copy()
    for event in range(len(keys)):
        mean = variance = 0.0
        for group in range(keys.shape[1]):
            first, size = state.groups[group, FIRST_INPUT], state.groups[group, SIZE]
            block = _find(state, group, keys[event, group])
            known, values, faded = (
                state.keys[block] == keys[event, group],
                _values(state, group, block),
                _faded(state, group, block),
            )
            for place in range(size):
                own = inputs[event, first + place] * state.priors[group, place]
                scaled[place] = own * _kept(faded, state.priors[group, place]) if known else 0
                mean += own * values[0, place] * known
                variance += own * own - scaled[place] ** 2
            if known:
                variance += _project(values, scaled, gains)
        share = moderation(loss, variance)
        found[0, event], found[1, event] = mean * share, np.sqrt(max(variance, 0.0)) * share
    return found


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def _ready(state: BlockFilter, group: int, key: np.uint64) -> int:
    """The key's block, as of now."""
    block = _find(state, group, key)
    values, faded, size = _values(state, group, block), _faded(state, group, block), state.groups[group, SIZE]
    if state.keys[block] != key:
        state.keys[block], state.times[block, 0], state.trends[block] = key, state.counts[_CLOCK], 0
        values[:] = 0
        for place in range(size):
            values[1 + place, place] = 1
    elif faded > _SHORTEST_FADE:
        state.times[block, 0], kept = state.counts[_CLOCK], np.empty(size, np.float32)
        for place in range(size):
            kept[place] = _kept(faded, state.priors[group, place])
        for row in range(size):
            for column in range(size):
                values[1 + row, column] *= kept[row] * kept[column]
            values[1 + row, row] += 1 - kept[row] ** 2
    state.times[block, 1] = state.counts[_CLOCK]
    return block


@compiled(nogil=True, error_model="numpy")
def _watch(state: BlockFilter, blocks: Array, inputs: Array, step: float, certainty: float) -> None:
    """A CUSUM test of whether the recent errors predict this one. The group that all events share is left out."""
    trend, groups = 0.0, state.groups
    for group in range(1, len(blocks)):
        for place in range(min(_TREND_SIZE, groups[group, SIZE])):
            trend += state.trends[blocks[group], place] * inputs[groups[group, FIRST_INPUT] + place]
    for group in range(1, len(blocks)):
        for place in range(min(_TREND_SIZE, groups[group, SIZE])):
            error = (step - certainty * trend) * inputs[groups[group, FIRST_INPUT] + place] / (len(blocks) - 1)
            state.trends[blocks[group], place] += _TREND_RATE * error - _TREND_FADE * state.trends[blocks[group], place]
    state.counts[_EVIDENCE] = max(state.counts[_EVIDENCE] + trend * (step - certainty * trend / 2), 0.0)
    if state.counts[_EVIDENCE] > _CHANGE:
        state.counts[_EVIDENCE], state.counts[_CLOCK] = 0, state.counts[_CLOCK] + 1 / _DRIFT
        for block in blocks:
            state.trends[block] = 0


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def learn(
    state: BlockFilter, keys: Array, inputs: Array, targets: Array, weights: Array, loss: Loss
) -> tuple[Array, Array]:
    """Returns each event's blocks, and its score from before it was learned."""
    blocks, scores, expected = np.empty(keys.shape, np.int64), np.empty((len(keys), 1)), np.empty(1)
    scaled, gains = np.empty(state.priors.shape[1], np.float32), np.empty(state.priors.shape, np.float32)
    for event in range(len(keys)):
        mean = variance = 0.0
        for group in range(keys.shape[1]):
            blocks[event, group] = _ready(state, group, keys[event, group])
            values = _values(state, group, blocks[event, group])
            for place in range(values.shape[1]):
                scaled[place] = inputs[event, state.groups[group, FIRST_INPUT] + place] * state.priors[group, place]
                mean += scaled[place] * values[0, place]
            variance += _project(values, scaled, gains[group])
        share = moderation(loss, variance)
        scores[event, 0] = expected[0] = min(max(mean * share, -loss.largest_score), loss.largest_score)
        loss.link(expected)
        error = -share * loss.gradient(expected[0], targets[event, 0])
        curvature = share * share * loss.curvature(expected[0], targets[event, 0])
        if not loss.free_variance:  # moderated, these match the posterior's moments, and so hold the damping already
            error, curvature = error / (1 - curvature * variance), curvature / (1 - curvature * variance)
        damping = weights[event] / (1 + weights[event] * curvature * variance)
        step, certainty = error * damping, curvature * damping
        for group in range(keys.shape[1]):
            values, gain = _values(state, group, blocks[event, group]), gains[group]
            for row in range(values.shape[1]):
                values[0, row] += step * gain[row]
                shrink = np.float32(certainty * gain[row])
                for column in range(values.shape[1]):
                    values[1 + row, column] -= shrink * gain[column]
        state.counts[_CLOCK] += 1
        bound = max(weights[event], 1.0)  # one heavy event is no change
        _watch(state, blocks[event], inputs[event], step / bound, certainty / bound)
    return blocks, scores
