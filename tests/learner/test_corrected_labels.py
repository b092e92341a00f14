"""An event whose label is corrected counts once, by its latest label, in every statistic."""

import json

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.monitoring.choice_scores import choice_scores
from deepgbm.learner.policy.fading_counts import FadingCounts
from deepgbm.learner.policy.quantiles import coverage
from deepgbm.learner.settings import JoinSettings, PolicySettings
from deepgbm.learner.stage import Arrival
from deepgbm.model.arrays import section
from deepgbm.model.data.column_change import ColumnChange
from deepgbm.model.features.entities.names import label_half_lives
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.operations import carry_out
from deepgbm.online.records.router import InputSettings
from deepgbm.store.requests import new_request
from deepgbm.stream.monitoring.metrics import decision_metrics
from support import Record, label, rows_of, shown_items, stored, table, trained


def started(version, **policy):
    options = LearningOptions(
        join=JoinSettings(label_wait=1e6), inputs=InputSettings("labels"), policy=PolicySettings(**policy)
    )
    return LearningSession(version, options)


def send_events(session, frame, first=0):
    rows = enumerate(frame.iter_rows(named=True), first)
    return session.take([Record(json.dumps(row).encode(), offset) for offset, row in rows], 1e9).messages()


def send_labels(session, frame, seconds=1):
    session.take([label(name, seconds, value) for name, value in frame.select("id", "label").iter_rows()], 1e9)


def play(session, truth, first_label, delay=300, block=100):
    """Each event brings `first_label`, and its true label follows `delay` events later."""
    events = truth.with_columns(label=first_label)
    messages = []
    for start in range(0, len(truth) + delay, block):
        messages += send_events(session, events[start : start + block], start)
        if start >= delay:
            send_labels(session, truth[start - delay : start - delay + block])
    session.flush()
    return messages


def faded_mean(values, span):
    return np.average(values, weights=np.exp(np.arange(len(values)) / span))


@pytest.mark.parametrize("first_label", [0, 1])
def test_decisions_and_recent_scores_go_by_the_latest_label(snapshot, first_label):
    session, truth = started(snapshot, alert_rate=0.4), table(3000, seed=1)
    flagged = np.array([message.decision for message in play(session, truth, first_label)])
    labels = truth["label"].to_numpy()
    assert list(session.policy.outcomes.values()) == np.bincount(2 * flagged + labels).tolist()
    assert session.policy.rolling["precision"] == pytest.approx(faded_mean(labels[flagged], 500))
    assert session.policy.rolling["recall"] == pytest.approx(faded_mean(flagged[labels == 1], 500), abs=0.04)
    recent = session.vitals().recent
    assert recent.labels.tolist() == labels.tolist()
    assert (recent.weights == 1).all()
    saved = session.save(snapshot.header, 2, "time")
    assert saved.header.scored_events == len(truth)
    assert section(saved.arrays, "recent")["labels"].tolist() == labels[-2000:].tolist()


def test_a_correction_finds_its_event_after_restarts(snapshot):
    session, truth = started(snapshot, threshold=0.5), table(300, seed=1)
    flagged = np.array([message.decision for message in send_events(session, truth.with_columns(label=0))])
    for half in (truth[:150], truth[150:]):  # each restart finds a mini-batch open
        session = started(stored(session.save(snapshot.header, 2, "time")), threshold=0.5)
        send_labels(session, half)
    session.flush()
    labels = truth["label"].to_numpy()
    assert list(session.policy.outcomes.values()) == np.bincount(2 * flagged + labels).tolist()
    assert session.policy.rolling["precision"] == pytest.approx(faded_mean(labels[flagged], 500))
    assert session.save(snapshot.header, 2, "time").arrays["recent.labels"].tolist() == labels.tolist()


