"""The format of a version: one safetensors file, with a JSON header and a checksum in its metadata."""

import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from ..arrays import State
from ..errors import DamagedVersionError, DeepGBMError
from . import format1

FORMAT = 1
_CHECKSUM_KEY = b'"sha256":"'
_BLANK_CHECKSUM = "0" * 64


class Progress(msgspec.Struct, kw_only=True):
    """How far the stream has been taken in. Events that are not yet learned are among the version's arrays."""

    offsets: dict[str, dict[int, int]] = {}  # topic -> partition -> next offset
    topic_ids: dict[str, str] = {}
    outcomes: dict[str, int] = {}
    label_outcomes: dict[str, int] = {}
    pending: int = 0  # events in the open mini-batch
    waiting: int = 0  # events that wait for their labels
    learned_checksum: int = 0
    unknown_keys: int = 0
    updates: int = 0
    discarded_updates: int = 0
    refits: int = 0
    rollbacks: int = 0
    undone: int = 0  # learned events that a rollback took back
    paused: bool = False
    pinned: int | None = None
    last_request: str = ""


class Header(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    version: int
    parent: int | None
    model_id: str
    reason: str  # why it was written: start, events, time, shutdown, or a request's action
    time: datetime = msgspec.field(default_factory=lambda: datetime.now(UTC))
    snapshot: int  # the version, made by bootstrap, that this model has learned on from
    last_promoted: int  # the latest version that passed the guard's check; it may be this one
    scores: dict[str, float]
    scored_events: int = 0  # how many events `scores` cover; 0 while they are bootstrap's
    progress: Progress
    model: dict[str, Any]
    guard: dict[str, Any] = {}

    @property
    def serving(self) -> int:
        """The version that scorers load."""
        return self.progress.pinned or self.last_promoted

    def successor(self, number: int, reason: str, **changes: Any) -> "Header":
        succession = {"format": FORMAT, "version": number, "parent": self.version, "time": datetime.now(UTC)}
        return msgspec.structs.replace(self, reason=reason, **succession, **changes)


@dataclass(frozen=True)
class Version:
    header: Header
    arrays: State = field(repr=False)

    def to_bytes(self) -> bytearray:
        metadata = {"header": msgspec.json.encode(self.header).decode(), "sha256": _BLANK_CHECKSUM}
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        data = bytearray(safetensors.numpy.save(arrays, metadata))
        place, checksum = _checksum(data)
        data[place] = checksum
        return data

    @classmethod
    def from_bytes(cls, data: bytes) -> "Version":
        header, arrays = read_header(data), safetensors.numpy.load(data)
        return cls(header, arrays if "parts" in header.model else format1.upgrade(header.model, header.guard, arrays))


def read_header(data: bytes) -> Header:
    """Verify a whole version and return its header."""
    place, checksum = _checksum(data)
    if data[place] != checksum:
        raise DamagedVersionError("its checksum does not match")
    text = msgspec.json.decode(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["header"]
    fields = msgspec.json.decode(text)
    if fields["format"] > FORMAT:
        raise DeepGBMError(f"the model has format {fields['format']}, which needs a newer deepgbm-stream")
    return msgspec.json.decode(text, type=Header)


def _checksum(data: bytes | bytearray) -> tuple[slice, bytes]:
    """Where the checksum stands, and the SHA-256 of every other byte."""
    # The header is a JSON string within JSON, so its quotes are escaped and it cannot contain the key.
    start = data.find(_CHECKSUM_KEY) + len(_CHECKSUM_KEY)
    end = start + len(_BLANK_CHECKSUM)
    digest = hashlib.sha256(memoryview(data)[:start])
    digest.update(memoryview(data)[end:])
    return slice(start, end), digest.hexdigest().encode()
