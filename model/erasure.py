"""What `deepgbm forget` is to remove, and how it is taken out of saved arrays.

A category's hash includes its column, so one set of hashes serves every array, whatever the order of its columns.
"""

from functools import cached_property

import msgspec
import numpy as np

from .arrays import Array, State

_ARRAYS_WITHOUT_ROWS = "counts", "cursor"  # that a sample or a ring saves beside its rows


class Erasure(msgspec.Struct, frozen=True, dict=True):
    """It holds no value itself, only hashes."""

    categories: frozenset[int] = frozenset()
    ids: frozenset[int] = frozenset()  # of events, as the join hashes them

    def __or__(self, other: "Erasure") -> "Erasure":
        return Erasure(self.categories | other.categories, self.ids | other.ids)

    @cached_property
    def hashes(self) -> Array:
        """uint64: the categories, sorted."""
        return np.array(sorted(self.categories), np.uint64)

    @cached_property
    def _whole_and_halved(self) -> Array:
        return np.union1d(self.hashes, self.hashes.astype(np.uint32))

    def has(self, hashes: Array) -> Array:
        """bool, in the shape of `hashes`: which are erased. Some arrays keep only the low 32 bits, which match too."""
        erased = self._whole_and_halved
        if not len(erased):
            return np.zeros(hashes.shape, bool)
        return erased.take(erased.searchsorted(hashes), mode="clip") == hashes

    def has_ids(self, ids: Array) -> Array:
        return np.isin(ids, np.array(list(self.ids), np.uint64))

    def of_rows(self, categories: Array) -> Array:
        """bool [n]: which rows of `categories` [n, columns] have an erased one."""
        return np.asarray(self.has(categories).any(axis=1))

    def blanked(self, sorted_hashes: Array) -> Array:
        """Each erased hash is overwritten by the one before it, so that a search finds the others in their places."""
        return np.maximum.accumulate(np.where(self.has(sorted_hashes), 0, sorted_hashes), axis=-1)


def without_rows(state: State, erasure: Erasure) -> State:
    """`state` without the erased ones among its stored rows. Those are any arrays that stand beside `categories`."""
    for name, categories in state.items():
        prefix = name.removesuffix("categories")
        if not (name.rpartition(".")[2] == "categories" and categories.ndim == 2):
            continue
        stored = {key.removeprefix(prefix): array for key, array in state.items() if key.startswith(prefix)}
        erased = erasure.of_rows(categories)
        if "ids" in stored:
            erased |= erasure.has_ids(stored["ids"])
        if erased.any():
            others = {key: array for key, array in state.items() if not key.startswith(prefix)}
            state = others | {prefix + key: array for key, array in _remaining(stored, erased).items()}
    return state


def _remaining(stored: State, erased: Array) -> State:
    """The arrays of some stored rows, without those that are marked. A ring's rows are put in order from its start."""
    places = np.arange(len(erased))
    if "cursor" in stored:
        end, count = stored["cursor"]
        places = np.arange(end - count, end) % len(erased)
    places = places[~erased[places]]
    remaining = {"counts": stored["counts"]} if "counts" in stored else {}
    if len(places):
        remaining |= {name: array[places] for name, array in stored.items() if name not in _ARRAYS_WITHOUT_ROWS}
    if len(places) and "cursor" in stored:
        remaining["cursor"] = np.array([len(places), len(places)])
    return remaining
