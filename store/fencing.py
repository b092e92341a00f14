"""The right to write a model: it is claimed by writing the next version, and kept by renewing the lease."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TypeVar

from ..model.errors import StorageError, VersionTakenError
from . import requests
from .deltas import delete_deltas
from .directory import VersionStore
from .lease import Lease
from .requests import Request
from .version import Header

log = logging.getLogger(__name__)
T = TypeVar("T")
Attempt = Callable[[], AbstractContextManager[object]]
_LOOK_SECONDS = 0.5


def try_to_claim(
    store: VersionStore, lease: Lease, prepare: Callable[[int], T], write: Callable[[T], object]
) -> T | None:
    """If the lease is free, prepare and write the next version. None if the model is, or has just become, another's."""
    number = store.numbers()[-1] + 1  # before the lease is read, so that a live writer's version wins
    if not lease.is_free():
        return None
    prepared = prepare(number)
    try:
        lease.renew()
        write(prepared)
    except VersionTakenError:
        lease.disown()
        return None
    return prepared


def make_room(store: VersionStore, saved: Header, keep: int) -> None:
    """For a claim on a full disk. `saved` is the version to go on from."""
    log.warning("the disk is full; deleting all but the latest %d of the versions that nothing needs", keep)
    store.delete_leftovers()
    delete_deltas(store)
    store.prune(keep, _needed(saved))


def _needed(saved: Header) -> set[int | None]:
    return {saved.version, saved.snapshot, saved.last_promoted, saved.progress.pinned}


class Fence:
    """Held by the learner that writes the model. A thread renews the lease and looks for requests."""

    def __init__(self, store: VersionStore, lease: Lease, claimed: Header, keep: int) -> None:
        self._store, self._lease, self._keep = store, lease, keep
        self.saved = claimed
        self._previous = claimed.version  # the next version builds on its segments
        self.request: Request | None = None  # the oldest that no saved version answers
        self.free_bytes = 0  # as of the latest look, since asking may hang
        self._note, self._urgent = b"null", False
        self._released = threading.Event()
        self._renewing = threading.Lock()

    @property
    def next_number(self) -> int:
        return self._store.next_number(self.saved.version)

    def tell(self, note: bytes, urgent: bool) -> None:
        """It goes out with the lease's next renewal, which is at once if it is `urgent`."""
        self._note, self._urgent = note, self._urgent or urgent

    def start(self, on_error: Callable[[Exception], None], attempt: Attempt = nullcontext) -> None:
        """Each look at the store runs within `attempt()`, which so learns of one that fails or hangs."""
        with suppress(StorageError):
            self._store.delete_leftovers()
        self._measure()
        threading.Thread(target=self._watch, args=[on_error, attempt], name="claim", daemon=True).start()

    def _watch(self, on_error: Callable[[Exception], None], attempt: Attempt) -> None:
        looked = renewed = time.monotonic()
        while not self._released.wait(min(_LOOK_SECONDS, self._lease.seconds / 4)):
            # After a silence in which a standby may have taken over, it looks before it renews.
            looks = not self._store.pace.resting or time.monotonic() - looked >= self._lease.longest_rest
            renews = self._urgent or time.monotonic() - renewed >= self._lease.seconds / 4
            if not (looks or renews):
                continue
            try:
                with attempt():
                    if looks:
                        looked = time.monotonic()
                        self._look()
                    if renews:
                        self._renew()
                        renewed = time.monotonic()
            except StorageError as error:
                log.debug("%s", error)  # the next version's write reports it
            except Exception as error:
                return on_error(error)

    def _look(self) -> None:
        listing = self._store.listing()
        self._store.check_claim(listing)
        self.request = next_request(self._store, self.saved, requests.among(listing))
        self._measure()

    def _renew(self) -> None:
        with self._renewing:
            if not self._released.is_set():
                self._urgent = False
                self._lease.renew(self._note)

    def _measure(self) -> None:
        with suppress(OSError):
            self.free_bytes = self._store.folder.free_bytes()

    def note_written(self, header: Header) -> None:
        self._previous, self.saved = self.saved.version, header
        log.info("version %d (%s): %s", header.version, header.reason, _summary(header))

    def prune(self, keep: int | None = None) -> None:
        wanted = self.request and self.request.version
        self._store.prune(keep or self._keep, {*_needed(self.saved), self._previous, wanted})

    def release(self) -> None:
        with self._renewing, suppress(StorageError):  # the lease then runs out
            self._released.set()
            self._lease.release()


def _summary(header: Header) -> str:
    counts = header.progress.outcomes | {"waiting": header.progress.waiting}
    text = f"{counts.pop('learned'):,} events learned"
    text += "".join(f", {count:,} {outcome}" for outcome, count in counts.items() if count)
    if header.scored_events:
        scores = ", ".join(f"{name} {value:.4g}" for name, value in header.scores.items())
        text += f"; on the latest {header.scored_events:,}, {scores}"
    return text


def next_request(store: VersionStore, saved: Header, waiting: list[Request]) -> Request | None:
    for request in waiting:  # first, since one from a clock that is behind may stand before it
        if request.name == saved.progress.last_request:
            requests.remove(store, request)
    return next((request for request in waiting if request.name != saved.progress.last_request), None)
