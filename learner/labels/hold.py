"""Labelled events that are not to be learned yet, since the other outcome would take longer to come."""

import heapq
import itertools

import numpy as np

from ...model.arrays import Array

_MOST_RUNS = 256


class Schedule:
    """Serial numbers by the time at which each is due. It keeps sorted runs, so a step costs what it releases."""

    def __init__(self) -> None:
        self._runs: list[tuple[float, int, Array, Array]] = []
        self._turns, self._count = itertools.count(), 0

    def __len__(self) -> int:
        return self._count

    def add(self, serials: Array, due: Array) -> None:
        self._count += len(serials)
        if len(self._runs) >= _MOST_RUNS:  # a slow stream adds one event at a time
            self._runs.sort(key=lambda run: len(run[2]))
            shortest, self._runs = self._runs[: _MOST_RUNS // 2], self._runs[_MOST_RUNS // 2 :]
            heapq.heapify(self._runs)
            serials, due = (
                np.concatenate([own, *(run[place] for run in shortest)]) for own, place in ((serials, 2), (due, 3))
            )
        order = np.lexsort((serials, due))
        self._push(serials[order], due[order])

    def _push(self, serials: Array, due: Array) -> None:
        if len(serials):
            heapq.heappush(self._runs, (float(due[0]), next(self._turns), serials, due))

    def take(self, now: float, most: int) -> Array:
        """Those that are due, in that order. It stops once it has `most`."""
        taken, times, count = [np.zeros(0, np.int64)], [np.zeros(0)], 0
        while self._runs and self._runs[0][0] <= now and count < most:
            _, _, serials, due = heapq.heappop(self._runs)
            count += (end := min(int(due.searchsorted(now, "right")), most))
            taken.append(serials[:end])
            times.append(due[:end])
            self._push(serials[end:], due[end:])
        self._count -= count
        serials = np.concatenate(taken)
        return serials[np.lexsort((serials, np.concatenate(times)))]
