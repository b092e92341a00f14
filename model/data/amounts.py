"""Numbers as people write them: $1,234.50, 1.234,50 €, CHF 1'234, (12.00), 15%."""

import re
from typing import Any

from . import values

_CODES = "USD EUR GBP JPY CNY INR CHF CAD AUD NZD SEK NOK DKK PLN CZK HUF BRL MXN ZAR KRW SGD HKD TRY RUB AED"
CURRENCY = rf"(?:[A-Z]{{0,2}}[$€£¥₹₩₽₺₪฿₫₦₱]|{_CODES.replace(' ', '|')}|kr\.?|zł|Kč|Ft|Rs\.?|Fr\.)"
_SPACE, _GROUPING, _SIGN = r"[ \u00a0\u202f]", r"'\u2019 \u00a0\u202f", r"[+\-\u2212]"


def pattern(decimal: str, grouping: str) -> str:
    """Groups are of three digits, or of two and then three, as in India."""
    digits = rf"(?:\d{{1,3}}(?:[{grouping}{_GROUPING}]\d{{2,3}})*[{grouping}{_GROUPING}]\d{{3}}|\d+)"
    number = rf"({digits})(?:[{decimal}](\d+))?"
    return rf"^\(?{_SIGN}?(?:{CURRENCY}{_SPACE}?)?{_SIGN}?{number}(?:{_SPACE}?(?:{CURRENCY}|%))?\)?$"


_PATTERNS = re.compile(pattern(".", ",")), re.compile(pattern(",", "."))


def amount(value: Any, decimal_comma: bool) -> float:
    """A percentage is its number, not a hundredth of it. Brackets make it negative, as in accounts."""
    if not (isinstance(value, str) and (parts := _PATTERNS[decimal_comma].match(text := value.strip()))):
        return values.number(value)
    size = float(re.sub(r"\D", "", parts[1]) + "." + (parts[2] or "0"))
    return -size if re.search(r"[(\-\u2212]", text) else size
