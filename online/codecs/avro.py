"""Avro, read by the schema that wrote it, so that a schema may change in the middle of a topic."""

import io
import json
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import msgspec

from ...model.extras import extra
from ..answers import Prediction
from .codec import Codec, Fields, Read, Write
from .json import id_text

if TYPE_CHECKING:
    from .registry import Registered, Registry

_ISO_8601 = {"io.debezium.time.Date": "date"}  # a count of days would pass for seconds


class Avro(Codec):
    name, schema_type = "avro", "AVRO"

    @staticmethod
    def reader(schema: "Registered") -> Read:
        fastavro, named = extra("fastavro", "avro"), {}
        try:
            *_, parsed = (
                fastavro.parse_schema(json.loads(own.text, object_hook=_with_logical_type), named)
                for own in (*schema.dependencies(), schema)
            )
            recursive = _is_recursive(parsed, named, (), set())
        except Exception as error:  # it raises many kinds
            raise ValueError(f"{type(error).__name__}: {error}") from None
        # The compiled reader would overflow the stack on a record that nests itself deeply enough.
        read = (extra("fastavro._read_py", "avro") if recursive else fastavro).schemaless_reader
        plain = not any(word in json.dumps([parsed, named]) for word in ('"logicalType"', '"bytes"', '"fixed"'))

        def fields(data: bytes) -> Fields:
            try:
                found = read(source := io.BytesIO(data), parsed)
                found = found if plain else msgspec.to_builtins(found, builtin_types=[Decimal])
            except Exception as error:
                raise ValueError(f"broken Avro: {type(error).__name__} {error}") from None
            if source.tell() < len(data):
                raise ValueError("broken Avro: it is longer than its schema says")
            return (found if plain else _without_decimals(found)) if isinstance(found, dict) else {"": found}

        from .avro_plain import plain_reader

        quickly = None if recursive else plain_reader(parsed, named)
        return (lambda data: quickly(data) or fields(data)) if quickly else fields

    @staticmethod
    def writer(registry: "Registry | None", subject: str, multiclass: bool) -> Write:
        assert registry
        fastavro, schema = extra("fastavro", "avro"), _prediction_schema(multiclass)
        prefix, parsed = registry.register(subject, "AVRO", json.dumps(schema)), fastavro.parse_schema(schema)

        def encode(prediction: Prediction) -> bytes:
            prediction.id = id_text(prediction)
            fastavro.schemaless_writer(data := io.BytesIO(), parsed, msgspec.to_builtins(prediction))
            return prefix + data.getvalue()

        return lambda predictions: list(map(encode, predictions))


def _with_logical_type(part: dict[str, Any]) -> dict[str, Any]:
    name = part.get("connect.name")
    return part | {"logicalType": _ISO_8601[name]} if isinstance(name, str) and name in _ISO_8601 else part


def _without_decimals(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: own if type(own) in (str, int, float) else _without_decimals(own) for name, own in value.items()}
    if isinstance(value, list):
        return list(map(_without_decimals, value))
    return (int(value) if value.as_tuple().exponent == 0 else float(value)) if isinstance(value, Decimal) else value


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


def _prediction_schema(multiclass: bool) -> dict[str, Any]:
    def record(name: str, **types: Any) -> dict[str, Any]:
        optional = {own: {"default": None} for own, kind in types.items() if isinstance(kind, list)}
        fields = [{"name": own, "type": kind} | optional.get(own, {}) for own, kind in types.items()]
        return {"type": "record", "name": name, "namespace": "deepgbm", "fields": fields}

    return record(
        "Prediction",
        id=["null", "string"],
        prediction="string" if multiclass else "double",
        model_version="long",
        source=record("Source", topic="string", partition="int", offset="long"),
        probabilities=["null", {"type": "map", "values": "double"}],
        decision=["null", "boolean"],
        threshold=["null", "double"],
        reasons=["null", {"type": "array", "items": record("Reason", column="string", contribution="double")}],
    )
