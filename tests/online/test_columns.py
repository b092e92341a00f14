"""Changing the columns of a model that keeps what it has learned."""

import functools
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

from deepgbm.learner.monitoring.status import status_of
from deepgbm.learner.settings import PolicySettings
from deepgbm.model.data.column_change import ColumnChange
from deepgbm.model.errors import DeepGBMError
from deepgbm.online import OnlineModel, Predictor
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.operations import carry_out
from deepgbm.store.directory import VersionStore
from deepgbm.store.models import model_of
from deepgbm.store.requests import new_request
from deepgbm.store.segments import applied
from support import (
    ITEMS,
    assert_same_arrays,
    counts,
    deepgbm,
    encoded,
    joining,
    label,
    posts,
    records,
    rows_of,
    shown_items,
    stored,
    table,
    trained,
)

ROLES = {"z": "numeric", "shop": "categorical", "note": "text", "flags": "list", "user": "entity"}


def events(count, task="binary", seed=1, decides=None):
    """With a column of each role that the first model has, and one that it lacks. `decides` alone sets the label."""
    random, frame = np.random.default_rng(seed), table(count, task, seed, first=100_000 * seed)
    frame = frame.hstack(posts(count, seed=seed).select("title", "tags"))
    draws = {name: random.integers(20, size=count) for name in ROLES}
    frame = frame.with_columns(
        at=1_700_000_000 + 60 * (10_000 * seed + pl.int_range(count)),
        door=pl.Series(random.integers(5, size=count)).cast(pl.String) + "d",
        z=1000.0 + draws["z"] + random.random(count),
        shop=pl.Series([f"s{n}" for n in draws["shop"]]),
        note=pl.Series([f"the word is w{n} for event {place}" for place, n in enumerate(draws["note"])]),
        flags=pl.Series([[f"f{n}", "any"] for n in draws["flags"]]),
        user=pl.Series([f"u{n}" for n in draws["user"]]),
    )
    return frame.with_columns(label=pl.Series(draws[decides] < 10).cast(int)) if decides else frame


@functools.cache
def first(task="binary", rich=True):
    frame = events(1200, task, 0).drop(*ROLES, *[] if rich else ["title", "tags", "door"])
    return trained(
        frame, time="at", token_megabytes=1, **{"entity": ["city"]} if rich else {"memory": False}
    ).first_version()


def changed(version, **change):
    header = version.header.successor(version.header.version + 1, "request")
    current = type(version)(header, version.arrays, version.logs)
    return stored(carry_out(new_request("columns"), current, ColumnChange(**change)))


def predicted(version, frame):
    session = LearningSession(version)
    return session.predict(rows_of(frame, session.schema))


def after(version, frame):
    session = joining(version, None)
    session.take(records(*encoded(frame)), 2e9)
    return stored(session.save(version.header, version.header.version + 1, "time"))


@pytest.mark.parametrize("task", ["binary", "regression", "multiclass"])
@pytest.mark.parametrize("rich", [False, True])
def test_added_columns_leave_the_predictions_as_they_were(task, rich):
    version, frame = after(first(task, rich), events(300, task)), events(200, task, 2)
    new = changed(version, add=tuple(ROLES.items()))
    for served in (model_of, lambda saved: model_of(saved).for_serving()):
        ours, theirs = (
            served(saved).predictions(rows_of(frame, saved.header.origin.schema)) for saved in (new, version)
        )
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=0.01)
    np.testing.assert_allclose(predicted(new, frame), predicted(version, frame), rtol=0.01, atol=0.03)
    assert after(new, events(700, task, 3)).header.progress.outcomes["learned"] > 700


@pytest.mark.parametrize("rich", [False, True])
@pytest.mark.parametrize("name", ROLES)
def test_an_added_column_is_learned(name, rich):
    version = changed(first(rich=rich), add=((name, ROLES[name]),))
    version, frame = after(version, events(6000, decides=name)), events(300, seed=2, decides=name)
    assert np.mean((predicted(version, frame)[:, 0] > 0.5) == frame["label"].to_numpy()) > 0.9
    assert any(name in feature for feature in model_of(version).importance())


def test_a_changed_model_saves_restores_and_follows_deltas():
    version = changed(first("regression"), add=tuple(ROLES.items()), drop=("y",))
    options = LearningOptions(policy=PolicySettings(quantiles=[0.9]))
    steady, arrays = LearningSession(version, options), {}
    for seed in (1, 2, 3):
        steady.take(records(*encoded(events(300, "regression", seed))), 2e9)
        arrays = applied(arrays, changes := steady.save_changes(version.header, 3, "time").arrays)
    saved, more = stored(steady.save(version.header, 3, "time")), records(*encoded(events(300, "regression", 4)))
    assert_same_arrays({name: arrays[name] for name in changes}, saved.arrays)
    np.testing.assert_allclose(
        *(session.take(more, 2e9).predictions for session in (steady, LearningSession(saved, options))), 1e-3
    )


