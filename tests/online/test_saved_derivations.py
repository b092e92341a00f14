"""A model saves its --derive, and computes it for raw events and raw tables alike."""

import json
import shlex
import subprocess
import sys
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.examination import Examined
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.captured import METADATA_KEY
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.cli.main import deepgbm as command_line
from deepgbm.learner.settings import JoinSettings
from deepgbm.model import DeepGBMError
from deepgbm.model.data.column_change import ColumnChange, dropped_and_added, renamed
from deepgbm.model.data.derivations import declared
from deepgbm.model.data.schema import Schema
from deepgbm.online import OnlineModel, Predictor
from deepgbm.online.capture.builder import TableBuilder
from deepgbm.online.evaluation.derived_logs import with_derived_requests
from deepgbm.online.records.choice_requests import RequestDecoder
from deepgbm.online.records.events import EventDecoder
from deepgbm.online.records.router import InputSettings, Router
from deepgbm.store.directory import VersionStore
from support import Record, encoded, records, rows_of, shown_items, table

DERIVE = ["x=x * 2", "z=x + y"]
BY_HAND = pl.col("x") * 2, (pl.col("x") * 2 + pl.col("y")).alias("z")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def examined(source, replaced=None, **settings):
    return Examined.of(source, {"label": "label"} | settings, replaced)


def schema_with(*derive, numeric=("x", "z"), **fields):
    return Schema(task="binary", label="label", numeric=numeric, derived=declared(derive), **fields)


def decoded(schema, *events, **settings):
    return EventDecoder(schema, InputSettings.of("events", None, settings)).decode(records(*events))


def capture(stream, labels=None, **settings):
    builder = TableBuilder(InputSettings.of("events", labels, settings), "id", "label", JoinSettings(), Path())
    builder.add(stream, None)
    builder.write(Path("c.parquet"), {}, {})


EVENTS = [
    {"a": 10, "b": 9, "n": 7.0, "f": 0.1, "on": True, "zip": "007", "v": "3.10", "at": "2024-03-01T10:30:00"},
    {"a": 2, "b": 30, "n": None, "f": 2.5, "on": False, "zip": "A1", "v": "3.1", "at": "2024-03-02T23:00:00"},
    {"a": None, "b": 4, "n": 3.0, "f": None, "on": None, "zip": "12", "v": None, "at": None},
]


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("a > b", [1, 0, None]),
        ("greatest(coalesce(a, 0), b) + 0", [10, 30, 4]),
        ("coalesce(a, -1) / b", [10 / 9, 2 / 30, -0.25]),
        ("n // 2", [3, None, 1]),
        ("zip || '-' || n", ["007-7", None, "12-3"]),
        ("f > 0.1", [0, 1, None]),
        ('"on" * 2', [2, 0, None]),
        ("v = '3.10'", [1, 0, None]),
        ("zip = b", [0, 0, 0]),
        ("a is null", [0, 0, 1]),
        ("strftime(\"at\", '%H')", ["10", "23", None]),
        ('epoch("at") % 86400', [37800, 82800, None]),
    ],
)
def test_every_format_gives_the_values_that_an_event_gives(sql, expected):
    frame, derivations = pl.DataFrame(EVENTS), declared([f"z={sql}"])
    frame.write_csv("t.csv", null_value="NA")
    frame.write_ndjson("t.jsonl")
    typed = frame.with_columns(pl.col("f").cast(pl.Float32), pl.col("b").cast(pl.Decimal(9, 2)))
    typed.with_columns(pl.col("at").str.to_datetime()).write_parquet("t.parquet")
    for source in ("t.csv", "t.jsonl", "t.parquet", EVENTS):
        assert read_table(source, TableSettings()).with_derived(derivations).column("z").to_list() == expected, source
    router = Router(InputSettings(), None, "label", frozenset(), saved=derivations)
    assert [fields["z"] for _, _, fields in router.sort(records(*EVENTS))] == expected


def test_a_files_way_of_writing_numbers_is_read_first():
    Path("t.csv").write_text("x;y\n1,5;007\n2;NA\n")
    found = read_table("t.csv", TableSettings(separator=";", decimal_comma=True))
    found = found.with_derived(declared(["z=x * 2", "w=coalesce(y, 'none')"]))
    assert found.frame.select("z", "w").rows() == [(3, "007"), (4, "none")]
    typed = read_table({"x": [Decimal("1.5")], "t": [datetime(2024, 3, 1)]}, TableSettings())
    assert typed.with_derived(declared(["z=x || t"])).column("z")[0] == "1.52024-03-01T00:00:00"


