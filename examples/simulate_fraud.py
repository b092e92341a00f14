"""Writes the fraud example's tables. All of their data is simulated.

python examples/simulate_fraud.py FOLDER

payments.csv is sixty days of card payments. history.csv is the first thirty, as they were known on the thirtieth.
"""

import sys
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

START = datetime(2026, 1, 1)
DAY = 86_400
DAILY_PAYMENTS = 1000
CUSTOMERS = 500
TERMINALS = 600


def payments(days: int, random: np.random.Generator) -> pl.DataFrame:
    """No column gives a fraud away: only what its card or its terminal did before does.

    Each day one card is stolen, and pays four times in a few hours, about five times its usual amount. Every other
    day a terminal is broken into, and for two weeks most of its payments are frauds. A verdict takes two to four days.
    """
    count = days * DAILY_PAYMENTS
    stolen = np.repeat(np.arange(days), 4)
    theft_times = (np.arange(days) + 0.8 * random.random(days))[stolen] + 0.2 * random.random(len(stolen))
    day = np.append(random.uniform(0, days, count), theft_times)
    customer = np.append(random.integers(CUSTOMERS, size=count), random.integers(CUSTOMERS, size=days)[stolen])
    terminal = random.integers(TERMINALS, size=len(day))
    is_theft = np.arange(len(day)) >= count
    amount = random.lognormal(3, 1, CUSTOMERS)[customer] * random.lognormal(0, 0.4, len(day)) * np.where(is_theft, 5, 1)
    broken_on = np.full(TERMINALS, np.inf)
    broken_on[random.choice(TERMINALS, days // 2, replace=False)] = np.arange(days // 2) * 2
    at_broken = (day >= broken_on[terminal]) & (day < broken_on[terminal] + 14)
    table = pl.DataFrame(
        {
            "paid_at": _moments(day),
            "customer": [f"c{n}" for n in customer],
            "terminal": [f"t{n}" for n in terminal],
            "amount": amount.round(2),
            "fraud": (is_theft | (at_broken & (random.random(len(day)) < 0.9))).astype(int),
            "judged_at": _moments(day + random.uniform(2, 4, len(day))),
        }
    )
    payment_id = pl.format("p{}", pl.int_range(len(day))).alias("payment")
    return table.sort("paid_at", maintain_order=True).select(payment_id, "*")


def as_known_on(table: pl.DataFrame, moment: datetime) -> pl.DataFrame:
    """What an export would have held: no later payment, and no later verdict."""
    verdict = pl.when(pl.col("judged_at") < moment).then(pl.col("fraud", "judged_at"))
    return table.filter(pl.col("paid_at") < moment).with_columns(verdict)


def _moments(days: np.ndarray) -> np.ndarray:
    return np.datetime64(START, "ms") + (days * DAY).astype("timedelta64[s]")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    table = payments(60, np.random.default_rng(0))
    folder.mkdir(parents=True, exist_ok=True)
    table.write_csv(folder / "payments.csv")
    as_known_on(table, START + timedelta(days=30)).write_csv(folder / "history.csv")
