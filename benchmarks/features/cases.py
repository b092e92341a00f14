"""The features to time, each as a simulated table and the settings that use it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ..scaling import simulated
from ..speed import Bench

ROWS = 100_000  # of a table, whose first fifth is the offline data
WIDTHS = {"narrow": 8, "wide": 64}  # the plain columns, of which a quarter are categories
SIZES = "small", "large"
_START = datetime(2026, 1, 1, tzinfo=UTC)


def _with_classes(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(label=pl.format("class {}", pl.col("label") + 2 * (pl.col("column_2") > 0)))


def _with_amount(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(label=pl.col("label") + pl.col("column_2").cast(pl.Float64))


def _with_times(table: pl.DataFrame) -> pl.DataFrame:
    times = pl.lit(_START) + pl.duration(seconds=pl.int_range(len(table)))
    return table.with_columns(id=pl.int_range(len(table)), event_time=times)


def _with_text(table: pl.DataFrame) -> pl.DataFrame:
    words = np.random.default_rng(0).zipf(1.3, (len(table), 12)) % 5000
    texts = [" ".join(f"word{number}" for number in row) for row in words.tolist()]
    return table.with_columns(title=pl.Series(texts))


def _with_vector(table: pl.DataFrame) -> pl.DataFrame:
    vectors = np.random.default_rng(0).normal(size=(len(table), 32)).round(3)
    return table.with_columns(embedding=pl.Series(vectors.tolist()))


def _with_score(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(score=1 / (1 + (-pl.col("column_0") * pl.col("column_1")).exp()))


def _with_product(table: pl.DataFrame) -> pl.DataFrame:
    """An id that tells the label only through its price, in the table of products."""
    numbers = np.random.default_rng(0).integers(10_000, size=len(table))
    return table.with_columns(product=2 * pl.Series(numbers) + pl.col("label"))


def _products() -> pl.DataFrame:
    numbers = np.arange(20_000)
    return pl.DataFrame({"product": numbers, "price": numbers % 2 + np.random.default_rng(0).normal(size=len(numbers))})


@dataclass(frozen=True)
class Feature:
    extend: Callable[[pl.DataFrame], pl.DataFrame] = pl.DataFrame.clone  # the plain table, by what the feature needs
    settings: dict[str, Any] = field(default_factory=dict)  # of the bootstrap
    related: Callable[[], pl.DataFrame] | None = None  # a lookup without times
    explains: bool = False
    quantiles: tuple[float, ...] = ()
    holdout: float | None = None
    label_delay: timedelta | None = None
    run_flags: tuple[str, ...] = ()
    interfaces: tuple[str, ...] = ("command", "Python", "HTTP", "topic")

    @property
    def chooses(self) -> bool:
        return "candidate" in self.settings

    @property
    def flags(self) -> list[object]:
        """Of `run` and `serve`."""
        flags: list[object] = ["--explain", 3] if self.explains else []
        if self.quantiles:
            flags += "--quantiles", ",".join(map(str, self.quantiles))
        if self.holdout:
            flags += "--holdout", self.holdout
        return flags


FEATURES = {
    "plain": Feature(),
    "classes": Feature(_with_classes),
    "quantiles": Feature(_with_amount, quantiles=(0.1, 0.9)),
    "reasons": Feature(explains=True),
    "entities": Feature(_with_times, {"id": "id", "time": "event_time", "entity": ["c0", "c1"]}),
    "late labels": Feature(_with_times, {"memory": False}, label_delay=timedelta(hours=1), interfaces=("topic",)),
    "text": Feature(_with_text, {"text": ["title"]}),
    "vector": Feature(_with_vector),
    "derived column": Feature(settings={"derive": ["area=column_0 * column_1"]}),
    "init score": Feature(_with_score, {"init_score": "score"}),
    "related table": Feature(_with_product, related=_products),
    "choosing": Feature(settings={"candidate": ["c0", "column_0"]}, holdout=0.1),
    "several learners": Feature(run_flags=("--distributed",), interfaces=("topic",)),
}


class Case(NamedTuple):
    """A feature at one width."""

    feature: Feature
    table: pl.DataFrame
    settings: dict[str, Any]  # of the bootstrap, with the related table's path
    folder: Path
    bench: Bench

    @property
    def model(self) -> Path:
        return self.folder / "snapshot"

    @property
    def stream(self) -> pl.DataFrame:
        return self.table[len(self.table) // 5 :]

    def requests(self, candidates: int, count: int) -> list[dict[str, Any]]:
        """Requests to choose among so many candidates."""
        names = self.settings["candidate"]
        offered = self.stream.select(names)[:candidates].to_dicts()
        return [context | {"candidates": offered} for context in self.stream.drop("label", *names)[:count].to_dicts()]


class Timing(NamedTuple):
    work: str
    size: str
    seconds: float  # of CPU, for one row, call or run


def plain_table(width: str) -> pl.DataFrame:
    """Numbers with four decimals, as people's data has them."""
    return simulated(ROWS, WIDTHS[width]).with_columns(pl.col(pl.Float32).cast(pl.Float64).round(4))
