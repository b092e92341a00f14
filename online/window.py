"""The latest labelled events, with the predictions made before they were learned."""

import threading

from ..model import scores
from ..model.arrays import Ring
from ..model.model import Forecast
from ..model.schema import TaskName


class RecentEvents:
    """One thread adds; any thread may read."""

    def __init__(self, size: int) -> None:
        self._ring: Ring[Forecast] = Ring(size)
        self._lock = threading.Lock()

    def add(self, batch: Forecast) -> None:
        with self._lock:
            self._ring.add(batch)

    def events(self) -> Forecast | None:
        with self._lock:
            return self._ring.latest()

    def scores(self, task: TaskName) -> dict[str, float]:
        events = self.events()
        return scores.score(task, events.predictions, events.labels, events.weights) if events else {}
