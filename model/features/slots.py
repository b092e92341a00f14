"""The tables that hold what the model keeps for each bucket and each id."""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, State, with_room
from ..changes import Touched


class Touches(NamedTuple):
    """The slots that some labels have touched."""

    slots: Array
    sightings: Array  # how many of the labels had each
    events: int  # how many labels there were
    clock: int  # the model's, after them


class SlotTables:
    """A slot is a row number in every table. The encoders' reserved slots come first, and then the ids.

    Whatever the model keeps for each id is here, so that the cap on ids bounds all of it.
    """

    def __init__(self, tables: State) -> None:
        self._tables = tables
        self.reserved = 0
        self.ids = 0
        self.touched = Touched()

    def __len__(self) -> int:
        return self.reserved + self.ids

    def __getitem__(self, name: str) -> Array:
        """The table, which may have spare rows. It is valid until ids are added."""
        return self._tables[name]

    def __setitem__(self, name: str, table: Array) -> None:
        self._tables[name] = table

    def rows(self, name: str, slots: Array) -> Array:
        """A copy, with zeros for the slots that it does not have yet."""
        return self._tables[name].take(slots, axis=0, mode="clip") * (slots < len(self))[:, None]

    def state(self) -> State:
        return {name: table[: len(self)] for name, table in self._tables.items()}

    def reserve(self, count: int) -> int:
        """The first of `count` slots. An encoder calls it when it is made."""
        self.reserved += count
        return self.reserved - count

    def add(self, name: str, width: int) -> None:
        self._tables[name] = np.zeros((len(self), width))

    def make_room(self, ids: int) -> None:
        self.ids = ids
        self._tables = {name: with_room(table, len(self)) for name, table in self._tables.items()}

    def keep_ids(self, kept: Array) -> None:
        """Forget the other ids, and number these anew."""
        self.ids = len(kept)
        for table in self._tables.values():
            table[self.reserved : len(self)] = table[self.reserved + kept]
            table[len(self) :] = 0
        self.touched.add_all()
