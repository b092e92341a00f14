"""Keys that are no column of the model."""

import difflib
import logging
from collections.abc import Collection, Iterable

from .values import shown

log = logging.getLogger(__name__)
_MOST_NAMED = 50


def nearest(name: str, names: Iterable[str]) -> str | None:
    folded = {other.strip().casefold(): other for other in names}
    return next((folded[match] for match in difflib.get_close_matches(name[:200].strip().casefold(), folded, 1)), None)


class UnknownKeys:
    """Names each one once, until so many are named that they must be data."""

    def __init__(self, columns: Collection[str]) -> None:
        self._columns = columns
        self.named: dict[str, str | None] = {}  # with the nearest column

    def note(self, keys: Iterable[str]) -> None:
        for key in keys if len(self.named) < _MOST_NAMED else ():
            if key[:200] not in self.named and len(self.named) < _MOST_NAMED:
                self.named[key[:200]] = near = nearest(key, self._columns)
                hint = f"; the nearest column is {shown(near)}" if near else ""
                log.warning("the key %s is no column of the model, and is ignored%s", shown(key), hint)
