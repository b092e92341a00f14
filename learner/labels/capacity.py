"""How many events may wait."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress

log = logging.getLogger(__name__)
_ALWAYS = 1_000_000  # memory can hold these even while no version can be written
_RESERVE_BYTES = 2**30  # left for versions, and for whatever else shares the disk
_GROWTH = 100_000


class Capacity:
    """Unless the user has set it, it grows for as long as the disk has room. It never shrinks."""

    def __init__(self, given: int | None, free_bytes: Callable[[], int] | None, waiting: int) -> None:
        self._free_bytes = None if given else free_bytes
        self.events = given or (max(_ALWAYS, waiting) if free_bytes else sys.maxsize)
        self._warned = False

    def grow(self, waiting: int, event_bytes: int) -> None:
        if not self._free_bytes or waiting < self.events:
            return
        with suppress(OSError):
            # Half of the room, since a segment that is written anew stands twice until it is pruned.
            if (fitting := (self._free_bytes() - _RESERVE_BYTES) // (2 * max(event_bytes, 1))) > 0:
                self.events, self._warned = waiting + min(fitting, _GROWTH), False
                return
        if not self._warned:
            log.warning("the disk has no room for more than %s waiting events, so the oldest go", f"{self.events:,}")
            self._warned = True
