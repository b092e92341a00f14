"""Notices that only one outcome is reported, as on a topic of clicks alone.

The events without a label are then the other outcome, and a model that learns only from the labelled ones would
predict a click for everything. Its loss would look excellent.

The check follows the latest run of labels of one class. The run's surprise is the model's log loss on it, less a fixed
amount for each label of another class, and the run ends when that reaches 0. A surprising run may be true. It is
suspect only if the other classes have vanished, and have not turned into this one: more events than before then go
without a label. An event that still waits has not gone without, since labels may come in any order.
"""

import logging
import sys

import numpy as np

from ...model.arrays import Array, State, section
from ...model.compiled import compiled
from ...model.logged import LoggedPredictions
from ...model.named_fields import with_fields, without_fields
from ...store.version import Version
from ..stage import Answer, Arrival, Context, Stage

log = logging.getLogger(__name__)
_SUSPECT_AT_FIRST_NATS = 10.0  # while only one class has ever come: lower notices sooner, and more often by chance
_SUSPECT_LATER_NATS = 100.0  # once two classes have come, a run may well be a real regime
_MOST_SURPRISE_NATS = 120.0  # so that a false alarm clears within about 25 labels of another class
_MOST_NATS_PER_LABEL = 3.0  # so that a few confident mistakes are not enough
_OTHER_CLASS_NATS = 5.0  # that a label of another class takes off
_SUSPECT_NATS_PER_LABEL = 0.25  # the model then expects the class; so suspicion ends once one label in 20 is another
_MOST_LABELLED_SHARE = 0.8  # of the events that a first run spans; with more, few outcomes can be missing
_VANISHED_NATS = 10.0  # a log likelihood ratio; runs are many, so each must seldom reach it by chance
_USUAL_EVENTS = 4096  # the span of the usual outcomes: long beside a run, and short enough to follow a new producer
_LEAST_UNLABELLED_SHARE = 0.1  # that is taken for usual, since no event goes without a label until the first wait ends
_LABELS_OF_A_LONE_CLASS = 256  # that make a first run suspect even if every event has a label
_LEAST_ZERO_SHARE = 0.2  # of a regression's table, for "not 0" to be a class

_NO_CLASS = -1.0
_RUN = np.dtype(
    [
        ("label", "f8"),
        ("surprise", "f8"),  # nats
        ("length", "f8"),  # labels of its class
        ("first_serial", "f8"),
        ("last_serial", "f8"),
        ("mixed", "f8"),  # 1 once the stream has had two classes
        ("suspect", "f8"),  # 1 or 0
        ("events", "f8"),  # that came with their labels, and so have no serial number from the join
    ]
)
_UNLABELLED = -1  # in a count of events by outcome, the place after the classes


class OneClassCheck(Stage):
    name = "one_class"
    outlasts_columns = True

    def __init__(self, context: Context, state: State) -> None:
        self.context = context
        self.enforced = context.join.join_check
        self._class_names = context.model.schema.classes or ("0", "not 0")
        if "run" in state:
            self._records = with_fields(state["run"][None], _RUN)  # the one run
        else:
            self._records = np.zeros(1, _RUN)
            self._records["label"] = _NO_CLASS

        # Events by outcome: those of the run, and a fading count of those before it.
        outcomes = len(self._class_names) + 1
        if len(state.get("in_run", ())) == outcomes:
            self._in_run = state["in_run"]
            self._usual = state["usual"]
        else:
            self._in_run = np.zeros(outcomes)
            self._usual = np.zeros(outcomes)
        self._expired = int(state["expired"][0]) if "expired" in state else self._expired_so_far()

    def state(self) -> State:
        return {
            "run": without_fields(self._records)[0],
            "in_run": self._in_run,
            "usual": self._usual,
            "expired": np.array([self._expired]),
        }

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """The run is a fact of the stream, so it holds for any model with these classes."""
        same_classes = current.header.origin.schema.classes == source.header.origin.schema.classes
        return section(current.arrays, cls.name) if same_classes else {}

    def warm_up(self) -> None:
        """Compile the loop, on no labels."""
        _follow_run(self._records, self._in_run, self._usual, np.zeros(0), np.zeros((0, 1)), np.zeros(0, np.int64))

    def answer(self, answer: Answer) -> None:
        """Check the labels that come with their events. It changes no prediction."""
        if answer.arrival is Arrival.LABELLED_EVENT:
            self.note_labels(answer.logged, None)

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        """Extend the run by these labels, and report it. Without `serials`, the rows are consecutive events."""
        task = self.context.model.task
        if task.classifies:
            classes = logged.labels
            probabilities = logged.predictions
        elif task.zero_share >= _LEAST_ZERO_SHARE:
            classes = np.sign(np.abs(logged.labels))  # NaN stays
            probabilities = np.full((len(classes), 1), 1 - task.zero_share)
        else:
            return
        run = self._records[0]
        if serials is None:
            first = int(run["events"])
            serials = np.arange(first, first + len(classes), dtype=np.int64)
            run["events"] = first + len(classes)
        was_suspect = bool(run["suspect"])
        self._count_expired()
        classes = np.ascontiguousarray(classes)
        probabilities = np.ascontiguousarray(probabilities)
        _follow_run(self._records, self._in_run, self._usual, classes, probabilities, serials)
        self._report(self._class_names[int(run["label"])] if run["suspect"] else None, was_suspect)

    def _expired_so_far(self) -> int:
        """How many waits have ended without a label. It falls when a stalled producer sends those labels after all."""
        return self.context.progress.outcomes.get("expired", 0)

    def _count_expired(self) -> None:
        """Add to the run the events whose waits have ended without a label since the last call."""
        expired = self._expired_so_far()
        if expired != self._expired:
            self._in_run[_UNLABELLED] = max(0, self._in_run[_UNLABELLED] + expired - self._expired)
            self._expired = expired

    def labels_to_spare(self) -> int:
        """As many as could not make the run suspect, even if each were as surprising as a label can be."""
        task = self.context.model.task
        if not task.classifies and task.zero_share < _LEAST_ZERO_SHARE:  # nothing is checked
            return sys.maxsize
        run = self._records[0]
        if run["suspect"]:  # the next label may clear it
            return 0
        suspect_nats = _SUSPECT_LATER_NATS if run["mixed"] else _SUSPECT_AT_FIRST_NATS
        fewest_until_suspect = int((suspect_nats - run["surprise"]) / _MOST_NATS_PER_LABEL)
        return max(0, fewest_until_suspect - 1)

    def _report(self, suspect_class: str | None, was_suspect: bool) -> None:
        """Put the verdict into the join's progress, where it stops promotion, and log it if it has changed."""
        join = self.context.progress.join
        join.only_class = suspect_class if suspect_class and self.enforced else ""
        if suspect_class is not None and not was_suspect:
            consequence = ". Nothing is promoted meanwhile" if self.enforced else ""
            log.warning("%s%s", one_class_text(suspect_class), consequence)
        elif suspect_class is None and was_suspect:
            log.info("labels of more than one class are coming")


