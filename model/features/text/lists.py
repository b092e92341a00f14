"""What a raw value means where a list belongs. A CSV file holds a list as text, in the form of whatever wrote it."""

import contextlib
import itertools
import json
import re
from typing import Any

from ...data import values

_SEPARATORS = "|;,"  # a text is split at the first of these that it holds
_BRACKETS = "[]", "{}"
# Round brackets also occur in names, so they make a list only around quotes or commas, or after the name of a type.
TUPLE = (
    r"""(?s)\((?:\s*['"].*|np\..*|[^()|;]*,[^()|;]*|)\)"""
    r"|(?:c|list|tuple|set|frozenset|array|List|Set|Vector|WrappedArray|ArraySeq)\(.*\)"
)
_NUMPY_SCALAR = r"""np\.\w+\(('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[^()]*+)\)"""
_ITEM = r"""\s*(?:'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)"|([^,]+))"""
_OBJECT = r"""\{\s*(?:'[^']*'|"[^"]*")\s*:"""
_ESCAPE = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|.)"
_NO_ITEM = "None", "NULL", "null", "nan", ""


def items(value: Any, most: int) -> list[Any]:
    """The first `most` items of a list, or of a text that spells one. Any other value is one item."""
    if isinstance(value, list):
        return value[:most]
    if values.is_missing(value):
        return []
    if isinstance(value, dict) or (isinstance(value, str) and re.match(_OBJECT, value.lstrip())):
        raise ValueError("is not a list: an object")
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    if text[-1] == ")" and re.fullmatch(TUPLE, text):
        inner = re.sub(r", dtype=[^,]*$", "", text[text.index("(") + 1 : -1]).strip().removesuffix(",")
        text = inner if text[0] != "(" and inner[:1] + inner[-1:] in _BRACKETS else f"[{inner}]"
    if text[0] + text[-1] in _BRACKETS:
        return _bracketed(text, most)
    separator = next((separator for separator in _SEPARATORS if separator in text), _SEPARATORS[0])
    return text.split(separator, most)[:most]


def _bracketed(text: str, most: int) -> list[Any]:
    """As JSON, Python, NumPy, Spark and PostgreSQL print a list."""
    text = re.sub(_NUMPY_SCALAR, r"\1", text) if "np." in text else text
    with contextlib.suppress(ValueError, RecursionError):
        return list(json.loads(text))[:most]
    if re.fullmatch(r"[-\d.\s]*", inner := text[1:-1].strip()):  # NumPy puts no commas between numbers
        return [number.removesuffix(".") for number in inner.split(None, most)[:most]]
    return [_item(match) for match in itertools.islice(re.finditer(_ITEM, inner), most)]


def _item(match: re.Match[str]) -> str | None:
    if (bare := match[3]) is not None:
        return None if bare.strip() in _NO_ITEM else bare
    return re.sub(_ESCAPE, _unescaped, match[1] or match[2] or "")


def _unescaped(match: re.Match[str]) -> str:
    escape = match[1]
    return chr(int(escape[1:], 16)) if len(escape) > 1 else {"n": "\n", "r": "\r", "t": "\t"}.get(escape, escape)