@pytest.mark.parametrize("count", [3, 40])  # one by one, and as columns
def test_events_and_rows_are_decoded_alike_without_a_flag(count):
    schema = examined(table(200), id="id", derive=DERIVE, ignore=["y"]).schema
    assert (schema.numeric, schema.raw_inputs) == (("x", "z"), ("city", "y", "x"))
    raw = table(count, seed=1)
    by_hand = raw.with_columns(BY_HAND).select("x", "z").to_numpy().astype(np.float32)
    np.testing.assert_array_equal(rows_of(raw, schema).numbers, by_hand)
    for flags in ({}, {"derive": ["x = x*2", "z=x+y"]}):
        events = decoded(schema, *encoded(raw), **flags)
        np.testing.assert_array_equal(events.rows.numbers, by_hand)
        assert not events.unknown_keys


def test_a_flag_may_add_a_derivation_and_not_contradict_one():
    schema = schema_with("z=x + 1", numeric=("z", "w"))
    assert decoded(schema, {"cents": 300}, derive=["x=cents / 100", "w=z * 2"]).rows.numbers.tolist() == [[4, 8]]
    with pytest.raises(
        DeepGBMError, match=r"'z=x \+ 2' contradicts the model, which was made with --derive 'z=x \+ 1'"
    ):
        decoded(schema, derive="z=x + 2")


def test_a_column_that_comes_without_its_sources_is_kept_and_a_lacking_source_is_named():
    schema = schema_with("z=a + b")
    assert decoded(schema, {"x": 1, "z": 5}, {"x": 1, "z": 5, "a": 1, "b": 2}).rows.numbers[:, 1].tolist() == [5, 3]
    assert rows_of(pl.DataFrame({"x": [1], "z": [5]}), schema).numbers.tolist() == [[1, 5]]
    with pytest.raises(DeepGBMError, match="--derive z names the column 'b', which the table lacks"):
        rows_of(pl.DataFrame({"x": [1], "z": [5], "a": [1]}), schema)
    with pytest.raises(DeepGBMError, match="row 2 of the table: --derive z fails: a value is not a number: 'many'"):
        rows_of(pl.DataFrame({"x": [1, 1], "a": ["1", "many"], "b": [1, 1]}), schema)
    for source in (table(100), table(100).to_dicts()):
        with pytest.raises(DeepGBMError, match="--derive z names the column 'Y', which the table lacks; the nearest"):
            examined(source, derive="z=x + Y")


def test_the_label_the_id_and_the_time_may_be_derived_and_the_labels_source_is_no_feature():
    raw = table(200).select("x", "city", refund=pl.col("label") * 2.5, n=pl.int_range(200).reverse())
    derive = ["label=refund > 0", "id=city || n", "at=1700000000 + 60 * n"]
    found = examined(raw, id="id", time="at", derive=derive)
    assert "refund" in found.schema.ignored and "label is derived" in found.notes["refund"]
    assert next(found.survey.in_time_order()).column("n").is_sorted()
    events = decoded(found.schema, *encoded(raw))
    assert (events.ids[0], events.rows.labels.tolist()) == (raw["city"][0] + "199", table(200)["label"].to_list())
    assert "refund" in examined(raw, derive=derive, numeric=["refund"]).schema.numeric


@pytest.mark.parametrize("count", [1, 20])
def test_a_source_may_be_renamed_or_dropped(count):
    schema = examined(table(200), id="id", derive=DERIVE).schema
    schema = renamed(schema, ColumnChange(rename=(("x", "u"), ("y", "v"), ("z", "w"))))
    schema = dropped_and_added(schema, ColumnChange(drop=("v",)), 1)
    for event in ({"x": 1, "y": 3, "city": "c1"}, {"u": 1, "v": 3, "city": "c1"}):
        assert decoded(schema, *[event] * count).rows.numbers.tolist() == [[2, 5]] * count
        assert rows_of(pl.DataFrame([event]), schema).numbers.tolist() == [[2, 5]]


