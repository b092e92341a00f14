"""Avro, read by the schema that wrote it, so that a schema may change in the middle of a topic."""

import base64
import functools
import io
import json
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from ....model.extras import extra
from ..answers import Prediction
from . import avro_scan
from .avro_scan import DEFAULT, OURS
from .cells import Scanner
from .codec import Codec, Fields, Outputs, Read, TypedFields, Write
from .json_predictions import id_text
from .logical_types import CONNECT_NAMES, TIMES, decimal

if TYPE_CHECKING:
    from .registry import Registered, Registry

_TOP = "TopLevelValueForDeepGBM"
_DEFAULTS = f"{OURS}defaults"  # of a record's fields, as they are read
_NO_DEFAULTS: Fields = {}


def _record(fields: Fields, schema: Fields, _: Any) -> Any:
    return TypedFields.of(fields, schema["name"], schema.get(_DEFAULTS, _NO_DEFAULTS))


def _decimal(data: bytes, schema: Fields, _: Any) -> float:
    return decimal(data, schema.get("scale") or schema.get("connect.parameters", {}).get("scale", 0))


_LOGICAL_READERS: dict[tuple[str, str], Callable[[Any, Fields, Any], Any]] = {
    ("record", "record"): _record,
    ("record", "variable-decimal"): lambda number, *_: decimal(number["value"], number["scale"]),
    ("bytes", "decimal"): _decimal,
    ("fixed", "decimal"): _decimal,
    ("fixed", "uuid"): lambda data, *_: str(uuid.UUID(bytes=data)),
    **{(kind, name): lambda count, *_, own=own: own(count) for name, own in TIMES.items() for kind in ("int", "long")},
}


class Avro(Codec):
    name, schema_type = "avro", "AVRO"

    @staticmethod
    def reader(schema: "Registered") -> Read:
        fastavro, (parsed, _, recursive) = extra("fastavro", "avro"), _parsed(schema)
        # The compiled reader would overflow the stack on a record that nests itself deeply enough.
        read = (extra("fastavro._read_py", "avro") if recursive else fastavro).schemaless_reader
        has_bytes = any(word in own.text for own in (*schema.dependencies(), schema) for word in ('"bytes"', '"fixed"'))

        def fields(data: bytes) -> Fields:
            try:
                found = read(source := io.BytesIO(data), parsed)["value"]
                found = _with_base64(found) if has_bytes else found
            except Exception as error:
                why = str(error).partition(" from <")[0]  # what follows is an address
                raise ValueError(f"broken Avro: {type(error).__name__} {why}") from None
            if source.tell() < len(data):
                raise ValueError("broken Avro: it is longer than its schema says")
            return found if isinstance(found, dict) else {"": found}

        return fields

    @staticmethod
    def scanner(schema: "Registered") -> Scanner:
        parsed, named, _ = _parsed(schema)
        return functools.partial(avro_scan.scan_of, parsed["fields"][0]["type"], named)

    @staticmethod
    def writer(registry: "Registry | None", subject: str, outputs: Outputs) -> Write:
        assert registry
        fastavro, schema = extra("fastavro", "avro"), _prediction_schema(outputs)
        prefix, parsed = registry.register(subject, "AVRO", json.dumps(schema)), fastavro.parse_schema(schema)

        def encode(prediction: Prediction) -> bytes:
            prediction.id = id_text(prediction)
            fastavro.schemaless_writer(data := io.BytesIO(), parsed, msgspec.to_builtins(prediction))
            return prefix + data.getvalue()

        return lambda answers: list(map(encode, answers.messages()))


def _parsed(schema: "Registered") -> tuple[dict[str, Any], dict[str, Any], bool]:
    """A record whose one field is of `schema`, the types by their names, and whether one holds itself."""
    fastavro, named = extra("fastavro", "avro"), {}
    fastavro.read.LOGICAL_READERS.update(
        {f"{kind}-{OURS}{name}": own for (kind, name), own in _LOGICAL_READERS.items()}
    )
    try:
        *needed, own = (json.loads(own.text, object_hook=_for_reading) for own in (*schema.dependencies(), schema))
        for reference in needed:
            fastavro.parse_schema(reference, named)
        # Only a record remembers the schemas that it refers to, and this may be a union of them.
        top = {"type": "record", "name": _TOP, "namespace": "", "fields": [{"name": "value", "type": own}]}
        parsed = fastavro.parse_schema(top, named)
        return parsed, named, _is_recursive(parsed, named, (), set())
    except Exception as error:  # it raises many kinds
        raise ValueError(f"{type(error).__name__}: {error}") from None


