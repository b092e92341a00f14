"""Numbers in a time column that are no Unix times."""

import polars as pl

from ...model.errors import DeepGBMError

_YEAR, _MONTH, _DAY = r"(19|20)\d\d", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_HOUR, _SIXTY = r"([01]\d|2[0-3])", r"[0-5]\d"
_FORMATS = {
    "%Y": _YEAR,
    "%Y%m": _YEAR + _MONTH,
    "%Y%m%d": _YEAR + _MONTH + _DAY,
    "%Y%m%d%H": _YEAR + _MONTH + _DAY + _HOUR,
    "%Y%m%d%H%M": _YEAR + _MONTH + _DAY + _HOUR + _SIXTY,
    "%Y%m%d%H%M%S": _YEAR + _MONTH + _DAY + _HOUR + _SIXTY * 2,
    "%Y%m%d%H%M%S%f": _YEAR + _MONTH + _DAY + _HOUR + _SIXTY * 2 + r"\d{3}",
    "%y%m%d": r"\d\d" + _MONTH + _DAY,
    "%y%m%d%H": r"\d\d" + _MONTH + _DAY + _HOUR,
    "%d%m%Y": "(0?[1-9]|[12]\\d|3[01])" + _MONTH + _YEAR,
    "%m%d%Y": "(0?[1-9]|1[0-2])" + _DAY + _YEAR,
    "excel": r"(3[3-9]|4\d|5[0-4])\d{3}(\.\d+)?",  # from 1990 to 2050
    "days": r"(1\d|2[0-5])\d{3}",
}
_SHARE = 0.99  # a warehouse marks an unknown date with one such as 99991231


def refuse_ambiguous(text: pl.Series, flag: str) -> None:
    if not len(text := text.drop_nulls()):
        return
    for time_format, pattern in _FORMATS.items():
        if text.str.contains(rf"^({pattern})(\.0+)?$").sum() >= _SHARE * len(text):
            raise DeepGBMError(
                f"the times in {flag} {text.name!r}, such as {text[0]}, look like dates and not like Unix times; "
                f"give --time-format {time_format}, or --time-format seconds if they count seconds"
            )
