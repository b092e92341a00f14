"""Avro, Protobuf and JSON Schema, as confluent-kafka's serializers write them."""

import base64
import io
import json
import time
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import fastavro
import numpy as np
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext
from hypothesis import given, settings

from deepgbm.learner.settings import PolicySettings
from deepgbm.model.errors import DeepGBMError, RegistryError
from deepgbm.online.learning_session import LearningOptions, LearningSession
from deepgbm.online.records.codecs.codec import Outputs
from deepgbm.online.records.codecs.formats import Formats
from deepgbm.online.records.codecs.logical_types import unwrapped
from deepgbm.online.records.router import InputSettings, Router
from deepgbm.online.records.settings import RegistrySettings
from deepgbm.online.session import Session
from deepgbm.store.models import model_of
from scripts.local_oauth import LocalOAuth
from scripts.local_registry import LocalRegistry
from scripts.serializers import BY_TOPIC, message_class, schema_of, serializer
from support import Record, counts, encoded, mutations, records, table

KINDS = "avro", "protobuf", "json-schema"
FRAME = table(20, seed=1)


def formats_of(registry, **settings):
    return Formats(RegistrySettings(**{"schema_registry": registry.url} | settings))


def read(formats, value, **more):
    formats.resolve(formats.unresolved([sent := Record(value, **more)]))
    return formats.read(sent)


def ids_in(formats, *keys):
    formats.resolve(formats.unresolved(sent := [Record(b"{}", key=key) for key in keys]))
    return [formats.id_in_key(message, "id") for message in sent]


def framed(registry, schema, value, **more):
    number = registry.register("s", {"schema": json.dumps(schema)} | more)["id"]
    if not isinstance(value, bytes):
        fastavro.schemaless_writer(data := io.BytesIO(), more.get("whole", schema), value)
        value = data.getvalue()
    return number.to_bytes(5) + value


def record(name, **types):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": kind} for n, kind in types.items()]}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.integration
def test_the_same_events_get_the_same_predictions_while_their_schema_changes(registry, snapshot, kind):
    frames = FRAME.drop("city"), FRAME.select("city", "y", "x", "id", extra=1)
    writers = [serializer(kind, registry.url, "t", schema_of(kind, frame)) for frame in frames]
    sent = records(*(write(row) for write, frame in zip(writers, frames, strict=True) for row in frame.to_dicts()))
    (formats := formats_of(registry)).resolve(formats.unresolved(sent))
    session = Session(model_of(snapshot), 1, inputs=InputSettings(formats=formats))
    found, plain = session.take(sent, 0), session.take(records(*encoded(frames[0]), *encoded(frames[1])), 0)
    np.testing.assert_array_equal(found.predictions, plain.predictions)
    assert list(found.ids) == list(plain.ids) and len(found.ids) == 40
    assert "--schema-registry" in Session(model_of(snapshot), 1).take(sent, 0).rejected[0][1]

    @settings(max_examples=300)
    @given(mutations(sent[0].value[5:]))
    def no_bytes_stop_it(body):
        answers = session.take(records(sent[0].value[:5] + body), 0)
        assert len(answers.records) + len(answers.rejected) == 1

    no_bytes_stop_it()


def test_avro_references_unions_enums_and_logical_types(registry):
    place = record("shop.Place", city={"type": "enum", "name": "City", "symbols": ["Kyoto", "Leeds"]})
    registry.register("place", {"schema": json.dumps(place)})
    types = {
        "at": {"type": "long", "logicalType": "timestamp-millis"},
        "day": {"type": "int", "connect.name": "io.debezium.time.Date"},
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2},
        "id": {"type": "string", "logicalType": "uuid"},
        "either": ["null", "long", "string"],
    }
    value = {"at": datetime(2024, 3, 1, tzinfo=UTC), "day": (date(2024, 3, 1) - date(1970, 1, 1)).days}
    value |= {"price": Decimal("3.50"), "id": uuid.UUID(int=1), "either": "x", "place": {"city": "Leeds"}}
    references = [{"name": "shop.Place", "subject": "place", "version": 1}]
    schema, whole = record("E", **types, place=["null", "shop.Place"]), record("E", **types, place=["null", place])
    data = framed(registry, schema, value, references=references, whole=whole)
    plain = {"at": "2024-03-01T00:00:00Z", "day": "2024-03-01", "price": 3.5, "id": str(value["id"])}
    assert read(formats_of(registry), data) == value | plain


