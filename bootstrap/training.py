"""Offline training, step by step: features, teacher, leaf embedding, distillation, joint training."""

import copy
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..learner.labels.delays import DelayModel
from ..learner.learner import Learner
from ..learner.monitoring.recent_scores import inherited
from ..learner.monitoring.reference_profile import ReferenceProfile
from ..learner.training.rare_replay_buffer import replay_buffer_for
from ..learner.training.refits import ReplayBufferStage
from ..learner.training.replay_buffer import ReplayBuffer
from ..learner.training.teacher import fit_fallback, train_teacher
from ..model import scores
from ..model.arrays import Array, State, nest
from ..model.blueprint import Blueprint
from ..model.data.sampling import sample_negatives
from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError
from ..model.fallback import Fallback
from ..model.features.encoder import TrainingBatch
from ..model.features.entities import entity_features_of
from ..model.features.layout import Layout
from ..model.logged import LoggedPredictions
from ..model.model import Counts, Model, first_weights
from ..model.network.catnn import CatNN
from ..model.network.deepgbm import DeepGBM
from ..model.network.gbdt2nn import GBDT2NN
from ..model.network.student import Student, embedding_table
from ..model.parts import PARTS
from ..model.parts.forest import Forest
from ..model.parts.network import Network
from ..model.parts.part import Encoded, Part
from ..model.parts.trees import Examples, ReplayExamples, Teacher, Trees
from ..model.settings import ModelSettings
from ..model.stacker import Stacker
from ..model.task import Task
from ..model.threads import one_blas_thread
from ..store.version import Header, Progress, Version
from .arrivals import Arrivals
from .distillation import distil, fit_encoding, scrambled
from .doubts import doubt_scores
from .encoding import blocks, encode, remember
from .groups import group_trees
from .joint import JointTraining, offline_batches
from .leaf_embedding import LeafEmbedding
from .replay import NOT_IN_THE_TABLE, TableReplay
from .report import Observer, Report
from .workers import Workers

if TYPE_CHECKING:
    from ..model.features.entities.entity_features import EntityFeatures
    from .tables.survey import Clock

MIN_ROWS = 20
_DISTILL_BATCH, _FEWEST_STEPS = 256, 80
_EMBEDDING_SCALE = 0.02
_CHUNK = 4096
_ROWS_TO_START_ON = 16_384
_RARE_TO_VALIDATE_ON = 100
_LARGEST_VALIDATION_SHARE = 0.25


@dataclass(frozen=True)
class Trained:
    model: Model
    entities: "EntityFeatures | None"
    replay_buffer: ReplayBuffer
    report: Report
    awaited: State  # the rows whose labels are still to come
    profile: ReferenceProfile
    held_out: Array  # the numbers of the validation rows
    held_out_predictions: Array
    recent: State  # a regression's latest rows, with what was predicted before they were learned
    progress: Progress = field(default_factory=Progress)  # where a captured table ends
    clock: "Clock | None" = None  # what put the table's rows in order
    early: State = field(default_factory=dict)  # its labels whose events wait, or are still to come
    delays: DelayModel | None = None

    def first_version(self) -> Version:
        scored = self.report.latest_scores or self.report.model_scores
        version = first_version(self.model, self.replay_buffer, self.entities, scored, self.progress)
        delays = self.delays.state() if self.delays else {}
        arrays = nest(awaited=self.awaited, early=self.early, drift_monitor=nest(profile=self.profile.state()))
        return Version(
            version.header, version.arrays | arrays | nest(recent=self.recent, slow_outcomes=nest(delays=delays))
        )


def first_version(
    model: Model,
    replay_buffer: ReplayBuffer,
    entities: "EntityFeatures | None" = None,
    scored: dict[str, float] | None = None,
    progress: Progress | None = None,
) -> Version:
    header = Header(
        version=1,
        parent=None,
        model_id=str(uuid.uuid4()),
        reason="bootstrap",
        snapshot=1,
        last_promoted=1,
        scores=scored or {},
        progress=progress or Progress(),
        model=model.describe(),
    )
    states = {"model": model.state(), "replay_buffer": replay_buffer.state()}
    return Version(header, nest(**states, entities=entities.state() if entities else {}))


