"""Finds the values in many Protobuf records of one schema.

A record is left out if it has bytes, a repeated field of anything but strings, or a well-known type but `Timestamp`.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from ....model.arrays import Array
from ....model.compiled import compiled
from . import cells as spelling
from .cells import EXACT, FLOAT, INTRICATE, KIND, NULL, NUMBER, START, STOP, TIME_KINDS, UNKNOWN, Cells, Scan, Wanted
from .renamed import with_renamed

_SIGNED, _UNSIGNED, _ZIGZAG, _BOOLEAN, _ENUM, _FLOAT, _STRING, _STRINGS, _TIMESTAMP, _MESSAGE, _OTHER = range(11)
_VARINT, _EIGHT_BYTES, _SIZED, _FOUR_BYTES = 0, 1, 2, 5  # on the wire
_TYPES = {  # with their form on the wire, and their bits
    Field.TYPE_INT32: (_SIGNED, _VARINT, 32),
    Field.TYPE_INT64: (_SIGNED, _VARINT, 64),
    Field.TYPE_UINT32: (_UNSIGNED, _VARINT, 32),
    Field.TYPE_UINT64: (_UNSIGNED, _VARINT, 64),
    Field.TYPE_SINT32: (_ZIGZAG, _VARINT, 32),
    Field.TYPE_SINT64: (_ZIGZAG, _VARINT, 64),
    Field.TYPE_FIXED32: (_UNSIGNED, _FOUR_BYTES, 32),
    Field.TYPE_FIXED64: (_UNSIGNED, _EIGHT_BYTES, 64),
    Field.TYPE_FLOAT: (_FLOAT, _FOUR_BYTES, 64),
    Field.TYPE_DOUBLE: (_FLOAT, _EIGHT_BYTES, 64),
    Field.TYPE_BOOL: (_BOOLEAN, _VARINT, 64),
    Field.TYPE_ENUM: (_ENUM, _VARINT, 32),
    Field.TYPE_STRING: (_STRING, _SIZED, 64),
    Field.TYPE_MESSAGE: (_MESSAGE, _SIZED, 64),
}
_NO_DEFAULT, _ZERO_DEFAULT, _NULL_DEFAULT = range(3)
# A row of the plan is a field: its tag on the wire, its type and bits, its column, what it is if it is not sent, the
# row for its oneof, and the span of a message's fields or of an enum's values. The first rows are the messages.
_TAG, _TYPE, _BITS, _COLUMN, _DEFAULT, _ONEOF, _FIRST, _LAST = range(8)
_MOST_ROWS, _DEEPEST = 20_000, 8
_MICROSECONDS = TIME_KINDS["timestamp-micros"]


def scan_of(messages: Sequence[Any], well_known: Collection[str], wanted: Wanted) -> Scan:
    """`messages` are the descriptors of those at the schema's top level."""
    rows = [[0, _MESSAGE, 0, UNKNOWN, _NO_DEFAULT, place, 0, 0] for place in range(len(messages))]
    values: list[Any] = []
    defaults: dict[int, dict[int, Any]] = defaultdict(dict)  # by the message at the top, and then by column
    left = deque((rows[top], message, tuple[str, ...](), top) for top, message in enumerate(messages))
    while left:
        parent, message, path, top = left.popleft()
        parent[_FIRST], parent[_LAST], oneofs = len(rows), len(rows) + len(message.fields), {}
        for field in message.fields:
            name, inner = ".".join((*path, field.name)), field.message_type and field.message_type.full_name
            (kind, wire, bits), column = _TYPES.get(field.type, (_OTHER, 0, 0)), wanted.columns.get(name, UNKNOWN)
            spread = (
                len(rows) < _MOST_ROWS and len(path) < _DEEPEST and not (column != UNKNOWN and wanted.whole[column])
            )
            kind = _TIMESTAMP if inner == "google.protobuf.Timestamp" else _OTHER if inner in well_known else kind
            if field.is_repeated:
                kind = _STRINGS if kind == _STRING and column != UNKNOWN and wanted.takes_list[column] else _OTHER
            kind = _OTHER if kind == _MESSAGE and not spread else kind
            default = _NULL_DEFAULT if name in wanted.must_be_sent else _ZERO_DEFAULT
            default = _NO_DEFAULT if field.has_presence or field.is_repeated else default
            if default == _ZERO_DEFAULT:
                defaults[top][column] = field.enum_type.values[0].name if kind == _ENUM else field.default_value
            oneof = oneofs.setdefault(field.containing_oneof or field, len(rows))
            rows.append(row := [field.number << 3 | wire, kind, bits, column, default, oneof, len(values), 0])
            values.extend(field.enum_type.values if kind == _ENUM else ())
            row[_LAST] = len(values)
            if kind == _MESSAGE:
                left.append((row, field.message_type, (*path, field.name), top))
    plan, numbers = np.array(rows).reshape(-1, 8), np.array([own.number for own in values], np.int64)
    symbols = spelling.laid_out([own.name for own in values])

    def scan(found: Cells, records: Array) -> None:
        _scan(*found, records, plan, len(messages), numbers, *symbols)

    def scan_by_message(found: Cells, records: Array) -> None:
        """Each message has defaults of its own."""
        starts = found.starts[records]
        tops = np.where(found.data[starts] == 2, found.data[starts + 1] >> 1, 0)
        for top in np.unique(tops).tolist():
            with_renamed(scan, wanted, defaults[top])(found, records[tops == top])

    return scan_by_message if wanted.renamed else scan


