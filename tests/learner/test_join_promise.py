"""The join's promise: the same records give the same pairs, live or as a backlog, however they were delivered."""

import asyncio
import json
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from aiokafka import TopicPartition
from hypothesis import given, settings
from hypothesis import strategies as st

from deepgbm.bootstrap.report import Observer
from deepgbm.learner.labels import matcher, rules
from deepgbm.learner.settings import JoinSettings
from deepgbm.model.key_index import ABSENT
from deepgbm.online.capture.builder import TableBuilder
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.run import stream
from deepgbm.online.records import timestamps
from deepgbm.online.records.record_batch import RecordBatch
from deepgbm.online.records.router import InputSettings
from deepgbm.online.requests import answer_with
from deepgbm.store.requests import Request
from deepgbm.stream.kafka import reader
from deepgbm.stream.kafka.unpacking import Unpacked
from support import Record, checksum, counts, event, joined, joining, label, stored, table

START, WAIT, YEAR = 1.7e9, 3600, 365 * 86_400
PARTITIONS = [TopicPartition(topic, index) for topic in ("events", "labels") for index in range(2)]


class Pairs(dict):
    """The latest label that the join has handed on for each event, by its `x`."""

    def __init__(self):
        self.corrections = 0

    def watching(self, session):
        absorb = session._learner.absorb

        def watch(logged, sources, *others):
            for x, value, corrects in zip(logged.numbers[:, 0], logged.labels, sources.corrects, strict=True):
                assert (int(x) in self) == corrects, "an event is learned once, and then only corrected"
                self[int(x)] = value
                self.corrections += corrects
            absorb(logged, sources, *others)

        session._learner.absorb = watch
        return session


# Any order of delivery


def by_the_rule(events, labels, wait, lateness):
    """The manual's rule, by brute force. `events` are (id, time), and `labels` (id, time, value)."""
    pairs = {}
    for name, at, value in sorted(labels, key=lambda fields: fields[1]):
        before = [(time, x) for x, (other, time) in enumerate(events) if other == name and time <= at]
        after = [(time, x) for x, (other, time) in enumerate(events) if other == name and time > at]
        if before and at - max(before)[0] <= wait:
            pairs[max(before)[1]] = value
        elif after and min(after)[0] - at <= (lateness if before else wait):
            pairs[min(after)[1]] = value
    return pairs


@settings(max_examples=150)
@given(
    events=st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(range(0, 60, 3))), max_size=7, unique=True),
    labels=st.dictionaries(st.tuples(st.sampled_from("abc"), st.integers(0, 70)), st.integers(0, 1), max_size=9),
    default=st.sampled_from([None, "0"]),
    data=st.data(),
)
@pytest.mark.integration
def test_any_order_of_delivery_gives_the_pairs_of_the_timestamps(snapshot, events, labels, default, data):
    labels = [(*key, value) for key, value in labels.items()]
    sent_events = [
        Record(json.dumps({"id": name, "x": x}).encode(), x, "events", at * 1000) for x, (name, at) in enumerate(events)
    ]
    sent = data.draw(st.permutations(sent_events + [label(*fields) for fields in labels]))
    options = {"label_wait": 10, "lateness": 2, "default_label": default}
    pairs = Pairs()
    session = pairs.watching(joining(snapshot, **options))
    while sent:
        size = data.draw(st.integers(1, 4))
        session.take(sent[:size], 1e9)
        sent = sent[size:]
        session.advance(data.draw(st.sampled_from([-math.inf, 20, 45, 100])))
        if data.draw(st.integers(0, 9)) == 9:
            session = pairs.watching(joining(stored(session.save(snapshot.header, 2, "time")), **options))
    session.advance(math.inf)
    session.flush()

    expected = by_the_rule(events, labels, 10, 2)
    if default:
        assert pairs == dict.fromkeys(range(len(events)), 0) | expected
    else:  # an event may keep a label that it had before that label's own event was delivered
        assert expected.items() <= pairs.items()
        assert all(sum(name == events[x][0] for name, _ in events) > 1 for x in pairs.keys() - expected.keys())
    progress = session.progress
    assert progress.learned_checksum == checksum((0, x) for x in pairs)
    assert counts(progress.outcomes) == counts({"learned": len(pairs), "expired": len(events) - len(pairs)})
    assert not session._join._matcher.index.queues["size"].any()
    assert not any(len(log.alive.within(0, 10**6)) for log in session.waiting_logs().values())


