"""Compiled loops that find the values in many JSON objects. They give up on any record that is not plainly right.

A zero byte follows each record. JSON allows it nowhere, so it ends every loop.
"""

from typing import Any

import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from .cells import ABSENT, INTRICATE, KIND, NULL, NUMBER, START, STOP, TEXT, UNKNOWN, Cells, Scan, Wanted
from .renamed import with_renamed

_DEEPEST, _REMEMBERED = 8, 256
_SPACES = sum(1 << byte for byte in b" \t\r\n")
_FIRST_HASH, _HASH_STEP = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)  # FNV-1a
_POWERS = np.array([float(10**exponent) for exponent in range(64)])
_QUOTE, _BACKSLASH, _COMMA, _COLON, _DOT, _MINUS, _PLUS, _ZERO = b'"\\,:.-+0'
_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _SMALL_E, _CAPITAL_E = b"{}[]eE"
_NULL, _TRUE, _FALS = (int.from_bytes(word, "little") for word in (b"null", b"true", b"fals"))


def scan_of(wanted: Wanted) -> Scan:
    size = 4 << len(wanted.columns).bit_length()
    hashes, columns = np.zeros(size, np.uint64), np.full(size, UNKNOWN)
    for name, column in wanted.columns.items():
        if not any("\ud800" <= character <= "\udfff" for character in name):
            slot = (hashed := _name_hash(name.encode())) % size
            while columns[slot] != UNKNOWN:
                slot = (slot + 1) % size
            hashes[slot], columns[slot] = hashed, column
    rules = wanted.whole, wanted.takes_list, wanted.depths

    def scan(found: Cells, records: Array) -> None:
        _scan(found.data, *found[2:], records, hashes, columns, *rules)

    return with_renamed(scan, wanted, {})


def _name_hash(name: bytes) -> int:
    hashed = int(_FIRST_HASH)
    for byte in name:
        hashed = (hashed ^ byte) * int(_HASH_STEP) % 2**64
    return hashed


@compiled(allocates=False)
def _byte(data: Array, place: int) -> Any:
    return np.int64(data[np.uint64(place)])  # an unsigned index needs no check for its sign


@compiled(allocates=False)
def _after_spaces(data: Array, place: int) -> int:
    while _byte(data, place) <= 32 and _SPACES >> _byte(data, place) & 1:
        place += 1
    return place


@compiled(allocates=False)
def _text(data: Array, place: int) -> tuple[int, int]:
    """From its opening quote to its kind and its end. The kind is ABSENT if it is broken."""
    kind = TEXT
    while True:
        place += 1
        byte = _byte(data, place)
        if byte == _QUOTE or byte < 32:
            return kind if byte == _QUOTE else ABSENT, place + 1
        if byte == _BACKSLASH or byte > 126:
            kind = INTRICATE
            place += byte == _BACKSLASH and _byte(data, place + 1) >= 32


@compiled(allocates=False)
def _list(data: Array, place: int) -> tuple[int, int]:
    place += 1
    while _byte(data, place) != _CLOSE_LIST:
        byte = _byte(data, place)
        kind, place = _text(data, place) if byte == _QUOTE else (TEXT, place + 1)
        if kind == ABSENT or byte in (0, _OPEN, _OPEN_LIST):
            return ABSENT, place
    return INTRICATE, place + 1


@compiled(allocates=False)
def _digits(data: Array, place: int, value: int) -> tuple[int, int]:
    while _ZERO <= _byte(data, place) <= _ZERO + 9:
        value, place = value * 10 + (_byte(data, place) - _ZERO), place + 1
    return place, value


@compiled(allocates=False)
def _name(data: Array, place: int, hashed: np.uint64) -> tuple[int, np.uint64]:
    """From its opening quote to the first byte that is no plain part of it."""
    while True:
        place += 1
        byte = _byte(data, place)
        if byte < 32 or byte in (_QUOTE, _BACKSLASH):
            return place, hashed
        hashed = (hashed ^ np.uint64(byte)) * _HASH_STEP


