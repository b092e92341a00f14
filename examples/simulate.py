"""Writes the examples' tables, history.csv and live.csv. All of their data is simulated.

python examples/simulate.py clicks|prices FOLDER [LIVE_ROWS]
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
    ad, site, slot = number // 500 + random.integers(20, size=count), random.integers(30, size=count), number % 4
    appeal, audience = random.normal(0, 1, ad.max() + 1), random.normal(0, 0.5, 30)
    clicked = random.random(count) < chance(-1.5 + appeal[ad] + audience[site] - 0.3 * slot)
    shown_at = 1_767_225_600 + number // 5
    return pl.DataFrame(
        {
            "impression": [f"i{n}" for n in number],
            "shown_at": shown_at,
            "ad": [f"ad{n}" for n in ad],
            "site": [f"site{n}" for n in site],
            "slot": slot,
            "clicked": clicked.astype(int),
            "clicked_at": pl.Series(np.where(clicked, shown_at + random.integers(1, 300, count), np.nan)).fill_nan(
                None
            ),
        }
    )


def prices(count: int, random: np.random.Generator) -> pl.DataFrame:
    """Offers at random prices. A third of the way through the live rows, customers will pay 15 less."""
    worth = {"student": 35.0, "family": 50.0, "business": 70.0}
    segment, price = random.choice(list(worth), count), random.uniform(10, 90, count).round(2)
    changed = np.arange(count) > HISTORY_ROWS + (count - HISTORY_ROWS) // 3
    limit = np.array([worth[name] for name in segment]) - 15 * changed
    bought = random.random(count) < chance((limit - price) / 6)
    return pl.DataFrame({"offer": np.arange(count), "segment": segment, "price": price, "bought": bought})


if __name__ == "__main__":
    name, folder, *rest = sys.argv[1:]
    table = {"clicks": clicks, "prices": prices}[name](HISTORY_ROWS + int(*rest or [30_000]), np.random.default_rng(0))
    Path(folder).mkdir(parents=True, exist_ok=True)
    table[:HISTORY_ROWS].write_csv(Path(folder, "history.csv"))
    table[HISTORY_ROWS:].write_csv(Path(folder, "live.csv"))