# Real producers' habits, through the reader


@dataclass
class Written:
    record: Record
    at: float  # when it was appended
    readable_at: float  # when its transaction ended
    aborted: bool = False


def simulated(seed, gap, delay):
    """30 machines send events under their own ids. Returns the records as (time, topic, fields), in that order, and
    the label of each event that gets one in time, by its `x`."""
    random, sent, truth = np.random.default_rng(seed), [], {}
    for x in range(600):
        machine, turn = x % 30, x // 30
        at = START + turn * gap + machine * gap / 30
        sent += [(at + again, "events", {"id": f"m{machine}", "x": x}) for again in (0, 20)[: 1 + (x % 7 == 0)]]
        if random.random() < 0.8:
            value = int(random.integers(2))
            sent.append((at + delay, "labels", {"id": f"m{machine}", "label": value}))
            truth |= {x: value} if delay <= WAIT else {}
    return sorted(sent, key=lambda fields: fields[0]), truth


def promptly(record):
    return [Written(record, record.timestamp / 1000, record.timestamp / 1000)]


def in_transactions(topic, aborts=False):
    """Each stays open for two and a half waits. Every other one may be aborted, and is then written again."""

    def write(record):
        if record.topic != topic:
            return promptly(record)
        at, length = record.timestamp / 1000, 2.5 * WAIT
        turn = (at - START + 1000 * record.partition) // length
        end = START - 1000 * record.partition + (turn + 1) * length
        if aborts and turn % 2:
            return [Written(replace(record), at, end, aborted=True), Written(record, end, end + length)]
        return [Written(record, at, end)]

    return write


def stalling(topic, machines=range(30), catches_up_in=0.0):
    """Those machines' producer stalls for three waits, and then sends what it owes with the records' own timestamps."""

    def write(record):
        at, begins = record.timestamp / 1000, START + 4.2 * WAIT
        ends = begins + 3 * WAIT
        stalls = record.topic == topic and int(json.loads(record.value)["id"][1:]) in machines
        if stalls and begins <= at < ends + catches_up_in:
            at = ends + catches_up_in * (at - begins) / (ends + catches_up_in - begins)
        return [Written(record, at, at)]

    return write


def delivered(sent, write):
    """Each partition's log."""
    logs = {partition: [] for partition in PARTITIONS}
    for at, topic, fields in sent:
        index = int(fields["id"][1:]) % 2
        logs[TopicPartition(topic, index)] += write(
            Record(json.dumps(fields).encode(), 0, topic, round(at * 1000), index)
        )
    for log in logs.values():
        log.sort(key=lambda written: written.at)
        for offset, written in enumerate(log):
            written.record.offset = offset
    return logs


def spoil_clocks(logs, seed, gap):
    """Returns the ids of the records whose timestamps are now wrong."""
    random, spoilt = np.random.default_rng(seed), set()
    for log in logs.values():
        first, error = random.integers(20, 150), random.choice([70 * YEAR, 100 * gap, -YEAR])
        for written in log[first : first + random.integers(1, 9)]:
            written.record.timestamp += int(1000 * error)
            spoilt.add(json.loads(written.record.value)["id"])
    return spoilt


class Topics:
    """A `read_committed` consumer whose fetches end anywhere. It sees the logs as they are at the time `now`."""

    def __init__(self, logs, seed):
        self.logs, self.random, self.now = logs, np.random.default_rng(seed), 0
        self.positions = dict.fromkeys(logs, 0)
        self.assign = self.seek = self.pause = self.resume = lambda *_: None
        self._appended = {p: np.array([written.at for written in log]) for p, log in logs.items()}
        self._stable = {p: np.maximum.accumulate([written.readable_at for written in log]) for p, log in logs.items()}

    async def getmany(self, **_):
        fetched = {}
        for partition, at in self.positions.items():
            self.positions[partition] = min(at + self.random.integers(90), self.last_stable_offset(partition))
            piece = self.logs[partition][at : self.positions[partition]]
            if records := [written.record for written in piece if not written.aborted]:
                fetched[partition] = Unpacked(RecordBatch.of(records))
        return fetched

    async def position(self, partition):
        return self.positions[partition]

    def highwater(self, partition):
        return int(self._appended[partition].searchsorted(self.now, "right"))

    def last_stable_offset(self, partition):
        return int(self._stable[partition].searchsorted(self.now, "right"))

    def last_poll_timestamp(self, partition):
        return self.now * 1000


