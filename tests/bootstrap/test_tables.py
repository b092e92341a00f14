"""Tables as people really save them."""

import gzip

import polars as pl
import pytest
from msgspec.structs import replace

from deepgbm.bootstrap.settings import ColumnSettings, TableSettings
from deepgbm.bootstrap.tables.inference import infer_schema
from deepgbm.bootstrap.tables.source import TableReader, read_table
from deepgbm.bootstrap.tables.survey import Clock, Survey
from deepgbm.model import DeepGBMError
from support import assert_same_arrays, table

FRAME = table(120).with_columns(city="São, " + pl.col("city"))
CSV = FRAME.write_csv().encode()
SPREADSHEET = b"\xef\xbb\xbf" + FRAME.write_csv(separator=";", decimal_comma=True, line_terminator="\r\n").encode()


def read(source, **settings):
    source = read_table(source, TableSettings.among(settings))
    schema, _ = infer_schema(source, ColumnSettings.among({"label": "label"} | settings))
    return schema, source.rows(schema)


def saved(folder, name, data):
    (folder / name).write_bytes(data)
    return folder / name


@pytest.mark.parametrize(
    ("name", "data", "settings"),
    [
        ("t.csv", CSV, {}),
        ("T.CSV.GZ", gzip.compress(CSV), {}),
        ("t.tsv", FRAME.write_csv(separator="\t").encode(), {}),
        ("t.jsonl", FRAME.write_ndjson().encode() + b"\n", {}),
        ("t.jsonl.gz", gzip.compress(FRAME.write_ndjson().encode()), {}),
        ("quoted.csv", FRAME.write_csv(quote_style="always").encode(), {}),
        ("empty rows.csv", CSV.replace(b"\ne5,", b"\n\n,,,,\ne5,") + b"\n\n", {}),
        ("title.csv", b"Export\n\n" + CSV, {"skip_rows": 2}),
        ("words.csv", CSV.replace(b",1\n", b",YES\n").replace(b",0\n", b",no\n"), {}),
        ("spreadsheet.csv", SPREADSHEET, {"separator": ";", "decimal_comma": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_reads_as_the_clean_table(tmp_path, name, data, settings):
    (schema, rows), (clean_schema, clean_rows) = read(saved(tmp_path, name, data), **settings), read(FRAME)
    assert replace(schema, reading=None) == replace(clean_schema, reading=None)
    assert_same_arrays(rows.state(), clean_rows.state())


def test_a_folder_is_read_in_natural_order(tmp_path):
    FRAME[:50].write_parquet(tmp_path / "part-2.parquet")
    FRAME[50:].write_parquet(tmp_path / "part-10.parquet")
    saved(tmp_path, "_SUCCESS", b"")
    for source in (tmp_path, tmp_path / "part-*"):
        assert_same_arrays(read(source)[1].state(), read(FRAME)[1].state())


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        (SPREADSHEET, {}, "--separator"),
        (SPREADSHEET, {"separator": ";"}, "--decimal-comma"),
        (b"Export\n" + CSV, {}, "--skip-rows"),
        (CSV.decode().encode("cp1252"), {}, "UTF-8"),
        (CSV.decode().encode("utf-16"), {}, "UTF-8"),
        (b"", {}, "empty"),
        (CSV.splitlines()[0], {}, "no rows"),
        (CSV.replace(b"x,y", b"x,x"), {}, "two columns"),
        (CSV, {"label": "lable"}, "the nearest is 'label'"),
        (CSV.replace(b",0\n", b",1\n"), {}, "at least two"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path, data, settings, cause):
    with pytest.raises(DeepGBMError, match=cause):
        read(saved(tmp_path, "t.csv", data), **settings)


def test_roles_and_exact_codes(tmp_path):
    lines = [
        "n,zip,big,day,user_id,label",
        "1.5,01234,9007199254740992111,2024-01-02,7,a",
        "NA,1234,9007199254740992112,2024-01-03,8,b",
    ]
    lines += [f"{word},01234,9007199254740992111,2024-01-04,7,c" for word in ("NULL", "?", "")]
    schema, rows = read(saved(tmp_path, "t.csv", "\n".join(lines).encode()))
    assert (schema.numeric, schema.categorical, schema.ignored) == (("n",), ("zip", "big", "user_id"), ("day",))
    assert (schema.task, schema.classes) == ("multiclass", ("a", "b", "c"))
    assert (rows.categories[0] != rows.categories[1]).all()


def test_time_sorts_and_adds_hour_and_weekday():
    frame = pl.DataFrame({"at": ["2024-01-08T10:00:00", "2024-01-01T11:30:00+01:00", "1704186000"], "label": [0, 1, 0]})
    schema, rows = read(frame, time="at")
    survey = Survey.of(TableReader(frame, TableSettings()), Clock("at", "--time", None))
    assert next(survey.in_time_order()).places.tolist() == [1, 2, 0]
    assert schema.category_names == ("at (hour)", "at (weekday)")
    assert (rows.categories[0] == rows.categories[1]).all() and (rows.categories[0] != rows.categories[2]).all()


def test_whole_numbers_are_categories_if_their_name_begins_or_ends_with_id():
    names = "id_student", "course_id", "idle_days", "paid"
    frame = table(200).with_columns(**dict.fromkeys(names, pl.int_range(200) % 20))
    schema, _ = read(frame, id="id")
    assert [name in schema.categorical for name in names] == [True, True, False, False]