def test_a_count_that_a_correction_lowers_is_no_counter(snapshot):
    play(session := started(snapshot, threshold=0.5), table(200, seed=1), 0)
    (family,) = (metric for metric in decision_metrics(session.policy) if "labelled" in metric.name)
    assert family.type != "counter"
    assert {sample.name for sample in family.samples} == {"deepgbm_labelled_decisions_total"}
    assert sum(sample.value for sample in family.samples) == 200


def test_a_correction_may_overtake_a_first_label_that_is_held_back():
    counts = FadingCounts(500, np.zeros(2))
    counts.change(np.array([[1.0, 0.0]]), np.array([7.0]))
    counts.add(np.array([[0.0, 1.0]]), np.array([7.0]))
    assert counts.sums.tolist() == [1, 1]


def test_quantiles_cover_the_latest_labels(snapshots):
    session, truth = started(snapshots("regression"), quantiles=[0.9]), table(6000, "regression", seed=1)
    too_low = pl.col("label") - 20 * (pl.int_range(len(truth)) % 3 == 0)
    bounds = np.array([message.quantiles["0.9"] for message in play(session, truth, too_low, block=20)])
    covered = truth["label"].to_numpy() <= bounds
    assert covered[2000:].mean() == pytest.approx(0.9, abs=0.02)
    assert coverage(session.quantiles.state())["0.9"] == pytest.approx(faded_mean(covered, 5000), abs=1e-3)


def test_choices_gain_by_the_latest_label():
    def shown(count, seed):
        return shown_items(count, seed).with_columns(id=pl.format("e{}", pl.int_range(count)))

    version = trained(shown(600, 0), candidate=["item", "price"], position="slot", preset="fast").first_version()
    logged = {"choice_count": 2, "choice_prediction": 0.3, "choice_explored": 0, "choice_value": 0.3}
    truth = shown(400, 1).with_columns(**logged, choice_value_slope=1, choice_id=pl.int_range(400) // 2)
    play(corrected := started(version), truth, 0)
    play(right_at_once := started(version), truth, pl.col("label"))
    scores = choice_scores(corrected.vitals().recent)
    assert scores == pytest.approx(choice_scores(right_at_once.vitals().recent))
    assert scores["gain_per_request"] == pytest.approx(truth["label"].sum() / 200)


def test_an_entity_remembers_the_latest_labels():
    def timed(count, seed):
        return table(count, seed=seed).with_columns(at=1_700_000_000 + 60 * (1000 * seed + pl.int_range(count)))

    version = trained(timed(600, 0), time="at", entity=["city"], preset="fast", guard=False).first_version()
    remembered = []
    for first_label in (0, pl.col("label")):
        play(session := started(version), timed(600, 1), first_label)
        later = rows_of(timed(20, 2), session.schema)
        remembered.append(session.observe(later, Arrival.QUESTION).remembered)
    means = slice(-len(label_half_lives(session.schema, session.schema.keys[0])), None)
    np.testing.assert_allclose(remembered[0][:, means], remembered[1][:, means], atol=1e-3)


def test_an_unknown_key_is_judged_by_the_latest_labels(snapshot):
    coupons = pl.Series(np.random.default_rng(0).integers(2, size=1500))
    truth = table(1500, seed=1).with_columns(coupon=coupons, label=coupons)
    play(session := started(snapshot), truth, 0, delay=1500)
    assert session.progress.unknown_columns[0].gain > 0.1


def test_a_correction_finds_its_decision_after_a_change_of_columns(snapshot):
    session, truth = started(snapshot, threshold=0.5), table(300, seed=1)
    flagged = np.array([message.decision for message in send_events(session, truth.with_columns(label=0))])
    change = ColumnChange(add=(("z", "numeric"),))
    changed = carry_out(new_request("columns"), session.save(snapshot.header, 2, "request"), change)
    send_labels(session := started(stored(changed), threshold=0.5), truth)
    session.flush()
    assert list(session.policy.outcomes.values()) == np.bincount(2 * flagged + truth["label"].to_numpy()).tolist()
