"""A model directory: numbered, immutable versions, each created atomically and exclusively."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ..errors import DamagedVersionError, DeepGBMError, MissingVersionError, StorageError, VersionTakenError
from .folders import PARTIAL, open_folder
from .version import Header, Version, read_header

log = logging.getLogger(__name__)
_NAME = re.compile(r"v(\d{8,})\.safetensors")
T = TypeVar("T")


def file_name(number: int) -> str:
    return f"v{number:08d}.safetensors"


class VersionStore:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = os.fspath(directory)
        with self.doing("open"):
            self.folder = open_folder(self.directory)
        self.claimed = 0  # the highest number that this writer has made or is making
        self._readable: dict[int, str] = {}

    @contextmanager
    def doing(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot {action} {self.directory}: {error.strerror or error}") from None

    def stamps(self) -> dict[int, str]:
        """Each version's stamp, oldest first, damaged versions included."""
        with self.doing("list"):
            files = self.folder.listing().items()
        return dict(sorted((int(match[1]), stamp) for name, stamp in files if (match := _NAME.fullmatch(name))))

    def numbers(self) -> list[int]:
        if numbers := list(self.stamps()):
            return numbers
        raise DeepGBMError(f"there is no model in {self.directory}; `deepgbm bootstrap` makes one")

    def header(self, number: int) -> Header:
        return self._load(number, read_header)

    def read(self, number: int) -> Version:
        return self._load(number, Version.from_bytes)

    def _load(self, number: int, parse: Callable[[bytes], T]) -> T:
        with self.doing(f"read version {number} in"):
            try:
                return parse(self.folder.read(file_name(number)))
            except (FileNotFoundError, NotADirectoryError):
                self.numbers()
                raise MissingVersionError(f"{self.directory} has no version {number}") from None
            except DamagedVersionError as error:
                raise DamagedVersionError(f"version {number} in {self.directory} is damaged: {error}") from None

    def latest(self) -> Version:
        """The newest readable version. Damaged ones after it are reported."""
        for number in reversed(self.numbers()):
            try:
                return self.read(number)
            except DamagedVersionError as error:
                log.warning("%s; trying the version before it", error)
        raise DamagedVersionError(f"every version in {self.directory} is damaged")

    def write(self, version: Version) -> None:
        """After a crash at any point the version is either whole or absent."""
        number, data = version.header.version, version.to_bytes()
        # Pruning frees old numbers, so a free name alone does not prove that this writer is current.
        self._refuse_from(number)
        self.claimed, before = number, self.claimed
        with self.doing(f"write version {number} in"):
            try:
                self.folder.create(file_name(number), data)
            except OSError as error:
                self.claimed = before
                raise self._taken(number) if isinstance(error, FileExistsError) else error from None
        self.check_claim()

    def check_claim(self) -> None:
        """Raise if another writer has gone on from this one's last version."""
        top = max(self.stamps(), default=0)  # listed first: this writer may be adding one on another thread
        if top > self.claimed:
            raise self._taken(top)

    def _refuse_from(self, number: int) -> None:
        if (top := max(self.stamps(), default=0)) >= number:
            raise self._taken(top)

    def _taken(self, number: int) -> VersionTakenError:
        return VersionTakenError(f"another writer has made version {number} in {self.directory}")

    def prune(self, keep: int, spared: Collection[int | None]) -> None:
        """Delete what is older than the newest `keep` readable versions, but for the first and `spared`."""
        readable: dict[int, str] = {}
        for number, stamp in reversed(list(self.stamps().items())[1:]):
            if len(readable) < keep:
                if self._readable.get(number) == stamp or self._verify(number):
                    readable[number] = stamp
            elif number not in spared:
                with self.doing("prune"):
                    self.folder.delete(file_name(number))
        self._readable = readable

    def _verify(self, number: int) -> bool:
        try:
            self.header(number)
        except (DamagedVersionError, MissingVersionError):
            return False
        return True

    def delete_leftovers(self) -> None:
        """Delete the parts of versions that writers left when they died. Only the writer may call it."""
        with self.doing("tidy"):
            for name in self.folder.listing():
                if name.startswith(PARTIAL + "v"):
                    self.folder.delete(name)
