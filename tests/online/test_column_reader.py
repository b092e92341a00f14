"""The compiled reader and writer of many records give what the careful ones do."""

import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from deepgbm.model.data.schema import LIST, TEXT, Reading, Schema
from deepgbm.online.records import column_reader
from deepgbm.online.records.answers import Answers
from deepgbm.online.records.codecs.json_predictions import encode_predictions
from deepgbm.online.records.column_reader import ColumnReader, Plain
from deepgbm.online.records.events import EventDecoder
from deepgbm.online.records.record_batch import RecordBatch
from deepgbm.online.records.router import InputSettings
from scripts.serializers import message_class, serializer
from support import Record, mutations, records

SCHEMA = Schema(
    task="binary",
    label="label",
    classes=("0", "1"),
    numeric=("x", "user.age"),
    categorical=("città",),
    other={TEXT: ("note",), LIST: ("tags",)},
    max_tokens=8,
    ignored=("skip",),
    id="id",
    weight="w",
    reading=Reading(),
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from([0, 1, "1"])
VALUES = dict.fromkeys(("label", "x", "città", "note", "skip", "id", "w"), SCALARS)
VALUES |= {"tags": st.lists(SCALARS, max_size=3), "user": st.fixed_dictionaries({"age": SCALARS})}
VALUES |= {"other": SCALARS | st.lists(SCALARS, max_size=2) | st.fixed_dictionaries({}, optional={"a": SCALARS})}
LIKELY = {"x": st.floats(-2, 2), "città": st.sampled_from("ab"), "note": st.just("a b")}
FIELDS = st.builds(dict.__or__, st.just({}) | st.fixed_dictionaries(LIKELY), st.fixed_dictionaries({}, optional=VALUES))
EVENTS = st.builds(
    lambda event, escape, indent: json.dumps(event, ensure_ascii=escape, indent=indent).encode(),
    FIELDS,
    st.booleans(),
    st.sampled_from([None, 1]),
)
NUMBERS = (
    b"01 1. .5 - -0 1e 1e+2 1E-400 1e30 1e31 +1 0.000000000000000000001234 99999999999999999999 18446744073709551616.5"
)
ODD = [
    *(b'{"x": %s}' % number for number in NUMBERS.split()),
    *(b'{"x": 1%s' % end for end in (b"", b",}", b"}}", b"} ", b"}\0", b"} 1", b', "x": 2}', b', "user": {}}', b"},")),
    *(b'{"x": 1, "skip": %s}' % value for value in (b"tru", b"falsy", b"nul", b'"\\', b'"\\"}', b'"\t"', b"[]", b"{}")),
]


def nothing_taken(_, batch):
    return Plain(np.zeros(len(batch), bool), {}, np.zeros(len(batch), bool), {})


@mock.patch("deepgbm.online.records.events._FEWEST_FOR_COLUMNS", 0)
def assert_readers_agree(values, inputs=None, schema=SCHEMA):
    """Returns how many the compiled one took."""
    batch, decoder = records(*values), EventDecoder(schema, inputs)
    decoder.want_unknown_values(False)
    if inputs:
        inputs.formats.resolve(inputs.formats.unresolved(RecordBatch.of(batch)))
    with mock.patch.object(column_reader, "_MET_EVERY", 1):
        decoder.decode(batch)  # it meets the unknown fields
    quick = decoder.decode(batch)
    with mock.patch.object(ColumnReader, "read", nothing_taken):
        careful = EventDecoder(schema, inputs).decode(batch)
    for told in (
        lambda decoded: (
            [*decoded.records],
            repr(decoded.ids),
            decoded.bad_labels.keys(),
            decoded.skipped,
            decoded.unknown_keys,
            decoded.requests,
        ),
        lambda decoded: sorted((r.offset, why) for r, why in decoded.unusable),
    ):
        assert told(quick) == told(careful)
    for name, array in careful.rows.state().items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(getattr(quick.rows, name), array, rtol=1e-15, err_msg=name)
        else:
            np.testing.assert_array_equal(getattr(quick.rows, name), array, name)
    return int(decoder._events.reader.read(batch).taken.sum())


@settings(max_examples=300)
@given(st.lists(EVENTS | EVENTS.flatmap(mutations) | st.none(), max_size=5))
@example(ODD)
@example([b'{"x": 1, "skip": "\xff"}', b'{"x": 1, "tags": [1 2]}', b'{"x": 2}'])
def test_both_readers_agree(values):
    assert_readers_agree(values)


@pytest.mark.parametrize("number", NUMBERS.split())
def test_both_readers_agree_on_each_odd_number(number):
    """Alone, since one broken value can send its whole batch the careful way. 2**64 overflows to a mantissa of 0."""
    assert_readers_agree([b'{"x": %s}' % number])


SHAPINGS = [
    {"root": "data", "where": "type = 'view' or x > 0", "derive": ["x = x * w + other", "note = type || x"]},
    {"where": "città is not null", "derive": ["label = x > 1", "id = other"]},
    {"root": "data", "labels_where": "type = 'click'"},
]
ENVELOPES = st.fixed_dictionaries(
    {}, optional={"data": FIELDS | SCALARS, "type": st.sampled_from(["view", "click", 1]), "id": SCALARS, "x": SCALARS}
)


@pytest.mark.parametrize("shaping", SHAPINGS)
@settings(max_examples=100)
@given(events=st.lists(ENVELOPES | FIELDS, max_size=5))
@example(events=[{"data.x": 1, "data.note": "a", "data.città": "b", "type": "view"}, {"data": '{"x": 1}'}])
def test_both_readers_agree_on_shaped_records(shaping, events):
    assert_readers_agree(unescaped(*events), InputSettings.of("events", None, shaping))


USUAL = {"x": -1.5e-7, "user": {"age": 3}, "città": "Forlì", "tags": ["a]", 1], "note": 'a "b"', "skip": None}


def test_the_usual_records_take_the_quick_way():
    extra = USUAL | {"trace": "é", "client": {"screen": [1, 2], "os": {"name": "x"}}}
    assert (
        assert_readers_agree([json.dumps(USUAL, ensure_ascii=False).encode(), {"x": 1, "y": [{}]}, *unescaped(extra)])
        == 2
    )
    enveloped = [
        {"type": kind, "id": 7, "data": extra | {"x": 0, "w": 1, "other": 2}} for kind in ("view", "view", "click")
    ]
    assert assert_readers_agree(unescaped(*enveloped), InputSettings.of("events", None, SHAPINGS[0])) == 2


def unescaped(*events):
    return [json.dumps(event, ensure_ascii=False).encode(errors="replace") for event in events]


BINARY = Schema(
    task="binary",
    label="label",
    classes=("0", "1"),
    numeric=("x", "small", "user.age"),
    categorical=("city", "kind", "flag"),
    other={LIST: ("tags",)},
    max_tokens=8,
    id="id",
    time="at",
)
AVRO = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": name, "type": kind}
        for name, kind in {
            "id": "long",
            "label": ["null", "double"],
            "x": ["double", "null"],
            "small": "float",
            "city": "string",
            "kind": {"type": "enum", "name": "Kind", "symbols": ["A", "B"]},
            "flag": "boolean",
            "at": {"type": "long", "logicalType": "timestamp-millis"},
            "user": ["null", {"type": "record", "name": "User", "fields": [{"name": "age", "type": "int"}]}],
            "trace": "string",
            "tags": {"type": "array", "items": "string"},
            "links": ["null", {"type": "array", "items": {"type": "string", "avro.java.string": "String"}}],
        }.items()
    ],
}
PROTOBUF = """import "google/protobuf/timestamp.proto";
message Other { int32 x = 1; }
message Event {
  enum Kind { A = 0; B = 1; }
  message User { sint32 age = 1; }
  int64 id = 1; double label = 2; optional double x = 3; float small = 9; string city = 5; Kind kind = 6; bool flag = 7;
  google.protobuf.Timestamp at = 8; User user = 4; oneof tracing { string trace = 300; fixed32 span = 11; }
  repeated string tags = 12; repeated string links = 400;
}"""
TYPED = st.fixed_dictionaries(
    {
        "id": st.integers(-(2**63), 2**63 - 1),
        "label": st.sampled_from([None, 0.0, 1.0]),
        "x": st.none() | st.floats(),
        "small": st.floats(width=32),
        "city": st.text(max_size=4),
        "kind": st.sampled_from("AB"),
        "flag": st.booleans(),
        "at": st.integers(10**12, 2 * 10**12),
        "user": st.none() | st.fixed_dictionaries({"age": st.integers(-(2**31), 2**31 - 1)}),
        "trace": st.text(max_size=4),
        "tags": st.lists(st.text(max_size=3) | st.just("["), max_size=3),
        "links": st.none() | st.lists(st.text(max_size=3), max_size=2),
    }
)


