"""A short cut for Avro schemas that hold only records, enums and plain values, each of which may be optional.

fastavro spends over a microsecond on each field. This copies the fields into MessagePack, which msgspec reads.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from .codec import Fields

_WHOLE, _DOUBLE, _FLOAT, _STRING, _BOOLEAN, _ENUM, _RECORD = range(7)
_PLAIN = {"int": _WHOLE, "long": _WHOLE, "double": _DOUBLE, "float": _FLOAT, "string": _STRING, "boolean": _BOOLEAN}
# A step reads one field: its kind, its union's branch for null or -1, the step after it and all within it, and which
# texts are its name and, for an enum, its symbols.
_KIND, _NULL, _NEXT, _NAME, _SYMBOLS = range(5)
_MOST_STEPS = 20_000
_pack, _unpack = msgspec.msgpack.encode, msgspec.msgpack.Decoder().decode


class _NotPlainError(Exception):
    pass


def plain_reader(schema: Any, named: dict[str, Any]) -> Callable[[bytes], Fields | None] | None:
    """None for another schema, which must not be recursive. The reader gives None for bytes that do not fit."""
    steps: list[list[int]] = []
    texts: list[bytes] = []

    def add(part: Any, name: bytes) -> None:
        null = -1
        if isinstance(part, list) and len(part) == 2 and "null" in part:
            part = part[1 - (null := part.index("null"))]
        part = named.get(part, {"type": part}) if isinstance(part, str) else part
        if not isinstance(part, dict) or len(steps) > _MOST_STEPS:
            raise _NotPlainError
        if not part.get("logicalType", "record").endswith("record"):
            raise _NotPlainError
        if (kind := (_PLAIN | {"enum": _ENUM, "record": _RECORD}).get(str(part["type"]))) is None:
            raise _NotPlainError
        steps.append(step := [kind, null, 0, len(texts), len(part.get("symbols", ()))])
        texts.extend((name, *map(_pack, part.get("symbols", ()))))
        if kind == _RECORD:
            texts.append(b"\xdf" + len(part["fields"]).to_bytes(4))
            for field in part["fields"]:
                add(field["type"], _pack(field["name"]))
        step[_NEXT] = len(steps)

    try:
        add(schema, b"")
    except _NotPlainError:
        return None
    if steps[0][_KIND] != _RECORD or steps[0][_NULL] >= 0:
        return None
    plan, edges = np.array(steps), np.cumsum([0, *map(len, texts)])
    constants, spare = np.frombuffer(b"".join(texts), np.uint8), int(edges[-1]) + 9 * len(steps)

    def read(data: bytes) -> Fields | None:
        packed = np.empty(len(data) + spare, np.uint8)
        try:
            return _unpack(packed[: _repack(np.frombuffer(data, np.uint8), plan, edges, constants, packed)].data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    read(b"")  # it compiles now, beside the event loop
    return read


@compiled(inline="always")
def _whole(data: Array, place: int) -> tuple[int, int]:
    """Also the place after it, which is beyond the data if it does not end."""
    bits = np.uint64(0)
    for index in range(min(10, len(data) - place)):
        bits |= np.uint64(data[place + index] & 0x7F) << np.uint64(7 * index)
        if data[place + index] < 0x80:
            return int(np.int64(bits >> np.uint64(1)) ^ -np.int64(bits & np.uint64(1))), place + index + 1
    return 0, len(data) + 1


@compiled()
def _repack(data: Array, plan: Array, edges: Array, constants: Array, packed: Array) -> int:
    """The length of the result, or 0."""
    place = length = step = 0
    while step < len(plan):
        kind, text, branch, number = plan[step, _KIND], plan[step, _NAME], -2, 0
        for index in range(edges[text], edges[text + 1]):
            packed[length], length = constants[index], length + 1
        if plan[step, _NULL] >= 0:
            branch, place = _whole(data, place)
            if not 0 <= branch <= 1:
                return 0
        if branch == plan[step, _NULL]:
            packed[length], length, step = 0xC0, length + 1, plan[step, _NEXT]
            continue
        if kind in (_WHOLE, _STRING, _ENUM):
            number, place = _whole(data, place)
        size = number if kind == _STRING else 8 if kind == _DOUBLE else 4 if kind == _FLOAT else int(kind == _BOOLEAN)
        if not 0 <= size <= len(data) - place or (kind == _ENUM and not 0 <= number < plan[step, _SYMBOLS]):
            return 0
        if kind in (_ENUM, _RECORD):
            for index in range(edges[text + 1 + number], edges[text + 2 + number]):
                packed[length], length = constants[index], length + 1
        else:
            tag = (0xD3, 0xCB, 0xCA, 0xDB, 0xC2)[kind] + (kind == _BOOLEAN and data[place] != 0)
            packed[length], length = tag, length + 1
            for shift in range(56 if kind == _WHOLE else 24 if kind == _STRING else -1, -1, -8):
                packed[length], length = (number >> shift) & 0xFF, length + 1
            for index in range(size * (kind != _BOOLEAN)):  # Avro's numbers have their lowest byte first
                packed[length], length = data[place + (index if kind == _STRING else size - 1 - index)], length + 1
        place, step = place + size, step + 1
    return length if place == len(data) else 0
