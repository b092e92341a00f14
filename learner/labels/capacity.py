"""How many events may wait for their labels. They wait on disk, and beyond this count the oldest are given up."""

import logging
import sys
from collections.abc import Callable

log = logging.getLogger(__name__)
_ALWAYS = 1_000_000  # events; memory can hold these even while no version can be written
_RESERVE_BYTES = 2**30  # left for versions, and for whatever else shares the disk
_GROWTH = 100_000  # events at a time, after which the disk is asked again


class Capacity:
    """Unless the user has set it, it grows for as long as the disk has room. It never shrinks."""

    def __init__(self, given: int | None, free_bytes: Callable[[], int] | None, waiting: int) -> None:
        """`given` is the user's limit. Without that, and without `free_bytes` to ask the disk, there is none."""
        self._free_bytes = None if given else free_bytes
        if given:
            self.events = given
        elif free_bytes:
            self.events = max(_ALWAYS, waiting)
        else:
            self.events = sys.maxsize
        self._warned = False

    def grow(self, waiting: int, event_bytes: int) -> None:
        """If the `waiting` events have reached the capacity, raise it, or else warn once that the disk is full."""
        if not self._free_bytes or waiting < self.events:
            return
        try:
            spare_bytes = self._free_bytes() - _RESERVE_BYTES
        except OSError:
            spare_bytes = 0
        # Half of the room, since a segment that is written anew stands twice until it is pruned.
        spare_events = spare_bytes // (2 * max(event_bytes, 1))
        if spare_events > 0:
            self.events = waiting + min(spare_events, _GROWTH)
            self._warned = False
        elif not self._warned:
            log.warning("the disk has no room for more than %s waiting events, so the oldest go", f"{self.events:,}")
            self._warned = True
