"""Worlds in which a chooser sees only the labels of what it chose. The true chances are known, and so is its regret."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from deepgbm.model.arrays import Array

Row = dict[str, Any]
LABELS_EVERY = 50  # requests


@dataclass(frozen=True)
class World:
    """The first `logged` requests were answered by an old rule, and a chooser gets the others."""

    requests: list[Row]
    chances: Array  # [requests, candidates]: of a label 1, for a candidate that is seen
    old_choices: Array  # [logged, top]
    seen: Array = field(default_factory=lambda: np.ones(1))  # the share of each slot
    worths: Array | None = None  # [requests, candidates]: what a label 1 gains, if that is not 1
    value: str | None = None  # the same, as an expression
    seed: int = 0

    @property
    def logged(self) -> int:
        return len(self.old_choices)

    @property
    def top(self) -> int:
        return len(self.seen)

    @property
    def columns(self) -> dict[str, Any]:
        """For `bootstrap`."""
        position = {"position": "position"} if self.top > 1 else {}
        return {"label": "label", "candidate": list(self.requests[0]["candidates"][0])} | position

    def shown(self, first: int, choices: Array) -> list[Row]:
        """The labelled rows of the requests from `first` on."""
        rows = []
        draws = np.random.default_rng([self.seed, first]).random(choices.shape)
        for number, indices in enumerate(choices.tolist(), first):
            context = {name: value for name, value in self.requests[number].items() if name != "candidates"}
            for slot, index in enumerate(indices):
                label = int(draws[number - first, slot] < self.chances[number, index] * self.seen[slot])
                position = {"position": slot + 1} if self.top > 1 else {}
                rows.append(context | self.requests[number]["candidates"][index] | position | {"label": label})
        return rows

    @property
    def log(self) -> list[Row]:
        return self.shown(0, self.old_choices)

    @property
    def _gains(self) -> Array:
        return self.chances if self.worths is None else self.chances * self.worths

    @property
    def best(self) -> Array:
        return np.argsort(-self._gains[self.logged :])[:, : self.top]

    @property
    def old_gain(self) -> float:
        return float(self.gains(self.old_choices, 0).mean())

    def gains(self, choices: Array, first: int | None = None) -> Array:
        """The expected gain of each request from `first` on, by default after the log."""
        first = self.logged if first is None else first
        return np.take_along_axis(self._gains[first : first + len(choices)], choices, axis=1) @ self.seen

    def regret(self, choices: Array) -> float:
        """The expected gain that is missed, as a share of the best possible."""
        return float(1 - self.gains(choices).sum() / self.gains(self.best).sum())

    def play(self, choose: Callable[[int, list[Row]], Any], learn: Callable[[list[Row]], object]) -> Array:
        """Returns the choices. `choose` gets the first request's number, and gives each one's indices by slot."""
        choices = []
        for first in range(self.logged, len(self.requests), LABELS_EVERY):
            choices.append(np.array(choose(first, self.requests[first : first + LABELS_EVERY])))
            learn(self.shown(first, choices[-1]))
        return np.concatenate(choices)


def _logistic(scores: Array) -> Array:
    return 1 / (1 + np.exp(-scores))


def shop(seed: int, logged: int = 3000, searches: int = 8000) -> World:
    """4 of 20 products are shown. 90 products join the first 300, and half way a third of them all change."""
    random = np.random.default_rng(seed)
    total = logged + searches
    kind = random.integers(8, size=390)
    price = random.lognormal(3, 0.5, 390).round(2)
    quality = random.normal(0, 0.6, 390)
    taste = random.normal(0, 0.5, (3, 8))[:, kind] + random.normal(0, 0.2, (3, 390))
    quality[300::3] = random.normal(1.2, 0.2, 30)
    later_quality = np.where(random.random(390) < 1 / 3, random.normal(0, 0.6, 390), quality)
    on_sale = 300 + np.clip((np.arange(total) - logged) * 100 // searches, 0, 90)
    items = np.array([random.choice(count, 20, replace=False) for count in on_sale])
    segments = random.integers(3, size=total)
    before_change = np.arange(total)[:, None] < logged + searches // 2
    quality_now = np.where(before_change, quality[items], later_quality[items])
    chances = _logistic(-2 + quality_now + taste[segments[:, None], items] - 0.4 * (np.log(price[items]) - 3))
    products = [{"item": f"p{n}", "kind": f"k{kind[n]}", "price": float(price[n])} for n in range(390)]
    requests = [
        {
            "segment": f"s{segment}",
            "device": ("phone", "desktop")[random.integers(2)],
            "candidates": [products[n] for n in offered],
        }
        for segment, offered in zip(segments, items, strict=True)
    ]
    popularity = (quality + random.normal(0, 0.8, 390))[items[:logged]] + random.normal(0, 0.5, (logged, 20))
    old_choices = np.argsort(-popularity)[:, :4]
    seen = np.array([1, 0.65, 0.45, 0.3])
    return World(requests, chances, old_choices, seen, seed=seed)


def prices(seed: int, logged: int = 4000, offers: int = 24_000) -> World:
    """One of six fees is offered. The log has the lower three, and half way the segments swap their sensitivity."""
    random = np.random.default_rng(seed)
    total = logged + offers
    fees = np.array([0.0, 2, 4, 6, 8, 10])
    segments = random.integers(4, size=total)
    baskets = random.lognormal(3.3, 0.5, total).round(2)
    sensitivity = np.array([0.05, 0.12, 0.25, 0.45])
    slopes = sensitivity[np.where(np.arange(total) < logged + offers // 2, segments, 3 - segments)]
    scores = random.normal(0.3, 0.3, 4)[segments] + 0.4 * (np.log(baskets) - 3.3)
    candidates = [{"fee": fee} for fee in fees.tolist()]
    requests = [
        {"segment": f"s{segment}", "basket": basket, "candidates": candidates}
        for segment, basket in zip(segments, baskets.tolist(), strict=True)
    ]
    chances = _logistic(scores[:, None] - slopes[:, None] * fees)
    old = random.integers(3, size=(logged, 1))
    value = "prediction * (0.25 * basket + fee)"
    return World(requests, chances, old, worths=0.25 * baskets[:, None] + fees, value=value, seed=seed)


SIMULATED = {"shop": shop, "prices": prices}


def classes(path: Path, seed: int) -> World:
    """The chooser names a row's `label`, and learns whether it was right. The first 20% had uniform choices."""
    table = pl.read_parquet(path) if path.suffix == ".parquet" else pl.read_csv(path)
    table = table.select(pl.exclude(pl.Datetime)).sample(fraction=1, shuffle=True, seed=seed)
    names, labels = np.unique(table["label"].cast(pl.String).to_numpy(), return_inverse=True)
    candidates = [{"action": f"class {name}"} for name in names]
    requests = [row | {"candidates": candidates} for row in table.drop("label").iter_rows(named=True)]
    old = np.random.default_rng(seed).integers(len(names), size=(len(table) // 5, 1))
    is_right = labels[:, None] == np.arange(len(names))
    return World(requests, is_right.astype(float), old, seed=seed)
