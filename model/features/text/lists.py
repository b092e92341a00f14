"""What a raw value means where a list belongs. A CSV file holds a list as text, in the form of whatever wrote it."""

import contextlib
import itertools
import json
import re
from typing import Any

from ...data import values

_SEPARATORS = "|;,"  # a text without brackets is split at the first of these that it holds
_BRACKETS = ("[]", "{}")
# Round brackets also occur in names, so they make a list only around quotes or commas, or after the name of a type.
TUPLE = (
    r"""(?s)\((?:\s*['"].*|np\..*|[^()|;]*,[^()|;]*|)\)"""
    r"|(?:c|list|tuple|set|frozenset|array|List|Set|Vector|WrappedArray|ArraySeq)\(.*\)"
)
_NUMPY_SCALAR = r"""np\.\w+\(('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[^()]*+)\)"""  # such as np.int64(3)
_ITEM = r"""\s*(?:'(?P<single_quoted>(?:[^'\\]|\\.)*+)'|"(?P<double_quoted>(?:[^"\\]|\\.)*+)"|(?P<bare>[^,]+))"""
_OBJECT_START = r"""\{\s*(?:'[^']*'|"[^"]*")\s*:"""
_ESCAPE = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|.)"
_CONTROL_CHARACTERS = {"n": "\n", "r": "\r", "t": "\t"}
_MISSING_ITEMS = ("None", "NULL", "null", "nan", "")


def items(value: Any, most: int) -> list[Any]:
    """The first `most` items of a list, or of a text that spells one.

    A missing value has none, an object raises ValueError, and any other value is one item.
    """
    if isinstance(value, list):
        return value[:most]
    if values.is_missing(value):
        return []
    if isinstance(value, dict) or (isinstance(value, str) and re.match(_OBJECT_START, value.lstrip())):
        raise ValueError("is not a list: an object")
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    if text.endswith(")") and re.fullmatch(TUPLE, text):
        text = _tuple_as_list(text)
    if _is_bracketed(text):
        return _bracketed_items(text, most)
    for separator in _SEPARATORS:
        if separator in text:
            return text.split(separator, most)[:most]
    return [text][:most]


def _is_bracketed(text: str) -> bool:
    return text[:1] + text[-1:] in _BRACKETS


def _tuple_as_list(text: str) -> str:
    """Spell a text such as `(1, 2)`, `c(1, 2)` or `array([1, 2], dtype=int8)` as `[1, 2]`."""
    type_name, _, inner = text.removesuffix(")").partition("(")
    inner = re.sub(r", dtype=[^,]*$", "", inner)
    inner = inner.strip().removesuffix(",")
    if type_name and _is_bracketed(inner):
        return inner
    return f"[{inner}]"


def _bracketed_items(text: str, most: int) -> list[Any]:
    """The first `most` items of a list in brackets, as JSON, Python, NumPy, Spark or PostgreSQL prints it."""
    if "np." in text:
        text = re.sub(_NUMPY_SCALAR, r"\1", text)
    with contextlib.suppress(ValueError, RecursionError):
        return list(json.loads(text))[:most]
    inner = text[1:-1].strip()
    if re.fullmatch(r"[-\d.\s]*", inner):  # NumPy puts no commas between numbers
        numbers = inner.split(None, most)[:most]
        return [number.removesuffix(".") for number in numbers]
    matches = itertools.islice(re.finditer(_ITEM, inner), most)
    return [_item(match) for match in matches]


def _item(match: re.Match[str]) -> str | None:
    """The text of one match of `_ITEM`, without its quotes and escapes. None for a bare word such as NULL."""
    bare = match["bare"]
    if bare is not None:
        return None if bare.strip() in _MISSING_ITEMS else bare
    quoted = match["single_quoted"] or match["double_quoted"] or ""
    return re.sub(_ESCAPE, _unescaped, quoted)


def _unescaped(match: re.Match[str]) -> str:
    """The character that one match of `_ESCAPE`, a backslash and what follows it, stands for."""
    escape = match[1]
    if len(escape) > 1:  # x, u or U, and a code point in hexadecimal
        return chr(int(escape[1:], 16))
    return _CONTROL_CHARACTERS.get(escape, escape)
