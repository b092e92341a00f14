"""Many byte strings as spans of one array, so that compiled code can read them. A size of `NONE` stands for None."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

NONE = -1


class Spans(NamedTuple):
    """A `ByteColumn` as compiled code takes it."""

    data: Array  # uint8
    starts: Array  # [values]
    sizes: Array  # [values]


class ByteColumn(Sequence[bytes | None]):
    def __init__(self, data: Array, starts: Array, sizes: Array) -> None:
        self.spans = Spans(data, np.ascontiguousarray(starts), np.ascontiguousarray(sizes))

    @classmethod
    def of(cls, values: Sequence[bytes | None]) -> "ByteColumn":
        """A column of these values, which are copied unless they are one already."""
        if isinstance(values, ByteColumn):
            return values
        sizes = np.array([NONE if value is None else len(value) for value in values], np.int64)
        lengths = np.maximum(sizes, 0)
        data = np.frombuffer(bytearray().join(filter(None, values)), np.uint8)
        return cls(data, lengths.cumsum() - lengths, sizes)

    def __len__(self) -> int:
        return len(self.spans.starts)

    def __getitem__(self, index: Any) -> Any:
        data, starts, sizes = self.spans
        if sizes[index] == NONE:
            return None
        return data[starts[index] : starts[index] + sizes[index]].tobytes()

    def __iter__(self) -> Iterator[bytes | None]:
        data, starts, sizes = self.spans
        if sizes.max(initial=NONE) == NONE:
            return iter([None] * len(sizes))
        view = data.data  # a memoryview is quicker to slice than an array
        spans = zip(starts.tolist(), sizes.tolist(), strict=True)
        return iter([None if size == NONE else view[start : start + size].tobytes() for start, size in spans])

    def lines(self) -> bytes:
        """All values as one text, with a line break after each. None gives an empty line."""
        data, starts, sizes = self.spans
        line_sizes = np.maximum(sizes, 0) + 1
        text = np.full(line_sizes.sum(), ord("\n"), np.uint8)
        gather(data, starts, sizes, text, line_sizes.cumsum() - line_sizes)
        return text.tobytes()


class Texts(NamedTuple):
    """A fixed list of texts for compiled code. Text `i` is `data[edges[i] : edges[i + 1]]`, in UTF-8."""

    data: Array  # uint8
    edges: Array  # [texts + 1]


def laid_out(texts: Sequence[str]) -> Texts:
    """These texts end to end in one array."""
    encoded = [text.encode() for text in texts]
    data = np.frombuffer(bytearray(b"".join(encoded) + b"\0"), np.uint8)
    return Texts(data, np.cumsum([0, *map(len, encoded)]))


@compiled(allocates=False, nogil=True)
def copy_bytes(source: Array, start: int, size: int, target: Array, place: int) -> int:
    """Copy `size` bytes from `start` in `source` to `place` in `target`. Returns the place after the copy.

    A size of `NONE`, which is negative, copies nothing.
    """
    for index in range(size):
        target[np.uint64(place + index)] = source[np.uint64(start + index)]  # an unsigned index needs no sign check
    return place + max(size, 0)


@compiled(allocates=False, nogil=True)
def gather(source: Array, starts: Array, sizes: Array, target: Array, places: Array) -> None:
    """Copy each span of `source` to its place in `target`. `starts`, `sizes` and `places` are aligned."""
    for span in range(len(starts)):
        copy_bytes(source, starts[span], sizes[span], target, places[span])
