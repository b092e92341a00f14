"""Compiled loops that each read one JSON value at a place in an array of bytes, for the scan in `json_scan.py`.

A value's kind is its type, such as TEXT, and ABSENT if it is broken or unusual. No loop needs a bound: a zero byte
follows each record, JSON allows it nowhere, and the array ends with padding for those that read eight bytes at once.
"""

from typing import Any

import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from .cells import ABSENT, INTRICATE, NULL, NUMBER, TEXT
from .spelling import BACKSLASH, CLOSE_LIST, MINUS, OPEN_LIST, QUOTE, SPACE, TILDE, ZERO

OPEN_OBJECT = ord("{")
CLOSE_OBJECT = ord("}")
DOT = ord(".")
_NINE = ord("9")
_PLUS = ord("+")
_SMALL_E = ord("e")
_CAPITAL_E = ord("E")
_WHITESPACE_BITS = sum(1 << byte for byte in b" \t\r\n")
_NULL_WORD = int.from_bytes(b"null", "little")
_TRUE_WORD = int.from_bytes(b"true", "little")
_FALS_WORD = int.from_bytes(b"fals", "little")

# A number beyond one of these is left to a full parser.
_MAX_DIGITS = 18  # so many always fit an int64
_MAX_EXPONENT_DIGITS = 3  # a double needs no more
_MAX_WHOLE_DIGITS = 30  # before the point, so that it is within `LARGEST_NUMBER` of model/data/values.py
_MAX_POWER = 63  # of ten; it trades the table's size against how often a tiny number takes the slow way
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MAX_POWER + 1)])


@compiled(allocates=False)
def byte_at(data: Array, place: int) -> Any:
    return np.int64(data[np.uint64(place)])  # an unsigned index needs no check for its sign


@compiled(allocates=False)
def eight_bytes_at(data: Array, place: int) -> Any:
    """The eight bytes from `place` as one number, the first of them lowest."""
    word = 0
    for index in range(8):  # the compiler makes one load of it
        word |= byte_at(data, place + index) << (8 * index)
    return word


@compiled(allocates=False)
def after_whitespace(data: Array, place: int) -> int:
    """The first place from `place` on that has no whitespace."""
    while byte_at(data, place) <= SPACE and (_WHITESPACE_BITS >> byte_at(data, place)) & 1:
        place += 1
    return place


@compiled(allocates=False, forceinline=True)
def read_value(data: Array, start: int, allows_list: bool) -> tuple[int, int, float]:
    """Read any value but an object. Returns its kind, the place after it, and its number if it is one."""
    byte = byte_at(data, start)
    if byte == QUOTE:
        kind, stop = _read_text(data, start)
        return kind, stop, np.nan
    if byte <= _NINE:
        return _read_number(data, start)
    if byte == OPEN_LIST and allows_list:
        kind, stop = _read_list(data, start)
        return kind, stop, np.nan
    return _read_literal(data, start)


@compiled(allocates=False)
def _read_text(data: Array, place: int) -> tuple[int, int]:
    """Read a string from its opening quote. Returns its kind and the place after it."""
    kind = TEXT
    while True:
        place += 1
        byte = byte_at(data, place)
        if byte == QUOTE:
            return kind, place + 1
        if byte < SPACE:
            return ABSENT, place + 1
        if byte == BACKSLASH or byte > TILDE:
            kind = INTRICATE
            if byte == BACKSLASH and byte_at(data, place + 1) >= SPACE:  # never skip the zero that ends the record
                place += 1


@compiled(allocates=False)
def _read_list(data: Array, place: int) -> tuple[int, int]:
    """Find the end of a list without nested lists or objects. Returns its kind and the place after it."""
    place += 1
    while byte_at(data, place) != CLOSE_LIST:
        byte = byte_at(data, place)
        if byte in (0, OPEN_OBJECT, OPEN_LIST):
            return ABSENT, place
        if byte == QUOTE:
            kind, place = _read_text(data, place)
            if kind == ABSENT:
                return ABSENT, place
        else:
            place += 1
    return INTRICATE, place + 1


@compiled(allocates=False)
def _append_digits(data: Array, place: int, number: int) -> tuple[int, int]:
    """Append the digits at `place` to `number`, which may overflow. Returns the place after them, and the result."""
    while ZERO <= byte_at(data, place) <= _NINE:
        number = number * 10 + (byte_at(data, place) - ZERO)
        place += 1
    return place, number


@compiled(allocates=False, error_model="numpy")
def _read_number(data: Array, place: int) -> tuple[int, int, float]:
    """Read a number as `mantissa * 10**exponent`. Returns its kind, the place after it, and its value."""
    negative = byte_at(data, place) == MINUS
    first = place + 1 if negative else place
    place, mantissa = _append_digits(data, first, np.int64(0))
    digits = place - first
    begins_with_zero = byte_at(data, first) == ZERO
    if digits == 0 or (digits > 1 and begins_with_zero):
        return ABSENT, place, 0.0

    exponent = 0
    if byte_at(data, place) == DOT:
        first = place + 1
        place, mantissa = _append_digits(data, first, mantissa)
        decimals = place - first
        if decimals == 0:
            return ABSENT, place, 0.0
        exponent = -decimals
        if begins_with_zero:
            digits = decimals
            while digits > _MAX_DIGITS and byte_at(data, first) == ZERO:  # leading zeros take no room in the mantissa
                digits -= 1
                first += 1
        else:
            digits += decimals

    if byte_at(data, place) == _SMALL_E or byte_at(data, place) == _CAPITAL_E:
        sign = byte_at(data, place + 1)
        first = place + 2 if sign in (MINUS, _PLUS) else place + 1
        place, power = _append_digits(data, first, np.int64(0))
        if not 0 < place - first <= _MAX_EXPONENT_DIGITS:
            return ABSENT, place, 0.0
        exponent += -power if sign == MINUS else power

    if digits > _MAX_DIGITS or digits + exponent > _MAX_WHOLE_DIGITS or abs(exponent) > _MAX_POWER:
        return INTRICATE, place, 0.0
    value = mantissa / _POWERS_OF_TEN[-exponent] if exponent < 0 else mantissa * _POWERS_OF_TEN[exponent]
    return NUMBER, place, -value if negative else value


@compiled(allocates=False)
def _read_literal(data: Array, place: int) -> tuple[int, int, float]:
    """Read `null`, `true` or `false`. Returns its kind, the place after it, and its number."""
    first_four = eight_bytes_at(data, place) & 0xFFFFFFFF
    if first_four == _NULL_WORD:
        return NULL, place + 4, np.nan
    if first_four == _TRUE_WORD:
        return NUMBER, place + 4, 1.0
    if first_four == _FALS_WORD and byte_at(data, place + 4) == _SMALL_E:
        return NUMBER, place + 5, 0.0
    return ABSENT, place, 0.0
