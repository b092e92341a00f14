"""The names of columns: their words, the nearest to a misspelt one, and keys that are no column of the model."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable

from .values import shown

log = logging.getLogger(__name__)
_MAX_NAMED = 50  # unknown keys that get a warning; more must be data, such as a map's keys
_MAX_TRIED = 1000  # unknown keys for which the nearest column is sought, which is slow
_MAX_NAME_CHARACTERS = 200  # of a key that are compared and kept; it bounds the time and the memory
ID_NAME = re.compile(r"(?i:(^|[_. -])id)$|[a-z]I[dD]$|(?i:^id[_. -])")


def words_of(name: str) -> list[str]:
    """The words of a column's name in lower case, whether it is in snake case, in camel case or dotted."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def nearest(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `name` may be a misspelling of, whatever the letter case. None if none is close."""
    by_folded = {other.strip().casefold(): other for other in names}
    matches = difflib.get_close_matches(name[:_MAX_NAME_CHARACTERS].strip().casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def unknown_key_text(key: str, near: str | None) -> str:
    hint = f"; the nearest column is {shown(near)}" if near else ""
    return f"the key {shown(key)} is no column of the model, and is ignored{hint}"


class UnknownKeys:
    """Warns of each unknown key once, until so many are named that they must be data."""

    def __init__(self, columns: Collection[str]) -> None:
        self._columns = columns
        self._tried: set[str] = set()
        self.named: dict[str, str | None] = {}  # with the nearest column
        self.seen: set[str] = set()  # those of them that have come since its owner last cleared this

    def note(self, keys: Collection[str]) -> None:
        """Take note of keys that have come, and are no columns."""
        for key in keys:
            if len(self._tried) >= _MAX_TRIED:
                break
            if key[:_MAX_NAME_CHARACTERS] not in self._tried:
                self._meet(key)
        self.seen.update(self.named.keys() & keys)

    def _meet(self, key: str) -> None:
        """Warn of a new key, unless too many have been named."""
        name = key[:_MAX_NAME_CHARACTERS]
        self._tried.add(name)
        near = nearest(key, self._columns)
        limit = 2 * _MAX_NAMED if near else _MAX_NAMED  # a renamed column must not be crowded out
        if len(self.named) < limit:
            self.named[name] = near
            log.warning("%s", unknown_key_text(key, near))
