"""What replay costs a live learner at a steady rate, beside one with --replay 0, and once its topic has gone quiet.

python -m benchmarks.replay_cost flights.parquet
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.learner.monitoring.status import latest_progress
from deepgbm.store.directory import VersionStore
from scripts.harness import Broker
from scripts.local_kafka import LocalKafka

from .load import play
from .speed import Bench
from .tables import print_markdown

VARIANTS = {"default": (), "`--replay 0`": ("--replay", 0)}
_QUIET_SECONDS = 3.0  # it waits so long after the last event, and then measures for as long again


def measure(bench: Bench, broker: Broker, model: Path, flags: tuple, options: argparse.Namespace) -> dict[str, float]:
    rate = options.rate
    count = min(int(rate * options.seconds), len(bench.values) - 1)
    due = np.arange(count) // options.burst * options.burst / rate
    with bench.running("deepgbm", *flags) as running:
        plan = [(second, running.events, value) for second, value in zip(due.tolist(), bench.values[1:], strict=False)]
        at_start = running.cpu_seconds()
        arrived, _ = play(broker, plan, running.predictions, count)
        busy_seconds = running.cpu_seconds() - at_start
        time.sleep(_QUIET_SECONDS)
        when_quiet = running.cpu_seconds()
        time.sleep(_QUIET_SECONDS)
        quiet_seconds = running.cpu_seconds() - when_quiet
        replayed = latest_progress(VersionStore(model)).replayed
    delays = 1000 * (arrived - due)
    return {
        "Rows replayed for an event": replayed / count,
        "% of a core": 100 * busy_seconds * rate / count,
        "p50 delay in ms": float(np.percentile(delays, 50)),
        "p99 delay in ms": float(np.percentile(delays, 99)),
        "% of a core when quiet": 100 * quiet_seconds / _QUIET_SECONDS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a 0/1 column `label`")
    parser.add_argument("--rate", type=float, default=1000, help="events a second")
    parser.add_argument("--burst", type=int, default=1, help="events that are sent together")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with LocalKafka() as kafka, tempfile.TemporaryDirectory() as folder:
        broker = Broker(kafka.address)
        bench = Bench(broker, pl.read_parquet(options.table), Path(folder))
        for _ in range(options.rounds):
            for variant, flags in VARIANTS.items():
                figures = measure(bench, broker, Path(folder, "model"), flags, options)
                print(variant, figures, file=sys.stderr)
                for name, figure in figures.items():
                    results[name][variant].append(figure)

    def cell(figures: list[float]) -> str:
        return f"{statistics.median(figures):.1f} ({min(figures):.1f} to {max(figures):.1f})"

    rows = [[name, *map(cell, by_variant.values())] for name, by_variant in results.items()]
    print_markdown(["median (range)", *VARIANTS], rows)


if __name__ == "__main__":
    main()
