"""Errors that pass, and transactional ids that the brokers drop, against Apache Kafka."""

import asyncio
import collections
import signal

import pytest
from aiokafka import AIOKafkaClient, AIOKafkaConsumer, TopicPartition
from aiokafka.errors import ProducerFenced
from aiokafka.structs import OffsetAndMetadata
from kafka import KafkaAdminClient

from deepgbm.model.errors import VersionTakenError
from deepgbm.stream.kafka import retriable
from deepgbm.stream.kafka.cluster import TopicRules
from deepgbm.stream.kafka.publisher import Publisher
from deepgbm.stream.messages import Outgoing
from deepgbm.stream.monitoring.health import Health
from deepgbm.stream.settings import KafkaSettings
from scripts.harness import Broker, wait_until
from support import answers, encoded, places, sources, table

# Those of Kafka 4.2's `Errors` whose exception is a `RetriableException`, but for share groups'.
RETRIABLE = [2, 3, 5, 6, 7, 9, 13, 14, 15, 16, 19, 20, 41, 51, 56, 70, 71, 72, 74, 75, 78, 80, 83, 84, 88, 89, 100]
RETRIABLE += [103, 106]


@pytest.fixture(scope="module")
def broker(local_kafka):
    """It forgets an idle producer after a second."""
    settings = {
        "transactional.id.expiration.ms": 1000,
        "transaction.remove.expired.transaction.cleanup.interval.ms": 200,
        "producer.id.expiration.ms": 1000,
        "producer.id.expiration.check.interval.ms": 200,
    }
    with local_kafka(**settings) as kafka:
        yield Broker(kafka.address)


def wait_until_dropped(broker):
    admin = KafkaAdminClient(bootstrap_servers=broker.address)
    try:
        wait_until(lambda: not any(admin.list_transactions().values()), "the ids to expire")
    finally:
        admin.close()


async def started(broker, topic, check_owner=lambda: asyncio.sleep(0)):
    publisher = Publisher(KafkaSettings(broker=broker.address), {topic: TopicRules()}, Health(30), topic, check_owner)
    await publisher.start()
    return publisher


async def publish(publisher, topic, values, offset):
    async with asyncio.timeout(120), publisher.transaction():
        if values:
            await publisher.send(topic, Outgoing([0] * len(values), [None] * len(values), values))
        await publisher.add_offsets({TopicPartition(topic, 0): OffsetAndMetadata(offset, "")}, topic)
        await publisher.acknowledged()


def values_in(broker, topic):
    return [record.value() for record in broker.read(topic)]


@pytest.mark.parametrize("values", [[b"second"], []], ids=["with answers", "with offsets alone"])
def test_a_dropped_transactional_id_is_renewed(broker, values):
    topic = broker.topic()

    async def run():
        publisher = await started(broker, topic)
        await publish(publisher, topic, [b"first"], 1)
        await asyncio.to_thread(wait_until_dropped, broker)
        await publish(publisher, topic, values, 2)
        await publish(publisher, topic, [b"last"], 3)
        await publisher.abandon()

    asyncio.run(run())
    assert values_in(broker, topic) == [b"first", *values, b"last"]


@pytest.mark.parametrize("known_to", ["the brokers", "the store"])
def test_a_replaced_learner_renews_nothing_and_its_successor_goes_on(broker, known_to):
    topic = broker.topic()

    async def check_claim():
        if known_to == "the store":
            raise VersionTakenError("replaced")

    async def run():
        replaced = await started(broker, topic, check_claim)
        await asyncio.to_thread(wait_until_dropped, broker)
        successor = await started(broker, topic)
        if known_to == "the store":
            await asyncio.to_thread(wait_until_dropped, broker)
            with pytest.raises(VersionTakenError):
                await publish(replaced, topic, [b"stale"], 1)
        async with successor.transaction():  # an open one keeps the id from expiring
            await successor.add_offsets({TopicPartition(topic, 0): OffsetAndMetadata(1, "")}, topic)
            if known_to == "the brokers":
                with pytest.raises(ProducerFenced):
                    await publish(replaced, topic, [b"stale"], 1)
            await successor.send(topic, Outgoing([0], [None], [b"fresh"]))
        await asyncio.gather(replaced.abandon(), successor.abandon())

    asyncio.run(run())
    assert values_in(broker, topic) == [b"fresh"]


