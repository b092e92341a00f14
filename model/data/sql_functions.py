"""The functions that SQLite is given so that it computes as DuckDB does. `expressions.py` writes the calls to them.

Their arguments are SQLite's values: None, a number or a text. True and false arrive as 1 and 0. A function that cannot
read a value raises `ValueError` with a phrase that follows "a value".
"""

import math
import re
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from . import values

_MAX_INTEGER_CHARACTERS = 18  # every whole number this short fits SQLite's 64 bits
_MAX_FLOAT_DIGITS = 308  # the largest power of ten that a float holds
# As JSON writes one. Leading zeros, or more digits than 64 bits hold, make a code and no number.
_WRITTEN_NUMBER = re.compile(r"\s*-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*")


def as_number(value: Any) -> float | None:
    """Read a text as a number. A whole one stays whole, so that `//` and `%` treat it as an integer."""
    if not isinstance(value, str):
        return value
    is_whole = value.strip().removeprefix("-").isdecimal()
    if is_whole and len(value) <= _MAX_INTEGER_CHARACTERS:
        return int(value)
    return values.number(value)


def as_text(value: Any) -> str | None:
    return None if value is None else values.exact_spelling(value)


def as_flag(value: Any) -> float | None:
    """1 or 0 for any usual spelling of true or false, and None for a missing value."""
    flag = values.binary_word(value)
    if flag is None and not values.is_missing(value):
        raise ValueError(f"is not true or false: {values.shown(value)}")
    return flag


def coerced_by_type(value: Any, *operands: Any) -> Any:
    """One of a comparison's `operands`, ready to be compared: a text is read as a number if any operand is one."""
    meets_number = any(isinstance(operand, int | float) for operand in operands)
    if not (isinstance(value, str) and meets_number):
        return value
    if value.strip().lower() in ("true", "false"):
        return as_flag(value)
    return as_number(value)


def coerced_by_spelling(value: Any, *operands: Any) -> Any:
    """Make `value`, one of a comparison's `operands`, ready to be compared where "10" may be a number, as in CSV.

    The operands are compared as numbers if all are written as numbers, and otherwise as texts. It is called once for
    each operand, and None stays None.
    """
    texts = [operand for operand in operands if isinstance(operand, str)]
    if all(_WRITTEN_NUMBER.fullmatch(text) for text in texts):
        return as_number(value)
    return value if isinstance(value, str) else as_text(value)


def _remainder(number: float, divisor: float) -> float | None:
    """SQL's `%`, whose result has the sign of `number`."""
    if not divisor:
        return None
    size = abs(number) % abs(divisor)
    return -size if number < 0 else size


def _quotient(number: float, divisor: float) -> float | None:
    """DuckDB's `//`: two integers are divided and cut towards 0, and any other numbers are just divided."""
    if not divisor:
        return None
    if not (isinstance(number, int) and isinstance(divisor, int)):
        return number / divisor
    size = abs(number) // abs(divisor)
    signs_differ = (number < 0) != (divisor < 0)
    return -size if signs_differ else size


def _rounded(number: float, digits: int = 0) -> float:
    """Round to `digits` decimal places, with halves away from 0. The result has the type of `number`."""
    if not math.isfinite(number) or abs(digits) > _MAX_FLOAT_DIGITS:
        return number if digits > 0 else number * 0
    shifted = Decimal(repr(number)).scaleb(digits)
    rounded = shifted.to_integral_value(ROUND_HALF_UP).scaleb(-digits)
    return type(number)(rounded)


def _of_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with SQL's rule that any NULL argument gives NULL."""
    return lambda *numbers: None if None in numbers else function(*numbers)


def _of_text(function: Callable[[str], str]) -> Callable[[Any], str | None]:
    """`function` for any SQL value: NULL gives NULL, and a number is spelt as text first."""

    def of_value(value: Any) -> str | None:
        if value is None:
            return None
        return function(value if isinstance(value, str) else values.exact_spelling(value))

    return of_value


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "as_number": as_number,
    "as_text": as_text,
    "as_flag": as_flag,
    "coerced_by_type": coerced_by_type,
    "epoch": values.epoch_seconds,
    "remainder": _of_numbers(_remainder),
    "quotient": _of_numbers(_quotient),
    "rounded": _of_numbers(_rounded),
    "nearest_integer": _of_numbers(round),
    "lower": _of_text(str.lower),  # SQLite's own know only ASCII
    "upper": _of_text(str.upper),
}
# Of the functions that do not take just one argument. To SQLite, -1 is any count.
ARGUMENT_COUNTS = {"coerced_by_type": (-1,), "remainder": (2,), "quotient": (2,), "rounded": (1, 2)}
