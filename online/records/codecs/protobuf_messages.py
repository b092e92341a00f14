"""Protobuf messages to the fields that JSON would carry, and predictions to messages.

After the schema's id, a record says which of the schema's messages it is, by a path of indexes through the nested ones.
"""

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
_MOST_PATH_BYTES = 96  # it bounds the work on a path that does not end; 32 indexes of three bytes fit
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
    """What reads a record of any message in `schema` as fields."""
    file, file_proto = described(schema)
    converters: dict[str, Convert] = {}

    @functools.cache
    def parser_and_converter(indexes: tuple[int, ...]) -> tuple[Callable[[bytes], Any], Convert]:
        descriptor = _message_at(indexes, file, file_proto)
        return GetMessageClass(descriptor).FromString, _message_converter(descriptor, converters)

    def read_fields(data: bytes) -> Fields:
        try:
            indexes, start = _read_indexes(data)
            parse, convert = parser_and_converter(indexes)
            return convert(parse(data[start:]))
        except IndexError:
            raise ValueError("broken Protobuf: it names no message of its schema") from None
        except (DecodeError, OverflowError, ZeroDivisionError, RecursionError) as error:
            raise ValueError(f"broken Protobuf: {error}") from None

    return read_fields


def scanner(schema: Registered) -> Scanner:
    """What reads many records of the top-level messages in `schema` by compiled loops."""
    file, file_proto = described(schema)
    messages = [file.message_types_by_name[message.name] for message in file_proto.message_type]
    return functools.partial(protobuf_scan.scan_of, messages, _WELL_KNOWN.keys())


def _read_indexes(data: bytes) -> tuple[tuple[int, ...], int]:
    """The path of indexes that begins a record, outermost first, and where it ends. Raises `IndexError` if broken.

    It is a count and then that many indexes, each a zigzag varint. A lone zero stands for the first message.
    """
    if data[0] == 0:
        return (0,), 1
    numbers = []
    bits = 0
    shift = 0
    for end, byte in enumerate(data[:_MOST_PATH_BYTES], start=1):
        bits |= (byte & 0x7F) << shift
        shift += 7
        if byte >= 0x80:
            continue
        numbers.append(bits >> 1)
        count = numbers[0]
        is_negative = bits & 1
        if is_negative or count == 0:
            break
        if len(numbers) > count:
            return tuple(numbers[1:]), end
        bits = 0
        shift = 0
    raise IndexError


def _message_at(indexes: tuple[int, ...], file: Any, file_proto: Any) -> Any:
    """The descriptor of the message that a path of indexes leads to. Raises `IndexError` if there is none."""
    in_order = file_proto.message_type
    by_name = file.message_types_by_name
    descriptor = None
    for index in indexes:
        message_proto = in_order[index]
        descriptor = by_name[message_proto.name]
        in_order = message_proto.nested_type
        by_name = descriptor.nested_types_by_name
    return descriptor


def _message_converter(descriptor: Any, converters: dict[str, Convert]) -> Convert:
    """What turns a parsed message of this type into fields. `converters` keeps those made so far, by the type's name.

    A field that was not sent is missing if Protobuf tracks its presence. Otherwise it has its default, since Protobuf
    sends no 0.
    """
    if descriptor.full_name in converters:
        return converters[descriptor.full_name]
    defaults: Fields = {}
    known_fields: dict[Any, tuple[str, Convert | None]] = {}

    def convert(message: Any) -> Fields:
        sent = {}
        for field, value in message.ListFields():
            if known := known_fields.get(field):  # else an extension
                name, convert_field = known
                sent[name] = convert_field(value) if convert_field else value
        fields = TypedFields.of(defaults | sent, descriptor.full_name, defaults)
        fields.unset = defaults.keys() - sent
        return fields

    converters[descriptor.full_name] = convert  # before its fields, as one of them may be of this very type
    for field in descriptor.fields:
        convert_field = _field_converter(field, converters)
        known_fields[field] = field.name, convert_field
        if not (field.is_repeated or field.has_presence):
            defaults[field.name] = convert_field(field.default_value) if convert_field else field.default_value
    return convert


def _field_converter(field: Any, converters: dict[str, Convert]) -> Convert | None:
    """What turns a field's map, list or single value into what JSON would carry. None if it is that already."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        convert_value = _value_converter(field.message_type.fields_by_name["value"], converters) or _unchanged
        return lambda entries: {str(key): convert_value(value) for key, value in entries.items()}
    convert = _value_converter(field, converters)
    if not field.is_repeated:
        return convert
    if convert is None:
        return list
    return lambda items: list(map(convert, items))


def _value_converter(field: Any, converters: dict[str, Convert]) -> Convert | None:
    """What turns one value of a field's type into what JSON would carry. None if it is that already."""
    if field.message_type:
        return _WELL_KNOWN.get(field.message_type.full_name) or _message_converter(field.message_type, converters)
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}  # the first alias wins
        return lambda number: names.get(number, number)
    if field.type == field.TYPE_BYTES:
        return lambda data: base64.b64encode(data).decode()
    return None


def _unchanged(value: Any) -> Any:
    return value


def writer(registry: Registry, subject: str, outputs: Outputs) -> Write:
    """What encodes predictions as Protobuf. It registers their schema under `subject`."""
    prediction_type = "string" if outputs.multiclass else "double"
    quantiles_field = "  map<string, double> quantiles = 9;\n" if outputs.quantiles else ""
    text = _PREDICTION % (prediction_type, quantiles_field)
    file, _ = described(Registered("PROTOBUF", text))
    message_class = GetMessageClass(file.message_types_by_name["Prediction"])
    prefix = registry.register(subject, "PROTOBUF", text) + b"\0"  # the path to the first message

    def encode(prediction: Prediction) -> bytes:
        prediction.id = id_text(prediction)
        return prefix + message_class(**msgspec.to_builtins(prediction)).SerializeToString()

    return lambda answers: list(map(encode, answers.messages()))
