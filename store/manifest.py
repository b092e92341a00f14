"""The file that makes a version exist: a header, and the names of the segments that hold the rest.

It is a safetensors file with a checksum in every format, so that any release can read the format's number. It may also
hold arrays itself, as a request with a new model does.

A version is one saved state of a model, and a segment is a file of its arrays or logs. The format numbers the way in
which versions are saved. An older one is upgraded as it is read.
"""

import hashlib
from dataclasses import dataclass, field

import msgspec
import numpy as np
import safetensors.numpy

from ..model.arrays import State
from ..model.errors import DamagedVersionError, NewerFormatError
from .contents import Contents
from .damage import parsing
from .migrations import upgraded, upgraded_manifest
from .version import FORMAT, Header, Version

_CHECKSUM_KEY = b'"sha256":"'
_BLANK_CHECKSUM = "0" * 64


@dataclass(frozen=True)
class Manifest:
    header: Header
    contents: Contents = field(default_factory=Contents)

    def to_bytes(self, arrays: State | None = None) -> bytearray:
        """The file, with `arrays` in it if there are any."""
        metadata = {name: msgspec.json.encode(value).decode() for name, value in vars(self).items()}
        tensors = {name: np.ascontiguousarray(array) for name, array in (arrays or {}).items()}
        data = bytearray(safetensors.numpy.save(tensors, metadata | {"sha256": _BLANK_CHECKSUM}))
        place, checksum = _checksum(data)
        data[place] = checksum
        return data

    @classmethod
    @parsing()
    def from_bytes(cls, data: bytes) -> "Manifest":
        """Read the file, in today's format. It raises if the file is damaged, or of a newer format."""
        place, checksum = _checksum(data)
        if data[place] != checksum:
            raise DamagedVersionError("its checksum does not match")
        json_bytes = int.from_bytes(data[:8], "little")  # safetensors begins with the length of its JSON
        metadata = msgspec.json.decode(data[8 : 8 + json_bytes])["__metadata__"]
        format_number = msgspec.json.decode(metadata["header"])["format"]
        if format_number > FORMAT:
            raise NewerFormatError(f"the model has format {format_number}, which needs a newer deepgbm-stream")
        contents = msgspec.json.decode(metadata.get("contents", "{}"), type=Contents)
        header = msgspec.json.decode(metadata["header"], type=Header)
        return cls(*upgraded_manifest(header, contents))


@parsing()
def unpack(data: bytes) -> Version:
    """The version in a file that names no segments."""
    return upgraded(Version(Manifest.from_bytes(data).header, safetensors.numpy.load(data)))


def _checksum(data: bytes | bytearray) -> tuple[slice, bytes]:
    """Where the checksum stands, and the SHA-256 of every other byte."""
    # The rest is JSON text within JSON, so its quotes are escaped and it cannot contain the key.
    start = data.find(_CHECKSUM_KEY) + len(_CHECKSUM_KEY)
    end = start + len(_BLANK_CHECKSUM)
    digest = hashlib.sha256(memoryview(data)[:start])
    digest.update(memoryview(data)[end:])
    return slice(start, end), digest.hexdigest().encode()
