"""The whole model, with its two verbs: `predict` and `learn`.

The layout turns rows into features. Each part gives scores for those, and the stacker weighs the scores into one margin
for each output, which the task's link makes a prediction. Parts that add nothing may be disabled. The floor then mixes
that prediction with those of the fallback, which is plain LightGBM, and of the user's own model.

A part is one predictor, such as the trees or the network. The teacher is the model's own LightGBM trees. The nowcast is
offsets to the margin, from events that still wait for labels. A version is a saved state; a scorer is a process that
only predicts, and gets the changes between versions as deltas.
"""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, State, copied, nest, section, side_by_side, without
from .axes import Axes, Names
from .blueprint import Blueprint
from .changes import NO_COLUMNS, Coarse, Touched
from .data.schema import Rows, Schema
from .erasure import Erasure
from .examples import ReplayExamples
from .fallback import Fallback
from .features.decoding import RowDecoder
from .features.encoder import TrainingBatch
from .features.layout import Layout
from .floor import INIT_SCORE, LIGHTGBM, MODEL, PREDICTORS, Evidence, Floor, PredictorScore
from .forward_pass import ForwardPass, PassRows
from .logged import LoggedPredictions
from .offsets import offset_rows
from .parts import PARTS
from .parts.monotone import SCORE_NAMES, Monotone
from .parts.network import Network
from .parts.part import Encoded, Part
from .parts.trees import Teacher, Trees
from .settings import ModelSettings
from .stacker import Stacker

_DECAYED_AGE = 4096  # events: the longest default half-life of the recent statistics, so that the quick ones are gone
_SERVING_AGE = 32_768  # events: eight such half-lives, so that nothing recent is left
_EVENTS_BEFORE_REST = 32_768  # that are learned before a fallback without weight rests: fewer save CPU sooner
_ROWS_AT_ONCE = 256  # a mini-batch's, which bounds the working memory
_NO_STAND_INS = np.zeros((0, 0), np.float32)


@dataclass
class Counts:
    learned: int  # rows and events that these weights have learned
    refitted_at: int  # what `learned` was when the trees were fitted
    clock: int  # as `learned`, but it also moves when the model ages without learning
    taught_at: int  # the clock after the last update
    changed_at: int | None = None  # what `learned` was when a column or a class was last added or dropped


class Disabled(NamedTuple):
    """Parts that add nothing. The other parts' scores stand in for theirs, so that the stacker need not change."""

    parts: Array  # bool, for each of the model's
    stand_ins: Array  # as `Stacker.stand_ins` gives them
    warming: Array  # bool [1]: they learn again, and are not yet listened to

    @staticmethod
    def axes(parts: Names, scores: Names) -> dict[str, Axes]:
        """The layout of its arrays. An added part is enabled, and its scores stand for themselves."""
        return {"parts": Axes(parts, fill=False), "stand_ins": Axes(scores, scores, fill=np.eye(len(scores)))}


def first_weights(parts: list[Part[Any]], schema: Schema) -> dict[str, float]:
    """The scores that the stacker weighs, in order, with the weights that they start from."""
    total = sum(part.first_share for part in parts)
    weights = {name: part.first_share / total for part in parts for name in part.score_names}
    if schema.monotone:
        weights |= dict.fromkeys(SCORE_NAMES, 1.0)
    return weights | {"constant": 0.0}


def _whole_pass(logged: LoggedPredictions) -> ForwardPass | None:
    """The forward pass of rows that are as they were predicted, and have not been cut, joined or stored."""
    return logged.forward.whole if logged.forward else None


