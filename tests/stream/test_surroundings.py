"""Records, topics, variables and disks that nobody planned for, on Apache Kafka."""

import asyncio
import json
import re
import resource
import sys
import time
from pathlib import Path

import pytest
from aiokafka import TopicPartition
from confluent_kafka.admin import NewPartitions

from deepgbm.online.records.record import MAX_RECORD_BYTES
from deepgbm.store.directory import VersionStore
from deepgbm.store.version import Version
from deepgbm.stream import Producer
from deepgbm.stream.kafka.cluster import TopicRules
from deepgbm.stream.kafka.publisher import Publisher
from deepgbm.stream.messages import Outgoing
from deepgbm.stream.monitoring.health import Health
from deepgbm.stream.settings import KafkaSettings
from scripts.harness import DEEPGBM
from support import checksum, counts, encoded, places, progress, table

GOOD = b'{"x": 1, "label": 1}'


@pytest.mark.parametrize("command", ["run", "score"])
def test_no_record_stops_the_stream_or_takes_much_memory(pipeline, broker, model, command):
    topics = pipeline(2)
    agent = topics.start(command, model)
    held = 1024 * int(re.search(r"VmData:\s+(\d+)", Path(f"/proc/{agent.popen.pid}/status").read_text())[1])
    resource.prlimit(agent.popen.pid, resource.RLIMIT_DATA, (held + 2**29,) * 2)
    nested = {f"k{n}": 1 for n in range(8000)}
    for _ in range(5):
        nested = {"k" * 50_000: nested}
    sizes = {"message.max.bytes": 10**9, "batch.size": 10**8, "queue.buffering.max.kbytes": 2**21, "linger.ms": 500}
    producer, padded = broker.producer(**{"compression.type": "zstd"} | sizes), GOOD.ljust(MAX_RECORD_BYTES)
    for number, value in enumerate([json.dumps(nested).encode(), GOOD.ljust(2**28), *[padded] * 2000]):
        producer.produce(topics.events, value, partition=number % 2)
    producer.produce(topics.events, GOOD, headers=[(b"\xff", b""), *[("x-b3-" + "n" * n, b"") for n in range(99)]])
    assert not producer.flush(120)
    agent.wait_for(lambda: sum(broker.ends(topics.predictions)) == 2001, "every prediction")
    assert agent.stop() == 0, agent.log
    letters = broker.read(f"{topics.events}.{'scorer-' * (command == 'score')}dead-letters")
    names, size = (dict(letter.headers()) for letter in sorted(letters, key=lambda letter: letter.partition()))
    assert b"dotted names" in names["deepgbm-reason"] and int(size["deepgbm-truncated-from-bytes"]) == 2**28


def test_a_timestamp_in_the_future_ends_no_wait(pipeline, broker, model):
    topics, labels, producer = pipeline(), broker.topic(), broker.producer()
    start, future = (int(1000 * (time.time() + seconds)) for seconds in (-86_400, 3000))
    for number in range(1000):
        stamp = future if number in (500, 999) else start + number
        producer.produce(topics.events, json.dumps({"id": number, "x": 1}), timestamp=stamp)
    producer.flush(60)
    learner = topics.start("run", model, "--labels", labels, "--label-wait", "10m", "--lateness", 0)
    topics.catch_up(learner)
    for number in range(1000):
        producer.produce(labels, json.dumps({"id": number, "label": number % 2}), timestamp=start + 60_000)
    producer.flush(60)
    topics.catch_up(learner, labels)
    topics.finish(learner)
    assert counts(progress(model).label_outcomes) == {"joined": 1000}


def test_other_programs_variables_and_a_shared_group_do_no_harm(pipeline, broker, spawn, model):
    topics, tcp = pipeline(), "tcp://127.0.0.1:1"
    foreign = {"APP_VERSION": "1.2.3", "WEB_PORT": tcp, "FAUST_WEB_PORT": tcp, "F_LOOP": "no", "BROKER_URL": "amqp://"}
    env = foreign | {"DEEPGBM_GROUP": topics.group}
    broker.send(topics.events, [GOOD] * 10)
    topics.catch_up(spawn(*DEEPGBM, "run", model, *topics.flags, "--no-publish", env=env))
    scorer = spawn(*DEEPGBM, "score", model, *topics.flags, env=env)
    scorer.wait_for(lambda: broker.committed(f"{topics.group}-scorer", topics.events) == [10], "its own offsets")
    assert broker.ends(topics.predictions) == [10]


