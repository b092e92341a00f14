"""The one replay of a table: its events and their labels, in the order in which they became known.

The bootstrap's features, its rehearsal, the backtest and the comparison with a replaced model all follow these steps,
so none of them can read a label before its time. This is progressive validation (Blum et al., 1999), with delays.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..model.arrays import Array
from .arrivals import Arrivals


class Step(NamedTuple):
    """First the `labels` become known, and then the `events` happen."""

    labels: Array  # the numbers of the rows whose labels have come since the step before, in the order of their coming
    events: slice  # the rows to predict

    @property
    def has_events(self) -> bool:
        return self.events.stop > self.events.start


def replay(
    arrivals: Arrivals, blocks: Sequence[slice], *, since: float = -math.inf, until: float = math.inf
) -> list[Step]:
    """A step for each of `blocks`, which are consecutive rows of `arrivals`. There must be at least one.

    Labels from before the time `since` are left out, as known already. Those that come after the last block has begun,
    and before the time `until`, make one more step, which has no events.
    """
    first_rows = [block.start for block in blocks]
    times = np.concatenate([[since], arrivals.events[first_rows], [until]])
    counts = arrivals.count_known_before(np.maximum.accumulate(times)).tolist()
    no_events = slice(blocks[-1].stop, blocks[-1].stop)
    steps = []
    for number, events in enumerate([*blocks, no_events]):
        labels = arrivals.label_order[counts[number] : counts[number + 1]]
        steps.append(Step(labels, events))
    return steps if len(steps[-1].labels) else steps[:-1]
