"""While the guard has not decided, which of the live model and its last good state predicts better right now."""

import msgspec
import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

_LARGEST_LEAD = 9.0  # so that a few labels overturn it, however long it has held
_NOISE_EVENTS = 64


class ModelSelection(msgspec.Struct, frozen=True):
    lead: float = 0.0  # the live model's, as a log of odds
    noise: float = 0.0  # in a regression, the leader's mean squared error

    def after(self, live_losses: Array, good_losses: Array, free_variance: bool) -> tuple["ModelSelection", Array]:
        """Also whether the live model led when each event came. A loss is NaN where there is no label."""
        lead, noise, led = _follow(self.lead, self.noise, live_losses, good_losses, free_variance)
        return ModelSelection(lead, noise), led


@compiled(error_model="numpy")
def _follow(lead: float, noise: float, live: Array, good: Array, free_variance: bool) -> tuple[float, float, Array]:
    led = np.empty(len(live), np.bool_)
    for event in range(len(live)):
        led[event] = lead >= 0
        evidence = good[event] - live[event]
        if np.isnan(evidence) or evidence == 0:
            continue
        if free_variance:
            loss = live[event] if led[event] else good[event]
            noise += (min(loss, 100 * noise) - noise) / _NOISE_EVENTS if noise else loss
            evidence /= 2 * noise + 1e-300
        lead = min(max(lead + min(max(evidence, -3.0), 3.0), -_LARGEST_LEAD), _LARGEST_LEAD)
    return lead, noise, led
