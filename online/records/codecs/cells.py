"""What a compiled scan finds in a batch of records, in any format: a cell for each record and each known field.

A cell is a kind and the place of its value, spelt as JSON. A scan gives up on any record that is not plainly right, and
the codec's own reader then gives its fields or the reason.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from .logical_types import TIMES

# What a cell holds. Only a full parser can tell whether an INTRICATE one is valid: it has an escape, a byte beyond
# ASCII, a list or an extreme number. Those below ABSENT have only their number, and no spelling.
FLOAT, ABSENT, NULL, NUMBER, TEXT, INTRICATE = range(-1, 5)
TIME_KINDS = {name: FLOAT - 1 - place for place, name in enumerate(TIMES)}
VALUE_OF: dict[int, Callable[[float], Any]] = {
    FLOAT: float,
    **{kind: lambda count, name=name: TIMES[name](int(count)) for name, kind in TIME_KINDS.items()},
}
KIND, START, STOP = range(3)
UNKNOWN = -1  # as a field's column
EXACT = 2**53  # a larger count is not exact as a float
_QUOTE, _BACKSLASH, _MINUS, _ZERO, _COMMA, _OPEN_LIST, _CLOSE_LIST = b'"\\-0,[]'
_ESCAPE, _HEX = np.frombuffer(b"\\u00", np.uint8), np.frombuffer(b"0123456789abcdef", np.uint8)
_TRUTHS = np.frombuffer(b"falsetrue", np.uint8)


class Wanted(NamedTuple):
    """The fields that have a column among the cells."""

    columns: dict[str, int]  # by their dotted names
    whole: Array  # bool [columns]: an object there is a value, and is not spread out
    takes_list: Array  # bool [columns]
    depths: Array  # [columns]: within how many objects it must be
    must_be_sent: frozenset[str]  # names for which Protobuf's default is no value
    renamed: dict[int, list[int]]  # a column that no name fills, and those of its names, the present one first


class Cells(NamedTuple):
    data: Array  # the records, each with a zero after it, and then room for the spellings of binary values
    used: Array  # [1]: how much of `data` is
    starts: Array  # of each record, after its schema's id
    ends: Array
    cells: Array  # int32 [n, columns, 3]
    numbers: Array  # [n, columns]
    taken: Array  # bool [n]


Scan = Callable[[Cells, Array], None]  # fills in the cells of these records, and marks those that it has `taken`
Scanner = Callable[[Wanted], Scan]


@compiled(allocates=False)
def varint(data: Array, place: int, end: int) -> tuple[np.uint64, int]:
    """Also the place after it, which is beyond `end` if it does not end."""
    bits = np.uint64(0)
    for index in range(min(10, end - place)):
        byte = data[place + index]
        bits |= np.uint64(byte & 0x7F) << np.uint64(7 * index)
        if byte < 0x80 and (index < 9 or byte < 2):
            return bits, place + index + 1
    return bits, end + 1


@compiled(allocates=False)
def zigzag(bits: np.uint64) -> np.int64:
    return np.int64(bits >> np.uint64(1)) ^ -np.int64(bits & np.uint64(1))


@compiled(allocates=False)
def little_endian(data: Array, place: int, size: int) -> np.uint64:
    bits = np.uint64(0)
    for index in range(size):
        bits |= np.uint64(data[place + index]) << np.uint64(8 * index)
    return bits


@compiled(allocates=False)
def as_float(bits: np.uint64, size: int) -> float:
    return np.uint64(bits).view(np.float64) if size == 8 else np.float64(np.uint32(bits).view(np.float32))


@compiled(allocates=False)
def spell_whole(data: Array, end: int, number: int) -> int:
    """Each of these writes JSON at `end`, and returns the new end."""
    size, digits = np.uint64(-(number + 1)) + np.uint64(1) if number < 0 else np.uint64(number), 1
    data[end], ten, left = _MINUS, np.uint64(10), size
    while left >= ten:
        left, digits = left // ten, digits + 1
    end += (number < 0) + digits
    for digit in range(digits):
        data[end - 1 - digit], size = np.uint64(_ZERO) + size % ten, size // ten
    return end


@compiled(allocates=False)
def spell_truth(data: Array, end: int, truth: bool) -> int:
    for index in range(5 - truth):
        data[end + index] = _TRUTHS[5 * truth + index]
    return end + 5 - truth


@compiled(allocates=False)
def spell_text(data: Array, end: int, source: Array, start: int, size: int) -> tuple[int, int]:
    """Also its kind. It needs room for six times its size."""
    data[end], kind, end = _QUOTE, TEXT, end + 1
    for place in range(start, start + size):
        byte = source[place]
        if byte < 32 or byte in (_QUOTE, _BACKSLASH):
            for index in range(4):
                data[end + index] = _ESCAPE[index]
            data[end + 4], data[end + 5], end = _HEX[byte >> 4], _HEX[byte & 15], end + 6
        else:
            data[end], end, kind = byte, end + 1, INTRICATE if byte > 126 else kind
    data[end] = _QUOTE
    return end + 1, kind


@compiled(allocates=False)
def spell_list(data: Array, end: int) -> int:
    """An empty one."""
    data[end], data[end + 1] = _OPEN_LIST, _CLOSE_LIST
    return end + 2


@compiled(allocates=False)
def append_text(data: Array, end: int, start: int, size: int) -> int:
    """Add the text at `start` to the list that ends at `end`."""
    data[end - 1] = _COMMA
    end, _ = spell_text(data, end - (data[end - 2] == _OPEN_LIST), data, start, size)
    data[end] = _CLOSE_LIST
    return end + 1


def laid_out(texts: list[str]) -> tuple[Array, Array]:
    """Their bytes, and where each begins and ends."""
    encoded = [text.encode() for text in texts]
    return np.frombuffer(bytearray(b"".join(encoded) + b"\0"), np.uint8), np.cumsum([0, *map(len, encoded)])


def compile_now(scanner: Scanner) -> None:
    """Rather than while an event waits."""
    none, marks = np.zeros(0, np.int64), np.zeros(0, bool)
    empty = Cells(np.zeros(0, np.uint8), none, none, none, np.zeros((0, 0, 3), np.int32), np.zeros((0, 0)), marks)
    scanner(Wanted({}, marks, marks, none, frozenset(), {}))(empty, none)
