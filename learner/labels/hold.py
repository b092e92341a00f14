"""Labelled events that are not to be learned yet, since the other outcome would take longer to come.

Each is known by its serial number, and has a time at which it is due. They are kept in runs that are sorted by that
time, in a heap, so that releasing some costs no more than their count.
"""

import heapq
import itertools
from typing import NamedTuple

import numpy as np

from ...model.arrays import Array

_MOST_RUNS = 256  # before the shorter half is merged, since a slow stream adds a run for every event


class _Run(NamedTuple):
    first_due: float
    tie_breaker: int  # so that the heap never compares the arrays
    serials: Array
    due: Array  # ascending


class Schedule:
    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._tie_breakers = itertools.count()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, serials: Array, due: Array) -> None:
        """Hold these events, each until its time in `due`."""
        self._count += len(serials)
        if len(self._runs) >= _MOST_RUNS:
            merged = self._pop_shorter_half()
            serials = np.concatenate([serials, *(run.serials for run in merged)])
            due = np.concatenate([due, *(run.due for run in merged)])
        order = np.lexsort((serials, due))
        self._push(serials[order], due[order])

    def _pop_shorter_half(self) -> list[_Run]:
        """Take the shorter half of the runs out of the heap."""
        by_length = sorted(self._runs, key=lambda run: len(run.serials))
        self._runs = by_length[_MOST_RUNS // 2 :]
        heapq.heapify(self._runs)
        return by_length[: _MOST_RUNS // 2]

    def _push(self, serials: Array, due: Array) -> None:
        """Put a sorted run into the heap, unless it is empty."""
        if len(serials):
            heapq.heappush(self._runs, _Run(float(due[0]), next(self._tie_breakers), serials, due))

    def take(self, now: float, most: int) -> Array:
        """Release the serials that are due by `now`, earliest first. It opens no further run once it has `most`."""
        taken_serials = [np.zeros(0, np.int64)]
        taken_due = [np.zeros(0)]
        count = 0
        while self._runs and self._runs[0].first_due <= now and count < most:
            run = heapq.heappop(self._runs)
            end = min(int(run.due.searchsorted(now, "right")), most)
            taken_serials.append(run.serials[:end])
            taken_due.append(run.due[:end])
            self._push(run.serials[end:], run.due[end:])
            count += end
        self._count -= count
        serials = np.concatenate(taken_serials)
        return serials[np.lexsort((serials, np.concatenate(taken_due)))]
