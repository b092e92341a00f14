"""Finds the steps of a backtest that a session can take in one call, with the predictions that it gives step by step.

With late labels and `--block 1`, a step is often one label and one event, and the cost of the calls outweighs the work.
But between two updates of the model a label changes little, and the session says how many it can spare.
"""

import numpy as np

from ...bootstrap.replay import Step
from ...model.arrays import Array
from .replay import Replay

_MAX_RECORDS = 1024  # events and labels in a stretch, to bound the working memory


class Stretches:
    """Each array has a value for each step."""

    def __init__(self, replay: Replay, event_times: Array, steps: list[Step]) -> None:
        """Count what has come by each of `steps`, that step included."""
        first_rows = np.array([step.events.start for step in steps])
        times = event_times[first_rows]
        self._settled = np.sort(replay.settled_times).searchsorted(times)
        self._records = np.cumsum([len(step.labels) + step.events.stop - step.events.start for step in steps])

    def stop(self, start: int, settled: int, records: int) -> int:
        """The end of the longest stretch from step `start` within these counts. It may hold no step at all.

        `settled` limits the rows that become learnable in it, and `records` its events and labels together.
        """
        if start == 0:  # it brings what the warm-up has left waiting, which is not counted here
            return start
        most_settled = self._settled[start - 1] + settled
        most_records = self._records[start - 1] + min(records, _MAX_RECORDS)
        by_settled = self._settled.searchsorted(most_settled, "right")
        by_records = self._records.searchsorted(most_records, "right")
        return int(min(by_settled, by_records))
