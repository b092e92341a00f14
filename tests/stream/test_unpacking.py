"""Record batches of every make, from bytes to records and back."""

import gzip
import inspect
import re
import struct
import tracemalloc
from unittest import mock

import lz4.frame
import numpy as np
import pytest
import zstandard
from aiokafka import TopicPartition
from aiokafka.codec import snappy_encode
from aiokafka.producer.message_accumulator import MessageBatch
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder
from aiokafka.record.util import calc_crc32c, encode_varint
from hypothesis import example, given, settings
from hypothesis import strategies as st

from deepgbm.online.records.byte_column import ByteColumn
from deepgbm.online.records.headers import describes_record, unpacked
from deepgbm.online.records.headers import packed as packed_headers
from deepgbm.online.records.record import MAX_RECORD_BYTES
from deepgbm.online.records.record_batch import RecordBatch
from deepgbm.stream.kafka import batches, unpacking
from deepgbm.stream.kafka.batch_writer import OutgoingBatch
from support import mutations

CODECS = [bytes, gzip.compress, snappy_encode, lz4.frame.compress, zstandard.compress]
BROKER_TIME, TRANSACTIONAL, CONTROL = 0x08, 0x10, 0x30


def number(value):
    written = bytearray()
    encode_varint(value, written.append)
    return bytes(written)


def sized(data):
    return number(-1) if data is None else number(len(data)) + data


def body(*values, headers=()):
    named = number(len(headers)) + b"".join(sized(name) + sized(value) for name, value in headers)
    return b"".join(sized(b"\0" + number(n) * 2 + sized(b"key") + sized(v) + named) for n, v in enumerate(values))


def batch(offset, packed, count, attributes=0, producer=-1):
    checked = struct.pack(">hiqqqhii", attributes, max(count - 1, 0), 5000, 9000, producer, 0, 0, count) + packed
    return struct.pack(">qiibI", offset, len(checked) + 9, 0, 2, calc_crc32c(checked)) + checked


def partition(data, offset=0, aborted=()):
    return unpacking._Partition(TopicPartition("events", 0), unpacking._Fetched(data), aborted, offset)


def read(*arguments):
    source = partition(*arguments)
    return [record for records, _ in source.pieces for record in records], source


@pytest.mark.parametrize("codec", range(5))
@pytest.mark.parametrize("odd", [[], [(b"\xff\xfe", b"x")]])
def test_every_compression_is_read_even_with_a_header_name_that_is_not_utf8(codec, odd):
    values = [None, b"", *(b"%d" % n for n in range(1200))]
    packed = CODECS[codec](body(*values, headers=[*odd, (b"other", None), (b"b3", b"trace")]))
    whole = batch(10, bytes(packed), len(values), codec)
    records, source = read(whole + whole[:-1], 11)
    assert [(r.offset, r.timestamp, r.key, r.value, r.headers) for r in records] == [
        (10 + n, 5000 + n, b"key", value, [("b3", b"trace")]) for n, value in enumerate(values) if n
    ]
    assert source.next_fetch_offset == 10 + len(values)


def test_aborted_records_and_empty_control_batches_are_passed_over():
    data = [
        batch(0, body(b"aborted"), 1, TRANSACTIONAL, producer=7),
        batch(1, body(b"another's"), 1, TRANSACTIONAL, producer=8),
        batch(2, b"", 0, CONTROL, producer=7),
        batch(3, body(b"committed"), 1, TRANSACTIONAL, producer=7),
        batch(4, b"", 0),
        batch(5, b"", 0, CONTROL, producer=7),
    ]
    records, source = read(b"".join(data), 0, [(7, 0)])
    assert ([record.value for record in records], source.next_fetch_offset) == ([b"another's", b"committed"], 6)


@pytest.mark.parametrize("codec", [0, 1])
def test_messages_from_before_kafka_0_11_are_read(codec):
    builder = LegacyRecordBatchBuilder(1, codec, 1000)
    builder.append(0, 5000, None, b"old")
    data = bytes(builder.build())
    assert [(record.value, record.timestamp) for record in read(data)[0]] == [(b"old", 5000)]


@pytest.mark.parametrize("codec", [1, 3, 4])
def test_a_batch_that_becomes_huge_is_read_in_little_memory(codec):
    values = [b" " * 2**26, *[b" " * 2**18] * 256, b"last"]
    data = batch(0, CODECS[codec](body(*values)), len(values), codec)
    tracemalloc.start()
    try:
        sizes = [(len(r.value), r.dropped_bytes) for records, _ in partition(data).pieces for r in records]
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert [kept + dropped for kept, dropped in sizes] == list(map(len, values))
    assert sizes[0][0] == MAX_RECORD_BYTES + 1


