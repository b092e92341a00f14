"""Chooses a captured table's columns. A map with entities of its own in each event would otherwise give thousands."""

import logging
from collections import Counter
from collections.abc import Iterable

from ...bootstrap.tables.objects import MAX_COLUMNS
from ...model.errors import DeepGBMError

log = logging.getLogger(__name__)
_RARE_SHARE = 0.01  # of the events
_MOST_RARE = 100
_MOST_COUNTED = 100_000


class KeyCounts:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._events = self._forgotten = 0

    def add(self, keys: Iterable[str]) -> None:
        self._counts.update(keys)
        self._events += 1
        if len(self._counts) > 2 * _MOST_COUNTED:
            self._forgotten += len(self._counts) - _MOST_COUNTED
            kept = dict(self._counts.most_common(_MOST_COUNTED))
            self._counts = Counter({name: kept[name] for name in self._counts if name in kept})

    def columns(self, needed: Iterable[str | None]) -> list[str]:
        """In order of first sight. Where there are many rare keys, only those that stand out from the rest stay."""
        counts, least = self._counts, max(_RARE_SHARE * self._events, 2)
        rare = sorted((count for count in counts.values() if count < least), reverse=True)
        least = min(least, 2 * rare[_MOST_RARE]) if len(rare) > _MOST_RARE else 0
        needed = set(needed)
        kept = [name for name, count in counts.items() if count >= least or name in needed]
        if len(kept) > MAX_COLUMNS:
            raise DeepGBMError(f"the events have {_named(kept)}, and a table's limit is {MAX_COLUMNS:,} columns")
        if left_out := counts.keys() - set(kept):
            log.warning("leaving out %s: each is in under 1%% of the events", _named(left_out, self._forgotten))
        return kept


def _named(keys: Iterable[str], more: int = 0) -> str:
    keys = sorted(keys)
    [(field, _)] = Counter(name.rpartition(".")[0] for name in keys).most_common(1)
    examples = ", ".join([repr(name[:80]) for name in keys if name.rpartition(".")[0] == field][:3])
    return f"{len(keys) + more:,} keys{f', mostly inside {field[:80]!r}' * bool(field)}, such as {examples}"
