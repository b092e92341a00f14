"""Fills in the cells of a renamed column from those of its names, for records that may have several of them.

A value that the producer has set wins over a default, and a default over a null. Among equals the newer name wins.
`transform.drop_outranked_defaults` and `Schema.with_present_names` do the same for a single record.

A cell is what a scan has found for one field of one record: the value's kind, its span in `data`, and its number.
"""

from typing import Any

import numpy as np

from ....model.arrays import Array
from .cells import ABSENT, INTRICATE, KIND, NULL, START, STOP, TEXT, Cells, Scan, Wanted
from .spelling import ESCAPE_BYTES, spell_text

_ABSENT_RANK, _NULL_RANK, _DEFAULT_RANK, _SET_RANK = range(4)


def with_renamed(scan: Scan, wanted: Wanted, defaults: dict[int, Any]) -> Scan:
    """`scan`, followed by filling in each renamed column.

    `defaults` are by column: a number, a text or an empty list. A time's is its count.
    """
    if not wanted.renamed:
        return scan

    def scan_and_merge(found: Cells, records: Array) -> None:
        scan(found, records)
        for column, name_columns in wanted.renamed.items():
            ranks = [_ranks(found, records, source, defaults.get(source)) for source in name_columns]
            winners = np.array(name_columns)[np.argmax(ranks, axis=0)]
            found.cells[records, column] = found.cells[records, winners]
            found.numbers[records, column] = found.numbers[records, winners]

    return scan_and_merge


def _ranks(found: Cells, records: Array, column: int, default: Any) -> Array:
    """For each of `records`, whether its cell in `column` is absent, null, the default or set, as a rank."""
    cells = found.cells[records, column]
    ranks = np.full(len(records), _SET_RANK)
    if isinstance(default, str | list):
        ranks[_are_spelt(found.data, cells, _spelling_of(default))] = _DEFAULT_RANK
    elif default is not None:
        ranks[found.numbers[records, column] == default] = _DEFAULT_RANK
    ranks[cells[:, KIND] == NULL] = _NULL_RANK
    ranks[cells[:, KIND] == ABSENT] = _ABSENT_RANK
    return ranks


def _spelling_of(default: str | list[Any]) -> Array:
    """The bytes by which a scan spells this text, or an empty list, as JSON."""
    if isinstance(default, list):
        return np.frombuffer(b"[]", np.uint8)
    source = np.frombuffer(bytearray(default.encode()), np.uint8)
    spelling = np.empty(ESCAPE_BYTES * len(source) + len('""'), np.uint8)
    end, _ = spell_text(spelling, 0, source, 0, len(source))
    return spelling[:end]


def _are_spelt(data: Array, cells: Array, spelling: Array) -> Array:
    """For each of `cells` [records, 3], whether it is a text or a list whose bytes in `data` are `spelling`."""
    sizes = cells[:, STOP] - cells[:, START]
    candidates = np.isin(cells[:, KIND], (TEXT, INTRICATE)) & (sizes == len(spelling))
    places = cells[candidates, START, None] + np.arange(len(spelling))
    same = np.zeros(len(cells), bool)
    same[candidates] = (data[places] == spelling).all(axis=1)
    return same
