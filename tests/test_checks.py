"""What every part, loss and stage must do. One that is added to its list is checked with no further test."""

import functools

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.learner import Learner
from deepgbm.learner.settings import PolicySettings
from deepgbm.learner.sources import Sources
from deepgbm.learner.stage import Arrival, Review, Stage
from deepgbm.learner.stages import STAGES
from deepgbm.learner.training.replay_buffer_stage import ReplayBufferStage
from deepgbm.model.losses import LOSSES, loss_for
from deepgbm.model.parts import PARTS
from deepgbm.model.settings import OnlineSettings
from deepgbm.store.models import model_of
from deepgbm.store.segments import applied
from support import assert_same_arrays, posts, process, rows_of, stored, table, trained

BATCH = 64
SWITCHES = {switch for part in PARTS for switch in part.switches}


def events(count, case, seed, labels_seed=None):
    """With a column for every part and stage to work on."""
    frame = posts(count, case.task, seed).with_columns(
        city=table(count, seed=seed)["city"],
        shop=pl.int_range(count) % 5,
        weight=1.0 + pl.int_range(count) % 2,
        at=1_700_000_000 + 60 * (1000 * seed + pl.int_range(count)),
    )
    frame = frame.with_columns(pl.col("label").clip(0).round()) if case.loss and case.loss.log_link else frame
    return frame if labels_seed is None else frame.with_columns(pl.col("label").shuffle(labels_seed))


@functools.cache
def first_version(task, loss, without, related):
    columns = {"time": "at", "entity": ["city"], "weight": "weight", "categorical": ["shop"]}
    by_task = {"binary": {"negative_rate": 0.5}, "regression": {"loss": loss}}.get(task, {})
    by_task |= {} if task == "multiclass" else {"candidate": ["shop"]}
    case = Case(task, loss_for(task, loss))
    frame = events(400, case, 0)
    if related:  # with rows for the later events too
        hints = pl.concat(events(400, case, seed) for seed in range(3))
        columns["related"] = {"hints": hints.select("id", at=pl.col("at") - 1, hint="label")}
    return trained(frame, without=without, token_megabytes=1, **columns | by_task).first_version()


class Case:
    def __init__(self, task="binary", loss=None, without=(), stages=STAGES):
        self.task, self.loss, self.stages = task, loss, stages
        related = [kind.name for kind in stages] == ["related", ReplayBufferStage.name]
        loss_name = (loss or loss_for(task)).name
        self._first = functools.partial(first_version, task, loss_name, tuple(sorted(without)), related)

    def learner(self, version=None, more_stages=()):
        first, levels = self._first(), [0.2, 0.8] * (self.task == "regression")
        return Learner(
            version or first,
            changes=OnlineSettings(online_batch_size=BATCH, refit_every=4 * BATCH),
            pinned=model_of(first) if [kind.name for kind in self.stages] == ["pin", ReplayBufferStage.name] else None,
            policy=PolicySettings(alert_rate=None if self.task == "multiclass" else 0.1, quantiles=levels),
            stages=[*more_stages, *self.stages],
        )

    def save(self, learner):
        return learner.save(self._first().header, 2, "time")


CASES = {
    **{f"part {part.name}": Case(without=SWITCHES - {*part.switches, "teacher"}) for part in PARTS},
    **{f"loss {loss.name}, {task}": Case(task, loss) for loss in LOSSES for task in loss.tasks},
    **{
        f"stage {stage.name}, {task}": Case(task, stages=list(dict.fromkeys([stage, ReplayBufferStage])))
        for stage in STAGES
        for task in ("binary", "regression")
    },
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def test_every_part_and_stage_is_at_work_in_some_case():
    learners = [case.learner() for case in CASES.values()]
    assert {type(part) for learner in learners for part in learner.model.places} == set(PARTS)
    assert all(any(learner.stage(kind) for learner in learners) for kind in STAGES)


def test_it_saves_and_restores(case):
    steady, first, second = case.learner(), events(300, case, 1), events(300, case, 2)
    process(steady, first)
    restarted = case.learner(stored(case.save(steady)))
    np.testing.assert_allclose(process(restarted, second), process(steady, second), rtol=1e-4, atol=1e-5)
    assert restarted.progress == steady.progress


def test_it_follows_deltas(case):
    learner = case.learner()
    arrays = applied({}, learner.changes())
    for seed in (1, 2):
        process(learner, events(200, case, seed))
        arrays = applied(arrays, changes := learner.changes())
    assert_same_arrays({name: arrays[name] for name in changes}, case.save(learner).arrays)


def test_it_reads_no_label_early(case):
    frames = events(100, case, 1), events(100, case, 1, labels_seed=1)
    changed = int(np.argmax((frames[0]["label"] != frames[1]["label"]).to_numpy()[70:])) + 70
    one, other = (process(case.learner(), pl.concat([frames[0][:changed], frame[changed:]])) for frame in frames)
    np.testing.assert_array_equal(one[: changed + 1], other[: changed + 1])
    learners = case.learner(), case.learner()
    one, other = (a.predict(rows_of(b, a.model.schema)).predictions for a, b in zip(learners, frames, strict=True))
    np.testing.assert_array_equal(one, other)


def learn_late(learner, rows):
    nowhere = np.full(BATCH, -1)
    for start in range(0, len(rows), BATCH):
        learner.absorb(learner.predict(rows[start : start + BATCH]).logged, Sources(nowhere, nowhere))


class Undo(Stage):
    """Has the second and third mini-batches taken back."""

    name, reviews = "undo", 0

    def review(self, batch):
        self.reviews += 1
        if self.reviews == 2:
            self.kept = self.context.model.copy()
        return Review(batch, good=self.reviews == 2, roll_back_to=self.kept if self.reviews == 4 else None)


def test_a_rollback_leaves_nothing_of_the_labels_that_it_takes_back(case):
    def after(labels_seed):
        learner = case.learner(more_stages=[Undo])
        for seed, count, shuffled in ((1, BATCH, None), (2, 2 * BATCH, labels_seed)):
            frame = rows_of(events(count, case, seed, shuffled), learner.model.schema)
            learn_late(learner, frame)
        # The mini-batch that brings the rollback has no weight, as its own features came from the undone labels.
        learn_late(learner, rows_of(events(BATCH, case, 3).with_columns(weight=0.0), learner.model.schema))
        assert learner.progress.rollbacks == 1
        return learner.predict(rows_of(events(50, case, 4), learner.model.schema), Arrival.QUESTION).predictions

    np.testing.assert_allclose(after(None), after(1), atol=1e-3)
