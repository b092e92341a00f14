"""What one raw value means. Tables and events both come through here, so that they cannot disagree.

Each function raises `ValueError` with a phrase that follows the field's name.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import xxhash

from ..arrays import Array

MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "null", "nan", "?", "\\n"})
BINARY_CLASSES = ("0", "1")
LARGEST_NUMBER = 1e30  # leaves float32 room for the arithmetic that follows

_BINARY_WORDS = {"0": 0.0, "-1": 0.0, "no": 0.0, "n": 0.0, "f": 0.0} | dict.fromkeys(("1", "+1", "yes", "y", "t"), 1.0)
_TRUTH_WORDS = {"true": "1", "false": "0"}
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)\.\d+")
_WHOLE_DECIMAL = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_WAREHOUSE_TIME = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)(?:[T ](\d[\d:.,]*)(?: ?([AaPp])[Mm]\b)?)?"
    r" ?(Z|UTC|GMT|[+-][\d:]+)? ?\[?([\w/+-]+)?]?"
)
_PADDED_BASE64 = re.compile(r"(?:[A-Za-z\d+/]{4}){0,5}[A-Za-z\d+/]{2}(?:==|[A-Za-z\d+/]=)")
BASE64_ADVICE = (
    "Kafka Connect writes decimals in Base64, which cannot be read without their scale: set the converter's "
    "decimal.format to NUMERIC, or Debezium's decimal.handling.mode to double"
)
_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_INVISIBLE = re.compile("[\u00ad\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
# What capitals do not show: whether a Turkish i has its dot, and the accents of Greek.
_LOST_IN_CAPITALS = re.compile("[\u0131\u03ac-\u03af\u03cc-\u03ce]|(?<=i)\u0307")
_AS_IN_CAPITALS = dict(
    zip("\u0131\u03ac\u03ad\u03ae\u03af\u03cc\u03cd\u03ce", "i\u03b1\u03b5\u03b7\u03b9\u03bf\u03c5\u03c9", strict=True)
)
_LONG_DECIMAL = 14  # characters. A float32 that was widened has more, and what people write has fewer
# Formats that are no strptime format: the seconds in a unit, and the seconds from their start to 1970.
COUNTED_TIMES = {"seconds": (1, 0), "days": (86_400, 0), "excel": (86_400, 25_569 * 86_400)}
_CACHED_CATEGORIES = 65_536
_CACHED_LENGTH = 128


def shown(value: Any) -> str:
    """A value, short and printable enough for a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def is_missing(value: Any, words: Collection[str] = MISSING_WORDS) -> bool:
    if isinstance(value, str):
        return (text := value.strip().lower()) in words or not text
    return value is None or (isinstance(value, float) and math.isnan(value))


def number(value: Any) -> float:
    if is_missing(value):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except (TypeError, ValueError):
        advice = f". {BASE64_ADVICE}" if isinstance(value, str) and _PADDED_BASE64.fullmatch(value) else ""
        raise ValueError(f"is not a number: {shown(value)}{advice}") from None


def folded(text: str) -> str:
    """The same for a text and its capitals, in any language."""
    if text.isascii():
        return text.lower()
    return _LOST_IN_CAPITALS.sub(lambda found: _AS_IN_CAPITALS.get(found[0], ""), _INVISIBLE.sub("", text).casefold())


def _narrowed(text: str) -> str:
    """0.1 for 0.10000000149011612, which is what a float32 makes of it."""
    if len(text) > _LONG_DECIMAL and abs(value := float(text)) < 2**23 and repr(value) == text:
        return repr(float(str(narrow))) if float(narrow := np.float32(value)) == value else text
    return text


def spelling(value: Any) -> str:
    """A scalar as text, with one spelling for 7, 7.0 and "7.0". Missing is the empty text."""
    if type(value) is int or (type(value) is str and "." not in value):  # the usual id, many times as fast
        return str(value).strip()
    if isinstance(value, list | dict):
        raise ValueError(f"is not a single value: {shown(value)}")
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else _narrowed(repr(value))
    text = "" if value is None else str(value).strip()
    return _narrowed(text.rstrip("0").rstrip(".")) if _DECIMAL.fullmatch(text) else text


def exact_spelling(value: Any) -> str:
    """As `spelling`, but the texts "3.10" and "3.1" stay two."""
    if not isinstance(value, str) or "." not in value:
        return spelling(value)
    if not _DECIMAL.fullmatch(text := value.strip()):
        return text
    return whole[1] if (whole := _WHOLE_DECIMAL.fullmatch(text)) else _narrowed(text)


def category(value: Any, spell: Callable[[Any], str] = spelling) -> str:
    """As `spell`, and true and false in any letter case are 1 and 0. What looks alike in print is alike."""
    if isinstance(value, str) and not value.isascii():
        value = _SPACES.sub(" ", _INVISIBLE.sub("", value)).replace("\u200b", "")
    text = spell(value)
    return _TRUTH_WORDS.get(text.lower(), text)


def class_key(value: Any, spell: Callable[[Any], str] = exact_spelling) -> str:
    """Labels with the same key are one class."""
    return folded(unicodedata.normalize("NFC", category(value, spell)))


