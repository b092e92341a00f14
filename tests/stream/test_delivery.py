"""Delivery and the reader, against stand-ins for Kafka's clients that do exactly what a test says."""

import asyncio
import collections
import contextlib
import json
import math
import time

import pytest
from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from deepgbm.online.records.codecs.formats import Formats
from deepgbm.online.records.record_batch import RecordBatch
from deepgbm.online.session import Session
from deepgbm.store.models import model_of
from deepgbm.stream.delivery import Delivery, ExactDelivery
from deepgbm.stream.kafka import reader
from deepgbm.stream.kafka.cluster import TopicRules
from deepgbm.stream.kafka.publisher import Sent
from deepgbm.stream.kafka.reader import GapError, GroupReader, OrderedReader
from deepgbm.stream.kafka.unpacking import Unpacked
from deepgbm.stream.monitoring.health import Health
from deepgbm.stream.monitoring.metrics import Traffic
from deepgbm.stream.schemas import Schemas
from deepgbm.stream.settings import RunSettings
from support import Record, records

EVENTS = "events", 0


@pytest.fixture(autouse=True)
def no_wait_after_a_leap_in_time(monkeypatch):
    monkeypatch.setattr("deepgbm.online.records.timestamps._HOLD_SECONDS", 0)


class Publisher:
    """Writes down what happens, in order."""

    def __init__(self):
        self.happened, self.acknowledgement = [], asyncio.Future()
        self.rules = collections.defaultdict(TopicRules)

    async def send(self, topic, messages):
        predictions = topic == "answers"
        self.happened.append([json.loads(v)["source"]["offset"] if predictions else v for v in messages.values])
        return Sent([], [])

    def acknowledged(self):
        return self.acknowledgement

    async def commit(self, offsets):
        self.happened.append(dict(offsets))

    @contextlib.asynccontextmanager
    async def transaction(self):
        self.happened.append("begin")
        yield
        self.happened.append("end")


@pytest.fixture
def deliver(snapshot):
    async def publish(kind, published):
        publisher, settings = Publisher(), RunSettings(events="events", predictions="answers")
        delivery = kind(
            publisher, settings, Traffic(False), Schemas(Formats(), Health(1)), {EVENTS: published}, publisher.commit
        )
        answers = Session(model_of(snapshot), 1).take(records({"x": 1}, b"first", {"x": 2}, b"second"), 0)
        return publisher, delivery, asyncio.ensure_future(delivery.publish(answers, {EVENTS: 4}))

    return publish


@pytest.mark.parametrize("refused", [False, True])
def test_offsets_are_committed_only_once_the_broker_has_the_answers(deliver, refused):
    async def run():
        publisher, delivery, publishing = await deliver(Delivery, 0)
        await publishing
        settled = asyncio.ensure_future(delivery.settle({EVENTS: 4}))
        await asyncio.sleep(0.01)
        assert publisher.happened == [[0, 2], [b"first", b"second"]]
        publisher.acknowledgement.set_exception(OSError()) if refused else publisher.acknowledgement.set_result(None)
        with pytest.raises(OSError) if refused else contextlib.nullcontext():
            await settled
        assert publisher.happened[2:] == ([] if refused else [{EVENTS: 4}])

    asyncio.run(run())


@pytest.mark.parametrize(
    ("kind", "published", "expected"),
    [
        (Delivery, 2, [[2], [b"second"], {EVENTS: 4}]),
        (Delivery, 9, []),
        (ExactDelivery, 2, ["begin", [2], [b"second"], {EVENTS: 4}, "end"]),
        (ExactDelivery, 9, []),
    ],
)
def test_what_an_earlier_run_published_is_not_repeated_and_offsets_never_move_back(deliver, kind, published, expected):
    async def run():
        publisher, delivery, publishing = await deliver(kind, published)
        publisher.acknowledgement.set_result(None)
        await publishing
        await delivery.settle({EVENTS: 4})
        return publisher.happened

    assert asyncio.run(run()) == expected