@pytest.mark.parametrize(
    ("schema", "body", "reason"),
    [
        (record("Node", next=["null", "Node"]), b"\2" * 400_000 + b"\0", "broken Avro"),
        (record("E", nothing={"type": "array", "items": "null"}), b"\xfe\xff\xff\xff\xff\x01\0", "no bytes"),
        (record("E", x="nonsense"), b"", "cannot use its schema"),
    ],
    ids=["deep", "endless", "invalid"],
)
def test_avro_that_would_take_the_process_down_is_refused(registry, schema, body, reason):
    with pytest.raises(ValueError, match=reason):
        read(formats_of(registry), framed(registry, schema, body))


PROTO = """import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";
import "confluent/type/decimal.proto"; import "confluent/meta.proto"; %s
message Other {}
message Outer { message Skipped {} message Event {
  google.protobuf.Timestamp at = 1; google.protobuf.DoubleValue unset = 2; int64 zero = 3; City city = 4;
  repeated string tags = 5; map<string, int32> counts = 6; oneof how { string card = 7; string cash = 8; }
  confluent.type.Decimal price = 9 [(confluent.field_meta).doc = "net"];
}}"""
CITY = "enum City {NOWHERE = 0; LEEDS = 1;}"


def test_protobuf_texts_references_message_indexes_and_presence(registry):
    fields = {"at": {"seconds": 86_400}, "city": 1, "tags": ["a"], "counts": {"b": 2}, "card": ""}
    event = message_class(PROTO % CITY, "Outer", "Event")(**fields, price={"value": b"\x01\x5e", "scale": 2})
    registry.register("city", {"schemaType": "PROTOBUF", "schema": f'syntax = "proto3"; {CITY}'})
    text = 'syntax = "proto3";' + PROTO % 'import "shop/city.proto";'
    references = [{"name": "shop/city.proto", "subject": "city", "version": 1}]
    prefix = registry.register("t", {"schemaType": "PROTOBUF", "schema": text, "references": references})[
        "id"
    ].to_bytes(5)
    expected = fields | {"at": "1970-01-02T00:00:00Z", "zero": 0, "city": "LEEDS", "price": 3.5}
    formats = formats_of(registry)
    assert read(formats, prefix + b"\4\2\2" + event.SerializeToString()) == expected
    with pytest.raises(ValueError, match="names no message"):
        read(formats, prefix + b"\2\x10")


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("kind", KINDS)
def test_predictions_are_published_in_each_format(registry, snapshots, kind, task):
    outputs, formats = Outputs(task == "multiclass", task == "regression"), formats_of(registry)
    options = LearningOptions(policy=PolicySettings(quantiles=[0.1, 0.9] * outputs.quantiles))
    answers = LearningSession(snapshots(task), options).take(records({"id": "a", "x": 1}), 0)
    [plain], [value] = (formats.writer(name, "t", outputs)(answers) for name in ("json", kind))
    client, context = SchemaRegistryClient({"url": registry.url}), SerializationContext("t", MessageField.VALUE)
    found = read(formats, value)
    if kind != "protobuf":
        theirs = (
            AvroDeserializer(client, conf=BY_TOPIC)
            if kind == "avro"
            else JSONDeserializer(None, None, client, BY_TOPIC)
        )
        assert theirs(value, context) == found
    assert {name: value for name, value in found.items() if value is not None} == json.loads(plain)
    assert list(registry.subjects) == ["t-value"]


@pytest.mark.parametrize("status", [401, 404, 500])
def test_only_the_registrys_own_word_makes_a_schema_unknown(registry, status):
    formats, value = formats_of(registry), framed(registry, record("E", x="long"), {"x": 1})
    registry.status = status
    with pytest.raises(RegistryError, match=str(status)):
        read(formats, value)
    registry.status = None
    assert read(formats, value) == {"x": 1}
    with pytest.raises(ValueError, match="id 99: the registry has no such schema"):
        read(formats, b"\0\0\0\0\x63\2")


def test_a_login_is_sent_and_never_shown():
    with LocalRegistry("Basic " + base64.b64encode(b"me:p@ss").decode()) as registry:
        value = framed(registry, record("E", x="long"), {"x": 1})
        in_url = registry.url.replace("//", "//me:p%40ss@")
        for login in (
            {"schema_registry": in_url},
            {"schema_registry_username": "me", "schema_registry_password": "p@ss"},
        ):
            assert read(formats_of(registry, **login), value) == {"x": 1}
        registry.login = "Bearer abc"
        assert read(formats_of(registry, schema_registry_token="abc"), value) == {"x": 1}
        with pytest.raises(RegistryError, match=f"at {registry.url} answers 401; check its login"):
            read(formats_of(registry, schema_registry=in_url), value)


def test_a_key_is_the_id_or_holds_it(registry):
    keys = [b"7", b'{"id": "7", "shop": 1}', b'{"schema": {}, "payload": {"pk": "7"}}', framed(registry, "string", "7")]
    assert ids_in(formats_of(registry), *keys, b'"7"') == ["7"] * 5


