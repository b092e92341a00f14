"""Writes the shop example's three tables. All of their data is simulated.

python examples/simulate_shop.py FOLDER

offers.csv has only ids, a time and the outcome. What predicts lies in views.csv and products.csv.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

START = np.datetime64("2026-01-01", "ms")
HOUR = 3600
DAYS = 20
CUSTOMERS = 2000
PRODUCTS = 200


def shop(offer_count: int, random: np.random.Generator) -> dict[str, pl.DataFrame]:
    """A customer who is keen on a product looks at it before its offer, and may put it in the cart.

    Keen customers buy more often, and so does anyone at a discount. Each product's discount changes every five days.
    """
    offered_at = np.sort(random.uniform(6 * HOUR, DAYS * 24 * HOUR, offer_count))
    customer = random.integers(CUSTOMERS, size=offer_count)
    product = random.integers(PRODUCTS, size=offer_count)
    is_keen = random.random(offer_count) < 0.2
    discounts = random.choice([0, 10, 30], (DAYS // 5, PRODUCTS))
    discount = discounts[(offered_at // (5 * 24 * HOUR)).astype(int), product]
    chance = 1 / (1 + np.exp(4 - 3.5 * is_keen - 0.06 * discount))
    offers = {
        "offer": [f"o{number}" for number in range(offer_count)],
        "at": _moments(offered_at),
        "customer": _names("c", customer),
        "product": _names("p", product),
        "bought": (random.random(offer_count) < chance).astype(int),
    }

    offer_of_view = np.repeat(np.arange(offer_count), random.poisson(np.where(is_keen, 4, 2)))
    count = len(offer_of_view)
    is_of_offer = random.random(count) < np.where(is_keen, 0.7, 0.05)[offer_of_view]
    is_cart = random.random(count) < np.where(is_keen[offer_of_view] & is_of_offer, 0.3, 0.03)
    views = {
        "at": _moments(offered_at[offer_of_view] - random.uniform(60, 6 * HOUR, count)),
        "customer": _names("c", customer[offer_of_view]),
        "product": _names("p", np.where(is_of_offer, product[offer_of_view], random.integers(PRODUCTS, size=count))),
        "action": np.where(is_cart, "cart", "view"),
    }

    period, changed = np.divmod(np.arange(discounts.size), PRODUCTS)
    products = {"at": _moments(period * 5 * 24 * HOUR), "product": _names("p", changed), "discount": discounts.ravel()}
    tables = {"offers": offers, "views": views, "products": products}
    return {name: pl.DataFrame(columns).sort("at", maintain_order=True) for name, columns in tables.items()}


def _names(prefix: str, numbers: np.ndarray) -> list[str]:
    return [f"{prefix}{number}" for number in numbers]


def _moments(seconds: np.ndarray) -> np.ndarray:
    return START + seconds.astype("timedelta64[s]")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in shop(30_000, np.random.default_rng(0)).items():
        table.write_csv(folder / f"{name}.csv")
