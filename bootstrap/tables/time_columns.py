"""Recognises the columns that may tell the time in a table without --time, and reads them well enough to sort by.

What is read rises with the time, but need not be in seconds: 3 May 2024 may become 20240503.
"""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from ...model.arrays import Array
from ...model.data import columns
from ...model.data.names import ID_NAME
from . import objects, sort_keys
from .sort_keys import Ranked
from .spellings import DATE
from .table import Table

# The forms in which a column may hold times.
ISO_8601 = "ISO 8601"
NUMBER = "number"
YEAR_FIRST = "year first"  # and then a quarter, a month or a week
DAY_FIRST = "day first"
MONTH_FIRST = "month first"

TIME_NAME = re.compile(
    r"(?i)((event|record|log|unix|order|transaction)[_. ]?)?"
    r"(t|ts|dt|time|day|week|month|mnth|quarter|year|yr|epoch|step|tick|period|batch|seq|sequence|session|order|"
    r"invoice|transaction|request)([_. ]?(id|no|num|number|index|idx|key|ms|s))?"
    r"|(event[_. ]?)?(date|datetime|timestamp)([_. ].*)?|(created|placed|occurred)[_. ]?(at|on)?"
)
BIRTH_NAME = re.compile(r"(?i)birth|born|\bdob\b")  # a date, but not of the row
_YEAR_AND_PART = r"^(19|20)\d\d[-_ /]?[QW]\d\d?$|^(19|20)\d\d[-_/]\d\d$"
_DAY_AND_MONTH = r"^\s*(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
_STAMP = r"^(1\d{9}(\d{3}){0,3}(\.\d+)?|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3})$"
_JUDGED_CELLS = 200  # of a column, to tell its form. More would take longer in a wide table


class TimeColumn(NamedTuple):
    form: str
    times: Array  # [rows], NaN where there is none
    is_date: bool  # False for numbers that only their column's name suggests to be times, such as a step or a month

    def lean(self) -> float:
        """From -1 to 1: of the steps from one row to the next, the share that rise less the share that fall."""
        steps = np.sign(np.diff(self.times[np.isfinite(self.times)]))
        return steps.sum() / np.count_nonzero(steps)

    def trend(self) -> float:
        """From -1 to 1: how the times go over the whole table. Sorted ones get -1 or 1, however many are equal."""
        lean = self.lean()
        return lean if abs(lean) == 1 else sort_keys.trend(self.times[np.isfinite(self.times)])


def time_column(table: Table, name: str) -> TimeColumn | None:
    """The column as times, if it holds dates or numbers that may be times, and at least two different ones."""
    readings = {form: read_times(table, name, form) for form in _possible_forms(table, name)}
    if not readings:
        return None
    # Of two ways to read a date, the right one makes the smaller steps.
    form = min(readings, key=lambda form: np.nansum(np.abs(np.diff(readings[form]))))
    times = readings[form]
    if len(np.unique(times[np.isfinite(times)])) < 2:
        return None
    return TimeColumn(form, times, is_date=form != NUMBER or _holds_stamps(table, name))


def _possible_forms(table: Table, name: str) -> list[str]:
    """The forms of time that the column's first cells fit. There are none for a column that cannot date its rows."""
    column = table.column(name)
    if BIRTH_NAME.search(name) or column.null_count() > len(column) / 2 or column.dtype == pl.Time:
        return []
    first_cells = column.drop_nulls().head(_JUDGED_CELLS)
    text = replace(table, decimal_comma=False).number_text(first_cells).drop_nulls()
    if text.is_empty():
        return []
    if text.str.contains(_YEAR_AND_PART).all():
        return [YEAR_FIRST]
    if text.str.contains(_DAY_AND_MONTH).all():
        return [DAY_FIRST, MONTH_FIRST]
    if column.dtype.is_temporal() or text.str.contains(DATE).all():
        return [ISO_8601]
    if (TIME_NAME.fullmatch(name) or _holds_stamps(table, name)) and Ranked.of(table, name).numeric:
        return [NUMBER]
    return []


def _holds_stamps(table: Table, name: str) -> bool:
    """Whether the column holds Unix times since 2001 in any unit, or dates such as 20240301, and is not named an id."""
    text = table.column(name).drop_nulls().head(_JUDGED_CELLS).cast(pl.String)
    return text.str.contains(_STAMP).all() and not ID_NAME.search(name)


def read_times(table: Table, name: str, form: str) -> Array:
    """Numbers [rows] that rise with the column's times, which are written in that form. NaN where there is none."""
    if name not in table.frame.columns:
        return np.full(len(table), np.nan)
    column = table.column(name)
    if column.dtype in (pl.Datetime, pl.Date):
        return table.times(name)
    if form == ISO_8601:
        return columns.times(objects.raw_values(column), name, None, {})
    if form == NUMBER:
        return table.number_text(column).cast(pl.Float64, strict=False).to_numpy()
    if form == YEAR_FIRST:
        year, part = _numbers_in(column, r"(\d{4})\D*(\d+)")
        return 100 * year + part
    if form == DAY_FIRST:
        day, month, year = _numbers_in(column, _DAY_AND_MONTH)
    else:
        month, day, year = _numbers_in(column, _DAY_AND_MONTH)
    return 10_000 * year + 100 * month + day


def _numbers_in(column: pl.Series, pattern: str) -> Array:
    """[groups, rows]: the number that each group of `pattern` matches in each cell, or NaN."""
    groups = column.cast(pl.String).str.extract_groups(pattern).struct.unnest()
    return groups.cast(pl.Float64).to_numpy().T
