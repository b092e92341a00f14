"""A related topic's records, in every envelope and format, to the rows of their source."""

import base64
import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from deepgbm.model.data import columns
from deepgbm.model.data.reading import category_hashes
from deepgbm.model.data.schema import Entity, RelatedSource, Schema, elements
from deepgbm.online.records.codecs.formats import Formats
from deepgbm.online.records.events import EventDecoder
from deepgbm.online.records.record_batch import RecordBatch
from deepgbm.online.records.related import RelatedDecoder
from deepgbm.online.records.settings import RegistrySettings
from scripts.serializers import schema_of, serializer
from support import Record

SCHEMA = Schema(
    task="regression",
    label="",
    time="at",
    numeric=("price",),
    categorical=("sku",),
    ignored=("tags",),
    hashed_as={"sku": "item"},
)
LOOKUP = RelatedSource(name="products", is_lookup=True, schema=SCHEMA, keys={"item": "sku"}, aggregates=())
ACTIVITY = replace(LOOKUP, is_lookup=False)
ROWS = [{"sku": n, "price": n / 2, "at": 1_700_000_000 + n} for n in range(30)]
SKUS = {category_hashes(SCHEMA, "sku")[n]: n for n in range(30)}


def change(op, before=None, after=None):
    return {"before": before, "after": after, "source": {"table": "products"}, "op": op, "ts_ms": 1}


def record(value, key=None):
    return Record(value if value is None or isinstance(value, bytes) else json.dumps(value).encode(), key=key)


def outcome(decoder, records):
    """Each row as its key and its price or "deleted", and the reasons for the dead letters."""
    _, rows, deleted, rejected = decoder.decode(RecordBatch.of(records))
    values = ["deleted" if gone else price for gone, price in zip(deleted, rows.numbers[:, 0].tolist(), strict=True)]
    return list(zip(map(SKUS.get, rows.categories[:, 0].tolist()), values, strict=True)), [why for _, why in rejected]


ENVELOPES = {
    "flat": lambda row: row | {"tags": ["a"], "new": {"x": 1}},
    "any other": lambda row: {"type": "product", "body": row},
    "cloudevent": lambda row: {"specversion": "1.0", "id": "x", "data": row},
    "debezium": lambda row: change("c", after=row),
    "debezium in a cloudevent": lambda row: {"specversion": "1.0", "data": change("r", after=row)},
    "debezium, flattened": lambda row: row | {"__deleted": "false"},
    "slow: base64": lambda row: {
        "specversion": "1.0",
        "data_base64": base64.b64encode(json.dumps(row).encode()).decode(),
    },
    "slow: connect": lambda row: {"schema": {"type": "struct", "fields": []}, "payload": change("c", after=row)},
    "slow: mongodb": lambda row: change("c", after=json.dumps(row)),
}


@pytest.mark.parametrize("source", [LOOKUP, ACTIVITY])
@pytest.mark.parametrize("envelope", ENVELOPES)
def test_the_row_is_found_in_any_envelope_and_the_usual_ones_are_scanned(envelope, source):
    decoder = RelatedDecoder(source, Formats())
    records = [record(ENVELOPES[envelope](row)) for row in ROWS]
    for _ in range(3):
        assert outcome(decoder, records) == ([(n, n / 2) for n in range(30)], [])
    assert envelope.startswith("slow") or decoder._reader().read(records).taken.all()


@pytest.mark.parametrize("kind", ["avro", "protobuf", "json-schema"])
def test_formats_with_a_registry(registry, kind):
    records = [
        record(value) for value in map(serializer(kind, registry.url, "t", schema_of(kind, pl.DataFrame(ROWS))), ROWS)
    ]
    formats = Formats(RegistrySettings(schema_registry=registry.url))
    formats.resolve(formats.unresolved(records))
    decoder = RelatedDecoder(LOOKUP, formats)
    assert outcome(decoder, records) == ([(n, n / 2) for n in range(30)], [])
    assert decoder._reader().read(records).taken.all()


# A record, and what a lookup and an activity make of it: a row, nothing, or a part of a dead letter's reason.
CASES = [
    (record(ROWS[2]), (2, 1), (2, 1)),
    (record(change("c", after=ROWS[2])), (2, 1), (2, 1)),
    (record(change("u", after=ROWS[4])), (4, 2), None),
    (record(change("d", before=ROWS[4])), (4, "deleted"), None),
    (record(change("d"), b'{"schema": null, "payload": {"sku": 5}}'), (5, "deleted"), None),
    (record(ROWS[4] | {"__deleted": "true"}), (4, "deleted"), None),
    (record(None, b"6"), (6, "deleted"), None),
    (record(None, (7).to_bytes(8)), (7, "deleted"), None),
    (record({"price": 3, "at": 1}, b"8"), (8, 3), (None, 3)),
    (record(None), "field 'sku' is neither in the record nor in its key", None),
    (record(change("t")), "its op is none of", "its op is none of"),
    (record(ROWS[2] | {"price": "dear"}), "field 'price' is not a number", "field 'price' is not a number"),
    (record({"colour": "red"}), "no key is a column of the source", "no key is a column of the source"),
    (record(b'{"sku": '), "broken JSON", "broken JSON"),
]


@pytest.mark.parametrize("is_lookup", [True, False])
@given(batches=st.lists(st.lists(st.sampled_from(CASES), max_size=40), max_size=4))
def test_changes_deletes_and_bad_records_in_any_mixture(is_lookup, batches):
    decoder = RelatedDecoder(LOOKUP if is_lookup else ACTIVITY, Formats())
    for cases in [CASES, *batches]:
        expected = [case[1 if is_lookup else 2] for case in cases]
        rows, reasons = outcome(decoder, [case[0] for case in cases])
        assert rows == [row for row in expected if isinstance(row, tuple)]
        for reason, part in zip(reasons, [part for part in expected if isinstance(part, str)], strict=True):
            assert reason.startswith(f"in 'products', {part}")


def test_a_lookup_may_have_a_vector():
    schema = replace(SCHEMA, numeric=elements("emb", 2), vectors={"emb": 2})
    records = [record(row | {"emb": [0.5] * (3 if row["sku"] == 9 else 2)}) for row in ROWS]
    _, rows, _, [(_, reason)] = RelatedDecoder(replace(LOOKUP, schema=schema), Formats()).decode(
        RecordBatch.of(records)
    )
    np.testing.assert_array_equal(rows.numbers, np.full((29, 2), 0.5))
    assert reason == "in 'products', field 'emb' is not a vector of 2 numbers: it has 3"


@given(st.lists(st.integers(-(10**21), 10**21) | st.sampled_from([1_700_000_000_123, 0.5, None, "soon"]), min_size=1))
def test_a_scanned_column_of_times_reads_as_its_values_do_one_by_one(raw):
    faults = {}, {}
    scanned = columns.times(columns.Coded(raw, np.arange(len(raw))), "at", None, faults[0])
    np.testing.assert_array_equal(scanned, columns.times(raw, "at", None, faults[1]))
    assert faults[0] == faults[1]


def test_an_event_without_a_time_of_its_own_has_its_records():
    entity = Entity(columns=("sku",), half_lives=(1, 2, 3), cap=9)
    schema = Schema(task="regression", label="y", time="record_time", categorical=("sku",), keys=(entity,))
    sent = [Record(b'{"sku": 1}', timestamp=5000)] * 20
    assert set(EventDecoder(schema).decode(sent).rows.times) == {5}
    assert list(EventDecoder(schema).decode([sent[0], record({"sku": 1, "record_time": 7})]).rows.times) == [5, 7]
