"""A long simulated stream of card payments, whose labels come days late and whose frauds show in their entities."""

from datetime import datetime

import numpy as np
import polars as pl

DAILY = 50_000
_START = datetime(2024, 1, 1)
_CUSTOMERS = 25_000
_TERMINALS = 10_000
_KINDS = 300  # of shops


def payments(days: int, seed: int = 0) -> pl.DataFrame:
    """Cards are stolen for two days and terminals broken into for two weeks. The risk of each kind of shop drifts."""
    random = np.random.default_rng(seed)
    count = days * DAILY
    day = np.sort(random.uniform(0, days, count))
    customer = random.integers(_CUSTOMERS, size=count)
    terminal = random.integers(_TERMINALS, size=count)
    kind = random.integers(_KINDS, size=_TERMINALS)[terminal]
    online = random.random(count) < 0.3

    def within(keys: np.ndarray, cycle_days: float, length_days: float) -> np.ndarray:
        phases = random.uniform(0, cycle_days, keys.max() + 1)
        return (day - phases[keys]) % cycle_days < length_days

    stolen = within(customer, 500, 2)
    broken = within(terminal, 2000, 14)
    amount = random.lognormal(3, 0.8, _CUSTOMERS)[customer] * random.lognormal(0, 0.4, count) * np.where(stolen, 3, 1)
    drift = np.sin(2 * np.pi * (day / 90 + random.random(_KINDS)[kind]))
    log_odds = -6.5 + random.normal(0, 0.7, _KINDS)[kind] + drift + online + 6.5 * stolen + 6 * broken
    return pl.DataFrame(
        {
            "id": np.arange(count),
            "event_time": _moments(day),
            "customer": pl.select(pl.format("c{}", pl.Series(customer))).to_series(),
            "terminal": pl.select(pl.format("t{}", pl.Series(terminal))).to_series(),
            "kind": pl.select(pl.format("k{}", pl.Series(kind))).to_series(),
            "online": online,
            "amount": amount.round(2),
            "label": (random.random(count) < 1 / (1 + np.exp(-log_odds))).astype(int),
            "label_time": _moments(day + random.uniform(1, 3, count)),
        }
    )


def _moments(days: np.ndarray) -> np.ndarray:
    return np.datetime64(_START, "ms") + (days * 86_400_000).astype("timedelta64[ms]")
