"""Chooses a captured table's columns from its events' keys. A JSON map whose keys vary would give thousands."""

import logging
from collections import Counter
from collections.abc import Iterable

from ...bootstrap.tables.objects import MAX_COLUMNS
from ...model.errors import DeepGBMError

log = logging.getLogger(__name__)
# These three trade losing a sparse column against keeping a map's keys.
_RARE_SHARE = 0.01  # of the events: a key in fewer is rare
_MOST_RARE_KEYS = 100  # so many rare keys are all kept
_STANDS_OUT_FACTOR = 2  # among more, one is kept if it is this many times as common as the next after those

_MOST_COUNTED_KEYS = 100_000  # it bounds the memory: at twice as many, the rarest are forgotten
_SHOWN_KEYS = 3  # in a message, to keep it to a line or two
_SHOWN_CHARACTERS = 80  # of each


class KeyCounts:
    """Counts in how many events each key occurs."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()  # in order of first sight
        self._events = 0
        self._forgotten_keys = 0

    def add(self, keys: Iterable[str]) -> None:
        """Count the keys of one event."""
        self._counts.update(keys)
        self._events += 1
        if len(self._counts) > 2 * _MOST_COUNTED_KEYS:
            self._forgotten_keys += len(self._counts) - _MOST_COUNTED_KEYS
            commonest = dict(self._counts.most_common(_MOST_COUNTED_KEYS))
            self._counts = Counter({name: count for name, count in self._counts.items() if name in commonest})

    def columns(self, needed: Iterable[str | None]) -> list[str]:
        """The keys that become columns, in order of first sight: those that are common enough, or `needed`."""
        least_count = self._least_count()
        needed = set(needed)
        kept = [name for name, count in self._counts.items() if count >= least_count or name in needed]
        if len(kept) > MAX_COLUMNS:
            raise DeepGBMError(f"the events have {_described(kept)}, and a table's limit is {MAX_COLUMNS:,} columns")
        if left_out := self._counts.keys() - set(kept):
            log.warning(
                "leaving out %s: each is in under 1%% of the events", _described(left_out, self._forgotten_keys)
            )
        return kept

    def _least_count(self) -> float:
        """In how many events a key must occur to become a column. That is 0 unless there are many rare keys."""
        rare_below = max(_RARE_SHARE * self._events, 2)  # a key that occurs once is always rare
        rare_counts = sorted((count for count in self._counts.values() if count < rare_below), reverse=True)
        if len(rare_counts) <= _MOST_RARE_KEYS:
            return 0
        return min(rare_below, _STANDS_OUT_FACTOR * rare_counts[_MOST_RARE_KEYS])


def _described(keys: Iterable[str], uncounted: int = 0) -> str:
    """Words for a message: how many keys there are, with the `uncounted`, which object holds most, and examples."""
    keys = sorted(keys)
    [(parent, _)] = Counter(map(_parent_of, keys)).most_common(1)
    within_parent = [name for name in keys if _parent_of(name) == parent]
    examples = ", ".join(repr(name[:_SHOWN_CHARACTERS]) for name in within_parent[:_SHOWN_KEYS])
    where = f", mostly inside {parent[:_SHOWN_CHARACTERS]!r}" if parent else ""
    return f"{len(keys) + uncounted:,} keys{where}, such as {examples}"


def _parent_of(dotted_name: str) -> str:
    """The name of the object that holds this key. It is empty at the top level."""
    return dotted_name.rpartition(".")[0]
