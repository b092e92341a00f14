"""Numbers as Avro, Protobuf and Kafka's record batches encode them, for compiled loops over arrays of bytes.

A varint has seven bits in each byte, the lowest first, and the top bit of a byte says that another follows. A signed
number is zigzag-encoded first: 0, -1, 1, -2 become 0, 1, 2, 3. See https://protobuf.dev/programming-guides/encoding/.
"""

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

MAX_VARINT_BYTES = 10  # for 64 bits; the last byte then holds only one


@compiled(allocates=False)
def varint(data: Array, place: int, end: int) -> tuple[np.uint64, int]:
    """Read the varint at `place`. Returns its bits and the place after it, which is beyond `end` if it is broken."""
    bits = np.uint64(0)
    for index in range(min(MAX_VARINT_BYTES, end - place)):
        byte = data[place + index]
        bits |= np.uint64(byte & 0x7F) << np.uint64(7 * index)
        if byte < 0x80 and (index < MAX_VARINT_BYTES - 1 or byte < 2):
            return bits, place + index + 1
    return bits, end + 1


@compiled(allocates=False)
def zigzag(bits: np.uint64) -> np.int64:
    """The signed number that these zigzag-encoded bits stand for."""
    return np.int64(bits >> np.uint64(1)) ^ -np.int64(bits & np.uint64(1))


@compiled(allocates=False)
def signed_varint(data: Array, place: int, end: int) -> tuple[np.int64, int]:
    """Read a zigzag varint. Returns the number and the place after it, which is beyond `end` if it is broken."""
    bits, place = varint(data, place, end)
    return zigzag(bits), place


@compiled(allocates=False)
def _zigzag_bits(number: int) -> np.uint64:
    return np.uint64((number << 1) ^ (number >> 63))


@compiled(allocates=False)
def write_signed_varint(data: Array, place: int, number: int) -> int:
    """Write `number` as a zigzag varint at `place`. Returns the place after it."""
    bits = _zigzag_bits(number)
    while bits >= np.uint64(0x80):
        data[place] = bits | np.uint64(0x80)
        bits >>= np.uint64(7)
        place += 1
    data[place] = bits
    return place + 1


@compiled(allocates=False)
def signed_varint_size(number: int) -> int:
    """How many bytes `number` takes as a zigzag varint."""
    bits = _zigzag_bits(number)
    size = 1
    while bits >= np.uint64(0x80):
        bits >>= np.uint64(7)
        size += 1
    return size


@compiled(allocates=False)
def little_endian(data: Array, place: int, size: int) -> np.uint64:
    """The `size` bytes at `place` as one number, the lowest byte first."""
    bits = np.uint64(0)
    for index in range(size):
        bits |= np.uint64(data[place + index]) << np.uint64(8 * index)
    return bits


@compiled(allocates=False)
def as_float(bits: np.uint64, size: int) -> float:
    """The double that has these bits if `size` is 8 bytes, and else the single-precision float."""
    if size == 8:
        return np.uint64(bits).view(np.float64)
    return np.float64(np.uint32(bits).view(np.float32))
