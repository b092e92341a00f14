"""Parses a registry's Avro schema so that fastavro reads its records as the fields that JSON would carry.

fastavro's readers of logical types refuse a record for one value that the model may not need. So each logical type is
renamed with a prefix, under which our reader is registered. A field's default is moved to a prefixed key too, since
fastavro checks defaults and Java's writers do not.
"""

import base64
import json
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ....model.extras import extra
from .codec import Fields, TypedFields
from .logical_types import CONNECT_NAMES, TIMES, decimal

if TYPE_CHECKING:
    from .registry import Registered

_PREFIX = "deepgbm:"
DEFAULT = f"{_PREFIX}default"  # in a field: its default, as it is written
_DEFAULTS = f"{_PREFIX}defaults"  # in a record: its fields' defaults, as they are read
_NO_DEFAULTS: Fields = {}
_WRAPPER_NAME = "TopLevelValueForDeepGBM"

LogicalReader = Callable[[Any, Fields, Any], Any]  # fastavro gives it a value, the writer's schema and the reader's


class ParsedSchema(NamedTuple):
    wrapper: dict[str, Any]  # a record whose one field, `value`, is of the registered schema
    named_types: dict[str, Any]
    is_recursive: bool  # a type holds itself


def _read_record(fields: Fields, schema: Fields, _: Any) -> TypedFields:
    return TypedFields.of(fields, schema["name"], schema.get(_DEFAULTS, _NO_DEFAULTS))


def _read_decimal(data: bytes, schema: Fields, _: Any) -> float:
    scale = schema.get("scale") or schema.get("connect.parameters", {}).get("scale", 0)
    return decimal(data, scale)


def _time_reader(name: str) -> LogicalReader:
    as_text = TIMES[name]
    return lambda count, *_: as_text(count)


_LOGICAL_READERS: dict[tuple[str, str], LogicalReader] = {  # by Avro's type and the logical type
    ("record", "record"): _read_record,
    ("record", "variable-decimal"): lambda number, *_: decimal(number["value"], number["scale"]),
    ("bytes", "decimal"): _read_decimal,
    ("fixed", "decimal"): _read_decimal,
    ("fixed", "uuid"): lambda data, *_: str(uuid.UUID(bytes=data)),
    **{("int", name): _time_reader(name) for name in TIMES},
    **{("long", name): _time_reader(name) for name in TIMES},
}


def parsed_schema(schema: "Registered") -> ParsedSchema:
    """Parse a schema with those that it refers to. Raises `ValueError` if it cannot be used."""
    fastavro = extra("fastavro", "avro")
    for (avro_type, logical_type), reader in _LOGICAL_READERS.items():
        fastavro.read.LOGICAL_READERS[f"{avro_type}-{_PREFIX}{logical_type}"] = reader
    named_types: dict[str, Any] = {}
    try:
        for reference in schema.dependencies():
            fastavro.parse_schema(json.loads(reference.text, object_hook=_for_reading), named_types)
        # Only a record remembers the schemas that it refers to, and this may be a union of them.
        value = {"name": "value", "type": json.loads(schema.text, object_hook=_for_reading)}
        record = {"type": "record", "name": _WRAPPER_NAME, "namespace": "", "fields": [value]}
        wrapper = fastavro.parse_schema(record, named_types)
        return ParsedSchema(wrapper, named_types, _is_recursive(wrapper, named_types, (), set()))
    except Exception as error:  # fastavro raises many kinds
        raise ValueError(f"{type(error).__name__}: {error}") from None


def definition_of(schema: Any, named_types: dict[str, Any]) -> dict[str, Any]:
    """A schema as a dictionary, also if it is only a type's name. A union gives an empty one."""
    if isinstance(schema, str):
        return named_types.get(schema, {"type": schema})
    return schema if isinstance(schema, dict) else {}


def logical_type_of(definition: dict[str, Any]) -> str:
    """A parsed type's logical type without our prefix. It is empty if there is none."""
    return definition.get("logicalType", "").removeprefix(_PREFIX)