@compiled(allocates=False)
def _timestamp(data: Array, place: int, end: int) -> float:
    """In microseconds, or NaN."""
    seconds = nanos = np.int64(0)
    if place < end and data[place] == 1 << 3:
        bits, place = spelling.varint(data, place + 1, end)
        seconds = np.int64(bits)
    if place < end and data[place] == 2 << 3:
        bits, place = spelling.varint(data, place + 1, end)
        nanos = np.int64(bits)
    fits = place == end and -EXACT // 2**20 < seconds < EXACT // 2**20 and 0 <= nanos < 10**9
    return float(seconds * 10**6 + nanos // 1000) if fits else np.nan


@compiled(allocates=False)
def _strings(data: Array, start: int, place: int, size: Any, end: int, tag: int) -> tuple[int, int]:
    """Spell at `start` the string at `place`, and those with its tag that follow it.

    Returns where that stops, and the place after them: beyond `end` if they are broken.
    """
    stop = spelling.spell_list(data, start)
    while 0 <= size <= end - place and stop + 6 * size + 32 <= len(data):
        stop, place = spelling.append_text(data, stop, place, size), place + size
        bits, after = spelling.varint(data, place, end)
        if bits != np.uint64(tag):
            return stop, place
        bits, place = spelling.varint(data, after, end)
        size = np.int64(bits)
    return stop, end + 1


@compiled(nogil=True)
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
    messages: int,
    enum_numbers: Array,
    symbols: Array,
    edges: Array,
) -> None:
    seen, within = np.full(len(plan), -1), np.empty((_DEEPEST + 2, 3), np.int64)  # a message, its end, its next field
    for record in records:
        place, end, message = starts[record] + 1, ends[record], np.int64(0)
        if place < end and data[place - 1] == 2 and data[place] < 128 and not data[place] & 1:  # one index
            place, message = place + 1, np.int64(data[place] >> 1)
        elif place > end or data[place - 1]:
            continue
        if message >= messages:
            continue
        depth, field = 0, plan[message, _FIRST]
        while depth >= 0:
            first, last, bits, size = plan[message, _FIRST], plan[message, _LAST], np.uint64(0), np.int64(0)
            if place < end:
                tag, place = spelling.varint(data, place, end)
                tries = last - first
                while tries and (field >= last or np.uint64(plan[field, _TAG]) != tag):  # they mostly come in order
                    field, tries = field + 1 if field < last else first, tries - (field < last)
                if not tries or seen[plan[field, _ONEOF]] == record or plan[field, _TYPE] == _OTHER:
                    break
                wire, seen[plan[field, _ONEOF]] = plan[field, _TAG] & 7, record
                if wire in (_VARINT, _SIZED):
                    bits, place = spelling.varint(data, place, end)
                size = np.int64(bits) if wire == _SIZED else 8 if wire == _EIGHT_BYTES else 4 * (wire == _FOUR_BYTES)
                if not 0 <= size <= end - place:
                    break
                if wire in (_EIGHT_BYTES, _FOUR_BYTES):
                    bits = spelling.little_endian(data, place, size)
                if plan[field, _TYPE] == _MESSAGE:
                    within[depth, 0], within[depth, 1], within[depth, 2] = message, end, field + 1
                    depth, message, end, field = depth + 1, field, place + size, plan[field, _FIRST]
                    continue
                sent = True
            else:  # the next field that was not sent and has a default, or else the enclosing message
                field, sent = first, False
                while field < last and (seen[field] == record or plan[field, _DEFAULT] == _NO_DEFAULT):
                    field += 1
                if field == last:
                    depth -= 1
                    message, end, field = within[depth, 0], within[depth, 1], within[depth, 2]
                    continue
                seen[field] = record
            own, column, start = plan[field, _TYPE], plan[field, _COLUMN], used[0]
            if column == UNKNOWN or start + 6 * size + len(symbols) + 32 > len(data):
                break
            whole = spelling.zigzag(bits) if own == _ZIGZAG else np.int64(bits)
            least = 0 if own == _UNSIGNED else -(2**31)
            if (own == _UNSIGNED and whole < 0) or (plan[field, _BITS] == 32 and not least <= whole < least + 2**32):
                break
            kind, number, stop = NUMBER, np.nan, start
            if not sent and plan[field, _DEFAULT] == _NULL_DEFAULT:
                kind = NULL
            elif own <= _ZIGZAG:
                stop, number = spelling.spell_whole(data, start, whole), float(whole)
            elif own == _BOOLEAN:
                stop, number = spelling.spell_truth(data, start, whole != 0), 1.0 * (whole != 0)
            elif own == _FLOAT:
                kind, number = FLOAT, spelling.as_float(bits, size)
            elif own == _STRING:
                stop, kind = spelling.spell_text(data, start, data, place, size)
            elif own == _STRINGS:
                stop, after = _strings(data, start, place, size, end, plan[field, _TAG])
                kind, size = INTRICATE, after - place
                if after > end:
                    break
            elif own == _TIMESTAMP:
                kind, number = _MICROSECONDS, _timestamp(data, place, place + size)
                if np.isnan(number):
                    break
            else:
                value = plan[field, _FIRST]
                while value < plan[field, _LAST] and enum_numbers[value] != whole:
                    value += 1
                if value == plan[field, _LAST]:
                    break
                stop, kind = spelling.spell_text(data, start, symbols, edges[value], edges[value + 1] - edges[value])
            cells[record, column, KIND], numbers[record, column], used[0] = kind, number, stop
            if stop > start:
                cells[record, column, START], cells[record, column, STOP] = start, stop
            place, field = place + size, field + 1
        taken[record] = depth < 0
