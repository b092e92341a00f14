"""Keys that are no column of the model."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable

from .values import shown

log = logging.getLogger(__name__)
_MOST_NAMED, _MOST_TRIED = 50, 1000
ID_NAME = re.compile(r"(?i:(^|[_. -])id)$|[a-z]I[dD]$")


def words_of(name: str) -> list[str]:
    """The words of a column's name in lower case, whether it is in snake case, in camel case or dotted."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def nearest(name: str, names: Iterable[str]) -> str | None:
    folded = {other.strip().casefold(): other for other in names}
    return next((folded[match] for match in difflib.get_close_matches(name[:200].strip().casefold(), folded, 1)), None)


def unknown_key_text(key: str, near: str | None) -> str:
    hint = f"; the nearest column is {shown(near)}" if near else ""
    return f"the key {shown(key)} is no column of the model, and is ignored{hint}"


class UnknownKeys:
    """Names each one once, until so many are named that they must be data."""

    def __init__(self, columns: Collection[str]) -> None:
        self._columns, self._tried = columns, set[str]()
        self.named: dict[str, str | None] = {}  # with the nearest column
        self.seen: set[str] = set()  # those of them that have come since its owner last cleared this

    def note(self, keys: Collection[str]) -> None:
        for key in keys if len(self._tried) < _MOST_TRIED else ():
            if key[:200] not in self._tried and len(self._tried) < _MOST_TRIED:
                self._tried.add(key[:200])
                near = nearest(key, self._columns)
                if len(self.named) < _MOST_NAMED * (2 if near else 1):  # a renamed column must not be crowded out
                    self.named[key[:200]] = near
                    log.warning("%s", unknown_key_text(key, near))
        self.seen.update(self.named.keys() & keys)
