"""The whole model, with its two verbs: `predict` and `learn`."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from .arrays import Array, State, copied, nest, section
from .data.schema import Rows, Schema
from .features.layout import Features
from .hedge import Hedge
from .mix import Mix
from .network.descent import Descent
from .network.student import Activations, Student
from .parts import linear
from .parts import trees as teacher
from .parts.linear import Linear
from .parts.trees import Examples, Teacher
from .settings import ModelSettings
from .store.version import Version
from .task import Task

_LARGEST_SCORE = {True: 30.0, False: 1e6}  # by whether the task classifies
_SERVING_AGE = 32_768


@dataclass(frozen=True, eq=False)
class Forecast(Rows):
    """Rows with what the model saw and said on their arrival, before their labels touched anything."""

    statistics: Array  # float32 [n, statistics]
    parts: Array  # float32 [n, parts, outputs]
    predictions: Array  # float64 [n, outputs]


@dataclass(frozen=True)
class _Work:
    """What predicting and learning both need of the same rows."""

    dense: Array
    slots: Array
    embedding_slots: Array
    leaves: Array | None
    network: Activations


def first_weights(settings: ModelSettings) -> dict[str, float]:
    """The parts of the mix, in order, with the weights that they start from."""
    experts = [("DeepGBM",)] if {"gbdt2nn", "catnn"} - set(settings.without) else []
    experts += [teacher.PARTS] if "teacher" not in settings.without else []
    experts += [linear.PARTS] if "linear" not in settings.without else []
    return {part: 1 / len(experts) for expert in experts for part in expert} | {"constant": 0.0}


@dataclass
class Model:
    schema: Schema
    settings: ModelSettings
    task: Task
    features: Features
    teacher: Teacher
    student: Student
    linear: Linear
    mix: Mix
    hedge: Hedge
    learned: int  # rows and events that these weights have learned
    refitted_at: int  # what `learned` was when the trees were fitted
    clock: int  # as `learned`, but it also moves when the model ages without learning
    serving: bool = False  # it predicts long after it last learned
    _latest: tuple[Forecast, _Work] | None = field(default=None, init=False)

    def predict(self, rows: Rows) -> Forecast:
        """Changes no weight, and does not read the labels."""
        slots, without = self.features.slots(rows), self.settings.without
        statistics = self.features.read(slots, self.clock)
        work = self._work(rows, statistics, slots)
        parts = [work.network.scores[:, None]] if work.network.gbdt2nn or work.network.catnn else []
        if work.leaves is not None:
            parts.append(self.teacher.scores(work.leaves))
        if "linear" not in without:
            parts.append(self.linear.scores(self.features.tables["linear"], rows, slots, self.clock))
        parts.append(np.ones((len(rows), 1, self.task.outputs)))
        limit = _LARGEST_SCORE[self.task.classifies]
        scores = np.concatenate(parts, axis=1, dtype=np.float32).clip(-limit, limit)
        scores[np.isnan(scores)] = 0
        mixed = self.mix.scores(scores)
        if self.serving and self.teacher.timeless:
            mixed = self.hedge.scores(mixed, self._timeless_scores(work.dense))
        forecast = Forecast(
            *(rows.numbers, rows.categories, rows.labels, rows.weights, rows.baselines),
            *(statistics, scores, self.task.predictions(mixed)),
        )
        self._latest = forecast, work
        return forecast

    def predictions(self, rows: Rows) -> Array:
        """The predictions alone, for any number of rows in bounded working memory."""
        parts = [self.predict(rows[start : start + 256]).predictions for start in range(0, len(rows), 256)]
        return np.concatenate(parts) if parts else np.zeros((0, self.task.outputs))

    def learn(self, batch: Forecast) -> tuple[Examples, bool]:
        """One update of every part. Returns what was learned, and False if the network's step was discarded."""
        features, settings = self.features, self.settings
        if self._latest and self._latest[0] is batch:
            work = self._latest[1]
        else:
            work = self._work(batch, batch.statistics, features.slots(batch))
        self._latest = None
        targets = self.task.tempered_targets(batch.labels, batch.predictions)
        weights = self.task.weights(batch.weights)

        with np.errstate(all="ignore"):
            by_row = self.student.backward(work.network, targets, weights)
        # A mini-batch that closed early has a noisier gradient, and takes a shorter step.
        scale = min(1.0, len(batch) / settings.online_batch_size) ** 0.5
        embeddings = features.tables["embeddings"]
        finite = self.student.step(by_row, embeddings, work.embedding_slots, Descent.online(settings), scale)
        slots = features.observe(batch, work.slots, targets, weights, self.clock + len(batch))
        if work.leaves is not None:
            self.teacher.learn(work.leaves, targets, weights)
        if "linear" not in settings.without:
            self.linear.learn(features.tables["linear"], batch, slots, targets, weights, self.clock)
        if batch.parts.shape[1] > 2:  # the network alone has w1 and w2
            self.mix.learn(np.ascontiguousarray(batch.parts), targets, weights)
        features.evict()
        self.clock += len(batch)
        self.learned += len(batch)
        return Examples(work.dense, targets, weights), finite

    def _work(self, rows: Rows, statistics: Array, slots: Array) -> _Work:
        dense, embedding_slots = np.hstack([rows.numbers, statistics]), self.features.embedding_slots(slots)
        leaves = None if "teacher" in self.settings.without else self.teacher.forest.leaves(dense)
        network = self.student.forward(dense, self.features.tables["embeddings"], embedding_slots)
        return _Work(dense, slots, embedding_slots, leaves, network)

    def _timeless_scores(self, dense: Array) -> Array:
        """What the trees say when nothing recent is known."""
        return self.teacher.forest.scores(np.where(self.features.recency(), np.nan, dense))

    def learn_to_hedge(self, earlier: "Model", rows: Rows) -> None:
        """`earlier` is a past state of this model, which meets `rows` as a scorer would."""
        if earlier.teacher.timeless:
            seen = earlier.aged(_SERVING_AGE).predict(rows)
            views = earlier.mix.scores(seen.parts), earlier._timeless_scores(np.hstack([seen.numbers, seen.statistics]))
            targets = self.task.tempered_targets(rows.labels, seen.predictions)
            self.hedge.learn(self.task, *views, targets, self.task.weights(rows.weights))

    def install(self, teacher: Teacher, fitted_at: int) -> None:
        self.teacher, self.refitted_at, self._latest = teacher, fitted_at, None

    def aged(self, events: int = 4096) -> "Model":
        """This model `events` after it last learned: what was true only of the latest events has faded."""
        return replace(self, clock=max(self.clock, int(self.features.statistics.overall[0, 0]) + events))

    def for_serving(self) -> "Model":
        """This model as it should predict for an unknown time without learning."""
        return replace(self.aged(_SERVING_AGE), serving=True)

    def warm_up(self) -> None:
        """Compile the inner loops now, on a copy, rather than while an event waits."""
        model, schema = self.copy(), self.schema
        numbers, categories = (
            np.zeros((2, len(schema.numeric)), np.float32),
            np.zeros((2, len(schema.category_names)), np.uint64),
        )
        model.learn(model.predict(Rows(numbers, categories, np.zeros(2), np.ones(2), np.zeros(2))))

    def importance(self) -> dict[str, float]:
        """Each column's share of the teacher's gain, greatest first."""
        owners, forest = self.features.owners(), self.teacher.forest
        gains = np.bincount(owners + 1, forest.gain_by_feature(np.arange(len(forest.roots)), len(owners)))
        names = ("(recent labels)", *self.schema.field_names)
        return {names[i]: float(gains[i] / gains.sum()) for i in np.argsort(-gains) if gains[i] > 0}

    def describe(self) -> dict[str, Any]:
        """The JSON part of the model in a version."""
        return {
            "schema": msgspec.to_builtins(self.schema),
            "settings": self.settings.model_dump(),
            "task": asdict(self.task),
            "counts": {"learned": self.learned, "refitted_at": self.refitted_at, "clock": self.clock},
        }

    def state(self) -> State:
        """The arrays of the model in a version. They are views, valid until the next update."""
        return nest(
            features=self.features.state(),
            teacher=self.teacher.state(),
            student=self.student.state(),
            linear=self.linear.state(),
            mix=self.mix.state(),
            hedge={"sums": self.hedge.sums},
        )

    @classmethod
    def restore(cls, description: dict[str, Any], state: State) -> "Model":
        """The model works on a copy of `state`."""
        settings, task = ModelSettings.parse(description["settings"]), Task(**description["task"])
        state = copied(state)
        return cls(
            msgspec.convert(description["schema"], Schema),
            settings,
            task,
            Features(section(state, "features"), task.outputs, settings),
            Teacher.restore(section(state, "teacher"), task),
            Student(task, section(state, "student")),
            Linear(task, section(state, "linear")),
            Mix(task, section(state, "mix")),
            Hedge(state["hedge.sums"]),
            **description["counts"],
        )

    @classmethod
    def of(cls, version: Version) -> "Model":
        return cls.restore(version.header.model, section(version.arrays, "model"))

    def copy(self) -> "Model":
        return Model.restore(self.describe(), self.state())
