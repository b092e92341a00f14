"""JSON: an event is an object, whose nested fields go by dotted names."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from ...model.data.json_objects import parse_object
from ...model.data.schema import LIST, Schema
from ...model.errors import DeepGBMError
from ..answers import Prediction
from .codec import Codec, Fields, Write

if TYPE_CHECKING:
    from .registry import Registry

_NO_FIELD_NAME = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')  # msgspec takes no name that JSON must escape
_Scalar = str | int | float | bool | None
_encode = msgspec.json.Encoder().encode


class Json(Codec):
    name = "json"

    @staticmethod
    def read(value: bytes) -> Fields:
        return parse_object(value)

    @staticmethod
    def writer(registry: "Registry | None", subject: str, multiclass: bool) -> Write:
        return encode_predictions


def usual_decoder(schema: Schema, columns: Sequence[str]) -> Callable[[bytes], Any]:
    """The usual event is flat and has only known keys. As a struct of `columns` it needs no dictionary."""
    names = {f"f{i}": f"\x7f{i}" if _NO_FIELD_NAME.search(name) else name for i, name in enumerate(columns)}
    lists = {field for field, name in names.items() if name in schema.other.get(LIST, ())}
    fields: Any = [(field, _Scalar | list[_Scalar] if field in lists else _Scalar, None) for field in names]
    return msgspec.json.Decoder(
        msgspec.defstruct("Event", fields, rename=names, forbid_unknown_fields=True, gc=False)
    ).decode


def encode_predictions(predictions: list[Prediction]) -> list[bytes]:
    try:
        return list(map(_encode, predictions))
    except UnicodeEncodeError:  # JSON lets an id hold half a surrogate pair, and UTF-8 does not
        return [_encode(_with_escaped_id(prediction)) for prediction in predictions]


def encode_event(event: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode(event, enc_hook=_plain)


def id_text(message: Prediction) -> str | None:
    """For a format in which a field has one type."""
    return None if message.id is None else str(_with_escaped_id(message).id)


def _with_escaped_id(message: Prediction) -> Prediction:
    if isinstance(message.id, str):
        message.id = message.id.encode(errors="backslashreplace").decode()
    return message


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    raise DeepGBMError(f"an event cannot hold a value of type {type(value).__name__}")
