"""Times and decimals as Avro, Kafka Connect and Debezium encode them, to what a table would hold."""

import base64
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

_EPOCH = datetime(1970, 1, 1)
_CONNECT, _DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium.time."
_LARGEST_SCALE = 400


def decimal(unscaled: bytes | str | float, scale: int | str) -> float:
    """In JSON it is Base64, or a number already."""
    if not isinstance(unscaled, bytes | str):
        return unscaled
    if abs(scale := int(scale)) > _LARGEST_SCALE:
        raise OverflowError("a decimal's scale is out of range")
    whole = int.from_bytes(base64.b64decode(unscaled) if isinstance(unscaled, str) else unscaled, signed=True)
    return whole / 10**scale if scale > 0 else whole * 10**-scale


def _counted(nanoseconds: int, written: Callable[[datetime], str]) -> Callable[[int], str | None]:
    def iso_8601(count: int) -> str | None:
        try:
            return written(_EPOCH + timedelta(microseconds=count * nanoseconds // 1000))
        except OverflowError:  # such as Long.MAX_VALUE, for "never"
            return None

    return iso_8601


TIMES = {"date": _counted(86_400 * 10**9, lambda moment: moment.date().isoformat())}
for _unit, _nanoseconds in {"millis": 10**6, "micros": 1000, "nanos": 1}.items():
    TIMES[f"timestamp-{_unit}"] = _counted(_nanoseconds, lambda moment: moment.isoformat() + "Z")
    TIMES[f"local-timestamp-{_unit}"] = _counted(_nanoseconds, datetime.isoformat)
    TIMES[f"time-{_unit}"] = _counted(_nanoseconds, lambda moment: moment.time().isoformat())

# Avro's name for each of Connect's and Debezium's.
CONNECT_NAMES = {
    f"{_CONNECT}Decimal": "decimal",
    "io.debezium.data.VariableScaleDecimal": "variable-decimal",
    **{f"{owner}Date": "date" for owner in (_CONNECT, _DEBEZIUM)},
    **{
        f"{start}{kind}": f"{kind.lower()}-{unit}"
        for kind in ("Time", "Timestamp")
        for start, unit in [
            (_CONNECT, "millis"),
            (_DEBEZIUM, "millis"),
            (f"{_DEBEZIUM}Micro", "micros"),
            (f"{_DEBEZIUM}Nano", "nanos"),
        ]
    },
}


def unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """Kafka Connect's JSON may carry its schema beside the payload. Raises `ValueError` if they do not fit."""
    if not (len(fields) == 2 and "schema" in fields and "payload" in fields):
        return fields
    try:
        payload = _by_connect_schema(fields["payload"], fields["schema"])
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"its payload does not fit its schema: {type(error).__name__} {error}") from None
    return payload if isinstance(payload, dict) else {"": payload}


def _by_connect_schema(value: Any, schema: Any) -> Any:
    if value is None or not isinstance(schema, dict):
        return value
    kind = CONNECT_NAMES.get(schema.get("name", ""))
    if kind == "decimal":
        return decimal(value, schema["parameters"]["scale"])
    if kind == "variable-decimal":
        return decimal(value["value"], value["scale"])
    if kind and isinstance(value, int):
        return TIMES[kind](value)
    if isinstance(value, list):
        return [_by_connect_schema(own, schema.get("items")) for own in value]
    if isinstance(value, dict):
        schemas = {own["field"]: own for own in schema.get("fields") or ()}
        return {name: _by_connect_schema(own, schemas.get(name, schema.get("values"))) for name, own in value.items()}
    return value
