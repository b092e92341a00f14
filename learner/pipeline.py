"""From rows to answers: feature operators, the model, and then the stages that change what is published.

Every role goes this one way, and `build_pipeline` makes the pipeline for each, from the list in `stages.py`.

A stage is one step around the model, such as the guard. A feature operator is a stage that adds features to rows. A
role is what the pipeline is for, such as learning, or scoring, which only predicts from a learner's state.
"""

import inspect
from collections.abc import Iterable, Sequence

from ..model.arrays import State, copied, section
from ..model.data.schema import Rows
from ..model.logged import LoggedPredictions
from ..model.model import Model
from .answer import Answer, Arrival
from .feature_operator import FeatureOperator
from .stage import Context, Need, OperatorStates, S, Stage
from .stages import stages_of


class Pipeline:
    """The started stages of one role, in order."""

    def __init__(self, context: Context, stages: list[Stage]) -> None:
        self.context = context
        self.stages = stages
        self._by_kind: dict[type, Stage] = {type(stage): stage for stage in stages}
        self._operators = [stage for stage in stages if isinstance(stage, FeatureOperator)]
        self._observing = self.overriding("observe")
        self._answering = self.overriding("answer")

    def overriding(self, hook: str) -> list[Stage]:
        """The stages that override the method of that name. Calling only those, the others cost an event nothing."""
        return [stage for stage in self.stages if getattr(type(stage), hook) is not getattr(Stage, hook)]

    def stage(self, kind: type[S]) -> S | None:
        """The stage of that class, if this pipeline has it."""
        stage = self._by_kind.get(kind)
        return stage if isinstance(stage, kind) else None

    def needed(self, kind: type[S]) -> S:
        """The stage of that class, for a caller that cannot do without it."""
        stage = self.stage(kind)
        if stage is None:
            raise LookupError(f"this pipeline has no {kind.__name__}")
        return stage

    def warm_up(self) -> None:
        """Compile the stages' inner loops now, rather than while an event waits."""
        for stage in self.stages:
            stage.warm_up()

    def follow(self, model: Model, operator_states: OperatorStates) -> None:
        """Move a scorer's pipeline on to another state of the learner, which has the same schema."""
        self.context.model = model
        self.context.operator_states = operator_states
        for operator in self._operators:
            operator.features = operator_states[operator.name]

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        """Show `rows` to the stages, and return them with the features that the operators add."""
        for stage in self._observing:
            rows = stage.observe(rows, arrival)
        return rows

    def answer(self, model: Model, rows: Rows, arrival: Arrival, reasons: int | None = None) -> Answer:
        """Predict rows that were observed, and let each stage change the answer. Each row gets that many `reasons`.

        Rows that it has just answered, and that now come with their labels, are not predicted twice.
        """
        if isinstance(rows, LoggedPredictions) and model.has_just_predicted(rows):
            logged = rows
        else:
            logged = model.predict(rows, new=True)
        answer = Answer(logged, arrival, logged.predictions, model, reasons=reasons)
        for stage in self._answering:
            stage.answer(answer)
        return answer


def build_pipeline(
    context: Context, arrays: State, running: Iterable[Stage] = (), kinds: Sequence[type[Stage]] | None = None
) -> Pipeline:
    """Start the stages of the context's role, each from its section of `arrays`, and give each those that it needs.

    Stages that are already `running` are taken as they are. `kinds` replaces the role's list, to try stages alone.
    """
    kept = {type(stage): stage for stage in running}
    stages: dict[type, Stage] = {}
    for kind in stages_of(context.role) if kinds is None else kinds:
        stage = kept.get(kind) or _started(kind, context, arrays)
        if stage is not None:
            stages[kind] = stage
    for stage in stages.values():
        _meet_needs(stage, stages)
    context.version = None  # so that its arrays can be let go
    return Pipeline(context, list(stages.values()))


def _started(kind: type[Stage], context: Context, arrays: State) -> Stage | None:
    """Start a stage from its section of `arrays`, which is copied if the stage would change it."""
    saved = section(arrays, kind.name)
    return kind.start(context, saved if kind.immutable_state else copied(saved))


def _meet_needs(stage: Stage, stages: dict[type, Stage]) -> None:
    """Set each attribute that `stage` has declared as `required` or `optional` to that one of `stages`."""
    for attribute, need in inspect.getmembers(type(stage), lambda member: isinstance(member, Need)):
        other = stages.get(need.kind)
        if other is None and need.is_required:
            raise LookupError(f"{type(stage).__name__} needs {need.kind.__name__}, which this pipeline lacks")
        setattr(stage, attribute, other)
