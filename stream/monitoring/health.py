"""What an agent is waiting for, and since when. A wait that lasts is a stall.

A trouble is one such wait. It is known by its cause, such as the broker or the store, and its subject within that.
"""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, get_args

# From the deepest to the most remote: an absent broker also holds up every publish.
Cause = Literal["broker", "leader", "store", "registry", "publish", "commit", "fetch", "agent", "transaction"]
CAUSES: tuple[Cause, ...] = get_args(Cause)


class _Trouble(NamedTuple):
    since: float
    text: str


class Health:
    """The troubles of one process. One that has lasted `patience` seconds is a stall. Any thread may call it."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._troubles: dict[tuple[Cause, Hashable], _Trouble] = {}

    def note(self, cause: Cause, text: str | None, subject: Hashable = None) -> None:
        """`text` says what is amiss with `subject`, and None that nothing is. The first note starts the clock."""
        if text is None:
            self._troubles.pop((cause, subject), None)
        else:
            earlier = self._troubles.get((cause, subject))
            self._troubles[cause, subject] = _Trouble(earlier.since if earlier else time.monotonic(), text)

    @contextmanager
    def attempt(self, cause: Cause, text: str) -> Iterator[None]:
        """Note `text` as a trouble while the block runs.

        If that fails, its error stays noted until an attempt succeeds.
        """
        self._troubles.setdefault((cause, text), _Trouble(time.monotonic(), text))
        try:
            yield
        except Exception as error:
            self.note(cause, str(error), text)
            raise
        self.note(cause, None, text)

    def stalls(self, seconds: float | None = None) -> dict[Cause, str]:
        """The oldest trouble of each cause, if it has lasted `seconds`. The deepest cause is first."""
        if seconds is None:
            seconds = self.patience
        began_before = time.monotonic() - seconds
        oldest_first = sorted((trouble, cause) for (cause, _), trouble in self._troubles.copy().items())
        oldest = {}
        for trouble, cause in oldest_first:
            if trouble.since <= began_before:
                oldest.setdefault(cause, trouble.text)
        return {cause: oldest[cause] for cause in CAUSES if cause in oldest}