@pytest.mark.parametrize("old", ["x", "city", "title", "tags", "at"])
def test_both_names_are_read_after_a_rename(old):
    version, frame = after(first(), events(300)), events(100, seed=2)
    new = changed(changed(version, rename=((old, "second"),)), rename=(("second", "third"),))
    expected = joining(version, None).take(records(*encoded(frame.drop(*ROLES))), 2e9).predictions
    for name in (old, "second", "third"):
        renamed_frame, session = frame.drop(*ROLES).rename({old: name}), joining(new, None)
        np.testing.assert_allclose(predicted(new, renamed_frame), predicted(version, frame), atol=1e-6)
        np.testing.assert_allclose(session.take(records(*encoded(renamed_frame)), 2e9).predictions, expected, atol=0.02)
        assert session.progress.unknown_keys == new.header.progress.unknown_keys


def test_a_table_may_have_both_names_and_lack_an_added_column(model):
    frame = table(100, seed=1)
    before = (online := OnlineModel(model)).predict(frame)["prediction"]
    online.change_columns(add=["tags:list"], rename={"x": "w", "city": "town"})
    halves = [pd.DataFrame(half.to_dicts()) for half in (frame[:50], frame[50:].rename({"x": "w", "city": "town"}))]
    for rows in (pd.concat(halves), pd.concat(halves).assign(tags=[["a"]] * 100)):
        np.testing.assert_allclose(online.predict(rows)["prediction"], before, atol=0.01)


def test_a_new_bootstrap_says_what_is_lost_and_follows_renames(model, tmp_path):
    OnlineModel(model).change_columns(rename={"x": "w"})
    table(1500, seed=1).rename({"x": "w", "city": "town"}).write_csv(tmp_path / "new.csv")
    flags = "--label", "label", "--out", model, "--replace", "--force", "--trees", 12, "--distill-steps", 30
    printed = deepgbm("bootstrap", tmp_path / "new.csv", *flags)
    assert "'town' is taken to be its 'city'" in printed.stdout + printed.stderr and "is lost" in printed.stdout
    old, new = (Predictor(model).predict([{name: 2, "town": "c7"}])["prediction"][0] for name in "xw")
    assert old == new > 0.9


@pytest.mark.parametrize("by_id", [False, True])
def test_compare_takes_a_file_of_predictions(model, tmp_path, by_id):
    (frame := table(600, seed=1)).write_csv(tmp_path / "rows.csv")
    nightly = frame.select("id", prediction=0.01 + 0.98 * pl.col("label"))
    (nightly.reverse() if by_id else nightly.drop("id")).write_csv(tmp_path / "nightly.csv")
    found = json.loads(deepgbm("compare", tmp_path / "nightly.csv", model, tmp_path / "rows.csv", "--json").stdout)
    assert found["verdict"] == "worse"
    assert found["scores"][str(tmp_path / "nightly.csv")]["log_loss"] == pytest.approx(0.01, abs=1e-3)


@pytest.mark.parametrize("default", [{}, {"default_label": "0"}])
def test_waiting_events_carry_over_a_change_and_its_rollback(default):
    version, frame = first(), events(600).drop(*ROLES)
    (session := joining(version, label_wait=10, **default)).take(records(*encoded(frame.drop("label"))), 2e9)
    waiting = stored(session.save(version.header, 2, "time"))
    new = changed(waiting, rename=(("city", "town"), ("x", "w")), drop=("y",), add=(("z", "numeric"),))
    for saved in (new, stored(carry_out(new_request("rollback", 1), new, version))):
        session = joining(saved, label_wait=10, **default)
        session.take([label(name, 1, value) for name, value in frame.select("id", "label").iter_rows()], 2e9)
        session.advance(1e6), session.flush()
        recent, expected = session.vitals().recent, rows_of(frame.with_columns(z=None), session.schema)
        assert counts(session.outcomes) == {"learned": 600}
        np.testing.assert_array_equal(np.sort(recent.categories, axis=0), np.sort(expected.categories, axis=0))
        np.testing.assert_array_equal(np.sort(recent.numbers[:, 0]), np.sort(expected.numbers[:, 0]))
        assert not np.isnan(recent.remembered[:, 1]).all()


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("names", [("y",), ("title",), ("title", "tags"), ("door",), ("city", "door"), ("x", "y")])
def test_a_model_goes_on_without_dropped_columns(task, names):
    version, frame = changed(first(task), drop=names), events(400, task, 2).drop(*ROLES)
    ours, theirs = predicted(version, frame.drop(*names)), predicted(first(task), frame)
    np.testing.assert_array_equal(ours, predicted(version, frame))
    assert np.abs(ours - theirs).mean() < (0.35 if {"x", "city"} & {*names} else 0.08)
    assert np.abs((ours - theirs).mean(axis=0)).max() < 0.08
    assert not after(version, frame).header.progress.unknown_keys


