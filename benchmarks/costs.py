"""The CPU for an event of each Parquet table in a folder and of a wide one, from Kafka to Kafka.

python -m benchmarks.costs FOLDER --keyed card_fraud

Each table has a column `label`. A keyed one has `event_time` too, and is bootstrapped with it as --time.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from deepgbm.bootstrap.settings import ColumnSettings, TableSettings
from deepgbm.bootstrap.tables.labels import infer_task
from deepgbm.bootstrap.tables.source import read_table
from scripts.harness import Broker
from scripts.local_kafka import LocalKafka

from .speed import Bench
from .tables import print_markdown

_MOST_ROWS = 400_000


def wide(rows: int = 60_000, columns: int = 200) -> pl.DataFrame:
    random = np.random.default_rng(0)
    numbers = random.normal(size=(rows, columns)).round(3)
    odds = numbers[:, :10].sum(axis=1) / 2 + numbers[:, 10] * numbers[:, 11]
    return pl.DataFrame(numbers).with_columns(label=1 * (random.logistic(size=rows) < odds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--keyed", nargs="*", default=[], help="names of tables")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = []
    tables = {path.stem: pl.read_parquet(path, n_rows=_MOST_ROWS) for path in sorted(options.folder.glob("*.parquet"))}
    with LocalKafka() as kafka:
        for name, table in (tables | {"wide, simulated": wide()}).items():
            with tempfile.TemporaryDirectory() as directory:
                keys: dict[str, Any] = {"time": "event_time"} if name in options.keyed else {}
                task = infer_task(read_table(table, TableSettings()), ColumnSettings(label="label"))[0]
                bench = Bench(Broker(kafka.address), table.drop("id", strict=False), Path(directory), task=task, **keys)
                schema = bench.schema
                cpu = {}
                for pipeline in ("deepgbm", "vw") if schema.task == "binary" else ("deepgbm",):
                    runs = [bench.throughput(pipeline, len(bench.values)) for _ in range(options.rounds)]
                    cpu[pipeline] = statistics.median(run["CPU µs/event"] for run in runs)
            columns = len(schema.feature_columns) + len(keys)
            outputs = len(schema.classes) if schema.task == "multiclass" else 1
            figures = (
                f"{cpu['deepgbm']:.1f}",
                f"{cpu['deepgbm'] / columns / outputs:.2f}",
                f"{cpu['vw']:.1f}" if "vw" in cpu else "",
            )
            rows.append([name, f"{len(bench.values):,}", str(columns), str(outputs), *figures])
            print(*rows[-1], sep="  ", file=sys.stderr)
    print_markdown(
        ["stream", "events", "columns", "outputs", "CPU µs/event", "for each column and output", "Vowpal Wabbit"], rows
    )


if __name__ == "__main__":
    main()