def test_javas_number_keys_are_ids_and_cost_one_request(registry):
    framed(registry, "string", "its id is 1, as is the start of a Long from 2**24 on")
    numbers = [7, 2**24 + 5, *range(2**40, 2**41, 2**33), -3]
    keys = [number.to_bytes(8, signed=True) for number in numbers]
    assert ids_in(formats := formats_of(registry), *keys, (9).to_bytes(4)) == [*numbers, 9]
    assert ids_in(formats, (2**50).to_bytes(8)) == [2**50] and len(registry.requests) == 1
    registry.register("events-key", {"schema": '"string"'})
    assert ids_in(formats_of(registry), framed(registry, "string", "ab")) == ["ab"]


def test_an_id_that_the_registry_forbids_as_unknown_is_not_waited_for(registry):
    registry.unknown_id_status = 403
    registry.register("events-value", {"schema": '"string"'})
    assert ids_in(formats_of(registry), b"\0\0\0\1\2abcd") == ["\0\0\0\1\2abcd"]
    with pytest.raises(ValueError, match="no such schema"):
        read(formats_of(registry), b"\0\0\0\0\x63\2")


def test_an_id_is_that_of_its_topics_context_and_may_be_in_a_header(registry):
    value, _ = framed(registry, record("E", x="long"), {"x": 1}), framed(registry, record("E", y="long"), {"y": 1})
    registry.in_contexts["other-value", 1], formats = 2, formats_of(registry)
    assert [read(formats, value), read(formats, value, topic="other")] == [{"x": 1}, {"y": 1}]
    for header in (value[:5], b"\1" + uuid.UUID(int=1).bytes):
        assert read(formats, value[5:], headers=[("__value_schema_id", header)]) == {"x": 1}


@pytest.mark.parametrize("by_guid", [False, True])
def test_a_reference_is_in_the_context_of_the_schema_that_has_it(registry, by_guid):
    def register(subject, schema, **references):
        listed = [{"name": name, "subject": where, "version": 1} for name, where in references.items()]
        return registry.register(subject, {"schema": json.dumps(schema), "references": listed})["id"]

    for context, field in [("", "default"), (":.eu:", "eu"), (":.shared:", "shared")]:
        register(f"{context}code", record(f"Code_{field}", **{field: "long"}))
        register(f"{context}place", record("Place", code=f"Code_{field}"), **{f"Code_{field}": "code"})
    topics = {"a": ("", "place"), "b": (":.eu:", "place"), "c": (":.eu:", ":.shared:place")}
    formats, found = formats_of(registry), []
    for topic, (context, place) in topics.items():
        number = register(f"{context}{topic}-value", record(topic, place="Place"), Place=place)
        header = b"\1" + uuid.UUID(int=number).bytes if by_guid else number.to_bytes(5)
        found.append(read(formats, b"\2", topic=topic, headers=[("__value_schema_id", header)])["place"]["code"])
    assert found == [{"default": 1}, {"eu": 1}, {"shared": 1}]


def test_a_login_that_may_only_read_finds_the_predictions_schema(registry):
    registry.read_only = True
    with pytest.raises(DeepGBMError, match="may not register 't-value'") as raised:
        formats_of(registry).writer("avro", "t", Outputs())
    assert not isinstance(raised.value, RegistryError)
    registry.read_only = False
    formats_of(registry).writer("avro", "t", Outputs())
    registry.read_only = True
    assert callable(formats_of(registry).writer("avro", "t", Outputs()))


def test_a_registrys_token_is_renewed(registry, monkeypatch):
    with LocalOAuth("me", "secret", 100) as oauth:
        login = {"schema_registry_username": "me", "schema_registry_password": "secret"}
        formats, now = formats_of(registry, schema_registry_token_url=oauth.url, **login), time.time()
        assert read(formats, framed(registry, "long", 1)) == {"": 1}
        registry.login = f"Bearer {oauth.tokens[0]}"
        assert read(formats, framed(registry, "int", 2)) == {"": 2}
        monkeypatch.setattr(time, "time", lambda: now + 200)
        with pytest.raises(RegistryError, match="401"):
            read(formats, framed(registry, "string", "the old token is no longer sent"))
        assert len(oauth.tokens) == 2


