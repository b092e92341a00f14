"""Helpers for state that is made of NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
State = dict[str, Array]


def nest(**parts: State) -> State:
    """One flat state from several, each under its keyword as a prefix."""
    return {f"{prefix}.{name}": array for prefix, part in parts.items() for name, array in part.items()}


def section(state: State, prefix: str) -> State:
    """The part that `nest` put under `prefix`."""
    start = prefix + "."
    return {name.removeprefix(start): array for name, array in state.items() if name.startswith(start)}


def with_room(array: Array, rows: int) -> Array:
    """`array` with at least `rows` rows, the new ones zero. Growing by a share keeps appends cheap."""
    if rows <= len(array):
        return array
    larger = np.zeros((max(rows, len(array) * 5 // 4), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


@dataclass(frozen=True)
class Aligned:
    """Base of dataclasses whose fields are arrays with one row per event."""

    def state(self) -> State:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, index: slice | Array) -> Self:
        return type(self)(**{name: array[index] for name, array in self.state().items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(**{f.name: np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls)})