@compiled(allocates=False)
def _eight(data: Array, place: int) -> Any:
    word = 0
    for shift in range(8):  # the compiler makes one load of it
        word |= _byte(data, place + shift) << 8 * shift
    return word


@compiled(allocates=False)
def _same(data: Array, place: int, other: int, size: int) -> bool:
    while size > 8 and _eight(data, place) == _eight(data, other):
        place, other, size = place + 8, other + 8, size - 8
    differences = _eight(data, place) ^ _eight(data, other)
    return 0 < size <= 8 and differences << (64 - 8 * size) == 0  # the shift drops the bytes beyond `size`


@compiled(allocates=False, error_model="numpy")
def _number(data: Array, place: int) -> tuple[int, int, float]:
    negative = _byte(data, place) == _MINUS
    first = place + negative
    place, whole = _digits(data, first, np.int64(0))
    count, exponent = place - first, 0
    if count == 0 or (count > 1 and _byte(data, first) == _ZERO):
        return ABSENT, place, 0.0
    if _byte(data, place) == _DOT:
        first, count = place + 1, count if whole else 0
        place, whole = _digits(data, first, whole)
        if place == first:
            return ABSENT, place, 0.0
        count, exponent = count + place - first, first - place
        while count > 18 and count <= -exponent and _byte(data, first) == _ZERO:
            count, first = count - 1, first + 1
    if _byte(data, place) == _SMALL_E or _byte(data, place) == _CAPITAL_E:
        sign = _byte(data, place + 1)
        first = place + 1 + (sign in (_MINUS, _PLUS))
        place, power = _digits(data, first, np.int64(0))
        if place == first or place > first + 3:
            return ABSENT, place, 0.0
        exponent += -power if sign == _MINUS else power
    if count > 18 or count + exponent > 30 or abs(exponent) >= len(_POWERS):
        return INTRICATE, place, 0.0
    value = whole / _POWERS[-exponent] if exponent < 0 else whole * _POWERS[exponent]
    return NUMBER, place, -value if negative else value


@compiled(allocates=False)
def _word(data: Array, place: int) -> tuple[int, int, float]:
    word = _eight(data, place) & 0xFFFFFFFF
    if word == _NULL:
        return NULL, place + 4, np.nan
    if word == _TRUE:
        return NUMBER, place + 4, 1.0
    return NUMBER if word == _FALS and _byte(data, place + 4) == _SMALL_E else ABSENT, place + 5, 0.0


