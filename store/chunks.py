"""The records of a log, in chunks: runs of records that lie together, in memory or in a segment file.

A record has a fixed size, a serial number and a checksum. Records are handled as `words`, an array [records, width] of
64-bit words: the checksum, the serial number, and then the columns.

A log is an append-only list of records, such as the events that wait for labels, and a serial number is a record's
place in it. A segment is an immutable file of a model directory. An origin is a text that says how to read the columns.
"""

import functools
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from ..model.arrays import Array, State
from .folders import Folder

_PIECE_BYTES = 2**20  # read from a segment at a time: more takes fewer reads, and more memory


@dataclass(frozen=True)
class Form:
    """The columns of some records, and the origin that gives them their meaning."""

    origin: str
    columns: tuple[tuple[str, str, tuple[int, ...]], ...]  # name, type and shape

    @classmethod
    def of(cls, origin: str, columns: State) -> "Form":
        """The form of records with these columns, each of which is [records, ...]."""
        return cls(origin, tuple((name, array.dtype.str, array.shape[1:]) for name, array in columns.items()))

    @classmethod
    def from_text(cls, text: str) -> "Form":
        return msgspec.json.decode(text, type=cls)

    def to_text(self) -> str:
        return msgspec.json.encode({"origin": self.origin, "columns": self.columns}).decode()

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        """A record's layout, padded to whole words."""
        fields = [("check", "<u8"), ("serial", "<i8"), *self.columns]
        padding_bytes = -np.dtype(fields).itemsize % 8
        return np.dtype([*fields, ("padding", "u1", (padding_bytes,))])

    @property
    def width(self) -> int:
        """The words of one record."""
        return self._dtype.itemsize // 8

    def pack(self, serials: Array, columns: State) -> Array:
        """The records as words [records, width], with their checksums left 0."""
        records = np.zeros(len(serials), self._dtype)
        for name, array in (columns | {"serial": serials}).items():
            records[name] = array
        return records.view(np.uint64).reshape(-1, self.width)

    def unpack(self, words: Array) -> State:
        """The columns of the records in `words`."""
        records = words.view(self._dtype)[:, 0]
        return {name: records[name].copy() for name, _, _ in self.columns}


def serials_of(words: Array) -> Array:
    return words[:, 1].astype(np.int64)


def are_intact(words: Array) -> Array:
    """Whether each record has the checksum that it should."""
    return checks(words) == words[:, 0]


def checks(words: Array) -> Array:
    """The checksum that each record should have: [records].

    Each word goes through a one-to-one mixing that depends on its place, so a change within one word always shows.

    The 1 that is added keeps a record of all zeros from passing as intact.
    """
    factors = np.arange(1, 2 * words.shape[1] - 1, 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = words[:, 1:] * factors
    mixed ^= mixed >> np.uint64(29)
    return mixed @ factors + np.uint64(1)


class MemoryChunk:
    """Records that no segment holds yet. Their checksums are filled in when they are written.

    Its `words` and `serials` may be replaced by those of the records that are still alive.
    """

    def __init__(self, form: Form, words: Array, serials: Array) -> None:
        self.form = form
        self.words = words
        self.serials = serials
        self.count = len(serials)
        self.first = int(serials[0])
        self.last = int(serials[-1])

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        """All records as one piece: words [records, width], and which are intact, which in memory is all."""
        words = self.words
        yield words, np.ones(len(words), bool)


class FileChunk:
    """A segment of records. It is opened when it is first read, and can then be read even if it is pruned."""

    def __init__(self, folder: Folder, name: str, form: Form, count: int, first: int, last: int) -> None:
        """The file `name` holds `count` records, whose serial numbers lie from `first` to `last`, both included."""
        self._folder = folder
        self.name = name
        self.form = form
        self.count = count
        self.first = first
        self.last = last
        self.serials = np.zeros(0, np.int64)  # known once it has been written or scanned
        self._record_bytes = 8 * form.width
        self._descriptor: int | None = None

    def open(self, content: bytes | None = None) -> int:
        """The file's descriptor, which stays open while the chunk lives. `content` spares a download."""
        if self._descriptor is None:
            self._descriptor = self._folder.open(self.name, content)
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        """The records that the file still has, a piece at a time: words [records, width], and which are intact."""
        try:
            descriptor = self.open()
        except FileNotFoundError:
            return
        records_per_piece = max(1, _PIECE_BYTES // self._record_bytes)
        for start in range(0, self.count, records_per_piece):
            wanted = min(records_per_piece, self.count - start)
            data = os.pread(descriptor, wanted * self._record_bytes, start * self._record_bytes)
            whole_records = len(data) // self._record_bytes  # fewer if the file is cut short
            words = np.frombuffer(data, np.uint64, whole_records * self.form.width).reshape(-1, self.form.width)
            yield words, are_intact(words)

    def records(self, serials: Array) -> list[bytes]:
        """The bytes at the places of the records with these serial numbers, with one read for each run of neighbours.

        The caller checks that they are intact.
        """
        descriptor = self.open()
        places = self.serials.searchsorted(serials)
        run_starts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
        offsets = places[run_starts] * self._record_bytes
        sizes = np.diff(run_starts, append=len(places)) * self._record_bytes
        runs = zip(offsets.tolist(), sizes.tolist(), strict=True)
        return [os.pread(descriptor, size, offset).ljust(size, b"\0") for offset, size in runs]


Chunk = MemoryChunk | FileChunk