def test_a_union_of_references_is_read_and_selected_by_its_branch(registry):
    kinds = [record("shop.View", id="string", x="double"), record("shop.Ping", id="string")]
    references = [{"name": kind["name"], "subject": kind["name"], "version": 1} for kind in kinds]
    for kind in kinds:
        registry.register(kind["name"], {"schema": json.dumps(kind)})
    values = ("shop.View", {"id": "a", "x": 1.0}), ("shop.Ping", {"id": "b"})
    sent = records(
        *(framed(registry, ["shop.View", "shop.Ping"], v, references=references, whole=kinds) for v in values)
    )
    inputs = InputSettings.of("events", None, {"schema_registry": registry.url, "where": "record_type = 'shop.View'"})
    inputs.formats.resolve(inputs.formats.unresolved(sent))
    found = [(kind.name, fields) for _, kind, fields in Router(inputs, "id", "label", frozenset()).sort(sent)]
    assert found == [("EVENT", {"id": "a", "x": 1.0}), ("SKIPPED", {})]


def test_avro_defaults_and_values_that_java_does_not_check(registry):
    schema = record("E", id={"type": "string", "logicalType": "uuid"}, x=["null", "long"])
    schema["fields"][1]["default"] = "none"
    schema["fields"].append({"name": "until", "type": {"type": "long", "logicalType": "timestamp-millis"}})
    whole = record("E", id="string", x=["null", "long"], until="long")
    value = framed(registry, schema, {"id": "", "x": 1, "until": 2**63 - 1}, whole=whole)
    assert read(formats_of(registry), value) == {"id": "", "x": 1, "until": None}


def test_debeziums_decimals_and_times_in_json_and_avro(registry):
    names = {
        "price": "org.apache.kafka.connect.data.Decimal",
        "rate": "io.debezium.data.VariableScaleDecimal",
        "day": "io.debezium.time.Date",
        "at": "io.debezium.time.MicroTimestamp",
        "opens": "io.debezium.time.Time",
    }
    raw = {"price": b"\x01\x5e", "rate": {"scale": 1, "value": b"\xff"}, "day": 1, "at": 10**6, "opens": 60_000}
    plain = {"price": 3.5, "rate": -0.1, "day": "1970-01-02", "at": "1970-01-01T00:00:01Z", "opens": "00:01:00"}
    fields = [{"field": field, "name": name, "parameters": {"scale": "2"}} for field, name in names.items()]
    schema = {"type": "struct", "fields": [{"field": "after", "type": "struct", "fields": fields}]}
    payload = json.loads(json.dumps({"after": raw}, default=lambda data: base64.b64encode(data).decode()))
    assert unwrapped({"schema": schema, "payload": payload}) == {"after": plain}
    types = {"price": {"type": "bytes", "connect.parameters": {"scale": "2"}}}
    types |= {"rate": record("Rate", scale="int", value="bytes"), "day": {"type": "int"}}
    types |= {"at": {"type": "long"}, "opens": {"type": "int"}}
    avro = record("E", **{field: kind | {"connect.name": names[field]} for field, kind in types.items()})
    assert read(formats_of(registry), framed(registry, avro, raw)) == plain


def test_protobuf_as_confluents_registry_prints_it(registry):
    text = """syntax = "proto3"; package shop; import "confluent/meta.proto"; import "confluent/type/variant.proto";
    message Event {
      repeated .shop.Event.CountsEntry counts = 1 [(confluent.field_meta) = {rules: [{name: "n", expr: "true"}]}];
      confluent.type.Variant more = 2;
      message CountsEntry { option map_entry = true; string key = 1; int32 value = 2; }
    }"""
    prefix = registry.register("t", {"schemaType": "PROTOBUF", "schema": text})["id"].to_bytes(5)
    event = message_class("message Event {map<string, int32> counts = 1;}", "Event")(counts={"b": 2})
    found = read(formats_of(registry), prefix + b"\0" + event.SerializeToString())
    assert (found, found.record_type) == ({"counts": {"b": 2}}, "shop.Event")


@pytest.mark.parametrize("transform", [{}, {"where": "x > 0"}])
def test_a_proto3_event_that_waits_for_a_label_brings_none(registry, snapshot, transform):
    text = "message Event {string id = 1; double x = 2; bool label = 3;}"
    number = registry.register("t", {"schemaType": "PROTOBUF", "schema": f'syntax = "proto3"; {text}'})["id"]
    parts = [("events", {"id": "a", "x": 1}), ("events", {"id": "b", "x": 1}), ("labels", {"id": "a", "label": False})]
    sent = [
        Record(number.to_bytes(5) + b"\0" + message_class(text, "Event")(**fields).SerializeToString(), offset, topic)
        for offset, (topic, fields) in enumerate(parts)
    ]
    inputs = InputSettings.of("events", "labels", {"schema_registry": registry.url} | transform)
    inputs.formats.resolve(inputs.formats.unresolved(sent))
    (session := LearningSession(snapshot, LearningOptions(inputs=inputs))).take(sent, 0)
    session.flush()
    assert counts(session.outcomes) == {"learned": 1}
