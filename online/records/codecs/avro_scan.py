"""Finds the values in many Avro records of one schema, by compiled loops that follow the steps of `avro_plan.py`.

A value becomes a cell, with its spelling as JSON after the records in `data`. `place` is how far a record has been
read, and `end` where it ends. A loop gives up on a record by returning a place beyond its end.

A cell holds one field of one record: its value's kind, the span of its spelling, and its number. A record is taken if
the scan has read all of it. Any other is left to a slower reader.
"""

from typing import Any

import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from ..byte_column import Texts
from ..wire import as_float, little_endian, signed_varint
from .avro_plan import (
    BOOLEAN,
    DOUBLE,
    ENUM,
    FLOAT32,
    NO_TIME,
    NOT_NULLABLE,
    RECORD,
    STRING,
    STRINGS,
    WHOLE,
    Plan,
    Planner,
)
from .cells import EXACT, FLOAT, INTRICATE, KIND, NULL, NUMBER, UNKNOWN, Cells, Scan, Wanted, store_cell
from .renamed import with_renamed
from .spelling import append_text, has_room, spell_empty_list, spell_symbol, spell_text, spell_truth, spell_whole


def scan_of(schema: Any, named_types: dict[str, Any], wanted: Wanted) -> Scan:
    """The scan that finds the `wanted` fields in records of this parsed schema."""
    planner = Planner(schema, named_types, wanted)
    plan = planner.plan()

    def scan(found: Cells, records: Array) -> None:
        _scan(found, records, plan)

    return with_renamed(scan, wanted, planner.defaults)


@compiled(allocates=False, nogil=True)
def _scan(found: Cells, records: Array, plan: Plan) -> None:
    """Fill in the cells of `records`, and mark those that are taken."""
    for record in records:
        found.taken[record] = _scan_record(found, record, plan)


@compiled(allocates=False, forceinline=True)
def _scan_record(found: Cells, record: int, plan: Plan) -> bool:
    """Fill in one record's cells. Returns whether every step was read, and the record ends with the last."""
    place = found.starts[record]
    end = found.ends[record]
    index = 0
    while index < len(plan.steps) and place <= end:
        step = plan.steps[index]
        is_null = False
        if step["null_branch"] != NOT_NULLABLE:
            branch, place = signed_varint(found.data, place, end)
            if not 0 <= branch <= 1:
                return False
            is_null = branch == step["null_branch"]
        if step["type"] == RECORD and not is_null:
            index += 1  # its first field
        elif step["column"] == UNKNOWN:
            return False
        elif is_null:
            found.cells[record, step["column"], KIND] = NULL
            index = step["next_sibling"]
        else:
            place = _read_value(found, record, step, plan.symbols, place, end)
            index += 1
    return index == len(plan.steps) and place == end


@compiled(allocates=False, forceinline=True)
def _read_value(found: Cells, record: int, step: Any, symbols: Texts, place: int, end: int) -> Any:
    """Read the value of one step into its cell. Returns the place after it."""
    data = found.data
    value_type = step["type"]
    whole = np.int64(0)  # the number itself, a string's size or an enum's index
    if value_type in (WHOLE, STRING, ENUM):
        whole, place = signed_varint(data, place, end)
    size = whole if value_type == STRING else _fixed_size(value_type)
    start = found.used[0]
    if not (0 <= size <= end - place and has_room(data, start + len(symbols.data), size)):
        return end + 1

    kind = NUMBER
    number = np.nan
    stop = start
    if value_type == STRING:
        stop, kind = spell_text(data, start, data, place, size)
    elif value_type in (DOUBLE, FLOAT32):
        kind = FLOAT
        number = as_float(little_endian(data, place, size), size)
    elif value_type == WHOLE and step["time_kind"] == NO_TIME:
        stop = spell_whole(data, start, whole)
        number = float(whole)
    elif value_type == WHOLE and -EXACT < whole < EXACT:
        kind = step["time_kind"]
        number = float(whole)
    elif value_type == ENUM and 0 <= whole < step["symbol_count"]:
        stop, kind = spell_symbol(data, start, symbols, step["first_symbol"] + whole)
    elif value_type == BOOLEAN:
        truth = data[place] != 0
        stop = spell_truth(data, start, truth)
        number = 1.0 if truth else 0.0
    elif value_type == STRINGS:
        kind = INTRICATE
        stop, place = _spell_strings(data, start, place, end)
    else:
        return end + 1
    store_cell(found, record, step["column"], kind, number, stop)
    return place + size


@compiled(allocates=False)
def _fixed_size(value_type: int) -> int:
    """The bytes that a value of this type takes, or 0 if they vary."""
    if value_type == DOUBLE:
        return 8
    if value_type == FLOAT32:
        return 4
    return 1 if value_type == BOOLEAN else 0


@compiled(allocates=False)
def _spell_strings(data: Array, start: int, place: int, end: int) -> tuple[int, int]:
    """Spell the array of strings at `place` as a JSON list at `start`. Returns where each of the two stops."""
    stop = spell_empty_list(data, start)
    while True:  # over the array's blocks, of which the last is empty
        count, place = signed_varint(data, place, end)
        if count == 0:
            return stop, place
        if count < 0:  # a block that also gives its size in bytes
            return stop, end + 1
        for _ in range(count):
            size, place = signed_varint(data, place, end)
            if not (0 <= size <= end - place and has_room(data, stop, size)):
                return stop, end + 1
            stop = append_text(data, stop, place, size)
            place += size