class Model:
    def __init__(
        self,
        blueprint: Blueprint,
        layout: Layout,
        trees: Trees,
        parts: list[Part[Any]],
        stacker: Stacker,
        fallback: Fallback,
        floor: Floor,
        counts: Counts,
    ) -> None:
        """`trees` also tell which columns matter, so a model has them even if they are not among its `parts`."""
        self._blueprint = blueprint
        self.schema = blueprint.schema
        self.task = blueprint.task
        self.layout = layout
        self.trees = trees
        self._parts = parts
        self._stacker = stacker
        self.fallback = fallback
        self.floor = floor
        self.counts = counts
        spans = side_by_side(len(part.score_names) for part in parts)
        self.places = dict(zip(parts, spans, strict=True))  # of their scores
        self._monotone = Monotone(blueprint, layout.sample) if self.schema.monotone else None
        self._fallback_weight = 0.0  # above 0 only in a model that has stopped learning
        self.has_stopped = False  # it comes from `for_serving`
        self._revision = object()  # replaced at every change, so that a forward pass from before it is not reused
        self.disabled: Disabled | None = None
        self.nowcast: Array | None = None  # offsets for what has changed since the events that it has learned

    @property
    def settings(self) -> ModelSettings:
        return self._blueprint.settings

    @settings.setter
    def settings(self, settings: ModelSettings) -> None:
        self._blueprint.settings = settings

    @property
    def id_count(self) -> int:
        return self.layout.id_count

    @property
    def has_fallback(self) -> bool:
        """Whether it keeps a fallback. A model that is asked to predict without trees does not."""
        return self.trees in self.places

    @property
    def uses_fallback(self) -> bool:
        """Whether the fallback is worth its CPU: it has weight in the floor, or may not rest."""
        return self.has_fallback and (bool(self.floor.weights[LIGHTGBM]) or not self._may_rest_fallback)

    @property
    def _may_rest_fallback(self) -> bool:
        """Not in a young model, whose fallback costs little, and is judged on too few events."""
        return self.settings.thrift and self.counts.learned >= _EVENTS_BEFORE_REST

    def predict(self, rows: Rows, derived: Array | None = None, *, new: bool = False) -> LoggedPredictions:
        """Predicts the rows, and keeps what learning them will need. It changes no weight, and reads no label.

        `derived` are the features that were derived for rows that arrived earlier. Only `new` rows get the nowcast.
        """
        held = self.held(rows)
        slots = self.layout.slots(held)
        if derived is None:
            derived = self.layout.derive(held, slots, self.counts.clock)
        forward = self._forward(held, derived, slots)
        encoded = forward.encoded
        scores = np.zeros((len(rows), len(self._stacker.weights), self.task.outputs), np.float32)
        for part in self._enabled():
            scores[:, self.places[part]] = part.scores(encoded, forward.work[part])
        dense = encoded.dense
        if self._monotone:
            dense = self.layout.dense(rows, derived)
            scores[:, self._stacker.monotone] = self._monotone.scores(self.trees.teacher, dense, encoded.dense)
            forward = forward._replace(revision=None)  # the parts learn from the true values, and so not from this work

        margins = self._stacker.finish(scores, self.disabled.stand_ins if self.disabled else _NO_STAND_INS)
        plain_scores = None
        if self.fallback.trees and (self._fallback_weight or self.uses_fallback or self.floor.tries_trees):
            plain_scores = self.fallback.trees.scores(dense, rows.categories)
            margins += self._fallback_weight * (plain_scores - margins)
        predictions = self.task.predictions(margins, rows)
        forecasts = self._forecasts(rows, predictions, plain_scores)
        if forecasts is not None:
            predictions = self.floor.mixture(forecasts)
        if new and self.nowcast is not None:
            offsets = self.nowcast[offset_rows(self.layout.filter_keys(encoded.keys))]
            predictions = self.task.predictions(self.task.loss.margins(predictions) + offsets.sum(axis=1)[:, None])

        logged = LoggedPredictions.extending(
            rows,
            derived=derived,
            scores=scores,
            predictions=predictions,
            forecasts=forecasts,
            stood_in=np.ones(len(scores), np.float32) if self.disabled else None,
        )
        logged.forward = PassRows((forward,))
        return logged

    @property
    def predictors(self) -> Array:
        """bool [PREDICTORS]: which of them the floor can mix."""
        return np.array([True, self.fallback.trees is not None, self.schema.init_score is not None])

    def _forecasts(self, rows: Rows, predictions: Array, plain_scores: Array | None) -> Array | None:
        """[n, predictors, outputs]: what the floor mixes, or None if there are only the model's own `predictions`.

        Those stand in for a predictor that it lacks, and for a score of the user's that is missing or absurd.
        """
        init_score = self.schema.init_score
        if not (self.fallback.trees or init_score):
            return None
        forecasts = predictions[:, None].repeat(len(PREDICTORS), axis=1)
        if self.fallback.trees:
            forecasts[:, LIGHTGBM] = np.nan if plain_scores is None else self.task.predictions(plain_scores, rows)
        if init_score and (rows.exposures is not None or not self.schema.exposure):  # it is for the event's exposure
            given = rows.numbers[:, [self.schema.numeric.index(init_score)]].astype(float)
            np.copyto(forecasts[:, INIT_SCORE], given, where=self.task.is_plausible(given, predictions, rows))
        return forecasts

    def mixed_with(self, logged: LoggedPredictions, corrected: Array) -> Array:
        """What to publish for rows that were just predicted, once the model's own predictions are `corrected`."""
        if logged.forecasts is None:
            return corrected
        logged.forecasts[:, MODEL] = corrected
        return self.floor.mixture(logged.forecasts)

    def note_open_events(self, evidence: Evidence) -> None:
        """Let the floor weigh what the open events say, beside the settled ones."""
        self.floor.note_open_events(evidence)
        self.weigh_predictors()
        self._revision = object()

    def weigh_predictors(self) -> None:
        """Set the floor's weights by its evidence so far."""
        self.floor.weigh(self.task, self.predictors, self._may_rest_fallback)

    def held(self, rows: Rows) -> Rows:
        """`rows` with their monotone columns held at a fixed value, as the parts see them when they predict."""
        return self._monotone.held(rows) if self._monotone else rows

    def _enabled(self) -> list[Part[Any]]:
        if not self.disabled:
            return self._parts
        marks = self.disabled.parts.tolist()
        return [part for part, is_disabled in zip(self._parts, marks, strict=True) if not is_disabled]

    def disable(self, parts: Collection[Part[Any]]) -> None:
        """Disable these parts, and enable all others. A disabled part's scores are imputed from the others'."""
        absent = np.zeros(len(self._stacker.weights), bool)
        for part in parts:
            absent[self.places[part]] = True
        marks = np.array([part in parts for part in self._parts])
        self.disabled = Disabled(marks, self._stacker.stand_ins(absent), np.zeros(1, bool)) if parts else None
        self._revision = object()

    def warm_up_disabled(self) -> None:
        """The disabled parts learn again, so that they are not stale when they next count."""
        if self.disabled:
            self.disabled = self.disabled._replace(warming=np.ones(1, bool))
        self._revision = object()

    def predictions_now(self, logged: LoggedPredictions) -> Array:
        """What the present weights predict for rows that arrived earlier."""
        return logged.predictions if self.has_just_predicted(logged) else self.predictions(logged)

    def has_just_predicted(self, logged: LoggedPredictions) -> bool:
        """Whether predicting this very batch again would give the same, to the last digit."""
        forward = _whole_pass(logged)
        return forward is not None and forward.revision is self._revision and forward.encoded.clock == self.counts.clock

    def predictions(self, rows: Rows) -> Array:
        """The predictions alone, for any number of rows in bounded working memory."""
        starts = range(0, len(rows), _ROWS_AT_ONCE)
        pieces = [self.predict(rows[start : start + _ROWS_AT_ONCE]).predictions for start in starts]
        return np.concatenate(pieces) if pieces else np.zeros((0, self.task.outputs))

    def base_margins(self, logged: LoggedPredictions) -> Array:
        """[n, outputs]: the present stacker's sum of the scores that the parts gave, before the link and in no unit."""
        return self._stacker.scores(logged.scores)

    def filter_keys(self, rows: Rows) -> Array:
        """[n, fields]: the keys under which the correction and the nowcast keep their offsets for each row."""
        if isinstance(rows, LoggedPredictions) and (forward := _whole_pass(rows)):
            return self.layout.filter_keys(forward.encoded.keys)
        slots = self.layout.slots(self.held(rows))
        return self.layout.filter_keys(self.layout.keys(rows, slots))

    def optimistic(self, logged: LoggedPredictions, predictions: Array) -> Array:
        """`predictions` of rows that were just predicted, raised by a posterior standard deviation of their scores."""
        forward = _whole_pass(logged)
        if self._monotone or not forward:  # the uncertainty is about the true values of monotone columns
            forward = self._forward(logged, logged.derived, self.layout.slots(logged))
            for part, work in forward.work.items():
                part.scores(forward.encoded, work)  # which leaves the deviations in `work`
        deviations = sum(part.deviations(work) for part, work in forward.work.items())
        margins = self.task.loss.margins(self.task.scaled(predictions, logged))
        return self.task.predictions(margins + np.reshape(deviations, (-1, 1)), logged)

    @property
    def embedding_size(self) -> int:
        return sum(part.embedding_size for part in self._parts)

    def embeddings(self, logged: LoggedPredictions) -> Array:
        """float32 [n, `embedding_size`], or [n, 0] for rows that were stored or cut, or if those parts are disabled."""
        forward = _whole_pass(logged)
        work = forward.work if forward else {}
        found = [part.embeddings(work[part]) for part in self._enabled() if part.embedding_size and part in work]
        if not found:
            return np.empty((len(logged), 0), np.float32)
        return found[0] if len(found) == 1 else np.hstack(found)

    def rescale(self, mean: float, scale: float) -> None:
        """Give a regression's label a new mean and scale, as when its unit has changed.

        The parts learn the standardised label, so all that they know holds in the new unit.
        """
        self.task = self._blueprint.task = replace(self.task, label_mean=mean, label_scale=scale)
        self.floor.forget()

    def learn(self, batch: LoggedPredictions) -> tuple[ReplayExamples, bool]:
        """One update of every part. Returns what was learned, and False if a part's step was discarded."""
        counts = self.counts
        forward = self._prepared_to_learn(batch)
        targets = self.task.clipped_targets(batch, batch.predictions)
        weights = self.task.weights(batch)
        if self.task.nonnegative and batch.labels.min() < 0:
            self.task = self._blueprint.task = replace(self.task, nonnegative=False)
        slots = self.layout.admit(batch, forward.encoded.slots)
        training = TrainingBatch(batch, slots, targets, weights, counts.clock)
        finite = [part.learn(training, work) for part, work in forward.work.items()]
        self.layout.learn(training)
        if batch.scores.shape[1] > 2:  # one score and the constant leave nothing to weigh
            self._stacker.learn(np.ascontiguousarray(batch.scores), targets, weights)
        if self.has_fallback:
            self.fallback.add(self.task, self.layout.arrays(batch), targets, weights)
        if batch.forecasts is not None and self.floor.learn(self.task, batch, batch.forecasts, targets, weights):
            self.weigh_predictors()
        counts.learned += len(batch)
        counts.clock = counts.taught_at = counts.clock + len(batch)
        return ReplayExamples(forward.encoded.dense, targets, weights, batch.categories), all(finite)

    @property
    def network(self) -> Network | None:
        """DeepGBM, if that is among its parts."""
        return next((part for part in self._parts if isinstance(part, Network)), None)

    @property
    def uses_network(self) -> bool:
        """Whether it has DeepGBM, and has not disabled that."""
        return self.network in self._enabled()

    def replay(self, examples: ReplayExamples, random: np.random.Generator) -> None:
        """Train the network once more on events that were learned. They are not counted again."""
        assert self.network
        self.network.replay(examples, random)
        self._revision = object()

    def _prepared_to_learn(self, batch: LoggedPredictions) -> ForwardPass:
        """The forward pass for an update that follows at once. No earlier pass can be used after it."""
        if batch.forward and batch.forward.revision is self._revision:
            forward = batch.forward.gathered(batch)
        else:
            forward = self._forward(batch, batch.derived, self.layout.slots(batch))
        self._revision = object()
        return forward

    def _forward(self, rows: Rows, derived: Array, slots: Array) -> ForwardPass:
        """Encodes the rows, and has each part that predicts or is warming up do its work on them."""
        dense = self.layout.dense(rows, derived)
        encoded = Encoded(rows, dense, slots, self.layout.keys(rows, slots), self.counts.clock)
        working = self._parts if self.disabled and self.disabled.warming[0] else self._enabled()
        return ForwardPass(self._revision, encoded, {part: part.prepare(encoded) for part in working})

    def tree_scores(self, logged: LoggedPredictions) -> Array:
        """What the present trees give for rows that may have arrived under other ones."""
        if self.has_just_predicted(logged):
            return logged.scores[:, self.places[self.trees]]
        teacher = self.trees.teacher
        return teacher.scores(teacher.forest.leaves(self.layout.dense(logged, logged.derived)))

    def install(self, teacher: Teacher, fitted_at: int) -> None:
        """Takes the trees of a refit that began when the model had learned `fitted_at` events."""
        self.trees.teacher = teacher
        self.counts.refitted_at = fitted_at
        self._revision = object()

    def forget(self, erasure: Erasure) -> None:
        """Delete what is kept under the erased categories. Predictions for rows without them stay as they are."""
        if self.fallback.trees or self.fallback.sample:
            self.fallback.forget(erasure, self.for_serving()._fallback_weight)
        keys = self.layout.category_keys(erasure.hashes)
        for part in self._parts:
            part.forget(erasure, keys)
        self.layout.forget(erasure)
        self._revision = object()

    def decayed(self, events: int = _DECAYED_AGE) -> "Model":
        """This model `events` after it last learned: what was true only of the latest events has faded."""
        model = copy.copy(self)
        model.counts = copy.copy(self.counts)
        model.counts.clock = max(self.counts.clock, self.counts.taught_at + events)
        return model

    def for_serving(self) -> "Model":
        """This model as it should predict for an unknown time without learning."""
        model = self.decayed(_SERVING_AGE)
        model.has_stopped = True
        model.nowcast = None
        model._fallback_weight = 0.0
        fallback = self.fallback
        if fallback.held_weight is not None:
            model._fallback_weight = float(fallback.held_weight[0])
        elif fallback.trees and fallback.sample:
            sample = model._predicted_sample()
            plain_scores = fallback.trees.scores(self.layout.dense(sample, sample.derived), sample.categories)
            in_floor = float(self.floor.weights[LIGHTGBM]) if self.floor.has_evidence else None
            model._fallback_weight = fallback.best_weight(self.task, plain_scores, self.base_margins(sample), in_floor)
        elif fallback.trees:
            model._fallback_weight = float(fallback.first_weight[0])
        return model

    def _predicted_sample(self) -> LoggedPredictions:
        """The fallback's sample of the learned events, as this model predicts it."""
        return self.predict(Rows(**without(self.fallback.sample, "targets")))

    def warm_up(self, learns: bool = True) -> None:
        """Compile the loops that predict, and those that learn if it `learns`, rather than while an event waits."""
        model = self.copy()
        model.disable(())
        for count in (2, 64):  # the trees have a loop for few rows, and one for many
            logged = model.predict(RowDecoder(self.schema).blank(count).replace(labels=np.zeros(count)))
            if learns:
                model.learn(logged)
        if learns:
            model.weigh_predictors()
        model.for_serving()

    def predictor_scores(self) -> dict[str, PredictorScore]:
        """The weight and the recent loss of each of the floor's predictors. Empty if the model is the only one."""
        places = np.flatnonzero(self.predictors).tolist()
        if len(places) == 1:
            return {}
        weights = self.floor.weights.tolist()
        losses = self.floor.scores(self.task).tolist()
        return {PREDICTORS[place]: PredictorScore(weights[place], losses[place]) for place in places}

    def stacker_weights(self) -> dict[str, float]:
        return dict(zip(first_weights(self._parts, self.schema), self._stacker.weights.tolist(), strict=True))

    def importance(self) -> dict[str, float]:
        """Each column's share of the teacher's gain, greatest first."""
        gains = self.trees.gains()
        total = sum(gains.values())
        ranked = sorted(gains.items(), key=lambda pair: -pair[1])
        return {"(recent labels)" if name is None else name: gain / total for name, gain in ranked if gain > 0}

    def describe(self) -> dict[str, Any]:
        """What a version's manifest says of the model."""
        names = [part.name for part in self._parts]
        return self._blueprint.describe() | {"parts": names, "counts": dict(vars(self.counts))}

    def state(self) -> State:
        """The arrays of the model in a version. They are views, valid until the next update."""
        parts = {part.name: part.state() for part in (self.trees, *self._parts)}
        return nest(
            layout=self.layout.state(),
            **parts,
            disabled=self.disabled._asdict() if self.disabled else {},
            nowcast={} if self.nowcast is None else {"offsets": self.nowcast},
            stacker=self._stacker.state(),
            fallback=self.fallback.state(),
            floor=self.floor.state(),
        )

    def touched(self) -> dict[str, Touched]:
        """For each array of `state` that is too large to copy at every version, its changed rows."""
        return nest(layout=self.layout.touched(), **{part.name: part.touched() for part in self._parts})

    def coarse(self) -> Coarse:
        """For each array of `state` that scorers may be sent at low precision, the columns that they do not need."""
        tables = dict.fromkeys(nest(layout=nest(tables=self.layout.tables.state())), NO_COLUMNS)
        return tables | {name: columns for part in self._parts for name, columns in part.coarse().items()}

    @classmethod
    def restore(cls, description: dict[str, Any], state: State) -> "Model":
        """From what `describe` and `state` gave. The model works on `state` itself, and changes it if it learns."""
        blueprint = Blueprint.restore(description)
        kinds = {kind.name: kind for kind in PARTS}
        layout = Layout(blueprint, section(state, "layout"))
        trees = Trees(blueprint, layout, section(state, Trees.name))
        parts = [
            trees if name == Trees.name else kinds[name](blueprint, layout, section(state, name))
            for name in description["parts"]
        ]
        fallback = Fallback(section(state, "fallback"))
        stacker = Stacker(blueprint.task, section(state, "stacker"))
        floor = Floor(section(state, "floor"))
        model = cls(blueprint, layout, trees, parts, stacker, fallback, floor, Counts(**description["counts"]))
        if disabled := section(state, "disabled"):
            model.disabled = Disabled(**disabled)
        model.nowcast = state.get("nowcast.offsets")
        return model

    def imitate(self, other: "Model") -> None:
        """Weigh the parts so as to predict like `other`, which has the same sample of events with more columns."""
        weights = self.fallback.sample.get("weights", np.zeros(1))
        if not weights.any():
            return
        ours = self._predicted_sample()
        wanted = self.base_margins(ours).copy()  # a class that `other` lacks stays as it is
        wanted[:, : other.task.outputs] = other.base_margins(other._predicted_sample())
        self._stacker.imitate(ours.scores, wanted, weights)

    def copy(self) -> "Model":
        return Model.restore(self.describe(), copied(self.state()))
