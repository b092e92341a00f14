"""What some labels have taught a Kalman filter, in a form that adds up, so that several learners can teach one model.

A weight is a mean and the share of its prior variance that it has lost. Evidence is what the labels have added to its
precision, and to that times its mean: the sums of their Hessians and of their gradients, each where it was taken.
"""

import numpy as np

from .arrays import Array

_LEAST_VARIANCE = 1e-7  # as a share of the prior's


def aged(weights: Array, left: Array) -> Array:
    """`weights` are [..., 2], of whose means `left` is left."""
    return weights * np.stack([left, left * left], axis=-1)


def evidence_between(before: Array, after: Array) -> Array:
    """[..., 2]. `before` has aged until the time of `after`."""
    was, now = (1 / np.maximum(1 - own[..., 1], _LEAST_VARIANCE) for own in (before, after))
    gained = np.maximum(now - was, 0)
    return np.stack([now * after[..., 0] - (now - gained) * before[..., 0], gained], axis=-1).astype(np.float32)


def with_evidence(weights: Array, evidence: Array) -> Array:
    was = 1 / np.maximum(1 - weights[..., 1], _LEAST_VARIANCE)
    now = was + evidence[..., 1]
    return np.stack([(was * weights[..., 0] + evidence[..., 0]) / now, 1 - 1 / now], axis=-1)
