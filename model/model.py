"""The whole model, with its two verbs: `predict` and `learn`."""

from dataclasses import asdict, dataclass
from typing import Any

import msgspec
import numpy as np
import torch

from .arrays import Array, State, nest, section
from .descent import Descent
from .features import Features
from .forest import Forest
from .network import NetworkShape, task_loss
from .schema import Rows, Schema
from .settings import ModelSettings
from .student import Student
from .task import Task


@dataclass(frozen=True)
class Forecast(Rows):
    """Rows with what the model saw and said on their arrival, before their labels touched anything."""

    dense: Array  # float32 [n, features]
    predictions: Array  # float64 [n, outputs]


@dataclass
class Model:
    schema: Schema
    settings: ModelSettings
    task: Task
    features: Features
    teacher: Forest
    student: Student

    def predict(self, rows: Rows) -> Forecast:
        """Changes nothing, and does not read the labels."""
        dense = self.features.dense(rows)
        scores = self.student.scores(dense, self.features.slots(rows))
        return Forecast(rows.numbers, rows.categories, rows.labels, dense, self.task.predictions(scores))

    def predictions(self, rows: Rows) -> Array:
        """The predictions alone, for any number of rows in bounded working memory."""
        parts = [self.predict(rows[start : start + 1024]).predictions for start in range(0, len(rows), 1024)]
        return np.concatenate(parts) if parts else np.zeros((0, self.task.outputs))

    def learn(self, batch: Forecast) -> None:
        """One update on labelled rows, by the task loss alone."""
        targets = self.task.targets(batch.labels)
        self.student.embeddings.branch(*self.features.observe(batch, targets), self.features.slot_count)
        self.descend(batch.dense, self.features.slots(batch), targets)

    def descend(self, dense: Array, slots: Array, targets: Array) -> None:
        self.student.step(
            dense,
            slots,
            lambda scores, _: task_loss(self.task.name, scores, torch.from_numpy(targets)),
            Descent.online(self.settings),
        )

    def describe(self) -> dict[str, Any]:
        """The JSON part of the model in a version."""
        return {
            "schema": msgspec.to_builtins(self.schema),
            "settings": self.settings.model_dump(),
            "task": asdict(self.task),
            "shape": asdict(self.student.network.shape),
        }

    def state(self) -> State:
        """The arrays of the model in a version. They are views, valid until the next update."""
        return nest(
            features=self.features.state(),
            teacher=self.teacher.state(),
            student=self.student.state(self.features.slot_count),
        )

    @classmethod
    def restore(cls, description: dict[str, Any], state: State) -> "Model":
        settings = ModelSettings.parse(description["settings"])
        return cls(
            msgspec.convert(description["schema"], Schema),
            settings,
            Task(**description["task"]),
            Features.restore(section(state, "features")),
            Forest(**section(state, "teacher")),
            Student.restore(section(state, "student"), NetworkShape(**description["shape"]), settings),
        )
