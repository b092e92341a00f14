"""Arrow's extension types, which polars hands on unread, as plain columns.

pandas' periods and intervals become the text that pandas prints. So they are the same categories whether they come in
Parquet, in a frame, in a CSV file or in an event.
"""

import json
from typing import Any

import numpy as np
import polars as pl

# A period's number counts these units from 1970, as NumPy's times do. pandas before 2.2 had the capital letters.
_NUMPY_UNITS = {"Y": "Y", "A": "Y", "M": "M", "D": "D", "h": "h", "H": "h", "min": "m", "T": "m", "s": "s", "S": "s"}
_WEEKDAYS = "SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"
_WEEK_ZERO = np.datetime64("1969-12-28")  # pandas' week 0 ends on this Sunday, or on its own last day after it


def without_extension(column: pl.Series) -> pl.Series:
    """The column in a plain type. Any extension but periods and intervals is read as it is stored, such as bytes."""
    dtype = column.dtype
    if not isinstance(dtype, pl.BaseExtension):
        return column
    stored = column.ext.storage()
    if dtype.ext_name() == "pandas.period":
        frequency = json.loads(dtype.ext_metadata() or "{}").get("freq", "")
        texts = {number: _period_text(number, frequency) for number in stored.drop_nulls().unique()}
        return pl.Series(column.name, [texts.get(number) for number in stored], pl.String)
    if dtype.ext_name() == "pandas.interval":
        closed = json.loads(dtype.ext_metadata() or "{}").get("closed", "right")
        return pl.Series(column.name, [_interval_text(ends, closed) for ends in stored], pl.String)
    return stored


def _period_text(number: int, frequency: str) -> str:
    """What pandas prints for the period with this `number`, counted from 1970, such as 2024-03 or 2024Q1.

    `frequency` is such as M, 15min, Q-DEC or W-SUN. A period of a rare one, such as business days, stays a number.
    """
    unit, _, last_day = frequency.lstrip("0123456789").partition("-")
    if unit == "Q":
        years, quarter = divmod(number, 4)
        return f"{1970 + years}Q{quarter + 1}"
    if unit == "W" and last_day in _WEEKDAYS:
        end = _WEEK_ZERO + np.timedelta64(7 * number + _WEEKDAYS.index(last_day), "D")
        return f"{end - np.timedelta64(6, 'D')}/{end}"
    if unit not in _NUMPY_UNITS:
        return str(number)
    start = np.array(number).astype(f"datetime64[{_NUMPY_UNITS[unit]}]")
    text = str(start).replace("T", " ")
    return f"{text}:00" if _NUMPY_UNITS[unit] == "h" else text


def _interval_text(ends: dict[str, Any] | None, closed: str) -> str | None:
    """What pandas prints for an interval, such as (0, 10]. `closed` says which of its ends belong to it."""
    if ends is None or ends["left"] is None:
        return None
    opening = "[" if closed in ("left", "both") else "("
    closing = "]" if closed in ("right", "both") else ")"
    return f"{opening}{ends['left']}, {ends['right']}{closing}"
