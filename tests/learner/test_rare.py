"""One positive in a thousand."""

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.learner import Learner
from deepgbm.learner.training.rare_replay_buffer import replay_buffer_for
from deepgbm.learner.training.replay_buffer import ReplayBuffer
from deepgbm.learner.training.teacher import refit_teacher
from deepgbm.model.examples import Examples, ReplayExamples
from deepgbm.model.losses import loss_for
from deepgbm.model.scores import mean_loss
from deepgbm.model.settings import ModelSettings
from deepgbm.model.task import Task
from support import process, trained

TASK = Task("binary", rare_share=0.001)


def rare(count, seed):
    """Also the true chances."""
    random = np.random.default_rng(seed)
    x, y = random.normal(size=(2, count))
    chances = 1 / (1 + np.exp(8.9 - 2 * x))
    return pl.DataFrame({"x": x, "y": y, "label": (random.random(count) < chances).astype(int)}), chances


def filled(history, count=300_000):
    frame, chances = rare(count, 0)
    dense, targets = (frame.select(names).to_numpy().astype(np.float32) for names in (["x", "y"], "label"))
    examples = Examples(dense, targets, np.ones(count))
    for start in range(0, count, 5000):
        history.add(
            ReplayExamples.of(examples[start : start + 5000], np.zeros((len(examples[start : start + 5000]), 0))),
            start + 5000,
            chances[start : start + 5000, None],
        )
    return history, frame


@pytest.fixture(scope="module")
def bootstrapped():
    return trained(rare(60_000, 1)[0], id=None, trees=100)


def test_a_refit_keeps_the_rare_class_and_stays_calibrated():
    settings, test = ModelSettings(refit_rows=8192), rare(200_000, 2)[0]
    predicted, positives = [], []
    for history in (replay_buffer_for(TASK, settings), ReplayBuffer(8192)):
        seen, examples = filled(history)[1], history.for_refit()
        positives.append(examples.targets.sum())
        forest = refit_teacher(examples, TASK, settings)
        predicted.append(TASK.predictions(forest.scores(test.select("x", "y").to_numpy(order="c").astype("f4"))))
    sampled, plain = (mean_loss(loss_for("binary"), chances, test["label"].to_numpy()) for chances in predicted)
    assert positives[0] > 10 * positives[1] and sampled < plain
    assert predicted[0].mean() == pytest.approx(seen["label"].mean(), rel=0.15)


def test_a_rollback_takes_the_same_events_out_of_the_sample_after_a_restart():
    history, frame = filled(replay_buffer_for(TASK, ModelSettings()), 60_000)
    restored = replay_buffer_for(TASK, ModelSettings(), history.state())
    restored.forget(20_000, 60_000)
    assert restored.for_refit().targets.sum() == frame["label"][:40_000].sum()


def test_early_stopping_is_not_left_to_a_handful_of_positives(bootstrapped):
    report = bootstrapped.report
    assert report.validation_rows == 15_000 and report.validation_positives < 20
    assert report.trees == 40


@pytest.mark.integration
def test_the_guard_promotes_through_chance_clusters_and_undoes_a_flood(bootstrapped):
    learner, passing = Learner(bootstrapped.first_version()), []
    for seed in range(10, 50):
        process(learner, rare(4096, seed)[0])
        passing.append(learner.promotable)
    assert np.mean(passing) > 0.85 and not learner.progress.rollbacks
    process(learner, rare(3072, 3)[0].with_columns(label=1))
    assert not learner.promotable
    process(learner, rare(2048, 4)[0])
    assert learner.progress.rollbacks == 1 and learner.promotable
    after, chances = rare(20_000, 5)
    assert process(learner, after).mean() == pytest.approx(chances.mean(), rel=0.5)