def with_base64(value: Any) -> Any:
    """`value` with all bytes in it, at any depth, as Base64 text. Dictionaries are changed in place."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, list):
        return list(map(with_base64, value))
    if isinstance(value, dict):
        for name, inner in value.items():
            if type(inner) not in (str, int, float):
                value[name] = with_base64(inner)
    return value


def _for_reading(part: dict[str, Any]) -> dict[str, Any]:
    """One JSON object of a schema, with its default and its logical type under our prefix. Unknown ones are dropped."""
    avro_type = str(part.get("type"))
    rewritten = {key: value for key, value in part.items() if key not in ("default", "logicalType")}
    if "name" in part and "type" in part:
        default = _default_as_written(part)
        if default is not None:
            rewritten[DEFAULT] = default
    if avro_type == "record" and isinstance(part.get("fields"), list):
        rewritten[_DEFAULTS] = {field["name"]: _default_as_read(field) for field in part["fields"] if DEFAULT in field}
    logical_type = str(CONNECT_NAMES.get(str(part.get("connect.name")), part.get("logicalType")))
    if (avro_type, logical_type) in _LOGICAL_READERS:
        rewritten["logicalType"] = _PREFIX + logical_type
    elif avro_type == "record":  # so that it is read with its name and its defaults
        rewritten["logicalType"] = _PREFIX + "record"
    return rewritten


def _type_of_default(field: Fields) -> Fields:
    """The type that a field's default has. In a union, that is the first one that is not null."""
    branches = field["type"] if isinstance(field["type"], list) else [field["type"]]
    first = next((branch for branch in branches if branch != "null"), "null")
    return first if isinstance(first, dict) else {"type": first}


def _default_as_written(field: Fields) -> Any:
    """What a producer writes for a field that it does not set. None unless that is a single value or an empty list."""
    default = field.get("default")
    if isinstance(default, int | float) and _type_of_default(field).get("type") == "float":
        return float(np.float32(default))
    return default if isinstance(default, str | int | float) or default == [] else None


def _default_as_read(field: Fields) -> Any:
    """What the reader gives for a field that holds its default. None if the default does not suit the field's type."""
    definition = _type_of_default(field)
    avro_type = str(definition.get("type"))
    read = _LOGICAL_READERS.get((avro_type, logical_type_of(definition)))
    value = field[DEFAULT]
    try:
        if avro_type in ("bytes", "fixed"):
            value = value.encode("latin-1")  # a schema spells each byte as a character
        if read and avro_type != "record":
            value = read(value, definition, None)
        return with_base64(value)
    except (AttributeError, TypeError, ValueError, OverflowError):
        return None


def _is_recursive(schema: Any, named_types: dict[str, Any], enclosing: tuple[str, ...], visited: set[str]) -> bool:
    """Whether a record within `schema` holds itself, or one of the `enclosing` records. It adds to `visited`.

    Raises `ValueError` for an array whose items take no bytes, since ten bytes could then hold billions of them.
    """
    if isinstance(schema, str):
        if schema in enclosing:
            return True
        is_new = schema in named_types and schema not in visited
        return is_new and _is_recursive(named_types[schema], named_types, enclosing, visited)
    inner_types = schema  # a union's branches
    if isinstance(schema, dict):
        if schema["type"] == "array" and _takes_no_bytes(schema["items"], named_types):
            raise ValueError("an array's items take no bytes")
        if "fields" in schema:
            enclosing = (*enclosing, schema["name"])
            visited.add(schema["name"])
        inner_types = [field["type"] for field in schema.get("fields", ())]
        inner_types += [schema[key] for key in ("items", "values") if key in schema]
    recursive = False
    for inner in inner_types:  # all of them, so that every array is checked
        recursive |= _is_recursive(inner, named_types, enclosing, visited)
    return recursive


def _takes_no_bytes(schema: Any, named_types: dict[str, Any]) -> bool:
    definition = definition_of(schema, named_types)
    if "fields" in definition:
        return all(_takes_no_bytes(field["type"], named_types) for field in definition["fields"])
    return definition.get("type") == "null" or definition.get("size") == 0
