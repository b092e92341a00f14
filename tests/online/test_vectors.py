"""A list of numbers of one length is read as that many numeric columns, through every door."""

import functools
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

from deepgbm.bootstrap.examination import Examined
from deepgbm.learner.monitoring.key_judgement import likely_role
from deepgbm.learner.settings import PolicySettings
from deepgbm.model.errors import DeepGBMError
from deepgbm.online import OnlineModel, Predictor
from deepgbm.online.records.codecs.formats import Formats
from deepgbm.online.records.router import InputSettings
from deepgbm.online.records.settings import RegistrySettings
from deepgbm.online.session import Session
from deepgbm.store.directory import VersionStore
from deepgbm.store.models import model_of
from deepgbm.stream.http.inference_protocol import metadata, read_request
from scripts.serializers import message_class, serializer
from support import encoded, records, rows_of, trained

NUMBERS = np.random.default_rng(0).normal(size=(1000, 4)).round(3)
LABELS = (NUMBERS @ [1, -2, 0.5, 0] > 0).astype(int)
FRAME = pl.DataFrame({"id": range(1000), "emb": NUMBERS.tolist(), "x": NUMBERS[::-1, 0], "label": LABELS})
LAST = FRAME.tail(30)


@functools.cache
def first_version():
    return trained(FRAME).first_version()


@pytest.fixture
def directory(tmp_path):
    VersionStore(tmp_path / "model").write(first_version())
    return tmp_path / "model"


def schema_of(table, **settings):
    return Examined.of(table, {"label": "label", "id": "id"} | settings).schema


def taken(*values, inputs=None):
    return Session(model_of(first_version()), 1, inputs=inputs).take(records(*values), 0)


def test_it_predicts_exactly_as_the_same_numbers_in_columns():
    spread = FRAME.with_columns(pl.col("emb").list.to_struct(fields=list("abcd"))).unnest("emb")
    of_columns = Session(model_of(trained(spread).first_version()), 1).take(records(*encoded(spread.tail(30))), 0)
    np.testing.assert_array_equal(taken(*encoded(LAST)).predictions, of_columns.predictions)
    assert ((of_columns.predictions[:, 0] > 0.5) == LABELS[-30:]).mean() > 0.8


def as_csv(spell):
    def write(path):
        FRAME.with_columns(emb=pl.Series([spell(row) for row in NUMBERS])).write_csv(path / "t.csv")
        return path / "t.csv"

    return write


TABLES = {
    "parquet list": lambda path: FRAME.write_parquet(path / "t.parquet") or path / "t.parquet",
    "array": lambda path: FRAME.cast({"emb": pl.Array(pl.Float32, 4)}),
    "json lines": lambda path: FRAME.write_ndjson(path / "t.jsonl") or path / "t.jsonl",
    "csv of json": as_csv(lambda row: json.dumps(row.tolist())),
    "csv of numpy": as_csv(lambda row: np.array2string(row, 20, formatter={"all": "{:.3e}".format})),
    "csv of scalars": as_csv(lambda row: repr(list(row))),
    "csv of repr": as_csv(lambda row: repr(row.astype("f4"))),
    "csv of postgres": as_csv(lambda row: "{" + ",".join(map(str, row)) + "}"),
    "pandas": lambda path: pd.DataFrame(FRAME.to_dict(as_series=False) | {"emb": list(NUMBERS.astype("f4"))}),
    "matrix": lambda path: FRAME.to_dict(as_series=False) | {"emb": NUMBERS},
}


@pytest.mark.parametrize("kind", TABLES)
def test_it_is_recognised_and_read_alike_in_any_table(kind, tmp_path):
    table = TABLES[kind](tmp_path)
    schema = schema_of(table)
    assert schema.vectors == {"emb": 4}
    np.testing.assert_array_equal(rows_of(table, schema).numbers[:, :4], NUMBERS.astype("f4"))


def test_whole_numbers_are_ids_unless_they_are_signed_or_called_a_vector():
    ids = FRAME.with_columns(emb=pl.Series((NUMBERS * 9).astype(int).clip(-1).tolist()))
    assert schema_of(ids).other == {"list": ("emb",)}
    assert schema_of(ids, vector="emb").vectors == {"emb": 4}
    assert schema_of(FRAME.with_columns(emb=pl.Series((NUMBERS * 9).astype(int).tolist()))).vectors == {"emb": 4}
    assert "emb" in schema_of(FRAME.with_columns(emb=pl.Series(["[0.5, 1.5]", "[1.5, 2.5]"] * 500))).categorical


