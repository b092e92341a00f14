"""Finds the values in many Avro records of one schema.

A record is left out if it has a map, bytes, a union of several types, or an array of anything but strings.
"""

from typing import Any

import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from . import cells as spelling
from .cells import EXACT, FLOAT, INTRICATE, KIND, NULL, NUMBER, START, STOP, TIME_KINDS, UNKNOWN, Scan, Wanted
from .renamed import with_renamed

OURS = "deepgbm:"  # before a logical type, since fastavro's own refuse a record for one value that it may not need
DEFAULT = f"{OURS}default"  # a field's, under a name that fastavro does not check
_WHOLE, _STRING, _ENUM, _DOUBLE, _FLOAT, _BOOLEAN, _STRINGS, _RECORD, _OTHER = range(9)
_TYPES = {"int": _WHOLE, "long": _WHOLE, "string": _STRING, "enum": _ENUM, "double": _DOUBLE, "float": _FLOAT}
_TYPES |= {"boolean": _BOOLEAN, "record": _RECORD}
# A step reads one field: its type, its union's branch for null or -1, the step after it and all within it, its column,
# the kind of a time, and an enum's first symbol and their number.
_TYPE, _NULL, _NEXT, _COLUMN, _TIME, _SYMBOL, _SYMBOLS = range(7)
_MOST_STEPS, _DEEPEST = 20_000, 8


def scan_of(schema: Any, named: dict[str, Any], wanted: Wanted) -> Scan:
    steps: list[list[int]] = []
    symbols: list[str] = []
    defaults: dict[int, Any] = {}

    def add(part: Any, path: tuple[str, ...]) -> None:
        null, column = -1, wanted.columns.get(".".join(path), UNKNOWN)
        if path and isinstance(part, list) and len(part) == 2 and "null" in part:
            part = part[1 - (null := part.index("null"))]
        part = named.get(part, {"type": part}) if isinstance(part, str) else part if isinstance(part, dict) else {}
        kind, logical = _TYPES.get(str(part.get("type")), _OTHER), part.get("logicalType", "record").removeprefix(OURS)
        if (
            part.get("type") == "array"
            and _is_string(part["items"])
            and column != UNKNOWN
            and wanted.takes_list[column]
        ):
            kind = _STRINGS
        spread = len(steps) < _MOST_STEPS and len(path) < _DEEPEST and not (column != UNKNOWN and wanted.whole[column])
        if logical not in ("record", *TIME_KINDS) or (kind == _RECORD and not spread) or (kind != _RECORD and not path):
            kind = _OTHER
        own = part.get("symbols", ())
        steps.append(step := [kind, null, 0, column, TIME_KINDS.get(logical, 0), len(symbols), len(own)])
        symbols.extend(own)
        for field in part["fields"] if kind == _RECORD else ():
            inner = (*path, field["name"])
            defaults[wanted.columns.get(".".join(inner), UNKNOWN)] = field.get(DEFAULT)
            add(field["type"], inner)
        step[_NEXT] = len(steps)

    add(schema, ())
    plan, texts = np.array(steps), spelling.laid_out(symbols)
    return with_renamed(lambda found, records: _scan(*found, records, plan, *texts), wanted, defaults)


def _is_string(part: Any) -> bool:
    return part == "string" or (isinstance(part, dict) and part["type"] == "string" and "logicalType" not in part)


@compiled(allocates=False)
def _strings(data: Array, start: int, place: int, end: int) -> tuple[int, int]:
    """Spell an array at `start`. Returns where that stops, and the place after it: beyond `end` if it is unusual."""
    stop = spelling.spell_list(data, start)
    while True:  # over its blocks, of which the last is empty
        bits, place = spelling.varint(data, place, end)
        count = spelling.zigzag(bits)
        if count <= 0:
            return stop, place if count == 0 else end + 1
        for _ in range(count):
            bits, place = spelling.varint(data, place, end)
            size = spelling.zigzag(bits)
            if not 0 <= size <= end - place or stop + 6 * size + 32 > len(data):
                return stop, end + 1
            stop, place = spelling.append_text(data, stop, place, size), place + size


@compiled(allocates=False, nogil=True)
def _scan(
    data: Array,
    used: Array,
    starts: Array,
    ends: Array,
    cells: Array,
    numbers: Array,
    taken: Array,
    records: Array,
    plan: Array,
    symbols: Array,
    edges: Array,
) -> None:
    for record in records:
        place, end, step = starts[record], ends[record], 0
        while step < len(plan) and place <= end:
            own, column, is_null = plan[step, _TYPE], plan[step, _COLUMN], False
            if plan[step, _NULL] >= 0:
                bits, place = spelling.varint(data, place, end)
                if bits != 0 and bits != 2:
                    break
                is_null = spelling.zigzag(bits) == plan[step, _NULL]
            if own == _RECORD and not is_null:
                step += 1
                continue
            if column == UNKNOWN or (own == _OTHER and not is_null):
                break
            if is_null:
                cells[record, column, KIND], step = NULL, plan[step, _NEXT]
                continue
            whole = np.int64(0)
            if own <= _ENUM:
                bits, place = spelling.varint(data, place, end)
                whole = spelling.zigzag(bits)
            size = whole if own == _STRING else 8 if own == _DOUBLE else 4 if own == _FLOAT else int(own == _BOOLEAN)
            start = stop = used[0]
            if not 0 <= size <= end - place or start + 6 * size + len(symbols) + 32 > len(data):
                break
            kind, number = NUMBER, np.nan
            if own == _STRING:
                stop, kind = spelling.spell_text(data, start, data, place, size)
            elif own == _STRINGS:
                kind, (stop, place) = INTRICATE, _strings(data, start, place, end)
            elif own == _ENUM:
                if not 0 <= whole < plan[step, _SYMBOLS]:
                    break
                first, last = edges[plan[step, _SYMBOL] + whole], edges[plan[step, _SYMBOL] + whole + 1]
                stop, kind = spelling.spell_text(data, start, symbols, first, last - first)
            elif own == _BOOLEAN:
                stop, number = spelling.spell_truth(data, start, data[place] != 0), 1.0 * (data[place] != 0)
            elif own != _WHOLE:
                kind, number = FLOAT, spelling.as_float(spelling.little_endian(data, place, size), size)
            elif not plan[step, _TIME]:
                stop, number = spelling.spell_whole(data, start, whole), float(whole)
            elif -EXACT < whole < EXACT:
                kind, number = plan[step, _TIME], float(whole)
            else:
                break
            cells[record, column, KIND], numbers[record, column], used[0] = kind, number, stop
            if stop > start:
                cells[record, column, START], cells[record, column, STOP] = start, stop
            place, step = place + size, step + 1
        taken[record] = step == len(plan) and place == end
