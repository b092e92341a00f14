"""Simulated streams on which one outcome is reported sooner than the other. Their true chances are known.

python -m benchmarks.slow_outcomes [--seeds 3]
"""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from deepgbm.bootstrap.report import Observer
from deepgbm.model.arrays import Array
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.retrained import retrained_lightgbm
from deepgbm.online.evaluation.run import LEARNER, backtest

from .peers import replay_loss
from .tables import print_markdown

DAY = 86_400
START = 1_767_225_600
COLUMNS = {"label": "label", "event_time": "at", "label_time": "reported_at", "ignore": ["chance"], "block": 16}
PURCHASES = COLUMNS | {"warmup": 0.4, "label_wait": "7d", "default_label": "0"}
_SPANS = (15, 22), (24, 27), (27, 30), (30, 36)  # in days


def _table(
    times: Array, scores: Array, delays: dict[int, Array], random: np.random.Generator, **columns: Any
) -> pl.DataFrame:
    chance = 1 / (1 + np.exp(-scores))
    label = (random.random(len(times)) < chance).astype(int)
    reported = pl.Series(START + times + np.where(label, delays[1], delays.get(0, np.nan)), nan_to_null=True)
    return pl.DataFrame(columns | {"at": START + times, "reported_at": reported, "label": label, "chance": chance})


def purchases(seed: int, per_day: int = 1500) -> pl.DataFrame:
    """Only purchases are reported, after about a day. On day 22 a sale begins, and a third of the products change."""
    random = np.random.default_rng(seed)
    count = 36 * per_day
    times = np.arange(count) * DAY / per_day
    product = random.integers(50, size=count)
    price = random.normal(size=count)
    before = random.normal(0, 0.8, 50)
    after = np.where(random.random(50) < 1 / 3, random.normal(0, 0.8, 50), before) + 0.8
    scores = -2 - 0.5 * price + np.where(times < 22 * DAY, before[product], after[product])
    delays = {1: np.minimum(random.lognormal(0, 1, count), 6.99) * DAY}
    return _table(times, scores, delays, random, product=[f"p{n}" for n in product], price=price)


def bookings(seed: int, per_day: int = 100) -> pl.DataFrame:
    """A stay is known on its day, which may be months ahead. A cancellation comes early in that time."""
    random = np.random.default_rng(seed)
    count = 400 * per_day
    times = np.arange(count) * DAY / per_day
    lead = random.exponential(45, count).clip(1, 300).round()
    hotel = random.integers(40, size=count)
    price = random.normal(size=count)
    month = (times / DAY + lead) // 30
    scores = (
        -1.2
        + lead / 100
        + random.normal(0, 0.7, 40)[hotel]
        + 0.4 * price
        + random.normal(0, 0.2, 30)[month.astype(int)]
    )
    delays = {0: lead * DAY, 1: lead * DAY * random.beta(1, 6, count)}
    names = {"hotel": [f"h{n}" for n in hotel], "month": [f"m{n:.0f}" for n in month]}
    return _table(times, scores, delays, random, lead_days=lead, price=price, **names)


def _run(table: pl.DataFrame, settings: dict[str, Any]) -> tuple[Replay, Array, Array]:
    replay = Replay.read(table, settings, Observer())
    predicted = backtest(replay, settings, Observer()).predictions[LEARNER]
    return replay, predicted, table["chance"].to_numpy()[replay.warmup :, None]


def on_purchases(seed: int) -> list[float]:
    table = purchases(seed)
    replay, predicted, chances = _run(table, PURCHASES | {"seed": seed})
    days = (table["at"].to_numpy()[replay.warmup :] - START) / DAY
    levels = [
        predicted[in_span].sum() / chances[in_span].sum() for in_span in ((days >= a) & (days < b) for a, b in _SPANS)
    ]
    return [*levels, replay_loss(replay, predicted) / replay_loss(replay, chances)]


def on_bookings(seed: int) -> list[float]:
    table = bookings(seed)
    replay, predicted, chances = _run(table, COLUMNS | {"seed": seed})
    stays = (table["at"] + table["lead_days"] * DAY).to_numpy()
    settled = retrained_lightgbm(replace(replay, settled_times=stays), Observer(), seed)
    losses = (replay_loss(replay, predictions) for predictions in (predicted, settled, chances))
    return [predicted.sum() / chances.sum(), *losses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    for measure, header in (
        (on_purchases, [*(f"Level, days {a} to {b}" for a, b in _SPANS), "Loss over the true chances'"]),
        (on_bookings, ["Level", "Log loss", "LightGBM on settled rows", "The true chances"]),
    ):
        print_markdown(
            ["Seed", *header], ([str(seed), *(f"{figure:#.4g}" for figure in measure(seed))] for seed in seeds)
        )


if __name__ == "__main__":
    main()
