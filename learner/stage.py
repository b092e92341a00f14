"""What a stage of the learner may do. Each hears what happens to the events, and names its state."""

from concurrent.futures import Executor
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

from ..model.arrays import Array, State
from ..model.changes import Touched
from ..model.column_map import ColumnMap
from ..model.data.schema import Rows
from ..model.logged import LoggedPredictions
from ..model.model import Model
from ..model.parts.trees import ReplayExamples
from ..model.task import Task
from ..store.version import Header, Progress, Version
from .settings import JoinSettings, LearnerSettings, PolicySettings
from .sources import Sources

if TYPE_CHECKING:
    from .policy.decisions import Decisions

S = TypeVar("S", bound="Stage")


class Arrival(Enum):
    CANDIDATE = auto()  # one of several that might be next, so it is not counted even for the others
    QUESTION = auto()  # it has not happened, so it is not counted
    EVENT = auto()
    LABELLED_EVENT = auto()  # its label, if it has one, counts from the next row on

    @property
    def happened(self) -> bool:
        return self not in (Arrival.CANDIDATE, Arrival.QUESTION)


@dataclass
class Answer:
    """For a batch of rows, on its way through the pipeline."""

    logged: LoggedPredictions  # what the live model saw and said
    arrival: Arrival
    predictions: Array  # to publish
    model: Model  # whose weights give the reasons
    stand_in: tuple[Model, Array] | None = None  # another model, and a mark on the rows that it has predicted
    reasons: int | None = None  # how many for every row, in place of what the settings ask
    quantiles: Array | None = None  # structured [n], with a field for each level
    decisions: "Decisions | None" = None


class Review(NamedTuple):
    """A stage's advice on a mini-batch, which the learner carries out before the next stage sees it."""

    batch: LoggedPredictions  # as it should be learned
    sampled: Array | None = None  # which of its rows, if they are not all
    good: bool = False  # all that has been learned so far is good, so every stage may `keep` it
    good_with_batch: bool = False  # and so is this batch, so they may `keep` once it is learned
    roll_back_to: Model | None = None
    rescale_to: Task | None = None  # the label has another mean and spread


@dataclass
class Context:
    """What a learner's stages share."""

    header: Header  # of the version that it started from
    model: Model  # the live one. A rollback replaces it
    progress: Progress
    settings: LearnerSettings
    join: JoinSettings
    policy: PolicySettings
    pinned: Model | None
    executor: Executor | None  # for work that must not hold up predictions
    version: Version | None = None  # that it started from, while the stages start
    stages: dict[type, Any] = field(default_factory=dict)

    def stage(self, kind: type[S]) -> S | None:
        return self.stages.get(kind)


class Stage:
    """Every method is optional. They are listed in the order in which an event meets them."""

    name: ClassVar[str]  # of its state in a version
    immutable_state: ClassVar[bool] = False  # the arrays of `state` never change in place, so saving need not copy them

    def __init__(self, context: Context, state: State) -> None:
        """`state` is its own to change, and is empty the first time. Other stages may not exist yet."""
        self.context = context

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """None if this learner has no use for it."""
        return cls(context, state)

    def warm_up(self) -> None:
        """Compile its inner loops now, rather than while an event waits. It changes nothing."""

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        """Before the model predicts. It may add features."""
        return rows

    def answer(self, answer: Answer) -> None:
        """After the model has predicted. It may change what is published, but not by that row's own label."""

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        """Labels that have come some time after their events. `serials` number the events as they came.

        Corrections come in calls of their own, in the form in which they are learned. `label_changes` finds them.
        """

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        """The events of a complete mini-batch, with their first labels. They come here even during a pause."""

    def note_corrections(self, events: LoggedPredictions, earlier: Array, sources: Sources) -> None:
        """Then its corrections: `events` have their latest labels, which replace the `earlier` ones."""

    def review(self, batch: LoggedPredictions) -> Review:
        """Before the model learns the mini-batch."""
        return Review(batch)

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> None:
        """After the model has learned it."""

    def tick(self) -> None:
        """After each update, and a few times a second without one."""

    def keep(self) -> None:
        """What was learned so far is good."""

    def roll_back(self, undone: int) -> None:
        """Forget the labels since the last `keep`. The live model is about to lose its latest `undone` events."""

    def rescale(self) -> None:
        """The label has a new unit, so the latest labels were misread."""

    def state(self) -> State:
        return {}

    def touched(self) -> dict[str, Touched]:
        """For each array of `state` that is too large to copy at every version, its changed rows."""
        return {}

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """Its state once an operator has brought in the model of `source`. By default it starts anew."""
        return {}

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        """Its state once an operator has added or dropped columns, or added classes. By default it starts anew."""
        return {}
