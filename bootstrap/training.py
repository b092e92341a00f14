"""Offline training on rows that memory holds: features, teacher, distillation, joint training, the other parts.

The latest rows are held out for validation. Whatever can tell one id from another is first trained only on the labels
that were known before them, so that its score on them is one that it could have had live. The model then rehearses
the stream on them, and so learns them too. `examples` are the rows' dense features with their targets and weights.

The teacher is the LightGBM trees, and the student is the network: GBDT2NN, which imitates them, and CatNN. A part is
one of the model's predictors, and a margin is a score before the link. The split is the first validation row. The
layout is the feature encoder: it gives each value of a field, such as a column of ids, a slot, which is its row in the
weight tables. A label of NaN is missing. `arrivals.labels` holds the times at which labels are due, with infinity for
never.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..learner.labels.censoring import imputed
from ..learner.labels.delays import DelayModel
from ..learner.labels.open_events import open_examples, spread_among, with_imputed_labels
from ..learner.learner import Learner
from ..learner.monitoring.recent_scores import inherited
from ..learner.monitoring.reference_profile import ReferenceProfile
from ..learner.stage import Role
from ..learner.training.rare_replay_buffer import replay_buffer_for
from ..learner.training.replay_buffer import ReplayBuffer
from ..learner.training.replay_buffer_stage import ReplayBufferStage
from ..learner.training.teacher import fit_fallback, train_teacher
from ..model import scores
from ..model.arrays import Array, State, section
from ..model.blueprint import Blueprint
from ..model.data.sampling import sample_negatives
from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError
from ..model.examples import Examples, ReplayExamples
from ..model.fallback import Fallback
from ..model.features.encoder import TrainingBatch
from ..model.features.entities import entity_features_of
from ..model.features.layout import Layout
from ..model.floor import Floor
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
from ..model.parts.trees import Teacher, Trees
from ..model.settings import ModelSettings
from ..model.stacker import Stacker
from ..model.task import Task
from ..model.threads import one_blas_thread
from .arrivals import Arrivals
from .distillation import Distilled, distil, fit_encoding
from .doubts import doubt_scores
from .encoding import block_size, blocks, encode, with_entity_features
from .joint import JointTraining, first_embeddings, offline_batches
from .rehearsal import AFTER_THE_TABLE, Rehearsal
from .replay import replay
from .report import Observer, Report
from .trained import Trained, bare_version
from .workers import Workers

if TYPE_CHECKING:
    from ..model.features.entities.entity_features import EntityFeatures

MIN_ROWS = 20  # with labels, so that the default validation share holds two
_CHUNK_ROWS = 4096  # that are scored at once, to bound the working memory
_MAX_BLOCKS = 4096  # a larger table gets longer blocks, which saves time and makes its features a little staler
_ROWS_TO_START_A_PART = 16_384  # the latest, from which a part takes its scales. More cost time and memory
_RARE_ROWS_TO_VALIDATE = 100  # with fewer of a rare class, the validation scores are mostly luck
_MAX_VALIDATION_SHARE = 0.25  # of the rows, however rare the class, so that most are left to train on


def train(
    rows: Rows,
    schema: Schema,
    settings: ModelSettings,
    observer: Observer,
    workers: Workers,
    arrivals: Arrivals | None = None,
    delays: DelayModel | None = None,
) -> Trained:
    """Train on rows in time order. Without `arrivals`, each label is known before the next row.

    Rows without a label only move the entity features. Those that are yet to get one are saved to wait for it.
    """
    settings.check_task(schema.task)
    if not schema.keys:
        rows = rows.replace(times=None)
    if arrivals is None:
        arrivals = Arrivals.prompt(rows.labels)
    labelled = ~np.isnan(rows.labels)
    used = np.isfinite(arrivals.labels)  # the rows that have a label or await one

    bounded = Task(schema.task)
    if schema.weight and settings.preset != "paper" and labelled.any():
        bounded = bounded.with_weight_bound(rows.weights[labelled])
        rows = rows.replace(weights=np.minimum(rows.weights, bounded.heaviest_weight or np.inf))

    sample = rows[labelled]
    sampled_weights = rows.weights.copy()
    if settings.negative_rate < 1:
        sample, kept = sample_negatives(sample, settings.negative_rate, 0)
        used[labelled] = kept
        sampled_weights[used & labelled] = sample.weights
    if len(sample) < MIN_ROWS:
        raise DeepGBMError(f"there are {len(sample)} labelled rows to train on, and a model needs {MIN_ROWS}")

    task = replace(Task.fit(schema, sample), usual_weight=bounded.usual_weight, heaviest_weight=bounded.heaviest_weight)
    del sample  # to free its memory
    if settings.preset != "paper":
        task = task.with_rarity(rows.labels[labelled])

    # Entity features count every row, so they come before the sampling takes effect.
    arrivals = arrivals.with_labels_only_for(labelled)
    entities = entity_features_of(schema, {})
    if entities:
        steps = replay(arrivals, blocks(len(rows), block_size(len(rows), settings.online_batch_size)))
        rows = with_entity_features(entities, rows, task, observer.track_all("Entity features", steps))
    rows = rows.replace(weights=sampled_weights)
    if not used.all():
        rows = rows[used]
        arrivals = arrivals[used]

    with torch.random.fork_rng(devices=[]), one_blas_thread():
        torch.manual_seed(settings.seed)
        trained = _Training(rows, arrivals, Blueprint(schema, settings, task), observer, workers).run(entities, delays)
    return replace(trained, held_out=np.flatnonzero(used)[trained.held_out])


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Run torch on one thread. Such small products gain nothing from more, and one gives the same on any cores.

    It limits OpenMP as a whole, so LightGBM's fits must stay outside it.
    """
    threads_before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads_before)


