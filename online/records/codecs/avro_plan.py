"""Turns an Avro schema into the steps by which `avro_scan.py` reads its records.

Avro writes a record's fields in order and without names, so there is a step for each field, depth first. The scan gives
up at a value of type OTHER: a map, bytes, a union of several types, or an array of anything but strings.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from ....model.arrays import Array
from ..byte_column import Texts, laid_out
from .avro_schemas import DEFAULT, definition_of, logical_type_of
from .cells import TIME_KINDS, Wanted

WHOLE, STRING, ENUM, DOUBLE, FLOAT32, BOOLEAN, STRINGS, RECORD, OTHER = range(9)  # a step's type
NOT_NULLABLE = -1
NO_TIME = 0
_TYPES = {
    "int": WHOLE,
    "long": WHOLE,
    "string": STRING,
    "enum": ENUM,
    "double": DOUBLE,
    "float": FLOAT32,
    "boolean": BOOLEAN,
    "record": RECORD,
}


@dataclass
class _Step:
    type: int
    null_branch: int  # 0 or 1 in a union of null and one other type, or NOT_NULLABLE
    column: int
    time_kind: int  # the kind of its cell if it is a time, or NO_TIME
    first_symbol: int  # of an enum, among the plan's symbols
    symbol_count: int
    next_sibling: int = 0  # the step after this one and all within it


_STEP = np.dtype([(field.name, "i8") for field in fields(_Step)], align=True)


class Plan(NamedTuple):
    steps: Array  # with the fields of `_Step`
    symbols: Texts  # of all enums


class Planner:
    def __init__(self, schema: Any, named_types: dict[str, Any], wanted: Wanted) -> None:
        self._named_types = named_types
        self._wanted = wanted
        self._steps: list[_Step] = []
        self._symbols: list[str] = []
        self.defaults: dict[int, Any] = {}  # by column: what a producer writes for a field that it does not set
        self._add_steps(schema, path=())

    def plan(self) -> Plan:
        steps = np.array([tuple(vars(step).values()) for step in self._steps], _STEP)
        return Plan(steps, laid_out(self._symbols))

    def _add_steps(self, schema: Any, path: tuple[str, ...]) -> None:
        """Add the step for the value at `path`, and for a record then those of its fields."""
        null_branch = NOT_NULLABLE
        if path and isinstance(schema, list) and len(schema) == 2 and "null" in schema:
            null_branch = schema.index("null")
            schema = schema[1 - null_branch]
        definition = definition_of(schema, self._named_types)
        symbols = definition.get("symbols", ())
        step = _Step(
            type=self._type_of(definition, path),
            null_branch=null_branch,
            column=self._wanted.column_at(path),
            time_kind=TIME_KINDS.get(logical_type_of(definition), NO_TIME),
            first_symbol=len(self._symbols),
            symbol_count=len(symbols),
        )
        self._steps.append(step)
        self._symbols.extend(symbols)
        if step.type == RECORD:
            for field in definition["fields"]:
                field_path = (*path, field["name"])
                self.defaults[self._wanted.column_at(field_path)] = field.get(DEFAULT)
                self._add_steps(field["type"], field_path)
        step.next_sibling = len(self._steps)

    def _type_of(self, definition: dict[str, Any], path: tuple[str, ...]) -> int:
        """The type of the step for the value at `path`: OTHER if the scan cannot read it."""
        if logical_type_of(definition) not in ("", "record", *TIME_KINDS):
            return OTHER
        avro_type = str(definition.get("type"))
        column = self._wanted.column_at(path)
        if avro_type == "record":
            return RECORD if self._wanted.spreads_out(column, len(path), len(self._steps)) else OTHER
        if not path:  # a bare value has no name
            return OTHER
        if avro_type == "array" and _is_plain_string(definition["items"]) and self._wanted.allows_list(column):
            return STRINGS
        return _TYPES.get(avro_type, OTHER)


def _is_plain_string(schema: Any) -> bool:
    if isinstance(schema, dict):
        return schema["type"] == "string" and "logicalType" not in schema
    return schema == "string"
