"""Lengths of time as people write them: seconds, or numbers with units such as `90s`, `1h30m` and `30d`."""

import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator

_SECONDS = {"w": 604_800.0, "d": 86_400.0, "h": 3600.0, "ms": 0.001, "m": 60.0, "s": 1.0}
_TERM = re.compile(rf"(\d+(?:\.\d+)?) ?({'|'.join(_SECONDS)}) ?")


def _in_seconds(value: Any) -> Any:
    """Read a text as seconds. Any other value is left for pydantic to check."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    terms = _TERM.findall(value)
    leftover = _TERM.sub("", value).strip()
    if not terms or leftover:
        raise ValueError("give seconds, or a number with one of the units ms, s, m, h, d and w, such as 30d")
    return sum(float(number) * _SECONDS[unit] for number, unit in terms)


def spelled(seconds: float) -> str:
    """A duration as a flag takes it, such as `1.5h`: in days, hours, minutes or seconds, to three digits."""
    unit = next((unit for unit in "dhm" if seconds >= _SECONDS[unit]), "s")
    rounded = float(f"{seconds / _SECONDS[unit]:.3g}")
    return f"{rounded:g}{unit}"


READS_UNITS = BeforeValidator(_in_seconds)
Duration = Annotated[float, READS_UNITS]
