import numpy as np
import polars as pl
import pytest

from deepgbm.learner.learner import Learner
from deepgbm.learner.training.replay_buffer import ReplayBuffer
from deepgbm.model import scores
from deepgbm.model.examples import ReplayExamples
from deepgbm.model.losses import loss_for
from deepgbm.model.settings import OnlineSettings
from deepgbm.store.models import model_of
from support import assert_same_arrays, process, rows_of, table


def filled(count, step, capacity=200):
    """Both features of an event are its number."""
    buffer = ReplayBuffer(capacity)
    for start in range(0, count, step):
        numbers = np.arange(start, stop := min(start + step, count), dtype=np.float32)[:, None]
        buffer.add(
            ReplayExamples(numbers.repeat(2, axis=1), numbers, np.ones(len(numbers)), numbers.astype(np.uint32)), stop
        )
    return buffer


def test_a_young_model_keeps_every_event_as_it_was():
    examples = filled(190, 7).for_refit()
    np.testing.assert_array_equal(examples.dense.T, [np.arange(190)] * 2)


def test_an_old_model_keeps_the_latest_events_and_a_sample_that_moves_on():
    examples = filled(10_000, 64).for_refit()
    older, latest = examples.dense[:100], examples.dense[100:]
    np.testing.assert_array_equal(latest.T, [np.arange(9900, 10_000)] * 2)
    assert 9900 - 17 * 100 < older[0, 0] < 9900 - 15 * 100
    assert set(older[:, 0] % 4) == {0, 1, 2, 3}


def test_replay_draws_from_both_halves_and_never_an_event_that_was_taken_back():
    buffer = filled(1000, 64)
    buffer.forget(30, 1000)
    drawn = buffer.sample(5000, np.random.default_rng(0)).dense[:, 0]
    assert set(drawn) == set(buffer.for_refit().dense[:, 0]) and drawn.max() == 969


def test_the_sample_does_not_depend_on_the_batches():
    assert_same_arrays(*(filled(3000, step).for_refit().state() for step in (1, 3000)))


def test_a_model_without_a_teacher_keeps_no_events():
    buffer = filled(500, 256, capacity=0)
    buffer.forget(100, 500)
    assert buffer.state() == {} and buffer.for_refit() is None


@pytest.mark.parametrize("count", [30, 100, 130, 400])
def test_a_long_rollback_reaches_into_the_sample(count):
    buffer = filled(1000, 10)
    before = buffer.for_refit().dense[:, 0]
    buffer.forget(count, 1000)
    np.testing.assert_array_equal(buffer.for_refit().dense[:, 0], before[before < 1000 - count])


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
    assert served <= decayed < live


def test_a_served_model_follows_a_change_that_has_lasted(snapshots):
    def changed(count, seed):
        return table(count, seed=seed).with_columns(label=pl.col("label") * (pl.col("y") > 0))

    learner = Learner(snapshot := snapshots(), changes=OnlineSettings(refit_every=0))
    process(learner, table(20_000, seed=1))
    process(learner, changed(20_000, 2))
    model = model_of(learner.save(snapshot.header, 2, "time"))
    rows = rows_of(changed(2000, 3), model.schema)
    live, served = (variant.predictions(rows).mean() for variant in (model, model.for_serving()))
    assert served == pytest.approx(live, abs=0.025)
