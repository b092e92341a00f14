"""The join's promise: `run` live, `run` on a backlog, `backtest` and `capture` pair the same events and labels."""

import asyncio
import json
import math
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from aiokafka import TopicPartition

from deepgbm.bootstrap.report import Observer
from deepgbm.learner.labels.join import default_label
from deepgbm.learner.monitoring.status import status_of
from deepgbm.learner.settings import JoinSettings
from deepgbm.model import DeepGBMError
from deepgbm.model.data.schema import Reading, Schema
from deepgbm.online.capture.builder import TableBuilder
from deepgbm.online.evaluation import api
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.run import stream
from deepgbm.online.records import timestamps
from deepgbm.online.records.record_batch import RecordBatch
from deepgbm.online.records.router import InputSettings
from deepgbm.store.directory import VersionStore
from deepgbm.stream.kafka import reader
from deepgbm.stream.kafka.unpacking import Unpacked
from support import QUICK, Record, counts, event, joined, joining, label, table, trained

START, WAIT, YEAR = 1.7e9, 3600, 365 * 86_400
PARTITIONS = [TopicPartition(topic, index) for topic in ("events", "labels") for index in range(2)]


def simulated(seed, gap, delay, wrong_clocks):
    """30 machines send events under their own ids. Returns each partition's records with the moments at which they
    were written, and the label of each event that gets one in time, by its `x`."""
    random, written, truth = np.random.default_rng(seed), [], {}
    for x in range(600):
        machine, turn = x % 30, x // 30
        at = START + turn * gap + machine * gap / 30
        written += [(at + again, "events", {"id": f"m{machine}", "x": x}) for again in (0, 20)[: 1 + (x % 7 == 0)]]
        if random.random() < 0.8:
            value = int(random.integers(2))
            written.append((at + delay, "labels", {"id": f"m{machine}", "label": value}))
            truth |= {x: value} if delay <= WAIT else {}
    logs = {partition: [] for partition in PARTITIONS}
    for at, topic, fields in sorted(written, key=lambda own: own[0]):
        log = logs[TopicPartition(topic, index := int(fields["id"][1:]) % 2)]
        log.append((at, Record(json.dumps(fields).encode(), len(log), topic, round(at * 1000), index)))
    spoilt = set()
    for log in logs.values() if wrong_clocks else ():
        first, error = random.integers(20, 150), random.choice([70 * YEAR, 100 * gap, -YEAR])
        for _, record in log[first : first + random.integers(1, 9)]:
            record.timestamp += int(1000 * error)
            spoilt.add(json.loads(record.value)["id"])
    return logs, truth, spoilt


class Topics:
    """A consumer whose fetches end anywhere. It sees a record once the clock has reached the time of its writing."""

    def __init__(self, logs, seed, now):
        self.logs, self.random, self.now = logs, np.random.default_rng(seed), now
        self.positions = dict.fromkeys(logs, 0)
        self.assign = self.seek = self.pause = self.resume = lambda *_: None

    async def getmany(self, **_):
        fetched = {}
        for partition, at in self.positions.items():
            self.positions[partition] = min(at + self.random.integers(90), self.last_stable_offset(partition))
            if records := [record for _, record in self.logs[partition][at : self.positions[partition]]]:
                fetched[partition] = Unpacked(RecordBatch.of(records))
        return fetched

    async def position(self, partition):
        return self.positions[partition]

    def last_stable_offset(self, partition):
        return sum(at <= self.now for at, _ in self.logs[partition])

    def last_poll_timestamp(self, partition):
        return self.now * 1000


def batches(logs, seed, live, monkeypatch):
    moments = sorted({at for log in logs.values() for at, _ in log})
    topics = Topics(logs, seed, 0)
    monkeypatch.setattr(reader, "time", SimpleNamespace(time=lambda: topics.now))
    monkeypatch.setattr(timestamps, "_HOLD_SECONDS", 0)
    ordered = reader.OrderedReader(dict.fromkeys(logs, 0), int(topics.random.choice([7, 4096])), 5, -math.inf)
    ordered.assign(topics)

    async def read():
        found = []
        for topics.now in moments if live else [moments[-1] + YEAR]:
            ends = {partition: topics.last_stable_offset(partition) for partition in logs}
            while not found or found[-1][0].offsets != ends:
                found.append((await ordered.poll(topics), topics.now))
        return found

    return asyncio.run(read())


