"""Many byte strings as places in one array, so that compiled code can read them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

NONE = -1  # as a size


class ByteColumn(Sequence[bytes | None]):
    def __init__(self, data: Array, starts: Array, sizes: Array) -> None:
        self.arrays = data, np.ascontiguousarray(starts), np.ascontiguousarray(sizes)

    @classmethod
    def of(cls, values: Sequence[bytes | None]) -> "ByteColumn":
        if isinstance(values, ByteColumn):
            return values
        sizes = np.array([NONE if value is None else len(value) for value in values], np.int64)
        filled = np.maximum(sizes, 0)
        return cls(np.frombuffer(bytearray().join(filter(None, values)), np.uint8), filled.cumsum() - filled, sizes)

    def __len__(self) -> int:
        return len(self.arrays[1])

    def __getitem__(self, place: Any) -> Any:
        data, starts, sizes = self.arrays
        return None if sizes[place] == NONE else data[starts[place] : starts[place] + sizes[place]].tobytes()

    def __iter__(self) -> Iterator[bytes | None]:
        data, starts, sizes = self.arrays
        if sizes.max(initial=NONE) == NONE:
            return iter([None] * len(sizes))
        view, places = data.data, zip(starts.tolist(), sizes.tolist(), strict=True)
        return iter([None if size == NONE else view[start : start + size].tobytes() for start, size in places])

    def lines(self) -> bytes:
        """Each value, and a line break after it."""
        data, starts, sizes = self.arrays
        ends = (np.maximum(sizes, 0) + 1).cumsum()
        text = np.full(ends[-1:].sum(), ord("\n"), np.uint8)
        gather(data, starts, sizes, text, ends - np.maximum(sizes, 0) - 1)
        return text.tobytes()


@compiled(allocates=False, nogil=True)
def copy_bytes(source: Array, start: int, size: int, target: Array, place: int) -> int:
    """Returns the place after them."""
    for byte in range(size):
        target[np.uint64(place + byte)] = source[np.uint64(start + byte)]
    return place + max(size, 0)


@compiled(allocates=False, nogil=True)
def gather(source: Array, starts: Array, sizes: Array, target: Array, places: Array) -> None:
    for value in range(len(starts)):
        copy_bytes(source, starts[value], sizes[value], target, places[value])
