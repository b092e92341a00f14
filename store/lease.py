"""The lease: a file that the writing learner renews, and that tells a standby when to take over.

Safety does not rest on it, since only a new version claims a model. On S3, which bills each request, an idle process
rests: it looks at the directory less often.

A standby is a learner that waits to become the writer. The holder is the process that the file names, by a random
token. A version is a saved state of the model.
"""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from .directory import VersionStore
from .pace import REST_SECONDS

_NAME = "lease"
_SLOW_RENEWALS = 3  # the lease is lengthened by this many times the duration of its last renewal


class _Holder(msgspec.Struct):
    token: str
    processes: str  # names the space in which `pid` means something; empty if unknown
    pid: int
    seconds: float
    renewals: int = 0
    resting: bool = False
    note: msgspec.Raw = msgspec.Raw(b"null")  # what the holder tells `deepgbm status`


class _Sighting(NamedTuple):
    holder: _Holder
    since: float  # when it was first seen as it is, by `time.monotonic`


def _process_space() -> str:
    """A name for this boot and PID namespace, within which process ids can be compared. Empty if unknown."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return ""


class Lease:
    """A lease has expired when it has stood unchanged for its length, by the clock of whoever watches it."""

    def __init__(self, store: VersionStore, seconds: float) -> None:
        self._store = store
        self.seconds = seconds
        self.longest_rest = min(REST_SECONDS, seconds / 2)  # between two looks of its holder, or of a standby
        self._ours = _Holder(uuid.uuid4().hex, _process_space(), os.getpid(), seconds)
        self._seen: _Sighting | None = None

    def is_free(self) -> bool:
        """Whether this process may claim the model: the lease is absent, ours, a dead process's, or has expired."""
        holder = self._read()
        if holder is None or holder.token == self._ours.token or self._has_died(holder):
            return True
        if self._seen is None or self._seen.holder != holder:
            self._seen = _Sighting(holder, time.monotonic())
        return time.monotonic() - self._seen.since > holder.seconds

    def seconds_to_rest(self) -> float:
        """How long a standby may leave it, after `is_free` has said no. It rests while the holder rests and lives."""
        if not (self._seen and self._seen.holder.resting):
            return 0.0
        return max(0.0, self._seen.since + self.longest_rest - time.monotonic())

    def becomes_free(self) -> bool:
        """Wait until the lease is free, and return True, or until its holder renews it, and return False."""
        first = self._read()
        while not self.is_free():
            if self._read() != first:
                return self.is_free()
            time.sleep(0.1)
        return True

    def holders_note(self) -> bytes | None:
        """What the holder tells `deepgbm status`. None if there is no holder, or it is known to have died."""
        holder = self._read()
        return bytes(holder.note) if holder and not self._has_died(holder) else None

    def renew(self, note: bytes = b"null") -> None:
        """Write the lease as this process's, with a `note` for `deepgbm status`."""
        self._ours.renewals += 1
        self._ours.note = msgspec.Raw(note)
        self._ours.resting = self._store.pace.resting
        started = time.monotonic()
        with self._store.doing("renew the lease in"):
            self._store.folder.replace(_NAME, msgspec.json.encode(self._ours))
        # Else a store that is slower than the lease would make a standby replace a learner that lives.
        self._ours.seconds = self.seconds + _SLOW_RENEWALS * (time.monotonic() - started)

    def disown(self) -> None:
        """Take a new token after a lost race.

        What this process wrote then stands for the winner's lease, until the winner renews it.
        """
        self._ours.token = uuid.uuid4().hex

    def release(self) -> None:
        """Delete the lease, if it is ours."""
        holder = self._read()
        if holder and holder.token == self._ours.token:
            with self._store.doing("release the lease in"):
                self._store.folder.delete(_NAME)

    def _read(self) -> _Holder | None:
        """The holder that the file names. None if it is missing or damaged."""
        with self._store.doing("read the lease in"), suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self._store.folder.read(_NAME), type=_Holder)
        return None

    def _has_died(self, holder: _Holder) -> bool:
        """True only if the holder ran beside this process, where its id can be checked, and is gone."""
        if not holder.processes or holder.processes != self._ours.processes:
            return False
        try:
            os.kill(holder.pid, 0)  # signal 0 only asks whether it exists
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False
