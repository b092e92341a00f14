"""Offline training, step by step: features, teacher, leaf embedding, distillation, joint training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..model import scores
from ..model.arrays import Aligned, Array
from ..model.descent import Descent, Embeddings
from ..model.errors import DeepGBMError
from ..model.features import Features
from ..model.model import Model
from ..model.network import DeepGBM, NetworkShape, embedding_loss, offline_loss, task_loss
from ..model.schema import Rows, Schema
from ..model.settings import ModelSettings
from ..model.student import Student, one_thread
from ..model.task import Task
from .distillation import distil, fit_encoding
from .groups import group_trees
from .leaf_embedding import LeafEmbedding
from .report import Observer, Report
from .teacher import train_teacher

MIN_ROWS = 20
_DISTILL_BATCH = 256
_EMBEDDING_SCALE = 0.02


@dataclass(frozen=True)
class Examples(Aligned):
    """Rows as the model would have seen them live: every feature comes from earlier rows only."""

    dense: Array
    slots: Array
    targets: Array


def train(rows: Rows, schema: Schema, settings: ModelSettings, observer: Observer) -> tuple[Model, Report]:
    """Train on labelled rows in time order."""
    if len(rows) < MIN_ROWS:
        raise DeepGBMError(f"there are {len(rows)} labelled rows to train on, and a model needs {MIN_ROWS}")
    with torch.random.fork_rng(devices=[]), one_thread():
        torch.manual_seed(settings.seed)
        return _Training(rows, schema, settings, observer).run()


def offline_batches(count: int, settings: ModelSettings, random: np.random.Generator) -> list[Array]:
    """The rows of each update in one pass."""
    order = random.permutation(count) if settings.shuffle else np.arange(count)
    size = settings.batch_size or count
    return [order[start : start + size] for start in range(0, count, size)]


class _Training:
    def __init__(self, rows: Rows, schema: Schema, settings: ModelSettings, observer: Observer) -> None:
        self.rows, self.schema, self.settings, self.observer = rows, schema, settings, observer
        self.random = np.random.default_rng(settings.seed)
        self.task = Task.fit(schema, rows.labels)
        self.split = len(rows) - max(1, round(len(rows) * settings.validation_share))

    def run(self) -> tuple[Model, Report]:
        settings, task = self.settings, self.task
        features = Features.fit(self.rows, task.outputs, settings.buckets)
        examples, embeddings = self._replay(features)
        training, validation = examples[: self.split], examples[self.split :]

        def on_round(done: int) -> None:
            self.observer.advance("LightGBM teacher", done, settings.trees)

        teacher = train_teacher(examples.dense, examples.targets, self.split, task, settings, on_round)
        on_round(settings.trees)

        groups = group_trees(teacher, settings.groups, examples.dense.shape[1], settings.group_features)
        leaf_embedding = LeafEmbedding(teacher, groups, settings.leaf_embedding_size)
        leaf_embedding.fit(training.dense, self._samples("Leaf embedding", max(200, settings.distill_steps // 6)))

        shape = NetworkShape(examples.dense.shape[1], examples.slots.shape[1], len(groups), task.outputs)
        network = DeepGBM(shape, settings)
        fit_encoding(network.gbdt2nn.encoding, training.dense, settings.input_pieces)
        batches = self._samples("Distillation", settings.distill_steps)
        distil(network.gbdt2nn, groups, leaf_embedding, training.dense, batches, settings.distill_steps)
        taught = _in_chunks(lambda part: teacher.scores(part.dense), validation)
        with torch.no_grad():
            distilled = _in_chunks(lambda part: network.gbdt2nn(torch.from_numpy(part.dense)).numpy(), validation)

        student = Student(network, embeddings)
        self._train_jointly(student, leaf_embedding, training)
        learned = _in_chunks(lambda part: student.scores(part.dense, part.slots), validation)

        model = Model(self.schema, settings, task, features, teacher, student)
        self._catch_up(model, validation)
        labels = self.rows.labels[self.split :]
        return model, Report(
            rows=len(self.rows),
            validation_rows=len(validation),
            trees=len(teacher.roots),
            groups=len(groups),
            teacher_scores=scores.score(task.name, task.predictions(taught), labels),
            student_scores=scores.score(task.name, task.predictions(learned), labels),
            distillation_r2=scores.r_squared(distilled, taught),
        )

    def _replay(self, features: Features) -> tuple[Examples, Embeddings]:
        """Run the feature state over the rows in blocks, so that it is as stale as it will be live."""
        outputs, size = self.task.outputs, self.settings.embedding_size
        weights = np.zeros((features.slot_count, outputs + size), np.float32)
        weights[:, outputs:] = self.random.normal(0, _EMBEDDING_SCALE, (len(weights), size))
        embeddings, parts = Embeddings.start(weights), []
        block = max(1, min(self.settings.online_batch_size, len(self.rows) // 32))
        starts = range(0, len(self.rows), block)
        for start in self.observer.track("Features", starts, len(starts)):
            rows = self.rows[start : start + block]
            parts.append(Examples(features.dense(rows), features.slots(rows), self.task.targets(rows.labels)))
            embeddings.branch(*features.observe(rows, parts[-1].targets), features.slot_count)
        return Examples.join(parts), embeddings

    def _samples(self, step: str, count: int) -> Iterator[Array]:
        draws = (self.random.integers(self.split, size=_DISTILL_BATCH) for _ in range(count))
        return self.observer.track(step, draws, count)

    def _train_jointly(self, student: Student, leaf_embedding: LeafEmbedding, training: Examples) -> None:
        settings = self.settings
        for epoch in range(settings.epochs):
            batches = offline_batches(len(training), settings, self.random)
            for index, batch in enumerate(batches):
                part = training[batch]
                beta = settings.beta * settings.beta_decay ** (epoch + index / len(batches))

                def loss(predicted: Tensor, embedded: Tensor, part: Examples = part, beta: float = beta) -> Tensor:
                    task = task_loss(self.task.name, predicted, torch.from_numpy(part.targets))
                    embedding = embedding_loss(embedded, leaf_embedding.targets(part.dense))
                    return offline_loss(task, embedding, settings.alpha, beta)

                student.step(part.dense, part.slots, loss, Descent.offline(settings))
                done = epoch * len(batches) + index + 1
                self.observer.advance("Joint training", done, settings.epochs * len(batches))

    def _catch_up(self, model: Model, validation: Examples) -> None:
        """Once scored, the latest rows are learned as the stream's will be, so that none is wasted."""
        model.student.restart_optimizer()
        starts = range(0, len(validation), self.settings.online_batch_size)
        for start in self.observer.track("Latest rows", starts, len(starts)):
            part = validation[start : start + self.settings.online_batch_size]
            model.descend(part.dense, part.slots, part.targets)


def _in_chunks(function: Callable[[Examples], Array], examples: Examples) -> Array:
    return np.concatenate([function(examples[start : start + 4096]) for start in range(0, len(examples), 4096)])
