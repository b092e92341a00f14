"""Decisions and reasons."""

import json

import numpy as np
import polars as pl
import pytest

from benchmarks.reasons import payments, top_reason_share
from deepgbm.learner.policy.alert_rate import AlertRate
from deepgbm.learner.settings import PolicySettings
from deepgbm.model import DeepGBMError
from deepgbm.online import Predictor
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.operations import carry_out
from deepgbm.online.records.codecs.json_predictions import encode_predictions
from deepgbm.online.records.router import InputSettings
from deepgbm.store.directory import VersionStore
from deepgbm.store.requests import new_request
from support import encoded, label, posts, records, stored, table, trained


def advising(version, labels=None, pinned=None, **settings):
    return LearningSession(
        version, LearningOptions(inputs=InputSettings(labels), policy=PolicySettings(**settings)), pinned
    )


def messages(session, frame):
    answers = session.take(records(*encoded(frame)), 0)
    return list(map(json.loads, encode_predictions(answers)))


def predictor_of(version, folder):
    VersionStore(folder).write(version)
    return Predictor(folder)


RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=100_000)


@pytest.mark.parametrize(
    "scores",
    [
        NOISE,
        NOISE + np.arange(100_000) / 10_000,
        NOISE * (1 + 3 * (np.arange(100_000) // 2500 % 2)),
        np.ones(100_000),
        RANDOM.integers(5, size=100_000).astype(float),
    ],
    ids=["steady", "drifting", "bursts", "all alike", "few values"],
)
def test_an_alert_rate_holds_in_every_stretch(scores):
    flagged = scores >= AlertRate(0.01, {}).thresholds(scores)
    assert flagged.reshape(10, -1).mean(axis=1)[1:] == pytest.approx(0.01, abs=0.002)


@pytest.mark.parametrize("leap", [50, -50])
def test_an_alert_rate_recovers_from_a_leap_and_still_flags_the_highest(leap):
    scores = NOISE + leap * (np.arange(100_000) >= 50_000)
    flagged = scores >= AlertRate(0.01, {}).thresholds(scores)
    assert flagged.reshape(10, -1).mean(axis=1)[1:] == pytest.approx(0.01, abs=0.005)
    assert NOISE[70_000:][flagged[70_000:]].min() > 1.5


def test_a_message_has_only_what_was_asked_for(snapshot):
    events, plain = table(300, seed=1), {"id", "prediction", "model_version", "source"}
    assert all(message.keys() == plain for message in messages(advising(snapshot), events))
    assert all(m.keys() == plain | {"reasons"} for m in messages(advising(snapshot, explain=2), events))
    found = messages(advising(snapshot, threshold=0.8, explain=2), events)
    assert {message["decision"] for message in found} == {True, False}
    for message, unadvised in zip(found, messages(advising(snapshot), events), strict=True):
        assert message["prediction"] == unadvised["prediction"]
        assert (message["threshold"], message["decision"]) == (0.8, message["prediction"] >= 0.8)
        assert len(message.get("reasons", ())) == 2 * message["decision"]


def test_the_moving_threshold_survives_a_restart_and_a_rollback(snapshot):
    events = table(3000, seed=1)
    whole = messages(advising(snapshot, alert_rate=0.05), events)
    messages(session := advising(snapshot, alert_rate=0.05), events[:2048])
    saved = stored(session.save(snapshot.header, 2, "time"))
    rest = messages(advising(saved, alert_rate=0.05), events[2048:])
    assert [m["threshold"] for m in rest] == pytest.approx([m["threshold"] for m in whole[2048:]])
    rolled_back = carry_out(new_request("rollback", 1), saved, snapshot)
    assert messages(advising(rolled_back, alert_rate=0.05), events[:1])[0]["threshold"] == rest[0]["threshold"]


def test_late_labels_are_set_against_the_decisions_that_were_published(snapshot):
    events, first = table(400, seed=1), advising(snapshot, "labels", threshold=0.7)
    decided = np.array([m["decision"] for m in messages(first, events.drop("label"))])
    session = advising(stored(first.save(snapshot.header, 2, "time")), "labels", threshold=0.1)
    session.take([label(name, 0, value) for name, value in events.select("id", "label").iter_rows()], 0)
    session.flush()
    labels = events["label"].to_numpy() == 1
    assert session.policy.outcomes["false_positive"] == (decided & ~labels).sum()
    assert session.policy.rolling == pytest.approx(
        {"precision": labels[decided].mean(), "recall": decided[labels].mean()}, abs=0.02
    )


def test_a_decision_that_has_no_meaning_is_refused(snapshots):
    with pytest.raises(DeepGBMError, match="from 0 to 1"):
        advising(snapshots(), threshold=50)
    with pytest.raises(DeepGBMError, match="binary task or a regression"):
        advising(snapshots("multiclass"), alert_rate=0.1)
    with pytest.raises(DeepGBMError, match="not both"):
        PolicySettings.parse({"threshold": 0, "alert_rate": 0.1})
    assert {
        m["decision"] for m in messages(advising(snapshots("regression"), threshold=100), table(50, "regression"))
    } == {True, False}


@pytest.mark.parametrize("task", ["binary", "regression", "multiclass"])
def test_contributions_lead_from_one_base_to_the_score(snapshots, task, tmp_path):
    found = predictor_of(snapshots(task), tmp_path).predict(events := table(300, task, seed=1), explain=True)
    chance = found.select(pl.max_horizontal("^probability_.*$") if task == "multiclass" else "prediction").to_series()
    score = chance if task == "regression" else (chance / (1 - chance)).log()
    assert found.select(pl.sum_horizontal("base", "^contribution_.*$")).to_series().to_numpy() == pytest.approx(
        score.to_numpy(), abs=1e-4
    )
    bases = found.group_by("prediction" if task == "multiclass" else pl.lit(0)).agg(
        spread=pl.col("base").max() - pl.col("base").min()
    )
    assert bases["spread"].max() < 1e-4
    assert found["contribution_x"].abs().mean() > 3 * found["contribution_y"].abs().mean()
    if task != "multiclass":
        assert np.corrcoef(found["contribution_x"], events["x"])[0, 1] > 0.85


def test_the_cause_is_the_top_reason(tmp_path):
    events, causes = payments(12_000)
    predictor = predictor_of(trained(events[:8000], trees=40).first_version(), tmp_path)
    assert min(top_reason_share(predictor, events[8000:], causes[8000:]).values()) >= 0.9


def test_texts_and_the_memory_of_keys_are_named(tmp_path):
    events = posts(1200).with_columns(
        at=1_700_000_000 + 60 * pl.int_range(1200), shop=pl.format("s{}", pl.int_range(1200) % 20)
    )
    found = predictor_of(trained(events, time="at", entity="shop").first_version(), tmp_path).predict(
        events[-100:], explain=True
    )
    sizes = found.select(pl.col("^contribution_.*$").abs().mean()).row(0, named=True)
    assert set(sorted(sizes, key=sizes.get)[-2:]) == {"contribution_title", "contribution_tags"}
    assert {"contribution_shop: number of recent events", "contribution_at (hour)"} < sizes.keys()
