"""What a stage is: one step of the pipeline, which hears what happens to the events and names its state.

A stage overrides the hooks of `Stage` that it needs. It declares the other stages that it reads as class attributes,
with `required` or `optional`, and gets them when the pipeline is built. It never changes the model: see `advice`.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

from ..model.arrays import ABSENT, Array, State, section
from ..model.changes import Touched
from ..model.data.schema import Rows
from ..model.erasure import Erasure, without_rows
from ..model.examples import ReplayExamples
from ..model.features.layout import Layout
from ..model.logged import LoggedPredictions
from ..model.model import Model
from ..model.parts.trees import Teacher
from ..store.version import Header, Progress, Version
from .advice import HoldLabels, ModelChange, Review
from .answer import Answer, Arrival
from .labels.join import Joined
from .labels.stamps import Stamps
from .settings import JoinSettings, LearnerSettings, PolicySettings
from .sources import Sources

S = TypeVar("S", bound="Stage")
OperatorStates = dict[str, Any]  # by a feature operator's name, its keyed state as `restore` gives it


class Role(Enum):
    """What a pipeline is for. `stages.py` says which stages each role has."""

    LEARNER = auto()  # `run`, the backtest and `OnlineModel`; of several learners, the trainer
    SCORER = auto()  # `score`, `serve`, `predict` and `Predictor`
    JOINER = auto()  # one of several learners, which predicts with the trainer's model and joins labels
    BOOTSTRAP_HEAD = auto()  # the bootstrap, on the latest of the rows that memory holds
    BOOTSTRAP_REST = auto()  # the bootstrap, on the further rows of a table that memory does not hold

    @property
    def learns(self) -> bool:
        """Whether its stages update their state from labels. A scorer only reads the state that a learner saved."""
        return self is not Role.SCORER


@dataclass
class Context:
    """What the stages of one pipeline share."""

    role: Role
    model: Model  # the one that predicts. A rollback replaces it, and so does a scorer's next version
    policy: PolicySettings = field(default_factory=PolicySettings)
    progress: Progress = field(default_factory=Progress)
    version: Version | None = None  # that the stages start from, and only while they start

    # Only in a role that learns.
    header: Header = ABSENT  # of the version that it started from
    settings: LearnerSettings = field(default_factory=LearnerSettings)
    join: JoinSettings = field(default_factory=JoinSettings)
    pinned: Model | None = None
    executor: Executor | None = None  # for work that must not hold up predictions

    # Only in a role that does not.
    operator_states: OperatorStates = field(default_factory=dict)


class Need(NamedTuple):
    """A stage's declaration that it reads another. Building the pipeline puts that stage in its place."""

    kind: "type[Stage]"
    is_required: bool


def required(kind: type[S]) -> S:
    """Declare a stage that this one cannot do without, as in `_replay = required(ReplayBufferStage)`."""
    return cast(S, Need(kind, is_required=True))


def optional(kind: type[S]) -> S | None:
    """Declare a stage that this one reads if the pipeline has it. Otherwise the attribute is None."""
    return cast(S, Need(kind, is_required=False))


class JoinNews(NamedTuple):
    """What one call on the join of events and late labels has brought."""

    events: tuple[LoggedPredictions, Stamps] | None  # those that it was given, less the duplicates
    joined: Joined  # what it has settled


class Stage:
    """Every hook is optional. They are listed in the order in which an event meets them."""

    name: ClassVar[str]  # of its state in a version
    immutable_state: ClassVar[bool] = False  # the arrays of `state` never change in place, so saving need not copy them
    outlasts_columns: ClassVar[bool] = False  # its state stays as it is when columns change, and does not start anew

    def __init__(self, context: Context, state: State) -> None:
        """The stage may change `state`, which is empty the first time. The stages that it needs come later."""
        self.context = context

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """Make the stage, or return None to leave it out of a pipeline that has no use for it."""
        return cls(context, state)

    def begin(self) -> Sequence[ModelChange] | None:
        """Advise on the model that a learner starts with, once all stages have started."""

    def warm_up(self) -> None:
        """Compile its inner loops now, rather than while an event waits. It changes nothing."""

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        """See rows before the model predicts them, and return them, perhaps with more features."""
        return rows

    def answer(self, answer: Answer) -> None:
        """See the model's predictions. It may change what is published for a row, but not by that row's label."""

    def note_join(self, news: JoinNews) -> Sequence[ModelChange | HoldLabels] | None:
        """Hear what the join has done, before the learner gets the labels that it has found."""

    def records_to_spare(self) -> int:
        """How many more events and labels `note_join` can surely hear of before it gives any advice.

        A replay sends up to so many in one call. Only stages that override `note_join` are asked.
        """
        return 0

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        """Hear of labels that have come some time after their events. `serials` [n] number the events as they came.

        Corrections come in calls of their own, in the form in which they are learned. `label_changes` finds them.
        """

    def labels_to_spare(self) -> int:
        """How many more labels `note_labels` can surely take before that changes any answer.

        A replay notes up to so many after the events that they came among. Only stages that note labels are asked.
        """
        return 0

    def note_sources(self, sources: Sources) -> None:
        """Hear where each row of a complete mini-batch is from."""

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Hear of the events of a complete mini-batch, with their first labels, even during a pause.

        If the mini-batch is an importance sample, this and the other notes of labels get only a uniform part of it.
        """

    def note_corrections(self, events: LoggedPredictions, earlier: Array, sources: Sources) -> None:
        """Hear of a mini-batch's corrections: `events` have their latest labels, which replace the `earlier` ones."""

    def review(self, batch: LoggedPredictions) -> Review:
        """Advise on a mini-batch before the model learns it."""
        return Review(batch)

    def learn(self, batch: LoggedPredictions, examples: ReplayExamples) -> Sequence[ModelChange] | None:
        """Hear of a mini-batch that the model has just learned. `examples` are its rows as the trees see them."""

    def tick(self) -> Sequence[ModelChange] | None:
        """Do work that is due. This is called after each update, and a few times a second without one."""

    def idle(self) -> Sequence[ModelChange] | None:
        """Advise one short piece of work that can wait, if there is any. This is called while no record is waiting."""

    def note_refit(self, replaced: Teacher, cost: float) -> None:
        """Hear that the model has new trees. `cost` is the rows refitted for each event since the `replaced` ones."""

    def keep(self) -> None:
        """Take what was learned so far to be good, so that no `roll_back` goes further back than this."""

    def roll_back(self, undone: int) -> None:
        """Forget the labels since the last `keep`. The live model is about to lose its latest `undone` events."""

    def rescale(self) -> None:
        """Hear that the label has a new unit, so that the latest labels were misread."""

    def state(self) -> State:
        """The arrays that a version keeps for it, and gives back to `start`."""
        return {}

    def touched(self) -> dict[str, Touched]:
        """For each array of `state` that is too large to copy at every version, its changed rows."""
        return {}

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """Its state once an operator has brought the model of `source` into `current`. By default it starts anew."""
        return {}

    @classmethod
    def state_without(cls, version: Version, erasure: Erasure) -> State:
        """Its state in `version`, less what is kept under the erased keys. By default it loses their stored rows."""
        return without_rows(section(version.arrays, cls.name), erasure)

    @classmethod
    def state_with_columns(cls, state: State, old: Layout, new: Layout) -> State:
        """Its state once an operator has changed the columns or classes, and so the model's layout from `old` to `new`.

        A stage whose arrays go by columns or classes declares their `Axes`, and has them carried here.
        """
        return state if cls.outlasts_columns else {}
