"""Tells a standby when to take over. Safety does not rest on it: only a new version claims a model."""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

import msgspec

from .directory import VersionStore
from .pace import REST_SECONDS

_NAME = "lease"
_SLOW_RENEWALS = 3


class _Holder(msgspec.Struct):
    token: str
    processes: str  # names the space in which `pid` means something; empty if unknown
    pid: int
    seconds: float
    renewals: int = 0
    resting: bool = False
    note: msgspec.Raw = msgspec.Raw(b"null")  # what the holder tells `deepgbm status`


def _process_space() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return ""


class Lease:
    """A lease has expired when it has stood unchanged for its length, by the clock of whoever watches it."""

    def __init__(self, store: VersionStore, seconds: float) -> None:
        self._store = store
        self.seconds = seconds
        self.longest_rest = min(REST_SECONDS, seconds / 2)  # between two looks of its holder, or of a standby
        self._own = _Holder(uuid.uuid4().hex, _process_space(), os.getpid(), seconds)
        self._seen: tuple[_Holder, float] | None = None

    def is_free(self) -> bool:
        holder = self._read()
        if holder is None or holder.token == self._own.token or self._has_died(holder):
            return True
        if self._seen is None or self._seen[0] != holder:
            self._seen = holder, time.monotonic()
        return time.monotonic() - self._seen[1] > holder.seconds

    def seconds_to_rest(self) -> float:
        """How long a standby may leave it, after `is_free` has said no. It rests while the holder rests and lives."""
        if not (self._seen and self._seen[0].resting):
            return 0.0
        _, changed = self._seen
        return max(0.0, changed + self.longest_rest - time.monotonic())

    def becomes_free(self) -> bool:
        """Waits until it is free, or until its holder shows that it lives."""
        first = self._read()
        while not self.is_free():
            if self._read() != first:
                return self.is_free()
            time.sleep(0.1)
        return True

    def holders_note(self) -> bytes | None:
        """None if there is no holder, or it is known to have died."""
        holder = self._read()
        return bytes(holder.note) if holder and not self._has_died(holder) else None

    def renew(self, note: bytes = b"null") -> None:
        self._own.renewals, self._own.note = self._own.renewals + 1, msgspec.Raw(note)
        self._own.resting = self._store.pace.resting
        started = time.monotonic()
        with self._store.doing("renew the lease in"):
            self._store.folder.replace(_NAME, msgspec.json.encode(self._own))
        # Else a store that is slower than the lease would make a standby replace a learner that lives.
        self._own.seconds = self.seconds + _SLOW_RENEWALS * (time.monotonic() - started)

    def disown(self) -> None:
        """After a lost race. What it wrote then stands for the winner's lease, until the winner renews it."""
        self._own.token = uuid.uuid4().hex

    def release(self) -> None:
        if (holder := self._read()) and holder.token == self._own.token:
            with self._store.doing("release the lease in"):
                self._store.folder.delete(_NAME)

    def _read(self) -> _Holder | None:
        with self._store.doing("read the lease in"), suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self._store.folder.read(_NAME), type=_Holder)
        return None

    def _has_died(self, holder: _Holder) -> bool:
        neighbour = bool(holder.processes) and holder.processes == self._own.processes
        try:
            if neighbour:
                os.kill(holder.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False
