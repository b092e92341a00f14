"""Helpers for state that is made of NumPy arrays."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
State = dict[str, Array]
T = TypeVar("T")


def nest(**sections: dict[str, T]) -> dict[str, T]:
    """One flat state from several, each under its keyword as a prefix."""
    return {f"{prefix}.{name}": array for prefix, state in sections.items() for name, array in state.items()}


def section(state: dict[str, T], prefix: str) -> dict[str, T]:
    """The state that `nest` put under `prefix`."""
    start = prefix + "."
    return {name.removeprefix(start): array for name, array in state.items() if name.startswith(start)}


def copied(state: State) -> State:
    return {name: array.copy() for name, array in state.items()}


def without(state: dict[str, T], *prefixes: str) -> dict[str, T]:
    return {name: array for name, array in state.items() if name.partition(".")[0] not in prefixes}


def side_by_side(sizes: Iterable[int]) -> list[slice]:
    """The places of pieces of these sizes, each after the one before."""
    return [slice(*edges) for edges in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def with_room(array: Array, rows: int) -> Array:
    """`array` with at least `rows` rows, the new ones zero. Growing by a share keeps appends cheap."""
    if rows <= len(array):
        return array
    larger = np.zeros((max(rows, len(array) * 5 // 4), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


class Aligned:
    """Base of classes whose attributes are arrays with one row per event."""

    def state(self) -> State:
        return dict(vars(self))

    def __len__(self) -> int:
        for array in self.__dict__.values():
            return len(array)
        return 0

    def __getitem__(self, index: slice | Array) -> Self:
        if isinstance(index, slice) and index.indices(count := len(self)) == (0, count, 1):
            return self
        return type(self)(**{name: array[index] for name, array in vars(self).items()})

    def __setitem__(self, index: slice | Array, rows: Self) -> None:
        for name, array in vars(self).items():
            array[index] = getattr(rows, name)

    def replace(self, **arrays: Array) -> Self:
        return type(self)(**vars(self) | arrays)

    def with_room(self, rows: int) -> Self:
        return type(self)(**{name: with_room(array, rows) for name, array in vars(self).items()})

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        if len(pieces) == 1:
            return pieces[0]
        return cls(**{name: np.concatenate([getattr(piece, name) for piece in pieces]) for name in vars(pieces[0])})


A = TypeVar("A", bound=Aligned)
