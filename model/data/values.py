"""What one raw value means. Tables and events both come through here, so that they cannot disagree.

Each function raises `ValueError` with a phrase that follows the field's name.
"""

import functools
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
_CACHED_CATEGORIES = 65_536  # hashes kept for a column; it bounds the memory where values do not recur
_CACHED_LABELS = 1024  # spellings of the classes; several for each of the most that a model may have
_CACHED_LENGTH = 128  # characters; a longer value would take much of that memory
_SHOWN_CHARACTERS = 60  # of a value in a message, so that the message fits a line or two
_MAX_FLOAT32_WITH_FRACTION = 2**23  # a larger float32 is a whole number
_MAX_UNIX_SECONDS = 1e11  # about the year 5000; a larger Unix time is in milli-, micro- or nanoseconds
_MAX_UNIX_TIME = 1e20  # the same, in nanoseconds


def shown(value: Any) -> str:
    """A value, short and printable enough for a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value[:_SHOWN_CHARACTERS] if isinstance(value, str) else value)
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."


def is_missing(value: Any, words: Collection[str] = MISSING_WORDS) -> bool:
    """Whether `value` is None, NaN, a blank text, or one of the lower-case `words` in any case."""
    if isinstance(value, str):
        text = value.strip().lower()
        return text in words or not text
    return value is None or (isinstance(value, float) and math.isnan(value))


def number(value: Any) -> float:
    """`value` as a float: NaN if it is missing, and infinite if it is too large for one."""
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
    """`text` in a lower case that is the same for it and for its capitals, in any language."""
    if text.isascii():
        return text.lower()
    return _LOST_IN_CAPITALS.sub(lambda found: _AS_IN_CAPITALS.get(found[0], ""), _INVISIBLE.sub("", text).casefold())


def _narrowed(text: str) -> str:
    """Undo the widening of a float32 in a decimal text: 0.1 for 0.10000000149011612. Other texts stay."""
    if len(text) <= _LONG_DECIMAL:
        return text
    value = float(text)
    if not (abs(value) < _MAX_FLOAT32_WITH_FRACTION and repr(value) == text):
        return text
    narrow = np.float32(value)
    return repr(float(str(narrow))) if float(narrow) == value else text


def spelling(value: Any) -> str:
    """A scalar as text, with one spelling for 7, 7.0 and "7.0". Missing is the empty text."""
    if type(value) is int or (type(value) is str and "." not in value):  # the usual id, many times as fast
        return str(value).strip()
    if isinstance(value, list | dict):
        raise ValueError(f"is not a single value: {shown(value)}")
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return str(int(value)) if value.is_integer() else _narrowed(repr(value))
    text = "" if value is None else str(value).strip()
    return _narrowed(text.rstrip("0").rstrip(".")) if _DECIMAL.fullmatch(text) else text


def exact_spelling(value: Any) -> str:
    """A scalar as text. 7, 7.0 and "7.0" have one spelling, but the texts "3.10" and "3.1" stay two."""
    if not isinstance(value, str) or "." not in value:
        return spelling(value)
    text = value.strip()
    if not _DECIMAL.fullmatch(text):
        return text
    whole = _WHOLE_DECIMAL.fullmatch(text)
    return whole[1] if whole else _narrowed(text)


def category(value: Any, spell: Callable[[Any], str] = spelling) -> str:
    """The text that names a category: as `spell` gives it, but true and false in any letter case are 1 and 0.

    Odd spaces and invisible characters do not count, so what looks alike in print is alike.
    """
    if isinstance(value, str) and not value.isascii():
        value = _SPACES.sub(" ", _INVISIBLE.sub("", value)).replace("\u200b", "")
    text = spell(value)
    return _TRUTH_WORDS.get(text.lower(), text)


def class_key(value: Any, spell: Callable[[Any], str] = exact_spelling) -> str:
    """A label without its letter case and its way of writing accents. Labels with the same key are one class."""
    return folded(unicodedata.normalize("NFC", category(value, spell)))


class CategoryHashes(dict[Any, int]):
    """Maps a raw value of one column to its 64-bit id. A dictionary, because hits then cost no Python call."""

    def __init__(self, column: str, read: Callable[[Any], str] = category) -> None:
        self._read = read
        self._seed = xxhash.xxh3_64_intdigest(column.encode(errors="surrogatepass"))

    def of(self, value: Any) -> int:
        """The hash of `value`, without the cache."""
        return xxhash.xxh3_64_intdigest(self._read(value).encode(errors="surrogatepass"), self._seed)

    def __missing__(self, value: Any) -> int:
        """Hash a value that is not in the cache, and keep it there unless it is long. A full cache is emptied."""
        hashed = self.of(value)
        if len(str(value)) <= _CACHED_LENGTH:
            if len(self) >= _CACHED_CATEGORIES:
                self.clear()
            self[value] = hashed
        return hashed


def id_hashes(ids: Sequence[Any], spell: Callable[[Any], str]) -> Array:
    """The hashes, uint64 [n], by which events and labels are joined. A missing id gets 0."""
    if set(map(type, ids)) == {int}:  # the usual ids, several times as fast
        return np.fromiter(map(xxhash.xxh3_64_intdigest, map(b"%d".__mod__, ids)), np.uint64, len(ids))
    texts = map(spell, ids)
    hashes = [xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) if text else 0 for text in texts]
    return np.array(hashes, np.uint64)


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
        """A regression has no `classes`, and may need `nonnegative` labels. `missing` are the words for no label."""
        self._classes = classes
        self._missing = missing
        self._spell = spell
        self._nonnegative = nonnegative
        self._indices = {class_key(name, spell): float(index) for index, name in enumerate(classes)}
        self._read_cached = functools.lru_cache(_CACHED_LABELS)(self.__call__)

    def all(self, raw: Sequence[Any] | Array) -> Array:
        """Read a whole column to floats [n], quickly. It raises if any label needs a closer look, and names none."""
        if self._classes:
            raw = raw.tolist() if isinstance(raw, np.ndarray) else raw
            return np.fromiter(map(self._read_cached, raw), np.float64, len(raw))
        numbers = np.array(raw, np.float64)  # a copy, since the rows outlast the caller's array
        if numbers.ndim != 1 or (np.abs(numbers) > LARGEST_NUMBER).any() or (self._nonnegative and (numbers < 0).any()):
            raise ValueError("a label is not a usable number")
        return numbers

    def __call__(self, value: Any) -> float:
        if is_missing(value, self._missing):
            return math.nan
        return self._class_index(value) if self._classes else self._number(value)

    def _number(self, value: Any) -> float:
        """A regression's label, which must be one that its loss can learn."""
        label = number(value)
        if abs(label) > LARGEST_NUMBER:
            raise ValueError(f"is too large: {shown(value)}")
        if self._nonnegative and label < 0:
            raise ValueError(f"is negative, which only a model with --loss squared can learn: {label:g}")
        return label

    def _class_index(self, value: Any) -> float:
        """The index of a label's class. The classes 0 and 1 take every usual spelling of no and yes."""
        if self._classes == BINARY_CLASSES:
            index = binary_word(value)
            expected = "0/1, -1/1, true/false or yes/no"
        else:
            index = self._indices.get(class_key(value, self._spell))
            expected = "one of the model's classes"
        if index is None:
            raise ValueError(f"is not {expected}: {shown(value)}")
        return index


