"""What SQLite is given in order to compute as DuckDB does. Each function raises `ValueError` with the reason."""

import math
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from ...model.data import values


def as_number(value: Any) -> float | None:
    if not isinstance(value, str):
        return value
    return int(value) if value.strip().removeprefix("-").isdecimal() and len(value) < 19 else values.number(value)


def as_text(value: Any) -> str | None:
    return None if value is None else values.exact_spelling(value)


def as_flag(value: Any) -> float | None:
    if (flag := values.binary_word(value)) is None and not values.is_missing(value):
        raise ValueError(f"is not true or false: {values.shown(value)}")
    return flag


def as_the_others(value: Any, *others: Any) -> Any:
    """Text that is compared with a number is read as one. True and false reach SQLite as numbers."""
    if not isinstance(value, str) or not any(isinstance(other, int | float) for other in others):
        return value
    return as_flag(value) if value.strip().lower() in ("true", "false") else as_number(value)


def _remainder(number: float, divisor: float) -> float | None:
    return abs(number) % abs(divisor) * (-1 if number < 0 else 1) if divisor else None


def _quotient(number: float, divisor: float) -> float | None:
    if not divisor:
        return None
    if isinstance(number, int) and isinstance(divisor, int):
        return abs(number) // abs(divisor) * (-1 if (number < 0) != (divisor < 0) else 1)
    return number / divisor


def _rounded(number: float, digits: int = 0) -> float:
    if not math.isfinite(number) or abs(digits) > 308:
        return number if digits > 0 else number * 0
    return type(number)(Decimal(repr(number)).scaleb(digits).to_integral_value(ROUND_HALF_UP).scaleb(-digits))


def _of_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: None if None in numbers else function(*numbers)


def _of_text(function: Callable[[str], str]) -> Callable[[Any], str | None]:
    return lambda value: None if value is None else function(value if isinstance(value, str) else str(as_text(value)))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "as_number": as_number,
    "as_text": as_text,
    "as_flag": as_flag,
    "as_the_others": as_the_others,
    "epoch": values.epoch_seconds,
    "remainder": _of_numbers(_remainder),
    "quotient": _of_numbers(_quotient),
    "rounded": _of_numbers(_rounded),
    "nearest_integer": _of_numbers(round),
    "lower": _of_text(str.lower),  # SQLite's own know only ASCII
    "upper": _of_text(str.upper),
}
