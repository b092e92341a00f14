"""Events as people really send them, and their late labels."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepgbm.model import DeepGBMError
from deepgbm.model.data.schema import Schema
from deepgbm.model.model import Model
from deepgbm.online.records.codecs.json_predictions import encode_predictions
from deepgbm.online.records.events import EventDecoder
from deepgbm.online.records.merge import Merger, StreamClock
from deepgbm.online.records.record import MAX_RECORD_BYTES
from deepgbm.online.session import Session
from deepgbm.store.models import model_of
from deepgbm.stream import messages
from support import (
    assert_same_arrays,
    checksum,
    counts,
    event,
    joined,
    joining,
    label,
    records,
    rows_of,
)

GOOD = {"id": "a", "x": 3.5, "y": 1, "city": 7, "label": 1}
SCHEMA = Schema(task="binary", label="label", classes=("0", "1"), numeric=("x", "y"), categorical=("city",), id="id")
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=()), max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def decoded(*values, schema=SCHEMA):
    return EventDecoder(schema).decode(records(*values))


@pytest.mark.parametrize(
    "same",
    [
        dict(reversed(GOOD.items())),
        GOOD | {"unknown": {"nested": [1]}},
        GOOD | {"x": "3.5", "city": "7"},
        GOOD | {"y": 1.0, "city": 7.0},
        *(GOOD | {"label": word} for word in (True, "TRUE", "Yes", "1", 1.0)),
        b"\xef\xbb\xbf" + json.dumps(GOOD).encode(),
    ],
)
def test_spellings_that_mean_the_same(same):
    assert_same_arrays(decoded(same).rows.state(), decoded(GOOD).rows.state())


def test_events_and_tables_agree():
    assert_same_arrays(decoded(GOOD).rows.state(), rows_of(pl.DataFrame([GOOD]), SCHEMA).state())


@pytest.mark.parametrize("missing", [None, "", float("nan")])
def test_missing_values_are_as_absent_keys(missing):
    absent = decoded({"id": "a", "y": 1})
    assert_same_arrays(
        decoded({"y": 1, "x": missing, "city": missing, "label": missing}).rows.state(), absent.rows.state()
    )
    assert np.isnan(absent.rows.numbers[0, 0]) and not absent.bad_labels


def test_nested_fields_go_by_dotted_names_and_any_name_works():
    schema = Schema(task="regression", label="label", numeric=("user.age", 'a "b"\\'))
    events = decoded({"user": {"age": 30, "other": 1}, 'a "b"\\': 2}, {"user.age": 4}, schema=schema)
    np.testing.assert_array_equal(events.rows.numbers, [[30, 2], [4, np.nan]])
    assert events.unknown_keys == 1


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (GOOD | {"x": "cheap"}, "'x' is not a number"),
        (GOOD | {"x": [1]}, "'x' is not a number"),
        (GOOD | {"city": ["a"]}, "'city' is not a single value"),
        (GOOD | {"id": {"a": 1}}, "'id' is not a single value"),
        ({"other": 1}, "no key is a column"),
        ({}, "no key is a column"),
        (b'{"x": ', "broken JSON"),
        (b"", "broken JSON"),
        (b'{"city": "\xff"}', "not UTF-8"),
        (b"[1]", "not an object"),
        pytest.param(b'{"x":' + b"[" * 100_000, "nested", id="deep"),
        pytest.param(GOOD | {"city": "a" * MAX_RECORD_BYTES}, "larger than", id="large"),
    ],
)
def test_an_unusable_record_is_named_and_the_rest_go_on(value, reason):
    events = decoded(GOOD, value, GOOD | {"label": "maybe"}, None)
    [(record, why)] = events.unusable
    assert record.offset == 1 and reason in why
    assert [record.offset for record in events.records] == [0, 2]
    assert list(events.bad_labels) == [1] and "'label'" in events.bad_labels[1]
    assert events.tombstones == 1


@pytest.mark.parametrize("task", ["binary", "regression", "multiclass"])
@pytest.mark.parametrize("label_topic", [None, "labels"])
@given(
    st.lists(st.none() | st.binary(max_size=9) | st.dictionaries(st.sampled_from([*GOOD, "z"]), ANY_JSON), max_size=6)
)
@pytest.mark.integration
def test_whatever_comes_is_answered_and_counted_once(snapshots, task, label_topic, values):
    session = joining(snapshots(task), label_topic)
    answers = session.take(records(*values), 0)
    session.flush()
    assert sum(session.progress.outcomes.values()) + session.progress.waiting == len(values)
    answered = {record.offset for record in answers.records} | {record.offset for record, _ in answers.rejected}
    assert answered == {offset for offset, value in enumerate(values) if value is not None}
    assert np.isfinite(answers.predictions).all()
    assert all(json.loads(value) for value in messages.predictions(answers, encode_predictions).values)
    assert len(messages.dead_letters(answers.rejected, 2**20).values) == len(answers.rejected)


def test_labels_may_come_late_early_twice_or_never(snapshot):
    first = [label("early", 0), event("early", 1), event("late", 1), event("never", 1), event(7, 1), event(7, 2)]
    second = [label("late", 9), label("late", 10), label("7", 9), label("never", 12), label("stranger", 12)]
    progress = joined(snapshot, first, "restart", second, 100).progress
    assert counts(progress.outcomes) == {"learned": 3, "expired": 1, "duplicate": 1}
    assert counts(progress.label_outcomes) == {"joined": 3, "duplicate": 1, "unmatched": 2}


def test_with_a_default_label_events_are_learned_in_order_as_their_waits_end(snapshot):
    steps = [event("a", 0), event("b", 1), event("c", 2), label("b", 3), label("b", 4)], "restart"
    assert joined(snapshot, *steps, 10, default_label="no").progress.waiting == 3
    session = joined(snapshot, *steps, 13, default_label="no")
    assert session.vitals().recent.labels.tolist() == [0, 1, 0]
    assert counts(session.progress.label_outcomes) == {"joined": 1, "defaulted": 2, "duplicate": 1}


def test_beyond_the_cap_the_oldest_are_evicted_without_a_default_label(snapshot):
    progress = joined(snapshot, [event(n, n) for n in range(5)], max_waiting=3, default_label="0").progress
    assert (counts(progress.outcomes), progress.waiting) == ({"evicted": 2}, 3)


def test_scores_use_the_prediction_made_on_arrival(snapshot):
    session = joining(snapshot)
    on_arrival = session.take([event("a", 0)], 1e9).predictions
    session.take([record for n in range(600) for record in (event(n, 1), label(n, 1, 0))] + [label("a", 2)], 1e9)
    session.flush()
    assert session.vitals().recent.predictions[-1] == on_arrival[0] != session.take([event("b", 3)], 1e9).predictions[0]


@pytest.mark.parametrize(("lag", "slices"), [(100, 8), (10_000, 2)])
def test_a_backlog_goes_in_longer_slices_only_where_labels_lag_far_behind(snapshot, monkeypatch, lag, slices):
    monkeypatch.setattr("deepgbm.online.learning_session._SLICES_IN_LAG", 2)
    session = joining(snapshot, label_wait=100)
    session.take([event(n, 0, n) for n in range(10_000)], 1e9)
    session.take([label(10_000 - lag, 1)], 1e9)
    sizes = []
    take_slice = session._take_slice
    session._take_slice = lambda piece, clock: sizes.append(len(piece)) or take_slice(piece, clock)
    session.take([event(n, 2, n) for n in range(10_000, 14_096)], 1e9)
    assert len(sizes) == slices and session.progress.waiting == 14_095


def test_a_scorer_warms_up_without_learning(snapshot, monkeypatch):
    monkeypatch.setattr(Model, "learn", None)
    Session(model_of(snapshot), 1).warm_up()
    with pytest.raises(TypeError):
        joining(snapshot).warm_up()


def test_a_bad_late_label_is_rejected_by_field(snapshot):
    answers = joining(snapshot).take([label("a", 0, "maybe"), label(None, 0), label("a", 0, None)], 0)
    assert [why.split()[1] for _, why in answers.rejected] == ["'label'", "'id'", "'label'"]


def test_late_labels_need_an_id_column(snapshots):
    with pytest.raises(DeepGBMError, match="--id"):
        joining(snapshots(id=None))


@given(
    plan=st.lists(st.tuples(st.integers(20, 60), st.lists(st.integers(-15, 15), max_size=2)), min_size=4, max_size=12),
    size=st.sampled_from([1, 2, 5, 30]),
    restart=st.booleans(),
)
@pytest.mark.integration
def test_the_pairs_do_not_depend_on_batches_or_restarts(snapshot, plan, size, restart):
    log = [event(n, at, n) for n, (at, _) in enumerate(plan)]
    log += [label(n, at + delay) for n, (at, delays) in enumerate(plan) for delay in delays]
    log.sort(key=lambda record: record.timestamp)
    batches = [log[start : start + size] for start in range(0, len(log), size)]
    steps = [step for batch in batches for step in (batch, batch[-1].timestamp / 1000, *["restart"] * restart)]
    in_time = [(0, n) for n, (_, delays) in enumerate(plan) if any(abs(delay) <= 10 for delay in delays)]
    assert joined(snapshot, *steps).progress.learned_checksum == checksum(in_time)


def test_partitions_merge_by_time_and_wait_for_the_slowest():
    merger = Merger()
    merger.add("a", [event("", 1, 0), event("", 5, 1), event("", 9, 2)], np.array([1, 5, 9]))
    merger.add("b", [event("", 3, 10)], np.array([3]))
    assert [record.offset for record in merger.release({"b"}, 10)] == [0, 10]
    assert [record.offset for record in merger.release((), 10)] == [1, 2]


def test_a_replays_clock_runs_on_from_its_newest_record():
    clock = StreamClock(-np.inf, 1000)
    clock.note(50, 1001)
    clock.note(90, 1004)
    assert [clock.at(moment) for moment in (1000, 1003, 1010)] == [-np.inf, 52, 96]
