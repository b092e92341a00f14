"""Simulated streams whose labels come on awkward schedules, beside LightGBM on settled rows. The chances never change.

python -m benchmarks.label_schedules [--seed 0]
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from deepgbm.bootstrap.report import Observer
from deepgbm.model.arrays import Array
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.retrained import best_lightgbm
from deepgbm.online.evaluation.run import LEARNER, backtest

from .peers import replay_loss
from .slow_outcomes import DAY, START
from .tables import print_markdown

HOUR = DAY / 24
DAYS = 30
CHANGE = 16 * DAY  # when a schedule changes. The table ends on day 12
_COLUMNS = {"label": "label", "event_time": "at", "label_time": "reported_at", "ignore": ["chance"]}
_SETTINGS = _COLUMNS | {"block": 16, "warmup": 0.4}
# From the events' times and labels, and a uniform number for each: the times of the labels.
ReportTimes = Callable[[Array, Array, Array], Array]


class Schedule(NamedTuple):
    report_times: ReportTimes
    only_positives: bool = True  # are reported, and the others get the default label after three days
    base_margin: float = -1.5


class Result(NamedTuple):
    lowest_level: float  # of any day: the sum of the predictions over that of the true chances
    highest_level: float
    loss_ratio: float  # over LightGBM's


def _within_two_hours(times: Array, draws: Array) -> Array:
    return times + 2 * HOUR * draws


def _next_day(times: Array, draws: Array) -> Array:
    return times + (12 + 24 * draws) * HOUR


def _nightly(times: Array, labels: Array, draws: Array) -> Array:
    return np.ceil(_within_two_hours(times, draws) / DAY) * DAY


def _slower(times: Array, labels: Array, draws: Array) -> Array:
    return np.where(times < CHANGE, _within_two_hours(times, draws), _next_day(times, draws))


def _quicker(times: Array, labels: Array, draws: Array) -> Array:
    return np.where(times < CHANGE, _next_day(times, draws), _within_two_hours(times, draws))


def _stalled(times: Array, labels: Array, draws: Array) -> Array:
    usual = _within_two_hours(times, draws)
    return np.where((usual > CHANGE) & (usual < CHANGE + 2 * DAY), CHANGE + 2 * DAY, usual)


def _prompt_after_the_table(times: Array, labels: Array, draws: Array) -> Array:
    return times + np.where(times < 12 * DAY, (4 + 8 * draws) * HOUR, draws)


def _positives_turn_quick(times: Array, labels: Array, draws: Array) -> Array:
    return np.where((labels == 1) & (times > CHANGE), _within_two_hours(times, draws), _next_day(times, draws))


def _positives_turn_slow(times: Array, labels: Array, draws: Array) -> Array:
    return np.where((labels == 1) & (times > CHANGE), _next_day(times, draws), _within_two_hours(times, draws))


SCHEDULES = {
    "Purchases are uploaded once a night": Schedule(_nightly),
    "Their delay goes from 2 hours to a day": Schedule(_slower),
    "Their delay goes from a day to 2 hours": Schedule(_quicker),
    "Their reports stall for two days": Schedule(_stalled),
    "Both outcomes turn prompt, and one is rare": Schedule(_prompt_after_the_table, False, base_margin=-3.5),
    "One outcome turns quick": Schedule(_positives_turn_quick, False),
    "One outcome turns slow": Schedule(_positives_turn_slow, False),
}


def table_of(schedule: Schedule, seed: int, per_day: int) -> pl.DataFrame:
    """Events of 50 products with a price, whose labels come by that schedule."""
    random = np.random.default_rng(seed)
    count = DAYS * per_day
    times = np.arange(count) * DAY / per_day
    product = random.integers(50, size=count)
    price = random.normal(size=count)
    chance = 1 / (1 + np.exp(-(schedule.base_margin - 0.5 * price + random.normal(0, 0.8, 50)[product])))
    labels = (random.random(count) < chance).astype(int)
    reported = START + schedule.report_times(times, labels, random.random(count))
    if schedule.only_positives:
        reported[labels == 0] = np.nan
    columns = {"product": [f"p{number}" for number in product], "price": price, "chance": chance, "label": labels}
    return pl.DataFrame(columns | {"at": START + times, "reported_at": pl.Series(reported, nan_to_null=True)})


def measure(schedule: Schedule, seed: int = 0, per_day: int = 1000, **settings: Any) -> Result:
    """Backtest a stream with that schedule."""
    table = table_of(schedule, seed, per_day)
    settings |= _SETTINGS | {"seed": seed, "label_wait": "3d"}
    if schedule.only_positives:
        settings["default_label"] = "0"
    replay = Replay.read(table, settings, Observer())
    predicted = backtest(replay, settings, Observer()).predictions[LEARNER]
    peer = best_lightgbm(replay, Observer(), seed, times=6).predictions
    days = np.arange(len(predicted)) // per_day
    levels = np.bincount(days, predicted[:, 0]) / np.bincount(days, table["chance"].to_numpy()[replay.warmup :])
    return Result(levels.min(), levels.max(), replay_loss(replay, predicted) / replay_loss(replay, peer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    rows = ([name, *(f"{figure:.3f}" for figure in measure(schedule, seed))] for name, schedule in SCHEDULES.items())
    print_markdown(["Schedule", "Lowest level of a day", "Highest", "Loss over LightGBM's"], rows)


if __name__ == "__main__":
    main()
