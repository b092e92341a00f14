"""What related tables gain and cost.

python -m benchmarks.related quality FOLDER...    # each has events.parquet, and a Parquet file for each related table
python -m benchmarks.related memory               # it takes --keys
python -m benchmarks.related search
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.bootstrap.examination import Examined
from deepgbm.bootstrap.report import Observer
from deepgbm.model.data.aggregates import Aggregate, RelatedFeature
from deepgbm.model.data.column_change import with_related
from deepgbm.model.data.schema import RelatedSource, Rows, Schema
from deepgbm.model.features.decoding import RowDecoder
from deepgbm.model.features.related.related_features import RelatedFeatures
from deepgbm.online import backtest
from deepgbm.online.evaluation.run import LEARNER

from .tables import print_markdown

_BATCH_ROWS = 10_000
_VIEWS_PER_EVENT = 10


def quality(folder: Path) -> list[str]:
    """The events have `label`, `event_time` and `label_time`."""
    events = folder / "events.parquet"
    related = {path.stem: path for path in sorted(folder.glob("*.parquet")) if path != events}
    settings = {"time": "event_time", "label_time": "label_time", "block": 16, "label_wait": "90d", "peers": "none"}
    result = backtest(events, label="label", related=related, **settings)
    return [folder.name, f"{result.scores[LEARNER]['log_loss']:.4f}"]


def memory(keys: int) -> list[str]:
    """An activity with a count, an age and a mean for each key. It gets twice as many keys as it may keep."""
    features = (
        RelatedFeature(name="count", statistic="count"),
        RelatedFeature(name="age", statistic="age"),
        RelatedFeature(name="mean", statistic="mean", column="amount"),
    )
    columns = Schema(
        task="regression", label="", time="at", numeric=("amount",), categorical=("user",), hashed_as={"user": "user"}
    )
    aggregate = Aggregate(key=("user",), half_lives=(3600, 86_400, 604_800), cap=keys, features=features)
    source = RelatedSource(
        name="views", is_lookup=False, schema=columns, keys={"user": "user"}, aggregates=(aggregate,)
    )
    schema = with_related(Schema(task="regression", label="label", time="at", categorical=("user",)), [source])
    related = RelatedFeatures.restore(schema, {})
    related.warm_up()
    event = RowDecoder(schema).blank(1)

    random = np.random.default_rng(0)
    peak_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    started = time.process_time()
    for start in range(0, 2 * keys, _BATCH_ROWS):
        times = (start + np.arange(_BATCH_ROWS)) / 1000
        users = random.integers(1, 2**63, (_BATCH_ROWS, 1), np.uint64)
        rows = Rows(numbers=np.ones((_BATCH_ROWS, 1), np.float32), categories=users, times=times)
        related.sources["views"].add(rows, times)
        related.observe(event.replace(times=times[-1:] + 1))
    microseconds = 1e6 * (time.process_time() - started) / (2 * keys)
    peak_megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before) / 1000
    [table] = related.sources["views"].tables
    saved_megabytes = sum(array.nbytes for array in related.state().values()) / 1e6
    kept_megabytes = table.size * table.bytes_per_key / 1e6
    return [
        f"{table.size:,}",
        *(f"{size:,.0f}" for size in (kept_megabytes, peak_megabytes, saved_megabytes)),
        f"{microseconds:.2f}",
    ]


def search(events: int) -> list[str]:
    """The CPU that it takes to read a shop's views, and to choose and compute their features."""
    random = np.random.default_rng(0)

    def visits(count: int) -> pl.DataFrame:
        at = pl.Series("at", np.sort(random.integers(0, 90 * 86_400_000, count))).cast(pl.Datetime("ms"))
        users = pl.Series("user_id", random.integers(events // 10, size=count))
        return pl.DataFrame([at, users, pl.Series("item_id", random.integers(1000, size=count))])

    views = visits(_VIEWS_PER_EVENT * events)
    views = views.with_columns(seconds=views["user_id"] % 7 + random.exponential(size=len(views)))
    offers = visits(events)
    offers = offers.with_columns(label=offers["user_id"] % 7 > 7 * random.random(events))

    started = time.process_time()
    examined = Examined.of(offers, {"label": "label", "time": "at", "related": {"views": views}})
    [(rows, arrivals)] = examined.stretches()
    choice = examined.related
    assert choice is not None
    schema = choice.chosen_schema(rows, arrivals, Observer())
    choice.observed(rows, schema, choice.features(schema))
    return [f"{events:,}", f"{len(views):,}", f"{time.process_time() - started:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["quality", "memory", "search"])
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--keys", type=int, default=10_000_000)
    arguments = parser.parse_args()
    if arguments.what == "quality":
        print_markdown(["Database", "Log loss"], map(quality, arguments.folders))
    elif arguments.what == "memory":
        header = ["Keys", "MB, as `status` says", "MB, at the peak", "MB in a version", "CPU µs a row"]
        print_markdown(header, [memory(arguments.keys)])
    else:
        search(2000)  # so that nothing is compiled in a timed run
        print_markdown(["Events", "Related rows", "CPU seconds"], map(search, (25_000, 100_000, 400_000)))


if __name__ == "__main__":
    main()
