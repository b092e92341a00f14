"""A model directory: numbered, immutable versions, each created atomically and exclusively.

A version is a manifest file that names segments. Its arrays lie in chains of segments: a base, and then what changed at
later steps of its writer. Whoever creates the next manifest has claimed the model, so of two rival writers one fails
with `VersionTakenError`. A file's stamp is a text that changes when the file does.

A segment is an immutable file of content, which versions share. A step numbers a state of the arrays within one writer.
A version also has logs: append-only lists of records, such as the events that wait for labels.
"""

import errno
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..model.arrays import State, section, without
from ..model.double_buffer import detached
from ..model.errors import (
    DamagedVersionError,
    DeepGBMError,
    DiskFullError,
    MissingVersionError,
    NewerFormatError,
    StorageError,
    VersionTakenError,
)
from . import segments
from .contents import ArraySegment, Contents
from .damage import parsing
from .folders import PARTIAL, DiskFolder, Folder
from .log import Alive
from .log_files import open_log
from .manifest import Manifest, unpack
from .migrations import upgraded
from .pace import Pace
from .segment_writer import MODEL, SegmentWriter, Written
from .version import FORMAT, Header, Logs, Version

log = logging.getLogger(__name__)
_NAME = re.compile(r"v(\d{8,})\.safetensors")


@dataclass(frozen=True)
class Loaded:
    """The part of a version that predicts, and which writer's step it stands at."""

    version: Version
    writer: str
    step: int


def open_folder(location: str) -> Folder:
    """The folder at `location`, which is a path or s3://BUCKET/PREFIX."""
    if location.startswith("s3://"):
        from .s3 import S3Folder  # boto3 is an extra, and slow to import

        return S3Folder(location)
    if "://" in location:
        raise DeepGBMError("a model directory is a path or s3://BUCKET/PREFIX")
    return DiskFolder(Path(location))


def file_name(number: int) -> str:
    """The name of the manifest of version `number`."""
    return f"v{number:08d}.safetensors"


def _version_stamps(listing: dict[str, str]) -> dict[int, str]:
    """The stamps of the manifests in `listing`, by their versions' numbers, oldest first."""
    stamps = {}
    for name, stamp in listing.items():
        if match := _NAME.fullmatch(name):
            stamps[int(match[1])] = stamp
    return dict(sorted(stamps.items()))