class Consumer:
    """Partitions of records with the given times. One in `stalled` gives nothing."""

    def __init__(self, *partitions):
        self.logs = {
            TopicPartition("events", p): [Record(b"", n, timestamp=t * 1000, partition=p) for n, t in enumerate(times)]
            for p, times in enumerate(partitions)
        }
        self.positions, self.stalled, self.paused, self.first = {}, set(), set(), 0
        self.seek, self.pause, self.resume = self.positions.__setitem__, self.paused.add, self.paused.discard

    def assign(self, partitions):
        pass

    async def getmany(self, **_):
        if gone := {partition: at for partition, at in self.positions.items() if at < self.first}:
            raise OffsetOutOfRangeError(gone)
        fetched = {p: self.logs[p][at:] for p, at in self.positions.items() if p.partition not in self.stalled}
        self.positions.update({partition: len(self.logs[partition]) for partition in fetched})
        return {partition: Unpacked(RecordBatch.of(found)) for partition, found in fetched.items() if found}

    async def position(self, partition):
        return self.positions[partition]

    def last_stable_offset(self, partition):
        return len(self.logs[partition])

    highwater = last_stable_offset

    def last_poll_timestamp(self, partition):
        return time.time() * 1000


def reading(consumer, *offsets, limit=10):
    ordered = OrderedReader({("events", p): offset for p, offset in enumerate(offsets)}, limit, 1.0, -math.inf)
    ordered.assign(consumer)
    return ordered, lambda: asyncio.run(ordered.poll(consumer))


def times(batch):
    return [record.timestamp // 1000 for record in batch.records]


def test_the_reader_merges_by_time_and_its_offsets_pass_over_no_held_record():
    _, poll = reading(Consumer([10, 20, 50], [30, 40, 60]), 1, 0, limit=2)
    batches = [poll() for _ in range(3)]
    assert [times(batch) for batch in batches] == [[20, 30], [40, 50], [60]]
    assert [list(batch.offsets.values()) for batch in batches] == [[2, 1], [3, 2], [3, 3]]
    assert batches[0].watermark == 39


@pytest.mark.parametrize("waits", [False, True])
def test_a_stalled_partition_holds_up_the_others_for_a_while_and_the_watermark_for_good(monkeypatch, waits):
    consumer = Consumer([10, 30], [20])
    consumer.stalled.add(1)
    ordered, poll = reading(consumer, 0, 0)
    ordered.waits_for_stalled = waits
    assert times(poll()) == []
    monkeypatch.setattr(reader, "_STALL_SECONDS", 0)
    batch = poll()
    assert (times(batch), batch.watermark) == ([] if waits else [10, 30], -math.inf)
    consumer.stalled.clear()
    assert times(poll()) == ([10, 20, 30] if waits else [20])


def test_a_partition_that_runs_ahead_is_paused():
    consumer = Consumer(range(100, 130), [1])
    reading(consumer, 0, 0)[1]()
    assert consumer.paused == {("events", 0)}


def test_records_that_retention_took_are_an_error():
    consumer = Consumer([10, 20, 30])
    consumer.first = 2
    with pytest.raises(GapError, match=r"offset 1 of events\[0\]"):
        reading(consumer, 1)[1]()


def test_a_scorer_that_gets_its_partition_back_repeats_nothing():
    consumer, group = Consumer([10, 20]), GroupReader(["events"], {}, False)
    consumer.assignment = lambda: set(consumer.logs)
    consumer.seek(partition := TopicPartition(*EVENTS), 0)
    assert times(asyncio.run(group.poll(consumer))) == [10, 20]
    asyncio.run(group.on_partitions_revoked([partition]))
    consumer.seek(partition, 0)  # nothing was committed
    assert asyncio.run(group.poll(consumer)).offsets == {EVENTS: 2}
    consumer.logs[partition].append(Record(b"", 2, timestamp=30_000))
    consumer.seek(partition, 0)
    assert times(asyncio.run(group.poll(consumer))) == [30]
