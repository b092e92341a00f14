"""A run of one class is followed if it is true, and refused if the other classes have vanished."""

import json

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.learner import Learner
from support import Record, joining, label, process, stored, table, trained

ALARM = "nearly every label"


def play(session, frame, first=0):
    """An event a second. Its label, unless that is null, follows at once on the session's topic or is in the event."""
    log = []
    for at, row in enumerate(frame.iter_rows(named=True), first):
        late = row.pop("label") if session._label_topic else None
        log.append(Record(json.dumps(row).encode(), at, "events", at * 1000))
        log += [label(row["id"], at, late)] * (late is not None)
    for start in range(0, len(log), 100):
        session.take(batch := log[start : start + 100], 1e9)
        session.advance(batch[-1].timestamp / 1000)


def sampled(frame, share):
    chosen = pl.Series(np.random.default_rng(0).random(len(frame)) < share)
    return frame.with_columns(label=pl.when(chosen).then("label"))


def test_counts_that_fall_to_a_tenth_are_followed(caplog):
    def sales(count, seed, level):
        frame = table(count, seed=seed)
        return frame.with_columns(label=np.random.default_rng(seed).poisson(level * np.exp(frame["x"] / 2)))

    learner = Learner(trained(sales(1500, 0, 1.2), task="regression", preset="fast").first_version())
    process(learner, sales(1000, 1, 1.2))
    predictions = process(learner, sampled(fallen := sales(5000, 2, 0.12), 0.84))
    assert ALARM not in caplog.text and not learner.progress.rollbacks
    assert predictions[-1000:].mean() == pytest.approx(fallen["label"].mean(), abs=0.05)


@pytest.mark.parametrize("label_topic", ["labels", None])
@pytest.mark.parametrize("share", [0.84, 0.3])
def test_a_true_run_is_followed_where_only_some_events_ever_get_a_label(snapshot, share, label_topic, caplog):
    frame = table(2500, seed=1).with_columns(label=pl.when(pl.int_range(2500) < 1000).then("label").otherwise(1))
    play(joining(snapshot, label_topic, label_wait=60), sampled(frame, share))
    assert ALARM not in caplog.text


def test_a_bulk_of_one_class_is_no_alarm_while_the_other_events_wait(snapshot, caplog):
    session, frame = joining(snapshot, label_wait="30d"), table(2500, seed=1)
    play(session, frame[:500])
    play(session, frame[500:].with_columns(label=None), 500)
    for name, value in frame[500:].sort("label", maintain_order=True).select("id", "label").iter_rows():
        session.take([label(name, 3000, value)], 1e9)
    assert ALARM not in caplog.text and session.progress.label_outcomes["joined"] == 2500


@pytest.mark.parametrize("label_topic", ["labels", None])
@pytest.mark.parametrize("share", [1, 0.5])
def test_a_class_that_stops_being_reported_is_noticed_across_a_restart(snapshot, share, label_topic):
    session = joining(snapshot, label_topic, label_wait=60)
    frame = sampled(table(3000, seed=1), share).with_columns(x=0.0)  # so that the model is unsure of each label
    play(session, frame[:1000])
    assert session.promotable
    session = joining(stored(session.save(snapshot.header, 2, "time")), label_topic, label_wait=60)
    play(session, frame[1000:].with_columns(label=pl.when(label=1).then("label")), 1000)
    assert session.progress.join.only_class == "1" and not session.promotable
