"""Python's, NumPy's and pandas' objects as the values that an event would carry.

Tables, requests and events that are given in Python all come through here, so that each takes what the others take.
"""

import base64
import contextlib
import enum
import re
import uuid
from collections.abc import Callable, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any

import numpy as np

_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")


def plain_value(value: Any) -> Any:
    """One value. Any library's mark for no value is None, a duration is its seconds, and bytes are text."""
    if type(value) in (str, int, bool, list, dict) or value is None:
        return value
    if type(value) is np.longdouble or (isinstance(value, Decimal) and not value.is_finite()):
        value = float(value)
    if isinstance(value, float | np.floating):
        return None if value != value else value
    if type(value).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value):
        return None
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, np.timedelta64):
        if np.datetime_data(value.dtype)[0] in ("Y", "M"):  # NumPy takes their mean length only when it is told to
            value = value.astype("timedelta64[s]")
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, bytes | bytearray | memoryview):
        return _text_of(bytes(value))
    return plain_value(value.value) if isinstance(value, enum.Enum) else value


def json_value(value: Any, other: Callable[[Any], Any] = str) -> Any:
    """`value` in JSON's types, at any depth. `other` spells what JSON has no type for, such as a bin.

    Any library's mark for no value becomes None, a duration its seconds, and bytes text.
    """
    value = plain_value(value)
    if type(value) in _JSON_SCALARS:
        return value
    if isinstance(value, Mapping):
        return {str(plain_value(key)): json_value(field, other) for key, field in value.items()}
    if isinstance(value, list | tuple | set | frozenset) or getattr(value, "ndim", 0) == 1:
        return [json_value(item, other) for item in value]
    if isinstance(value, np.number | np.bool_ | np.str_ | np.ndarray):
        return json_value(value.tolist(), other)
    return other(value)


def _text_of(data: bytes) -> str:
    """Bytes as text. Parquet often holds text and UUIDs as bare bytes. Any others are Base64, as in an event."""
    with contextlib.suppress(UnicodeDecodeError):
        text = data.decode()
        if not _CONTROL.search(text):
            return text
    return str(uuid.UUID(bytes=data)) if len(data) == 16 else base64.b64encode(data).decode()
