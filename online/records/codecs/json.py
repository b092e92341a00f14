"""JSON: an event is an object, whose nested fields go by dotted names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from ....model.data.json_objects import parse_object
from ....model.errors import DeepGBMError
from ..answers import Prediction
from .codec import Codec, Fields, Outputs, Write

if TYPE_CHECKING:
    from .registry import Registry

_encode = msgspec.json.Encoder().encode


class Json(Codec):
    name = "json"

    @staticmethod
    def read(value: bytes) -> Fields:
        return parse_object(value)

    @staticmethod
    def writer(registry: "Registry | None", subject: str, outputs: Outputs) -> Write:
        return encode_predictions


def encode_predictions(predictions: list[Prediction]) -> list[bytes]:
    try:
        return list(map(_encode, predictions))
    except UnicodeEncodeError:  # JSON lets an id hold half a surrogate pair, and UTF-8 does not
        return [_encode(_with_escaped_id(prediction)) for prediction in predictions]


def encode_event(event: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode(event, enc_hook=plain)


def id_text(message: Prediction) -> str | None:
    """For a format in which a field has one type."""
    return None if message.id is None else str(_with_escaped_id(message).id)


def _with_escaped_id(message: Prediction) -> Prediction:
    if isinstance(message.id, str):
        message.id = message.id.encode(errors="backslashreplace").decode()
    return message


def plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    if hasattr(value, "isoformat"):  # pandas' Timestamp
        return value.isoformat()
    raise DeepGBMError(f"an event cannot hold a value of type {type(value).__name__}")
