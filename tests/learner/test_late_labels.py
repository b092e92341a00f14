"""Long waits, corrected labels, and a join that fails."""

import json
import logging

import numpy as np
import pytest

from deepgbm.learner.labels import capacity
from deepgbm.learner.labels.health import EventSample
from deepgbm.learner.settings import JoinSettings
from deepgbm.model import DeepGBMError, scores
from deepgbm.model.losses import loss_for
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.records.router import InputSettings
from support import Record, checksum, counts, event, joined, joining, label, rows_of, stored, table, trained


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30d", 2_592_000), ("90", 90), (90, 90), ("1h30m", 5400), ("1.5 h", 5400), ("250ms", 0.25), ("2w", 1_209_600)],
)
def test_a_duration_is_seconds_or_has_units(text, seconds):
    assert JoinSettings.parse({"label_wait": text}).label_wait == seconds


@pytest.mark.parametrize("text", ["30 days", "1M", "d", "", "-1d", "-1", "1d2", "nan"])
def test_anything_else_is_refused_by_its_flag(text):
    with pytest.raises(DeepGBMError, match="--label-wait"):
        JoinSettings.parse({"label_wait": text})


def test_events_wait_for_as_long_as_the_disk_has_room(snapshot, monkeypatch, caplog):
    monkeypatch.setattr(capacity, "_ALWAYS", 10)
    monkeypatch.setattr(capacity, "_GROWTH", 10)
    free = [2**40]
    options = LearningOptions(inputs=InputSettings("labels"), free_bytes=lambda: free[0])
    session = LearningSession(snapshot, options)
    session.take([event(n, 1) for n in range(100)], 1e9)
    free[0] = 2**20
    session = LearningSession(stored(session.save(snapshot.header, 2, "time")), options)
    session.advance(0)
    assert (session.progress.waiting, counts(session.outcomes)) == (100, {})
    session.take([event(n, 1) for n in range(100, 130)], 1e9)
    assert (session.progress.waiting, counts(session.outcomes)) == (100, {"evicted": 30})
    assert "no room" in caplog.text


@pytest.mark.parametrize("settings", [{"corrections": True}, {"default_label": "0"}])
def test_while_an_event_waits_its_latest_label_counts(snapshot, settings):
    first = [label("a", 0, 0), label("a", 1, 1), event("a", 2), event("b", 2), event("c", 2), label("b", 3, 0)]
    second = [label("b", 8, 1), label("c", 9, 0), label("c", 7, 1)]  # the last is out of order
    session = joined(snapshot, first, "restart", second, "restart", 100, **settings)
    assert session.vitals().recent.labels.tolist() == [1, 1, 0]
    assert counts(session.progress.label_outcomes) == {"joined": 3, "corrected": 2, "duplicate": 1}


def test_with_corrections_a_chargeback_overrules_the_events_own_label(snapshot):
    fine = [Record(json.dumps({"id": name, "x": 1, "label": 0}).encode()) for name in "ab"]
    session = joined(snapshot, [*fine, event("unlabelled", 0)], [label("b", 9, 1)], 100, corrections=True)
    assert session.vitals().recent.labels.tolist() == [0, 1]
    assert counts(session.outcomes) == {"learned": 2, "expired": 1}


def test_a_correction_of_a_learned_event_counts_once_across_restarts_and_the_event_goes_with_its_grace(snapshot):
    first = [event("a", 0, 4), event("b", 0, 5), label("a", 1, 0), label("b", 1, 0)]
    steps = first, "restart", [label("a", 5, 1)], "restart", [label("a", 6, 1), label("a", 4, 0), label("b", 7, 0)]
    session = joined(snapshot, *steps, 100, [label("b", 100, 1)], grace=60)
    progress = session.progress
    assert counts(progress.label_outcomes) == {"joined": 2, "corrected": 1, "duplicate": 3}
    assert (counts(session.outcomes), progress.waiting) == ({"learned": 2}, 0)
    assert (progress.learned_checksum, progress.corrected_checksum) == (checksum([(0, 4), (0, 5)]), checksum([(0, 4)]))
    assert not len(session.waiting_logs()["events"].alive.within(0, 9))


@pytest.mark.parametrize("between", [[], ["restart"]])
def test_a_label_that_its_correction_has_overtaken_does_not_undo_it(snapshot, between):
    session = joined(snapshot, [event("a", 0), label("a", 5, 1)], *between, [label("a", 2, 0)])
    assert counts(session.progress.label_outcomes) == {"joined": 1, "duplicate": 1}
    assert session.vitals().recent.labels.tolist() == [1]


