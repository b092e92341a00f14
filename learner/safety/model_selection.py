"""While the guard has not decided, which of the live model and its last good state predicts better right now.

The live model's lead is the log likelihood ratio of the two, summed over the labels and kept within bounds.

The last good state is the guard's copy of the model from when all was well.
"""

import msgspec
import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

_LARGEST_LEAD = 9.0  # nats, so that a few labels overturn it, however long it has held
_LARGEST_STEP = 3.0  # nats for one label, so that no single one overturns a full lead
_NOISE_EVENTS = 64  # the span of a regression's mean squared error: longer is steadier, and slower
_LARGEST_SQUARED_ERROR = 100  # times that mean, so that one absurd label does not set it


class ModelSelection(msgspec.Struct, frozen=True):
    lead: float = 0.0  # the live model's, in nats
    noise: float = 0.0  # in a regression, the leader's mean squared error

    def after(self, live_losses: Array, good_losses: Array, free_variance: bool) -> tuple["ModelSelection", Array]:
        """The selection after these events, and for each of them whether the live model led when it came.

        A loss is NaN where there is no label. With `free_variance` they are squared errors, and else log losses.
        """
        lead, noise, live_led = _follow_lead(self.lead, self.noise, live_losses, good_losses, free_variance)
        return ModelSelection(lead, noise), live_led


@compiled(error_model="numpy")
def _follow_lead(
    lead: float, noise: float, live_losses: Array, good_losses: Array, free_variance: bool
) -> tuple[float, float, Array]:
    """Move the lead by each event in turn. Returns the last lead and noise, and whether it was ahead before each."""
    live_led = np.empty(len(live_losses), np.bool_)
    for event in range(len(live_losses)):
        live_led[event] = lead >= 0
        advantage = good_losses[event] - live_losses[event]
        if np.isnan(advantage) or advantage == 0:
            continue
        if free_variance:  # a squared error becomes a normal log likelihood, given the variance
            leaders_loss = live_losses[event] if live_led[event] else good_losses[event]
            if noise:
                noise += (min(leaders_loss, _LARGEST_SQUARED_ERROR * noise) - noise) / _NOISE_EVENTS
            else:
                noise = leaders_loss
            advantage /= 2 * noise + 1e-300
        step = min(max(advantage, -_LARGEST_STEP), _LARGEST_STEP)
        lead = min(max(lead + step, -_LARGEST_LEAD), _LARGEST_LEAD)
    return lead, noise, live_led
