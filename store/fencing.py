"""The right to write a model: it is claimed by writing the next version, and kept by renewing the lease.

A learner that finds a later version than its last has been fenced off, and must stop. Operators leave requests, such as
a rollback, as files in the directory, and the holder answers each with a version.

A version is a numbered, saved state of the model, and a `Header` describes one. The lease is a file by which a standby,
a learner that waits to take over, sees that the holder lives. To prune is to delete old versions.
"""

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
_LOOK_SECONDS = 0.5  # between looks for requests and rivals: shorter answers sooner, and asks the store more often
_RENEWALS_PER_LEASE = 4  # so that one late renewal does not lose it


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
    """Delete what can be spared, so that a claim can be written on a full disk.

    `saved` is the version to go on from.
    """
    log.warning("the disk is full; deleting all but the latest %d of the versions that nothing needs", keep)
    store.delete_leftovers()
    delete_deltas(store)
    store.prune(keep, _needed(saved))


def _needed(saved: Header) -> set[int | None]:
    """The numbers of the versions that pruning must leave while `saved` is the latest.

    They are itself, the one from `bootstrap` or `columns` that it has learned on from, the latest that scorers may use,
    the one that an operator has pinned, which is None without a pin, and what undoes the latest replacement.
    """
    return {saved.version, saved.snapshot, saved.last_promoted, saved.progress.pinned, *saved.progress.replaced}


class Fence:
    """Held by the learner that writes the model. A thread renews the lease and looks for requests."""

    def __init__(self, store: VersionStore, lease: Lease, claimed: Header, keep: int) -> None:
        """`claimed` is the version by which this learner has claimed the model. Pruning keeps the latest `keep`."""
        self._store = store
        self._lease = lease
        self._keep = keep
        self.saved = claimed
        self._previous = claimed.version  # the next version builds on its segments
        self.request: Request | None = None  # the oldest that no saved version answers
        self.free_bytes = 0  # as of the latest look, since asking may hang
        self._note = b"null"
        self._urgent = False
        self._released = threading.Event()
        self._renewing = threading.Lock()

    @property
    def next_number(self) -> int:
        """The number that the next version must have."""
        return self._store.next_number(self.saved.version)

    def tell(self, note: bytes, urgent: bool) -> None:
        """Set the note for `deepgbm status`. It goes out with the lease's next renewal: at once if it is `urgent`."""
        self._note = note
        self._urgent = self._urgent or urgent

    def start(self, on_error: Callable[[Exception], None], attempt: Attempt = nullcontext) -> None:
        """Start the thread.

        Each look at the store runs within `attempt()`, which so learns of one that fails or hangs.
        """
        with suppress(StorageError):
            self._store.delete_leftovers()
        self._measure_free_space()
        threading.Thread(target=self._watch, args=[on_error, attempt], name="claim", daemon=True).start()

    def _watch(self, on_error: Callable[[Exception], None], attempt: Attempt) -> None:
        """Look at the store and renew the lease, until it is released or an error other than the store's ends it."""
        last_look = last_renewal = time.monotonic()
        renewal_seconds = self._lease.seconds / _RENEWALS_PER_LEASE
        while not self._released.wait(min(_LOOK_SECONDS, renewal_seconds)):
            # After a silence in which a standby may have taken over, it looks before it renews.
            look_due = not self._store.pace.resting or time.monotonic() - last_look >= self._lease.longest_rest
            renewal_due = self._urgent or time.monotonic() - last_renewal >= renewal_seconds
            if not (look_due or renewal_due):
                continue
            try:
                with attempt():
                    if look_due:
                        last_look = time.monotonic()
                        self._look()
                    if renewal_due:
                        self._renew()
                        last_renewal = time.monotonic()
            except StorageError as error:
                log.debug("%s", error)  # the next version's write reports it
            except Exception as error:
                on_error(error)
                return

    def _look(self) -> None:
        """Raise if another learner has taken over, and note the next request and the free space."""
        listing = self._store.listing()
        self._store.check_claim(listing)
        self.request = next_request(self._store, self.saved, requests.among(listing))
        self._measure_free_space()

    def _renew(self) -> None:
        """Renew the lease with the latest note, unless it has been released."""
        with self._renewing:
            if not self._released.is_set():
                self._urgent = False
                self._lease.renew(self._note)

    def _measure_free_space(self) -> None:
        with suppress(OSError):
            self.free_bytes = self._store.folder.free_bytes()

    def note_written(self, header: Header) -> None:
        """Take `header` as that of the latest saved version, and log it."""
        self._previous = self.saved.version
        self.saved = header
        log.info("version %d (%s): %s", header.version, header.reason, _summary(header))

    def prune(self, keep: int | None = None) -> None:
        """Delete old versions, but for those that the saved one or a waiting request needs."""
        wanted = self.request and self.request.version
        self._store.prune(keep or self._keep, {*_needed(self.saved), self._previous, wanted})

    def release(self) -> None:
        """End the thread and give up the lease, so that a standby takes over at once."""
        with self._renewing, suppress(StorageError):  # the lease then runs out
            self._released.set()
            self._lease.release()


def _summary(header: Header) -> str:
    """A version's counts of events and its scores, as a line for the log."""
    counts = header.progress.outcomes | {"waiting": header.progress.waiting}
    text = f"{counts.pop('learned'):,} events learned"
    text += "".join(f", {count:,} {outcome}" for outcome, count in counts.items() if count)
    if header.scored_events:
        scores = ", ".join(f"{name} {value:.4g}" for name, value in header.scores.items())
        text += f"; on the latest {header.scored_events:,}, {scores}"
    return text


def next_request(store: VersionStore, saved: Header, waiting: list[Request]) -> Request | None:
    """The oldest request that `saved` has not answered. The file of the one that it has answered is removed."""
    answered = saved.progress.last_request
    for request in waiting:  # all of them, since one from a clock that is behind may stand before it
        if request.name == answered:
            requests.remove(store, request)
    return next((request for request in waiting if request.name != answered), None)
