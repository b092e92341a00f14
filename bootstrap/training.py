"""Offline training, step by step: features, teacher, leaf embedding, distillation, joint training."""

import copy
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..model import scores
from ..model.arrays import Array, nest
from ..model.blueprint import Blueprint
from ..model.data.sampling import sample_negatives
from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError
from ..model.features.encoder import Lesson
from ..model.features.layout import Layout
from ..model.history import History
from ..model.long_run import LongRunBlend
from ..model.mix import Mix
from ..model.model import Counts, Model, first_weights
from ..model.network.catnn import CatNN
from ..model.network.deepgbm import DeepGBM
from ..model.network.gbdt2nn import GBDT2NN
from ..model.network.student import Student, embedding_table
from ..model.parts import PARTS
from ..model.parts.forest import Forest
from ..model.parts.network import Network
from ..model.parts.part import Encoded, Part
from ..model.parts.trees import Examples, Teacher, Trees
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
        self.settings, self.observer, self.workers = settings, observer, workers
        self.random = np.random.default_rng(settings.seed)
        self.task = Task.fit(schema, rows)
        self.blueprint = Blueprint(schema, settings, self.task)
        self.kinds = [kind for kind in PARTS if kind.used_by(self.blueprint)]
        if not self.kinds:
            raise DeepGBMError("--without leaves no part to predict with")
        split = len(rows) - max(1, round(len(rows) * settings.validation_share))
        self.rows, self.latest_rows = rows[:split], rows[split:]
        self.block = max(1, min(max(settings.online_batch_size, len(rows) // 4096), len(rows) // 32))

    def run(self) -> Trained:
        blueprint, settings, task, count = self.blueprint, self.settings, self.task, len(self.rows)
        layout = Layout.fit(blueprint, self.rows)
        training, earned = self._replay("Features", layout, self.rows, 0)
        validation, _ = self._replay("Validation features", copy.deepcopy(layout), self.latest_rows, count)

        def on_round(done: int) -> None:
            self.observer.advance("LightGBM teacher", done, settings.trees)

        forest = train_teacher(training, validation, task, settings, on_round)
        on_round(settings.trees)
        taught = _in_chunks(lambda span: forest.scores(validation.dense[span]), len(validation))

        gbdt2nn = leaf_embedding = r_squared = None
        if "gbdt2nn" not in settings.without:
            gbdt2nn, leaf_embedding = self._distil(forest, training.dense)
            with torch.no_grad():
                inputs = self.workers.tensor(validation.dense)
                distilled = _in_chunks(lambda span: gbdt2nn(inputs[span]).numpy(force=True), len(validation))
            r_squared = scores.r_squared(distilled, taught)

        student = self._train_jointly(gbdt2nn, leaf_embedding, layout, training, earned)
        embeddings, slots = layout.tables["embeddings"], layout.embedding_slots(layout.slots(self.latest_rows))
        learned = _in_chunks(
            lambda span: student.forward(validation.dense[span], embeddings, slots[span]).scores, len(slots)
        )
        if not np.isfinite(learned).all():
            raise DeepGBMError("joint training diverged; lower --learning-rate")

        trees = Trees(blueprint, layout, Teacher(forest, task).state())
        ready = {Trees: trees, Network: Network(blueprint, layout, student.state())}
        parts = [ready.get(kind) or self._train_part(kind, layout, trees, training) for kind in self.kinds]
        mix = Mix.start(task, np.array(list(first_weights(parts).values())))
        model = Model(blueprint, layout, trees, parts, mix, LongRunBlend.start(), Counts(count, count, count, count))
        history = History(settings.history_rows)
        history.add(training, count)
        # Once scored, the latest rows are learned as the stream's will be, so that none is wasted.
        for span in self._blocks("Latest rows", len(self.latest_rows)):
            history.add(model.learn(model.predict(self.latest_rows[span]))[0], model.counts.learned)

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

    def _replay(self, step: str, layout: Layout, rows: Rows, clock: int) -> tuple[Examples, Array]:
        """Run the encoders over `rows` in blocks, so that their features are as stale as they will be live.

        Also returns which of each row's fields had earned an embedding by then.
        """
        dense = np.empty((len(rows), len(layout.features)), np.float32)
        examples = Examples(dense, self.task.targets(rows.labels), self.task.weights(rows.weights))
        earned = np.empty((len(rows), len(layout.fields)), bool)
        for span in self._blocks(step, len(rows)):
            block, now = rows[span], clock + span.start
            slots = layout.slots(block)
            dense[span] = layout.dense(block, layout.derive(block, slots, now))
            earned[span] = layout.embedding_slots(slots) != layout.fallback_slots(slots)
            layout.learn(Lesson(block, layout.admit(block, slots), examples.targets[span], examples.weights[span], now))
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
        layout: Layout,
        training: Examples,
        earned: Array,
    ) -> Student:
        settings, outputs, workers = self.settings, self.task.outputs, self.workers
        catnn = None if "catnn" in settings.without else CatNN(earned.shape[1], outputs, settings)
        network = DeepGBM(gbdt2nn, catnn).to(workers.device)
        rows = np.zeros((len(layout.tables), outputs + settings.embedding_size), np.float32)
        rows[:, outputs:] = self.random.normal(0, _EMBEDDING_SCALE, (len(rows), settings.embedding_size))
        embeddings = workers.tensor(rows)
        joint = JointTraining(network, embeddings, leaf_embedding, self.task.name, settings, workers)
        for epoch in range(settings.epochs if gbdt2nn or catnn else 0):
            batches = offline_batches(len(training), settings, self.random)
            for index, batch in enumerate(batches):
                slots = layout.slots(self.rows[batch])
                slots = np.where(earned[batch], slots, layout.fallback_slots(slots))
                joint.step(training[batch], slots, epoch + index / len(batches))
                self.observer.advance(
                    "Joint training", epoch * len(batches) + index + 1, settings.epochs * len(batches)
                )
        layout.tables["embeddings"] = embedding_table(embeddings.numpy(force=True))
        return Student(self.task, network.export())

    def _train_part(self, kind: type[Part[Any]], layout: Layout, trees: Trees, training: Examples) -> Part[Any]:
        """A part that needs no training of its own learns the table as it will learn the stream."""
        part = kind.start(self.blueprint, layout, trees.gains())
        for span in self._blocks(f"{kind.name.capitalize()} part", len(training)):
            rows, examples = self.rows[span], training[span]
            slots = layout.slots(rows)
            work = part.prepare(Encoded(rows, examples.dense, slots, span.start))
            part.learn(Lesson(rows, slots, examples.targets, examples.weights, span.start), work)
        return part


def _in_chunks(function: Callable[[slice], Array], count: int) -> Array:
    return np.concatenate([function(slice(start, start + 4096)) for start in range(0, count, 4096)])
