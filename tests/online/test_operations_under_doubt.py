"""An operator's request promotes no wrong labels, forgets no last good state, and lifts no pin by the way."""

import functools

import numpy as np
import polars as pl
import pytest

from deepgbm.learner.settings import PolicySettings
from deepgbm.model.data.column_change import ColumnChange
from deepgbm.online import Predictor
from deepgbm.online.learning_session import LearningOptions
from deepgbm.online.records.router import InputSettings
from deepgbm.online.requests import submit
from deepgbm.online.resume import open_session
from deepgbm.store.directory import VersionStore
from deepgbm.store.requests import new_request
from deepgbm.stream.following import Following
from support import encoded, records, rows_of, table, trained

CHANGES = {
    "ignore": ColumnChange(add=(("token", "ignored"),)),
    "rename": ColumnChange(rename=(("x", "w"),)),
    "add": ColumnChange(add=(("z", "numeric"), ("shop", "entity"))),
    "drop": ColumnChange(drop=("y",)),
}


def events(count, seed, task="binary"):
    frame = table(count, task, seed, first=100_000 * seed)
    return frame.with_columns(at=1_700_000_000 + 60 * (10_000 * seed + pl.int_range(count)))


def flood(count, seed):
    return events(count, seed).with_columns(label=1 - pl.col("label"))


def positives_only(count, seed):
    return events(count, seed).with_columns(pl.when(pl.col("label") == 1).then("label"))


@functools.cache
def first(task):
    return trained(events(1500, 0, task), time="at", entity=["city"]).first_version()


def started(folder, task="binary"):
    (store := VersionStore(folder)).write(first(task))
    return store


def learn(store, frame):
    """A learner's run, which ends in a version."""
    latest = store.latest()
    session = open_session(store, latest, LearningOptions())
    session.take(records(*encoded(frame)), 2e9)
    session.flush()
    store.write(session.save(latest.header, latest.header.version + 1, "time"))
    return store.latest().header


def change(store, columns):
    return submit(store, new_request("columns"), columns)


def accuracy(store):
    probe = events(500, 9)
    predicted = Predictor(store.directory).predict(probe)["prediction"]
    return ((predicted > 0.5) == probe["label"]).mean()


@pytest.mark.parametrize("name", CHANGES)
def test_a_flood_is_still_withheld_and_undone_after_a_change_of_columns(name, tmp_path):
    good = learn(store := started(tmp_path), events(1000, 1)).version
    assert learn(store, flood(1500, 2)).serving == good
    assert change(store, CHANGES[name]).serving == good
    assert learn(store, flood(1000, 3)).serving == good
    header = learn(store, events(1000, 4))
    assert (header.serving, header.progress.rollbacks) == (header.version, 1)
    assert header.progress.undone >= 2500
    assert accuracy(store) > 0.85


def test_a_flood_that_goes_on_after_a_rollback_is_not_promoted(tmp_path):
    good = learn(store := started(tmp_path), events(1000, 1)).version
    learn(store, flood(1000, 2))
    rolled_back = submit(store, new_request("rollback", good)).version
    assert learn(store, flood(1500, 3)).serving == rolled_back


def test_dropping_the_column_that_told_most_is_not_taken_for_a_flood(tmp_path):
    learn(store := started(tmp_path), events(1000, 1))
    header = change(store, ColumnChange(drop=("x", "city")))
    assert header.serving == header.version
    header = learn(store, events(1500, 2))
    assert (header.serving, header.progress.rollbacks) == (header.version, 0)


def test_a_change_while_paused_and_one_class_is_reported_promotes_nothing(tmp_path):
    store = started(tmp_path)
    assert learn(store, positives_only(600, 1)).serving == 1
    submit(store, new_request("pause"))
    header = change(store, CHANGES["add"])
    assert (header.serving, header.progress.paused) == (1, True)


def test_a_learner_keeps_its_pin_across_changes_of_columns(tmp_path):
    def published(frame):
        session = open_session(store, store.latest(), LearningOptions())
        return session.predict(rows_of(frame, session.schema))

    submit(store := started(tmp_path), new_request("pin", 1))
    learn(store, flood(1000, 1))
    before = published(probe := events(300, 2))
    for name in ("ignore", "rename", "add"):
        assert change(store, CHANGES[name]).serving == 1
    np.testing.assert_allclose(published(probe.rename({"x": "w"})), before, atol=0.01)
    for columns in (CHANGES["drop"], ColumnChange(add=(("y", "categorical"),), rename=(("w", "v"),))):
        assert change(store, columns).serving == 1
    assert np.abs(published(probe.rename({"x": "v"})) - before).mean() < 0.1


def test_labels_that_were_rolled_back_set_no_quantile(tmp_path):
    learn(store := started(tmp_path, "regression"), events(1000, 1, "regression"))
    learn(store, events(1500, 2, "regression").with_columns(label=200 - pl.col("label")))
    header = learn(store, events(800, 3, "regression"))
    assert (header.serving, header.progress.rollbacks) == (header.version, 1)
    probe = events(2000, 4, "regression")
    bounds = Predictor(tmp_path).predict(probe, quantiles=0.9)["quantile_0.9"]
    assert (probe["label"] <= bounds).mean() == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_scorer_that_stays_with_an_older_version_reads_the_new_columns(pinned, tmp_path):
    def scored(frame):
        messages = following.session().take(records(*encoded(frame)), 2e9).messages()
        return np.array([(message.prediction, message.quantiles["0.9"]) for message in messages]).T

    good = learn(store := started(tmp_path, "regression"), events(1000, 1, "regression")).version
    if pinned:
        submit(store, new_request("pin", good))
    learn(store, events(1500, 2, "regression").with_columns(label=200 - pl.col("label")))
    following = Following(store, "scorer", InputSettings(), PolicySettings(quantiles=[0.9]))
    for columns in CHANGES.values():
        header = change(store, columns)
        following._follower.refresh()
        following._renew_quantiles()
        assert (following.current.header.version, following.current.header.origin) == (good, header.origin)
    probe = events(1000, 3, "regression")
    predictions, bounds = scored(probe.rename({"x": "w"}).drop("y"))
    assert np.corrcoef(predictions, probe["label"])[0, 1] > 0.9
    assert (probe["label"].to_numpy() <= bounds).mean() == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("request_", [("columns", 0, CHANGES["add"]), ("rollback", 1, None)])
def test_one_class_is_still_suspect_after_a_request(request_, tmp_path):
    action, version, enclosed = request_
    learn(store := started(tmp_path), positives_only(600, 1))
    served = submit(store, new_request(action, version), enclosed).serving
    header = learn(store, positives_only(10, 2))
    assert (header.serving, header.progress.join.only_class) == (served, "1")
