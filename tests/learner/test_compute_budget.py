"""Parts that rest, and refits that are spaced out."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.learner import Learner
from deepgbm.learner.training import part_switch
from deepgbm.learner.training.importance import LeaveOneOut
from deepgbm.model import scores
from deepgbm.model.losses import loss_for
from deepgbm.model.parts.network import Network
from deepgbm.model.settings import OnlineSettings
from deepgbm.model.task import Task
from support import assert_same_arrays, process, stored, table, trained


def noisy(count, seed):
    """Only the city tells, which the linear part learns alone."""
    frame = table(count, seed=seed)
    chances = pl.when(pl.col("city") < "c4").then(0.15).otherwise(0.85)
    return frame.with_columns(label=1 * (pl.Series(np.random.default_rng(seed + 9).random(count)) < chances))


EVENTS = noisy(20_480, 1)


@pytest.fixture(scope="module")
def snapshot():
    """Without replay a learner never shows that it has CPU to spare, as on a backlog."""
    return trained(noisy(1500, 0), replay=0).first_version()


def loss(predictions, frame):
    return scores.mean_loss(loss_for("binary"), predictions, frame["label"].to_numpy())


def test_a_score_is_worth_the_loss_that_only_it_saves():
    random, task = np.random.default_rng(0), Task("regression")
    useful, twin, noise, error = random.normal(size=(4, 50_000, 1))
    all_scores, predictions = np.stack([0.2 * useful, twin, twin, noise], axis=1), 0.2 * useful + twin
    evidence = LeaveOneOut.none().plus(task, all_scores, predictions, predictions + error, np.ones(50_000))
    assert evidence.lost_without(task, [0]) == pytest.approx(1.04**0.5 - 1, abs=0.003)
    assert [evidence.lost_without(task, [score]) for score in (1, 3)] == pytest.approx([0, 0], abs=0.0005)
    assert evidence.lost_without(task, [1], beside=[2]) > 0.3


def test_an_idle_network_rests_and_refits_thin_out_at_no_cost_in_loss(snapshot, monkeypatch):
    thrifty, lavish = Learner(snapshot), Learner(snapshot, changes=OnlineSettings(thrift=False))
    ours, theirs = (process(learner, EVENTS[:16_384]) for learner in (thrifty, lavish))
    assert loss(ours, EVENTS[:16_384]) < 1.01 * loss(theirs, EVENTS[:16_384])
    assert thrifty.progress.refits < lavish.progress.refits / 2 and lavish.model.disabled is None
    monkeypatch.setattr(Network, "prepare", None)
    assert loss(process(thrifty, EVENTS[16_384:]), EVENTS[16_384:]) < 0.46


def test_a_disabled_part_is_tried_again_and_a_restart_decides_the_same(snapshot, monkeypatch):
    monkeypatch.setattr(part_switch, "_FIRST_PAUSE_EVENTS", 3072)
    straight, restarted, states = Learner(snapshot), Learner(snapshot), []
    for first in range(0, len(EVENTS), 1024):
        expected = process(straight, piece := EVENTS[first : first + 1024], first)
        np.testing.assert_array_equal(process(restarted, piece, first), expected)
        restarted = Learner(stored(restarted.save(snapshot.header, 2, "time")))
        states.append("." if not straight.model.disabled else "w" if straight.model.disabled.warming[0] else "r")
    assert ".rrw....rrrrrw" in "".join(states)
    assert_same_arrays(*(learner.save(snapshot.header, 2, "time").arrays for learner in (straight, restarted)))


def test_a_jump_in_the_loss_ends_a_rest(snapshot):
    process(learner := Learner(snapshot, changes=OnlineSettings(guard=False)), EVENTS[:16_384])
    assert learner.model.disabled
    refits, changed = (
        learner.progress.refits,
        table(6144, seed=2).with_columns(label=1 * (pl.col("x") * pl.col("y") > 0)),
    )
    process(learner, changed)
    assert not learner.model.disabled and learner.progress.refits > refits


def test_a_part_rests_on_a_backlog_and_comes_back_when_replay_has_caught_up(snapshot):
    with ThreadPoolExecutor(1) as executor:
        learner = Learner(snapshot, changes=OnlineSettings(replay=1, refit_every=0, guard=False), executor=executor)
        process(learner, EVENTS[:16_384])
        assert learner.model.disabled
        for _ in range(16):
            learner.use_idle_time()
        process(learner, EVENTS[16_384:18_432])
    assert not learner.model.disabled


def test_a_part_rests_where_the_idle_moments_are_too_few_for_the_replay(snapshot):
    with ThreadPoolExecutor(1) as executor:
        learner = Learner(snapshot, changes=OnlineSettings(replay=1, refit_every=0, guard=False), executor=executor)
        for start in range(0, len(EVENTS), 1024):
            process(learner, EVENTS[start : start + 1024])
            learner.use_idle_time()
    assert learner.model.disabled


def test_a_chosen_refit_interval_is_kept(snapshot):
    process(learner := Learner(snapshot, changes=OnlineSettings(refit_every=1024)), EVENTS[:10_240])
    assert learner.progress.refits >= 10


def test_the_fast_preset_has_only_the_linear_part_and_still_learns():
    learner = Learner(trained(noisy(1500, 0), preset="fast").first_version())
    assert list(learner.model.stacker_weights()) == ["slow linear", "fast linear", "level", "constant"]
    assert loss(process(learner, EVENTS[:3000]), EVENTS[:3000]) < 0.48 and not learner.progress.refits