def epoch_seconds(value: Any, time_format: str | None = None) -> float:
    """Seconds since 1970, from ISO 8601 text, text in `time_format` or a Unix time. Without a zone it is UTC."""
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


def unix_seconds(counts: list[int]) -> Array:
    """Whole Unix times in seconds, as `epoch_seconds` reads each. Raises `ValueError` if one is out of range."""
    seconds = np.array(counts, np.float64)
    if not (np.abs(seconds) < _MAX_UNIX_TIME).all():
        raise ValueError
    while (is_finer := np.abs(seconds) >= _MAX_UNIX_SECONDS).any():
        seconds[is_finer] /= 1000
    return seconds


def _parse_time(text: str, time_format: str | None) -> datetime | float:
    """A date-time, or for a number its seconds since 1970. ISO 8601 is read whatever the `time_format`."""
    try:
        if time_format and time_format not in COUNTED_TIMES:
            return datetime.strptime(text, time_format)
        # ISO 8601's basic form would read the Unix time 1701011234 as the year 1701.
        count = float(text)
    except ValueError:
        return _written_time(text)
    if not abs(count) < _MAX_UNIX_TIME:
        raise ValueError(text)
    if time_format in ("days", "excel"):
        unit_seconds, seconds_to_1970 = COUNTED_TIMES[time_format]
        return count * unit_seconds - seconds_to_1970
    while abs(count) >= _MAX_UNIX_SECONDS:
        count /= 1000
    return count


def _written_time(text: str) -> datetime:
    """Parse ISO 8601, also with slashes, no leading zeros, AM or PM, or a zone after a space or by name."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        parts = _WAREHOUSE_TIME.fullmatch(text)
        if not parts:
            raise
    year, month, day, clock, a_or_p, offset, zone = parts.groups("")
    clock = re.sub(r"(?<![\d.,])\d(?!\d)", r"0\g<0>", clock or "00")  # 9:5 becomes 09:05
    moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}{'Z' if offset.isalpha() else offset}")
    if a_or_p:
        if not 1 <= moment.hour <= 12:
            raise ValueError(text)
        moment = moment.replace(hour=moment.hour % 12 + (12 if a_or_p in "Pp" else 0))
    if not zone:
        return moment
    # GMT+1 and CST mean different things to different programs.
    is_ambiguous = text.endswith(offset + zone) if offset else "/" not in zone
    if is_ambiguous:
        raise ValueError(text)
    if offset:
        return moment
    try:
        return moment.replace(tzinfo=ZoneInfo(zone))
    except (KeyError, OSError):
        raise ValueError(text) from None
