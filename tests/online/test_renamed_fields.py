"""Records that have several names of one renamed column."""

import io
import itertools
import json

import fastavro
import numpy as np
import pytest
from msgspec.structs import replace

from deepgbm.model.data.schema import LIST, Schema
from deepgbm.online.records.choice_requests import RequestDecoder
from deepgbm.online.records.events import EventDecoder
from deepgbm.online.records.router import InputSettings
from scripts.serializers import message_class
from support import assert_same_arrays, records

SCHEMA = Schema(
    task="binary",
    label="label",
    classes=("0", "1"),
    numeric=("amount", "user.years"),
    categorical=("town",),
    other={LIST: ("tags",)},
    max_tokens=4,
    time="at",
    former_names={"amount": ("price",), "user.years": ("user.age",), "town": ("city",), "tags": ("labels",)}
    | {"at": ("time",)},
)
DAY = 86_400_000  # milliseconds
OLD = {"price": 2.5, "user": {"age": 30}, "city": "Leeds", "labels": ["a"], "time": 20_000 * DAY}
NEW = {"amount": 7.0, "user": {"years": 40}, "town": "Forlì", "tags": ["b"], "at": 20_001 * DAY}
BOTH = OLD | NEW | {"user": {"age": 30, "years": 40}}
OLD_RENAMED = {"amount": 2.5, "user": {"years": 30}, "town": "Leeds", "tags": ["a"], "at": 20_000 * DAY}


def protobuf(registry, text):
    number = registry.register("t", {"schemaType": "PROTOBUF", "schema": f'syntax = "proto3"; {text}'})["id"]
    event = message_class(text, "Event")
    return lambda fields: number.to_bytes(5) + b"\0" + event(**fields).SerializeToString()


def avro(registry, schema):
    number = registry.register("t", {"schema": json.dumps(schema)})["id"]

    def write(fields):
        fastavro.schemaless_writer(data := io.BytesIO(), schema, fields)
        return number.to_bytes(5) + data.getvalue()

    return write


def record(name, *fields):
    """Each field is its names, their type, and their default."""
    listed = [{"name": one, "type": kind, "default": default} for names, kind, default in fields for one in names]
    return {"type": "record", "name": name, "fields": listed}


def writer(kind, registry):
    if kind == "proto3":
        user = "message User {int32 age = 1; int32 years = 2;} User user = 3;"
        lists = "repeated string labels = 6; repeated string tags = 7; int64 time = 8; int64 at = 9;"
        return protobuf(
            registry,
            f"message Event {{double price = 1; double amount = 2; string town = 4; string city = 5; {user} {lists}}}",
        )
    if kind == "json nulls":
        return lambda fields: json.dumps(dict.fromkeys(BOTH) | fields, ensure_ascii=False).encode()
    fields = [
        (["price", "amount"], "float", -0.1),
        (["town", "city"], "string", 'not "known"'),
        (["labels", "tags"], {"type": "array", "items": "string"}, []),
        (["at", "time"], {"type": "long", "logicalType": "timestamp-millis"}, 0),
    ]
    if kind == "avro nulls":
        fields = [(names, ["null", of_value], None) for names, of_value, _ in fields]
    return avro(registry, record("Event", *fields, (["user"], record("User", (["years", "age"], "int", 0)), {})))


def decoded(registry, values, copies, schema=SCHEMA, **settings):
    """A few records are read one by one, and many by the compiled scan."""
    inputs = InputSettings.of("events", None, {"schema_registry": registry.url} | settings)
    batch, decoder = records(*values * copies), EventDecoder(schema, inputs)
    inputs.formats.resolve(inputs.formats.unresolved(batch))
    events = decoder.decode(batch)
    assert not events.unusable and not events.unknown_keys
    return events.rows[: len(values)], decoder._events.reader.read(batch).taken


@pytest.mark.parametrize("copies", [1, 10])
@pytest.mark.parametrize("kind", ["proto3", "avro defaults", "avro nulls", "json nulls"])
def test_the_name_that_was_set_wins_whatever_the_batch(registry, kind, copies):
    rows, scanned = decoded(registry, [*map(writer(kind, registry), (OLD, NEW, BOTH))], copies)
    expected, _ = decoded(registry, [OLD_RENAMED, NEW, NEW], 1)
    assert_same_arrays(rows.state(), expected.state())
    assert scanned.all()


PRICES = Schema(task="regression", label="label", numeric=("amount",), former_names={"amount": ("price",)})


@pytest.mark.parametrize("copies", [1, 10])
@pytest.mark.parametrize(
    ("old", "new", "amounts"),
    [("", "", [0, 0, 5]), ("", "optional", [0, 0, 0]), ("optional", "optional", [np.nan, 0, 0])],
)
def test_a_zero_is_a_value_unless_it_is_a_default_beside_one(registry, old, new, amounts, copies):
    write = protobuf(registry, f"message Event {{{old} double price = 1; {new} double amount = 2; bool label = 3;}}")
    rows, _ = decoded(registry, [write({}), write({"price": 0}), write({"price": 5, "amount": 0})], copies, PRICES)
    np.testing.assert_array_equal(rows.numbers[:, 0], amounts)


@pytest.mark.parametrize(
    "shaping",
    [
        {"derive": ["price = price / 100"]},
        {"derive": ["amount = price * 2"]},
        {"derive": ["amount = nullif(amount, 3)"]},
        {"where": "amount is null or amount = 0"},
        {"where": "price > 0"},
    ],
    ids=str,
)
def test_expressions_read_each_name_as_it_came_whatever_the_batch(registry, shaping):
    write = protobuf(registry, "message Event {double price = 1; double amount = 2;}")
    pairs = [{"price": price, "amount": amount} for price, amount in itertools.product([None, 200], [None, 3])]
    values = [*pairs, *map(write, pairs)]
    one_by_one, _ = decoded(registry, values, 1, PRICES, **shaping)
    scanned, _ = decoded(registry, values, 10, PRICES, **shaping)
    np.testing.assert_array_equal(scanned.numbers[: len(one_by_one)], one_by_one.numbers)


def test_a_candidates_name_that_was_set_wins(registry):
    text = "message Event {message Item {double price = 1; double amount = 2;} repeated Item candidates = 1;}"
    sent = records(protobuf(registry, text)({"candidates": [{"price": 2}, {"amount": 3}]}))
    inputs = InputSettings.of("events", None, {"schema_registry": registry.url})
    inputs.formats.resolve(inputs.formats.unresolved(sent))
    schema = replace(PRICES, candidates=("amount",))
    [(_, fields)] = EventDecoder(schema, inputs).decode(sent).requests
    assert RequestDecoder(schema).decode(fields, 1).rows.numbers[:, 0].tolist() == [2, 3]
