"""Records of a fixed size, each with a serial number and a checksum of its own, in memory or in a segment.

They are handled as rows of 64-bit words: the checksum, the serial number, and then the columns.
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

_PIECE_BYTES = 2**20


@dataclass(frozen=True)
class Form:
    """The columns of some records, and the origin that gives them their meaning."""

    origin: str
    columns: tuple[tuple[str, str, tuple[int, ...]], ...]  # name, type and shape

    @classmethod
    def of(cls, origin: str, columns: State) -> "Form":
        return cls(origin, tuple((name, array.dtype.str, array.shape[1:]) for name, array in columns.items()))

    @classmethod
    def from_text(cls, text: str) -> "Form":
        return msgspec.json.decode(text, type=cls)

    def to_text(self) -> str:
        return msgspec.json.encode({"origin": self.origin, "columns": self.columns}).decode()

    @functools.cached_property
    def _dtype(self) -> np.dtype:
        fields = [("check", "<u8"), ("serial", "<i8"), *self.columns]
        return np.dtype([*fields, ("padding", "u1", (-np.dtype(fields).itemsize % 8,))])

    @property
    def width(self) -> int:
        return self._dtype.itemsize // 8

    def pack(self, serials: Array, columns: State) -> Array:
        records = np.zeros(len(serials), self._dtype)
        for name, array in (columns | {"serial": serials}).items():
            records[name] = array
        return records.view(np.uint64).reshape(-1, self.width)

    def unpack(self, words: Array) -> State:
        records = words.view(self._dtype)[:, 0]
        return {name: records[name].copy() for name, _, _ in self.columns}


def serials_of(words: Array) -> Array:
    return words[:, 1].astype(np.int64)


def checks(words: Array) -> Array:
    """Each word goes through a one-to-one mixing of its own, so a change within one word always shows."""
    factors = np.arange(1, 2 * words.shape[1] - 1, 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = words[:, 1:] * factors
    mixed ^= mixed >> np.uint64(29)
    return mixed @ factors + np.uint64(1)


class MemoryChunk:
    """Records that no segment holds yet. Their checksums are filled in when they are written.

    Its `words` and `serials` may be replaced by those of the records that are still alive.
    """

    def __init__(self, form: Form, words: Array, serials: Array) -> None:
        self.form, self.words, self.serials = form, words, serials
        self.count, self.first, self.last = len(serials), int(serials[0]), int(serials[-1])

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        words = self.words
        yield words, np.ones(len(words), bool)


class FileChunk:
    """A segment of records. It is opened when it is first read, and can then be read even if it is pruned."""

    def __init__(self, folder: Folder, name: str, form: Form, count: int, first: int, last: int) -> None:
        self._folder, self.name, self.form = folder, name, form
        self.count, self.first, self.last = count, first, last
        self.serials = np.zeros(0, np.int64)  # known once it has been written or scanned
        self._size = 8 * form.width
        self._descriptor: int | None = None

    def open(self, content: bytes | None = None) -> int:
        if self._descriptor is None:
            self._descriptor = self._folder.open(self.name, content)
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        """The records that the file still has, and which of them are intact."""
        try:
            descriptor, step = self.open(), max(1, _PIECE_BYTES // self._size)
        except FileNotFoundError:
            return
        for start in range(0, self.count, step):
            data = os.pread(descriptor, min(step, self.count - start) * self._size, start * self._size)
            words = np.frombuffer(data, np.uint64, len(data) // self._size * self.form.width)
            words = words.reshape(-1, self.form.width)
            yield words, checks(words) == words[:, 0]

    def record(self, serial: int) -> bytes:
        """What stands where that record should. The caller checks it."""
        place = int(self.serials.searchsorted(serial)) * self._size
        return os.pread(self.open(), self._size, place).ljust(self._size, b"\0")


Chunk = MemoryChunk | FileChunk
