"""Protobuf messages to the fields that JSON would carry, and predictions to messages."""

import base64
import functools
import operator
from collections.abc import Callable
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from ..answers import Prediction
from . import protobuf_scan
from .cells import Scanner
from .codec import Fields, Outputs, Read, TypedFields, Write
from .json_predictions import id_text
from .logical_types import TIMES, decimal
from .protobuf_schemas import described
from .registry import Registered, Registry

Convert = Callable[[Any], Any]
_DEEPEST = 32
_WRAPPERS = "Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String"
_WELL_KNOWN: dict[str, Convert] = {
    "google.protobuf.Timestamp": lambda time: TIMES["timestamp-nanos"](time.seconds * 10**9 + time.nanos),
    "google.protobuf.Duration": lambda span: span.seconds + span.nanos / 1e9,
    "google.type.Date": lambda date: f"{date.year:04}-{date.month:02}-{date.day:02}",
    "google.type.Decimal": operator.attrgetter("value"),
    "confluent.type.Decimal": lambda number: decimal(number.value, number.scale),
    **{f"google.protobuf.{name}Value": operator.attrgetter("value") for name in _WRAPPERS},
    **{f"google.protobuf.{name}": MessageToDict for name in ("Struct", "Value", "ListValue", "BytesValue")},
}
_PREDICTION = """syntax = "proto3";
package deepgbm;

message Prediction {
  message Source {
    string topic = 1;
    int32 partition = 2;
    int64 offset = 3;
  }
  message Reason {
    string column = 1;
    double contribution = 2;
  }
  optional string id = 1;
  %s prediction = 2;
  int64 model_version = 3;
  Source source = 4;
  map<string, double> probabilities = 5;
  optional bool decision = 6;
  optional double threshold = 7;
  repeated Reason reasons = 8;
%s}
"""


def reader(schema: Registered) -> Read:
    (file, outline), converters = described(schema), {}

    @functools.cache
    def message_at(indexes: tuple[int, ...]) -> tuple[Callable[[bytes], Any], Convert]:
        outlines, descriptors, found = outline.message_type, file.message_types_by_name, None
        for index in indexes:
            found = descriptors[(own := outlines[index]).name]
            outlines, descriptors = own.nested_type, found.nested_types_by_name
        return GetMessageClass(found).FromString, _fields_of(found, converters)  # pyright: ignore[reportArgumentType]

    def fields(data: bytes) -> Fields:
        try:
            indexes, start = _indexes(data) if data[0] else ((0,), 1)
            parse, convert = message_at(indexes)
            return convert(parse(data[start:]))
        except IndexError:
            raise ValueError("broken Protobuf: it names no message of its schema") from None
        except (DecodeError, OverflowError, ZeroDivisionError, RecursionError) as error:
            raise ValueError(f"broken Protobuf: {error}") from None

    return fields


def scanner(schema: Registered) -> Scanner:
    file, outline = described(schema)
    messages = [file.message_types_by_name[own.name] for own in outline.message_type]
    return functools.partial(protobuf_scan.scan_of, messages, _WELL_KNOWN.keys())


def _indexes(data: bytes) -> tuple[tuple[int, ...], int]:
    """A count, and then that many places among the messages, outermost first. Also where they end."""
    numbers, bits, shift = [], 0, 0
    for end, byte in enumerate(data[: 3 * _DEEPEST], 1):
        bits, shift = bits | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(bits >> 1)
            if bits & 1 or not numbers[0]:  # the lowest bit is the sign
                break
            if len(numbers) > numbers[0]:
                return tuple(numbers[1:]), end
            bits = shift = 0
    raise IndexError


def _fields_of(descriptor: Any, known: dict[str, Convert]) -> Convert:
    """A field that is not set is missing if it can tell, and otherwise has its default: Protobuf sends no 0."""
    if descriptor.full_name in known:
        return known[descriptor.full_name]
    defaults: Fields = {}
    steps: dict[Any, tuple[str, Convert | None]] = {}

    def convert(message: Any) -> Fields:
        sent = {}
        for field, value in message.ListFields():
            if step := steps.get(field):  # else an extension
                sent[step[0]] = step[1](value) if step[1] else value
        fields = TypedFields.of(defaults | sent, descriptor.full_name, defaults)
        fields.unset = defaults.keys() - sent
        return fields

    known[descriptor.full_name] = convert
    for field in descriptor.fields:
        steps[field] = field.name, (one := _value_of(field, known))
        if field.message_type and field.message_type.GetOptions().map_entry:
            one = _value_of(field.message_type.fields_by_name["value"], known) or _same
            steps[field] = field.name, lambda pairs, one=one: {str(key): one(own) for key, own in pairs.items()}
        elif field.is_repeated:
            steps[field] = field.name, (lambda items, one=one: list(map(one, items))) if one else list
        elif not field.has_presence:
            defaults[field.name] = (one or _same)(field.default_value)
    return convert


def _same(value: Any) -> Any:
    return value


def _value_of(field: Any, known: dict[str, Convert]) -> Convert | None:
    if field.message_type:
        return _WELL_KNOWN.get(field.message_type.full_name) or _fields_of(field.message_type, known)
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number, number)
    return (lambda data: base64.b64encode(data).decode()) if field.type == field.TYPE_BYTES else None


def writer(registry: Registry, subject: str, outputs: Outputs) -> Write:
    quantiles = "  map<string, double> quantiles = 9;\n" * outputs.quantiles
    text = _PREDICTION % ("string" if outputs.multiclass else "double", quantiles)
    message = GetMessageClass(described(Registered("PROTOBUF", text))[0].message_types_by_name["Prediction"])
    prefix = registry.register(subject, "PROTOBUF", text) + b"\0"  # the first message

    def encode(prediction: Prediction) -> bytes:
        prediction.id = id_text(prediction)
        return prefix + message(**msgspec.to_builtins(prediction)).SerializeToString()

    return lambda answers: list(map(encode, answers.messages()))
