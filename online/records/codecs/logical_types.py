"""Times and decimals as Avro, Kafka Connect and Debezium encode them, to what a table would hold."""

import base64
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

_EPOCH = datetime(1970, 1, 1)
_LARGEST_SCALE = 400  # digits: past a float's range, and it keeps a record from asking for a huge power of ten
_UNIT_NANOSECONDS = {"millis": 10**6, "micros": 1000, "nanos": 1}
_DAY_NANOSECONDS = 86_400 * 10**9
_CONNECT = "org.apache.kafka.connect.data."
_DEBEZIUM = "io.debezium.time."

# Avro's name for each of Connect's and Debezium's.
CONNECT_NAMES = {
    f"{_CONNECT}Decimal": "decimal",
    f"{_CONNECT}Date": "date",
    f"{_CONNECT}Time": "time-millis",
    f"{_CONNECT}Timestamp": "timestamp-millis",
    "io.debezium.data.VariableScaleDecimal": "variable-decimal",
    f"{_DEBEZIUM}Date": "date",
    f"{_DEBEZIUM}Time": "time-millis",
    f"{_DEBEZIUM}MicroTime": "time-micros",
    f"{_DEBEZIUM}NanoTime": "time-nanos",
    f"{_DEBEZIUM}Timestamp": "timestamp-millis",
    f"{_DEBEZIUM}MicroTimestamp": "timestamp-micros",
    f"{_DEBEZIUM}NanoTimestamp": "timestamp-nanos",
}

TimeReader = Callable[[int], str | None]  # from a count of units to ISO 8601, or None if that is out of range


def decimal(unscaled: bytes | str | float, scale: int | str) -> float:
    """The number `unscaled / 10**scale`. `unscaled` is big-endian bytes or their Base64, or else the number already."""
    if not isinstance(unscaled, bytes | str):
        return unscaled
    scale = int(scale)
    if abs(scale) > _LARGEST_SCALE:
        raise OverflowError("a decimal's scale is out of range")
    if isinstance(unscaled, str):
        unscaled = base64.b64decode(unscaled)
    whole = int.from_bytes(unscaled, signed=True)
    return whole / 10**scale if scale > 0 else whole * 10**-scale


def _time_reader(unit_nanoseconds: int, as_text: Callable[[datetime], str]) -> TimeReader:
    """What turns a count of units since 1970 into a moment, and writes that by `as_text`."""

    def read(count: int) -> str | None:
        try:
            return as_text(_EPOCH + timedelta(microseconds=count * unit_nanoseconds // 1000))
        except OverflowError:  # such as Long.MAX_VALUE, for "never"
            return None

    return read


def _time_readers() -> dict[str, TimeReader]:
    """A reader for each of Avro's logical types of time, by its name."""
    readers = {"date": _time_reader(_DAY_NANOSECONDS, lambda moment: moment.date().isoformat())}
    for unit, nanoseconds in _UNIT_NANOSECONDS.items():
        readers[f"timestamp-{unit}"] = _time_reader(nanoseconds, lambda moment: moment.isoformat() + "Z")
        readers[f"local-timestamp-{unit}"] = _time_reader(nanoseconds, datetime.isoformat)
        readers[f"time-{unit}"] = _time_reader(nanoseconds, lambda moment: moment.time().isoformat())
    return readers


TIMES = _time_readers()


def unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """The payload of Kafka Connect's JSON envelope, read by the schema beside it. Any other fields stay as they are.

    Raises `ValueError` if the two do not fit.
    """
    if not (len(fields) == 2 and "schema" in fields and "payload" in fields):
        return fields
    try:
        payload = _by_connect_schema(fields["payload"], fields["schema"])
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"its payload does not fit its schema: {type(error).__name__} {error}") from None
    return payload if isinstance(payload, dict) else {"": payload}


def _by_connect_schema(value: Any, schema: Any) -> Any:
    """`value` with the decimals and times that its Connect schema names, at any depth, as numbers and ISO 8601."""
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
        return [_by_connect_schema(item, schema.get("items")) for item in value]
    if isinstance(value, dict):
        struct_fields = {field["field"]: field for field in schema.get("fields") or ()}
        map_values = schema.get("values")
        return {name: _by_connect_schema(inner, struct_fields.get(name, map_values)) for name, inner in value.items()}
    return value
