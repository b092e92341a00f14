"""Compiled loops that write values as JSON into an array of bytes, so that binary formats are read as JSON is.

Each writes at `end` in `data`, and returns the new end. None checks a bound: the caller asks `has_room` first.
"""

import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from ..byte_column import Texts
from .cells import INTRICATE, TEXT

QUOTE = ord('"')
BACKSLASH = ord("\\")
COMMA = ord(",")
MINUS = ord("-")
ZERO = ord("0")
OPEN_LIST = ord("[")
CLOSE_LIST = ord("]")
SPACE = ord(" ")  # the bytes below it are control characters
TILDE = ord("~")  # the last printable byte of ASCII

ESCAPE_BYTES = 6  # as in \u001f: the most that one byte of a text can become
_SPARE_BYTES = 32  # enough for a 64-bit number, or for the quotes and brackets around a text
_ESCAPE_START = np.frombuffer(b"\\u00", np.uint8)
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_TRUE = np.frombuffer(b"true", np.uint8)
_FALSE = np.frombuffer(b"false", np.uint8)


@compiled(allocates=False)
def has_room(data: Array, end: int, size: int) -> bool:
    """Whether any value that takes `size` bytes in its record can be spelt at `end`."""
    return end + ESCAPE_BYTES * size + _SPARE_BYTES <= len(data)


@compiled(allocates=False)
def spell_whole(data: Array, end: int, number: int) -> int:
    """Write a whole number in decimal digits."""
    magnitude = np.uint64(number)
    if number < 0:
        magnitude = np.uint64(-(number + 1)) + np.uint64(1)  # the least int64 has no negative
        data[end] = MINUS
        end += 1
    ten = np.uint64(10)
    digits = 1
    rest = magnitude
    while rest >= ten:
        rest //= ten
        digits += 1
    end += digits
    for digit in range(digits):  # from the last
        data[end - 1 - digit] = np.uint64(ZERO) + magnitude % ten
        magnitude //= ten
    return end


@compiled(allocates=False)
def spell_truth(data: Array, end: int, truth: bool) -> int:
    word = _TRUE if truth else _FALSE
    for index in range(len(word)):
        data[end + index] = word[index]
    return end + len(word)


@compiled(allocates=False)
def spell_text(data: Array, end: int, source: Array, start: int, size: int) -> tuple[int, int]:
    """Write the `size` bytes at `start` in `source` as a JSON string. Returns the new end, and the cell's kind."""
    kind = TEXT
    data[end] = QUOTE
    end += 1
    for place in range(start, start + size):
        byte = source[place]
        if byte < SPACE or byte in (QUOTE, BACKSLASH):
            for index in range(len(_ESCAPE_START)):
                data[end + index] = _ESCAPE_START[index]
            data[end + 4] = _HEX_DIGITS[byte >> 4]
            data[end + 5] = _HEX_DIGITS[byte & 0xF]
            end += ESCAPE_BYTES
        else:
            data[end] = byte
            end += 1
            if byte > TILDE:  # it may be invalid UTF-8
                kind = INTRICATE
    data[end] = QUOTE
    return end + 1, kind


@compiled(allocates=False, forceinline=True)
def spell_symbol(data: Array, end: int, symbols: Texts, index: int) -> tuple[int, int]:
    """Write one of the enums' symbols as a JSON string. Returns the new end, and the cell's kind."""
    start = symbols.edges[index]
    return spell_text(data, end, symbols.data, start, symbols.edges[index + 1] - start)


@compiled(allocates=False)
def spell_empty_list(data: Array, end: int) -> int:
    data[end] = OPEN_LIST
    data[end + 1] = CLOSE_LIST
    return end + 2


@compiled(allocates=False)
def append_text(data: Array, end: int, start: int, size: int) -> int:
    """Add the `size` bytes at `start` as a string to the JSON list that ends at `end`."""
    if data[end - 2] == OPEN_LIST:  # it is empty, so the string takes the closing bracket's place
        end -= 1
    else:
        data[end - 1] = COMMA
    end, _ = spell_text(data, end, data, start, size)
    data[end] = CLOSE_LIST
    return end + 1