def test_a_copy_of_a_model_with_its_own_group_fences_off_nobody(pipeline, broker, snapshot, tmp_path):
    running = []
    for name in ("original", "copy"):
        VersionStore(tmp_path / name).write(snapshot)
        running.append((topics := pipeline(), topics.start("run", tmp_path / name, "--exactly-once")))
    for topics, learner in running:
        broker.send(topics.events, [GOOD] * 10)
        topics.finish(learner)


def test_output_topics_get_only_what_they_take_and_their_changes_are_noticed(pipeline, broker, spawn, model):
    events, small = broker.topic(2), {"max_message_bytes": "3000", "cleanup_policy": "compact"}
    predictions, letters = broker.topic(**small), broker.topic(**small)
    flags = "--broker", broker.address, "--events", events, "--predictions", predictions, "--dead-letters", letters
    learner = spawn(*DEEPGBM, "run", model, *flags)
    broker.send(events, [*encoded(table(500)), b"x" * 9000, json.dumps({"id": "i" * 9000, "x": 1}).encode()], 2)
    learner.wait_for(lambda: broker.ends(predictions) + broker.ends(letters) == [500, 2], "every answer")
    assert len({record.key() for record in broker.read(predictions)}) == 500
    assert any(b"is larger than" in dict(letter.headers())["deepgbm-reason"] for letter in broker.read(letters))
    assert "cannot be joined partition by partition" in learner.log
    broker.admin.create_partitions([NewPartitions(predictions, 2)])[predictions].result(60)
    learner.wait_for(lambda: broker.send(events, [GOOD] * 2, 2) or broker.ends(predictions)[1:] > [0], "the new one")
    broker.admin.delete_topics([predictions])[predictions].result(60)
    assert learner.popen.wait(60) == 1 and "was deleted or made anew" in learner.log


def test_a_producer_keeps_to_the_limit_of_its_topic(broker):
    for limit, sizes in ((3000, [1000] * 50), (3_000_000, [2_000_000])):
        with Producer(broker.address, topic := broker.topic(max_message_bytes=str(limit))) as producer:
            for size in sizes:
                producer.send(b"x" * size)
        assert broker.ends(topic) == [len(sizes)]


def test_sequence_numbers_wrap_as_kafkas_do(broker):
    topic = broker.topic()
    broker.send(topic, [b"first"])

    async def publish():
        publisher = Publisher(KafkaSettings(broker=broker.address), {topic: TopicRules()}, Health(30))
        await publisher.start()
        publisher._producer._txn_manager._sequence_numbers[TopicPartition(topic, 0)] = 2**31 - 3
        try:
            for _ in range(4):
                await publisher.send(topic, Outgoing([0, 0], [None, None], [b"a", b"b"]))
                await asyncio.wait_for(publisher.acknowledged(), 60)
        finally:
            await publisher._producer.stop()

    asyncio.run(publish())
    assert broker.ends(topic) == [9]


SMALL_DISK = """
import errno, pathlib, sys
from deepgbm.cli.main import main
from deepgbm.store.folders import DiskFolder

def used():
    return sum(path.stat().st_size for path in pathlib.Path(sys.argv[2]).rglob("v*") if path.is_file())

def put(folder, name, data, place, put=DiskFolder._put, size=used()):
    if used() + len(data) > size:
        raise OSError(errno.ENOSPC, "No space left on device")
    put(folder, name, data, place)

DiskFolder._put = put
main()
"""


def test_a_learner_starts_on_a_full_disk(pipeline, broker, spawn, model):
    topics, store = pipeline(), VersionStore(model)
    for number in range(2, 9):
        latest = store.latest()
        store.write(Version(latest.header.successor(number, "time"), latest.arrays))
    learner = spawn(sys.executable, "-c", SMALL_DISK, "run", model, *topics.flags, "--group", topics.group)
    broker.send(topics.events, [GOOD] * 10)
    topics.finish(learner)
    assert "the disk is full" in learner.log
    assert progress(model).learned_checksum == checksum(places(broker, topics.events))