def test_a_batch_that_cannot_be_unpacked_is_one_bad_record_and_one_that_fails_its_checksum_is_damage():
    odd, good = batch(0, b"not zstd", 3, 4), batch(3, body(b"good"), 1)
    records, source = read(odd + good)
    assert ([(record.offset, record.value) for record in records], source.damage) == ([(0, odd), (3, b"good")], None)
    records, source = read(good[:-1] + b"!" + batch(4, body(b"later"), 1), 3)
    assert (len(records), source.damage, source.next_fetch_offset) == (1, 3, 4)


@settings(max_examples=1500)
@given(st.integers(0, 7), st.booleans(), st.integers(-1, 4), st.data())
@pytest.mark.integration
def test_no_bytes_stop_the_unpacking(codec, inside, count, data):
    plain, pack = body(b"first", None, b"third", headers=[(b"b3", b"trace")]), CODECS[codec % 5]
    packed = pack(data.draw(mutations(plain))) if inside else data.draw(mutations(bytes(pack(plain))))
    records, source = read(batch(0, bytes(packed), count, codec) + batch(9, body(b"after"), 1))
    assert (records[-1].value, source.next_fetch_offset) == (b"after", 10)
    offsets = [record.offset for record in records]
    assert offsets == sorted(set(offsets))


MANY = body(None, b"", *(b"%d" % n * n for n in range(40)))


@settings(max_examples=300)
@given(st.just(MANY) | mutations(MANY), st.sampled_from([0, BROKER_TIME]))
def test_the_scan_of_a_batch_gives_what_the_other_readers_do(packed, attributes):
    data = batch(7, packed, 42, attributes)
    scanned, _ = read(data, 9)
    with mock.patch.object(batches, "scanned", lambda *_: None):
        assert scanned == read(data, 9)[0]
    assert packed != MANY or isinstance(next(partition(data).pieces)[0], RecordBatch)


NAMES = b"b3 B3 b33 traceparent TraceState x-b3-spanid x-b3 ce_id CE_id __value_schema_id other".split()
HEADER = st.tuples(
    st.sampled_from([*NAMES, b"", "x-b3-é".encode(), b"\xff"]),
    st.sampled_from([None, b"", b"a", b"a" * 200, b"a" * 8190]),
)


@settings(max_examples=300)
@given(st.lists(HEADER, max_size=4), st.data())
@example([(b"x-b3-%d" % n, b"") for n in range(33)], None)
def test_the_scan_keeps_the_headers_that_the_other_readers_do(headers, data):
    packed = body(*[b"value"] * 24, headers=headers)
    whole = batch(0, data.draw(st.just(packed) | mutations(packed)) if data else packed, 24)
    scanned = RecordBatch.join(piece for piece, _ in partition(whole).pieces)
    with mock.patch.object(batches, "scanned", lambda *_: None):
        careful = read(whole)[0]
    assert [*scanned] == careful
    passed_on = [[pair for pair in record.headers if not describes_record(pair[0])] for record in careful]
    assert [unpacked(packed) if packed else [] for packed in scanned.traces] == passed_on


def test_a_batch_with_trace_headers_is_scanned():
    whole = batch(0, body(*[b"value"] * 24, headers=[(b"other", b""), (b"traceparent", b"00-af")]), 24)
    records, _ = next(partition(whole).pieces)
    assert isinstance(records, RecordBatch) and records[23].headers == [("traceparent", b"00-af")]


BYTES = st.none() | st.binary(max_size=200)
MESSAGE = st.tuples(st.integers(0, 2**50), BYTES, BYTES, st.lists(st.tuples(st.text(max_size=3), BYTES), max_size=2))


@given(st.lists(MESSAGE, min_size=1, max_size=8), st.integers(0, 1500), st.booleans())
@example([(5, None, None, [])] * 300, 2**20, False)
def test_a_written_batch_is_the_one_that_aiokafka_builds(messages, most_bytes, transactional):
    times, keys, values, headers = zip(*messages, strict=True)
    columns = [ByteColumn.of(column) for column in (keys, values, [*map(packed_headers, headers)])]
    ours = OutgoingBatch(np.array(times), columns, np.arange(len(times)), most_bytes, transactional)
    ours._set_producer_state(7, 2, 100)

    def theirs(count):
        builder = DefaultRecordBatchBuilder(2, 0, transactional, 7, 2, 100, 2**30)
        for offset, message in enumerate(messages[:count]):
            builder.append(offset, *message)
        return bytes(builder.build())

    assert ours._build() == theirs(count := ours.record_count())
    assert count == 1 or ours.size() <= most_bytes
    assert count == len(messages) or len(theirs(count + 1)) > most_bytes


def test_a_written_batch_has_what_the_producer_asks_of_a_builder():
    used = set(re.findall(r"\bself\._builder\.(\w+)", inspect.getsource(MessageBatch))) - {"append"}
    assert "_build" in used and used <= set(dir(OutgoingBatch))