class CategoryHashes(dict[Any, int]):
    """Maps a raw value of one column to its 64-bit id. A dictionary, because hits then cost no Python call."""

    def __init__(self, column: str, read: Callable[[Any], str] = category) -> None:
        self._read = read
        self._seed = xxhash.xxh3_64_intdigest(column.encode(errors="surrogatepass"))

    def of(self, value: Any) -> int:
        return xxhash.xxh3_64_intdigest(self._read(value).encode(errors="surrogatepass"), self._seed)

    def __missing__(self, value: Any) -> int:
        hashed = self.of(value)
        if len(str(value)) <= _CACHED_LENGTH:
            if len(self) >= _CACHED_CATEGORIES:
                self.clear()
            self[value] = hashed
        return hashed


def id_hashes(ids: Sequence[Any], spell: Callable[[Any], str]) -> Array:
    """What events and labels are joined by. A missing id is 0."""
    names = map(spell, ids)
    return np.array([xxhash.xxh3_64_intdigest(n.encode(errors="surrogatepass")) if n else 0 for n in names], np.uint64)


def binary_word(value: Any) -> float | None:
    """0 or 1 for the usual spellings of a binary label, else None."""
    return _BINARY_WORDS.get(category(value).lower())


class LabelReader:
    """Turns a raw label into the value or the index of its class; NaN means no label."""

    def __init__(
        self,
        classes: tuple[str, ...],
        missing: Collection[str] = MISSING_WORDS,
        spell: Callable[[Any], str] = spelling,
        nonnegative: bool = False,
    ) -> None:
        self._classes, self._missing, self._spell, self._nonnegative = classes, missing, spell, nonnegative
        self._indices = {class_key(name, spell): float(index) for index, name in enumerate(classes)}

    def all(self, raw: Sequence[Any] | Array) -> Array:
        """The quick way for a column in which every label is good. It raises for any other."""
        if self._classes:
            raw = raw.tolist() if isinstance(raw, np.ndarray) else raw
            labels = {value: self(value) for value in set(raw)}
            return np.fromiter(map(labels.__getitem__, raw), np.float64, len(raw))
        numbers = np.asarray(raw, np.float64)
        if numbers.ndim != 1 or (np.abs(numbers) > LARGEST_NUMBER).any() or (self._nonnegative and (numbers < 0).any()):
            raise ValueError("a label is not a usable number")
        return numbers

    def __call__(self, value: Any) -> float:
        if is_missing(value, self._missing):
            return math.nan
        if not self._classes:
            if abs(label := number(value)) > LARGEST_NUMBER:
                raise ValueError(f"is too large: {shown(value)}")
            if self._nonnegative and label < 0:
                raise ValueError(f"is negative, which only a model with --loss squared can learn: {label:g}")
            return label
        if self._classes == BINARY_CLASSES:
            if (label := binary_word(value)) is None:
                raise ValueError(f"is not 0/1, -1/1, true/false or yes/no: {shown(value)}")
            return label
        if (label := self._indices.get(class_key(value, self._spell))) is None:
            raise ValueError(f"is not one of the model's classes: {shown(value)}")
        return label


def epoch_seconds(value: Any, time_format: str | None = None) -> float:
    """A moment from ISO 8601 text, text in `time_format` or a Unix time. Without a zone it is UTC."""
    if is_missing(value):
        return math.nan
    try:
        moment = value if isinstance(value, datetime) else _parse_time(spelling(value), time_format)
    except ValueError:
        expected = f"a time in the format {time_format!r}" if time_format else "an ISO 8601 or Unix time"
        raise ValueError(f"is not {expected}: {shown(value)}") from None
    if not isinstance(moment, datetime):
        return moment
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parse_time(text: str, time_format: str | None) -> datetime | float:
    try:
        if time_format and time_format not in COUNTED_TIMES:
            return datetime.strptime(text, time_format)
        # ISO 8601's basic form would read the Unix time 1701011234 as the year 1701.
        seconds = float(text)
    except ValueError:
        return _written_time(text)
    if not abs(seconds) < 1e20:
        raise ValueError(text)
    if time_format in ("days", "excel"):
        return seconds * COUNTED_TIMES[time_format][0] - COUNTED_TIMES[time_format][1]
    while abs(seconds) >= 1e11:  # beyond the year 5000: milli-, micro- or nanoseconds
        seconds /= 1000
    return seconds


def _written_time(text: str) -> datetime:
    """ISO 8601, also with slashes, without leading zeros, or with a zone after a space or by name."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if not (parts := _WAREHOUSE_TIME.fullmatch(text)):
            raise
    year, month, day, clock, half, offset, zone = parts.groups("")
    clock = re.sub(r"(?<![\d.,])\d(?!\d)", r"0\g<0>", clock or "00")
    moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}{'Z' if offset.isalpha() else offset}")
    if half:
        if not 1 <= moment.hour <= 12:
            raise ValueError(text)
        moment = moment.replace(hour=moment.hour % 12 + 12 * (half in "Pp"))
    if offset and not (zone and text.endswith(offset + zone)):
        return moment
    if offset or (zone and "/" not in zone):  # GMT+1 or CST, which mean different things to different programs
        raise ValueError(text)
    try:
        return moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment
    except (KeyError, OSError):
        raise ValueError(text) from None
