"""Arrays that name their axes, so that one function can carry any state across a change of columns or classes.

A class with state declares `Axes` for each array that goes by columns or classes: the names of the entries along each
axis, such as the fields. It does so once for the old model and once for the new, and `carry` matches the names. An
output is named by its number, since classes are only ever appended.

What no matching of names can settle, such as whether to pair an added field, the class decides afterwards, in `adapt`.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, State

Names = Sequence[Hashable]  # of the entries along one axis, in order. A last `...` stands for all further ones
NOWHERE = -1  # the place of a name that an axis lacks: an added entry's in the old model, a dropped one's in the new
UNSEEN_SCORE = -6.0  # of an added class, which thus starts as a rare one: with odds of about 1 to 400


class Axes:
    """The layout of one array, such as `Axes(fields, "units", fill=1.0)`.

    Each axis is a list of names, or else a word that describes an axis which never changes.
    """

    def __init__(self, *axes: Names | str, fill: Any = 0, places_in: Names | None = None) -> None:
        self.axes = axes
        self.fill = fill  # what an added entry starts as: one value, or an array that broadcasts to this one's shape
        self.places_in = places_in  # if the values are places in such a list. They follow it, or become NOWHERE


class Added(NamedTuple):
    """The places, in a changed model, of all that the old one lacked."""

    numbers: Array
    fields: Array
    features: Array
    outputs: Array


def carry(state: State, old: dict[str, Axes], new: dict[str, Axes]) -> State:
    """`state`, whose arrays are laid out as `old` says, laid out as `new` says. An undeclared array stays as it is."""
    carried = dict(state)
    for name, old_axes in old.items():
        if name in state:
            carried[name] = carry_array(state[name], old_axes, new[name])
    return carried


def carry_array(array: Array, old: Axes, new: Axes) -> Array:
    """`array` laid out as `new` says: each entry follows its name, and an entry with a new name is the fill."""
    if old.places_in is not None and new.places_in is not None:
        new_places = places_of(old.places_in, new.places_in)
        array = np.append(new_places, NOWHERE)[array]  # a value that is NOWHERE reads the last, and so stays

    added_entries = []
    for axis, (old_names, new_names) in enumerate(zip(old.axes, new.axes, strict=True)):
        if isinstance(old_names, str):
            continue
        length = array.shape[axis]
        old_places = _old_places(old_names, new_names, length)
        with_blank = np.insert(array, length, 0, axis)  # for NOWHERE to read
        array = with_blank.take(old_places, axis)
        added_entries.append((slice(None),) * axis + (old_places == NOWHERE,))

    for index in added_entries:  # only now has the array the shape that the fill suits
        array[index] = np.broadcast_to(new.fill, array.shape)[index]
    return array


def places_of(names: Iterable[Hashable], among: Iterable[Hashable]) -> Array:
    """The place of each of `names` in the list `among`, or NOWHERE."""
    places = {name: place for place, name in enumerate(among)}
    return np.array([places.get(name, NOWHERE) for name in names], np.int64)


def added_places(old: Names, new: Names) -> Array:
    """The places in `new` of the names that `old` lacks."""
    return np.flatnonzero(places_of(new, old) == NOWHERE)


def _old_places(old: Names, new: Names, length: int) -> Array:
    """For each entry of an axis that is named `new`, its place when the axis was named `old` and had this `length`."""
    if old and old[-1] is ...:
        unnamed = np.arange(len(old) - 1, length)
        return np.append(places_of(new[:-1], old[:-1]), unnamed)
    if len(old) != length:
        raise ValueError(f"an axis of {length} entries is declared with {len(old)} names")
    return np.arange(length) if old == new else places_of(new, old)
