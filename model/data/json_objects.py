"""One JSON object, from an event or a line of a table, to a flat dictionary."""

import json
from typing import Any

import msgspec

MAX_NESTING = 32  # levels; far below what would exhaust Python's stack
_MAX_NAME_CHARACTERS = 2**22  # of all dotted names: each repeats the keys above it
_TOO_DEEP = f"JSON is nested more than {MAX_NESTING} levels deep"
_SCALARS = frozenset({str, int, float, bool, type(None)})
_decode = msgspec.json.Decoder().decode


def parse_object(data: bytes) -> dict[str, Any]:
    """Parse a JSON object, which may hold NaN. Raises `ValueError` with the reason if `data` is none."""
    try:
        try:
            parsed = _decode(data)
        except ValueError:
            # Python's json.dumps writes NaN, which is not JSON and which only the slower parser takes.
            parsed = json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("the bytes are not UTF-8") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"broken JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError("the JSON is not an object")
    return parsed


def flatten(nested: dict[str, Any], whole: frozenset[str] = frozenset()) -> dict[str, Any]:
    """Give nested fields their dotted names. An object named in `whole` is left as it is.

    Raises `ValueError` for nesting that is too deep, or names that are too long. What is flat already is not copied.
    """
    if _SCALARS.issuperset(map(type, nested.values())):
        return nested
    flat: dict[str, Any] = {}
    prefix_characters = 0

    def visit(fields: dict[str, Any], prefix: str, depth: int) -> None:
        nonlocal prefix_characters
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        prefix_characters += len(prefix) * len(fields)
        if prefix_characters > _MAX_NAME_CHARACTERS:
            raise ValueError(f"the dotted names of the nested fields exceed {_MAX_NAME_CHARACTERS:,} characters")
        for key, value in fields.items():
            name = f"{prefix}{key}"  # a key in Python may be a number
            if type(value) in _SCALARS:
                flat[name] = value
            elif isinstance(value, dict) and name not in whole:
                visit(value, name + ".", depth + 1)
            else:
                flat[name] = value
                if isinstance(value, list | dict):
                    _check_depth(value, depth + 1)

    visit(nested, "", 1)
    return flat


def _check_depth(container: list[Any] | dict[str, Any], depth: int) -> None:
    """Raise `ValueError` if `container`, which lies `depth` levels deep, nests beyond the limit."""
    if depth > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    for value in container.values() if isinstance(container, dict) else container:
        if isinstance(value, list | dict):
            _check_depth(value, depth + 1)