def batches(logs, seed, live, monkeypatch):
    moments = sorted(
        {at for log in logs.values() for written in log for at in (written.at, written.readable_at)} - {math.inf}
    )
    topics = Topics(logs, seed)
    monkeypatch.setattr(reader, "time", SimpleNamespace(time=lambda: topics.now))
    monkeypatch.setattr(timestamps, "_HOLD_SECONDS", 0)
    limit = int(topics.random.choice([7, 4096]))
    joins = reader.Joining("events", JoinSettings(label_wait=WAIT).grace_seconds)
    ordered = reader.OrderedReader(dict.fromkeys(logs, 0), limit, 5, -math.inf, joining=joins)
    ordered.assign(topics)

    def is_at_the_end(batch):
        return all(batch.offsets[p] == topics.last_stable_offset(p) or p in batch.held_back for p in logs)

    async def read():
        found = []
        for topics.now in moments if live else [moments[-1] + YEAR]:
            found.append((await ordered.poll(topics), topics.now))
            while not is_at_the_end(found[-1][0]):
                found.append((await ordered.poll(topics), topics.now))
        return found

    return asyncio.run(read())


def learned_from(snapshot, read, **options):
    pairs = Pairs()
    session = pairs.watching(joining(snapshot, **options))
    for batch, now in read:
        if batch.records:
            session.take(batch.records, now)
        session.advance(batch.watermark)
    session.advance(math.inf)
    return pairs


def captured_from(read, folder, **options):
    builder = TableBuilder(InputSettings("labels"), "id", "label", JoinSettings(**options), folder)
    for batch, _ in read:
        builder.add(batch.records, None)
    builder.add([label("a later one", START + YEAR)], None)
    builder.write(folder / "table.parquet", {}, {})
    return pl.read_parquet(folder / "table.parquet")


def pairs_in(table):
    return dict(table.drop_nulls("label").select("x", "label").iter_rows())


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
    sent, truth = simulated(seed, gap, delay)
    logs = delivered(sent, promptly)
    spoilt = spoil_clocks(logs, seed, gap) if wrong_clocks else set()
    options = {"label_wait": WAIT, "default_label": default}
    live, backlog = (
        learned_from(snapshot, batches(logs, seed, live, monkeypatch), **options) for live in (True, False)
    )
    captured = captured_from(batches(logs, seed + 1, False, monkeypatch), tmp_path, **options)
    assert pairs_in(captured) == backlog

    truth = dict.fromkeys(range(600) if default else (), 0) | truth
    for found in (live, backlog):  # a wrong clock may cost its own record, and no other
        differing = {x for x in found.keys() | truth.keys() if found.get(x) != truth.get(x)}
        assert {f"m{x % 30}" for x in differing} <= spoilt and len(differing) <= 2 * len(spoilt)
        assert found.corrections <= (4 if wrong_clocks else 0)

    if len(set(backlog.values())) == 2:
        columns = captured.with_columns(y=0.5 + pl.col("x"), city=pl.lit("c1").repeat_by(1).list.first())
        values = {"label": "label", "id": "id", "event_time": "record_time", "label_time": "label_record_time"}
        values |= {"numeric": ["x", "y"], "categorical": ["city"], "block": 1}
        values |= {name: value for name, value in options.items() if value}
        replay, replayed = Replay.read(columns, values, Observer()), Pairs()
        session = replayed.watching(joining(snapshot, **options))
        stream(replay, session, Observer())
        session.advance(math.inf)
        later = captured["x"][replay.warmup : -50]  # a backtest ends before the last rows' labels come
        assert [replayed.get(x) for x in later] == [backlog.get(x) for x in later]