def _validation_size(labels: Array, task: Task, share: float) -> int:
    """How many of the latest rows to hold out: their `share`, or more until they hold enough of a rare class."""
    size = max(1, round(len(labels) * share))
    if not task.rare_share:
        return size
    rare_from_the_end = task.is_rare(labels)[::-1].cumsum()
    enough = int(rare_from_the_end.searchsorted(_RARE_ROWS_TO_VALIDATE)) + 1
    return max(size, min(enough, round(len(labels) * _MAX_VALIDATION_SHARE)))


class _Training:
    """The steps of one training, which `run` takes in order."""

    def __init__(
        self, rows: Rows, arrivals: Arrivals, blueprint: Blueprint, observer: Observer, workers: Workers
    ) -> None:
        """Settle which parts to train, and which rows to hold out."""
        self.rows = rows
        self.arrivals = arrivals
        self.observer = observer
        self.workers = workers
        self.blueprint = blueprint
        self.settings = blueprint.settings
        self.random = np.random.default_rng(self.settings.seed)
        self.part_kinds = [kind for kind in PARTS if kind.used_by(blueprint)]
        if not any(kind.first_share for kind in self.part_kinds):
            raise DeepGBMError("--without leaves no part to predict with")

        # These hold the numbers of labelled rows.
        self.labelled = np.flatnonzero(~np.isnan(rows.labels))
        validation_size = _validation_size(rows.labels[self.labelled], self.task, self.settings.validation_share)
        self.training = self.labelled[:-validation_size]
        self.validation = self.labelled[-validation_size:]
        self.split = int(self.validation[0])
        self.known_at_split = arrivals.known_before(self.split)  # in the order in which their labels came

        wanted_block = max(self.settings.online_batch_size, len(self.labelled) // _MAX_BLOCKS)
        self.block = block_size(len(self.labelled), wanted_block)

    @property
    def task(self) -> Task:
        return self.blueprint.task

    def run(self, entities: "EntityFeatures | None", delays: DelayModel | None) -> Trained:
        """Train the whole model, and score it on the validation rows. `entities` are only passed on to the result."""
        layout = Layout.fit(self.blueprint, self.rows[: self.split])
        examples, has_embedding = self._encode(layout)
        training = examples[_as_slice(self.training)]
        validation = examples[self.validation]
        validation_rows = self.rows[self.validation]

        forest = self._train_teacher(training, validation)
        teacher_margins = _in_chunks(lambda span: forest.scores(validation.dense[span]), len(validation))
        self.blueprint.task = self.task.with_dispersion(teacher_margins, validation.targets, validation.weights)

        distilled = None
        distillation_r2 = None
        if "gbdt2nn" not in self.settings.without:
            distilled = self._distil(forest, training.dense)
            imitation = self._gbdt2nn_margins(distilled.network, validation.dense)
            distillation_r2 = scores.r_squared(imitation, teacher_margins)

        student = self._train_jointly(distilled, layout, examples, has_embedding)
        student_margins = _student_margins(student, layout, validation_rows, validation.dense)
        if not np.isfinite(student_margins).all():
            raise DeepGBMError("joint training diverged; lower --learning-rate")

        model = self._assemble(layout, forest, student, examples)
        replay_examples = ReplayExamples.of(examples, self.rows.categories)
        if model.has_fallback:  # on the teacher's rows for now, so that the rehearsal weighs the two fairly
            trees = fit_fallback(replay_examples[_as_slice(self.training)], layout, self.task, self.settings)
            model.fallback.install(trees, len(self.training))
            model.weigh_predictors()
        learner = Learner(bare_version(model, self._first_replay_buffer(model, examples)), role=Role.BOOTSTRAP_HEAD)
        predictions, awaited = self._rehearse(learner, examples.dense)
        model = learner.model
        if model.has_fallback:
            self._finish_fallback(model, replay_examples[_as_slice(self.labelled)], awaited, delays)

        def scored(predicted: Array) -> dict[str, float]:
            return scores.score(self.task.loss, predicted, validation_rows.labels, validation_rows.weights)

        report = Report(
            rows=len(self.labelled),
            validation_rows=len(validation),
            trees=len(forest.roots),
            groups=len(distilled.network.feature_index) if distilled else 0,
            teacher_scores=scored(self.task.predictions(teacher_margins, validation_rows)),
            student_scores=scored(self.task.predictions(student_margins, validation_rows)),
            distillation_r2=distillation_r2,
            model_scores=scored(predictions),
            validation_positives=int(validation_rows.labels.sum()) if self.task.name == "binary" else None,
            assumes_prompt_labels=bool(entities) and not self.arrivals.timed,
            awaited_rows=len(awaited.get("ids", ())),
        )
        doubt_scores(model, report.model_scores, self.rows[_as_slice(self.training)], validation_rows)
        recent = {}
        if not self.task.classifies:
            recent = inherited(LoggedPredictions(**validation_rows.state(), predictions=predictions))
        return Trained(
            model=model.decayed(),  # since the stream starts an unknown while later
            entities=entities,
            replay_buffer=learner.needed(ReplayBufferStage).buffer,
            report=report,
            awaited=awaited,
            profile=ReferenceProfile.of_table(self.blueprint.schema, layout, self.rows),
            held_out=self.validation,
            held_out_predictions=predictions,
            recent=recent,
        )

    def _finish_fallback(
        self, model: Model, labelled: ReplayExamples, awaited: State, delays: DelayModel | None
    ) -> None:
        """Fit the fallback on all the `labelled` rows, and on a regression's `awaited` ones with expected labels."""
        if awaited and delays and not self.task.classifies:
            ages = self.arrivals.events[-1] - awaited["times"]
            events = LoggedPredictions(**section(awaited, "events"))
            if open_events := with_imputed_labels(model, events, imputed(delays, len(labelled), ages)):
                labelled = spread_among(labelled, open_examples(model, open_events))
        rounds = model.fallback.trees.rounds if model.fallback.trees else None
        trees = fit_fallback(labelled, model.layout, self.task, self.settings, rounds)
        model.fallback.install(trees, model.counts.learned)
        model.weigh_predictors()

    def _encode(self, layout: Layout) -> tuple[Examples, Array]:
        """Compute every row's features. `layout` is left with the labels that were known at the split.

        Also returns bool [rows before the split, fields]: which values had an embedding of their own on arrival.
        """
        rows = self.rows
        dense = np.empty((len(rows), len(layout.features)), np.float32)
        examples = Examples(dense, self.task.targets(rows), self.task.weights(rows))
        split_time = self.arrivals.events[self.split]

        steps = replay(self.arrivals, blocks(self.split, self.block), until=split_time)
        has_embedding = encode(layout, rows, examples, self.observer.track_all("Features", steps))

        steps = replay(self.arrivals, blocks(len(rows), self.block, self.split), since=split_time)
        tracked = self.observer.track_all("Validation features", steps)
        encode(copy.deepcopy(layout), rows, examples, tracked, learned=len(self.known_at_split))
        return examples, has_embedding

    def _train_teacher(self, training: Examples, validation: Examples) -> Forest:
        """Fit the LightGBM trees, and show the progress."""

        def show_rounds(done: int) -> None:
            self.observer.advance("LightGBM teacher", done, self.settings.trees)

        forest = train_teacher(training, validation, self.task, self.settings, show_rounds)
        show_rounds(self.settings.trees)  # it may have stopped early
        return forest

    @_one_torch_thread()
    def _distil(self, forest: Forest, dense: Array) -> Distilled:
        return distil(forest, dense, self.task.outputs, self.settings, self.random, self.observer, self.workers)

    @_one_torch_thread()
    def _gbdt2nn_margins(self, network: GBDT2NN, dense: Array) -> Array:
        """[n, outputs]: the network's scores before the link."""
        with torch.no_grad():
            inputs = self.workers.tensor(dense)
            return _in_chunks(lambda span: network(inputs[span]).numpy(force=True), len(dense))

    @_one_torch_thread()
    def _train_jointly(
        self, distilled: Distilled | None, layout: Layout, examples: Examples, has_embedding: Array
    ) -> Student:
        """Train GBDT2NN and CatNN together on the labels known at the split. The embeddings go into `layout`.

        A value that had no embedding yet when its row arrived, by `has_embedding`, gets its field's shared one.
        """
        settings = self.settings
        outputs = self.task.outputs
        known = self.known_at_split
        catnn = None
        if "catnn" not in settings.without:
            catnn = CatNN(len(layout.fields), len(layout.features), outputs, settings)
            if catnn.encoding:
                fit_encoding(catnn.encoding, examples.dense[: self.split], pieces=0)
        network = DeepGBM(distilled.network if distilled else None, catnn).to(self.workers.device)
        embeddings = self.workers.tensor(first_embeddings(len(layout.tables), outputs, settings, self.random))
        leaf_embedding = distilled.leaf_embedding if distilled else None
        joint = JointTraining(network, embeddings, leaf_embedding, self.task.loss, settings, self.workers)

        epochs = settings.epochs if (distilled or catnn) and len(known) else 0
        for epoch in range(epochs):
            batches = offline_batches(len(known), settings, self.random)
            for index, places in enumerate(batches):
                batch = known[places]
                slots = layout.slots(self.rows[batch])
                slots = np.where(has_embedding[batch], slots, layout.fallback_slots(slots))
                joint.step(examples[batch], slots, passes_done=epoch + index / len(batches))
                self.observer.advance("Joint training", epoch * len(batches) + index + 1, epochs * len(batches))
        layout.tables["embeddings"] = embedding_table(embeddings.numpy(force=True))
        return Student(self.task, network.export())

    def _assemble(self, layout: Layout, forest: Forest, student: Student, examples: Examples) -> Model:
        """The model as of the split: the teacher, the student, and the other parts, which are trained here."""
        trees = Trees(self.blueprint, layout, Teacher(forest, self.task).state())
        trained_already = {Trees: trees, Network: Network(self.blueprint, layout, student.state())}
        parts = [
            trained_already.get(kind) or self._train_part(kind, layout, trees, examples) for kind in self.part_kinds
        ]
        weights = first_weights(parts, self.blueprint.schema)
        stacker = Stacker.start(self.task, np.array(list(weights.values())))
        learned = len(self.known_at_split)
        counts = Counts(learned=learned, refitted_at=len(self.training), clock=learned, taught_at=learned)
        return Model(self.blueprint, layout, trees, parts, stacker, Fallback({}), Floor({}), counts)

    def _train_part(self, kind: type[Part[Any]], layout: Layout, trees: Trees, examples: Examples) -> Part[Any]:
        """Start a part that has no offline training, and let it learn the known labels as it will learn the stream."""
        known = self.known_at_split
        sample = np.sort(known) if len(known) >= MIN_ROWS else self.training
        sample = sample[-_ROWS_TO_START_A_PART:]
        rows = self.rows[sample]
        table = TrainingBatch(rows, layout.slots(rows), examples.targets[sample], examples.weights[sample], 0)
        part = kind.start(self.blueprint, layout, trees.gains(), table)

        for span in self.observer.track_all(f"{kind.name.capitalize()} part", blocks(len(known), self.block)):
            rows = self.rows[known[span]]
            batch = examples[known[span]]
            slots = layout.slots(rows)
            clock = span.start
            work = part.prepare(Encoded(rows, batch.dense, slots, layout.keys(rows, slots), clock))
            part.learn(TrainingBatch(rows, slots, batch.targets, batch.weights, clock), work)
        return part

    def _first_replay_buffer(self, model: Model, examples: Examples) -> ReplayBuffer:
        """Fill a replay buffer, and the sample of the model's fallback, with the rows that `model` has learned."""
        task = self.task
        known = np.sort(self.known_at_split)
        buffer = replay_buffer_for(task, self.settings)
        # With a rare class the buffer samples by the teacher's predictions, which are made in chunks.
        size = _CHUNK_ROWS if task.rare_share else max(len(known), 1)
        for span in blocks(len(known), size):
            chosen = _as_slice(known[span])
            rows = self.rows[chosen]
            batch = examples[chosen]
            chances = task.predictions(model.trees.teacher.forest.scores(batch.dense)) if task.rare_share else None
            buffer.add(ReplayExamples.of(batch, rows.categories), span.stop, chances)
            if model.has_fallback:
                model.fallback.add(task, model.layout.arrays(rows), batch.targets, batch.weights)
        return buffer

    def _rehearse(self, learner: Learner, dense: Array) -> tuple[Array, State]:
        """Let `learner` take the rows from the split on as a stream, and learn every label that it still lacks.

        Returns the predictions of the validation rows, and the rows that must wait for their labels on the stream.
        """
        rows = self.rows
        split = self.split
        arrivals = replace(self.arrivals, labels=np.where(np.isnan(rows.labels), AFTER_THE_TABLE, self.arrivals.labels))
        rehearsal = Rehearsal.of_learner(learner, self.block)

        waiting = np.setdiff1d(np.arange(split), self.known_at_split)
        for span in blocks(len(waiting), _CHUNK_ROWS):
            chosen = waiting[span]
            derived_on_arrival = dense[chosen, rows.numbers.shape[1] :]
            logged = learner.model.predict(rows[chosen], derived_on_arrival)
            if logged.forecasts is not None:  # the trees know these labels, so the floor must not judge by them
                logged.forecasts[~np.isnan(logged.labels)] = np.nan
            rehearsal.hold(logged, arrivals[chosen])

        track = functools.partial(self.observer.track_all, "Latest rows")
        predictions = rehearsal.take(rows[split:], arrivals[split:], track)
        awaited = rehearsal.finish()
        if arrivals.ids is None:  # no label could find them
            awaited = {}
        return predictions[self.validation - split], awaited


def _student_margins(student: Student, layout: Layout, rows: Rows, dense: Array) -> Array:
    """[n, outputs]: the student's scores before the link, for `rows` with the features `dense`."""
    embeddings = layout.tables["embeddings"]
    slots = layout.embedding_slots(layout.slots(rows))
    return _in_chunks(lambda span: student.forward(dense[span], embeddings, slots[span]).scores, len(rows))


def _as_slice(numbers: Array) -> slice | Array:
    """An index for these ascending row numbers. If they are 0, 1, 2 and so on, it is a slice, which copies nothing."""
    return slice(0, len(numbers)) if numbers[-1] == len(numbers) - 1 else numbers


def _in_chunks(function: Callable[[slice], Array], count: int) -> Array:
    """Apply `function` to `count` rows, a slice at a time to bound its memory, and join the results."""
    return np.concatenate([function(span) for span in blocks(count, _CHUNK_ROWS)])
