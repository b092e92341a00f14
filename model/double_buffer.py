"""Changes a few rows of a large array that is still being read, without copying it whole.

A scorer, a process that only predicts, applies each delta of the learner's latest changes in this way, while other
threads still predict with the array as it was.
Successive states of the array take turns in two buffers. A buffer comes back when nothing refers to its state any
more, and then needs only the rows that have changed since.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, with_room
from .changes import ChangedRows

_LARGE_BYTES = 2**18  # a smaller array is simply copied, which spares it the bookkeeping and a second buffer
_REMEMBERED_CHANGES = 16  # a buffer that is further behind is filled anew; more would keep more row numbers
_serials = itertools.count()


@dataclass
class _Buffer:
    rows: Array  # with spare room
    serial: int = -1  # of the state that it holds
    cache: dict[str, Any] = field(default_factory=dict)


class _Step(NamedTuple):
    """One state of an array, with the rows in which it differs from the state before."""

    serial: int
    rows: Array


class _State:
    """Owns a buffer while it holds one state of an array. NumPy keeps it alive as long as any view of that array."""

    def __init__(self, buffer: _Buffer, length: int, spare: list[_Buffer], history: list[_Step]) -> None:
        self.buffer = buffer
        self.spare = spare  # at most one free buffer. All states of the array share the list
        self.history = history  # the latest states, up to this one
        self.__array_interface__ = buffer.rows[:length].__array_interface__

    def __del__(self) -> None:
        """Give the buffer back. Of two free ones, the more recent is kept, since it has less to catch up on."""
        self.spare[:] = [max([self.buffer, *self.spare], key=lambda buffer: buffer.serial)]


def _state_of(array: Array) -> _State | None:
    """The owner of the array's buffer, or None for an ordinary array."""
    return array.base if isinstance(array.base, _State) else None  # pyright: ignore[reportUnnecessaryIsInstance]


def changed(before: Array, change: ChangedRows) -> Array:
    """The array after `change`. `before` stays as it is. Added rows that `change` does not give are zero."""
    kept = min(len(before), change.length)
    if before.nbytes < _LARGE_BYTES:
        after = np.zeros((change.length, *before.shape[1:]), before.dtype)
        after[:kept] = before[:kept]
        after[change.rows] = change.values
        return after

    state = _state_of(before)
    spare = state.spare if state else []
    history = state.history if state else []
    buffer = spare.pop() if spare else _Buffer(before[:0])
    buffer.rows = with_room(buffer.rows, change.length)
    _catch_up(buffer, before[:kept], history)
    buffer.rows[kept : change.length] = 0
    buffer.rows[change.rows] = change.values
    buffer.serial = next(_serials)

    step = _Step(buffer.serial, np.append(change.rows, np.arange(kept, change.length)))
    return np.asarray(_State(buffer, change.length, spare, [*history[-_REMEMBERED_CHANGES:], step]))


def _catch_up(buffer: _Buffer, current: Array, history: list[_Step]) -> None:
    """Make the buffer begin with `current`. If `history` reaches back to its state, copy only what has changed."""
    serials = [step.serial for step in history]
    if buffer.serial not in serials:
        buffer.rows[: len(current)] = current
        return
    for step in history[serials.index(buffer.serial) + 1 :]:
        rows = step.rows[step.rows < len(current)]
        buffer.rows[rows] = current.take(rows, axis=0)


def detached(array: Array) -> Array:
    """The last state, free to be written to and without a second buffer. No later state may be made from `array`."""
    state = _state_of(array)
    return state.buffer.rows[: len(array)] if state else array


def cache_of(array: Array) -> dict[str, Any] | None:
    """A place to keep what is computed from `array`, such as an index. None for an ordinary array.

    It belongs to the buffer, so it may hold what was computed from an earlier state, which nothing uses any more.
    """
    state = _state_of(array)
    return state.buffer.cache if state else None