HABITS = {
    "labels in long transactions": in_transactions("labels"),
    "events in long transactions": in_transactions("events"),
    "labels in aborted transactions": in_transactions("labels", aborts=True),
    "events in aborted transactions": in_transactions("events", aborts=True),
    "the labels' producer stalls": stalling("labels"),
    "one of the labels' producers stalls": stalling("labels", machines=range(10)),
    "one partition of labels stalls": stalling("labels", machines=range(0, 30, 2)),
    "the labels catch up slowly": stalling("labels", catches_up_in=2 * WAIT),
    "the events' producer stalls": stalling("events"),
    "one of the events' producers stalls": stalling("events", machines=range(10)),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("default", [None, "0"])
@pytest.mark.integration
def test_the_pairs_are_the_same_whatever_the_producers_habits(snapshot, tmp_path, monkeypatch, habit, default):
    seed = list(HABITS).index(habit)
    sent, truth = simulated(seed, gap=40 * 60, delay=600)
    logs = delivered(sent, HABITS[habit])
    options = {"label_wait": WAIT, "default_label": default}
    live, backlog = (
        learned_from(snapshot, batches(logs, seed, live, monkeypatch), **options) for live in (True, False)
    )
    captured = pairs_in(captured_from(batches(logs, seed, False, monkeypatch), tmp_path, **options))
    truth = dict.fromkeys(range(600) if default else (), 0) | truth
    for found in (live, backlog, captured):
        if default or "events'" not in habit:
            assert found == truth
        else:  # a machine's last event before the stall may keep a later one's label
            assert truth.items() <= found.items() and len(found) - len(truth) <= 30
    if "transactions" in habit:
        assert not live.corrections


def test_a_transaction_that_hangs_holds_up_no_event_and_the_waits_only_for_the_grace_period(monkeypatch):
    sent, _ = simulated(0, gap=3 * 3600, delay=60)

    def hanging(record):
        at = record.timestamp / 1000
        return [Written(record, at, math.inf if record.topic == "labels" and at > START + WAIT else at)]

    read = batches(delivered(sent, hanging), 0, True, monkeypatch)
    assert all(record.timestamp == round(1000 * now) for batch, now in read for record in batch.records)
    for batch, now in read[len(read) // 10 :]:
        assert batch.watermark == pytest.approx(max(START + WAIT, now - 86_400), abs=800)
        assert all(batch.ends[p] > batch.offsets[p] == batch.open_transactions[p] for p in PARTITIONS[2:])


@pytest.mark.integration
def test_a_busy_producer_that_catches_up_costs_a_sparse_one_beside_it_no_label(snapshot, monkeypatch):
    busy = [(START + 2 * n, "events", {"id": f"b{2 * n}", "x": n}) for n in range(1000)]
    sparse = [(START + 60 * n + 1, "events", {"id": f"s{2 * n}", "x": 1000 + n}) for n in range(30)]
    labels = [(at + 30, "labels", {"id": fields["id"], "label": 1}) for at, _, fields in sparse]

    def write(record):
        at = record.timestamp / 1000
        at = START + 1400 if b'"b' in record.value and START + 500 <= at < START + 1400 else at
        return [Written(record, at, at)]

    logs = delivered(sorted(busy + sparse + labels, key=lambda fields: fields[0]), write)
    for live in (True, False):
        pairs = learned_from(snapshot, batches(logs, 0, live, monkeypatch), label_wait=300, default_label="0")
        assert pairs == {x: x >= 1000 for x in range(1030)}


@pytest.mark.integration
def test_labels_that_are_sent_after_the_guard_has_undone_their_events_do_not_raise_the_level(snapshot):
    sent, frame = [], table(6000, seed=5)
    for at, row in enumerate(frame.iter_rows(named=True)):
        if row.pop("label"):
            sent.append((5500 if 1000 <= at < 4500 else at + 20, label(row["id"], at + 20)))
        sent.append((at, Record(json.dumps(row).encode(), at, "events", at * 1000)))
    session, predictions = joining(snapshot, label_wait=100, default_label="0"), []
    for now in range(0, 6000, 100):
        predictions.append(session.take([record for at, record in sent if now <= at < now + 100], 1e9).predictions)
        session.advance(now + 95)
    assert session.progress.undone > 3000 and session.progress.label_outcomes["corrected"] > 1500
    assert np.concatenate(predictions[-4:]).mean() == pytest.approx(frame["label"][-400:].mean(), abs=0.04)


def test_the_labels_of_an_id_with_a_long_past_find_their_events_in_any_order():
    matching = matcher.Matcher(JoinSettings(label_wait=5, lateness=0), 0.0)
    times = 10.0 * np.arange(3000)
    matching.add(matcher.arrivals({"id": np.full(3000, 7), "time": times, "event": np.arange(3000), "digest": 1}))
    order = np.random.default_rng(0).permutation(3000)
    matching.add(matcher.arrivals({"id": np.full(3000, 7), "time": times[order] + 1, "label": order}))
    journals = [matching.expire(math.inf)]
    while journals[-1].more:
        journals.append(matching.expire(math.inf))
    notes = np.concatenate([journal.notes for journal in journals])
    ready = notes[notes["what"] == rules.READY]
    assert ready["event"].tolist() == ready["label"].tolist() == list(range(3000))
    assert (matching.index.heads == ABSENT).all()


# The limits


def test_a_forgotten_events_late_label_does_not_go_to_its_ids_next_event(snapshot):
    following = Record(b'{"id": "a", "x": 2}', 1, "events", 208_000)
    steps = [event("a", 0)], 100, [label("a", 200), following], 300
    assert counts(joined(snapshot, *steps, grace=20).progress.label_outcomes) == {"unmatched": 1}


def test_at_the_cap_an_event_whose_id_has_a_later_one_is_learned_and_not_evicted(snapshot):
    events = [Record(json.dumps({"id": n % 2, "x": n}).encode(), n, "events", 10_000 * n) for n in range(20)]
    session = joined(snapshot, events, 1000, label_wait=500, max_waiting=3, default_label="0")
    assert counts(session.outcomes) == {"learned": 20}


def test_a_model_for_another_task_can_take_over_once_nothing_waits(snapshot, snapshots):
    session = joined(snapshot, [event("a", 0), event("b", 0), label("a", 1)], 100, default_label="0")
    current = stored(session.save(snapshot.header, 2, "time"))
    session = joining(answer_with(snapshots("multiclass"), Request("r", "bootstrap", 0), current))
    assert not any(len(log.alive.within(0, 9)) for log in session.waiting_logs().values())
    assert counts(session.outcomes) == {"learned": 2} and not session.progress.waiting


@pytest.mark.parametrize("between", [[], ["restart"]])
def test_a_label_that_is_sent_late_counts_once_and_corrects_a_default_label(snapshot, between):
    steps = [event("a", 0, 4), event("b", 0, 5)], 500, *between, [label("a", 5)], *between, [label("a", 5)]
    progress = joined(snapshot, *steps).progress
    assert counts(progress.outcomes) == {"learned": 1, "expired": 1}
    assert counts(progress.label_outcomes) == {"joined": 1, "duplicate": 1}

    progress = joined(snapshot, *steps, default_label="0").progress
    assert counts(progress.label_outcomes) == {"defaulted": 2, "corrected": 1, "duplicate": 1}
    assert (progress.learned_checksum, progress.corrected_checksum) == (checksum([(0, 4), (0, 5)]), checksum([(0, 4)]))


def test_labels_that_are_sent_after_the_grace_period_are_unmatched_and_the_warning_says_why(snapshot, caplog):
    steps = [event(n, n) for n in range(100)], 200, [label(n, n + 1) for n in range(100)], 300
    assert counts(joined(snapshot, *steps, grace=60).progress.label_outcomes) == {"unmatched": 100}
    assert "Raise --grace 1m" in caplog.text and "ids" not in caplog.text


@pytest.mark.parametrize("default", [None, "0"])
def test_a_silent_topic_of_labels_ends_the_waits_and_keeps_a_bounded_number_of_events(snapshot, monkeypatch, default):
    monkeypatch.setattr(matcher, "MOST_KEPT", 100)
    steps = [step for at in range(0, 1000, 50) for step in ([event(n, n) for n in range(at, at + 50)], at + 50)]
    session = joined(snapshot, *steps, default_label=default)
    assert counts(session.outcomes) == {"learned" if default else "expired": 990}
    assert len(session.waiting_logs()["events"].alive.within(0, 1000)) == 100 + 10


def test_the_labels_of_one_event_are_bounded_and_the_latest_still_counts(snapshot):
    labels = [label("a", second / 100, second % 2) for second in range(500)]
    session = joined(snapshot, [event("a", 0)], labels, max_waiting=20, default_label="0")
    assert len(session.waiting_logs()["labels"].alive.within(0, 1000)) == 20
    session.advance(100)
    session.flush()
    assert session.vitals().recent.labels.tolist() == [1]


def test_an_evicted_events_label_goes_to_no_other_event(snapshot):
    second = Record(b'{"id": "a", "x": 2}', 1, "events", 6000)
    steps = [event("a", 0), label("a", 1, 0)], [second, event("b", 7), event("c", 8)], [label("a", 9, 1)]
    progress = joined(snapshot, *steps, max_waiting=2).progress
    assert counts(progress.label_outcomes) == {"joined": 1, "unmatched": 1}