def test_a_table_is_told_its_row_and_the_limit():
    with pytest.raises(
        DeepGBMError, match="row 1,000 of the table: field 'emb' is not a vector of 4 numbers: it has 1"
    ):
        trained(FRAME.with_columns(emb=pl.Series([*NUMBERS[:-1].tolist(), [0.5]])))
    long = LAST.with_columns(emb=pl.Series([[0.5] * 4097] * 30))
    assert schema_of(long).ignored == ("emb",)
    with pytest.raises(DeepGBMError, match="has 4,097 numbers, and the limit is 4,096"):
        schema_of(long, vector="emb")
    with pytest.raises(DeepGBMError, match="holds no lists of numbers"):
        schema_of(LAST.with_columns(emb=pl.lit("red")), vector="emb")


@pytest.mark.parametrize("others", [0, 30])  # a larger batch is scanned
def test_only_the_event_with_another_length_is_refused(others):
    odd = [[1.5, 2], [1, 2, "red", 4], {"a": 1}, [[1, 2], [3, 4]], None, [], [None] * 4, "[1, 2, 3, 4]", [1, 2, 3, 4]]
    answers = taken(*({"x": 1, "emb": value} for value in odd), *encoded(LAST)[:others])
    assert [reason for _, reason in answers.rejected][:3] == [
        "field 'emb' is not a vector of 4 numbers: it has 2",
        "field 'emb' is not a vector, as an item is not a number: 'red'",
        "field 'emb' is not a vector: an object",
    ]
    assert len(answers.predictions) == 5 + others
    null, empty, nulls, text, plain = answers.predictions[:5, 0].round(6)
    assert null == empty == nulls != text == plain


@pytest.mark.parametrize("kind", ["avro", "protobuf"])
def test_binary_formats_carry_it(registry, kind):
    fields = [{"name": "emb", "type": {"type": "array", "items": "float"}}, {"name": "x", "type": "double"}]
    schemas = {
        "avro": {"type": "record", "name": "Event", "fields": fields},
        "protobuf": message_class("message Event {repeated float emb = 1; double x = 2;}", "Event"),
    }
    sent = list(map(serializer(kind, registry.url, "t", schemas[kind]), LAST.select("emb", "x").to_dicts()))
    formats = Formats(RegistrySettings(schema_registry=registry.url))
    formats.resolve(formats.unresolved(records(*sent)))
    found = taken(*sent, inputs=InputSettings(formats=formats))
    np.testing.assert_array_equal(found.predictions, taken(*encoded(LAST)).predictions)


def test_a_tensor_keeps_the_place_of_a_missing_number():
    schema = first_version().header.origin.schema
    assert metadata("m", 1, schema, PolicySettings())["inputs"][0] == {
        "name": "emb",
        "datatype": "FP64",
        "shape": [-1, 4],
    }
    tensor = {"name": "emb", "datatype": "FP64", "shape": [1, 4], "data": [1, None, 3, 4]}
    _, events = read_request(json.dumps({"inputs": [tensor]}).encode(), None, schema)
    assert list(map(json.loads, events)) == [{"emb": [1, None, 3, 4]}]


def test_python_takes_an_array_and_a_reason_names_the_whole_vector(directory):
    explained = Predictor(directory).predict(LAST, explain=True)
    assert [name for name in explained.columns if "contribution" in name] == ["contribution_emb", "contribution_x"]
    one = OnlineModel(directory).predict({"emb": NUMBERS[-1], "x": LAST["x"][-1]})
    assert one["prediction"].item() == pytest.approx(explained["prediction"][-1], abs=0.05)


def test_it_can_be_renamed_added_and_dropped(directory):
    model = OnlineModel(directory)
    before = model.predict(LAST)["prediction"]
    assert likely_role("more", [[0.5, 1], [2, 1.5]]) == "vector-2"
    model.change_columns(rename={"emb": "place"}, add=["more:vector-2"])
    for table in (LAST, LAST.rename({"emb": "place"}).with_columns(more=[0.5, 1.5])):
        np.testing.assert_allclose(model.predict(table)["prediction"], before, atol=1e-4)
    model.change_columns(drop=["place"])
    assert VersionStore(directory).latest().header.origin.schema.numeric == ("x", "more[0]", "more[1]")
    with pytest.raises(DeepGBMError, match="as in vector-16"):
        model.change_columns(add=["again:vector"])


@pytest.mark.parametrize("are_whole", [False, True])
def test_a_lookup_gives_its_vector_whole(are_whole):
    vectors = (NUMBERS[:800] * 10 + 50).astype(int) if are_whole else NUMBERS[:800]
    items = pl.DataFrame({"item": [f"i{n}" for n in range(800)], "emb": vectors.tolist()})
    events = items.select("item", id=pl.int_range(800), label=LABELS[:800], x=NUMBERS[:800, 3])
    model = trained(events, related={"items": items}, vector=["items.emb"] if are_whole else []).model
    assert model.schema.related_features == {f"items.emb[{place}]" for place in range(4)}
