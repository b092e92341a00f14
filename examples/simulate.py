"""Writes the examples' tables, history.csv and live.csv. All of their data is simulated.

python examples/simulate.py clicks|prices|demand|deliveries FOLDER [LIVE_ROWS]
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

HISTORY_ROWS = 10_000


def chance(score: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-score))


def clicks(count: int, random: np.random.Generator) -> pl.DataFrame:
    """Five impressions a second. New ads keep coming, and a click follows within five minutes or never."""
    number = np.arange(count)
    ad = number // 500 + random.integers(20, size=count)
    site = random.integers(30, size=count)
    slot = number % 4
    appeal = random.normal(0, 1, ad.max() + 1)
    audience = random.normal(0, 0.5, 30)
    clicked = random.random(count) < chance(-1.5 + appeal[ad] + audience[site] - 0.3 * slot)
    shown_at = 1_767_225_600 + number // 5
    clicked_at = np.where(clicked, shown_at + random.integers(1, 300, count), np.nan)
    return pl.DataFrame(
        {
            "impression": [f"i{n}" for n in number],
            "shown_at": shown_at,
            "ad": [f"ad{n}" for n in ad],
            "site": [f"site{n}" for n in site],
            "slot": slot,
            "clicked": clicked.astype(int),
            "clicked_at": pl.Series(clicked_at).fill_nan(None),
        }
    )


def prices(count: int, random: np.random.Generator) -> pl.DataFrame:
    """Offers at random prices. A third of the way through the live rows, customers will pay 15 less."""
    worth = {"student": 35.0, "family": 50.0, "business": 70.0}
    segment = random.choice(list(worth), count)
    price = random.uniform(10, 90, count).round(2)
    changed = np.arange(count) > HISTORY_ROWS + (count - HISTORY_ROWS) // 3
    limit = np.array([worth[name] for name in segment]) - np.where(changed, 15, 0)
    bought = random.random(count) < chance((limit - price) / 6)
    return pl.DataFrame({"offer": np.arange(count), "segment": segment, "price": price, "bought": bought})


def demand(count: int, random: np.random.Generator) -> pl.DataFrame:
    """The units that 200 products sell in a day. Most sell none, and some days the shop closes early."""
    day, product = np.divmod(np.arange(count), 200)
    appeal = random.normal(-1.5, 1.2, 200)
    usual_price = random.uniform(2, 20, 200)
    discount = random.choice([0, 0, 0, 10, 20, 40], count)
    hours = random.choice([4, 8, 12], day.max() + 1)[day]
    saturday_boost = np.where(day % 7 == 5, 0.5, 0.0)
    hourly = np.exp(appeal[product] + discount / 40 + saturday_boost) / 8
    return pl.DataFrame(
        {
            "day": np.datetime64("2026-01-05") + day,
            "product": [f"p{n}" for n in product],
            "price": usual_price[product].round(2),
            "discount": discount,
            "open_hours": hours,
            "units": random.poisson(hours * hourly * random.gamma(4, 0.25, count)),
        }
    )


def deliveries(count: int, random: np.random.Generator) -> pl.DataFrame:
    """An order a minute. Vans are less sure than bikes. Roadworks begin a third of the way through the live rows."""
    km = random.uniform(1, 9, count).round(1)
    van = random.random(count) < 0.4
    ordered_at = 1_767_225_600 + 60 * np.arange(count)
    roadworks = np.arange(count) > HISTORY_ROWS + (count - HISTORY_ROWS) // 3
    van_delay_scale = np.where(roadworks, 8, 4)
    delay = random.gamma(2, np.where(van, van_delay_scale, 1.5))
    minutes = (10 + 3 * km + delay).round(1)
    return pl.DataFrame(
        {
            "order": np.arange(count),
            "ordered_at": ordered_at,
            "km": km,
            "vehicle": np.where(van, "van", "bike"),
            "minutes": minutes,
            "delivered_at": ordered_at + (60 * minutes).astype(int),
        }
    )


if __name__ == "__main__":
    name, folder, *rest = sys.argv[1:]
    simulations = {"clicks": clicks, "prices": prices, "demand": demand, "deliveries": deliveries}
    live_rows = int(*rest) if rest else 30_000
    table = simulations[name](HISTORY_ROWS + live_rows, np.random.default_rng(0))
    Path(folder).mkdir(parents=True, exist_ok=True)
    table[:HISTORY_ROWS].write_csv(Path(folder, "history.csv"))
    table[HISTORY_ROWS:].write_csv(Path(folder, "live.csv"))