def test_a_model_that_chooses_goes_on_after_a_change(chooser, tmp_path):
    VersionStore(tmp_path).write(chooser)
    (model := OnlineModel(tmp_path)).change_columns(["z:numeric"], {"item": "sku"}, ["price"])
    model.learn(shown_items(300, 1).with_columns(z=1.0))
    renamed = [{"sku": item["item"]} for item in ITEMS]
    answer = model.choose({"segment": "s1", "candidates": renamed, "colour": 1}, value="prediction * length(item)")
    assert (answer["chosen"][0]["index"], answer["ignored"]) == (1, ["colour"])


@pytest.mark.parametrize("rich", [False, True])
def test_an_added_class_starts_rare_and_is_learned(rich):
    def with_class(frame):
        return frame.with_columns(label=pl.when(pl.col("y") > 0.5).then(pl.lit("new")).otherwise("label"))

    version, frame = first("multiclass", rich), events(300, "multiclass", 2)
    new = changed(version, add=(("new", "class"),))
    np.testing.assert_allclose(predicted(new, frame)[:, :3], predicted(version, frame), atol=0.03)
    new = after(new, with_class(events(3000, "multiclass")))
    assert np.mean((predicted(new, frame).argmax(axis=1) == 3) == (frame["y"] > 0.5).to_numpy()) > 0.9
    progress = carry_out(new_request("rollback", 1), new, version).header.progress
    assert progress.pending + progress.outcomes["learned"] + progress.outcomes["bad_label"] == 3000


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"add": ["x:numeric"]}, "'x' is taken"),
        ({"add": ["x"]}, "'x' is taken"),
        ({"add": ["label:numeric"]}, "it is the label"),
        ({"add": ["a:numeric", "a:text"]}, "'a' is taken"),
        ({"add": ["a:number"]}, "no role; give one of numeric"),
        ({"add": ["a"]}, "give its role"),
        ({"add": ["a:entity"]}, "without --time"),
        ({"add": ["a:class"]}, "only a multiclass"),
        ({"rename": {"x": "id"}}, "it is the id"),
        ({"rename": {"id": "a"}}, "which is the id"),
        ({"rename": {"x": "a"}, "add": ["x:numeric"]}, "still read as 'a'"),
        ({"drop": ["citty"]}, "no column of the model; the nearest is 'city'"),
        ({"drop": ["label"]}, "which is the label"),
        ({"drop": ["x", "y", "city"]}, "last feature"),
        ({}, "give a column"),
    ],
)
def test_a_bad_change_is_refused_and_changes_nothing(model, change, why):
    (online := OnlineModel(model)).learn(table(10))
    with pytest.raises(DeepGBMError, match=why):
        online.change_columns(**change)
    assert VersionStore(model).numbers() == [1]


def test_status_proposes_each_change_and_keeps_no_value(model, snapshot):
    frame = events(3000, decides="z").drop("title", "tags", "at", "door").rename({"city": "place", "y": "height"})
    frame = frame.with_columns(
        token=pl.format("secret-{}", pl.int_range(3000)), shop=pl.when(pl.col("x") > 0).then("shop")
    )
    (store := VersionStore(model)).write(version := after(snapshot, frame))
    found = {entry["key"]: entry for entry in status_of(store)["unknown_keys"]}
    roles = ROLES | {"user": "categorical", "token": "ignored", "place": "categorical", "height": "numeric"}
    assert {key: entry["role"] for key, entry in found.items()} == roles
    assert {key: entry["replaces"] for key, entry in found.items() if entry["replaces"]} == {
        "place": "city",
        "height": "y",
    }
    assert found["z"]["gain"] > 0.3 and found["user"]["gain"] < 0.01
    assert found["shop"]["share"] == pytest.approx(0.5, abs=0.05)
    assert found["place"]["command"] == f"deepgbm columns {model} --rename city=place"
    assert not any(b"secret-" in array.tobytes() for array in version.arrays.values())
    assert "secret-" not in json.dumps(status_of(store))
    OnlineModel(model).change_columns(["z", "note"])
    assert Predictor(model)._session.schema.by_kind["text"] == ("note",)
    assert "z" not in [entry["key"] for entry in status_of(store)["unknown_keys"]]


def test_the_python_api_infers_a_role_from_what_it_has_learned(model):
    (online := OnlineModel(model)).learn(table(300, seed=1).with_columns(coupon=pl.lit("none")))
    assert online.change_columns(add=["coupon"]) == 3
    assert VersionStore(model).latest().header.origin.schema.categorical == ("city", "coupon")
