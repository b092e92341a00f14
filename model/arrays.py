"""Helpers for state that is made of NumPy arrays."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
State = dict[str, Array]
T = TypeVar("T")
ABSENT: Any = None  # the default of a field that is there for all the code that reads it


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
    """Base of dataclasses whose fields are arrays with one row for each event. A field may be absent, as None."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def state(self) -> State:
        """The arrays that are present, by their fields' names. The constructor takes them back as keywords."""
        return {name: value for name, value in self.__dict__.items() if isinstance(value, np.ndarray)}

    def __len__(self) -> int:
        for array in self.__dict__.values():  # a loop gets the first sooner than `next` does
            return len(array)
        return 0

    def __getitem__(self, index: slice | Array) -> Self:
        if isinstance(index, slice):
            count = len(self)
            if index.indices(count) == (0, count, 1):
                return self
            return self._from_checked({name: array[index] for name, array in self.state().items()})
        places = np.asarray(index)
        if places.dtype == bool:
            if len(places) != len(self):
                raise IndexError(f"a mask of {len(places)} for {len(self)} rows")
            (places,) = places.nonzero()
        # `take` is several times as fast as indexing, where a row has more than one value.
        return self._from_checked({name: array.take(places, axis=0) for name, array in self.state().items()})

    def __setitem__(self, index: slice | Array, rows: Self) -> None:
        for name, array in self.state().items():
            array[index] = getattr(rows, name)

    def replace(self, **arrays: Array | None) -> Self:
        """The same rows with other arrays in these fields. None takes a field away."""
        return self.extending(self, **arrays)

    @classmethod
    def extending(cls, rows: "Aligned", **arrays: Array | None) -> Self:
        """The arrays of `rows`, with these besides or instead. None takes a field away."""
        if not arrays.keys() <= cls.__dataclass_fields__.keys():
            raise TypeError(f"{cls.__name__} has no field {min(arrays.keys() - cls.__dataclass_fields__.keys())!r}")
        fields: dict[str, Any] = rows.state()
        fields.update(arrays)
        return cls._from_checked(fields)

    def with_room(self, rows: int) -> Self:
        return self._from_checked({name: with_room(array, rows) for name, array in self.state().items()})

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        """The rows of all `pieces`, with the fields that the first has."""
        if len(pieces) == 1:
            return pieces[0]
        names = pieces[0].state()
        return cls._from_checked({name: np.concatenate([getattr(piece, name) for piece in pieces]) for name in names})

    @classmethod
    def _from_checked(cls, arrays: State) -> Self:
        """Skips the constructor, which would set every absent field each time that a batch is cut."""
        rows = object.__new__(cls)
        rows.__dict__.update(arrays)
        return rows


A = TypeVar("A", bound=Aligned)