def learned(session):
    session.advance(math.inf)
    session.flush()
    if not (recent := session.vitals().recent):
        return {}
    pairs = dict(zip(recent.numbers[:, 0].astype(int).tolist(), recent.labels.tolist(), strict=True))
    assert (corrected := (counted := session.progress.label_outcomes)["corrected"]) < 5  # by wrong clocks
    # With a default label an event sits out its wait, so a correction replaces its label before it is learned.
    assert len(recent) - len(pairs) == (0 if counted["defaulted"] else corrected)
    return pairs


@pytest.mark.parametrize(
    ("seed", "gap", "delay", "wrong_clocks", "default"),
    [
        (0, 3 * 3600, 60, False, None),
        (1, 40 * 60, 600, False, "0"),
        (2, 90 * 60, 50 * 60, False, None),
        (3, 90 * 60, 70 * 60, False, "0"),
        (4, 90 * 60, 600, True, "0"),
        (5, 40 * 60, 600, True, None),
    ],
)
@pytest.mark.integration
def test_every_command_pairs_the_same(snapshot, tmp_path, monkeypatch, seed, gap, delay, wrong_clocks, default):
    logs, truth, spoilt = simulated(seed, gap, delay, wrong_clocks)
    settings, pairs = {"label_wait": WAIT, "default_label": default}, {}
    for name in ("live", "backlog"):
        session = joining(snapshot, **settings)
        for batch, now in batches(logs, seed, name == "live", monkeypatch):
            if batch.records:
                session.take(batch.records, now)
            session.advance(batch.watermark)
        pairs[name] = learned(session)

    builder = TableBuilder(InputSettings("labels"), "id", "label", JoinSettings(**settings), tmp_path)
    for batch, _ in batches(logs, seed + 1, False, monkeypatch):
        builder.add(batch.records, None)
    builder.add([label("a later one", START + YEAR)], None)
    builder.write(tmp_path / "table.parquet", {}, {})
    captured = pl.read_parquet(tmp_path / "table.parquet")
    pairs["capture"] = dict(captured.drop_nulls("label").select("x", "label").iter_rows())
    assert pairs["capture"] == pairs["backlog"]

    truth = dict.fromkeys(range(600) if default else (), 0) | truth
    for found in pairs.values():  # a wrong clock may cost its own record, and no other
        differing = {x for x in found.keys() | truth.keys() if found.get(x) != truth.get(x)}
        assert {f"m{x % 30}" for x in differing} <= spoilt and len(differing) <= 2 * len(spoilt)

    if len(set(pairs["capture"].values())) == 2:
        columns = captured.with_columns(y=0.5 + pl.col("x"), city=pl.lit("c1").repeat_by(1).list.first())
        values = {"label": "label", "id": "id", "event_time": "record_time", "label_time": "label_record_time"}
        values |= {"numeric": ["x", "y"], "categorical": ["city"], "block": 1}
        values |= {name: value for name, value in settings.items() if value}
        replay = Replay.read(columns, values, Observer())
        stream(replay, session := joining(snapshot, **settings), Observer())
        later = set(captured["x"][replay.warmup : -50])  # a backtest ends before the last rows' labels come
        assert {x: own for x, own in learned(session).items() if x in later} == {
            x: own for x, own in pairs["capture"].items() if x in later
        }


def test_an_event_that_is_sent_again_is_known_after_a_restart_and_the_next_of_its_id_is_learned(snapshot):
    other = Record(b'{"id": "a", "x": 2}', 2, "events", 200_000)
    steps = [event("a", 0), label("a", 10)], "restart", [event("a", 100, 1), other, label("a", 210, 0)]
    session = joined(snapshot, *steps, label_wait=WAIT)
    assert counts(session.outcomes) == {"learned": 2, "duplicate": 1} and learned(session) == {1: 1, 2: 0}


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
        own = {"label": value} if kept(value) and not session._label_topic else {}
        records.append(Record(json.dumps(row | own).encode(), at, "events", at * 1000))
        records += [label(row["id"], at, value)] * (kept(value) and not own)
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