@pytest.mark.parametrize("task", ["binary", "regression", "multiclass"])
def test_corrected_labels_bring_the_level_to_the_truth(task):
    """At first, half of the highest labels are reported as the lowest."""
    version, frame = trained(table(2000, task), preset="fast").first_version(), table(12_000, task, seed=1)
    low, high = {"binary": (0, 1), "regression": (80, 100), "multiclass": ("low", "high")}[task]
    log = []
    for at, row in enumerate(frame.iter_rows(named=True)):
        wrong = at % 2 and (row["label"] >= high if task == "regression" else row["label"] == high)
        log.append(Record(json.dumps(row | {"label": low} if wrong else row).encode(), at, "events", at * 1000))
        log += [label(row["id"], at + 300, row["label"])] * bool(wrong)
    log, session = sorted(log, key=lambda record: record.timestamp), joining(version)
    log = [record for record in log if record.timestamp < 12_000_000]
    predicted = np.concatenate([session.take(log[n : n + 100], 1e9).predictions for n in range(0, len(log), 100)])
    place = session.schema.classes.index(high) if task == "multiclass" else 0
    truth = (frame["label"] == high if task == "multiclass" else frame["label"])[-6000:].mean()
    assert predicted[-6000:, place].mean() == pytest.approx(truth, abs=1.0 if task == "regression" else 0.04)


def play(session, first, count, delay, name="{}"):
    """An event a second, and a label for each positive, `delay(its number)` later. Returns the predictions' loss."""
    frame, log = table(count, seed=first + 1, first=first), []
    for at, row in enumerate(frame.iter_rows(named=True), first):
        if row.pop("label"):
            log.append(label(name.format(row["id"]), at + delay(at)))
        log.append(Record(json.dumps(row).encode(), at, "events", at * 1000))
    log = sorted((r for r in log if r.timestamp < (first + count) * 1000), key=lambda record: record.timestamp)
    predictions = []
    for start in range(0, len(log), 100):
        predictions.append(session.take(batch := log[start : start + 100], 1e9).predictions)
        session.advance(batch[-1].timestamp / 1000)
    return scores.mean_loss(loss_for("binary"), np.concatenate(predictions), rows_of(frame, session.schema).labels)


def promoted(session, snapshot):
    return session.save(snapshot.header, 2, "time").header.last_promoted == 2


@pytest.mark.integration
def test_labels_that_all_come_too_late_are_named_and_do_no_harm(snapshot, caplog):
    healthy = joining(snapshot, label_wait=10, default_label="0")
    usual = play(healthy, 0, 3000, lambda _: 5)
    assert promoted(healthy, snapshot) and not caplog.text

    session = joining(snapshot, label_wait=10, default_label="0")
    play(session, 0, 15_000, lambda at: 1200 + at % 600)
    assert not promoted(session, snapshot) and not session.promotable
    assert "all got the default label" in caplog.text
    assert "too late for --label-wait 10s: typically 2" in caplog.text and "Nothing is promoted" in caplog.text

    session = joining(stored(session.save(snapshot.header, 2, "time")), label_wait=10, default_label="0")
    assert not promoted(session, snapshot)
    assert play(session, 15_000, 3000, lambda _: 5) < 1.15 * usual
    assert promoted(session, snapshot) and session.progress.undone >= 14_000


@pytest.mark.parametrize(
    ("settings", "held"),
    [({"default_label": "0"}, True), ({}, False), ({"default_label": "0", "join_check": False}, False)],
)
def test_many_late_labels_are_a_warning_and_with_a_default_label_a_failure(snapshot, settings, held, caplog):
    session = joining(snapshot, label_wait=10, **settings)
    play(session, 0, 2000, lambda at: 120 if at % 2 else 5)
    assert session.progress.join.failing == held and "typically 2m from their events, and up to 2m" in caplog.text


@pytest.mark.parametrize("settings", [{"default_label": "0"}, {}])
def test_ids_that_never_match_are_named_before_any_wait_has_ended(snapshot, settings, caplog):
    caplog.set_level(logging.INFO)
    session = joining(snapshot, label_wait="30d", **settings)
    play(session, 0, 500, lambda _: 5, name="order-{}")
    assert not promoted(session, snapshot) and "the same ids in 'id'" in caplog.text
    play(session, 500, 500, lambda _: 5)
    assert "finding their events again" in caplog.text
    assert promoted(session, snapshot) == bool(settings)  # only positives are sent


def test_the_delays_in_the_warning_are_those_of_the_labels_that_were_late(snapshot, caplog):
    play(joining(snapshot, label_wait=10), 0, 2000, lambda at: 120 if at % 3 == 0 else 5)
    assert "--label-wait 10s: typically 2m" in caplog.text


def test_the_sample_is_bounded_and_still_knows_old_events():
    sample, ids = EventSample(1e9), np.random.default_rng(0).integers(2**63, size=400_000, dtype=np.uint64)
    for start in range(0, len(ids), 4000):
        sample.add(ids[start : start + 4000], np.arange(start, start + 4000.0))
    assert set(sample.delays(ids[:4000], np.arange(4000.0) + 7)) == {7}
    assert 10_000 < len(sample.delays(ids, np.zeros(len(ids)))) <= 2**15
