"""Writes flat events with confluent-kafka's own serializers, for tests and benchmarks."""

import json
from collections.abc import Callable
from typing import Any

import polars as pl
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf.message_factory import GetMessageClass

from deepgbm.online.records.codecs.protobuf_schemas import described
from deepgbm.online.records.codecs.registry import Registered

BY_TOPIC: dict[str, Any] = {"subject.name.strategy.type": "TOPIC"}


def serializer(kind: str, url: str, topic: str, schema: Any) -> Callable[[Any], Any]:
    """`schema` is an Avro or JSON schema as an object, or a Protobuf message's class."""
    client = SchemaRegistryClient({"url": url})
    context = SerializationContext(topic, MessageField.VALUE)
    if kind == "protobuf":
        write: Any = ProtobufSerializer(schema, client, BY_TOPIC)  # pyright: ignore[reportCallIssue]
        return lambda event: write(schema(**event), context)
    make: Any = AvroSerializer if kind == "avro" else JSONSerializer
    write = make(schema_registry_client=client, schema_str=json.dumps(schema), conf=BY_TOPIC)
    return lambda event: write(event, context)


def message_class(text: str, *path: str) -> Any:
    found = described(Registered("PROTOBUF", f'syntax = "proto3"; {text}'))[0].message_types_by_name[path[0]]
    for name in path[1:]:
        found = found.nested_types_by_name[name]
    return GetMessageClass(found)


def schema_of(kind: str, frame: pl.DataFrame) -> Any:
    """Every field may be missing."""
    kinds = {name: 0 if dtype.is_integer() else 1 if dtype.is_float() else 2 for name, dtype in frame.schema.items()}
    if kind == "avro":
        fields = [
            {"name": n, "type": ["null", ("long", "double", "string")[k]], "default": None} for n, k in kinds.items()
        ]
        return {"type": "record", "name": "Event", "fields": fields}
    if kind == "protobuf":
        lines = (f"optional {('int64', 'double', 'string')[k]} {n} = {i};" for i, (n, k) in enumerate(kinds.items(), 1))
        return message_class(f"message Event {{{' '.join(lines)}}}", "Event")
    return {"title": "Event", "type": "object"}
