"""What the filters use to hash 64-bit keys to rows. Saved weights are found by these hashes, so none may change."""

import numpy as np

from .compiled import compiled

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over it: Fibonacci hashing (Knuth), whose high bits mix best
# The two multipliers of SplitMix64's finaliser.
SPLITMIX_FIRST = np.uint64(0xBF58476D1CE4E5B9)
SPLITMIX_SECOND = np.uint64(0x94D049BB133111EB)


@compiled(inline="always")
def bucket_of(hashed: np.uint64, buckets: int) -> np.uint64:
    """A number below `buckets`, from the hash's high 32 bits. It takes no division (Lemire, 2019)."""
    high_bits = hashed >> np.uint64(32)
    return (high_bits * np.uint64(buckets)) >> np.uint64(32)
