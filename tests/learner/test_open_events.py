"""Labels on awkward schedules, and labels that are their own delay."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.label_schedules import CHANGE, HOUR, SCHEDULES, Schedule, measure
from benchmarks.slow_outcomes import DAY, START
from deepgbm.bootstrap.report import Observer
from deepgbm.learner.labels.censoring import imputed
from deepgbm.learner.labels.delays import DelayModel
from deepgbm.learner.labels.stamps import Stamps
from deepgbm.learner.labels.waiting_sample import MOST_EVENTS, WaitingEvents, WaitingSample
from deepgbm.learner.policy.quantiles import by_level, coverage
from deepgbm.learner.settings import JoinSettings, PolicySettings
from deepgbm.learner.sources import Sources
from deepgbm.model.data.schema import Rows, Schema
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.run import LEARNER, backtest
from deepgbm.online.evaluation.streaming import stream
from deepgbm.online.learning_session import LearningOptions, LearningSession
from support import QUICK, joining, rows_of, trained

SMALL = {"per_day": 400, "without": ["gbdt2nn", "catnn"], "trees": 40, "refit_trees": 30}
TIMES = {"label": "label", "event_time": "at", "label_time": "reported_at"}


@pytest.mark.parametrize("name", [name for name in SCHEDULES if not name.startswith("One outcome")])
def test_a_schedule_that_says_nothing_of_the_rate_leaves_the_level_alone(name):
    result = measure(SCHEDULES[name], **SMALL)
    assert result.lowest_level > 0.75 and result.highest_level < 1.3
    assert result.loss_ratio < 1.03


@settings(max_examples=8)
@given(
    hours=st.lists(st.sampled_from([0.01, 2, 12, 36]), min_size=4, max_size=4),
    burst_hours=st.sampled_from([0.001, 6, 24]),
    stall_hours=st.sampled_from([0, 10]),
    only_positives=st.booleans(),
)
def test_no_schedule_of_labels_costs_much_beside_lightgbm_on_settled_rows(
    hours, burst_hours, stall_hours, only_positives
):
    def report_times(times, labels, draws):
        longest = np.reshape(hours, (2, 2))[(times > CHANGE).astype(int), labels] * HOUR
        reported = np.ceil((times + draws * longest) / (burst_hours * HOUR)) * burst_hours * HOUR
        stall_ends = 20 * DAY + stall_hours * HOUR
        return np.where((reported > 20 * DAY) & (reported < stall_ends), stall_ends, reported)

    assert measure(Schedule(report_times, only_positives), **SMALL).loss_ratio < 1.03


def test_the_last_clicks_at_once_do_not_move_the_served_chances():
    random = np.random.default_rng(0)

    def impressions(count, first):
        clicked = random.random(count) < 0.2
        at = START + (first + np.arange(count)) / 5
        reported_at = pl.Series(np.where(clicked, at + random.uniform(1, 280, count), np.nan), nan_to_null=True)
        columns = {"id": first + np.arange(count), "x": random.normal(size=count), "label": clicked.astype(int)}
        return pl.DataFrame(columns | {"at": at, "reported_at": reported_at})

    version = trained(impressions(6000, 0), **TIMES, preset="fast").first_version()
    session = joining(version, default_label="0", label_wait=300)
    live = impressions(4000, 8000)
    live = live.with_columns(pl.col("reported_at").clip(upper_bound=live["at"].max()))
    rows = rows_of(live, session.schema)
    at, reported_at = live["at"].to_numpy(), live["reported_at"].to_numpy()
    for numbers in np.array_split(np.arange(len(live)), 40):
        events = rows[numbers].replace(labels=np.full(len(numbers), np.nan))
        session.take_block(events, Sources.nowhere(len(numbers)), Stamps.numbered(numbers, at[numbers]))
        clicks = np.flatnonzero((reported_at > at[numbers[0]] - 0.2) & (reported_at <= at[numbers[-1]]))
        session.take_labels(Stamps.numbered(clicks, reported_at[clicks]), np.ones(len(clicks)))
        session.advance(at[numbers[-1]])
    assert (reported_at == at[-1]).sum() > 128  # so the nowcast has run on them, with the last events
    assert session.model.predict(rows[:500], new=True).predictions.mean() == pytest.approx(0.2, abs=0.04)


def of_classes(labels, delays, column):
    schema = Schema(task="multiclass", label="label", classes=("a", "b", "c"), numeric=("noise", "due"))
    numbers = np.column_stack([np.random.default_rng(1).normal(size=len(labels)), column]).astype(np.float32)
    rows = Rows(numbers=numbers, categories=np.zeros((len(labels), 0), np.uint64), labels=labels.astype(float))
    model = DelayModel.of_table(schema, rows, delays, np.full(len(rows), 1e9))
    return model.column_name(schema), model.settling_delays(rows, delays, np.arange(len(rows)))


def test_every_class_is_settled_on_the_due_day_even_if_it_is_hardly_quicker():
    random = np.random.default_rng(0)
    labels = random.integers(3, size=3000)
    days = random.integers(1, 200, 3000)
    delays = DAY * days * np.where(labels == 0, 1, random.uniform(0.4, 1, 3000))
    column, settling = of_classes(labels, delays, days)
    assert column == "due"
    assert np.median(np.abs(settling / DAY - days)) < 0.01


def test_classes_with_like_delays_are_not_held():
    random = np.random.default_rng(0)
    column, settling = of_classes(random.integers(3, size=3000), random.exponential(DAY, 3000), random.random(3000))
    assert column is None and settling is None


def delays_of(labels, delays):
    empty = np.zeros((len(labels), 0))
    rows = Rows(numbers=empty, categories=empty, labels=labels)
    return DelayModel.of_table(Schema(task="regression", label=""), rows, delays, np.full(len(rows), 1e9))


def test_an_open_duration_is_imputed_by_its_age_unless_it_will_never_end_or_the_label_is_another():
    random = np.random.default_rng(0)
    hours, ages = random.exponential(10, 20_000), random.uniform(0, 40, 20_000)
    ended = hours < ages
    delays = delays_of(hours[ended], HOUR * hours[ended])
    found = imputed(delays, ended.sum(), HOUR * ages[~ended])
    assert np.median(found.labels - ages[~ended]) == pytest.approx(10, rel=0.15)  # this law has no memory
    assert np.median(found.weights) > 0.95

    abandoned = imputed(delays_of(hours, HOUR * hours), len(hours), HOUR * random.uniform(500, 5000, 1000))
    assert abandoned.weights.max() < 0.01
    unrelated = imputed(delays_of(random.normal(size=ended.sum()), HOUR * hours[ended]), ended.sum(), HOUR * ages)
    assert unrelated.weights.max() < 0.01


def durations(count, seconds_apart, spread):
    random = np.random.default_rng(0)
    size = random.normal(size=count)
    hours = np.exp(0.6 * size + random.normal(0, spread, count))
    at = START + seconds_apart * np.arange(count)
    return pl.DataFrame({"size": size, "label": hours, "at": at, "reported_at": at + HOUR * hours})


def test_durations_that_are_still_open_keep_the_level_up():
    table = durations(8000, seconds_apart=3, spread=0.8)
    values = TIMES | QUICK | {"block": 32, "warmup": 0.4, "trees": 40, "refit_trees": 30}
    replay = Replay.read(table, values, Observer())
    labels = replay.stream.labels
    known = replay.rows.labels[replay.known_before(len(table) - 1)]
    assert known.mean() < 0.7 * labels.mean()
    assert backtest(replay, values, Observer()).predictions[LEARNER].mean() > 0.8 * labels.mean()


def test_the_quantiles_count_the_durations_that_miss_the_wait():
    table = durations(14_000, seconds_apart=60, spread=0.4)
    wait = HOUR * table["label"].quantile(0.85)
    replay = Replay.read(table, TIMES | {"block": 32, "label_wait": wait}, Observer())
    version = trained(table[: replay.warmup], **TIMES, id=None, memory=False).first_version()
    options = LearningOptions(join=JoinSettings(label_wait=wait), policy=PolicySettings(quantiles=(0.9,)))
    session = LearningSession(version, options)
    stream(replay, session, Observer())
    covered = (replay.stream.labels <= by_level(session.collect_decisions().quantiles)["0.9"])[-5000:].mean()
    assert covered == pytest.approx(0.9, abs=0.04)
    assert coverage(session.quantiles.state())["0.9"] == pytest.approx(covered, abs=0.04)


def test_abandoned_events_do_not_raise_the_level_when_the_wait_is_shorter_than_the_tables_delays():
    hours = np.random.default_rng(0).lognormal(0, 0.85, 10_000)
    expired = np.full(3000, 100 * HOUR)
    found = imputed(delays_of(hours, HOUR * hours), 7000, expired, wait=8 * HOUR)
    assert found.weights.sum() == pytest.approx(7000 * (hours > 8).mean(), abs=40)


def test_one_absurd_label_leaves_the_line_of_labels_by_their_delays():
    hours = np.random.default_rng(0).exponential(1, 2000)
    delays = delays_of(hours, HOUR * hours)
    empty = np.zeros((1, 0))
    delays.add(Rows(numbers=empty, categories=empty, labels=np.array([1e6])), np.array([HOUR]), now=0)
    _, slope, explained = delays.label_line()
    assert slope * HOUR == pytest.approx(1, abs=0.01) and explained > 0.9


def test_the_sample_of_open_events_is_bounded_while_no_label_comes():
    sample = WaitingSample({})
    for first in range(1, 100_000, 1000):
        ids = np.arange(first, first + 1000, dtype=np.uint64)
        ids = ids[sample.is_sampled(ids)]
        empty, unknown = np.zeros((len(ids), 0)), np.full(len(ids), np.nan)
        times = {"came": ids.astype(float), "reported_at": unknown}
        sample.add(WaitingEvents(numbers=empty, categories=empty, ids=ids, labels=unknown, **times))
    kept = len(sample.state()["ids"])
    assert kept <= 2 * MOST_EVENTS and kept * sample.stride == pytest.approx(100_000, rel=0.05)
