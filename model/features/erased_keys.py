"""Gives an erased category another key, so that it no longer finds what it had taught the hashed weights.

Those weights, such as the ones for pairs of values, are shared with other categories, and so cannot be deleted. A
category that is erased again gets yet another key.
"""

import numpy as np

from ..arrays import Array, State
from ..bit_mixing import GOLDEN_RATIO, SPLITMIX_FIRST
from .vocabulary import Vocabulary


class ErasedKeys:
    def __init__(self, state: State) -> None:
        self._fingerprints = Vocabulary(state["fingerprints"]) if state else None
        self._times_erased = state.get("times", np.zeros(0, np.uint64))

    def state(self) -> State:
        if self._fingerprints is None:
            return {}
        return {"fingerprints": self._fingerprints.keys, "times": self._times_erased}

    def add(self, hashes: Array) -> None:
        """Change the keys of these distinct categories."""
        self._fingerprints = self._fingerprints or Vocabulary(np.zeros(0, np.uint64))
        places = self._fingerprints.add(hashes * GOLDEN_RATIO)
        self._times_erased = np.pad(self._times_erased, (0, self._fingerprints.size - len(self._times_erased)))
        self._times_erased[places] += np.uint64(1)

    def keys_of(self, hashes: Array) -> Array:
        """The key of each category, which is its hash unless it has been erased."""
        if self._fingerprints is None:
            return hashes
        places = self._fingerprints.find(hashes * GOLDEN_RATIO)
        return np.where(places < 0, hashes, hashes + self._times_erased[places] * SPLITMIX_FIRST)