@compiled(nogil=True)
def _scan(
    data: Array,
    starts: Array,
    ends: Array,
    cells: Array,
    numbers: Array,
    taken: Array,
    records: Array,
    hashes: Array,
    columns: Array,
    whole: Array,
    takes_list: Array,
    depths: Array,
) -> None:
    """`hashes` and `columns` are a hash table from a dotted name to its column."""
    prefixes, mask = np.empty(_DEEPEST + 1, np.uint64), np.uint64(len(hashes) - 1)
    prefixes[0] = _FIRST_HASH
    # A record mostly has the names of the one before, in their order. Comparing is quicker than hashing them anew.
    spans, known = np.zeros((_REMEMBERED, 2), np.int64), np.zeros((_REMEMBERED, 2), np.uint64)
    for record in records:
        place = _after_spaces(data, starts[record])
        depth, found, key, byte = 0, 0, 0, _COMMA if _byte(data, place) == _OPEN else 0
        while byte == _COMMA:
            place = _after_spaces(data, place + 1)
            if _byte(data, place) != _QUOTE:
                break
            key = (key + 1) & (_REMEMBERED - 1)
            if not (known[key, 0] == prefixes[depth] and _same(data, place, spans[key, 0], spans[key, 1])):
                stop, hashed = _name(data, place, prefixes[depth])
                if _byte(data, stop) != _QUOTE:
                    break
                spans[key, 0], spans[key, 1] = place, stop + 1 - place
                known[key, 0], known[key, 1] = prefixes[depth], hashed
            place, hashed = _after_spaces(data, place + spans[key, 1]), known[key, 1]
            if _byte(data, place) != _COLON:
                break
            slot, start = hashed & mask, _after_spaces(data, place + 1)
            while columns[slot] >= 0 and hashes[slot] != hashed:
                slot = (slot + np.uint64(1)) & mask
            column, byte, value = columns[slot], _byte(data, start), np.nan
            if byte == _OPEN and (column < 0 or not whole[column]) and depth < _DEEPEST:
                depth, place, byte = depth + 1, start, _COMMA
                prefixes[depth] = (hashed ^ np.uint64(_DOT)) * _HASH_STEP
                continue
            if column < 0 or cells[record, column, KIND] != ABSENT or depth < depths[column]:
                break
            if byte == _QUOTE:
                kind, place = _text(data, start)
            elif byte <= _ZERO + 9:
                kind, place, value = _number(data, start)
            elif byte == _OPEN_LIST and takes_list[column]:
                kind, place = _list(data, start)
            else:
                kind, place, value = _word(data, start)
            if kind == ABSENT:
                break
            cells[record, column, KIND], cells[record, column, START], cells[record, column, STOP] = kind, start, place
            numbers[record, column], found = value, found + (kind != NULL)
            place = _after_spaces(data, place)
            while _byte(data, place) == _CLOSE and depth >= 0:
                depth, place = depth - 1, _after_spaces(data, place + 1)
            byte = _byte(data, place)
            if depth < 0:
                taken[record] = place == ends[record] and found > 0
                break


@compiled(allocates=False)
def _hash(data: Array, start: int, stop: int, seed: int) -> np.uint64:
    hashed = (_FIRST_HASH + np.uint64(seed)) * _HASH_STEP * _HASH_STEP
    for place in range(start, stop):
        hashed = (hashed ^ np.uint64(_byte(data, place))) * _HASH_STEP
    return hashed ^ hashed >> np.uint64(32)


@compiled(allocates=False, nogil=True)
def fingerprint(data: Array, cells: Array, columns: Array, found: Array) -> None:
    """Fill in `found` [columns, n] with a hash of each cell's column and bytes."""
    for record in range(len(cells)):
        for place in range(len(columns)):
            column = columns[place]
            found[place, record] = _hash(data, cells[record, column, START], cells[record, column, STOP], column)


@compiled(nogil=True)
def distinct(data: Array, cells: Array, least_kinds: Array, codes: Array, counts: Array, text: Array) -> int:
    """For each column that has a cell of at least its `least_kinds`, write its distinct values to `text`, each with a
    comma after it, and set its `counts` and its `codes` [columns, n]. Returns the length of the text."""
    size, end = 4, 0
    while size < 2 * len(cells):
        size *= 2
    known, numbered, mask = np.empty(size, np.uint64), np.empty(size, np.int64), np.uint64(size - 1)
    for column in range(cells.shape[1]):
        wanted = False
        if least_kinds[column] <= INTRICATE:
            for record in range(len(cells)):
                wanted |= max(cells[record, column, KIND], ABSENT) >= least_kinds[column]
        if not wanted:
            continue
        numbered.fill(-1)
        for record in range(len(cells)):
            start, stop = cells[record, column, START], cells[record, column, STOP]
            hashed = _hash(data, start, stop, column)
            slot = hashed & mask
            while numbered[slot] >= 0 and known[slot] != hashed:
                slot = (slot + np.uint64(1)) & mask
            if numbered[slot] < 0:
                known[slot], numbered[slot] = hashed, counts[column]
                counts[column] += 1
                for place in range(stop - start or 4):
                    text[end + place] = _byte(data, start + place) if stop else _NULL >> 8 * place & 255
                end += (stop - start or 4) + 1
                text[end - 1] = _COMMA
            codes[column, record] = numbered[slot]
    return end