def _for_reading(part: dict[str, Any]) -> dict[str, Any]:
    """fastavro must not see a writer's defaults, since Java's writers do not check them."""
    kind, name = str(part.get("type")), CONNECT_NAMES.get(str(part.get("connect.name")), part.get("logicalType"))
    name = str(name) if (kind, str(name)) in _LOGICAL_READERS else kind
    if "name" in part and "type" in part and (default := _written_default(part)) is not None:
        part = part | {DEFAULT: default}
    if kind == "record" and isinstance(part.get("fields"), list):
        part = part | {_DEFAULTS: {field["name"]: _read_default(field) for field in part["fields"] if DEFAULT in field}}
    part = {key: own for key, own in part.items() if key not in ("default", "logicalType")}
    return part | {"logicalType": OURS + name} if (kind, name) in _LOGICAL_READERS else part


def _default_type(field: Fields) -> Fields:
    """A union's default is of its first type that is not null."""
    branches = field["type"] if isinstance(field["type"], list) else [field["type"]]
    first = next((branch for branch in branches if branch != "null"), "null")
    return first if isinstance(first, dict) else {"type": first}


def _written_default(field: Fields) -> Any:
    """What a producer writes for a field that it does not set, if that is a single value or an empty list."""
    default = field.get("default")
    if isinstance(default, int | float) and _default_type(field).get("type") == "float":
        return float(np.float32(default))
    return default if isinstance(default, str | int | float) or default == [] else None


def _read_default(field: Fields) -> Any:
    """The same as it is read. None if it does not suit its type."""
    schema, default = _default_type(field), field[DEFAULT]
    kind, logical = str(schema.get("type")), schema.get("logicalType", "").removeprefix(OURS)
    read = _LOGICAL_READERS.get((kind, logical))
    try:
        written = default.encode("latin-1") if kind in ("bytes", "fixed") else default
        return _with_base64(read(written, schema, None) if read and kind != "record" else written)
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None


def _with_base64(value: Any) -> Any:
    if isinstance(value, dict):
        value.update({name: _with_base64(own) for name, own in value.items() if type(own) not in (str, int, float)})
    if isinstance(value, list):
        return list(map(_with_base64, value))
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def _is_recursive(part: Any, named: dict[str, Any], within: tuple[str, ...], seen: set[str]) -> bool:
    """It also refuses arrays whose items take no bytes, since ten bytes could then hold billions of them."""
    if isinstance(part, str):
        return part in within or (
            part in named and part not in seen and _is_recursive(named[part], named, within, seen)
        )
    if isinstance(part, dict):
        if part["type"] == "array" and _is_empty(part["items"], named):
            raise ValueError("an array's items take no bytes")
        if "fields" in part:
            within, _ = (*within, part["name"]), seen.add(part["name"])
        part = [
            *(field["type"] for field in part.get("fields", ())),
            *(part.get(key, []) for key in ("items", "values")),
        ]
    return max((_is_recursive(own, named, within, seen) for own in part), default=False)


def _is_empty(part: Any, named: dict[str, Any]) -> bool:
    part = named.get(part, {"type": part}) if isinstance(part, str) else part
    if not isinstance(part, dict):
        return False
    if "fields" in part:
        return all(_is_empty(field["type"], named) for field in part["fields"])
    return part["type"] == "null" or part.get("size") == 0


def _prediction_schema(outputs: Outputs) -> dict[str, Any]:
    def record(name: str, **types: Any) -> dict[str, Any]:
        optional = {own: {"default": None} for own, kind in types.items() if isinstance(kind, list)}
        fields = [{"name": own, "type": kind} | optional.get(own, {}) for own, kind in types.items()]
        return {"type": "record", "name": name, "namespace": "deepgbm", "fields": fields}

    return record(
        "Prediction",
        id=["null", "string"],
        prediction="string" if outputs.multiclass else "double",
        model_version="long",
        source=record("Source", topic="string", partition="int", offset="long"),
        probabilities=["null", {"type": "map", "values": "double"}],
        decision=["null", "boolean"],
        threshold=["null", "double"],
        reasons=["null", {"type": "array", "items": record("Reason", column="string", contribution="double")}],
        **({"quantiles": ["null", {"type": "map", "values": "double"}]} if outputs.quantiles else {}),
    )