class VersionStore:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = os.fspath(directory)
        with self.doing("open"):
            self.folder = open_folder(self.directory)
        self.pace = Pace(self.folder.bills_requests)
        self.claimed = 0  # the highest number that this writer has made
        self._unsure: dict[int, bytearray] = {}  # manifests on their way, or whose write failed and may yet take effect
        self._named: dict[tuple[int, str], set[str] | None] = {}  # each kept version's files, by its number and stamp

    @contextmanager
    def doing(self, action: str) -> Iterator[None]:
        """Turn an `OSError` within the block into a storage error that says "cannot `action` the directory"."""
        try:
            yield
        except OSError as error:
            kind = DiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else StorageError
            raise kind(f"cannot {action} {self.directory}: {error.strerror or error}") from None

    def listing(self) -> dict[str, str]:
        """The stamps of the files at the top: manifests, requests and the lease."""
        with self.doing("list"):
            return self.folder.listing()

    def stamps(self) -> dict[int, str]:
        """Each version's stamp, oldest first, damaged versions included."""
        return _version_stamps(self.listing())

    def numbers(self) -> list[int]:
        """The versions' numbers, oldest first. It raises if there is none."""
        if numbers := list(self.stamps()):
            return numbers
        raise DeepGBMError(f"there is no model in {self.directory}; `deepgbm bootstrap` makes one")

    def header(self, number: int) -> Header:
        return self.manifest(number).header

    def manifest(self, number: int) -> Manifest:
        with self._reading(number):
            return Manifest.from_bytes(self.folder.read(file_name(number)))

    def read(self, number: int) -> Version:
        """The whole version. Its logs are read only when they are scanned."""
        with self._reading(number):
            data = self.folder.read(file_name(number))
            manifest = Manifest.from_bytes(data)
            contents = manifest.contents
            if not contents.chains:  # the file holds the arrays itself
                return unpack(data)
            arrays: State = {}
            for chain in contents.chains.values():
                arrays |= self._follow(chain, {})
            logs = {}
            for name, log_contents in contents.logs.items():
                alive = Alive(section(arrays, f"alive.{name}"))
                logs[name] = open_log(log_contents, alive, self.folder)
            return upgraded(Version(manifest.header, without(arrays, "alive"), logs))

    def read_model(self, number: int, earlier: Loaded | None = None) -> Loaded:
        """The part of a version that predicts. If it can build on `earlier`, only the later segments are read."""
        with self._reading(number):
            data = self.folder.read(file_name(number))
            manifest = Manifest.from_bytes(data)
            contents = manifest.contents
            if not contents.chains:  # the file holds the arrays itself
                return Loaded(unpack(data), writer="", step=0)
            chain = contents.chains[MODEL]
            if manifest.header.format != FORMAT:  # converted arrays are no base for its later segments
                version = upgraded(Version(manifest.header, self._follow(chain, {})))
                return Loaded(version, writer="", step=0)
            arrays: State = {}
            if earlier and earlier.writer == contents.writer and chain[0].step <= earlier.step <= contents.step:
                chain = [link for link in chain if link.step > earlier.step]
                arrays = earlier.version.arrays
            return Loaded(Version(manifest.header, self._follow(chain, arrays)), contents.writer, contents.step)

    def _follow(self, chain: list[ArraySegment], arrays: State) -> State:
        """The arrays that result from applying the segments of `chain`, in turn, to `arrays`."""
        from_scratch = not arrays
        for link in chain:
            arrays = segments.applied(arrays, segments.read(self.folder, link))
        if from_scratch:
            return {name: detached(array) for name, array in arrays.items()}
        return arrays

    @contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        """Report a failure within the block as that of version `number`: it is missing, or it is damaged."""
        with self.doing(f"read version {number} in"):
            try:
                with parsing():
                    yield
            except (FileNotFoundError, NotADirectoryError):
                if number not in self.numbers():
                    raise MissingVersionError(f"{self.directory} has no version {number}") from None
                raise DamagedVersionError(f"version {number} in {self.directory} lacks one of its segments") from None
            except DamagedVersionError as error:
                raise DamagedVersionError(f"version {number} in {self.directory} is damaged: {error}") from None

    def latest(self) -> Version:
        """The newest readable version. Damaged ones after it are reported."""
        return self._newest(self.read)

    def latest_model(self) -> Version:
        """The newest readable version, with only the arrays that predict."""
        return self._newest(lambda number: self.read_model(number).version)

    def _newest(self, read: Callable[[int], Version]) -> Version:
        """What `read` gives for the newest version that is not damaged."""
        for number in reversed(self.numbers()):
            try:
                return read(number)
            except DamagedVersionError as error:
                log.warning("%s; trying the version before it", error)
        raise DamagedVersionError(f"every version in {self.directory} is damaged")

    def write(self, version: Version) -> Logs:
        """Write a whole version, which shares no arrays with another. Returns its logs as they are stored."""
        writer = SegmentWriter(self.folder)
        writer.note_version(version.arrays, version.logs)
        written = self.write_segments(version.header.version, writer)
        self.write_manifest(version.header, written.contents)
        return written.logs

    def overwrite(self, version: Version) -> None:
        """Put `version` in the place of the one with its number, which only an erasure may do. It has no logs.

        It is one file with the arrays in it, so it changes at once, and a learner's pruning cannot take a part of it.
        """
        number = version.header.version
        with self.doing(f"rewrite version {number} in"):
            self.folder.replace(file_name(number), bytes(Manifest(version.header).to_bytes(version.arrays)))

    def delete(self, number: int) -> None:
        with self.doing(f"delete version {number} in"):
            self.folder.delete(file_name(number))

    def write_segments(self, number: int, writer: SegmentWriter) -> Written:
        """Write the segments of version `number`. Until a manifest names them, they are only orphans."""
        with self._writing(number):
            return writer.write(number)

    @contextmanager
    def _writing(self, number: int) -> Iterator[None]:
        """Report a failure within the block as that of writing version `number`, or as a lost race for it."""
        with self.doing(f"write version {number} in"):
            try:
                yield
            except FileNotFoundError:  # the winner of a race deletes unfinished files, and so the loser's too
                self._check_free(number)
                raise

    def _check_free(self, number: int) -> None:
        """Raise if there is a version `number` or a later one.

        Pruning frees old numbers, so a free name alone does not prove that this writer is current.
        """
        newest = max(self.stamps(), default=0)
        if newest >= number:
            raise self._taken(newest)

    def next_number(self, saved: int) -> int:
        """The number for the version after `saved`.

        It passes over a number whose write failed, since the store may have only lost its reply.
        """
        return max(saved, self.claimed, *self._unsure) + 1

    def write_manifest(self, header: Header, contents: Contents) -> None:
        """Make the version exist, or raise `VersionTakenError` if another writer has the model.

        After a crash at any point the version is either whole or absent.
        """
        number = header.version
        data = Manifest(header, contents).to_bytes()
        self._check_free(number)
        if self._unsure and self.claimed:  # a rival may have the number that was passed over
            self.check_claim()
        self._unsure = self._unsure | {number: data}
        with self._writing(number):
            try:
                self.folder.create(file_name(number), data)
            except FileExistsError:
                self._unsure = {}
                raise self._taken(number) from None
        self.claimed = number
        self._unsure = {}
        self.check_claim()

    def check_claim(self, listing: dict[str, str] | None = None) -> None:
        """Raise if another writer has gone on from this one's last version. A fresh `listing` spares a request."""
        stamps = self.stamps() if listing is None else _version_stamps(listing)
        # Read in this order, since this writer may be adding a version on another thread.
        newest = max(stamps, default=0)
        unsure = self._unsure
        claimed = self.claimed
        if newest <= claimed:
            return
        with self.doing(f"read version {newest} in"):
            is_ours = newest in unsure and self.folder.read(file_name(newest)) == unsure[newest]
        if not is_ours:
            raise self._taken(newest)

    def _taken(self, number: int) -> VersionTakenError:
        """The error that says that a rival has made version `number`."""
        return VersionTakenError(f"another writer has made version {number} in {self.directory}")

    def prune(self, keep: int, spared: Collection[int | None]) -> None:
        """Delete what is older than the newest `keep` readable versions, but for the first and `spared`.

        It reads manifests only, and each of them once.
        """
        stamps = self.stamps()
        first = min(stamps, default=None)
        kept = {}
        needed_files: set[str] = set()
        readable = 0
        with self.doing("prune"), suppress(MissingVersionError, NewerFormatError):  # a later writer is at work
            for number, stamp in reversed(stamps.items()):
                if readable < keep or number == first or number in spared:
                    files = self._named.get((number, stamp)) or self._segments_of(number)
                    kept[number, stamp] = files
                    if files is not None:
                        readable += 1
                        needed_files |= files
                else:
                    self.folder.delete(file_name(number))
            self._named = kept
            self._sweep(needed_files, max(stamps, default=0))

    def delete_unnamed_segments(self) -> bool:
        """Delete the segments that no version names. False if it could not tell, as a version has just been pruned."""
        numbers = self.numbers()
        with self.doing("tidy"), suppress(MissingVersionError):
            self._sweep(set[str]().union(*(self._segments_of(number) or () for number in numbers)), numbers[-1])
            return True
        return False

    def _segments_of(self, number: int) -> set[str] | None:
        """The version's files. None if its manifest is damaged."""
        try:
            return {file_name(number), *map(sys.intern, self.manifest(number).contents.names())}
        except DamagedVersionError:
            return None

    def _sweep(self, named: set[str], newest: int) -> None:
        """Delete the segments that are not `named`.

        One for a later version than `newest` stays: it may belong to a rival that is about to name it.
        """
        for name in self.folder.listing(segments.FOLDER).keys() - named:
            number = segments.version_of(name)
            if number is not None and number <= newest:
                self.folder.delete(name)

    def delete_leftovers(self) -> None:
        """Delete the unfinished files that writers left when they died. Only the current writer may call it."""
        with self.doing("tidy"):
            for name in self.folder.listing() | self.folder.listing(segments.FOLDER):
                if name.rpartition("/")[2].startswith(PARTIAL + "v"):
                    self.folder.delete(name)
