"""The whole model, with its two verbs: `predict` and `learn`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from .arrays import Array, State, copied, nest, section, without
from .blueprint import Blueprint
from .changes import NO_COLUMNS, Coarse, Touched
from .data.schema import Rows
from .decoding import RowDecoder
from .features.encoder import Lesson
from .features.layout import Layout
from .long_run import LongRunBlend
from .mix import Mix
from .parts import PARTS
from .parts.part import Encoded, Part
from .parts.trees import Examples, Teacher, Trees
from .settings import ModelSettings
from .store.version import Version

_LARGEST_SCORE = {True: 30.0, False: 1e6}  # by whether the task classifies
_SERVING_AGE = 32_768


class _Prepared(NamedTuple):
    revision: object  # the model's, which every update replaces
    encoded: Encoded
    work: list[Any]  # each part's


class Forecast(Rows):
    """Rows with what the model saw and said on their arrival, before their labels touched anything."""

    __slots__ = ("prepared",)  # a slot, so that it is left behind when rows are taken or joined

    derived: Array  # float32 [n, derived features]
    scores: Array  # float32 [n, the mix's weights, outputs]
    predictions: Array  # float64 [n, outputs]
    signals: Array  # float32 [n, signals, outputs]: what the correction knew, if there was one
    corrected: Array  # and the predictions with it
    flagged: Array  # float32 [n]: the decision that was published, if there was one

    def __init__(self, prepared: _Prepared | None = None, /, **arrays: Array) -> None:
        super().__init__(**arrays)
        self.prepared = prepared

    @classmethod
    def join(cls, pieces: Sequence[Any]) -> Self:
        """Where only some were corrected or decided on, the others get NaN."""
        if len(pieces) == 1:
            return pieces[0]
        fullest = {name: array for piece in pieces for name, array in vars(piece).items()}

        def filled(piece: Self) -> Self:
            lacking = {name: array for name, array in fullest.items() if name not in vars(piece)}
            blanks = {name: np.full((len(piece), *a.shape[1:]), np.nan, a.dtype) for name, a in lacking.items()}
            return piece.replace(**blanks) if blanks else piece

        return super().join(list(map(filled, pieces)))

    def as_answered(self) -> "Forecast":
        """With the corrected predictions in place of the slow ones."""
        corrected = vars(self).get("corrected", self.predictions)
        predictions = np.where(np.isnan(corrected), self.predictions, corrected)
        return Forecast(**without(self.state(), "signals", "corrected", "flagged") | {"predictions": predictions})


@dataclass
class Counts:
    learned: int  # rows and events that these weights have learned
    refitted_at: int  # what `learned` was when the trees were fitted
    clock: int  # as `learned`, but it also moves when the model ages without learning
    taught_at: int  # the clock after the last update


def first_weights(parts: list[Part[Any]]) -> dict[str, float]:
    """The scores that the mix weighs, in order, with the weights that they start from."""
    total = sum(part.first_say for part in parts)
    return {name: part.first_say / total for part in parts for name in part.score_names} | {"constant": 0.0}


class Model:
    def __init__(
        self,
        blueprint: Blueprint,
        layout: Layout,
        trees: Trees,
        parts: list[Part[Any]],
        mix: Mix,
        blend: LongRunBlend,
        counts: Counts,
    ) -> None:
        """`trees` also tell which columns matter, so a model has them even if they are not among its `parts`."""
        self._blueprint, self.schema, self.task = blueprint, blueprint.schema, blueprint.task
        self.layout, self._trees, self._parts, self._mix, self._blend = layout, trees, parts, mix, blend
        self.counts = counts
        self._serving = False  # it predicts long after it last learned
        self._revision = object()

    @property
    def settings(self) -> ModelSettings:
        return self._blueprint.settings

    @settings.setter
    def settings(self, settings: ModelSettings) -> None:
        self._blueprint.settings = settings

    @property
    def id_count(self) -> int:
        return self.layout.id_count

    def predict(self, rows: Rows, derived: Array | None = None) -> Forecast:
        """Changes no weight, and does not read the labels. `derived` is for rows that arrived earlier."""
        slots = self.layout.slots(rows)
        derived = self.layout.derive(rows, slots, self.counts.clock) if derived is None else derived
        _, encoded, work = prepared = self._prepare(rows, derived, slots)
        by_part = [part.scores(encoded, own) for part, own in zip(self._parts, work, strict=True)]
        constant, limit = np.ones((len(rows), 1, self.task.outputs)), _LARGEST_SCORE[self.task.classifies]
        scores = np.concatenate([*by_part, constant], axis=1, dtype=np.float32).clip(-limit, limit)
        scores[np.isnan(scores)] = 0
        mixed = self._mix.scores(scores)
        if self._serving and self._trees.knows_long_run:
            mixed = self._blend.scores(mixed, self._trees.long_run_scores(encoded.dense))
        said = {"derived": derived, "scores": scores, "predictions": self.task.predictions(mixed)}
        return Forecast(prepared, **rows.state() | said)

    def predictions(self, rows: Rows) -> Array:
        """The predictions alone, for any number of rows in bounded working memory."""
        spans = [self.predict(rows[start : start + 256]).predictions for start in range(0, len(rows), 256)]
        return np.concatenate(spans) if spans else np.zeros((0, self.task.outputs))

    def slow_scores(self, forecast: Forecast) -> Array:
        """[n, outputs]: the mix of the scores that the parts gave, before the link and in no unit."""
        return self._mix.scores(forecast.scores)

    def keys(self, forecast: Forecast) -> Array:
        slots = forecast.prepared.encoded.slots if forecast.prepared else self.layout.slots(forecast)
        return self.layout.keys(forecast, slots)

    @property
    def embedding_size(self) -> int:
        return sum(part.embedding_size for part in self._parts)

    def embeddings(self, forecast: Forecast) -> Array:
        """float32 [n, `embedding_size`], or [n, 0] for a forecast that has been stored or cut."""
        works = zip(self._parts, forecast.prepared.work, strict=True) if forecast.prepared else ()
        found = [part.embeddings(work) for part, work in works if part.embedding_size]
        return np.concatenate([np.empty((len(forecast), 0), np.float32), *found], axis=1)

    def rescale(self, mean: float, scale: float) -> None:
        """The parts learn a regression's standardised label, so all that they know holds in its new unit."""
        self.task = self._blueprint.task = replace(self.task, label_mean=mean, label_scale=scale)

    def learn(self, batch: Forecast) -> tuple[Examples, bool]:
        """One update of every part. Returns what was learned, and False if a part's step was discarded."""
        prepared, counts = batch.prepared, self.counts
        if not (prepared and prepared.revision is self._revision):
            prepared = self._prepare(batch, batch.derived, self.layout.slots(batch))
        self._revision = object()
        targets, weights = self.task.tempered_targets(batch.labels, batch.predictions), self.task.weights(batch.weights)
        lesson = Lesson(batch, self.layout.admit(batch, prepared.encoded.slots), targets, weights, counts.clock)
        finite = [part.learn(lesson, work) for part, work in zip(self._parts, prepared.work, strict=True)]
        self.layout.learn(lesson)
        if batch.scores.shape[1] > 2:  # one score and the constant leave nothing to weigh
            self._mix.learn(np.ascontiguousarray(batch.scores), targets, weights)
        counts.learned += len(batch)
        counts.clock = counts.taught_at = counts.clock + len(batch)
        return Examples(prepared.encoded.dense, targets, weights), all(finite)

    def _prepare(self, rows: Rows, derived: Array, slots: Array) -> _Prepared:
        encoded = Encoded(rows, self.layout.dense(rows, derived), slots, self.counts.clock)
        return _Prepared(self._revision, encoded, [part.prepare(encoded) for part in self._parts])

    def learn_to_blend(self, earlier: "Model", rows: Rows) -> None:
        """`earlier` is a past state of this model, which meets `rows` as a model that has stopped learning would."""
        if earlier._trees.knows_long_run:
            seen = earlier.aged(_SERVING_AGE).predict(rows)
            long_run = earlier._trees.long_run_scores(self.layout.dense(seen, seen.derived))
            targets, weights = (
                self.task.tempered_targets(rows.labels, seen.predictions),
                self.task.weights(rows.weights),
            )
            self._blend.learn(self.task, earlier._mix.scores(seen.scores), long_run, targets, weights)

    def install(self, teacher: Teacher, fitted_at: int) -> None:
        self._trees.teacher, self.counts.refitted_at, self._revision = teacher, fitted_at, object()

    def aged(self, events: int = 4096) -> "Model":
        """This model `events` after it last learned: what was true only of the latest events has faded."""
        model = copy.copy(self)
        model.counts = copy.copy(self.counts)
        model.counts.clock = max(self.counts.clock, self.counts.taught_at + events)
        return model

    def for_serving(self) -> "Model":
        """This model as it should predict for an unknown time without learning."""
        model = self.aged(_SERVING_AGE)
        model._serving = True
        return model

    def warm_up(self) -> None:
        """Compile the inner loops now, on a copy, rather than while an event waits."""
        model = self.copy()
        model.learn(model.predict(RowDecoder(self.schema).blank(2).replace(labels=np.zeros(2))))

    def mix_weights(self) -> dict[str, float]:
        return dict(zip(first_weights(self._parts), self._mix.weights.tolist(), strict=True))

    def importance(self) -> dict[str, float]:
        """Each column's share of the teacher's gain, greatest first."""
        gains = self._trees.gains()
        ranked, total = sorted(gains.items(), key=lambda pair: -pair[1]), sum(gains.values())
        return {"(recent labels)" if name is None else name: gain / total for name, gain in ranked if gain > 0}

    def describe(self) -> dict[str, Any]:
        """What a version's manifest says of the model."""
        return self._blueprint.describe() | {"parts": [p.name for p in self._parts], "counts": dict(vars(self.counts))}

    def state(self) -> State:
        """The arrays of the model in a version. They are views, valid until the next update."""
        parts = {part.name: part.state() for part in (self._trees, *self._parts)}
        return nest(layout=self.layout.state(), **parts, mix=self._mix.state(), blend={"sums": self._blend.sums})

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
        mix, blend = Mix(blueprint.task, section(state, "mix")), LongRunBlend(state["blend.sums"])
        return cls(blueprint, layout, trees, parts, mix, blend, Counts(**description["counts"]))

    @classmethod
    def of(cls, version: Version) -> "Model":
        return cls.restore(version.header.model, copied(section(version.arrays, "model")))

    def copy(self) -> "Model":
        return Model.restore(self.describe(), copied(self.state()))
