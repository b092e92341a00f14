"""Turns a Protobuf schema's descriptors into the table of fields by which `protobuf_scan.py` reads its records.

The first rows stand for the schema's top-level messages. Each message's fields then have consecutive rows, and a nested
message has them anew for each path that leads to it. The scan gives up at a value of type OTHER: bytes, a repeated
field of anything but strings, or a well-known type but `Timestamp`.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from ....model.arrays import Array
from ..byte_column import Texts, laid_out
from .cells import UNKNOWN, Wanted

SIGNED, UNSIGNED, ZIGZAG, BOOLEAN, ENUM, FLOATING, STRING, STRINGS, TIMESTAMP, MESSAGE, OTHER = range(11)  # types
NO_DEFAULT, ZERO_DEFAULT, NULL_DEFAULT = range(3)  # a field that is not sent is absent, Protobuf's default, or null

# A field's tag is its number, and in the lowest bits one of these wire types.
WIRE_TYPE_BITS = 3
VARINT = 0
EIGHT_BYTES = 1
SIZED = 2
FOUR_BYTES = 5


class _Encoding(NamedTuple):
    type: int
    wire_type: int
    bits: int = 64  # that a whole number may take


_UNREAD = _Encoding(OTHER, VARINT)
_ENCODINGS = {
    FieldDescriptor.TYPE_INT32: _Encoding(SIGNED, VARINT, 32),
    FieldDescriptor.TYPE_INT64: _Encoding(SIGNED, VARINT),
    FieldDescriptor.TYPE_UINT32: _Encoding(UNSIGNED, VARINT, 32),
    FieldDescriptor.TYPE_UINT64: _Encoding(UNSIGNED, VARINT),
    FieldDescriptor.TYPE_SINT32: _Encoding(ZIGZAG, VARINT, 32),
    FieldDescriptor.TYPE_SINT64: _Encoding(ZIGZAG, VARINT),
    FieldDescriptor.TYPE_FIXED32: _Encoding(UNSIGNED, FOUR_BYTES, 32),
    FieldDescriptor.TYPE_FIXED64: _Encoding(UNSIGNED, EIGHT_BYTES),
    FieldDescriptor.TYPE_FLOAT: _Encoding(FLOATING, FOUR_BYTES),
    FieldDescriptor.TYPE_DOUBLE: _Encoding(FLOATING, EIGHT_BYTES),
    FieldDescriptor.TYPE_BOOL: _Encoding(BOOLEAN, VARINT),
    FieldDescriptor.TYPE_ENUM: _Encoding(ENUM, VARINT, 32),
    FieldDescriptor.TYPE_STRING: _Encoding(STRING, SIZED),
    FieldDescriptor.TYPE_MESSAGE: _Encoding(MESSAGE, SIZED),
}


@dataclass
class _Row:
    type: int
    tag: int = 0
    bits: int = 64
    column: int = UNKNOWN
    default: int = NO_DEFAULT
    oneof: int = 0  # the row of the first field in its oneof; outside one, this very row
    first: int = 0  # the span of a message's fields among the rows, or of an enum's values among the symbols
    stop: int = 0


_ROW = np.dtype([(field.name, "i8") for field in fields(_Row)], align=True)


class Plan(NamedTuple):
    rows: Array  # with the fields of `_Row`
    message_count: int  # at the top level
    symbols: Texts  # the names of all enums' values
    symbol_numbers: Array  # what each is sent as


class _Message(NamedTuple):
    """One whose fields have no rows yet."""

    row: _Row
    descriptor: Any
    path: tuple[str, ...]
    top: int  # the index of the top-level message that holds it


class Planner:
    def __init__(self, messages: Sequence[Any], well_known: Collection[str], wanted: Wanted) -> None:
        """`messages` are the descriptors at the schema's top level, and `well_known` names types that are one value."""
        self._well_known = well_known
        self._wanted = wanted
        self._message_count = len(messages)
        self._rows = [_Row(MESSAGE) for _ in messages]
        self._enum_values: list[Any] = []
        self.defaults: dict[int, dict[int, Any]] = {}  # by the top-level message, and then by column
        self._waiting = deque(_Message(self._rows[top], descriptor, (), top) for top, descriptor in enumerate(messages))
        while self._waiting:
            self._add_fields(self._waiting.popleft())

    def plan(self) -> Plan:
        return Plan(
            rows=np.array([tuple(vars(row).values()) for row in self._rows], _ROW),
            message_count=self._message_count,
            symbols=laid_out([value.name for value in self._enum_values]),
            symbol_numbers=np.array([value.number for value in self._enum_values], np.int64),
        )

    def _add_fields(self, message: _Message) -> None:
        """Give each field of `message` a row. The messages within it wait for their turn."""
        message.row.first = len(self._rows)
        defaults = self.defaults.setdefault(message.top, {})
        oneof_rows: dict[Any, int] = {}
        for field in message.descriptor.fields:
            path = (*message.path, field.name)
            row = self._row_of(field, path)
            row.oneof = oneof_rows.setdefault(field.containing_oneof or field, len(self._rows))
            self._rows.append(row)
            if row.default == ZERO_DEFAULT:
                defaults[row.column] = field.enum_type.values[0].name if row.type == ENUM else field.default_value
            if row.type == ENUM:
                row.first = len(self._enum_values)
                self._enum_values.extend(field.enum_type.values)
                row.stop = len(self._enum_values)
            if row.type == MESSAGE:
                self._waiting.append(_Message(row, field.message_type, path, message.top))
        message.row.stop = len(self._rows)

    def _row_of(self, field: Any, path: tuple[str, ...]) -> _Row:
        """The row for the field at `path`, so far without its oneof and its span."""
        encoding = _ENCODINGS.get(field.type, _UNREAD)
        if field.has_presence or field.is_repeated:
            default = NO_DEFAULT
        elif ".".join(path) in self._wanted.must_be_sent:
            default = NULL_DEFAULT
        else:
            default = ZERO_DEFAULT
        return _Row(
            type=self._type_of(field, encoding.type, path),
            tag=(field.number << WIRE_TYPE_BITS) | encoding.wire_type,
            bits=encoding.bits,
            column=self._wanted.column_at(path),
            default=default,
        )

    def _type_of(self, field: Any, declared_type: int, path: tuple[str, ...]) -> int:
        """The type by which the scan reads the field at `path`: OTHER if it cannot."""
        column = self._wanted.column_at(path)
        if field.is_repeated:
            return STRINGS if declared_type == STRING and self._wanted.allows_list(column) else OTHER
        if declared_type != MESSAGE:
            return declared_type
        if field.message_type.full_name == "google.protobuf.Timestamp":
            return TIMESTAMP
        if field.message_type.full_name in self._well_known:
            return OTHER
        return MESSAGE if self._wanted.spreads_out(column, len(path) - 1, len(self._rows)) else OTHER
