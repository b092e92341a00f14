"""Labels that come sooner for one outcome than for the other."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.slow_outcomes import DAY, START, bookings, purchases
from deepgbm.learner.labels.hold import Schedule
from deepgbm.learner.labels.slow_outcomes import delay_summary
from deepgbm.online.operations import carry_out
from deepgbm.store.models import model_of
from deepgbm.store.requests import new_request
from support import Record, checksum, encoded, joining, rows_of, stored, trained

COLUMNS = {"event_time": "at", "label_time": "reported_at", "ignore": "chance", "preset": "fast"}


def exported(table, day):
    """As it was known on that day. Where only purchases are reported, a silence is a 0."""
    known, only_positives = pl.col("reported_at") < START + day * DAY, table["reported_at"].null_count() > 0
    return table.filter(pl.col("at") < START + day * DAY).with_columns(
        label=pl.when(known).then("label").otherwise(0 if only_positives else None),
        reported_at=pl.when(known).then("reported_at"),
    )


def play(session, table, first, last, sent="reported_at"):
    """The events and labels of those days, in order of time. Returns the level of the predictions."""
    start, stop = START + first * DAY, START + last * DAY
    events, labels = (table.filter(pl.col(time).is_between(start, stop, "left")) for time in ("at", sent))
    values = encoded(events.drop("label", "reported_at"))
    records = [
        Record(value, n, "events", int(1000 * at))
        for value, n, at in zip(values, events["id"], events["at"], strict=True)
    ]
    values = encoded(labels.select("id", "label"))
    records += [Record(value, 0, "labels", int(1000 * at)) for value, at in zip(values, labels[sent], strict=True)]
    records.sort(key=lambda record: record.timestamp)
    total = 0.0
    for place in range(0, len(records), 200):
        total += session.take(piece := records[place : place + 200], 4e9).predictions.sum()
        session.advance(piece[-1].timestamp / 1000)
    return total / max(events["chance"].sum(), 1e-9)


@pytest.fixture(scope="module")
def shop():
    table = purchases(0, per_day=1000).with_row_index("id", 1)
    return table, trained(exported(table, 18), **COLUMNS).first_version()


@pytest.fixture(scope="module")
def hotel():
    table = bookings(0, per_day=60).with_row_index("id", 1)
    return table, trained(exported(table, 100), **COLUMNS).first_version()


def test_a_sale_shows_days_before_its_events_waits_end_and_reaches_scorers(shop):
    table, version = shop
    session = joining(version, default_label="0", label_wait="7d")
    assert play(session, table, 18, 22) == pytest.approx(1, abs=0.15)
    play(session, table, 22, 24)
    restarted = joining(saved := stored(session.save(version.header, 2, "time")), default_label="0", label_wait="7d")
    assert (level := play(session, table, 24, 27)) == pytest.approx(1, abs=0.15)
    assert play(restarted, table, 24, 27) == pytest.approx(level, abs=0.005)
    later = table.filter(pl.col("at") > START + 24 * DAY)[:2000]
    served = model_of(saved).predict(rows_of(later, session.schema), new=True).predictions
    assert served.sum() / later["chance"].sum() > 0.75
    assert "still to come" not in delay_summary(saved, waiting=0)["delays"]["text"]
    summary = delay_summary(saved, saved.header.progress.waiting)["delays"]
    assert summary["seconds"]["1"][0] == pytest.approx(DAY, rel=0.15) and 0.15 < summary["open_share"] < 0.45


def test_labels_that_were_held_back_leave_no_dip_and_none_at_all_is_no_silence(shop):
    table, version = shop
    stuck = pl.col("reported_at").is_between(START + 19 * DAY, START + 20 * DAY) & (pl.col("id") % 4 > 0)
    table = table.with_columns(sent=pl.when(stuck).then(START + 20 * DAY).otherwise("reported_at"), never=0.0)
    session = joining(version, default_label="0", label_wait="7d")
    play(session, table, 18, 20.1, "sent")
    assert play(session, table, 20.1, 20.6, "sent") == pytest.approx(1, abs=0.15)
    assert play(session, table, 20.6, 22, "never") == pytest.approx(1, abs=0.15)


def test_the_wait_comes_from_the_table_unless_it_is_given(shop, hotel):
    assert 5 * DAY < joining(shop[1], default_label="0").label_wait < 7 * DAY
    assert joining(shop[1], default_label="0", label_wait="1h").label_wait == 3600
    assert joining(hotel[1]).label_wait > 300 * DAY  # though no stay in the table was booked over 100 days ahead


def test_quick_cancellations_do_not_raise_the_level_and_each_is_learned_once(hotel):
    table, version = hotel
    assert delay_summary(version, 0)["delays"]["column"] == "lead_days"
    session = joining(version)
    for day in (100, 150):
        assert play(session, table, day, day + 50) == pytest.approx(1, abs=0.15)
        session = joining(stored(session.save(version.header, 2, "time")))
        assert session.progress.waiting > 1500
    play(session, table := table.filter(pl.col("at") < START + 200 * DAY), 200, 600)
    session.advance(START + 1000 * DAY)
    session.flush()
    streamed = table.filter(pl.col("at") >= START + 100 * DAY)["id"]
    assert session.progress.learned_checksum == checksum((0, offset) for offset in streamed)
    assert session.outcomes["learned"] == len(streamed) + len(version.arrays["awaited.ids"])
    assert not (session.progress.waiting or session.outcomes["expired"])


@given(st.lists(st.lists(st.integers(0, 50), max_size=4), max_size=40), st.integers(1, 9))
def test_the_schedule_gives_each_once_and_none_early(batches, most):
    schedule, due = Schedule(), np.array([time for batch in batches * 10 for time in batch], float)
    for serials in np.split(np.arange(len(due)), np.cumsum([len(batch) for batch in batches * 10], dtype=int)):
        schedule.add(serials, due[serials])
    for before, now in ((-1, 20), (20, 50)):
        taken = []
        while len(serials := schedule.take(now, most)):
            taken += serials.tolist()
        assert sorted(taken) == np.flatnonzero((due > before) & (due <= now)).tolist()
    assert not len(schedule)


def test_a_new_bootstrap_without_label_times_keeps_the_wait(shop):
    table, version = shop
    plain = trained(table.drop("reported_at")[:500], ignore="chance", preset="fast").first_version()
    replaced = carry_out(new_request("bootstrap"), version, plain)
    assert joining(replaced).label_wait == joining(version).label_wait > DAY
