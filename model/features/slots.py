"""The tables that hold what the model keeps for each bucket and each id.

A slot is a row number in every table. The slots that encoders reserve come first, such as those of a number's buckets.
Then comes one for each id, which is a category that the model has learned from.
"""

import numpy as np

from ..arrays import Array, State, with_room
from ..axes import Axes, carry
from ..changes import Touched


class SlotTables:
    """Whatever the model keeps for each id is here, so that the cap on ids bounds all of it."""

    def __init__(self, tables: State) -> None:
        self._tables = tables
        self.reserved = 0  # slots
        self.ids = 0  # how many there are
        self.touched = Touched()

    def __len__(self) -> int:
        return self.reserved + self.ids

    def __getitem__(self, name: str) -> Array:
        """The table, which may have spare rows. It is valid until ids are added."""
        return self._tables[name]

    def __setitem__(self, name: str, table: Array) -> None:
        self._tables[name] = table

    def state(self) -> State:
        return {name: table[: len(self)] for name, table in self._tables.items()}

    def rearrange(self, old: dict[str, Axes], new: dict[str, Axes]) -> None:
        """Carry the tables that `old` describes to the layout that `new` does."""
        self._tables = carry(self._tables, old, new)

    def reserve(self, count: int) -> int:
        """Set `count` slots aside, and return the first. An encoder calls it when it is made."""
        first_slot = self.reserved
        self.reserved += count
        return first_slot

    def add(self, name: str, width: int) -> None:
        """Add a table of zeros, with `width` floats for each slot."""
        self._tables[name] = np.zeros((len(self), width))

    def make_room(self, ids: int) -> None:
        """There are now this many `ids`. Grow every table to hold them; new rows are zero."""
        self.ids = ids
        self._tables = {name: with_room(table, len(self)) for name, table in self._tables.items()}

    def keep_ids(self, kept: Array) -> None:
        """Forget all ids but those with the numbers `kept`, which move up to fill the gaps."""
        self.ids = len(kept)
        for table in self._tables.values():
            table[self.reserved : len(self)] = table[self.reserved + kept]
            table[len(self) :] = 0
        self.touched.add_all()
