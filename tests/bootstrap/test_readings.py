"""Ordinary tables and events that are easy to misread."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from deepgbm.bootstrap.examination import Examined
from deepgbm.model import DeepGBMError
from deepgbm.model.data.schema import Reading
from deepgbm.model.data.values import epoch_seconds
from deepgbm.online import Predictor
from deepgbm.online.records.events import EventDecoder
from deepgbm.store.directory import VersionStore
from support import assert_same_arrays, records, table, trained

FRAME = table(240).with_columns(pl.col("x", "y").round(2))
NUMBER = pl.int_range(pl.len())


def cycle(*values):
    return pl.Series(list(values) * (len(FRAME) // len(values)))


@pytest.fixture
def examine(tmp_path):
    def examine(source, kind="csv", **settings):
        if not isinstance(source, pl.DataFrame | str):
            return Examined.of(source, {"label": "label"} | settings)
        path = tmp_path / f"t.{kind}"
        path.write_text(source) if isinstance(source, str) else getattr(source, f"write_{kind}")(path)
        return examine(path, **settings)

    return examine


def rows(examined):
    return examined.decode(examined.survey.sample)[0]


def sent(examined, name, *values, schema=None):
    """What each value of one column becomes in an event."""
    events = EventDecoder(schema or examined.schema).decode(records(*({"x": 0, name: value} for value in values)))
    assert not events.unusable, events.unusable
    if name in examined.schema.numeric:
        return events.rows.numbers[:, examined.schema.numeric.index(name)].tolist()
    return events.rows.categories[:, examined.schema.categorical.index(name)].tolist()


@pytest.mark.parametrize("glob", ["", "*/*/*.parquet"])
def test_folders_named_for_a_column_give_that_column(examine, tmp_path, glob):
    frame = FRAME.with_columns(city=cycle("São Paulo", "a/b", None), slot=cycle(3, 12))
    frame.write_parquet(folder := tmp_path / "run=1", partition_by=["city", "slot"])
    found = examine(folder / glob).survey.sample.frame
    assert found.select(frame.columns).sort("id").equals(frame.sort("id")) and found.width == frame.width


@pytest.mark.parametrize(("name", "mark"), [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json")])
@pytest.mark.parametrize("inside", ["", "data", "data/*.parquet"])
def test_a_table_with_superseded_files_is_refused_by_name(examine, tmp_path, name, mark, inside):
    for path in (tmp_path / mark, tmp_path / "data/0.parquet"):
        path.parent.mkdir()
        FRAME.write_parquet(path)
    with pytest.raises(DeepGBMError, match=f"is a {name} table"):
        examine(tmp_path / inside)


@pytest.mark.parametrize("quotes", ["never", "always"])
def test_spaces_after_the_separators_are_no_part_of_names_or_values(examine, quotes):
    clean, text = examine(FRAME), FRAME.write_csv(quote_style=quotes).replace(",", ", ")
    spaced = examine(text)
    assert spaced.schema == clean.schema
    assert_same_arrays(rows(spaced).state(), rows(clean).state())
    assert examine(text, label=" label").schema.feature_columns == clean.schema.feature_columns


@pytest.mark.parametrize("spelling", [("t", "f"), (1, 0), ("Y", "N"), (True, False), ("TRUE", "FALSE")])
def test_a_flag_has_one_meaning_in_any_spelling(examine, spelling):
    examined = examine(FRAME.with_columns(member=cycle(*spelling)))
    true, false = (
        set(sent(examined, "member", *words)) for words in ([True, 1, "t", "Yes", "TRUE"], [False, "0", "F"])
    )
    assert len(true) == len(false) == 1 and true != false


def test_an_accent_is_the_same_in_either_unicode_form(examine):
    assert len(set(sent(examine(FRAME), "city", "Z\u00fcrich", "Zu\u0308rich"))) == 1


def test_letters_that_are_no_flag_stay_apart(examine):
    assert len(set(sent(examine(FRAME.with_columns(code=cycle("F", "M", "N"))), "code", "F", "N", False))) == 3


@pytest.mark.parametrize("word", ["\\N", "NULL", "NA"])
def test_a_missing_category_is_one_value_and_the_schema_counts_it(examine, word):
    examined = examine(FRAME.with_columns(city=cycle("a", "b", word)))
    assert set(sent(examined, "city", None, "", word)) == {rows(examined).categories[2, 0]}
    assert examined.notes["city"].startswith("80 cells") and "--missing" in examined.notes["city"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("parquet", {}),
        ("ndjson", {}),
        ("csv", {"missing": "NULL"}),
        ("csv", {"task": "multiclass", "categorical": "city"}),
    ],
)
def test_text_that_only_looks_missing_is_kept_where_it_is_declared(examine, kind, settings):
    examined = examine(
        FRAME.with_columns(label=cycle("EU", "NA", "SA"), city=cycle("NA", None, "FI")), kind, **settings
    )
    assert examined.schema.classes == ("EU", "NA", "SA") and not np.isnan(rows(examined).labels).any()
    assert sent(examined, "city", "NA", None) == rows(examined).categories[:2, 0].tolist()
    assert len(set(sent(examined, "city", "NA", None))) == 2


def test_versions_stay_apart_and_an_earlier_model_keeps_its_ids(examine):
    frame = FRAME.with_columns(version=cycle("3.1", "3.10"))
    assert "--categorical" in examine(frame).notes["version"]
    examined = examine(frame, categorical="version")
    assert len(set(sent(examined, "version", "3.1", "3.10"))) == 2
    assert len(set(sent(examined, "version", 7, 7.0, "7", "7.0"))) == 1
    earlier = replace(examined.schema, reading=Reading(plain_categories=True))
    assert len(set(sent(examined, "version", "3.1", "3.10", schema=earlier))) == 1
    assert len(set(sent(examined, "version", "NULL", None, schema=earlier))) == 2


@pytest.mark.parametrize(
    ("value", "time_format"),
    [
        (20240301, "%Y%m%d"),
        (2024030100, "%Y%m%d%H"),
        (20240301000000, "%Y%m%d%H%M%S"),
        (45352, "excel"),
        (19783, "days"),
    ],
)
def test_a_date_written_as_a_number_is_refused_with_its_format(examine, value, time_format):
    with pytest.raises(DeepGBMError, match=f"--time-format {time_format},"):
        examine(frame := FRAME.with_columns(day=value), time="day")
    assert rows(examine(frame, time="day", time_format=time_format)).times[0] == epoch_seconds("2024-03-01")


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-01 10:00:00 UTC", "2024-03-01 02:00:00.000 -0800", "2024-03-01 10:00:00+00", "2024/03/01 10:00"),
        *(
            "2024-03-01 11:00:00.000 Europe/Berlin",
            "2024-03-01T11:00+01:00[Europe/Paris]",
            "2024-03-01 10:00:00.0000000 Z",
        ),
    ],
)
def test_times_as_warehouses_export_them(text):
    assert epoch_seconds(text) == datetime(2024, 3, 1, 10, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("time", ["2024-03-01 10:00:00 CST", "2024-03-01 10:00 GMT+1", "2024-03-01 22:00 AM", 20240301])
def test_an_events_time_that_would_be_misread_is_a_dead_letter(examine, time):
    schema = examine(FRAME.with_columns(at=1_700_000_000 + NUMBER), time="at").schema
    assert "'at'" in EventDecoder(schema).decode(records({"x": 1, "at": time})).unusable[0][1]


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "__index_level_0__", "index", "row"])
def test_a_row_index_is_ignored_and_the_schema_says_so(examine, name):
    examined = examine(FRAME.select(NUMBER.alias(name), pl.all()))
    assert name in examined.schema.ignored and "numbers the rows" in examined.notes[name]
    assert sent(examined, "y", 2) == [2]


@pytest.mark.parametrize(
    ("kind", "written", "settings"),
    [
        ("csv", "$1,{}.50", {}),
        ("parquet", "USD 1,{}.50", {}),
        ("csv", "CHF 1'{}.5", {}),
        ("csv", "1.{},50 €", {"decimal_comma": True}),
    ],
)
def test_amounts_are_refused_with_the_option_that_reads_them(examine, kind, written, settings):
    frame = FRAME.with_columns(pl.col("x", "y").cast(int), price=pl.format(written, NUMBER + 100))
    with pytest.raises(DeepGBMError, match="--amounts"):
        examine(frame, kind, **settings)
    examined = examine(frame, kind, amounts=True, **settings)
    assert rows(examined).numbers[0, -1] == 1100.5
    assert sent(examined, "price", frame["price"][0], 1100.5, f"({frame['price'][0]})") == [1100.5, 1100.5, -1100.5]


def test_two_currencies_in_a_column_are_refused(examine):
    with pytest.raises(DeepGBMError, match="mixes the currencies"):
        examine(FRAME.with_columns(price=cycle("$5", "€5")), amounts=True)


@pytest.mark.parametrize(
    ("frame", "warning"),
    [
        (table(600), None),
        (table(600).sort("label"), "sorted by the label"),
        (table(600, "regression").sort("label", descending=True), "sorted by the label"),
        (
            table(600).with_columns(refund=pl.when(pl.col("label") == 1).then(pl.col("y"))),
            "'refund' alone gives the label",
        ),
        (table(600).with_columns(pl.col("label").shuffle(0)), "no better than a constant"),
    ],
)
def test_a_table_that_gives_a_hollow_model_gets_a_warning(caplog, frame, warning):
    trained(frame, without=["gbdt2nn"])
    assert warning in caplog.text if warning else not caplog.text


def test_a_misspelt_key_given_to_a_predictor_is_named(snapshot, tmp_path, caplog):
    VersionStore(tmp_path).write(snapshot)
    Predictor(tmp_path).predict([{"x": 1, "ctiy": "c2"}])
    assert "'ctiy' is no column of the model, and is ignored; the nearest column is 'city'" in caplog.text
