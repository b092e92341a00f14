"""What ten times the events, ids or columns costs, and bootstrap on a large table beside LightGBM alone.

python -m benchmarks.scaling flights.parquet
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.learner.learner import Learner
from deepgbm.learner.sources import Sources
from deepgbm.model.threads import one_blas_thread
from deepgbm.store.directory import VersionStore
from scripts.harness import Broker
from scripts.local_kafka import LocalKafka

from .speed import Bench, peak_megabytes
from .tables import print_markdown

_CHUNK = 20_000


def simulated(rows: int, columns: int, first_id: int | None = None, seed: int = 0) -> pl.DataFrame:
    """A quarter of the columns are categories. With `first_id`, one of them has a new id in every row."""
    random = np.random.default_rng(seed)
    numbers = random.normal(size=(rows, columns - columns // 4)).astype(np.float32)
    codes = random.zipf(1.3, (rows, columns // 4)) % 10_000
    score = numbers[:, 0] * numbers[:, 1] + np.sin(numbers).sum(axis=1) / 3 + codes[:, 1] % 3 - 1
    if first_id is not None:
        codes[:, 0] = first_id + np.arange(rows)
    categories = pl.DataFrame(codes, schema=[f"c{n}" for n in range(codes.shape[1])]).cast(pl.String)
    label = pl.Series("label", (score + random.logistic(size=rows) > 0).astype(np.int8))
    return pl.DataFrame(numbers).hstack(categories).with_columns(label)


def learn(model: Path, events: int, columns: int, fresh_ids: bool) -> list[float]:
    """CPU seconds, peak MB and the version's MB, for a learner without Kafka."""
    snapshot = VersionStore(model).latest()
    learner = Learner(snapshot)
    seconds = 0.0
    learner.model.warm_up()
    with one_blas_thread():
        for start in range(0, events, _CHUNK):
            frame = simulated(_CHUNK, columns, 10**6 + start if fresh_ids else None, seed=start + 1)
            started = time.process_time()
            rows = read_table(frame, TableSettings()).rows(learner.model.schema)
            learner.process(rows, Sources(np.zeros(_CHUNK, int), start + np.arange(_CHUNK)))
            seconds += time.process_time() - started
    peak = peak_megabytes("self")
    arrays = learner.save(snapshot.header, 2, "time").arrays.values()
    return [seconds, peak, sum(array.nbytes for array in arrays) / 2**20]


def train(table: Path, alone: bool) -> list[float]:
    """Wall seconds and peak MB, from the file to a model. LightGBM alone has its own defaults: 100 trees."""
    started = time.monotonic()
    if alone:
        frame = pl.read_parquet(table)
        features = frame.drop("label").with_columns(pl.col(pl.String).cast(pl.Categorical).to_physical())
        categorical: Any = [index for index, kind in enumerate(frame.dtypes) if kind == pl.String]
        data = lightgbm.Dataset(
            features.cast(pl.Float32).to_numpy(), frame["label"].to_numpy(), categorical_feature=categorical
        )
        lightgbm.train({"objective": "binary", "verbosity": -1}, data)
    else:
        bootstrap(table, label="label", out=table.with_name("large-model"))
    return [time.monotonic() - started, peak_megabytes("self")]


def apart(work: Callable[..., list[float]], *arguments: object) -> list[float]:
    """In a new process, whose peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    table = pl.read_parquet(parser.parse_args().table)
    rows = []

    def compare(name: str, small: list[float], large: list[float]) -> None:
        rows.append([name, *(f"{a:,.1f} → {b:,.1f} ({b / a:.2f}x)" for a, b in zip(small, large, strict=True)), ""][:4])
        print(*rows[-1], sep="  ", file=sys.stderr)

    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        with LocalKafka() as kafka:
            bench = Bench(Broker(kafka.address), table, folder)
            runs = [(count, bench.throughput("deepgbm", count)) for count in (250_000, 2_500_000)]
        compare(
            "backlog on Kafka: 0.25 → 2.5 million events",
            *([run["CPU µs/event"] * count / 1e6, run["peak MB"]] for count, run in runs),
        )
        for columns in (20, 200):
            bootstrap(simulated(40_000, columns), label="label", out=folder / str(columns))
        ids = {count: apart(learn, folder / "20", count, 20, True) for count in (200_000, 1_000_000, 2_000_000)}
        compare("0.2 → 2 million distinct ids", ids[200_000], ids[2_000_000])
        compare("1 → 2 million distinct ids", ids[1_000_000], ids[2_000_000])
        compare("20 → 200 columns", *(apart(learn, folder / str(n), 100_000, n, False) for n in (20, 200)))
        large = folder / "large.parquet"
        simulated(1_000_000, 40).write_parquet(large)
        compare(
            "LightGBM alone → bootstrap, 1 million rows by 40", *(apart(train, large, alone) for alone in (True, False))
        )
    print_markdown(["", "seconds", "peak MB", "version MB"], rows)


if __name__ == "__main__":
    main()