@pytest.mark.parametrize("kind", ["avro", "protobuf", "json-schema"])
@pytest.mark.parametrize("settings_", [{}, {"where": "x > 0 or kind = 'B'"}])
def test_both_readers_agree_on_records_with_a_schema(registry, kind, settings_):
    schema = {"avro": AVRO, "protobuf": message_class(PROTOBUF, "Event"), "json-schema": {"title": "Event"}}[kind]
    write = serializer(kind, registry.url, "events", schema)
    inputs = InputSettings.of("events", "labels", settings_ | {"schema_registry": registry.url})

    def written(event):
        seconds, millis = divmod(event["at"], 1000)
        return write(event | {"at": {"seconds": seconds, "nanos": millis * 10**6}} if kind == "protobuf" else event)

    @settings(max_examples=40, phases=[Phase.generate])
    @given(st.lists(TYPED.map(written), min_size=1, max_size=3), st.data())
    def agree(values, data):
        taken = assert_readers_agree(values, inputs, BINARY)
        assert taken == len(values) or settings_ or kind == "json-schema"
        assert_readers_agree([value[:5] + data.draw(mutations(value[5:])) for value in values], inputs, BINARY)

    agree()


def test_records_whose_keys_change_their_order_and_their_nesting():
    starts = [{"x": 1, "user": {"age": 2}}, {"user": {"x": 3, "age": 4}}, {"x": 5, "age": 6}, {"x": 7, "città": "c"}]
    events = [start | {"città": "b", "note": "a", "tags": []} for start in starts]
    assert assert_readers_agree(unescaped(*events * 3)) == 12


@given(st.lists(st.none() | st.binary(max_size=3) | st.sampled_from([b"a b", b"a\nb", b'"a"', b'{"id":1}', b"12"])))
def test_the_ids_in_many_keys_are_those_in_each(keys):
    formats, batch = InputSettings().formats, [Record(b"{}", key=key) for key in keys]
    assert formats.ids_in_keys(batch, "id") == [
        (record.key and formats.id_in_key(record, "id")) or None for record in batch
    ]


@given(st.lists(st.tuples(SCALARS, st.floats(), st.integers(0, 2**62)), min_size=1, max_size=4), st.text(max_size=4))
def test_predictions_that_are_written_by_columns_have_the_same_bytes(some, topic):
    ids, values, offsets = zip(*some * 32, strict=True)
    batch = [Record(b"", offset, topic, partition=offset % 1000) for offset in offsets]
    by_columns, each = (
        encode_predictions(Answers(SCHEMA, 12, sent, ids, np.array(values)[:, None], []))
        for sent in (RecordBatch.of(batch), batch)
    )
    assert [*by_columns] == each
