"""Deltas: what has changed in a learner's model within the last second or so, for scorers to follow it by.

A writer numbers the states of its model as steps. A delta leads from one step to a later one, and its file is named by
the writer and the step that it starts from. Deltas are no part of any version, so nothing is lost with them. A small
head file says how far they go, and its beat shows that the learner is alive.

A scorer is a process that only predicts, and a version is a saved state of the model. A beat is a rewriting of the
head. The guard is the learner's check on its own model. A coarse array is one that is sent rounded.
"""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import zstandard

from ..model.arrays import Array
from ..model.changes import Changes, Coarse
from ..model.errors import DamagedVersionError
from . import segments
from .damage import parsing
from .directory import Loaded, VersionStore
from .pace import Beat
from .segment_writer import SegmentWriter
from .version import Version

_FOLDER = "deltas/"
_HEAD = _FOLDER + "head"
_KEPT_BITS = 15  # of a coarse float's mantissa: between four and five digits. Fewer compress better


class Head(msgspec.Struct, frozen=True):
    writer: str
    step: int
    beat: int
    seconds: float  # between two beats
    rest: float = 0.0  # seconds by which the next beat may be later
    promotable: bool = True  # several learners get deltas while the guard objects too, and scorers must not take those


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
        self._store = store
        self._writer = writer
        self._seconds = seconds
        writer.deltas_from = self._step = writer.step
        self._beats = 0
        self._beat = Beat(store.pace)
        self._named_by_versions = deque([0], maxlen=2)

    @property
    def position(self) -> tuple[str, int]:
        """The writer's name, and the step that its deltas have reached."""
        return self._writer.name, self._step

    def write(self, model: dict[str, Any], coarse: Coarse, promotable: bool) -> None:
        """Write a delta up to the writer's latest step if anything has changed, and the head if a beat is due.

        `model` is the model's description, and `coarse` names the arrays that a scorer needs only roughly.
        """
        writer = self._writer
        folder = self._store.folder
        with self._store.doing("write a delta in"):
            if changes := writer.model_since(self._step):
                self._store.pace.note_work()
                folder.replace(_name(writer.name, self._step), _packed(writer.step, model, changes, coarse))
                writer.deltas_from = self._step = writer.step
            if self._beat.due:
                self._beats += 1
                head = Head(writer.name, self._step, self._beats, self._seconds, self._beat.announce(), promotable)
                folder.replace(_HEAD, msgspec.json.encode(head))

    def prune(self, named: int) -> None:
        """Delete the deltas that no scorer needs, after a version whose deltas start from the step `named`.

        Those of the version at the last pruning stay, since a scorer may still be loading it.
        """
        self._named_by_versions.append(named)
        oldest_kept = _name(self._writer.name, self._named_by_versions[0])
        with self._store.doing("prune"):
            for name in self._store.folder.listing(_FOLDER):
                of_another_writer = self._writer.name not in name
                if name != _HEAD and (of_another_writer or name < oldest_kept):
                    self._store.folder.delete(name)


def delete_deltas(store: VersionStore, but_of: str | None = None) -> None:
    """Delete every writer's deltas, and the head. With `but_of`, that writer's deltas and the head stay."""
    with store.doing("tidy"):
        for name in store.folder.listing(_FOLDER):
            if not (but_of and (but_of in name or _HEAD.removeprefix(_FOLDER) in name)):
                store.folder.delete(name)


def read_head(store: VersionStore) -> Head | None:
    """The file that says how far the deltas go. None if it is missing or damaged."""
    with store.doing("read a delta in"), suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(store.folder.read(_HEAD), type=Head)
    return None


def with_deltas(store: VersionStore, start: Loaded, step: int, prefix: str = "") -> tuple[Loaded, int]:
    """The state that the deltas from `start` up to `step` lead to, and how many they were.

    Only the arrays whose names begin with `prefix` are changed.
    """
    version = start.version
    reached = start.step
    count = 0
    while reached < step:
        delta = read_delta(store, start.writer, reached, prefix)
        header = msgspec.structs.replace(version.header, model=delta.model)
        version = Version(header, segments.applied(version.arrays, delta.changes))
        reached = delta.step
        count += 1
    return Loaded(version, start.writer, reached), count


@parsing()
def read_delta(store: VersionStore, writer: str, since: int, prefix: str = "") -> Delta:
    """The delta of `writer` that starts from the step `since`, with the arrays whose names begin with `prefix`."""
    name = _name(writer, since)
    with store.doing("read a delta in"):
        try:
            packed = msgspec.msgpack.decode(zstandard.decompress(store.folder.read(name)), type=_Packed)
        except (FileNotFoundError, zstandard.ZstdError, msgspec.DecodeError):
            raise DamagedVersionError(f"{name} in {store.directory} is damaged or has been pruned") from None
    arrays = {}
    for key, (dtype, shape, data) in packed.arrays.items():
        if key.startswith(prefix):
            arrays[key] = _unshuffled(data, dtype, shape)
    return Delta(packed.step, packed.model, segments.unflattened(arrays))


def _name(writer: str, since: int) -> str:
    """The file of the delta that starts from the step `since`. One writer's names sort by step."""
    return f"{_FOLDER}{writer}-{since:010d}"


def _packed(step: int, model: dict[str, Any], changes: Changes, coarse: Coarse) -> bytes:
    """A delta's file: its changes, with the `coarse` arrays rounded, and compressed."""
    arrays = {}
    for key, array in segments.flattened(changes).items():
        name = key.removesuffix("#values")
        if name in coarse and array.size:
            array = _rounded(array)
            unused_columns = coarse[name]
            array[..., unused_columns] = 0
        arrays[key] = array.dtype.str, list(array.shape), _shuffled(array)
    data = msgspec.msgpack.encode(_Packed(step, model, arrays))
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(data)


def _shuffled(array: Array) -> bytes:
    """The first byte of every value, column by column, then the second, and so on, as HDF5's shuffle filter does.

    Like then stands beside like, which compresses.
    """
    by_column = np.ascontiguousarray(array.T).reshape(-1, 1)
    return by_column.view(np.uint8).T.tobytes()


def _unshuffled(data: bytes, dtype: str, shape: list[int]) -> Array:
    """The array that `_shuffled` made `data` of."""
    planes = np.frombuffer(data, np.uint8).reshape(np.dtype(dtype).itemsize, -1)
    by_column = planes.T.copy().view(dtype)
    return by_column.reshape(shape[::-1]).T.copy()


def _rounded(array: Array) -> Array:
    """A copy with each float rounded to `_KEPT_BITS`. Whole numbers stay as they are, since they count events.

    A changed row is always sent whole, so the errors never add up.
    """
    bits = array.view(f"u{array.itemsize}")
    dropped_bits = np.finfo(array.dtype).nmant - _KEPT_BITS
    half = 1 << (dropped_bits - 1)
    rounded = ((bits + half) >> dropped_bits << dropped_bits).view(array.dtype)
    stays = (array == np.trunc(array)) | np.isnan(array)
    return np.where(stays, array, rounded)
