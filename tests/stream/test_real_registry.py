"""The commands against Apache Kafka and a real schema registry, with confluent-kafka's serializers as producers."""

import json

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf.message_factory import GetMessageClass

from deepgbm.online.records.codecs.protobuf_schemas import described
from deepgbm.online.records.codecs.registry import Registered
from scripts.local_apicurio import local_apicurio
from scripts.serializers import BY_TOPIC, serializer
from support import QUICK, deepgbm, progress, require, table

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url():
    require("java", "mvn")
    with local_apicurio() as url:
        yield url


def avro_producer(url, topic, numbers):
    """An event refers to a place, and that to a city. Each is a subject of its own."""
    client, references = SchemaRegistryClient({"url": url}), []
    for name, field, kind in [("shop.City", "name", "string"), ("shop.Place", "city", "shop.City")]:
        text = json.dumps({"type": "record", "name": name, "fields": [{"name": field, "type": kind}]})
        client.register_schema(name, Schema(text, "AVRO", references))
        references = [SchemaReference(name, name, 1)]
    types = {"id": "string", "label": "long", "place": "shop.Place"}
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    fields += [{"name": name, "type": "double", "default": 0.0} for name in numbers]
    schema = Schema(json.dumps({"type": "record", "name": "shop.Event", "fields": fields}), "AVRO", references)
    write = AvroSerializer(client, schema, conf=BY_TOPIC)
    return lambda event: write(event, SerializationContext(topic, MessageField.VALUE))


def protobuf_producer(url, topic, numbers):
    """Likewise. The serializer registers the imported files itself."""

    def file(name, text, *imported):
        imports = "".join(f'import "{other.name}"; ' for other in imported)
        return Registered("PROTOBUF", f'syntax = "proto3"; package shop; {imports}{text}', imported, name)

    city = file("shop/city.proto", "message City {string name = 1;}")
    place = file("shop/place.proto", "message Place {City city = 1;}", city)
    doubles = "".join(f"double {name} = {number};" for number, name in enumerate(numbers, 4))
    event = file(
        "", f"message Other {{}} message Event {{string id = 1; int64 label = 2; Place place = 3; {doubles}}}", place
    )
    return serializer("protobuf", url, topic, GetMessageClass(described(event)[0].message_types_by_name["Event"]))


@pytest.mark.parametrize(("kind", "producer"), [("avro", avro_producer), ("protobuf", protobuf_producer)])
def test_a_topic_with_references_is_captured_learned_renamed_and_answered(
    url, pipeline, broker, tmp_path, kind, producer
):
    topics, model, captured = pipeline(2), tmp_path / "model", tmp_path / "events.parquet"
    rows = table(2400).to_dicts()
    registry = "--schema-registry", url

    def send(rows, numbers, name):
        write = producer(url, topics.events, numbers)
        events = [
            {"id": row["id"], "label": row["label"], "place": {"city": {"name": row["city"]}}, name: row["x"]}
            for row in rows
        ]
        broker.send(topics.events, map(write, events), 2)

    send(rows[:1500], ["price"], "price")
    deepgbm("capture", "--broker", broker.address, "--events", topics.events, *registry, "--out", captured)
    quick = {f"DEEPGBM_{name.upper()}": str(value) for name, value in QUICK.items()}
    deepgbm("bootstrap", captured, "--label", "label", "--id", "id", "--out", model, env=quick)
    learner = topics.start("run", model, *registry, "--predictions-format", kind, "--exactly-once")
    send(rows[1500:1800], ["price"], "price")
    topics.catch_up(learner)
    deepgbm("columns", model, "--rename", "price=amount")
    send(rows[1800:2100], ["price", "amount"], "price")
    send(rows[2100:], ["price", "amount"], "amount")
    broker.send(topics.events, [b"\0" + (10**6).to_bytes(4) + b"\0"])
    topics.finish(learner)

    assert progress(model).outcomes["learned"] == 900
    assert [*progress(model).dead_letters.values()] == [1] and "no such schema" in learner.log
    printed = deepgbm(
        "tail",
        "--broker",
        broker.address,
        "--topic",
        topics.predictions,
        *registry,
        "--start",
        "earliest",
        "--count",
        900,
    )
    predictions = {answer["id"]: answer["prediction"] for answer in map(json.loads, printed.stdout.splitlines())}
    for start in (1500, 1800, 2100):
        right = [(predictions[row["id"]] > 0.5) == row["label"] for row in rows[start : start + 300]]
        assert sum(right) > 0.85 * len(right)
    if kind == "avro":
        read = AvroDeserializer(SchemaRegistryClient({"url": url}), conf=BY_TOPIC)
        context = SerializationContext(topics.predictions, MessageField.VALUE)
        theirs = [read(record.value(), context) for record in broker.read(topics.predictions)]
        assert {answer["id"]: answer["prediction"] for answer in theirs} == predictions
