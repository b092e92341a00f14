"""What a learner hands to the reducer about a stretch of its partitions, and what the reducer answers.

The reducer is the one of several learners that merges their work and writes the model. Its answer is the receipt.
"""

import msgspec
import numpy as np
import xxhash

from ...learner.monitoring.status import LearnerNote
from ...model.arrays import State
from ...store.version import UnknownKey

Offsets = dict[str, dict[int, int]]  # topic -> partition -> next offset
_DIGEST_BYTES = 8  # of the checksum that a contribution's bytes begin with


class Contribution(msgspec.Struct, kw_only=True):
    """It is merged only if it starts where the model ends in every partition, so each event counts once."""

    run: str  # names a learner's work from one start in the model's offsets
    number: int  # within that run, from 1
    starts: Offsets
    ends: Offsets
    watermark: float  # no record of an earlier time is still to come in these partitions
    note: LearnerNote
    snapshot: int
    label_unit: tuple[float, float]  # the model's, in which the evidence is
    rest: float = 0.0  # seconds by which the next one may be later
    checksum: int = 0  # of the events in the evidence
    outcomes: dict[str, int] = {}  # of the events that it does not hold as rows
    label_outcomes: dict[str, int] = {}
    dead_letters: list[bytes] = []  # their reasons
    unknown_keys: int = 0
    named_keys: list[bytes] = []
    unknown_columns: list[UnknownKey] = []
    packed: dict[str, tuple[str, list[int], memoryview]] = {}  # each array's type, shape and bytes

    def partition_starts(self) -> list[tuple[str, int, int]]:
        """The topic, the partition and the first offset of each stretch that it covers."""
        starts = []
        for topic, offsets in self.starts.items():
            starts += [(topic, partition, offset) for partition, offset in offsets.items()]
        return starts

    @property
    def arrays(self) -> State:
        """A writable copy of the arrays that were packed with it."""
        return {
            name: np.frombuffer(data, dtype).reshape(shape).copy() for name, (dtype, shape, data) in self.packed.items()
        }

    def to_bytes(self, arrays: State) -> bytes:
        """It and its `arrays` as MessagePack, after a checksum."""
        packed = {
            name: (array.dtype.str, list(array.shape), array.ravel().view(np.uint8).data)
            for name, array in arrays.items()
        }
        body = msgspec.msgpack.encode(msgspec.structs.replace(self, packed=packed))
        return xxhash.xxh3_64_digest(body) + body

    @classmethod
    def from_bytes(cls, data: bytes) -> "Contribution":
        """Read what `to_bytes` wrote. Raises `ValueError` if it is damaged."""
        body = memoryview(data)[_DIGEST_BYTES:]
        if xxhash.xxh3_64_digest(body) != data[:_DIGEST_BYTES]:
            raise ValueError("it fails its checksum")
        return msgspec.msgpack.decode(body, type=cls)


class Receipt(msgspec.Struct, kw_only=True):
    """The reducer renews it a few times a second unless it rests, which shows that it lives."""

    time: float
    offsets: Offsets  # of the model, with all that it has merged
    snapshot: int
    paused: bool
    newest: float  # the latest record time that it knows of
    merged: dict[str, int]  # by run, the number of its latest contribution
    refused: list[str]  # runs, whose learners must start again from `offsets`
    rest: float = 0.0  # seconds by which the next one may be later

    def has_news_since(self, earlier: "Receipt") -> bool:
        """Whether it says more than that the reducer lives."""
        names = "offsets", "snapshot", "paused", "refused"
        return any(getattr(self, name) != getattr(earlier, name) for name in names)
