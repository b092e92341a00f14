"""Each label counts for the very next event, and for nothing before it."""

import itertools

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.report import Observer
from deepgbm.learner.learner import Learner
from deepgbm.model import scores
from deepgbm.model.correction.correction import _event_weights
from deepgbm.model.settings import OnlineSettings
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.run import LEARNER, backtest
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.records.router import InputSettings
from deepgbm.store.directory import VersionStore
from support import QUICK, answers, encoded, event, joining, label, process, rows_of, stored, table, trained

TASKS = "binary", "regression", "multiclass"
BASE = OnlineSettings(correction=False)


def spells(count, task="binary", seed=1):
    """What the label follows is off from `x` by an amount that no column shows, and that changes every 20 events."""
    hidden = np.random.default_rng(seed).normal(0, 1.5, count // 20 + 1).repeat(20)[:count]
    return table(count, task, seed).with_columns(pl.col("x") - hidden)


def loss(learner, predictions, frame):
    return scores.mean_loss(learner.model.task.loss, predictions, rows_of(frame, learner.model.schema).labels)


def backtested(frame, **settings):
    settings = {"label": "label", "id": "id"} | QUICK | settings
    result = backtest(Replay.read(frame, settings, Observer()), settings, Observer())
    return result.predictions[LEARNER], result.replay.score(result.predictions[LEARNER])["log_loss"]


@pytest.mark.parametrize("task", TASKS)
class TestEveryTask:
    @pytest.mark.integration
    def test_it_follows_short_spells_and_costs_nothing_without_them(self, snapshots, task):
        ratios = []
        for stream in (spells(4000, task), table(4000, task, seed=1)):
            learners = Learner(snapshots(task)), Learner(snapshots(task), changes=BASE)
            corrected, slow = (loss(learner, process(learner, stream), stream) for learner in learners)
            ratios.append(corrected / slow)
        assert ratios[0] < 0.95 and ratios[1] < 1.005

    def test_a_label_moves_the_next_prediction_and_not_its_own(self, snapshots, task):
        stream = spells(1000, task)
        other = stream["label"].filter(stream["label"] != stream["label"][900])[0]
        altered = stream.with_columns(stream["label"].clone().scatter(900, other))
        before, after = (process(Learner(snapshots(task)), frame) for frame in (stream, altered))
        assert (before != after).any(axis=1).argmax() == 901

    def test_the_cuts_between_fetches_change_nothing(self, snapshots, task):
        stream = spells(1000, task).with_columns(label=pl.when(pl.col("y") < 1).then("label"))
        learner, cuts = Learner(snapshots(task)), itertools.pairwise([0, 1, 2, 100, 299, 300, 777, 1000])
        pieces = [process(learner, stream[start:stop]) for start, stop in cuts]
        np.testing.assert_allclose(np.vstack(pieces), process(Learner(snapshots(task)), stream), rtol=1e-3, atol=1e-4)


def test_when_labels_stop_their_news_fades(snapshot):
    stream, learners = spells(2048), (Learner(snapshot), Learner(snapshot))
    for learner, last in zip(learners, (0, 1), strict=True):
        process(learner, pl.concat([stream, table(20).with_columns(label=pl.lit(last, pl.Int64))]))
    gaps = np.subtract(*(process(learner, table(3000, seed=2).drop("label")) for learner in learners[::-1]))
    assert gaps[:5].mean() > 0.2 and np.abs(gaps[-500:]).mean() < 0.05


@pytest.mark.slow
def test_late_labels_get_only_the_trust_that_they_earn():
    frame = spells(6000).with_columns(at=pl.int_range(6000))
    ratios = []
    for delay in (1, 300):
        late = frame.with_columns(known=pl.col("at") + delay)
        settings = {"event_time": "at", "label_time": "known", "block": 1 if delay == 1 else 16}
        ratios.append(backtested(late, **settings)[1] / backtested(late, **settings, correction=False)[1])
    assert ratios[0] < 0.95 and ratios[1] < 1.005


def test_events_wait_and_are_learned_whether_or_not_they_were_corrected(snapshot):
    session = LearningSession(snapshot, LearningOptions(changes=BASE, inputs=InputSettings("labels")))
    session.take([event("a", 0), event("b", 0), label("a", 1)], 9)
    version = stored(session.save(snapshot.header, 2, "time"))
    session = LearningSession(
        version, LearningOptions(changes=OnlineSettings(correction=True), inputs=InputSettings("labels"))
    )
    session.take([event("c", 2), label("b", 3), label("c", 3)], 9)
    session = joining(stored(session.save(snapshot.header, 3, "time")))
    session.flush()
    assert session.outcomes["learned"] == 3 and np.isfinite(session.vitals().recent.predictions).all()


def test_a_backtest_with_blocks_of_one_gives_what_run_publishes(pipeline, broker, tmp_path):
    frame, topics = spells(2500), pipeline()
    VersionStore(tmp_path).write(trained(frame[:500], refit_every=0, replay=0).first_version())
    broker.send(topics.events, encoded(frame[500:]))
    topics.finish(topics.start("run", tmp_path, "--batch-wait", 600))
    published = [answer["prediction"] for answer in answers(broker, topics.predictions)]
    np.testing.assert_allclose(published, backtested(frame, block=1, refit_every=0, replay=0)[0][:, 0], atol=1e-3)


def test_a_sampled_streams_events_weigh_one_in_the_correction():
    rare = table(6000).with_columns(label=(pl.col("x") > 2).cast(int))
    model = trained(rare, negative_rate=0.05).model
    assert model.task.mean_weight > 10
    assert _event_weights(model, rows_of(rare[:2], model.schema), np.ones(2)).tolist() == [1, 1]
