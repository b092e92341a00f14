"""How often a process turns to its model directory. S3 bills each request, so there it rests while nothing happens.

To rest is to ask the directory less often, which begins after `QUIET_SECONDS` without work.
"""

import asyncio
import math
import time

QUIET_SECONDS = 5.0  # without work, before it rests. Longer than any pause within steady work, such as between deltas
REST_SECONDS = 5.0  # between a resting learner's requests of one kind. Short, since other processes wait for them


class Pace:
    """Knows whether the process rests. There is one for each process, and any thread may use it."""

    def __init__(self, may_rest: bool) -> None:
        self._may_rest = may_rest
        self._last_work = time.monotonic()

    def note_work(self) -> None:
        self._last_work = time.monotonic()

    @property
    def resting(self) -> bool:
        return self._may_rest and time.monotonic() - self._last_work > QUIET_SECONDS

    async def sleep(self, seconds: float, rest_seconds: float = REST_SECONDS) -> None:
        """Sleep for `seconds`, and on for up to `rest_seconds` in all while the process rests."""
        end = time.monotonic() + rest_seconds
        await asyncio.sleep(seconds)
        while self.resting and time.monotonic() < end:
            await asyncio.sleep(seconds)


class Beat:
    """A write that shows that a process lives. Each says how long a rest may follow, so none is taken for death."""

    def __init__(self, pace: Pace, rest_seconds: float = REST_SECONDS) -> None:
        self._pace = pace
        self._rest_seconds = rest_seconds
        self._rests_until = -math.inf

    @property
    def due(self) -> bool:
        """Whether to write now: always while there is work, and else when the announced rest is over."""
        return not self._pace.resting or time.monotonic() >= self._rests_until

    def announce(self) -> float:
        """Note that a write is about to be made. Returns the seconds of rest that may follow, for it to tell."""
        rest = self._rest_seconds if self._pace.resting else 0.0
        self._rests_until = time.monotonic() + rest
        return rest
