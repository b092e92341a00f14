"""True labels that the guard must follow: on a quiet topic, after a reversal, and when they are corrected."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.report import Observer
from deepgbm.learner.settings import JoinSettings
from deepgbm.learner.sources import Sources
from deepgbm.model import scores
from deepgbm.model.settings import OnlineSettings
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.streaming import stream
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.records.router import InputSettings
from support import Record, label, rows_of, stored, table

HOUR = 3600
QUIET = 24 * HOUR / 500  # seconds between events
HIDDEN = pl.col("city").is_in(["c6", "c7"])


def started(version, label_topic=None, **changes):
    join = JoinSettings(label_wait="30d")
    options = LearningOptions(join=join, inputs=InputSettings(label_topic), changes=OnlineSettings(**changes))
    return LearningSession(version, options)


def restarted(session, snapshot):
    return started(stored(session.save(snapshot.header, 2, "time")), session._label_topic)


def reversal(count, seed, first=0):
    return table(count, seed=seed, first=first).with_columns(label=1 - pl.col("label"))


def send(session, frame, first=0, gap=0.0, start=0.0):
    """Events with their labels, from the offset `first` on, and `gap` seconds apart from the time `start` on."""
    log = [
        Record(json.dumps(row).encode(), first + n, "events", round(1000 * (start + gap * n)))
        for n, row in enumerate(frame.iter_rows(named=True))
    ]
    return session.take(log, 1e9).predictions


def hours_withheld(snapshot, label_topic=None, restarts=False, **changes):
    """For how long after a reversal a live learner, on 500 events a day, last promotes nothing. At most 48."""
    session = started(snapshot, label_topic, **changes)
    send(session, table(1024, seed=1, first=-1024), gap=QUIET)
    frame, hours = reversal(1000, 2), 0
    for first in range(0, len(frame), 10):
        send(session, frame[first : first + 10], 1024 + first, QUIET, (1024 + first) * QUIET)
        session.flush()
        if not session.promotable:
            hours = (first + 10) * QUIET / HOUR
        if restarts and first % 70 == 0:
            session = restarted(session, snapshot)
    assert not session.progress.rollbacks
    return hours


@pytest.mark.parametrize("label_topic", [None, "labels"])
def test_a_true_change_on_a_quiet_topic_is_promoted_within_hours(snapshot, label_topic):
    hours = hours_withheld(snapshot, label_topic)
    assert 6 < hours < 18
    assert hours_withheld(snapshot, label_topic, restarts=True) == hours


def test_more_patience_is_also_more_time(snapshot):
    assert 22 < hours_withheld(snapshot, guard_patience=40_000) < 36


def test_a_backlog_counts_the_time_of_each_record(snapshot):
    send(session := started(snapshot), pl.concat([table(1024, seed=1), reversal(1024, 2)]), gap=QUIET)
    assert session.promotable and not session.progress.rollbacks


@pytest.mark.parametrize("settings", [{"block": 1}, {"block": 64}, {"block": 1, "label_time": "known"}])
def test_a_backtest_counts_the_tables_time(snapshot, settings):
    at = 1.7e9 + QUIET * pl.int_range(2800)
    frame = pl.concat([table(1700, seed=1), reversal(1100, 2, 1700)]).with_columns(at=at, known=at + 60)
    replay = Replay.read(frame, {"label": "label", "id": "id", "time": "at"} | settings, Observer())
    schema = snapshot.header.origin.schema
    replay = replace(replay, schema=schema, rows=rows_of(frame, schema))
    stream(replay, session := started(snapshot), Observer())
    assert session.promotable and not session.progress.rollbacks


def test_a_night_without_events_does_not_make_the_evenings_wrong_labels_true(snapshot):
    session = started(snapshot)
    send(session, pl.concat([table(1024, seed=1), reversal(1500, 2)]), gap=0.1)
    send(session, table(1024, seed=3), 2524, gap=0.1, start=12 * HOUR)
    assert session.progress.rollbacks == 1 and session.progress.undone >= 1500


def test_a_lasting_reversal_with_lagging_labels_costs_no_more_than_without_a_guard(snapshot):
    frame, losses = pl.concat([table(1024, seed=1), reversal(6144, 2)]), []
    for guard in (True, False):
        session = started(snapshot, guard=guard)
        rows = rows_of(frame, session.schema)
        blocks = [session.take_block(rows[n : n + 256], Sources.nowhere(256)) for n in range(0, len(rows), 256)]
        losses.append(scores.mean_loss(session.model.task.loss, np.concatenate(blocks)[1024:], rows.labels[1024:]))
    assert losses[0] < 1.05 * losses[1]


def underreported(count, seed, first):
    """The events of two cities are all labelled 0 at first. Also returns the corrections of those that are 1."""
    truth = table(count, seed=seed, first=first)
    corrections = [label(name, 1) for name in truth.filter(HIDDEN, label=1)["id"]]
    return truth.with_columns(label=pl.when(HIDDEN).then(0).otherwise("label")), corrections


def level(session):
    """The mean prediction for those cities."""
    frame = table(1000, seed=9).filter(HIDDEN)
    return session.model.predictions(rows_of(frame, session.schema)).mean()


def test_a_bulk_correction_counts_as_it_does_without_a_guard(snapshot):
    levels = []
    for guard in (True, False):
        session = started(snapshot, "labels", guard=guard)
        frame, corrections = underreported(8192, 1, 0)
        send(session, frame)
        session.take(corrections, 1e9)
        assert session.promotable
        send(session, underreported(1536, 2, 8192)[0], 8192)
        assert not session.progress.rollbacks
        levels.append(level(session))
    assert levels[0] == pytest.approx(levels[1], abs=0.01)


def test_a_rollback_keeps_the_corrections_of_older_events_and_drops_those_of_the_undone(snapshot):
    session = started(snapshot, "labels")
    frame, corrections = underreported(8192, 1, 0)
    send(session, frame)
    assert level(session) < 0.1
    send(session, burst := reversal(2048, 2, 8192), 8192)
    session.take(corrections + [label(name, 1) for name in burst.filter(label=0)["id"]], 1e9)
    session.flush()
    session, before = restarted(session, snapshot), session.progress
    elsewhere = table(4096, seed=3, first=10_240).filter(~HIDDEN)
    send(session, elsewhere[:768], 10_240)
    assert session.progress.rollbacks == 1 and level(session) > 0.7
    assert session.model.counts.learned == 1500 + 8192 + len(corrections) + 768
    assert session.progress.corrected_checksum == before.corrected_checksum
    assert session.progress.outcomes["learned"] == before.outcomes["learned"] + 768

    # They are now in the last good state, and so do not make the live model seem worse on first labels.
    send(session, underreported(2048, 4, 20_000)[0], 20_000)
    assert session.progress.rollbacks == 1
