"""From rows to answers. The learner, scorers, the server, `predict` and the backtest all go this one way."""

from collections.abc import Iterable

from ..model.data.schema import Rows
from ..model.model import Model
from .stage import Answer, Arrival, Stage


def hearing(stages: Iterable[Stage], method: str) -> list[Stage]:
    """Those that do something in `method`, so that the others cost an event nothing."""
    return [stage for stage in stages if getattr(type(stage), method) is not getattr(Stage, method)]


class Pipeline:
    def __init__(self, stages: list[Stage]) -> None:
        self._observing, self._answering = hearing(stages, "observe"), hearing(stages, "answer")

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        """`rows` with their entity features."""
        for stage in self._observing:
            rows = stage.observe(rows, arrival)
        return rows

    def answer(self, model: Model, rows: Rows, arrival: Arrival, reasons: int | None = None) -> Answer:
        """For rows that were observed: the model, then the correction, the guard's choice and the decisions."""
        logged = model.predict(rows, new=True)
        answer = Answer(logged, arrival, logged.predictions, model, reasons=reasons)
        for stage in self._answering:
            stage.answer(answer)
        return answer