def test_a_replacement_keeps_the_derivations_unless_it_is_given_others():
    old = renamed(examined(table(200), derive=DERIVE).schema, ColumnChange(rename=(("y", "v"),)))
    newer = table(200).rename({"y": "v"})
    kept = examined(newer, old)
    assert kept.schema.derived == old.derived
    assert kept.survey.sample.column("z").to_list() == pytest.approx((2 * newer["x"] + newer["v"]).to_list())
    assert examined(newer, old, derive="").schema.derived == ()
    assert examined(newer, old, derive="x=x * 3").schema.derived == declared(["x=x * 3"])


class TestCaptured:
    RAW = table(200)

    def test_its_derivations_are_saved_and_not_applied_twice(self):
        envelopes = [{"data": row} for row in self.RAW.to_dicts()]
        capture(records(*envelopes), root="data", derive=["x=data.x * 2", "z=x + y"])
        schema = examined("c.parquet").schema
        expected = rows_of(self.RAW.with_columns(BY_HAND), msgspec.structs.replace(schema, derived=())).numbers
        np.testing.assert_array_equal(rows_of("c.parquet", schema).numbers, expected)
        np.testing.assert_array_equal(rows_of(self.RAW, schema).numbers, expected)
        np.testing.assert_array_equal(decoded(schema, *envelopes, root="data").rows.numbers, expected)
        np.testing.assert_array_equal(decoded(schema, *encoded(self.RAW)).rows.numbers, expected)
        with pytest.raises(DeepGBMError, match="contradicts the table"):
            examined("c.parquet", derive="x=x * 3")
        with pytest.raises(DeepGBMError, match=r"--derive z reads 'data\.x' after 'x' has been derived"):
            capture(records(*envelopes), root="data", derive=["x=data.x * 2", "z=data.x"])

    def test_one_that_does_not_list_them_is_taken_to_have_those_whose_columns_it_has(self):
        capture(records(*encoded(self.RAW)), derive=DERIVE)
        about = json.loads(pl.read_parquet_metadata("c.parquet")[METADATA_KEY])
        del about["derived"]
        pl.read_parquet("c.parquet").write_parquet("old.parquet", metadata={METADATA_KEY: json.dumps(about)})
        found = examined("old.parquet", derive=DERIVE)
        assert found.survey.sample.column("x").to_list() == (self.RAW["x"] * 2).to_list()
        assert found.schema.derived == declared(DERIVE)

    def test_a_late_labels_derivation_labels_no_event_or_row(self):
        stream = records(*encoded(self.RAW.drop("label")))
        stream += [Record(json.dumps({"id": f"e{n}", "sum": n % 2}).encode(), topic="labels") for n in range(200)]
        for record in stream:
            record.timestamp = 1_700_000_000_000 + 1000 * (record.topic == "labels")
        capture(stream, "labels", derive="label=coalesce(sum, 0) > 0")
        schema = examined("c.parquet").schema
        assert np.isnan(decoded(schema, {"x": 1}).rows.labels).all()
        assert rows_of(self.RAW, schema).labels.tolist() == self.RAW["label"].to_list()
        assert EventDecoder(schema, InputSettings("labels")).decode_both(stream[-2:])[1].rows.labels.tolist() == [0, 1]


class TestChoosing:
    LOG = shown_items(300).with_columns(rate=2.0 + pl.int_range(300) % 3)
    ROLES = (("candidate", ["item", "price"]), ("position", "slot"))

    def test_a_candidate_gets_the_values_of_its_row(self):
        derive = ["local=price * rate", "rate=rate + price"]
        schema = examined(self.LOG, derive=derive, **dict(self.ROLES)).schema
        assert schema.candidates == ("item", "price", "local", "rate")
        [request] = records({"segment": "s0", "rate": 3, "candidates": [{"item": "i0", "price": p} for p in (1, 2)]})
        rows = RequestDecoder(schema).decode(EventDecoder(schema).fields(request), 1).rows
        assert schema.numeric == ("price", "rate", "local") and rows.numbers.tolist() == [[1, 4, 3], [2, 5, 6]]

    def test_a_logged_row_is_not_derived_again(self):
        log = pl.DataFrame({"x": [2, 2], "z": [0, 0], "choice_count": [1, None]})
        assert rows_of(log, schema_with("x=x * 2")).numbers[:, 0].tolist() == [2, 4]

    def test_a_log_gets_the_derivations_that_are_newer_than_it(self):
        request = json.dumps({"x": 2, "candidates": [{"price": 3}]})
        log = read_table({"x": [2], "price": [3], "choice_count": [1], "choice_request": [request]}, TableSettings())
        schema = schema_with("x=x * 2", "z=x * price", candidates=("price", "z"))
        assert log.rows(schema).numbers.tolist() == [[2, 6]]
        derived = json.loads(with_derived_requests(log, schema, schema.derived).column("choice_request")[0])
        assert (derived["x"], derived["candidates"]) == (2, [{"price": 3, "z": 6}])
        with pytest.raises(DeepGBMError, match="--derive z reads both"):
            with_derived_requests(read_table({"x": [2], "price": [3]}, TableSettings()), schema, schema.derived)

    def test_a_feature_cannot_rest_on_the_position(self):
        with pytest.raises(DeepGBMError, match="--derive first reads 'slot'"):
            examined(self.LOG, derive="first=slot = 1", **dict(self.ROLES))


