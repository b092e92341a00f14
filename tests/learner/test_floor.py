"""The floor: a mixture of whole predictors, weighed by their loss."""

import itertools

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap import bootstrap
from deepgbm.learner.learner import Learner
from deepgbm.learner.monitoring.status import status_of
from deepgbm.learner.policy.reasons import Explainer
from deepgbm.model import scores
from deepgbm.model.data.schema import Rows
from deepgbm.model.floor import INIT_SCORE, LIGHTGBM, MODEL, Floor
from deepgbm.model.losses import loss_for
from deepgbm.model.settings import OnlineSettings
from deepgbm.model.task import Task
from deepgbm.online.session import Session
from deepgbm.store.directory import VersionStore
from deepgbm.store.models import model_of
from support import QUICK, process, rows_of, stored, table, trained

ALL = np.ones(3, bool)


def log_loss(predictions, frame):
    return scores.mean_loss(loss_for("binary"), np.reshape(predictions, (-1, 1)), frame["label"].to_numpy())


def taught(floor, chances, labels, may_rest=False):
    """Teach `floor` the predictors' `chances` [n, 3], in mini-batches."""
    for span in np.array_split(np.arange(len(labels)), len(labels) // 200):
        empty = np.zeros((len(span), 0))
        rows = Rows(numbers=empty, categories=empty, labels=labels[span])
        floor.learn(Task("binary"), rows, chances[span, :, None], labels[span, None], np.ones(len(span)))
        floor.weigh(Task("binary"), ALL, may_rest)
    return floor


def noisy_chances(seed, noises, count=6000):
    random = np.random.default_rng(seed)
    margins = random.normal(0, 1.5, count)
    labels = (random.random(count) < 1 / (1 + np.exp(-margins))).astype(float)
    return 1 / (1 + np.exp(-(margins[:, None] + random.normal(size=(count, 3)) * noises))), labels


@pytest.mark.parametrize("noises", [(0, 2, 3), (3, 0, 1), (2, 2, 0), (1, 1, 1), (0.5, 1, 6)])
def test_the_weights_are_nearly_the_best_of_all_mixtures(noises):
    floor = taught(Floor({}), *noisy_chances(0, noises))
    chances, labels = noisy_chances(1, noises)
    frame = pl.DataFrame({"label": labels})
    grid = [np.array([a, b, 10 - a - b]) / 10 for a, b in itertools.product(range(11), repeat=2) if a + b <= 10]
    assert floor.weights.min() >= 0 and floor.weights.sum() == pytest.approx(1)
    assert log_loss(chances @ floor.weights, frame) < 1.005 * min(log_loss(chances @ mix, frame) for mix in grid)


def test_the_weight_moves_when_another_predictor_becomes_the_best():
    floor = taught(Floor({}), *noisy_chances(0, (0, 1, 1), 30_000))
    assert floor.weights[MODEL] > 0.8
    assert taught(floor, *noisy_chances(1, (4, 0, 4), 4000)).weights[LIGHTGBM] > 0.7


def test_trees_that_gain_nothing_rest_and_are_still_tried():
    floor = taught(Floor({}), *noisy_chances(0, (0, 1, 3)), may_rest=True)
    assert floor.weights[LIGHTGBM] == 0
    tries = []
    for seed in range(32):
        tries.append(taught(floor, *noisy_chances(seed, (0, 1, 3), 200), may_rest=True).tries_trees)
    assert sum(tries) == 2


@pytest.mark.parametrize("task", ["binary", "regression", "multiclass"])
def test_a_broken_model_is_held_up_by_the_trees_in_the_learner_and_in_a_scorer(task):
    snapshot = trained(table(3000, task), trees=60).first_version()
    settings = OnlineSettings(guard=False, correction=False, refit_every=0)
    learner = Learner(snapshot, changes=settings)
    stacker = learner.model._stacker
    stacker.weights = -stacker.weights
    stacker.learn = lambda *_: None
    process(learner, table(1000, task, seed=1))
    assert learner.model.floor.weights[LIGHTGBM] > 0.9

    rows = rows_of(table(1000, task, seed=2), learner.model.schema)
    loss = learner.model.task.loss
    scorer = Session(model_of(stored(learner.save(snapshot.header, 2, "time"))), 2)
    assert scorer.predict(rows) == pytest.approx(learner.model.predictions(rows))
    healthy = scores.mean_loss(loss, model_of(snapshot).predictions(rows), rows.labels)
    assert scores.mean_loss(loss, scorer.predict(rows), rows.labels) < 1.2 * healthy


def with_score(count, seed, informed):
    """The score knows something that no column tells, or nothing at all. Every tenth row lacks it."""
    frame = table(count, seed=seed)
    random = np.random.default_rng(seed + 100)
    told = 4 * frame["label"].to_numpy() - 2 + 2 * random.normal(size=count)
    known = 2.5 * (2 * frame["x"].to_numpy() + (frame["city"].str.slice(1).cast(int).to_numpy() - 3.5) / 2)
    old = 1 / (1 + np.exp(-(told + known))) if informed else random.random(count).round(1)
    return frame.with_columns(old=pl.Series(np.where(np.arange(count) % 10, old, np.nan), nan_to_null=True))


def streamed(informed, **settings):
    learner = Learner(trained(with_score(1500, 0, informed), **settings).first_version())
    frame = with_score(4000, 1, informed)
    return learner.model, frame.with_columns(prediction=process(learner, frame)[:, 0])


def test_a_good_init_score_is_matched_and_an_event_without_it_is_answered():
    model, frame = streamed(informed=True, init_score="old")
    with_it = frame.drop_nulls("old")[-2000:]
    assert log_loss(with_it["prediction"], with_it) < 1.02 * log_loss(with_it["old"], with_it)
    assert model.floor.weights[INIT_SCORE] > 0.7
    without_it = frame.filter(pl.col("old").is_null())
    assert log_loss(without_it["prediction"], without_it) < 0.4


def test_an_init_score_of_noise_does_no_harm():
    model, frame = streamed(informed=False, init_score="old")
    _, plain = streamed(informed=False, ignore="old")
    assert log_loss(frame["prediction"], frame) < 1.02 * log_loss(plain["prediction"], plain)
    assert model.floor.weights[INIT_SCORE] < 0.02


@pytest.mark.parametrize("absurd", [1e30, -999.0])
def test_an_absurd_init_score_is_taken_for_a_missing_one(absurd):
    def amounts(count, seed):
        return table(count, "regression", seed).with_columns(old=pl.col("label") + 2 * pl.col("y"))

    learner = Learner(trained(amounts(1500, 0), init_score="old", preset="fast", trees=12).first_version())
    frame = amounts(2000, 1).with_columns(old=pl.when(pl.int_range(2000) == 700).then(absurd).otherwise("old"))
    assert 0 < process(learner, frame)[700, 0] < 400
    assert learner.model.floor.weights[INIT_SCORE] > 0.5 and not learner.progress.rollbacks


def test_the_reasons_add_up_to_the_mixture(snapshots):
    model = model_of(snapshots())
    model.floor.weights = np.array([0.5, 0.5, 0.0])
    rows = rows_of(table(50, seed=1), model.schema)
    predictions = model.predictions(rows)
    unexplained = model.task.loss.margins(predictions[:, 0]) - (
        Explainer(model.schema).contributions(model, rows, predictions).sum(axis=1)
    )
    assert np.ptp(unexplained) < 1e-4


def test_status_gives_each_weight_and_loss_and_the_papers_model_stands_alone(tmp_path):
    bootstrap(with_score(1500, 0, informed=True), out=tmp_path / "ours", label="label", init_score="old", **QUICK)
    floor = status_of(VersionStore(tmp_path / "ours"))["floor"]
    assert list(floor["predictors"]) == ["model", "lightgbm", "init_score"]
    assert sum(predictor["weight"] for predictor in floor["predictors"].values()) == pytest.approx(1)
    assert f"(log loss {floor['predictors']['lightgbm']['loss']:.4g})" in floor["text"]

    bootstrap(table(500), out=tmp_path / "paper", label="label", preset="paper", trees=12, distill_steps=30)
    assert "floor" not in status_of(VersionStore(tmp_path / "paper"))
