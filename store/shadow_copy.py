"""A writer's copy of a learner's arrays, which knows at which step each row last changed.

Steps number the states that the learner hands over. It hands over only its changes: comparing, gathering and writing
happen here, off its thread.
"""

from dataclasses import dataclass

import numpy as np

from ..model.arrays import Array, with_room
from ..model.changes import ChangedRows, Changes
from .segments import GONE

_MOST_ROWS = 0.8  # beyond this share of its rows an array is given whole, as picking rows would save little


@dataclass
class _Copy:
    rows: Array  # with spare room
    steps: Array  # at which each row last changed
    length: int
    made: int  # the step since which its rows have had this shape and type
    changed: int  # the last step at which anything in it changed


class ShadowCopy:
    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}
        self._gone: dict[str, int] = {}  # the step at which each array ceased to exist

    @property
    def size(self) -> int:
        """The bytes of all its arrays, without their spare room."""
        return sum(copy.rows[: copy.length].nbytes for copy in self._copies.values())

    def note(self, changes: Changes, step: int) -> None:
        """Bring the copy up to `step`.

        `changes` name every array that exists at that step. The shadow copy keeps them, and may write into them.
        """
        for name in self._copies.keys() - changes.keys():
            del self._copies[name]
            self._gone[name] = step
        for name, change in changes.items():
            copy = self._copies.get(name)
            if isinstance(change, ChangedRows):
                copy = self._copies[name]
                copy.rows = with_room(copy.rows, change.length)
                copy.rows[change.rows] = change.values
                _stamp(copy, change.rows, change.length, step)
            elif copy and (copy.rows.dtype, copy.rows.shape[1:]) == (change.dtype, change.shape[1:]):
                shared = min(copy.length, len(change))
                differing = _differing(copy.rows[:shared], change[:shared])
                copy.rows = change
                _stamp(copy, differing, len(change), step)
            else:
                self._copies[name] = _Copy(change, np.full(len(change), step, np.int32), len(change), step, step)
                self._gone.pop(name, None)

    def since(self, step: int) -> Changes:
        """The changes that lead from `step`, or from any later one, to now. From 0 that is everything."""
        changes: dict[str, Array | ChangedRows] = {}
        if step > 0:
            changes = {name: GONE for name, gone_at in self._gone.items() if gone_at > step}
        for name, copy in self._copies.items():
            if copy.changed > step:
                rows = np.flatnonzero(copy.steps[: copy.length] > step)
                if copy.made > step or len(rows) > _MOST_ROWS * copy.length:
                    changes[name] = copy.rows[: copy.length]
                else:
                    changes[name] = ChangedRows(rows, copy.rows.take(rows, axis=0), copy.length)
        return changes


def _stamp(copy: _Copy, rows: Array, length: int, step: int) -> None:
    """Note that `rows` have changed at `step`, as have any rows by which the array has grown to `length`."""
    if len(rows) or length != copy.length:
        copy.steps = with_room(copy.steps, length)
        copy.steps[rows] = step
        copy.steps[copy.length : length] = step
        copy.length = length
        copy.changed = step


def _differing(before: Array, after: Array) -> Array:
    """The indexes of the rows that differ. Bits are compared, so that NaN equals NaN."""
    bits = f"u{before.itemsize}"
    differs = before.view(bits) != after.view(bits)
    return np.flatnonzero(differs.any(axis=tuple(range(1, before.ndim))))
