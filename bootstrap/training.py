"""Offline training, step by step: features, teacher, leaf embedding, distillation, joint training."""

import copy
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from ..model import scores
from ..model.arrays import Array, nest
from ..model.data.sampling import sample_negatives
from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError
from ..model.features.layout import Features
from ..model.hedge import Hedge
from ..model.history import History
from ..model.mix import Mix
from ..model.model import Model, first_weights
from ..model.network.catnn import CatNN
from ..model.network.deepgbm import DeepGBM
from ..model.network.gbdt2nn import GBDT2NN
from ..model.network.student import Student, embedding_table
from ..model.parts.forest import Forest
from ..model.parts.linear import PAIRED_FIELDS, Linear
from ..model.parts.trees import Examples, Teacher
from ..model.settings import ModelSettings
from ..model.store.version import Header, Progress, Version
from ..model.task import Task
from ..model.threads import one_blas_thread
from .distillation import distil, fit_encoding, scrambled
from .groups import group_trees
from .joint import JointTraining, offline_batches
from .leaf_embedding import LeafEmbedding
from .report import Observer, Report
from .teacher import train_teacher
from .workers import Workers

MIN_ROWS = 20
_DISTILL_BATCH = 256
_EMBEDDING_SCALE = 0.02


@dataclass(frozen=True)
class Trained:
    model: Model
    history: History
    report: Report

    def first_version(self) -> Version:
        header = Header(
            version=1,
            parent=None,
            model_id=str(uuid.uuid4()),
            reason="bootstrap",
            snapshot=1,
            last_promoted=1,
            scores=self.report.student_scores,
            progress=Progress(),
            model=self.model.describe(),
        )
        return Version(header, nest(model=self.model.state(), history=self.history.state()))


