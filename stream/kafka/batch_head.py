"""The fixed fields that begin a Kafka record batch. See https://kafka.apache.org/documentation/#recordbatch."""

import struct
from typing import NamedTuple


class Head(NamedTuple):
    base_offset: int
    length: int  # in bytes, of all that follows this field
    leader_epoch: int
    magic: int
    checksum: int  # CRC-32C of all that follows this field
    attributes: int
    last_offset_delta: int
    first_timestamp: int
    max_timestamp: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    record_count: int


HEAD = struct.Struct(">qiibIhiqqqhii")
MAGIC = 2  # the version of this format, which came with Kafka 0.11

# Places in a batch, in bytes.
LENGTH_AT = 8
COUNTED_FROM = 12
MAGIC_AT = 16
CHECKSUM_AT = 17
CHECKED_FROM = 21
COMPRESSION_AT = 22  # the attributes' low byte

# Bits of the attributes.
COMPRESSION = 0x07
BROKER_TIME = 0x08  # each record has the time at which the broker appended the batch
TRANSACTIONAL = 0x10
CONTROL = 0x20  # the batch marks a transaction's end


def batch_end(data: bytes, start: int) -> int:
    """Where the batch at `start` says that it ends. That is beyond the data if they hold only part of it."""
    return start + COUNTED_FROM + int.from_bytes(data[start + LENGTH_AT : start + COUNTED_FROM])
