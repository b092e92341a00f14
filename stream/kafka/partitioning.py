"""The partition of a key, as Kafka's Java producer and kafka-python choose it: by Appleby's MurmurHash2."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

_SEED = 0x9747B28C  # Kafka's
_MULTIPLIER = 0x5BD1E995
_LOW_32_BITS = 0xFFFFFFFF
_LOW_31_BITS = 0x7FFFFFFF


def key_hashes(keys: Sequence[bytes]) -> Array:
    """A hash of each key. Its partition is that modulo the number of partitions."""
    data = np.frombuffer(b"".join(keys), np.uint8)
    sizes = np.fromiter(map(len, keys), np.int64, len(keys))
    return _hash_each(data, sizes)


@compiled()
def _hash_each(data: Array, sizes: Array) -> Array:
    """The hashes of the keys that lie end to end in `data`, without the sign bit, which Kafka drops."""
    hashes = np.empty(len(sizes), np.int64)
    start = np.int64(0)
    for key in range(len(sizes)):
        hashes[key] = _murmur2(data, start, sizes[key]) & _LOW_31_BITS
        start += sizes[key]
    return hashes


@compiled(allocates=False, forceinline=True)
def _murmur2(data: Array, start: int, size: int) -> Any:
    """The 32-bit hash of the `size` bytes at `start`. They are mixed in as little-endian words of four."""
    hashed = _SEED ^ size
    word = 0
    for index in range(size):
        word |= np.int64(data[start + index]) << (8 * (index % 4))
        if index % 4 == 3:
            word = (word * _MULTIPLIER) & _LOW_32_BITS
            word = (word ^ (word >> 24)) * _MULTIPLIER
            hashed = ((hashed * _MULTIPLIER) ^ word) & _LOW_32_BITS
            word = 0
    if size % 4:  # the last word is not full
        hashed = ((hashed ^ word) * _MULTIPLIER) & _LOW_32_BITS
    hashed = ((hashed ^ (hashed >> 13)) * _MULTIPLIER) & _LOW_32_BITS
    return hashed ^ (hashed >> 15)
