"""The partition of a key, as Kafka's Java producer and kafka-python choose it."""

from collections.abc import Sequence

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

_SEED, _MULTIPLIER, _BITS = 0x9747B28C, 0x5BD1E995, 0xFFFFFFFF


def key_hashes(keys: Sequence[bytes]) -> Array:
    """The partition is this modulo their count."""
    return _murmur2(np.frombuffer(b"".join(keys), np.uint8), np.fromiter(map(len, keys), np.int64, len(keys)))


@compiled()
def _murmur2(data: Array, sizes: Array) -> Array:
    hashes, start = np.empty(len(sizes), np.int64), 0
    for key in range(len(sizes)):
        hashed, word = _SEED ^ sizes[key], 0
        for place in range(sizes[key]):
            word |= np.int64(data[start + place]) << 8 * (place % 4)
            if place % 4 == 3:
                word = word * _MULTIPLIER & _BITS
                hashed, word = (hashed * _MULTIPLIER ^ (word ^ word >> 24) * _MULTIPLIER) & _BITS, 0
        if sizes[key] % 4:
            hashed = (hashed ^ word) * _MULTIPLIER & _BITS
        hashed = (hashed ^ hashed >> 13) * _MULTIPLIER & _BITS
        hashes[key], start = (hashed ^ hashed >> 15) & _BITS >> 1, start + sizes[key]
    return hashes
