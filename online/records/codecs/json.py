"""JSON: an event is an object, whose nested fields go by dotted names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from ....model.data.json_objects import parse_object
from ....model.data.python_values import plain_value
from ....model.errors import DeepGBMError
from .codec import Codec, Fields, Outputs, Write
from .json_predictions import compile_now, encode_predictions

if TYPE_CHECKING:
    from .registry import Registry


class Json(Codec):
    name = "json"

    @staticmethod
    def read(value: bytes) -> Fields:
        return parse_object(value)

    @staticmethod
    def writer(registry: "Registry | None", subject: str, outputs: Outputs) -> Write:
        compile_now()
        return encode_predictions


def encode_event(event: Mapping[str, Any]) -> bytes:
    """An event as JSON. It may hold values of NumPy and pandas."""
    return msgspec.json.encode(event, enc_hook=plain)


def plain(value: Any) -> Any:
    """What to write as JSON for a value whose type msgspec does not know."""
    if plain_value(value) is None:  # such as pd.NA
        return None
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    if hasattr(value, "isoformat"):  # pandas' Timestamp
        return value.isoformat()
    has_text = type(value).__str__ is not object.__str__ or type(value).__repr__ is not object.__repr__
    if has_text:
        return str(value)  # such as a bin or a period, which is its text in a table too
    raise DeepGBMError(f"an event cannot hold a value of type {type(value).__name__}")