@pytest.mark.parametrize("flags", [["--exactly-once"], []], ids=" ".join)
@pytest.mark.slow
def test_a_learner_goes_on_after_the_brokers_have_forgotten_it(pipeline, broker, model, flags):
    topics, events = pipeline(2), encoded(table(300, seed=1))
    learner = topics.start("run", model, *flags)
    for start in (0, 100, 200):
        wait_until_dropped(broker)
        broker.send(topics.events, events[start : start + 100], 2)
        topics.catch_up(learner)
    assert learner.stop() == 0, learner.log
    assert ("it is renewed" in learner.log) == bool(flags)
    assert sorted(sources(answers(broker, topics.predictions))) == sorted(places(broker, topics.events))


@pytest.mark.slow
def test_a_learner_that_wakes_after_its_successors_id_was_dropped_repeats_nothing(pipeline, broker, model):
    topics, events = pipeline(), encoded(table(200, seed=1))
    flags = "--exactly-once", "--lease-seconds", 2
    frozen = topics.start("run", model, *flags)
    frozen.signal(signal.SIGSTOP)
    broker.send(topics.events, events[:100])
    successor = topics.start("run", model, *flags)
    topics.catch_up(successor)
    wait_until_dropped(broker)
    frozen.signal(signal.SIGCONT)
    assert frozen.popen.wait(60) == 1
    broker.send(topics.events, events[100:])
    topics.finish(successor)
    assert sorted(sources(answers(broker, topics.predictions))) == places(broker, topics.events)


@pytest.fixture
def refusals(monkeypatch):
    """Each kind of request is answered with every retriable code in turn, before it is let through."""
    left, send = collections.defaultdict(RETRIABLE.copy), AIOKafkaClient.send

    async def refusing(client, node, request, **options):
        kind = type(request).__name__.removesuffix("Request")
        if kind in ("Fetch", "LeaveGroup") or not left[kind]:
            return await send(client, node, request, **options)
        return refusal(request, kind, left[kind].pop())

    monkeypatch.setattr(AIOKafkaClient, "send", refusing)
    return left


def refusal(request, kind, code):
    """The response of the newest version that aiokafka asks for, with `code` where a broker would put it."""
    asked = request.build(request._CLASSES[-1])
    response = asked.RESPONSE_TYPE()
    if "error_code" in response.SCHEMA.names:
        response.error_code, response.topics, response.member_id = code, [], ""
        return response
    field = "errors" if "errors" in response.SCHEMA.names else "topics"
    width = len(response.SCHEMA.fields[response.SCHEMA.names.index(field)].array_of.fields[1].array_of.names)
    setattr(response, field, [(topic, [(0, code, *[-1] * (width - 2))]) for topic, _ in asked.topics])
    return response


def test_a_transaction_outlasts_every_retriable_error_of_each_request(broker, refusals, monkeypatch):
    topic, client_options = broker.topic(), KafkaSettings.client_options
    monkeypatch.setattr(KafkaSettings, "client_options", lambda kafka: client_options(kafka) | {"retry_backoff_ms": 1})

    async def run():
        publisher = await started(broker, topic)
        await publish(publisher, topic, [b"once"], 1)
        await publisher.abandon()

    asyncio.run(run())
    kinds = "FindCoordinator", "InitProducerId", "AddPartitionsToTxn", "Produce", "AddOffsetsToTxn", "TxnOffsetCommit"
    assert not any(refusals[kind] for kind in (*kinds, "EndTxn"))
    assert values_in(broker, topic) == [b"once"]


def test_a_group_outlasts_every_retriable_error_and_keeps_its_offsets(broker, refusals):
    topic = broker.topic()
    broker.send(topic, [b"read", b"unread"])
    retriable.install()

    async def run():
        options = {"bootstrap_servers": broker.address, "group_id": topic, "enable_auto_commit": False}
        options |= {"retry_backoff_ms": 1, "heartbeat_interval_ms": 10, "auto_offset_reset": "earliest"}
        async with asyncio.timeout(120):
            async with AIOKafkaConsumer(**options) as earlier:
                earlier.assign([TopicPartition(topic, 0)])
                await earlier.commit({TopicPartition(topic, 0): 1})
            refusals["OffsetFetch"] = RETRIABLE.copy()
            async with AIOKafkaConsumer(topic, **options) as consumer:
                record = await consumer.getone()
                while refusals["Heartbeat"]:
                    await consumer.getmany(timeout_ms=10)
                return record.value

    assert asyncio.run(run()) == b"unread"
    assert not any(refusals[kind] for kind in ("OffsetCommit", "OffsetFetch", "JoinGroup", "SyncGroup"))
