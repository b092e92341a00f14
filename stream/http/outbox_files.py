"""The outbox on disk: append-only files of events. Each is locked by one server, so a file without a lock was left.

A file starts with the offset up to which it is published. An entry for each request follows, with a checksum.
Every method blocks, and every failure is an `OSError`.
"""

import fcntl
import hashlib
import logging
import os
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

log = logging.getLogger(__name__)
_OFFSET = struct.Struct("<QI")  # with its checksum
_ENTRY = struct.Struct("<4sII")  # the marker, the length and the checksum
_MARKER = b"\xffEVT"  # after damage, reading goes on at the next one
_FILE_BYTES = 8 * 2**20  # at which a file is sealed: smaller frees the disk sooner, in more files
_READ_BYTES = 2**18  # published at once, and so about the most that a crash repeats


class Event(NamedTuple):
    time: int  # of its answer, in milliseconds since 1970
    key: bytes
    value: bytes


_decode = msgspec.msgpack.Decoder(list[Event]).decode


def entry(events: Sequence[Event]) -> bytes:
    """One request's events as they stand in a file."""
    data = msgspec.msgpack.encode(events)
    return _ENTRY.pack(_MARKER, len(data), zlib.crc32(data)) + data


def _packed_offset(offset: int) -> bytes:
    """A file's first bytes: the offset up to which it is published, and the checksum of that."""
    return _OFFSET.pack(offset, zlib.crc32(b"%d" % offset))


class OutboxFile:
    """One thread may append while another reads."""

    def __init__(self, path: Path, mode: int = 0) -> None:
        """Open and lock the file. Raises `BlockingIOError` if a running server has it."""
        self.path = path
        self._descriptor = os.open(path, os.O_RDWR | mode, 0o600)
        self.start = self.end = _OFFSET.size  # what is not yet published lies between them
        self.sealed = False  # nothing more is appended
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(self._descriptor).st_nlink:  # deleted by the server that had the lock
                raise FileNotFoundError(path)
        except OSError:
            self.close()
            raise

    def recover(self) -> int:
        """Find what an earlier server has left unpublished in the file, and seal it. Returns the count of events."""
        head = os.pread(self._descriptor, _OFFSET.size, 0)
        offset = int.from_bytes(head[:8], "little")
        if head == _packed_offset(offset):  # its checksum is right
            self.start = offset
        self.end = max(self.start, os.fstat(self._descriptor).st_size)
        self.sealed = True
        count = 0
        intact_bytes = 0
        for events, _, size in self._entries():
            count += len(events)
            intact_bytes += size
        damaged = self.end - self.start - intact_bytes
        if damaged:
            log.warning(
                "skipping %d bytes of %s, from a write that a crash cut short or a damaged disk", damaged, self.path
            )
        return count

    def append(self, entries: bytes) -> None:
        """Append `entries`, which are synced when it returns. If it raises, none of them is kept."""
        try:
            done = 0
            while done < len(entries):
                done += os.pwrite(self._descriptor, entries[done:], self.end + done)
            os.fsync(self._descriptor)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self.end)
            self.sealed = True  # so that it is deleted once it is published, which frees a full disk
            raise
        self.end += len(entries)
        self.sealed = self.end >= _FILE_BYTES

    def read(self) -> tuple[list[Event], int]:
        """The oldest events that are not published, and the offset after them."""
        found = []
        end = self.end
        for events, after, _ in self._entries(end):
            found += events
            if after - self.start >= _READ_BYTES:
                return found, after
        return found, end

    def _entries(self, end: int | None = None) -> Iterator[tuple[list[Event], int, int]]:
        """The events of each intact entry, the offset after it, and its size."""
        data = os.pread(self._descriptor, (end or self.end) - self.start, self.start)
        place = 0
        while True:
            place = data.find(_MARKER, place)
            if place < 0 or place + _ENTRY.size > len(data):
                return
            _, length, checksum = _ENTRY.unpack_from(data, place)
            body = memoryview(data)[place + _ENTRY.size :][:length]
            if length and len(body) == length and zlib.crc32(body) == checksum:
                place += _ENTRY.size + length
                yield _decode(body), self.start + place, _ENTRY.size + length
            else:
                place += 1

    def mark_published(self, offset: int) -> None:
        """Note that all before `offset` is published. It is not synced: to lose the mark only repeats events."""
        self.start = offset
        with suppress(OSError):
            os.pwrite(self._descriptor, _packed_offset(offset), 0)

    def delete(self) -> None:
        with suppress(OSError):
            self.path.unlink()
        self.close()

    def close(self) -> None:
        os.close(self._descriptor)


class OutboxFolder:
    """The files of one topic, which any number of servers may share."""

    def __init__(self, path: Path, broker: str, model_directory: str) -> None:
        self.path = path
        self._broker = _digest(",".join(sorted(broker.split(","))))
        self._model = _digest(model_directory)

    def create(self, entries: bytes = b"") -> OutboxFile:
        """A new file. It gets its name only once it is locked, or another server might take it for a left one."""
        new_folders = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        name = f"{time.time_ns()}-{os.urandom(4).hex()}-{self._broker}-{self._model}"
        file = OutboxFile(self.path / f"{name}.new", os.O_CREAT | os.O_EXCL)
        try:
            file.path = file.path.rename(file.path.with_suffix(".events"))
            for folder in (self.path, *(folder.parent for folder in new_folders)):
                _sync(folder)
            file.append(entries)
        except OSError:
            file.delete()
            raise
        return file

    def take_left(self, starting: bool) -> list[tuple[OutboxFile, int]]:
        """The files that ended servers left for these brokers, oldest first, each with its count of events.

        A `starting` server also takes those of its model directory, since --broker may have been corrected.
        """
        taken = []
        for path in sorted(self.path.glob("*.events")):
            with suppress(BlockingIOError, FileNotFoundError, PermissionError):
                if self._broker in path.name or (starting and self._model in path.name):
                    file = OutboxFile(path)
                    taken.append((file, file.recover()))
                elif starting:
                    OutboxFile(path).close()
                    log.warning("%s was left by a server with another --broker and model, and waits for one", path)
        return taken


def _digest(text: str) -> str:
    """A short hash of `text`, for a file's name."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _sync(folder: Path) -> None:
    """Sync a folder, so that the names in it outlast a crash."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
