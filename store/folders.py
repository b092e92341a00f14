"""Where a model's files live: what any folder offers, and one on a disk. Every failure is an `OSError`."""

import os
import shutil
import stat
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

PARTIAL = ".partial-"  # begins the name of a file that is still being written
Data = bytes | bytearray | memoryview


class Folder(Protocol):
    bills_requests: bool

    def listing(self, subfolder: str = "") -> dict[str, str]:
        """Each file's name, with a stamp that changes when the file does. A subfolder's name ends in a slash."""
        ...

    def read(self, name: str) -> bytes: ...

    def open(self, name: str, content: bytes | None = None) -> int:
        """A descriptor for quick reads at any place. `content`, if the caller has it, spares a download."""
        ...

    def create(self, name: str, data: Data) -> None:
        """The file appears whole or not at all. Raises `FileExistsError` rather than overwrite."""

    def replace(self, name: str, data: bytes) -> None: ...

    def delete(self, name: str) -> None:
        """A file that is not there is no error."""

    def check_writable(self) -> None: ...

    def free_bytes(self) -> int:
        """On the disk that holds the files which are open."""
        ...


class DiskFolder:
    bills_requests = False

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def listing(self, subfolder: str = "") -> dict[str, str]:
        """Each file's name, with a stamp of its size and time that changes when the file does."""
        directory = self._directory / subfolder
        if not directory.is_dir():
            return {}
        stamps = {}
        for path in directory.iterdir():
            with suppress(FileNotFoundError):  # deleted meanwhile
                status = path.stat()
                if not stat.S_ISDIR(status.st_mode):
                    stamps[subfolder + path.name] = f"{status.st_size} {status.st_mtime_ns}"
        return stamps

    def read(self, name: str) -> bytes:
        return (self._directory / name).read_bytes()

    def open(self, name: str, content: bytes | None = None) -> int:
        """A descriptor for reading the file. `content` is of use only to a folder that must download."""
        return os.open(self._directory / name, os.O_RDONLY)

    def create(self, name: str, data: Data) -> None:
        """Write a new file whole, and sync its folder so that the name outlasts a crash. It never overwrites."""
        self._put(name, data, os.link)  # unlike a rename, a link never overwrites
        directory = os.open((self._directory / name).parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)

    def replace(self, name: str, data: bytes) -> None:
        self._put(name, data, os.replace)

    def _put(self, name: str, data: Data, place: Callable[[Path, Path], None]) -> None:
        """Write and sync a file under a temporary name, and then have `place` give it its real name at once."""
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{PARTIAL}{path.name}-{uuid.uuid4().hex}")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            place(partial, path)
        finally:
            partial.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        (self._directory / name).unlink(missing_ok=True)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._directory).free

    def check_writable(self) -> None:
        """Raise unless the directory, or the nearest parent if it is yet to be made, can be written."""
        nearest = next(path for path in (self._directory, *self._directory.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise OSError(f"{nearest} is not a writable directory")
