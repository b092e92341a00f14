"""Notices that only one outcome is reported, as on a topic of clicks alone.

The events without a label are then the other outcome, and a model that learns only from the labelled ones would
predict a click for everything. Its loss would look excellent.
"""

import logging

import numpy as np

from ...model.arrays import Array, State, section
from ...model.column_map import ColumnMap
from ...model.compiled import compiled
from ...model.logged import LoggedPredictions
from ...store.version import Version
from ..stage import Answer, Arrival, Context, Stage

log = logging.getLogger(__name__)
# Evidence is the log loss of a run of labels of one class. Once two classes have come, a run may well be a real spell.
_ENOUGH_AT_FIRST, _ENOUGH_LATER, _MOST = 10.0, 100.0, 120.0
_MOST_OF_A_LABEL, _AGAINST = 3.0, 5.0
_WHILE_SUSPECT = 0.25  # the model then expects that class; so the suspicion ends once one label in 20 is another
_MOST_LABELLED = 0.8  # of the events that a run spans
_ALONE = 256  # labels
_LEAST_ZEROS = 0.2  # of a regression's table, for "not 0" to be a class
_CLASS, _EVIDENCE, _LABELS, _FIRST, _LAST, _MIXED, _SUSPECT, _EVENTS = range(8)


class OneClassCheck(Stage):
    name = "one_class"

    def __init__(self, context: Context, state: State) -> None:
        self.context, self._schema, self.enforced = context, context.model.schema, context.join.join_check
        self._run = state.get("run", np.array([-1.0, 0, 0, 0, 0, 0, 0, 0]))

    def state(self) -> State:
        return {"run": self._run}

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """The run is a fact of the stream, so it holds for any model with these classes."""
        same_classes = current.header.origin.schema.classes == source.header.origin.schema.classes
        return section(current.arrays, cls.name) if same_classes else {}

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        return state

    def warm_up(self) -> None:
        _follow(self._run, np.zeros(0), np.zeros((0, 1)), np.zeros(0, np.int64))

    def answer(self, answer: Answer) -> None:
        if answer.arrival is Arrival.LABELLED_EVENT:
            self.note_labels(answer.logged, None)

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        """The verdict goes into the join's counts. Without `serials`, no event is left out."""
        task, counts, labels = self.context.model.task, self.context.progress.join, logged.labels
        if task.classifies:
            chances = logged.predictions
        elif task.zero_share >= _LEAST_ZEROS:
            labels, chances = np.sign(np.abs(labels)), np.full((len(labels), 1), 1 - task.zero_share)
        else:
            return
        run, before = self._run, self._run[_SUSPECT]
        if serials is None:
            serials, run[_EVENTS] = int(run[_EVENTS]) + np.arange(len(labels)), run[_EVENTS] + len(labels)
        _follow(run, np.ascontiguousarray(labels), np.ascontiguousarray(chances), serials)
        name = (self._schema.classes or ("0", "not 0"))[int(run[_CLASS])] if run[_SUSPECT] else ""
        counts.only_class = name * self.enforced
        if run[_SUSPECT] > before:
            log.warning("%s%s", one_class_text(name), ". Nothing is promoted meanwhile" * self.enforced)
        elif run[_SUSPECT] < before:
            log.info("labels of more than one class are coming")


def one_class_text(name: str) -> str:
    return (
        f"nearly every label is {name!r}, against the model's predictions. "
        "If only that outcome is reported, give --labels and --default-label"
    )


@compiled(allocates=False)
def _follow(run: Array, labels: Array, chances: Array, serials: Array) -> None:
    for event in range(len(labels)):
        label, serial = labels[event], serials[event]
        if np.isnan(label):
            continue
        if label != run[_CLASS]:
            run[_MIXED], run[_EVIDENCE] = run[_CLASS] >= 0, run[_EVIDENCE] - _AGAINST
            if run[_EVIDENCE] > 0:
                continue
            run[_CLASS], run[_EVIDENCE], run[_LABELS], run[_SUSPECT] = label, 0, 0, 0
            run[_FIRST] = run[_LAST] = serial
        chance = chances[event, int(label)] if chances.shape[1] > 1 else abs(1 - label - chances[event, 0])
        evidence = _WHILE_SUSPECT if run[_SUSPECT] else min(-np.log(chance + 1e-9), _MOST_OF_A_LABEL)
        run[_EVIDENCE], run[_LABELS] = min(run[_EVIDENCE] + evidence, _MOST), run[_LABELS] + 1
        run[_FIRST], run[_LAST] = min(run[_FIRST], serial), max(run[_LAST], serial)
        sparse = run[_LABELS] < _MOST_LABELLED * (run[_LAST] - run[_FIRST])
        # A topic may also hold no events but the clicks. Then a binary task never sees its other class.
        alone = chances.shape[1] == 1 and not run[_MIXED] and run[_LABELS] >= _ALONE and run[_EVIDENCE] >= _ENOUGH_LATER
        if alone or (sparse and run[_EVIDENCE] >= (_ENOUGH_LATER if run[_MIXED] else _ENOUGH_AT_FIRST)):
            run[_SUSPECT] = 1