def test_the_commands_and_python_predict_raw_tables_as_a_model_of_a_derived_table_does(capsys):
    def command(line):
        command_line.main(shlex.split(line), standalone_mode=False)
        return capsys.readouterr().out

    raw, later = table(400).with_columns(n=pl.int_range(400)), table(100, seed=1).with_columns(n=pl.int_range(100))
    derive, at = [*DERIVE, "at=1700000000 + n"], (1_700_000_000 + pl.col("n")).alias("at")
    settings = {"label": "label", "id": "id", "time": "at", "preset": "fast", "memory": False}
    bootstrap(raw, out="saved", derive=derive, **settings)
    bootstrap(raw.with_columns(*BY_HAND, at), out="by_hand", **settings)
    expected = pytest.approx(Predictor("by_hand").predict(later.with_columns(*BY_HAND, at))["prediction"].to_list())
    assert Predictor("saved").predict(later)["prediction"].to_list() == expected
    learned = OnlineModel("by_hand").learn(later.with_columns(*BY_HAND, at))["prediction"].to_list()
    assert OnlineModel("saved").learn(later.to_dicts())["prediction"].to_list() == pytest.approx(learned)

    later.write_csv("later.csv")
    flags = " ".join(f"--derive '{text}'" for text in derive)
    for line in ("predict saved later.csv", f"predict saved later.csv {flags}", f"predict by_hand later.csv {flags}"):
        assert pl.read_csv(command(line).encode())["prediction"].to_list() == expected
    scores = json.loads(command(f"compare saved by_hand later.csv --json {flags}"))["scores"]
    assert scores["saved"] == pytest.approx(scores["by_hand"])
    for line in ("predict saved later.csv", "serve saved --port 1", "compare saved saved later.csv"):
        with pytest.raises(DeepGBMError, match="contradicts the model"):
            command(f"{line} --derive x=x")

    raw.write_csv("raw.csv")
    replacing = "--out saved --replace --force"  # the old model has learned these rows, and so looks better
    printed = command(f"bootstrap raw.csv --label label --time at --preset fast --no-memory {replacing}")
    assert "derived as x + y" in printed and "not compared" not in printed
    assert VersionStore("saved").latest_model().header.origin.schema.derived == declared(derive)


def test_a_model_without_derivations_loads_no_sql_library():
    code = """
import sys
from deepgbm.bootstrap.examination import Examined
from deepgbm.online.records.events import EventDecoder
found = Examined.of([{"x": n, "label": n % 2} for n in range(50)], {"label": "label"})
found.survey.sample.with_present_names(found.schema)
EventDecoder(found.schema)
assert "sqlglot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_python_derives_an_id_and_a_requests_candidates():
    log = shown_items(600).with_columns(n=pl.int_range(600), cents=pl.col("price") * 100).drop("price")
    roles = {"id": "id", "candidate": ["item", "price"], "ignore": ["cents", "n"]}
    bootstrap(log, label="label", out="m", preset="fast", derive=["price=cents / 100", "id='e' || n"], **roles)
    assert Predictor("m").predict(log[:2])["id"].to_list() == ["e0", "e1"]
    request = {"n": 7, "segment": "s0", "candidates": [{"item": "i0", "cents": 100}, {"item": "i0", "cents": 9000}]}
    answer = OnlineModel("m").choose(request, value="price", explore=0)
    assert (answer["id"], answer["chosen"][0]["index"]) == ("e7", 1)
