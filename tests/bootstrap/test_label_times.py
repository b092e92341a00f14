"""The column of --label-time: placeholders for "never", and columns that hold no times."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap.examination import Examined
from deepgbm.cli import topics
from deepgbm.model import DeepGBMError
from deepgbm.model.given import Given
from support import table

DAY, START = 86_400, 1_740_787_200  # 2025-03-01
FRAME = table(1200)
EVENTS = START + 3600 * np.arange(len(FRAME))
DELAYS = np.random.default_rng(0).integers(60, 30 * DAY, len(FRAME))
POSITIVE = FRAME["label"].to_numpy() == 1


def arrivals(at, known, **settings):
    """For each row: the label that is learned, when it is due, and the time that the table gives it."""
    frame = FRAME.with_columns(at=pl.Series(at), known=pl.Series(known))
    examined = Examined.of(frame, {"label": "label", "id": "id", "time": "at", "label_time": "known"} | settings)
    return np.vstack([np.c_[rows.labels, came.labels, came.reports.times] for rows, came in examined.stretches()])


def moment(seconds):
    return datetime(1970, 1, 1) + timedelta(seconds=int(seconds))


def text(seconds):
    return moment(seconds).isoformat()


def day_first(seconds):
    return moment(seconds).strftime("%d/%m/%Y %H:%M")


TEXTS = "9999-12-31", "9999-12-31 23:59:59.997", "2099-01-01", "2030-12-31", "2000-01-01", "1970-01-01", "1900-01-01"
NO_DATES = "0001-01-01T00:00:00Z", "0000-00-00 00:00:00", "infinity", "never", "0", "-1"


@pytest.mark.parametrize(
    ("write", "never", "settings"),
    [
        *((text, never, {}) for never in (*TEXTS, *NO_DATES)),
        *((moment, never, {}) for never in (datetime.min, datetime.max, datetime(1970, 1, 1), datetime(2262, 4, 11))),
        *((int, never, {}) for never in (0, -1, 2**31 - 1, 253_402_300_799, 2**63 - 1, -(2**63))),
        *((day_first, never, {"time_format": "%d/%m/%Y %H:%M"}) for never in ("31/12/9999 00:00", "-1")),
        (text, "9999-12-31", {"memory_rows": 1000}),
    ],
)
def test_a_placeholder_for_never_is_an_empty_cell(write, never, settings, caplog):
    def with_negatives_at(value):
        known = [write(time) if positive else value for time, positive in zip(EVENTS + DELAYS, POSITIVE, strict=True)]
        return arrivals(list(map(write, EVENTS)), known, **settings)

    expected = with_negatives_at(None)
    assert not caplog.text
    np.testing.assert_array_equal(with_negatives_at(never), expected)
    assert "'known'" in caplog.text


@pytest.mark.parametrize("never", [0, -1, -999])
def test_placeholders_among_times_that_count_from_the_tables_start(never):
    at = np.arange(len(FRAME))
    found = arrivals(at, np.where(POSITIVE, at + 30, never))
    np.testing.assert_array_equal(found[:, 2], np.where(POSITIVE, at + 30, np.nan))


@pytest.mark.parametrize(
    "known",
    [
        EVENTS + np.where(POSITIVE, DELAYS, 5 * 365 * DAY),
        EVENTS // DAY * DAY,
        np.full(len(FRAME), EVENTS[-1] + 200 * DAY),
        EVENTS - DELAYS,
    ],
    ids=["loans that end years later", "dates without the hour", "one late upload", "known beforehand"],
)
def test_unusual_but_possible_times_are_kept(known):
    np.testing.assert_array_equal(arrivals(EVENTS, known)[:, 2], known)


@pytest.mark.parametrize("at", [EVENTS, EVENTS - START], ids=["dates", "counted"])
@pytest.mark.parametrize("seconds_in_unit", [DAY, 3600, 60, 1e-3, 1e-6, 1e-9])
def test_delays_in_any_unit_are_refused_by_name(at, seconds_in_unit):
    with pytest.raises(DeepGBMError, match=r"--label-time 'known' .* If they are delays, add them to 'at'"):
        arrivals(at, DELAYS / seconds_in_unit)


@pytest.mark.parametrize("write", [int, lambda s: timedelta(seconds=int(s)), "{}s".format, "PT{}S".format])
def test_delays_of_any_type_are_refused_by_name(write):
    with pytest.raises(DeepGBMError, match="'known'"):
        arrivals(EVENTS, list(map(write, DELAYS)))


def test_feed_refuses_delays_before_it_connects(tmp_path):
    FRAME.with_columns(at=EVENTS, known=DELAYS).write_csv(tmp_path / "t.csv")
    columns = {"label": "label", "id": "id", "time": "at", "label_time": "known"}
    where = {"broker": "127.0.0.1:1", "topic": "events", "labels": "labels"}
    with pytest.raises(DeepGBMError, match=r"'known'.*delays"):
        topics.feed(str(tmp_path / "t.csv"), Given(columns | where))


def test_a_date_in_another_format_is_no_placeholder():
    with pytest.raises(DeepGBMError, match=r"row 3 .*'05/03/2025'.*--time-format"):
        arrivals(EVENTS, ["never", text(START + DAY), "05/03/2025", *map(text, EVENTS[3:])])
