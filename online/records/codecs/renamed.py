"""Fills in the cells of a renamed column from those of its names, for records that may have several of them.

A value that the producer has set wins over a default, and a default over a null. Among equals the newer name wins.
`transform.drop_outranked_defaults` and `Schema.with_present_names` do the same for a single record.
"""

from typing import Any

import numpy as np

from ....model.arrays import Array
from .cells import ABSENT, INTRICATE, KIND, NULL, START, STOP, TEXT, Cells, Scan, Wanted, laid_out, spell_text

_ABSENT, _NULL, _DEFAULT, _SET = range(4)  # ranks


def with_renamed(scan: Scan, wanted: Wanted, defaults: dict[int, Any]) -> Scan:
    """`defaults` are by column: a number, a text or an empty list. A time's is its count."""
    if not wanted.renamed:
        return scan

    def scan_and_merge(found: Cells, records: Array) -> None:
        scan(found, records)
        for column, names in wanted.renamed.items():
            ranks = [_ranks(found, records, name, defaults.get(name)) for name in names]
            winners = np.array(names)[np.argmax(ranks, axis=0)]
            found.cells[records, column] = found.cells[records, winners]
            found.numbers[records, column] = found.numbers[records, winners]

    return scan_and_merge


def _ranks(found: Cells, records: Array, column: int, default: Any) -> Array:
    cells = found.cells[records, column]
    ranks = np.full(len(records), _SET)
    if isinstance(default, str | list):
        ranks[_are_spelt(found.data, cells, _spelling(default))] = _DEFAULT
    elif default is not None:
        ranks[found.numbers[records, column] == default] = _DEFAULT
    ranks[cells[:, KIND] == NULL] = _NULL
    ranks[cells[:, KIND] == ABSENT] = _ABSENT
    return ranks


def _spelling(default: str | list[Any]) -> Array:
    if isinstance(default, list):
        return np.frombuffer(b"[]", np.uint8)
    source, (_, size) = laid_out([default])
    spelt = np.empty(6 * size + 2, np.uint8)
    end, _ = spell_text(spelt, 0, source, 0, size)
    return spelt[:end]


def _are_spelt(data: Array, cells: Array, spelling: Array) -> Array:
    same = np.isin(cells[:, KIND], (TEXT, INTRICATE)) & (cells[:, STOP] - cells[:, START] == len(spelling))
    places = cells[same, START, None] + np.arange(len(spelling))
    same[np.flatnonzero(same)] = (data[places] == spelling).all(axis=1)
    return same