def one_class_text(name: str) -> str:
    """What the log and `status` say when only the class `name` is reported."""
    return (
        f"nearly every label is {name!r}, against the model's predictions. "
        "If only that outcome is reported, give --labels and --default-label"
    )


@compiled(allocates=False)
def _follow_run(
    records: Array, in_run: Array, usual: Array, labels: Array, probabilities: Array, serials: Array
) -> None:
    """Update the run, `records[0]`, and the counts of outcomes by each label. NaN is an event that gets none.

    `probabilities` is [events, classes], or for two classes [events, 1], with that of class 1.
    """
    run = records[0]
    binary = probabilities.shape[1] == 1
    for event in range(len(labels)):
        label = labels[event]
        if np.isnan(label):
            in_run[_UNLABELLED] += 1
            continue
        in_run[int(label)] += 1
        if label != run["label"]:
            run["mixed"] = run["label"] != _NO_CLASS
            run["surprise"] -= _OTHER_CLASS_NATS
            if run["surprise"] > 0:
                continue
            if not run["suspect"]:
                _add_to_usual(usual, in_run)
            in_run[:] = 0
            _start_run(run, label, serials[event])
        probability = abs(1 - label - probabilities[event, 0]) if binary else probabilities[event, int(label)]
        surprise = _SUSPECT_NATS_PER_LABEL if run["suspect"] else min(-np.log(probability + 1e-9), _MOST_NATS_PER_LABEL)
        run["surprise"] = min(run["surprise"] + surprise, _MOST_SURPRISE_NATS)
        run["length"] += 1
        run["first_serial"] = min(run["first_serial"], serials[event])
        run["last_serial"] = max(run["last_serial"], serials[event])
        if run["mixed"]:
            is_suspect = run["surprise"] >= _SUSPECT_LATER_NATS and _others_have_vanished(int(label), in_run, usual)
        else:
            is_suspect = _first_run_is_suspect(run, binary)
        if is_suspect:
            run["suspect"] = 1


@compiled(inline="always")
def _add_to_usual(usual: Array, in_run: Array) -> None:
    """Let the counts of the usual outcomes fade by a run that has ended, and add its own."""
    kept = np.exp(-in_run.sum() / _USUAL_EVENTS)
    for outcome in range(len(usual)):
        usual[outcome] = kept * usual[outcome] + in_run[outcome]


@compiled(inline="always")
def _start_run(run: np.void, label: float, serial: int) -> None:
    """Make `run` an empty run of the class `label`, which begins at the event `serial`."""
    run["label"] = label
    run["surprise"] = 0
    run["length"] = 0
    run["suspect"] = 0
    run["first_serial"] = serial
    run["last_serial"] = serial


@compiled(inline="always")
def _others_have_vanished(label: int, in_run: Array, usual: Array) -> bool:
    """Whether the share of a run's events that got a label says that only the class `label` is reported.

    If the run is true, that share is the usual one. If not, it is the usual share of events that get this very label.
    """
    usual_labels = usual.sum() - usual[_UNLABELLED]
    share_if_true = min((usual_labels + 1) / (usual.sum() + 1), 1 - _LEAST_UNLABELLED_SHARE)
    share_if_vanished = share_if_true * (usual[label] + 1) / (usual_labels + 2)
    unlabelled = in_run[_UNLABELLED]
    labelled = in_run.sum() - unlabelled
    log_ratio = labelled * np.log(share_if_vanished / share_if_true)
    log_ratio += unlabelled * np.log((1 - share_if_vanished) / (1 - share_if_true))
    return log_ratio >= _VANISHED_NATS


@compiled(inline="always")
def _first_run_is_suspect(run: np.void, binary: bool) -> bool:
    """Whether the only class that has ever come is surprising enough. This cannot be left until a wait has ended."""
    has_gaps = run["length"] < _MOST_LABELLED_SHARE * (run["last_serial"] - run["first_serial"])
    if has_gaps:
        return run["surprise"] >= _SUSPECT_AT_FIRST_NATS
    # A topic may also hold no events but the clicks. Then a binary task never sees its other class.
    return binary and run["length"] >= _LABELS_OF_A_LONE_CLASS and run["surprise"] >= _SUSPECT_LATER_NATS
