"""JSON: an event is an object, whose nested fields go by dotted names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import astuple

from ...model.data.json_objects import flatten, parse_object
from ...model.data.schema import LIST, Schema
from ...model.errors import DeepGBMError
from ..answers import Prediction
from ..records import Record
from .codec import Codec, Parsed

_NO_FIELD_NAME = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')  # msgspec takes no name that JSON must escape
_Scalar = str | int | float | bool | None
_encode = msgspec.json.Encoder().encode


class Json(Codec):
    name = "json"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._known = schema.columns
        # The usual event is flat and has only known keys. As a struct it needs no dictionary.
        names = {f"f{i}": f"\x7f{i}" if _NO_FIELD_NAME.search(name) else name for i, name in enumerate(self.columns)}
        lists = {field for field, name in names.items() if name in schema.other.get(LIST, ())}
        fields: Any = [(field, _Scalar | list[_Scalar] if field in lists else _Scalar, None) for field in names]
        usual = msgspec.defstruct("Event", fields, rename=names, forbid_unknown_fields=True, gc=False)
        self._decode_usual = msgspec.json.Decoder(usual).decode

    def parse(self, records: Sequence[Record], parsed: Parsed) -> None:
        kept, values = parsed.records, parsed.values
        decode_usual, blank = self._decode_usual, (None,) * len(self.columns)
        for record in records:
            data: Any = record.value
            try:
                row = astuple(decode_usual(data))
            except ValueError:
                row = blank
            if row == blank:
                try:
                    fields = self._fields(data)
                except ValueError as error:
                    parsed.unusable.append((record, str(error)))
                    continue
                row = tuple(map(fields.get, self.columns))
                parsed.unknown_keys += len(fields.keys() - self._known)
            kept.append(record)
            values.append(row)

    def _fields(self, data: bytes) -> dict[str, Any]:
        schema, fields = self.schema, flatten(parse_object(data), self._known)
        if self._known.isdisjoint(fields):
            example = (*schema.feature_columns, schema.label)[0]
            raise ValueError(f"no key is a column of the model, such as {example!r}")
        if schema.id and isinstance(fields.get(schema.id), list | dict):
            raise ValueError(f"field {schema.id!r} is not a single value")
        return fields

    @staticmethod
    def encode_predictions(predictions: list[Prediction]) -> list[bytes]:
        try:
            return list(map(_encode, predictions))
        except UnicodeEncodeError:  # JSON lets an id hold half a surrogate pair, and UTF-8 does not
            return [_encode(_with_escaped_id(prediction)) for prediction in predictions]

    @staticmethod
    def encode_event(event: Mapping[str, Any]) -> bytes:
        return msgspec.json.encode(event, enc_hook=_plain)


def _with_escaped_id(message: Prediction) -> Prediction:
    if isinstance(message.id, str):
        message.id = message.id.encode(errors="backslashreplace").decode()
    return message


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    raise DeepGBMError(f"an event cannot hold a value of type {type(value).__name__}")
