"""Deltas: what has changed in a learner's model within the last second or so, for scorers to follow it by.

They are no part of any version, so nothing is lost with them. A small head says how far they go, and its
beat shows that the learner is alive and that its guard is content.
"""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import zstandard

from ..model.arrays import Array, State
from ..model.changes import Changes, Coarse
from ..model.errors import DamagedVersionError
from . import segments
from .damage import parsing
from .directory import VersionStore
from .pace import Beat
from .segment_writer import SegmentWriter

_FOLDER = "deltas/"
_HEAD = _FOLDER + "head"
_KEPT_BITS = 15  # of a fraction: between four and five digits


class Head(msgspec.Struct, frozen=True):
    writer: str
    step: int
    beat: int
    seconds: float  # between two beats
    rest: float = 0.0  # seconds by which the next beat may be later


class _Packed(msgspec.Struct):
    step: int
    model: dict[str, Any]
    arrays: dict[str, tuple[str, list[int], bytes]]  # type, shape, and bytes grouped by their place in a value


@dataclass(frozen=True)
class Delta:
    step: int
    model: dict[str, Any]  # its description
    changes: Changes


class DeltaWriter:
    """Make it when `writer` has noted a first version, and before that version is written."""

    def __init__(self, store: VersionStore, writer: SegmentWriter, seconds: float) -> None:
        self._store, self._writer, self._seconds = store, writer, seconds
        writer.deltas_from = self._step = writer.step
        self._beats = 0
        self._beat = Beat(store.pace)
        self._named_by_versions = deque([0], maxlen=2)

    def write(self, model: dict[str, Any], coarse: Coarse) -> None:
        """Lead on to the writer's latest step."""
        writer, folder = self._writer, self._store.folder
        with self._store.doing("write a delta in"):
            if changes := writer.model_since(self._step):
                self._store.pace.note_work()
                folder.replace(_name(writer.name, self._step), _packed(writer.step, model, changes, coarse))
                writer.deltas_from = self._step = writer.step
            if self._beat.due:
                self._beats += 1
                head = Head(writer.name, self._step, self._beats, self._seconds, self._beat.announce())
                folder.replace(_HEAD, msgspec.json.encode(head))

    def prune(self, named: int) -> None:
        """After a version whose deltas lead on from `named`. A scorer may still start from that of the last pruning."""
        self._named_by_versions.append(named)
        wanted = _name(self._writer.name, self._named_by_versions[0])
        with self._store.doing("prune"):
            for name in self._store.folder.listing(_FOLDER):
                if name != _HEAD and (self._writer.name not in name or name < wanted):
                    self._store.folder.delete(name)


def delete_deltas(store: VersionStore) -> None:
    with store.doing("tidy"):
        for name in store.folder.listing(_FOLDER):
            store.folder.delete(name)


def read_head(store: VersionStore) -> Head | None:
    with store.doing("read a delta in"), suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(store.folder.read(_HEAD), type=Head)
    return None


@parsing()
def read_delta(store: VersionStore, writer: str, since: int) -> Delta:
    name = _name(writer, since)
    with store.doing("read a delta in"):
        try:
            packed = msgspec.msgpack.decode(zstandard.decompress(store.folder.read(name)), type=_Packed)
        except (FileNotFoundError, zstandard.ZstdError, msgspec.DecodeError):
            raise DamagedVersionError(f"{name} in {store.directory} is damaged or has been pruned") from None
    arrays: State = {}
    for key, (dtype, shape, data) in packed.arrays.items():
        planes = np.frombuffer(data, np.uint8).reshape(np.dtype(dtype).itemsize, -1)
        arrays[key] = planes.T.copy().view(dtype).reshape(shape[::-1]).T.copy()
    return Delta(packed.step, packed.model, segments.unflattened(arrays))


def _name(writer: str, since: int) -> str:
    return f"{_FOLDER}{writer}-{since:010d}"


def _packed(step: int, model: dict[str, Any], changes: Changes, coarse: Coarse) -> bytes:
    """Column by column and byte by byte, so that like stands beside like and compresses."""
    arrays = {}
    for key, array in segments.flattened(changes).items():
        if (name := key.removesuffix("#values")) in coarse and array.size:
            array = _rounded(array)
            array[..., coarse[name]] = 0
        planes = np.ascontiguousarray(array.T).reshape(-1, 1).view(np.uint8).T
        arrays[key] = array.dtype.str, list(array.shape), planes.tobytes()
    data = msgspec.msgpack.encode(_Packed(step, model, arrays))
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(data)


def _rounded(array: Array) -> Array:
    """Whole numbers stay as they are, since they count events. A row is always sent anew, so errors never add up."""
    bits = array.view(f"u{array.itemsize}")
    dropped = np.finfo(array.dtype).nmant - _KEPT_BITS
    rounded = ((bits + (1 << dropped - 1)) >> dropped << dropped).view(array.dtype)
    return np.where((array == np.trunc(array)) | np.isnan(array), array, rounded)
