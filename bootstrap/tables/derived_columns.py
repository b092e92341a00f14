"""Computes a --derive for a table's rows. Each cell reaches the formula as the value that an event would carry.

A derivation is one `--derive NAME=SQL`, and its formula is that SQL, ready to be called with the values of the fields
that it reads.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any

import polars as pl

from ...model.data.derivations import Derivation, Formula
from ...model.data.python_values import json_value
from . import objects

_CACHED_FORMULAS = 256  # a notebook may predict one row at a time, and must not compile for each
_CACHED_RESULTS = 65_536  # distinct sets of arguments; it bounds the memory where none repeats
_CODE = r"^0\d|^\d{16}"  # leading zeros, or more digits than a float is sure to hold


class RowError(Exception):
    """A formula fails on the row at `position`."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


def formula_for(derivation: Derivation, renamed: Sequence[tuple[str, ...]]) -> Formula:
    """The cached formula of `derivation`, for this thread.

    `renamed` has a tuple for each renamed column: its present name, and then its former ones.
    """
    return _cached_formula(derivation, tuple(renamed), threading.get_ident())


@functools.lru_cache(_CACHED_FORMULAS)
def _cached_formula(derivation: Derivation, renamed: tuple[tuple[str, ...], ...], _thread: int) -> Formula:
    """Each thread has its own, as a formula is not to be shared."""
    return Formula(derivation, renamed)


def event_values(column: pl.Series) -> list[Any]:
    """A column's values in JSON's types: a time is ISO 8601 text, and a decimal is a number."""
    if column.dtype == pl.Float32:
        return column.cast(pl.String).cast(pl.Float64).to_list()  # 0.1, and not 0.10000000149
    values = objects.raw_values(column)
    if column.dtype in (pl.String, pl.Boolean, pl.Float64) or column.dtype.is_integer():
        return values
    return [json_value(value, _spelled) for value in values]


def _spelled(value: Any) -> Any:
    """A value that JSON has no type for, as an event has it."""
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value.isoformat() if isinstance(value, date | time) else str(value)


def with_local_numbers(cells: list[Any], plain_text: pl.Series) -> list[Any]:
    """`cells`, with numbers in place of texts such as 1,5 or $1,200. `plain_text` has them as 1.5 and 1200."""
    numbers = plain_text.cast(pl.Float64, strict=False)
    is_number = numbers.is_not_null() & ~plain_text.str.contains(_CODE)
    return [number if taken else cell for cell, number, taken in zip(cells, numbers, is_number, strict=True)]


def results(formula: Formula, cells_of: Callable[[str], list[Any]], skipped: Sequence[bool]) -> list[Any]:
    """The formula's result for each row, and None for the `skipped` ones. Raises `RowError`."""
    names = [".".join(path) for path in formula.paths]
    cells = {name: cells_of(name) for name in set(names)}
    known: dict[tuple[Any, ...], Any] = {}
    found: list[Any] = []
    for position, values in enumerate(zip(*(cells[name] for name in names), strict=True)):
        try:
            found.append(None if skipped[position] else _remembered(formula, values, known))
        except ValueError as error:
            raise RowError(position, str(error)) from None
    return found


def _remembered(formula: Formula, values: tuple[Any, ...], known: dict[tuple[Any, ...], Any]) -> Any:
    """`formula(values)`, computed once for values that recur. `known` has the results so far."""
    try:
        return known[values]
    except TypeError:  # a list cannot be a key
        return formula(values)
    except KeyError:
        result = formula(values)
    if len(known) < _CACHED_RESULTS:
        known[values] = result
    return result
