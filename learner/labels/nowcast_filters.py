"""The mathematics of the nowcast: offsets to the scores, from events whose positive label may still be on its way.

An event that is positive with the chance p has been reported so far with the chance p F, where F, its reported share,
is the share of the positives that come within its age. Diagonal Kalman filters run on that likelihood. An event has one
offset for the stream's level, and one for its value in each field, and its `rows` say where those are in a hashed
table. Margins and offsets are log odds of the class that is reported, and times are in waits.
"""

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from ...model.offsets import ROWS

# One filter for each pace of drift, from slow to fast, since the stream's pace is not known.
_LEVEL_DRIFTS = np.array([0.01, 0.2, 0.3, 2.0])  # the variance that the level gains in one wait
_FIELD_DRIFTS = np.array([0.003, 0.05, 0.2, 0.4])  # and that the fields' offsets gain, shared among them
_HEAD_START_WAITS = 1.0  # for which the stream had drifted from the model when the oldest event came
_LIKELIHOOD_WAITS = 0.25  # the span over which the filters are compared: shorter changes sides sooner, and by chance

# The prior of a trust, around 1. Larger variances let fewer events overrule it.
_SEPARATE_VARIANCE = 0.1  # for each field alone
_SHARED_VARIANCE = 0.3  # for all of them together
_TRUST_STEPS = 2  # of Fisher scoring: more come nearer the optimum, for more CPU

# The latest labels whose delays are checked: few show a sudden change at once, and many a slight one.
_CHECKED_LABELS = 4, 16, 64, 256, 4096
_GAP_BY_CHANCE = 1.36  # over the root of their count: Kolmogorov's bound, which 95% of the true samples keep within
_HARMFUL_GAP = 0.1  # beyond that: the share of the labels whose coming early or late would mislead the filters

_LEAST_CHANCE = 1e-6  # from 0 and from 1, so that the logarithms are finite


def trust_in_delays(ranks: Array) -> float:
    """From 0 to 1: whether the labels still come as late as they used to. If not, their count says nothing of the rate.

    `ranks` are those of the labels' delays among the delays that were possible by now, with the latest event's last.
    They are uniform whatever the rate of positives does, and are not if the labels come in a burst, sooner or later.
    """
    largest_excess = 0.0
    for count in _CHECKED_LABELS:
        latest = np.sort(ranks[-count:])
        if len(latest):
            uniform = (np.arange(len(latest)) + 0.5) / len(latest)
            excess = np.abs(latest - uniform).max() - _GAP_BY_CHANCE / np.sqrt(len(latest))
            largest_excess = max(largest_excess, excess)
    return float(np.exp(-((largest_excess / _HARMFUL_GAP) ** 2)))


def trust_in_offsets(margins: Array, offsets: Array, reported_shares: Array, reported: Array) -> Array:
    """For the level and each field, from 0 to 1: how far its offsets have held for the events that came after them.

    `margins` [n] and `offsets` [n, 1 + fields] are as they were when each event came. The filters may be too sure: if a
    customer's events are all reported at her next visit, her silence says far less than they think.
    """
    trust = np.ones(offsets.shape[1])
    prior_precision = np.linalg.inv(_SEPARATE_VARIANCE * np.eye(len(trust)) + _SHARED_VARIANCE)
    for _ in range(_TRUST_STEPS):
        chances = (1 / (1 + np.exp(-(margins + offsets @ trust)))).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
        so_far = chances * reported_shares
        gradients = (reported - so_far) * (1 - chances) / (1 - so_far)
        information = so_far * (1 - chances) * (1 - chances) / (1 - so_far)
        precision = (offsets.T * information) @ offsets + prior_precision
        trust += np.linalg.solve(precision, gradients @ offsets + prior_precision @ (1 - trust))
    return trust.clip(0, 1)


@compiled(nogil=True, error_model="numpy")
def filtered_offsets(
    rows: Array, times: Array, margins: Array, reported_shares: Array, reported: Array, weights: Array
) -> Array:
    """The table of offsets [ROWS] after these events, oldest first. `rows` is [events, 1 + fields].

    Each filter runs over all of them, and the filters are averaged by how well they have predicted of late.
    """
    filters = len(_LEVEL_DRIFTS)
    fields = rows.shape[1]
    means = np.zeros((ROWS, filters))
    explained = np.zeros((ROWS, filters))  # an offset's variance is what drift has added, less this
    log_likelihoods = np.zeros(filters)
    for event in range(len(rows)):
        drifted_for = times[event] + _HEAD_START_WAITS
        fading = 1.0
        if reported_shares[event] > 0.5:  # younger events say too little to take the place of older ones
            fading = np.exp((times[max(event - 1, 0)] - times[event]) / _LIKELIHOOD_WAITS)
        for pace in range(filters):
            level_drift = _LEVEL_DRIFTS[pace] * drifted_for
            field_drift = _FIELD_DRIFTS[pace] * drifted_for / max(fields - 1, 1) ** 0.5

            # Predict.
            margin = margins[event]
            margin_variance = 0.0
            for field in range(fields):  # the first is the level
                row = rows[event, field]
                margin += means[row, pace]
                margin_variance += (field_drift if field else level_drift) - explained[row, pace]
            chance = min(max(1 / (1 + np.exp(-margin)), _LEAST_CHANCE), 1 - _LEAST_CHANCE)
            so_far = chance * reported_shares[event]
            log_likelihood = np.log(chance if reported[event] else 1 - so_far)
            log_likelihoods[pace] = fading * log_likelihoods[pace] + weights[event] * log_likelihood

            # Update.
            gradient = (reported[event] - so_far) * (1 - chance) / (1 - so_far)
            information = weights[event] * so_far * (1 - chance) ** 2 / (1 - so_far)
            damping = 1 / (1 + information * margin_variance)
            for field in range(fields):
                row = rows[event, field]
                variance = (field_drift if field else level_drift) - explained[row, pace]
                means[row, pace] += variance * weights[event] * gradient * damping
                explained[row, pace] += variance * variance * information * damping
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max())
    return (means * (likelihoods / likelihoods.sum())).sum(axis=1).astype(np.float32)
