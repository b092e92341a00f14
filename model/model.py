"""The whole model, with its two verbs: `predict` and `learn`."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, State, copied, nest, section, side_by_side, with_room, without
from .blueprint import Blueprint
from .changes import NO_COLUMNS, Coarse, Touched
from .column_map import ADDED, ColumnMap, sources, taken
from .data.schema import Rows, Schema
from .fallback import Fallback
from .features.decoding import RowDecoder
from .features.encoder import TrainingBatch
from .features.layout import Layout
from .logged import ForwardPass, LoggedPredictions
from .offsets import offset_rows
from .parts import PARTS
from .parts.monotone import SCORE_NAMES, Monotone
from .parts.part import Encoded, Part
from .parts.trees import Examples, ReplayExamples, Teacher, Trees
from .settings import ModelSettings
from .stacker import Stacker

_SERVING_AGE = 32_768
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


def first_weights(parts: list[Part[Any]], schema: Schema) -> dict[str, float]:
    """The scores that the stacker weighs, in order, with the weights that they start from."""
    total = sum(part.first_share for part in parts)
    weights = {name: part.first_share / total for part in parts for name in part.score_names}
    return weights | dict.fromkeys(SCORE_NAMES if schema.monotone else (), 1.0) | {"constant": 0.0}


class Model:
    def __init__(
        self,
        blueprint: Blueprint,
        layout: Layout,
        trees: Trees,
        parts: list[Part[Any]],
        stacker: Stacker,
        fallback: Fallback,
        counts: Counts,
    ) -> None:
        """`trees` also tell which columns matter, so a model has them even if they are not among its `parts`."""
        self._blueprint, self.schema, self.task = blueprint, blueprint.schema, blueprint.task
        self.layout, self.trees, self._parts, self._stacker, self.fallback = layout, trees, parts, stacker, fallback
        self.counts = counts
        spans = side_by_side(len(part.score_names) for part in parts)
        self.places = dict(zip(parts, spans, strict=True))  # of their scores
        self._monotone = Monotone(blueprint, layout.sample) if self.schema.monotone else None
        self._fallback_weight = 0.0  # above 0 only in a model that has stopped learning
        self.has_stopped = False  # it comes from `for_serving`
        self._revision = object()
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
        """A model that is asked to predict without trees gets none."""
        return self.trees in self.places

    def predict(self, rows: Rows, derived: Array | None = None, *, new: bool = False) -> LoggedPredictions:
        """Changes no weight, and does not read the labels.

        `derived` is for rows that arrived earlier. Only `new` ones get the nowcast.
        """
        slots = self.layout.slots(held := self.held(rows))
        derived = self.layout.derive(held, slots, self.counts.clock) if derived is None else derived
        _, encoded, work = prepared = self._prepare(held, derived, slots)
        dense, scores = encoded.dense, np.zeros((len(rows), len(self._stacker.weights), self.task.outputs), np.float32)
        for part in self._enabled():
            scores[:, self.places[part]] = part.scores(encoded, work[part])
        if self._monotone:  # the parts learn from the true values, and so not from this work
            dense, prepared = self.layout.dense(rows, derived), prepared._replace(revision=None)
            scores[:, self._stacker.monotone] = self._monotone.scores(self.trees.teacher, dense, encoded.dense)
        stand_ins = self.disabled.stand_ins if self.disabled else _NO_STAND_INS
        mixed = self._stacker.finish(scores, stand_ins)
        if self._fallback_weight and self.fallback.trees:
            mixed += self._fallback_weight * (self.fallback.trees.scores(dense, rows.categories) - mixed)
        if new and self.nowcast is not None:
            mixed += self.nowcast[offset_rows(self.layout.filter_keys(encoded.keys))].sum(axis=1, keepdims=True)
        said: dict[str, Any] = {
            "derived": derived,
            "scores": scores,
            "predictions": self.task.predictions(mixed, rows),
            "stood_in": np.ones(len(rows), np.float32) if self.disabled else None,
        }
        logged = LoggedPredictions(**rows.state() | said)
        logged.forward = prepared
        return logged

    def held(self, rows: Rows) -> Rows:
        """`rows` as all but the monotone scores see them."""
        return self._monotone.held(rows) if self._monotone else rows

    def _enabled(self) -> list[Part[Any]]:
        return (
            [part for part, off in zip(self._parts, self.disabled.parts.tolist(), strict=True) if not off]
            if self.disabled
            else self._parts
        )

    def disable(self, parts: Collection[Part[Any]]) -> None:
        """Only these are disabled from now on."""
        absent = np.zeros(len(self._stacker.weights), bool)
        for part in parts:
            absent[self.places[part]] = True
        marks = np.array([part in parts for part in self._parts])
        self.disabled = Disabled(marks, self._stacker.stand_ins(absent), np.zeros(1, bool)) if parts else None
        self._revision = object()

    def warm_up_disabled(self) -> None:
        """The disabled parts learn again, so that they are not stale when they next count."""
        self.disabled, self._revision = self.disabled and self.disabled._replace(warming=np.ones(1, bool)), object()

    def predictions_now(self, logged: LoggedPredictions) -> Array:
        """For rows that arrived earlier, what `predictions` gives."""
        return logged.predictions if self._still_prepared(logged) else self.predictions(logged)

    def _still_prepared(self, logged: LoggedPredictions) -> ForwardPass | None:
        """The work behind `logged`, unless this model has changed since."""
        prepared = logged.forward
        return prepared if prepared and prepared.revision is self._revision else None

    def predictions(self, rows: Rows) -> Array:
        """The predictions alone, for any number of rows in bounded working memory."""
        spans = [self.predict(rows[start : start + 256]).predictions for start in range(0, len(rows), 256)]
        return np.concatenate(spans) if spans else np.zeros((0, self.task.outputs))

    def base_margins(self, logged: LoggedPredictions) -> Array:
        """[n, outputs]: the stacker of the scores that the parts gave, before the link and in no unit."""
        return self._stacker.scores(logged.scores)

    def filter_keys(self, rows: Rows) -> Array:
        if isinstance(rows, LoggedPredictions) and rows.forward:
            return self.layout.filter_keys(rows.forward.encoded.keys)
        return self.layout.filter_keys(self.layout.keys(rows, self.layout.slots(self.held(rows))))

    def optimistic(self, logged: LoggedPredictions, predictions: Array) -> Array:
        """For rows that have just been predicted: `predictions`, a standard deviation of their scores higher."""
        prepared = None if self._monotone else logged.forward
        if not prepared:  # the doubt is about the true values of monotone columns
            prepared = self._prepare(logged, logged.derived, self.layout.slots(logged))
            for part, work in prepared.work.items():
                part.scores(prepared.encoded, work)
        deviations = np.reshape(sum(part.deviations(work) for part, work in prepared.work.items()), (-1, 1))
        return self.task.predictions(self.task.loss.margins(self.task.scaled(predictions, logged)) + deviations, logged)

    @property
    def embedding_size(self) -> int:
        return sum(part.embedding_size for part in self._parts)

    def embeddings(self, logged: LoggedPredictions) -> Array:
        """float32 [n, `embedding_size`], or [n, 0] for rows that were stored or cut, or if those parts are disabled."""
        work = logged.forward.work if logged.forward else {}
        found = [part.embeddings(work[part]) for part in self._enabled() if part.embedding_size and part in work]
        return np.concatenate([np.empty((len(logged), 0), np.float32), *found], axis=1)

    def rescale(self, mean: float, scale: float) -> None:
        """The parts learn a regression's standardised label, so all that they know holds in its new unit."""
        self.task = self._blueprint.task = replace(self.task, label_mean=mean, label_scale=scale)

    def learn(self, batch: LoggedPredictions) -> tuple[ReplayExamples, bool]:
        """One update of every part. Returns what was learned, and False if a part's step was discarded."""
        counts, prepared = self.counts, self.prepared_to_learn(batch)
        targets, weights = self.task.clipped_targets(batch, batch.predictions), self.task.weights(batch)
        if self.task.nonnegative and batch.labels.min() < 0:
            self.task = self._blueprint.task = replace(self.task, nonnegative=False)
        training = TrainingBatch(
            batch, self.layout.admit(batch, prepared.encoded.slots), targets, weights, counts.clock
        )
        finite = [part.learn(training, work) for part, work in prepared.work.items()]
        self.layout.learn(training)
        if batch.scores.shape[1] > 2:  # one score and the constant leave nothing to weigh
            self._stacker.learn(np.ascontiguousarray(batch.scores), targets, weights)
        if self.has_fallback:
            self.fallback.add(self.task, self.layout.arrays(batch), targets, weights)
        counts.learned += len(batch)
        counts.clock = counts.taught_at = counts.clock + len(batch)
        return ReplayExamples.of(Examples(prepared.encoded.dense, targets, weights), batch.categories), all(finite)

    def prepared_to_learn(self, batch: LoggedPredictions) -> ForwardPass:
        """The work for an update that follows at once, and that ends the use of all earlier work."""
        prepared = self._still_prepared(batch) or self._prepare(batch, batch.derived, self.layout.slots(batch))
        self._revision = object()
        return prepared

    def _prepare(self, rows: Rows, derived: Array, slots: Array) -> ForwardPass:
        encoded = Encoded(
            rows, self.layout.dense(rows, derived), slots, self.layout.keys(rows, slots), self.counts.clock
        )
        working = self._parts if self.disabled and self.disabled.warming[0] else self._enabled()
        return ForwardPass(self._revision, encoded, {part: part.prepare(encoded) for part in working})

    def tree_scores(self, logged: LoggedPredictions) -> Array:
        """What the present trees give for rows that may have arrived under other ones."""
        if self._still_prepared(logged):
            return logged.scores[:, self.places[self.trees]]
        teacher = self.trees.teacher
        return teacher.scores(teacher.forest.leaves(self.layout.dense(logged, logged.derived)))

    def install(self, teacher: Teacher, fitted_at: int) -> None:
        self.trees.teacher, self.counts.refitted_at, self._revision = teacher, fitted_at, object()

    def decayed(self, events: int = 4096) -> "Model":
        """This model `events` after it last learned: what was true only of the latest events has faded."""
        model = copy.copy(self)
        model.counts = copy.copy(self.counts)
        model.counts.clock = max(self.counts.clock, self.counts.taught_at + events)
        return model

    def for_serving(self) -> "Model":
        """This model as it should predict for an unknown time without learning."""
        model = self.decayed(_SERVING_AGE)
        model.has_stopped = True
        fallback, model._fallback_weight, model.nowcast = self.fallback, 0.0, None
        if fallback.trees and fallback.sample:
            seen = model.predict(Rows(**without(fallback.sample, "targets")))
            own = fallback.trees.scores(self.layout.dense(seen, seen.derived), seen.categories)
            model._fallback_weight = fallback.best_weight(self.task, own, self.base_margins(seen))
        elif fallback.trees:
            model._fallback_weight = float(fallback.first_weight[0])
        return model

    def warm_up(self) -> None:
        """Compile the inner loops now, on a copy, rather than while an event waits."""
        model = self.copy()
        model.disable(())
        for count in (2, 64):  # the trees have a loop for few rows, and one for many
            logged = model.predict(RowDecoder(self.schema).blank(count).replace(labels=np.zeros(count)))
            model.learn(logged)
        model.for_serving()

    def stacker_weights(self) -> dict[str, float]:
        return dict(zip(first_weights(self._parts, self.schema), self._stacker.weights.tolist(), strict=True))

    def importance(self) -> dict[str, float]:
        """Each column's share of the teacher's gain, greatest first."""
        gains = self.trees.gains()
        ranked, total = sorted(gains.items(), key=lambda pair: -pair[1]), sum(gains.values())
        return {"(recent labels)" if name is None else name: gain / total for name, gain in ranked if gain > 0}

    def describe(self) -> dict[str, Any]:
        """What a version's manifest says of the model."""
        return self._blueprint.describe() | {"parts": [p.name for p in self._parts], "counts": dict(vars(self.counts))}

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
        )

    def touched(self) -> dict[str, Touched]:
        return nest(layout=self.layout.touched(), **{part.name: part.touched() for part in self._parts})

    def coarse(self) -> Coarse:
        tables = dict.fromkeys(nest(layout=nest(tables=self.layout.tables.state())), NO_COLUMNS)
        return tables | {name: columns for part in self._parts for name, columns in part.coarse().items()}

    @classmethod
    def restore(cls, description: dict[str, Any], state: State) -> "Model":
        """The model works on `state` itself, and changes it if it learns."""
        blueprint, kinds = Blueprint.restore(description), {kind.name: kind for kind in PARTS}
        layout = Layout(blueprint, section(state, "layout"))
        trees = Trees(blueprint, layout, section(state, Trees.name))
        parts = [
            trees if name == Trees.name else kinds[name](blueprint, layout, section(state, name))
            for name in description["parts"]
        ]
        fallback = Fallback(section(state, "fallback"))
        stacker, counts = Stacker(blueprint.task, section(state, "stacker")), Counts(**description["counts"])
        model = cls(blueprint, layout, trees, parts, stacker, fallback, counts)
        model.disabled = Disabled(**disabled) if (disabled := section(state, "disabled")) else None
        model.nowcast = state.get("nowcast.offsets")
        return model

    def with_columns(self, schema: Schema) -> tuple["Model", ColumnMap]:
        """A copy for `schema`, in which columns are added or dropped, or classes are added."""
        old, outputs = self.copy(), len(schema.classes) if self.task.outputs > 1 else 1
        directions = [schema.monotone.get(name, 0) for name in schema.numeric] if schema.monotone else []
        blueprint = Blueprint(schema, self.settings, replace(self.task, outputs=outputs, directions=directions))
        layout = old.layout.with_columns(columns := ColumnMap(old._blueprint, blueprint))
        wanted = [kind for kind in PARTS if kind.used_by(blueprint)]
        kept = [part for part in old._parts if type(part) in wanted or not part.used_by(old._blueprint)]
        changed = {
            part: type(part)(blueprint, layout, part.state_with_columns(columns, layout))
            for part in dict.fromkeys([old.trees, *kept])
        }
        trees, parts = changed[old.trees], [changed[part] for part in kept]
        assert isinstance(trees, Trees)
        rows, none = Rows(**layout.sample)[:0], np.zeros(0)
        table = TrainingBatch(rows, layout.slots(rows), none, none, 0)
        parts += [
            kind.start(blueprint, layout, trees.gains(), table) for kind in wanted if not kind.used_by(old._blueprint)
        ]
        scores = sources(old.stacker_weights(), first_weights(parts, schema))
        stacker, counts = (
            old._stacker.with_scores(blueprint.task, scores),
            replace(old.counts, changed_at=old.counts.learned),
        )
        model = Model(blueprint, layout, trees, parts, stacker, old.fallback.with_columns(columns), counts)
        model.nowcast = old.nowcast
        if old.disabled and len(kept) == len(old._parts):
            stand_ins = taken(taken(old.disabled.stand_ins, scores), scores, 1) + np.diag(scores == ADDED)
            model.disabled = Disabled(
                with_room(old.disabled.parts, len(parts))[: len(parts)], stand_ins, np.ones(1, bool)
            )
        return model, columns

    def imitate(self, other: "Model") -> None:
        """Weigh the parts so as to predict like `other`, which has the same sample of events with more columns."""
        if (weights := self.fallback.sample.get("weights", np.zeros(1))).any():
            ours, theirs = (own.predict(Rows(**without(own.fallback.sample, "targets"))) for own in (self, other))
            wanted = np.pad(other.base_margins(theirs), ((0, 0), (0, self.task.outputs - other.task.outputs)))
            wanted[:, other.task.outputs :] = self.base_margins(ours)[:, other.task.outputs :]
            self._stacker.imitate(ours.scores, wanted, weights)

    def copy(self) -> "Model":
        return Model.restore(self.describe(), copied(self.state()))
