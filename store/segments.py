"""Segments of arrays: their names, their bytes, and how one is applied to the state before it.

A segment is a safetensors file of changes. A change is a whole array, or some rows of one with its new length.

A version, one saved state of a model, is read by applying its segments in turn.
"""

import re
import uuid

import msgspec
import numpy as np
import safetensors.numpy
import xxhash

from ..model.arrays import Array, State
from ..model.changes import ChangedRows, Changes
from ..model.double_buffer import changed
from ..model.errors import DamagedVersionError
from .contents import ArraySegment
from .damage import parsing
from .folders import Folder

FOLDER = "segments/"
GONE = ChangedRows(np.zeros(0, np.int64), np.zeros(0), -1)  # stands for an array that no longer exists
_NAME = re.compile(rf"{FOLDER}v(\d{{8,}})-[\da-f]+-[a-z]+")


def new_name(version: int, holds: str) -> str:
    """A name for a segment of `version`. It has a random part, so rival writers never choose the same."""
    return f"{FOLDER}v{version:08d}-{uuid.uuid4().hex[:12]}-{holds}"


def version_of(name: str) -> int | None:
    """The version for which a segment was written. None for a file that is not a segment."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def flattened(changes: Changes) -> State:
    """Changes as plain arrays. Changed rows become NAME#values and NAME#rows, whose last entry is the new length."""
    arrays: State = {}
    for name, change in changes.items():
        if isinstance(change, ChangedRows):
            arrays[f"{name}#rows"] = np.append(change.rows, change.length).astype(np.int32)
            arrays[f"{name}#values"] = np.ascontiguousarray(change.values)
        else:
            arrays[name] = np.ascontiguousarray(change)
    return arrays


def unflattened(arrays: State) -> Changes:
    """The changes that `flattened` made these arrays of."""
    changes: dict[str, Array | ChangedRows] = {}
    for key, array in arrays.items():
        name, _, role = key.partition("#")
        if role == "rows":
            changes[name] = ChangedRows(array[:-1], arrays[f"{name}#values"], int(array[-1]))
        elif not role:
            changes[name] = array
    return changes


def to_bytes(changes: Changes) -> memoryview:
    """The changes as a safetensors file.

    The library's `save` copies twice, and lets no other thread predict meanwhile.
    """
    widest_first = sorted(flattened(changes).items(), key=lambda pair: -pair[1].itemsize)  # so each is aligned
    header = {}
    start = 0
    for name, array in widest_first:
        kind = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": (start, start + array.nbytes)}
        start += array.nbytes
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    head = np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)
    bodies = [array.reshape(-1).view(np.uint8) for _, array in widest_first]
    return np.concatenate([head, *bodies]).data


@parsing()
def read(folder: Folder, segment: ArraySegment) -> Changes:
    """The changes in a segment's file. Raises `DamagedVersionError` if its checksum is wrong."""
    data = folder.read(segment.name)
    if checksum(data) != segment.checksum:
        raise DamagedVersionError(f"the checksum of {segment.name} does not match")
    return unflattened(safetensors.numpy.load(data))


@parsing()
def applied(before: State, changes: Changes) -> State:
    """The arrays after `changes`. `before` stays as it is, since a model may be predicting with it."""
    after = dict(before)
    for name, change in changes.items():
        if not isinstance(change, ChangedRows):
            after[name] = change
        elif change.length == GONE.length:
            after.pop(name, None)
        else:
            after[name] = changed(before[name], change)
    return after
