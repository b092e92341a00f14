"""Refuses a time column whose numbers look like dates, such as 20240301. They would be misread as Unix times."""

import polars as pl

from ...model.errors import DeepGBMError

_YEAR = r"(19|20)\d\d"
_MONTH = r"(0[1-9]|1[0-2])"
_DAY = r"(0[1-9]|[12]\d|3[01])"
_HOUR = r"([01]\d|2[0-3])"
_SIXTY = r"[0-5]\d"
# What the numbers look like in each --time-format. The first that fits is suggested.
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
_FITTING_SHARE = 0.99  # of the cells. Not all, since a warehouse marks an unknown date with one such as 99991231


def refuse_ambiguous(text: pl.Series, flag: str) -> None:
    """Refuse the column that `flag` names, given as text, if nearly all of it fits one format of dates."""
    text = text.drop_nulls()
    if text.is_empty():
        return
    for time_format, pattern in _FORMATS.items():
        if text.str.contains(rf"^({pattern})(\.0+)?$").sum() >= _FITTING_SHARE * len(text):
            raise DeepGBMError(
                f"the times in {flag} {text.name!r}, such as {text[0]}, look like dates and not like Unix times; "
                f"give --time-format {time_format}, or --time-format seconds if they count seconds"
            )
