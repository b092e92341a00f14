"""What a compiled scan finds in a batch of records, in any format: a cell for each record and each known field.

A cell has a kind, the span of its value's spelling as JSON, and a number. A scan gives up on any record that is not
plainly right, and the codec's reader of single records then gives its fields or the reason.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from .logical_types import TIMES

# The kinds of cells. Their order matters: those below ABSENT have only a number, and no spelling.
FLOAT = -1  # a binary format's float
ABSENT = 0
NULL = 1
NUMBER = 2  # or a boolean
TEXT = 3
INTRICATE = 4  # only a full parser can check it: it has an escape, a byte beyond ASCII, a list or an extreme number
TIME_KINDS = {name: FLOAT - 1 - index for index, name in enumerate(TIMES)}  # their number is a count of their unit

KIND, START, STOP = range(3)  # the last axis of `Cells.cells`
UNKNOWN = -1  # as the column of a field that has none
EXACT = 2**53  # a larger count is not exact as a float

# Beyond these limits a record is left to the slower reader. A schema that holds itself would have no end without them.
MAX_DEPTH = 8  # objects within objects
_MAX_PLANNED_FIELDS = 20_000  # of a schema, once its nested records are spread out; it bounds the plan's memory


def _time_from_count(name: str) -> Callable[[float], str | None]:
    return lambda count: TIMES[name](int(count))


# For each kind without a spelling: how a cell's number becomes its value.
VALUE_OF: dict[int, Callable[[float], Any]] = {kind: _time_from_count(name) for name, kind in TIME_KINDS.items()}
VALUE_OF[FLOAT] = float


class Wanted(NamedTuple):
    """The fields that have a column among the cells."""

    columns: dict[str, int]  # by their dotted names
    whole: Array  # bool [columns]: an object there is a value, and is not spread out
    takes_list: Array  # bool [columns]
    depths: Array  # [columns]: within how many objects it must be
    must_be_sent: frozenset[str]  # names for which Protobuf's default is no value
    renamed: dict[int, list[int]]  # a column that no name fills, and those of its names, the present one first

    def column_at(self, path: Sequence[str]) -> int:
        """The column of the field that these nested names lead to, or `UNKNOWN`."""
        return self.columns.get(".".join(path), UNKNOWN)

    def allows_list(self, column: int) -> bool:
        return column != UNKNOWN and bool(self.takes_list[column])

    def spreads_out(self, column: int, depth: int, planned_fields: int) -> bool:
        """Whether a plan, with `planned_fields` so far, goes into the fields of the nested record at `column`."""
        is_one_value = column != UNKNOWN and self.whole[column]
        return not is_one_value and depth < MAX_DEPTH and planned_fields < _MAX_PLANNED_FIELDS


class Cells(NamedTuple):
    """A scan's input, and the arrays that it fills in."""

    data: Array  # the records, each with a zero after it, and then room for the spellings of binary values
    used: Array  # [1]: how many bytes of `data` are filled
    starts: Array  # [records]: of each in `data`, after its schema's id
    ends: Array  # [records]
    cells: Array  # int32 [records, columns, 3]
    numbers: Array  # [records, columns]
    taken: Array  # bool [records]: the scan has read it to its end


Scan = Callable[[Cells, Array], None]  # fills in the cells of these records, and marks those that it has `taken`
Scanner = Callable[[Wanted], Scan]


@compiled(allocates=False, forceinline=True)
def store_cell(found: Cells, record: int, column: int, kind: int, number: float, stop: int) -> None:
    """Fill in a binary value's cell. Its spelling, if any, was just written from `found.used` up to `stop`."""
    start = found.used[0]
    found.cells[record, column, KIND] = kind
    found.numbers[record, column] = number
    found.used[0] = stop
    if stop > start:
        found.cells[record, column, START] = start
        found.cells[record, column, STOP] = stop


def compile_now(scanner: Scanner) -> None:
    """Run a scanner on no records, so that its loops are compiled now rather than while an event waits."""
    no_numbers = np.zeros(0, np.int64)
    no_marks = np.zeros(0, bool)
    wanted = Wanted({}, whole=no_marks, takes_list=no_marks, depths=no_numbers, must_be_sent=frozenset(), renamed={})
    found = Cells(
        data=np.zeros(0, np.uint8),
        used=no_numbers,
        starts=no_numbers,
        ends=no_numbers,
        cells=np.zeros((0, 0, 3), np.int32),
        numbers=np.zeros((0, 0)),
        taken=no_marks,
    )
    scanner(wanted)(found, no_numbers)
