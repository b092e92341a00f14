"""Changes a few rows of a large array that is still being read, without copying it whole.

Successive states of the array take turns in two buffers. A buffer comes back when nothing refers to its state any
more, and then needs only the rows that have changed since.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .arrays import Array, with_room
from .changes import ChangedRows

_LARGE_BYTES = 2**18
_REMEMBERED = 16  # changes; a buffer that is further behind is filled anew
_serials = itertools.count()


@dataclass
class _Buffer:
    rows: Array  # with spare room
    serial: int = -1  # of the state that it holds
    cache: dict[str, Any] = field(default_factory=dict)


class _State:
    """NumPy keeps it alive for as long as any view of its array is."""

    def __init__(self, buffer: _Buffer, length: int, spare: list[_Buffer], history: list[tuple[int, Array]]) -> None:
        """`history` has the latest states up to this one, each with the rows that it changed."""
        self.buffer, self.spare, self.history = buffer, spare, history
        self.__array_interface__ = buffer.rows[:length].__array_interface__

    def __del__(self) -> None:
        self.spare[:] = [max([self.buffer, *self.spare], key=lambda buffer: buffer.serial)]


def _state_of(array: Array) -> _State | None:
    return array.base if isinstance(array.base, _State) else None  # pyright: ignore[reportUnnecessaryIsInstance]


def changed(before: Array, change: ChangedRows) -> Array:
    """`before` stays as it is."""
    state, shared = _state_of(before), min(len(before), change.length)
    if before.nbytes < _LARGE_BYTES:
        after = np.zeros((change.length, *before.shape[1:]), before.dtype)
        after[:shared] = before[:shared]
        after[change.rows] = change.values
        return after
    spare, history = (state.spare, state.history) if state else ([], [])
    buffer = spare.pop() if spare else _Buffer(before[:0])
    buffer.rows = with_room(buffer.rows, change.length)
    after, serials = buffer.rows[: change.length], [serial for serial, _ in history]
    if buffer.serial in serials:
        for _, rows in history[serials.index(buffer.serial) + 1 :]:
            after[rows[rows < shared]] = before.take(rows[rows < shared], axis=0)
    else:
        after[:shared] = before[:shared]
    after[shared:] = 0
    after[change.rows] = change.values
    buffer.serial = next(_serials)
    latest = buffer.serial, np.append(change.rows, np.arange(shared, change.length))
    return np.asarray(_State(buffer, change.length, spare, [*history[-_REMEMBERED:], latest]))


def detached(array: Array) -> Array:
    """The last state, free to be written to and without a second buffer. No later state may be made from `array`."""
    return state.buffer.rows[: len(array)] if (state := _state_of(array)) else array


def cache_of(array: Array) -> dict[str, Any] | None:
    """For what follows from `array`. It may hold what followed from an earlier state, which nothing uses any more."""
    return state.buffer.cache if (state := _state_of(array)) else None
