import numpy as np
import polars as pl
import pytest

from deepgbm.learner.learner import Learner
from deepgbm.learner.training.replay_buffer import ReplayBuffer
from deepgbm.model import scores
from deepgbm.model.long_run import LongRunBlend
from deepgbm.model.losses import loss_for
from deepgbm.model.parts.trees import Examples
from deepgbm.model.task import Task
from deepgbm.store.models import model_of
from support import assert_same_arrays, process, rows_of, table

RECENCY = np.array([False, True])


def filled(count, step, capacity=200):
    """Both features of an event are its number."""
    history = ReplayBuffer(capacity)
    for start in range(0, count, step):
        numbers = np.arange(start, stop := min(start + step, count), dtype=np.float32)[:, None]
        history.add(Examples(numbers.repeat(2, axis=1), numbers, np.ones(len(numbers))), stop)
    return history


def test_a_young_model_keeps_every_event_as_it_was():
    examples, long_run = filled(190, 7).for_refit(RECENCY)
    np.testing.assert_array_equal(examples.dense.T, [np.arange(190)] * 2)
    assert not long_run


def test_an_old_model_keeps_the_latest_events_and_a_sample_that_moves_on():
    examples, long_run = filled(10_000, 64).for_refit(RECENCY)
    older, latest = examples.dense[:100], examples.dense[100:]
    np.testing.assert_array_equal(latest.T, [np.arange(9900, 10_000)] * 2)
    assert long_run and np.isnan(older[:, 1]).all()
    assert 9900 - 17 * 100 < older[0, 0] < 9900 - 15 * 100
    assert set(older[:, 0] % 4) == {0, 1, 2, 3}


def test_the_sample_does_not_depend_on_the_batches():
    assert_same_arrays(*(filled(3000, step).for_refit(RECENCY)[0].state() for step in (1, 3000)))


def test_a_model_without_a_teacher_keeps_no_events():
    history = filled(500, 256, capacity=0)
    history.forget(100, 500)
    assert history.state() == {} and history.for_refit(RECENCY) is None


@pytest.mark.parametrize("count", [30, 100, 130, 400])
def test_a_long_rollback_reaches_into_the_sample(count):
    history = filled(1000, 10)
    before = history.for_refit(RECENCY)[0].dense[:, 0]
    history.forget(count, 1000)
    np.testing.assert_array_equal(history.for_refit(RECENCY)[0].dense[:, 0], before[before < 1000 - count])


def test_a_served_model_forgets_a_passing_spell_that_the_live_one_follows(snapshots):
    snapshot, usual = snapshots(refit_rows=4000, refit_every=2048), table(2000, seed=3)
    learner = Learner(snapshot)
    process(learner, table(8192, seed=1))
    process(learner, table(1024, seed=2).with_columns(label=pl.col("label") * (pl.col("y") > 0)))
    model = model_of(learner.save(snapshot.header, 2, "time"))
    rows = rows_of(usual, model.schema)
    live, decayed, served = (
        scores.mean_loss(loss_for("binary"), each.predictions(rows), rows.labels)
        for each in (model, model.decayed(32_768), model.for_serving())
    )
    assert served < decayed < live


def test_the_blend_falls_when_the_long_history_no_longer_holds():
    task, random = Task("regression"), np.random.default_rng(0)
    latest, long_run = random.normal(size=(2, 256, 1))
    blend = LongRunBlend.start()
    assert blend.share == 0
    for truth, share in ((long_run, 0.5), (latest, 0.0)):
        for _ in range(100):
            blend.learn(task, latest, long_run, truth, np.ones(256))
        assert blend.share == pytest.approx(share, abs=0.02)