def train(rows: Rows, schema: Schema, settings: ModelSettings, observer: Observer, workers: Workers) -> Trained:
    """Train on labelled rows in time order."""
    settings.check_task(schema.task)
    if settings.negative_rate < 1:
        rows, _ = sample_negatives(rows, settings.negative_rate, 0)
    if len(rows) < MIN_ROWS:
        raise DeepGBMError(f"there are {len(rows)} labelled rows to train on, and a model needs {MIN_ROWS}")
    with torch.random.fork_rng(devices=[]), _one_torch_thread(), one_blas_thread():
        torch.manual_seed(settings.seed)
        return _Training(rows, schema, settings, observer, workers).run()


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Products this small gain nothing from threads, and one thread gives the same bits on any core count."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Training:
    def __init__(
        self, rows: Rows, schema: Schema, settings: ModelSettings, observer: Observer, workers: Workers
    ) -> None:
        self.schema, self.settings, self.observer, self.workers = schema, settings, observer, workers
        self.random = np.random.default_rng(settings.seed)
        self.task = Task.fit(schema, rows)
        split = len(rows) - max(1, round(len(rows) * settings.validation_share))
        self.rows, self.latest_rows = rows[:split], rows[split:]
        self.block = max(1, min(max(settings.online_batch_size, len(rows) // 4096), len(rows) // 32))

    def run(self) -> Trained:
        settings, task, count = self.settings, self.task, len(self.rows)
        features = Features.fit(self.rows, task.outputs, settings)
        training, earned = self._replay("Features", features, self.rows, 0)
        validation, _ = self._replay("Validation features", copy.deepcopy(features), self.latest_rows, count)

        def on_round(done: int) -> None:
            self.observer.advance("LightGBM teacher", done, settings.trees)

        forest = train_teacher(training, validation, task, settings, on_round)
        on_round(settings.trees)
        taught = _in_chunks(lambda part: forest.scores(validation.dense[part]), len(validation))

        gbdt2nn = leaf_embedding = r_squared = None
        if "gbdt2nn" not in settings.without:
            gbdt2nn, leaf_embedding = self._distil(forest, training.dense)
            with torch.no_grad():
                inputs = self.workers.tensor(validation.dense)
                distilled = _in_chunks(lambda part: gbdt2nn(inputs[part]).numpy(force=True), len(validation))
            r_squared = scores.r_squared(distilled, taught)

        student = self._train_jointly(gbdt2nn, leaf_embedding, features, training, earned)
        embeddings, slots = features.tables["embeddings"], features.embedding_slots(features.slots(self.latest_rows))
        learned = _in_chunks(
            lambda part: student.forward(validation.dense[part], embeddings, slots[part]).scores, len(slots)
        )
        if not np.isfinite(learned).all():
            raise DeepGBMError("joint training diverged; lower --learning-rate")

        mix = Mix.start(task, np.array(list(first_weights(settings).values())))
        linear = self._train_linear(features, forest, training)
        model = Model(
            self.schema,
            settings,
            task,
            features,
            Teacher(forest, task),
            student,
            linear,
            mix,
            Hedge.start(),
            count,
            count,
            count,
        )
        history = History(settings.history_rows)
        history.add(training, count)
        # Once scored, the latest rows are learned as the stream's will be, so that none is wasted.
        for part in self._blocks("Latest rows", len(self.latest_rows)):
            history.add(model.learn(model.predict(self.latest_rows[part]))[0], model.learned)

        truth = self.latest_rows.labels, self.latest_rows.weights
        report = Report(
            rows=count + len(validation),
            validation_rows=len(validation),
            trees=len(forest.roots),
            groups=len(gbdt2nn.feature_index) if gbdt2nn else 0,
            teacher_scores=scores.score(task.name, task.predictions(taught), *truth),
            student_scores=scores.score(task.name, task.predictions(learned), *truth),
            distillation_r2=r_squared,
        )
        return Trained(model.aged(), history, report)  # the stream starts an unknown while later

    def _blocks(self, step: str, count: int) -> Iterator[slice]:
        starts = range(0, count, self.block)
        blocks = (slice(start, min(start + self.block, count)) for start in starts)
        return self.observer.track(step, blocks, len(starts))

    def _replay(self, step: str, features: Features, rows: Rows, clock: int) -> tuple[Examples, Array]:
        """Run the feature state over `rows` in blocks, so that it is as stale as it will be live.

        Also returns which of each row's fields had earned an embedding by then.
        """
        dense = np.empty((len(rows), len(features.owners())), np.float32)
        examples = Examples(dense, self.task.targets(rows.labels), self.task.weights(rows.weights))
        earned = np.empty((len(rows), len(self.schema.field_names)), bool)
        for part in self._blocks(step, len(rows)):
            slots = features.slots(rows[part])
            dense[part] = np.hstack([rows.numbers[part], features.read(slots, clock + part.start)])
            earned[part] = features.embedding_slots(slots) != features.fallback_slots(slots)
            features.observe(rows[part], slots, examples.targets[part], examples.weights[part], clock + part.stop)
            features.evict()
        return examples, earned

    def _distil(self, forest: Forest, dense: Array) -> tuple[GBDT2NN, LeafEmbedding]:
        settings, workers = self.settings, self.workers
        # A small table has little to teach, and must not take long.
        steps = min(settings.distill_steps, max(200, len(dense) // 4))

        def batches(step: str, count: int) -> Iterator[Array]:
            return self.observer.track(
                step, (scrambled(dense, _DISTILL_BATCH, self.random) for _ in range(count)), count
            )

        groups = group_trees(forest, settings.groups, dense.shape[1], settings.group_features)
        leaf_embedding = LeafEmbedding(forest, groups, settings.leaf_embedding_size).to(workers.device)
        leaf_embedding.fit(dense, batches("Leaf embedding", max(200, steps // 6)), workers)
        network = GBDT2NN(dense.shape[1], len(groups), self.task.outputs, settings)
        fit_encoding(network.encoding, dense, settings.input_pieces)
        distil(network.to(workers.device), groups, leaf_embedding, batches("Distillation", steps), steps, workers)
        return network, leaf_embedding

    def _train_jointly(
        self,
        gbdt2nn: GBDT2NN | None,
        leaf_embedding: LeafEmbedding | None,
        features: Features,
        training: Examples,
        earned: Array,
    ) -> Student:
        settings, outputs, workers = self.settings, self.task.outputs, self.workers
        catnn = None if "catnn" in settings.without else CatNN(earned.shape[1], outputs, settings)
        network = DeepGBM(gbdt2nn, catnn).to(workers.device)
        rows = np.zeros((features.slot_count, outputs + settings.embedding_size), np.float32)
        rows[:, outputs:] = self.random.normal(0, _EMBEDDING_SCALE, (len(rows), settings.embedding_size))
        embeddings = workers.tensor(rows)
        joint = JointTraining(network, embeddings, leaf_embedding, self.task.name, settings, workers)
        for epoch in range(settings.epochs if gbdt2nn or catnn else 0):
            batches = offline_batches(len(training), settings, self.random)
            for index, batch in enumerate(batches):
                slots = features.slots(self.rows[batch])
                slots = np.where(earned[batch], slots, features.fallback_slots(slots))
                joint.step(training[batch], slots, epoch + index / len(batches))
                self.observer.advance(
                    "Joint training", epoch * len(batches) + index + 1, settings.epochs * len(batches)
                )
        features.tables["embeddings"] = embedding_table(embeddings.numpy(force=True))
        return Student(self.task, network.export())

    def _train_linear(self, features: Features, forest: Forest, training: Examples) -> Linear:
        owners = features.owners()
        gains = np.bincount(owners + 1, forest.gain_by_feature(np.arange(len(forest.roots)), len(owners)))[1:]
        linear = Linear.start(self.task, np.argsort(-gains, kind="stable")[:PAIRED_FIELDS])
        if "linear" not in self.settings.without:
            table = features.tables["linear"] = Linear.table(self.task, features.slot_count)
            for part in self._blocks("Linear part", len(training)):
                rows = self.rows[part]
                linear.learn(
                    table, rows, features.slots(rows), training.targets[part], training.weights[part], part.start
                )
        return linear


def _in_chunks(function: Callable[[slice], Array], count: int) -> Array:
    return np.concatenate([function(slice(start, start + 4096)) for start in range(0, count, 4096)])