def train(
    rows: Rows,
    schema: Schema,
    settings: ModelSettings,
    observer: Observer,
    workers: Workers,
    arrivals: Arrivals | None = None,
) -> Trained:
    """Train on rows in time order. Without `arrivals`, each label is known before the next row.

    Rows without a label only move the entity features. Those that are yet to get one are saved to wait for it.
    """
    settings.check_task(schema.task)
    if not schema.keys:
        rows = rows.replace(times=None)
    arrivals, labelled = arrivals or Arrivals.prompt(rows.labels), ~np.isnan(rows.labels)
    bound = Task(schema.task)
    if schema.weight and settings.preset != "paper" and labelled.any():
        bound = bound.with_weight_bound(rows.weights[labelled])
        rows = rows.replace(weights=np.minimum(rows.weights, bound.heaviest_weight or np.inf))
    used, weights, sample = np.isfinite(arrivals.labels), rows.weights.copy(), rows[labelled]
    if settings.negative_rate < 1:
        sample, used[labelled] = sample_negatives(sample, settings.negative_rate, 0)
        weights[used & labelled] = sample.weights
    if len(sample) < MIN_ROWS:
        raise DeepGBMError(f"there are {len(sample)} labelled rows to train on, and a model needs {MIN_ROWS}")
    task, arrivals = Task.fit(schema, sample), arrivals.only(labelled)
    task = replace(task, usual_weight=bound.usual_weight, heaviest_weight=bound.heaviest_weight)
    del sample
    if settings.preset != "paper":
        task = task.with_rarity(rows.labels[labelled])
    if entities := entity_features_of(schema, {}):
        spans = blocks(len(rows), max(1, min(settings.online_batch_size, len(rows) // 32)))
        rows = remember(entities, rows, arrivals, task, observer.track("Entity features", spans, len(spans)))
    rows = rows.replace(weights=weights)
    if not used.all():
        rows, arrivals = rows[used], arrivals[used]
    with torch.random.fork_rng(devices=[]), _one_torch_thread(), one_blas_thread():
        torch.manual_seed(settings.seed)
        trained = _Training(rows, arrivals, Blueprint(schema, settings, task), observer, workers).run(entities)
    return replace(trained, held_out=np.flatnonzero(used)[trained.held_out])


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Products this small gain nothing from threads, and one thread gives the same bits on any core count."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _validation_size(labels: Array, task: Task, share: float) -> int:
    """Where a class is rare, the latest share grows until it holds enough of that class to judge by."""
    size = max(1, round(len(labels) * share))
    if task.rare_share:
        enough = int(task.is_rare(labels)[::-1].cumsum().searchsorted(_RARE_TO_VALIDATE_ON)) + 1
        size = max(size, min(enough, round(len(labels) * _LARGEST_VALIDATION_SHARE)))
    return size


class _Training:
    """The rows from `split` on are held out. Whatever can tell one id from another is first trained only on the
    labels that were known by then, so that its score on those rows is one that it could have had live."""

    def __init__(
        self, rows: Rows, arrivals: Arrivals, blueprint: Blueprint, observer: Observer, workers: Workers
    ) -> None:
        self.rows, self.arrivals, self.observer, self.workers = rows, arrivals, observer, workers
        self.blueprint, self.settings, self.task = blueprint, blueprint.settings, blueprint.task
        self.random = np.random.default_rng(self.settings.seed)
        self.kinds = [kind for kind in PARTS if kind.used_by(blueprint)]
        if not any(kind.first_share for kind in self.kinds):
            raise DeepGBMError("--without leaves no part to predict with")
        labelled = np.flatnonzero(~np.isnan(rows.labels))
        held_out = _validation_size(rows.labels[labelled], self.task, self.settings.validation_share)
        self.earlier, self.latest = labelled[:-held_out], labelled[-held_out:]
        self.split = int(self.latest[0])
        self.known = arrivals.known_before(self.split)
        self.block = max(1, min(max(self.settings.online_batch_size, len(labelled) // 4096), len(labelled) // 32))

    def run(self, entities: "EntityFeatures | None") -> Trained:
        blueprint, settings, task, rows = self.blueprint, self.settings, self.task, self.rows
        layout = Layout.fit(blueprint, rows[: self.split])
        dense = np.empty((len(rows), len(layout.features)), np.float32)
        examples = Examples(dense, task.targets(rows), task.weights(rows))
        earned = encode(layout, rows, self.arrivals, examples, self._blocks("Features", 0, self.split))
        spans = self._blocks("Validation features", self.split, len(rows))
        encode(copy.deepcopy(layout), rows, self.arrivals, examples, spans)
        training, validation = examples[_as_span(self.earlier)], examples[self.latest]

        def on_round(done: int) -> None:
            self.observer.advance("LightGBM teacher", done, settings.trees)

        forest = train_teacher(training, validation, task, settings, on_round)
        on_round(settings.trees)
        taught = _in_chunks(lambda span: forest.scores(validation.dense[span]), len(validation))
        task = self.task = blueprint.task = task.with_dispersion(taught, validation.targets, validation.weights)

        gbdt2nn = leaf_embedding = r_squared = None
        if "gbdt2nn" not in settings.without:
            gbdt2nn, leaf_embedding = self._distil(forest, training.dense)
            with torch.no_grad():
                inputs = self.workers.tensor(validation.dense)
                distilled = _in_chunks(lambda span: gbdt2nn(inputs[span]).numpy(force=True), len(validation))
            r_squared = scores.r_squared(distilled, taught)

        student = self._train_jointly(gbdt2nn, leaf_embedding, layout, examples, earned)
        latest_rows = rows[self.latest]
        embeddings, slots = layout.tables["embeddings"], layout.embedding_slots(layout.slots(latest_rows))
        learned = _in_chunks(
            lambda span: student.forward(validation.dense[span], embeddings, slots[span]).scores, len(slots)
        )
        if not np.isfinite(learned).all():
            raise DeepGBMError("joint training diverged; lower --learning-rate")

        trees = Trees(blueprint, layout, Teacher(forest, task).state())
        ready = {Trees: trees, Network: Network(blueprint, layout, student.state())}
        parts = [ready.get(kind) or self._train_part(kind, layout, trees, examples) for kind in self.kinds]
        stacker, known = (
            Stacker.start(task, np.array(list(first_weights(parts, blueprint.schema).values()))),
            len(self.known),
        )
        counts = Counts(learned=known, refitted_at=len(training), clock=known, taught_at=known)
        model = Model(blueprint, layout, trees, parts, stacker, Fallback({}), counts)
        learner = Learner(first_version(model, self._first_replay_buffer(model, examples)), stages=[ReplayBufferStage])
        predicted, awaited = self._go_live(learner, dense)
        model, replay_buffer = learner.model, learner.needed(ReplayBufferStage).buffer
        if model.has_fallback:
            kept = ReplayExamples.of(examples, rows.categories)[_as_span(np.append(self.earlier, self.latest))]
            model.fallback.install(fit_fallback(kept, layout, task, settings), model.counts.learned)

        truth = latest_rows.labels, latest_rows.weights
        report = Report(
            rows=len(training) + len(validation),
            validation_rows=len(validation),
            trees=len(forest.roots),
            groups=len(gbdt2nn.feature_index) if gbdt2nn else 0,
            teacher_scores=scores.score(task.loss, task.predictions(taught, latest_rows), *truth),
            student_scores=scores.score(task.loss, task.predictions(learned, latest_rows), *truth),
            distillation_r2=r_squared,
            model_scores=scores.score(task.loss, predicted, *truth),
            validation_positives=int(latest_rows.labels.sum()) if task.name == "binary" else None,
            assumes_prompt_labels=bool(entities) and not self.arrivals.timed,
            awaited_rows=len(awaited.get("ids", ())),
        )
        doubt_scores(model, report.model_scores, rows[_as_span(self.earlier)], latest_rows)
        profile = ReferenceProfile.of_table(blueprint.schema, layout, rows)
        recent = {} if task.classifies else inherited(LoggedPredictions(**latest_rows.state(), predictions=predicted))
        # Decayed, since the stream starts an unknown while later.
        return Trained(
            model.decayed(), entities, replay_buffer, report, awaited, profile, self.latest, predicted, recent
        )

    def _blocks(self, step: str, start: int, stop: int) -> Iterator[slice]:
        spans = blocks(stop, self.block, start)
        return self.observer.track(step, spans, len(spans))

    def _first_replay_buffer(self, model: Model, examples: Examples) -> ReplayBuffer:
        """Of the rows that `model` has learned. It also fills the fallback's sample."""
        task, forest, known = self.task, model.trees.teacher.forest, np.sort(self.known)
        buffer = replay_buffer_for(task, self.settings)
        for span in blocks(len(known), _CHUNK if task.rare_share else max(len(known), 1)):
            rows, own = self.rows[_as_span(known[span])], examples[_as_span(known[span])]
            chances = task.predictions(forest.scores(own.dense)) if task.rare_share else None
            buffer.add(ReplayExamples.of(own, rows.categories), span.stop, chances)
            if model.has_fallback:
                model.fallback.add(task, model.layout.arrays(rows), own.targets, own.weights)
        return buffer

    def _go_live(self, learner: Learner, dense: Array) -> tuple[Array, State]:
        """Run the latest rows as the stream will run, so that none is wasted. Returns the predictions of those
        that have labels, and what a learner needs of the rows that are still to get theirs."""
        rows, split, replay = self.rows, self.split, TableReplay(learner, self.block)
        coming = np.where(np.isnan(rows.labels), NOT_IN_THE_TABLE, self.arrivals.labels)
        arrivals, waiting = replace(self.arrivals, labels=coming), np.setdiff1d(np.arange(split), self.known)
        for late in (waiting[span] for span in blocks(len(waiting), _CHUNK)):
            replay.hold(learner.model.predict(rows[late], dense[late, rows.numbers.shape[1] :]), arrivals[late])
        predicted = replay.take(rows[split:], arrivals[split:], self._blocks("Latest rows", 0, len(rows) - split))
        awaited = replay.finish()
        return predicted[self.latest - split], {} if arrivals.ids is None else awaited

    def _distil(self, forest: Forest, dense: Array) -> tuple[GBDT2NN, LeafEmbedding]:
        settings, workers = self.settings, self.workers
        # A small table has little to teach, and must not take long.
        steps = min(settings.distill_steps, max(_FEWEST_STEPS, len(dense) ** 2 // 40_000))

        def batches(step: str, count: int) -> Iterator[Array]:
            return self.observer.track(
                step, (scrambled(dense, _DISTILL_BATCH, self.random) for _ in range(count)), count
            )

        groups = group_trees(forest, settings.groups, dense.shape[1], settings.group_features)
        leaf_embedding = LeafEmbedding(forest, groups, settings.leaf_embedding_size).to(workers.device)
        leaf_embedding.fit(dense, batches("Leaf embedding", max(_FEWEST_STEPS, steps // 6)), workers)
        network = GBDT2NN(dense.shape[1], len(groups), self.task.outputs, settings)
        fit_encoding(network.encoding, dense, settings.input_pieces)
        distil(network.to(workers.device), groups, leaf_embedding, batches("Distillation", steps), steps, workers)
        return network, leaf_embedding

    def _train_jointly(
        self,
        gbdt2nn: GBDT2NN | None,
        leaf_embedding: LeafEmbedding | None,
        layout: Layout,
        examples: Examples,
        earned: Array,
    ) -> Student:
        settings, outputs, workers = self.settings, self.task.outputs, self.workers
        catnn = None if "catnn" in settings.without else CatNN(earned.shape[1], outputs, settings)
        network = DeepGBM(gbdt2nn, catnn).to(workers.device)
        rows = np.zeros((len(layout.tables), outputs + settings.embedding_size), np.float32)
        rows[:, outputs:] = self.random.normal(0, _EMBEDDING_SCALE, (len(rows), settings.embedding_size))
        embeddings = workers.tensor(rows)
        joint = JointTraining(network, embeddings, leaf_embedding, self.task.loss, settings, workers)
        for epoch in range(settings.epochs if (gbdt2nn or catnn) and len(self.known) else 0):
            batches = [self.known[batch] for batch in offline_batches(len(self.known), settings, self.random)]
            for index, batch in enumerate(batches):
                slots = layout.slots(self.rows[batch])
                slots = np.where(earned[batch], slots, layout.fallback_slots(slots))
                joint.step(examples[batch], slots, epoch + index / len(batches))
                self.observer.advance(
                    "Joint training", epoch * len(batches) + index + 1, settings.epochs * len(batches)
                )
        layout.tables["embeddings"] = embedding_table(embeddings.numpy(force=True))
        return Student(self.task, network.export())

    def _train_part(self, kind: type[Part[Any]], layout: Layout, trees: Trees, examples: Examples) -> Part[Any]:
        """A part that needs no training of its own learns the table as it will learn the stream."""
        latest = (np.sort(self.known) if len(self.known) >= MIN_ROWS else self.earlier)[-_ROWS_TO_START_ON:]
        rows, own = self.rows[latest], examples[latest]
        table = TrainingBatch(rows, layout.slots(rows), own.targets, own.weights, 0)
        part = kind.start(self.blueprint, layout, trees.gains(), table)
        for span in self._blocks(f"{kind.name.capitalize()} part", 0, len(self.known)):
            rows, own = self.rows[self.known[span]], examples[self.known[span]]
            slots = layout.slots(rows)
            work = part.prepare(Encoded(rows, own.dense, slots, layout.keys(rows, slots), span.start))
            part.learn(TrainingBatch(rows, slots, own.targets, own.weights, span.start), work)
        return part


def _as_span(numbers: Array) -> slice | Array:
    """A slice where one will do, since that copies nothing."""
    return slice(0, len(numbers)) if numbers[-1] == len(numbers) - 1 else numbers


def _in_chunks(function: Callable[[slice], Array], count: int) -> Array:
    return np.concatenate([function(span) for span in blocks(count, _CHUNK)])
