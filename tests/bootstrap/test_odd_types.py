"""Types that only pandas, Arrow or Python have."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from deepgbm.bootstrap.examination import Examined
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.online.records.codecs.json import encode_event
from support import table


def read(source):
    return read_table(source, TableSettings()).frame.to_series().to_list()


def parquet(path, stored, extension, **metadata):
    """A file with one column of an extension type, as PyArrow writes it."""
    dtype = pl.Extension(extension, stored.dtype, json.dumps(metadata))
    stored.alias("v").ext.to(dtype).to_frame().write_parquet(path / "t.parquet")
    return path / "t.parquet"


@pytest.mark.parametrize("frequency", ["Y", "Y-JUN", "Q", "Q-MAR", "M", "W", "W-MON", "D", "h", "15min", "s"])
def test_a_period_in_parquet_is_the_text_that_pandas_prints(tmp_path, frequency):
    periods = pd.PeriodIndex(["1969-05-06 07:08:09", "2024-12-30 23:00:00", None], freq=frequency)
    stored = pl.Series([*periods.asi8[:2].tolist(), None])
    path = parquet(tmp_path, stored, "pandas.period", freq=periods.freqstr)
    assert read(path) == read(pd.DataFrame({"v": periods})) == [str(periods[0]), str(periods[1]), None]


@pytest.mark.parametrize("closed", ["left", "right", "both", "neither"])
def test_an_interval_in_parquet_is_the_text_that_pandas_prints(tmp_path, closed):
    stored = pl.Series([{"left": 0.5, "right": 2.0}, None])
    path = parquet(tmp_path, stored, "pandas.interval", closed=closed)
    assert read(path) == [str(pd.Interval(0.5, 2.0, closed)), None]


def test_an_unknown_extension_is_the_type_that_stores_it():
    frame = table(200)
    frame = frame.with_columns(frame["x"].ext.to(pl.Extension("acme.metres", pl.Float64)))
    assert "x" in Examined.of(frame, {"label": "label"}).schema.numeric


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.arrays.SparseArray(pd.to_datetime(["2024-03-01", None])), [pd.Timestamp("2024-03-01"), None]),
        (np.array([1.5, np.nan], np.longdouble), [1.5, None]),
        ([Decimal("NaN"), Decimal("1.5")], [None, 1.5]),
        ([Decimal("1e50"), Decimal("1.5")], [1e50, 1.5]),
        ([1, 10**50], ["1", str(10**50)]),
        ([1j, 2j], ["1j", "2j"]),
        (pd.period_range("2024-03", periods=2, freq="M"), ["2024-03", "2024-04"]),
    ],
)
def test_an_odd_pandas_column_loses_no_value(column, expected):
    column = pd.Series(column)
    assert read(column.to_frame("v")) == read({"v": column}) == expected


def test_keys_that_are_numbers_name_columns():
    assert read_table([{0: "a", "sizes": {38: 2}}], TableSettings()).frame.columns == ["0", "sizes.38"]


def test_an_event_takes_pandas_values():
    event = {"a": pd.NA, "b": pd.NaT, "bin": pd.Interval(0, 5), "month": pd.Period("2024-03")}
    assert json.loads(encode_event(event)) == {"a": None, "b": None, "bin": "(0, 5]", "month": "2024-03"}
