"""The latest labelled events, with the predictions made before they were learned."""

from collections import deque

from ..model import scores
from ..model.model import Forecast
from ..model.schema import TaskName


class RecentEvents:
    """One thread adds; any thread may read."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: deque[Forecast] = deque()
        self._count = 0

    def add(self, batch: Forecast) -> None:
        self._parts.append(batch)
        self._count += len(batch)
        while self._count - len(self._parts[0]) >= self._size:
            self._count -= len(self._parts.popleft())

    def events(self) -> Forecast | None:
        parts = self._parts.copy()
        return Forecast.join(list(parts))[-self._size :] if parts else None

    def scores(self, task: TaskName) -> dict[str, float]:
        events = self.events()
        return scores.score(task, events.predictions, events.labels) if events else {}
