"""What changed in the events, as the log and `status` tell it."""

import json
import logging
import re

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.monitoring.status import status_of
from deepgbm.store.directory import VersionStore
from scripts.local_kafka import free_port
from support import deepgbm, encoded, joining, label, metrics, records, stored, table

CHANGES = {
    "unit": (lambda rows: rows.with_columns(x=pl.col("x") * 100), "x", "times its usual size"),
    "range": (lambda rows: rows.with_columns(y=pl.col("y") + 1), "y", "has shifted"),
    "missing": (lambda rows: rows.drop("city"), "city", "is missing in 100%"),
    "categories": (lambda rows: rows.with_columns(pl.col("city").str.to_uppercase()), "city", "new to the model"),
    "unknown_key": (lambda rows: rows.rename({"city": "city_id"}), "city", "'city_id' is no column"),
    "labels": (lambda rows: rows.drop("label"), "label", "labels have stopped"),
}


def take(session, rows):
    for piece in rows.iter_slices(700):
        session.take(records(*encoded(piece)), 0)


@pytest.mark.parametrize("kind", CHANGES)
@pytest.mark.integration
def test_a_change_is_named_once_outlives_a_restart_and_ends(snapshot, kind, caplog):
    change, column, text = CHANGES[kind]
    take(session := joining(snapshot, None), table(3000, seed=1))
    take(session, change(table(7000, seed=2)))
    assert (kind, column) in [(change.kind, change.column) for change in session.progress.changes]
    assert {change.column for change in session.progress.changes} == {column}
    take(session, change(table(3000, seed=3)))
    assert caplog.text.count(text) == 1
    take(session := joining(stored(session.save(snapshot.header, 2, "time")), None), change(table(2100, seed=4)))
    assert all(change.ongoing for change in session.progress.changes) and len(session.progress.changes) <= 2
    take(session, table(6200, seed=5))
    assert not any(change.ongoing for change in session.progress.changes)


def test_a_steady_stream_raises_nothing(snapshot, caplog):
    caplog.set_level(logging.WARNING)
    take(session := joining(snapshot, None), table(40_000, seed=1))
    assert not (session.progress.changes or session.progress.dead_letters or caplog.text)


def test_late_labels_that_stop_are_named_and_a_usual_pause_is_not(snapshot):
    session = joining(snapshot)
    for night, events in enumerate((2100, 8200, 8200, 24_000)):
        take(session, table(events, seed=night, first=100_000 * night).drop("label"))
        assert [change.ongoing for change in session.progress.changes] == [[], [True], [False], [False, True]][night]
        session.take([label(f"e{100_000 * night + n}", 0) for n in range(100)], 0)


def test_the_reasons_for_dead_letters_are_bounded(snapshot, model, caplog):
    session = joining(snapshot, None)
    session.take(records(*({"x": f"word {n}"} for n in range(30)), {"x": 1, "label": 7}), 0)
    session.take(records(*(b"\0" + n.to_bytes(4) for n in range(1, 40))), 0)
    VersionStore(model).write(session.save(snapshot.header, 2, "time"))
    letters = status_of(VersionStore(model))["dead_letters"]
    assert letters["field 'x' is not a number"] == 30 and sum(letters.values()) == 70 and len(letters) == 3
    assert caplog.text.count("is not a number") == 1


def test_status_follows_a_running_learner_and_outlives_it(model, pipeline, broker):
    def status():
        return json.loads(deepgbm("status", model, "--json").stdout)

    assert status()["learner"]["state"] == "stopped"
    topics, port = pipeline(), free_port()
    learner = topics.start("run", model, "--metrics-port", port, "--lease-seconds", 2)
    broker.send(topics.events, encoded(table(6200, seed=1).with_columns(x=pl.col("x") / 1000)))
    topics.catch_up(learner)
    live = learner.wait_for(
        lambda: (found := status())["behind"]["records"] == {topics.events: 0} and found, "its note"
    )
    assert live["learner"]["state"] == "learning" and live["changes"][0]["column"] == "x"
    assert metrics(port)["deepgbm_changed x unit"] == 1
    assert learner.stop() == 0
    deepgbm("pin", model, 1)
    printed, ended = deepgbm("status", model).stdout, status()
    assert "'x' is 0.001 times its usual size" in printed and "version 1: it is pinned" in printed
    assert ended["learner"]["state"] == "stopped" and ended["against_frozen"]["verdict"] == "better"
    assert np.isfinite(ended["against_frozen"]["high"])


def test_odd_and_many_unknown_keys_neither_spoil_a_version_nor_hide_a_renamed_one(snapshot):
    session, unused = joining(snapshot, None), {f"unused {n}": 1 for n in range(60)}
    session.take(
        records({"x": 1, "\ud83d": 1}, {"\ud83d": {"x": 1, "y": 1}}, {"x": 1} | unused, {"x": 1, "City": "a"}), 0
    )
    progress = stored(session.save(snapshot.header, 2, "time")).header.progress
    assert progress.dead_letters and ("City", "city") in [(change.key, change.column) for change in progress.changes]


@pytest.mark.integration
def test_a_shift_within_the_same_range_says_where_the_values_have_gone(snapshot, caplog):
    inward = pl.when(pl.col("y").is_between(0, 1.1)).then(-pl.col("y")).otherwise("y")
    take(joining(snapshot, None), table(9000, seed=2).with_columns(y=inward))
    now, before = re.search(
        r"'y' has shifted: (\d+)% of its values are at most \S+, and (\d+)% were", caplog.text
    ).groups()
    assert int(now) > int(before) + 20


@pytest.mark.integration
def test_more_labels_than_events_are_no_percentage(snapshot, caplog):
    take(session := joining(snapshot), table(100, seed=1).drop("label"))
    session.take([label(f"e{n % 100}", 0) for n in range(8000)], 0)
    take(session, table(12_000, seed=2, first=100).drop("label"))
    assert "after 391 for every 100 events" in caplog.text
