"""Lasting changes are followed, and a few events can do little harm."""

import lightgbm
import numpy as np
import polars as pl
import pytest

from deepgbm.learner.learner import Learner
from deepgbm.model import scores
from deepgbm.model.losses import loss_for
from deepgbm.model.settings import OnlineSettings
from deepgbm.online import backtest
from deepgbm.store.models import model_of
from support import process, rows_of, stored, table, trained


def loss(learner, frame):
    labels = rows_of(frame, learner.model.schema).labels
    return scores.mean_loss(learner.model.task.loss, process(learner, frame), labels)


def after(snapshot, *frames, **changes):
    """The loss on the last frame."""
    learner = Learner(snapshot, changes=OnlineSettings(**changes))
    return [loss(learner, frame) for frame in frames][-1]


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.integration
def test_the_guard_costs_little_after_a_true_reversal(snapshots, task):
    mirror = 1 if task == "binary" else 200
    frames = table(2000, task, seed=1), table(6000, task, seed=2).with_columns(label=mirror - pl.col("label"))
    guarded, free = (after(snapshots(task, refit_every=4096), *frames, guard=guard) for guard in (True, False))
    assert guarded < 1.05 * free


def test_the_good_state_predicts_within_a_few_events_of_a_floods_end(snapshots):
    flood, clean = table(2560, seed=2).with_columns(label=1 - pl.col("label")), table(256, seed=3)
    snapshot, first = snapshots(refit_every=4096), table(2048, seed=1)
    guarded, free = (after(snapshot, first, flood, clean, guard=guard, correction=False) for guard in (True, False))
    assert guarded < 0.4 < 1 < free


@pytest.mark.parametrize(("factor", "shift"), [(100, 0), (0.01, 0), (1, 500), (10, -1000)])
@pytest.mark.parametrize("batch", [16, 256])
@pytest.mark.integration
def test_a_new_unit_is_followed_and_saved(snapshots, factor, shift, batch):
    snapshot, before = snapshots("regression", refit_every=4096), table(1000, "regression", seed=1)
    plain = [table(1000, "regression", seed=seed) for seed in (2, 3)]
    changed = [frame.with_columns(pl.col("label") * factor + shift) for frame in plain]
    learner = Learner(snapshot, changes=OnlineSettings(online_batch_size=batch))
    usual = factor * after(snapshot, before, *plain, online_batch_size=batch)
    assert [loss(learner, frame) for frame in (before, *changed)][-1] < 1.15 * usual
    saved = model_of(stored(learner.save(snapshot.header, 2, "time")))
    rows = rows_of(changed[1], saved.schema)
    assert scores.mean_loss(loss_for("regression"), saved.predictions(rows), rows.labels) < 1.3 * usual


def test_a_passing_unit_leaves_no_harm(snapshots):
    snapshot = snapshots("regression", refit_every=4096)
    before, wrong, *later = (table(1000, "regression", seed=seed) for seed in range(1, 5))
    wrong = pl.concat([wrong, wrong]).with_columns(pl.col("label") * 100)
    assert after(snapshot, before, wrong, *later) < 1.1 * after(snapshot, before, *later)


def test_a_long_tail_is_not_taken_for_a_new_unit():
    def skewed(seed):
        return table(6000, "regression", seed).with_columns((pl.col("label") / 12 - 8).exp())

    learner = Learner(snapshot := trained(skewed(0), refit_every=0).first_version())
    process(learner, skewed(1))
    assert learner.model.task == model_of(snapshot).task


def weighted(count, seed, weight=1.0):
    return table(count, seed=seed).with_columns(weight=weight)


def test_a_few_heavy_events_do_little_harm_in_the_stream_or_in_the_table():
    heavy, later = weighted(20, 1, 1e4).with_columns(label=1 - pl.col("label")), weighted(3000, 2)
    snapshot = trained(weighted(3000, 0), weight="weight", refit_trees=40, trees=40).first_version()
    usual = after(snapshot, later)
    assert after(snapshot, heavy, later) < 1.1 * usual
    spoilt = trained(pl.concat([heavy, weighted(3000, 0)]), weight="weight", refit_trees=40, trees=40).first_version()
    assert after(spoilt, later) < 1.1 * usual


@pytest.mark.parametrize("unit", [1000.0, 0.05])
def test_weights_in_a_new_unit_still_count_against_each_other(unit):
    def coin(seed, count, unit):
        return table(count, seed=seed).with_columns(x=0.0, city=pl.lit("a"), weight=unit * (1 + 3 * pl.col("label")))

    learner = Learner(trained(coin(0, 2000, 1.0), weight="weight", refit_every=0).first_version())
    assert process(learner, coin(1, 16_000, unit))[-3000:].mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.integration
def test_catnn_learns_pairs_of_ids_that_it_has_seldom_seen(task):
    random = np.random.default_rng(0)
    users, items = random.integers(150, size=(2, 24_000))
    score = (random.normal(size=(150, 2))[users] * random.normal(size=(150, 2))[items]).sum(axis=1)
    labels = np.digitize(score, [0] if task == "binary" else [-0.5, 0.5])
    frame = pl.DataFrame({"user": users, "item": items, "label": labels}).select(pl.all().cast(str) + "th")
    losses = []
    for without in ((), ("factors",)):
        snapshot = trained(frame[:4000], id=None, without=without, refit_every=0).first_version()
        losses.append(after(snapshot, frame[4000:20_000], frame[20_000:]))
    assert losses[0] < 0.8 * losses[1]


def spells(count, seed=0):
    """An hourly series with days on end of high values, as air pollution has."""
    random, (wind, level) = np.random.default_rng(seed), np.zeros((2, count))
    for hour in range(1, count):
        wind[hour] = 0.9 * wind[hour - 1] + random.normal(0, 0.44)
        level[hour] = 0.985 * level[hour - 1] - 0.03 * wind[hour] + random.normal(0, 0.1)
    columns = {"wind": wind, "dew": 0.4 * level + random.normal(0, 0.6, count)}
    return pl.DataFrame(columns | {"at": 1_600_000_000 + 3600 * np.arange(count), "label": np.exp(4.2 + level)})


def test_a_spell_is_no_new_unit_and_leaves_a_frozen_model_as_good_as_lightgbm(caplog):
    series = spells(12_000)
    scores = backtest(series, label="label", time="at", warmup=0.33, peers="none", refit_every=0).scores
    earlier, later = series[:3960], series[3960:]
    trees = lightgbm.train({"verbose": -1}, lightgbm.Dataset(earlier[:, :2].to_numpy(), earlier["label"].to_numpy()))
    theirs = np.sqrt(np.mean((trees.predict(later[:, :2].to_numpy()) - later["label"].to_numpy()) ** 2))
    assert "changes its unit" not in caplog.text and scores["frozen snapshot"]["rmse"] < 1.05 * theirs
