"""A Kalman filter for one output, whose weights come in blocks, with a full covariance within each block.

An event uses one block of each group, chosen by its `keys` [n, groups]. Its score is the sum of each block's weights
times that group's stretch of its `inputs` [n, inputs]. `block_table` holds the blocks, in units of the prior's standard
deviations, so the inputs are multiplied by those. Group 0 has one block, which all events share.

Certainty fades slowly. When the errors begin to point one way, the world has changed, and much of it goes at once.

To moderate a score is to shrink uncertain log odds towards 0 (MacKay, 1992).
"""

import numpy as np

from .. import kalman
from ..arrays import Array
from ..compiled import REORDERED, compiled
from ..key_index import ABSENT
from ..losses import Loss
from . import block_table
from .block_table import DRIFT, TREND_SIZE, BlockTable

_MODERATION = np.pi / 8  # MacKay's, from the probit that is nearest to the sigmoid
_TREND_RATE = 0.03  # of the trends' gradient step. A higher one sees a change sooner, and predicts noise
_TREND_DECAY = 0.01  # the share that a trend loses with each label of its block
_CHANGE_NATS = 8.0  # the log likelihood that the trends must gain. More means fewer false alarms, and later true ones


@compiled(allocates=False, fastmath=REORDERED)
def _project(covariance: Array, inputs: Array, gain: Array) -> float:
    """Return the score's variance, and fill `gain` with `covariance @ inputs`.

    The variance is kept from going negative, as rounding in float32 could make it.
    """
    return max(kalman.project(covariance, inputs, gain, len(covariance)), 0.0)


@compiled(inline="always")
def _moderation(loss: Loss, variance: float) -> float:
    """The factor by which a classifier's uncertain score is shrunk towards even odds. A regression's is 1."""
    return 1.0 if loss.free_variance else kalman.moderation(variance, _MODERATION)


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def predict(table: BlockTable, keys: Array, inputs: Array, loss: Loss) -> tuple[Array, Array]:
    """The events' moderated scores [n], and their posterior standard deviations [n]. The table is not changed."""
    scores = np.empty(len(keys))
    deviations = np.empty(len(keys))
    kept_inputs = np.empty(table.priors.shape[1], np.float32)
    gain = np.empty(table.priors.shape[1], np.float32)
    for event in range(len(keys)):
        mean = 0.0
        variance = 0.0
        for group in range(keys.shape[1]):
            first_input = table.groups[group].first_input
            block = block_table.find(table, keys[event, group])
            if block == ABSENT:  # an unknown key has the prior
                for place in range(table.groups[group].size):
                    value = inputs[event, first_input + place] * table.priors[group, place]
                    variance += value * value
                continue
            means, covariance = block_table.belief(table, group, block)
            # The fading that is due is applied to the inputs, which gives the same variance as if it were stored.
            fading = block_table.fading_due(table, group, block)
            for place in range(len(means)):
                value = inputs[event, first_input + place] * table.priors[group, place]
                kept_inputs[place] = value * block_table.kept_scale(fading, table.priors[group, place])
                mean += value * means[place]
                variance += value * value - kept_inputs[place] ** 2
            variance += _project(covariance, kept_inputs, gain)
        moderation = _moderation(loss, variance)
        scores[event] = mean * moderation
        deviations[event] = np.sqrt(max(variance, 0.0)) * moderation
    return scores, deviations


@compiled(nogil=True, error_model="numpy", fastmath=REORDERED)
def learn(
    table: BlockTable, keys: Array, inputs: Array, targets: Array, event_weights: Array, loss: Loss
) -> tuple[Array, Array]:
    """Take a Kalman step for each event in turn, in place.

    Returns the blocks that the events used, [n, groups], and each one's score from before it was learned, [n, 1].
    """
    blocks = np.empty(keys.shape, np.int64)
    scores = np.empty((len(keys), 1))
    expected = np.empty(1)
    scaled_inputs = np.empty(table.priors.shape[1], np.float32)
    gains = np.empty(table.priors.shape, np.float32)
    for event in range(len(keys)):
        mean = 0.0
        variance = 0.0
        for group in range(keys.shape[1]):
            first_input = table.groups[group].first_input
            blocks[event, group] = block_table.claim(table, group, keys[event, group])
            means, covariance = block_table.belief(table, group, blocks[event, group])
            for place in range(len(means)):
                scaled_inputs[place] = inputs[event, first_input + place] * table.priors[group, place]
                mean += scaled_inputs[place] * means[place]
            variance += _project(covariance, scaled_inputs, gains[group])

        moderation = _moderation(loss, variance)
        scores[event, 0] = min(max(mean * moderation, -loss.largest_score), loss.largest_score)
        expected[0] = scores[event, 0]
        loss.link(expected)
        error = -moderation * loss.gradient(expected[0], targets[event, 0])
        curvature = moderation * moderation * loss.curvature(expected[0], targets[event, 0])
        if not loss.free_variance:
            # Moderated derivatives match the posterior's moments, so they are damped already. Undo that first.
            damping = 1 - curvature * variance
            error /= damping
            curvature /= damping
        news = kalman.innovation(event_weights[event] * error, event_weights[event] * curvature, variance)

        for group in range(keys.shape[1]):
            means, covariance = block_table.belief(table, group, blocks[event, group])
            gain = gains[group]
            kalman.full_step_means(means, gain, len(means), news)
            kalman.full_step_covariance(covariance, gain, len(means), news, 1.0)
        table.counts[0].clock += 1
        heaviness = max(event_weights[event], 1.0)  # one heavy event is no change
        _detect_change(table, blocks[event], inputs[event], news.slope / heaviness, news.precision / heaviness)
    return blocks, scores


@compiled(allocates=False, error_model="numpy")
def _detect_change(table: BlockTable, blocks: Array, inputs: Array, slope: float, precision: float) -> None:
    """Add one event to a CUSUM test (Page, 1954) of whether the filter's recent errors predict its next one.

    The trends are quick weights that predict the error; the shared group has none. Once they have gained enough log
    likelihood, the clock jumps by a time constant, so that every block loses much of its certainty.
    `slope` and `precision` are those of the label's `kalman.Innovation`.
    """
    groups = table.groups
    predicted_error = 0.0
    for group in range(1, len(blocks)):
        for place in range(min(TREND_SIZE, groups[group].size)):
            predicted_error += table.trends[blocks[group], place] * inputs[groups[group].first_input + place]

    slope_left = slope - precision * predicted_error  # had the trends been added to the score
    for group in range(1, len(blocks)):
        block = blocks[group]
        for place in range(min(TREND_SIZE, groups[group].size)):
            pull = slope_left * inputs[groups[group].first_input + place] / (len(blocks) - 1)
            table.trends[block, place] += _TREND_RATE * pull - _TREND_DECAY * table.trends[block, place]

    counts = table.counts[0]
    gained_nats = predicted_error * (slope - precision * predicted_error / 2)
    counts.change_evidence = max(counts.change_evidence + gained_nats, 0.0)
    if counts.change_evidence > _CHANGE_NATS:
        counts.change_evidence = 0
        counts.clock += 1 / DRIFT
        for block in blocks:
            table.trends[block] = 0
