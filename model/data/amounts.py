"""Numbers as people write them: $1,234.50, 1.234,50 €, CHF 1'234, (12.00), 15%."""

import re
from typing import Any

from . import values

_CODES = "USD EUR GBP JPY CNY INR CHF CAD AUD NZD SEK NOK DKK PLN CZK HUF BRL MXN ZAR KRW SGD HKD TRY RUB AED"
CURRENCY = rf"(?:[A-Z]{{0,2}}[$€£¥₹₩₽₺₪฿₫₦₱]|{_CODES.replace(' ', '|')}|kr\.?|zł|Kč|Ft|Rs\.?|Fr\.)"
_SPACE = r"[ \u00a0\u202f]"
_GROUPING = r"'\u2019 \u00a0\u202f"  # the marks that group thousands, whichever the decimal mark is
_SIGN = r"[+\-\u2212]"


def pattern(decimal: str, grouping: str) -> str:
    """The regular expression for an amount with these two marks. It captures the whole part and the fraction.

    Groups are of three digits, or of two and then three, as in India.
    """
    digits = rf"(?:\d{{1,3}}(?:[{grouping}{_GROUPING}]\d{{2,3}})*[{grouping}{_GROUPING}]\d{{3}}|\d+)"
    number = rf"({digits})(?:[{decimal}](\d+))?"
    return rf"^\(?{_SIGN}?(?:{CURRENCY}{_SPACE}?)?{_SIGN}?{number}(?:{_SPACE}?(?:{CURRENCY}|%))?\)?$"


_WITH_POINT = re.compile(pattern(".", ","))
_WITH_COMMA = re.compile(pattern(",", "."))


def amount(value: Any, decimal_comma: bool) -> float:
    """The number in an amount, or else in a plain value. Raises `ValueError` for one that is neither.

    A percentage is its number, not a hundredth of it. Brackets make it negative, as in accounts.
    """
    if not isinstance(value, str):
        return values.number(value)
    parts = (_WITH_COMMA if decimal_comma else _WITH_POINT).match(value.strip())
    if not parts:
        return values.number(value)
    whole, fraction = parts.groups("0")
    size = float(re.sub(r"\D", "", whole) + "." + fraction)
    return -size if re.search(r"[(\-\u2212]", value) else size
