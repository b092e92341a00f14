"""Repeated events, labels of one class, and the join in `backtest` and `capture`."""

import json

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.report import Observer
from deepgbm.learner.labels.join import default_label
from deepgbm.learner.monitoring.status import status_of
from deepgbm.learner.settings import JoinSettings
from deepgbm.model import DeepGBMError
from deepgbm.model.data.schema import Reading, Schema
from deepgbm.online.capture.builder import TableBuilder
from deepgbm.online.evaluation import api
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.records.router import InputSettings
from deepgbm.store.directory import VersionStore
from support import QUICK, Record, counts, event, joined, joining, label, table, trained


def test_an_event_that_is_sent_again_is_known_after_a_restart_and_the_next_of_its_id_is_learned(snapshot):
    other = Record(b'{"id": "a", "x": 2}', 2, "events", 200_000)
    steps = [event("a", 0), label("a", 10)], "restart", [event("a", 100, 1), other, label("a", 210, 0)]
    session = joined(snapshot, *steps, label_wait=3600)
    assert counts(session.outcomes) == {"learned": 2, "duplicate": 1}
    recent = session.vitals().recent
    assert (recent.numbers[:, 0].tolist(), recent.labels.tolist()) == ([1, 2], [1, 0])


@pytest.mark.parametrize(("classes", "given", "index"), [(("3.1", "3.10"), "3.1", 0), (("EU", "NA"), "NA", 1)])
def test_the_default_label_is_read_as_the_tables_labels_are(classes, given, index):
    schema = Schema(task="binary", label="label", classes=classes, reading=Reading(missing_in={"label": ("",)}))
    assert default_label(schema, JoinSettings(default_label=given)) == index
    with pytest.raises(DeepGBMError, match="missing label"):
        default_label(schema, JoinSettings(default_label=""))


def reported(session, frame, kept, first=0):
    """Only the labels that `kept` accepts are sent, late if the session has a topic for them."""
    records, predictions = [], []
    for at, row in enumerate(frame.iter_rows(named=True), first):
        value = row.pop("label")
        in_event = {"label": value} if kept(value) and not session._label_topic else {}
        records.append(Record(json.dumps(row | in_event).encode(), at, "events", at * 1000))
        records += [label(row["id"], at, value)] * (kept(value) and not in_event)
    for start in range(0, len(records), 20):
        predictions.append(session.take(records[start : start + 20], 1e9).predictions)
        session.flush()
    return np.concatenate(predictions)


@pytest.mark.parametrize("label_topic", ["labels", None])
@pytest.mark.parametrize(("task", "only"), [("binary", 1), ("binary", 0), ("multiclass", "mid")])
@pytest.mark.integration
def test_labels_of_one_class_never_reach_a_caller_and_status_names_the_cause(
    snapshots, task, only, label_topic, tmp_path
):
    snapshot, frame = snapshots(task), table(2000, task, seed=5)
    expected = joining(snapshot, None).predict(Replay.read(frame, {"label": "label", "id": "id"}, Observer()).rows)
    session = joining(snapshot, label_topic)
    predictions = reported(session, frame, lambda value: value == only)
    np.testing.assert_allclose(predictions.mean(axis=0), expected.mean(axis=0), atol=0.04)
    store = VersionStore(tmp_path)
    store.write(snapshot)
    store.write(session.save(snapshot.header, 2, "time"))
    status = status_of(store)
    assert not session.promotable and status["served"]["version"] == 1 and not status["against_frozen"]["verdict"]
    assert f"nearly every label is '{only}'" in status["join"]["text"] and "--default-label" in status["join"]["text"]

    reported(session, table(600, task, seed=6, first=2000), lambda _: True, 2000)
    assert session.promotable and session.progress.undone > 300


def test_amounts_that_are_reported_only_for_sales_are_not_promoted():
    def sales(seed):
        return table(1500, "regression", seed).with_columns(label=(pl.col("label") - 120).clip(0))

    session = joining(trained(sales(0)).first_version())
    reported(session, sales(1), lambda value: value > 0)
    assert not session.promotable and session.progress.join.only_class == "not 0"


def test_a_sample_of_honest_labels_is_learned(snapshot):
    session, random = joining(snapshot), np.random.default_rng(0)
    frame = table(3000, seed=5).with_columns(label=pl.when(pl.Series(random.random(3000) < 0.3)).then("label"))
    reported(session, frame, lambda value: value is not None)
    assert session.promotable and not session.progress.rollbacks


@pytest.mark.parametrize("fan_out", [False, True])
@pytest.mark.integration
def test_a_backtest_never_scores_a_repeated_row(fan_out):
    noise = table(1500).with_columns(label=table(1500, seed=9)["label"], city=pl.int_range(1500).cast(str).str.tail(2))
    frame = noise[np.arange(1500).repeat(2)]
    frame = frame.with_columns(y=pl.Series(np.random.default_rng(0).normal(size=3000))) if fan_out else frame
    result = api.backtest(frame, label="label", id="id", block=1, peers="none", **QUICK)
    assert result.scores["learning model"]["log_loss"] > 0.68 and "1,500 rows repeat" in result.html()


def test_a_backtest_keeps_the_rows_of_an_id_that_names_many_events():
    frame = table(1000).with_columns(id=pl.int_range(1000) % 20)
    assert not np.isnan(Replay.read(frame, {"label": "label", "id": "id"}, Observer()).rows.labels).any()


def test_a_backtest_scores_by_the_tables_labels_and_names_a_wait_that_most_miss():
    at = pl.int_range(2500)
    frame = table(2500).with_columns(at=at, known=pl.when(label=1).then(at + 30 + 300 * (at % 4 > 0)))
    settings = {"event_time": "at", "label_time": "known", "label_wait": 100, "default_label": 0}
    result = api.backtest(frame, label="label", peers="none", **settings, **QUICK)
    assert result.scores["learning model"]["log_loss"] > 0.7 and "after --label-wait 1.67m" in result.verdict


@pytest.mark.parametrize("wide", ["a map", "one record"])
def test_capture_leaves_out_rare_keys_and_names_their_field(tmp_path, caplog, wide):
    rows = [{"x": n} | ({"coupon": "A"} if n % 200 == 0 else {}) for n in range(3000)]
    for n in range(3000 if wide == "a map" else 1):
        rows[n]["extra"] = {f"k{key}": 1 for key in ([n] if wide == "a map" else range(10_001))}
    builder = TableBuilder(InputSettings(), None, None, JoinSettings(), tmp_path)
    builder.add([Record(json.dumps(row).encode()) for row in rows], None)
    builder.write(tmp_path / "table.parquet", {}, {})
    assert pl.read_parquet(tmp_path / "table.parquet").columns == ["x", "coupon", "record_time"]
    assert "mostly inside 'extra'" in caplog.text
