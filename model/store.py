"""A model directory: numbered, immutable versions, each created atomically and exclusively."""

import fcntl
import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import DamagedVersionError, DeepGBMError, VersionTakenError
from .version import Header, Version, read_header

log = logging.getLogger(__name__)
_NAME = re.compile(r"v(\d{8,})\.safetensors")
_PARTIAL = ".partial-"


class VersionStore:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self._verified: set[tuple[int, int, int]] = set()

    def path(self, number: int) -> Path:
        return self.directory / f"v{number:08d}.safetensors"

    def numbers(self) -> list[int]:
        """Oldest first, damaged versions included."""
        names = (path.name for path in self.directory.glob("v*"))
        return sorted(int(match[1]) for name in names if (match := _NAME.fullmatch(name)))

    def require_numbers(self) -> list[int]:
        if numbers := self.numbers():
            return numbers
        raise DeepGBMError(f"there is no model in {self.directory}; `deepgbm bootstrap` makes one")

    def prepare_for_new_model(self) -> None:
        """Fail now, rather than after training, if version 1 could not be written."""
        if self.numbers():
            raise DeepGBMError(f"{self.directory} already holds a model; give another --out")
        nearest = next(path for path in (self.directory, *self.directory.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise DeepGBMError(f"cannot write to {self.directory}: {nearest} is not a writable directory")

    def header(self, number: int) -> Header:
        return read_header(self.path(number).read_bytes())

    def read(self, number: int) -> Version:
        try:
            return Version.from_bytes(self.path(number).read_bytes())
        except FileNotFoundError:
            self.require_numbers()
            raise DeepGBMError(f"{self.directory} has no version {number}") from None
        except DamagedVersionError as error:
            raise DamagedVersionError(f"version {number} in {self.directory} is damaged: {error}") from None

    def latest(self) -> Version:
        """The newest readable version. Damaged ones after it are reported."""
        for number in reversed(self.require_numbers()):
            try:
                return self.read(number)
            except DamagedVersionError as error:
                log.warning("%s; trying the version before it", error)
        raise DamagedVersionError(f"every version in {self.directory} is damaged")

    def write(self, number: int, data: bytes | bytearray) -> None:
        """Create a version. After a crash at any point it is either whole or absent."""
        self.directory.mkdir(parents=True, exist_ok=True)
        partial = self.directory / f"{_PARTIAL}{uuid.uuid4().hex}"
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            # Pruning frees old numbers, so a free name alone does not prove that this writer is current.
            if max(self.numbers(), default=0) >= number:
                raise FileExistsError
            os.link(partial, self.path(number))  # unlike a rename, this never overwrites
        except FileExistsError:
            raise VersionTakenError(
                f"another writer has made version {number} or a later one in {self.directory}"
            ) from None
        except OSError as error:
            raise DeepGBMError(f"cannot write version {number} in {self.directory}: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)
        with self._descriptor() as directory:
            os.fsync(directory)

    def prune(self, keep: int) -> None:
        """Delete what is older than the newest `keep` readable versions, except the first version."""
        readable = 0
        for number in reversed(self.numbers()[1:]):
            if readable >= keep:
                self.path(number).unlink()
            else:
                readable += self._is_readable(number)

    def _is_readable(self, number: int) -> bool:
        status = self.path(number).stat()
        identity = (number, status.st_size, status.st_mtime_ns)
        if identity not in self._verified:
            try:
                self.header(number)
            except DamagedVersionError:
                return False
            self._verified = {known for known in self._verified if self.path(known[0]).exists()} | {identity}
        return True

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        """Hold the directory against other learners. The system lets go of it when the process dies."""
        self.require_numbers()
        with self._descriptor() as directory:
            try:
                fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise VersionTakenError(f"another `deepgbm run` is learning in {self.directory}") from None
            for leftover in self.directory.glob(_PARTIAL + "*"):
                leftover.unlink()
            yield

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
