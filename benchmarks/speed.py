"""The whole path on Apache Kafka, JSON in and JSON out, beside its peers.

python -m benchmarks.speed flights.parquet
python -m benchmarks.speed card_fraud.parquet --delay-days 7 --seconds 0 --only deepgbm vw
"""

import argparse
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
import psutil

from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.model.losses import loss_of
from deepgbm.model.scores import mean_loss
from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, Broker, Process
from scripts.local_kafka import LocalKafka

from .load import play
from .tables import print_markdown

PIPELINES = {
    "deepgbm": "deepgbm-stream",
    "fast": "`--preset fast`",
    "no-thrift": "`--no-thrift`",
    "vw": "Vowpal Wabbit, learning event by event",
    "faust": "textbook Faust, same model",
    "floor": "floor: no model",
}
FLAGS = {"deepgbm": (), "fast": (), "no-thrift": ("--no-thrift",)}
DELAYS_OF = ("deepgbm", "vw", "faust", "floor")
COLUMNS = {
    "events/s": ",.0f",
    "CPU µs/event": ".1f",
    "peak MB": ".0f",
    "loss": ".4f",
    "p50 ms at 100/s": ".1f",
    "p99 ms at 100/s": ".1f",
    "p50 ms at half": ".1f",
    "p99 ms at half": ".1f",
}


@dataclass(frozen=True)
class Running:
    process: Process
    events: str
    predictions: str
    labels: str | None = None

    def cpu_seconds(self) -> float:
        root = psutil.Process(self.process.popen.pid)
        return sum(sum(member.cpu_times()[:4]) for member in [root, *root.children(recursive=True)])


def peak_megabytes(pid: int | str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def as_json(rows: pl.DataFrame) -> list[bytes]:
    return [msgspec.json.encode(row) for row in rows.iter_rows(named=True)]


class Bench:
    """A model that is bootstrapped on a table's first fifth, and the rest of the table as a stream.

    With a `label_delay`, the table has `id` and `event_time`, and labels come that late in a topic of their own.
    """

    def __init__(
        self,
        broker: Broker,
        table: pl.DataFrame,
        directory: Path,
        label_delay: timedelta | None = None,
        **settings: Any,
    ) -> None:
        self._broker = broker
        self._directory = directory
        self._late_labels = None
        self._times: list[int] = []
        offline = table[: len(table) // 5]
        stream = table[len(table) // 5 :]
        known = offline
        self.values = as_json(stream.drop("label") if label_delay else stream)
        if label_delay:
            settings |= {"id": "id", "time": "event_time", "label_time": "label_time"}
            table = table.with_columns(label_time=pl.col("event_time") + label_delay)
            is_known = pl.col("label_time") < stream["event_time"][0]
            offline = table[: len(offline)].with_columns(pl.when(is_known).then(pl.col("label", "label_time")))
            known = offline.drop_nulls("label").drop("label_time")
            self._late_labels = table.filter(~is_known, pl.col("label_time") <= stream["event_time"][-1])
            self._times = stream["event_time"].dt.epoch("ms").to_list()
        known.write_parquet(directory / "offline.parquet")
        bootstrap(offline, label="label", out=directory / "snapshot", **settings)
        self._offline = offline
        self._settings = settings
        self.schema = VersionStore(directory / "snapshot").header(1).origin.schema
        self._labels = read_table(stream, TableSettings()).rows(self.schema).labels

    @contextmanager
    def running(self, name: str, *flags: object) -> Iterator[Running]:
        """A pipeline that has answered its first event, so that starting up is not measured."""
        broker = self._broker
        model = self._directory / "model"
        events = broker.topic()
        predictions = broker.topic()
        labels = None if self._late_labels is None else broker.topic()
        shutil.rmtree(model, ignore_errors=True)
        if name == "fast":
            bootstrap(self._offline, label="label", out=model, preset="fast", **self._settings)
        else:
            shutil.copytree(self._directory / "snapshot", model)
        if name in FLAGS:
            command = [*DEEPGBM, "run", model, "--broker", broker.address, "--events", events]
            command += ["--predictions", predictions, *flags, *FLAGS[name]]
            command += ["--labels", labels] if labels else []
        else:
            command = [sys.executable, "-m", "benchmarks.pipelines", name, broker.address, events, predictions]
            command += [model, self._directory / "offline.parquet", labels or ""]
        broker.send(events, self.values[:1], times=self._times)
        with Process(*command) as process:
            process.wait_for(lambda: sum(broker.ends(predictions)), "its first prediction")
            yield Running(process, events, predictions, labels)
        for deletion in broker.admin.delete_topics([*filter(None, (events, predictions, labels))]).values():
            deletion.result(60)

    def _send_backlog(self, running: Running, count: int, traced: bool) -> None:
        """Send the events up to `count`, less the first, and the late labels that come meanwhile."""
        values = self.values * -(-count // len(self.values))
        self._broker.send(running.events, values[1:count], traced=traced, times=self._times[1:])
        if running.labels and self._late_labels is not None:
            times = self._late_labels["label_time"].dt.epoch("ms")
            due = self._late_labels.filter(times <= self._times[count - 1])
            self._broker.send(running.labels, as_json(due.select("id", "label")), times=times.to_list())

    def work_off(self, running: Running, count: int, traced: bool = False) -> tuple[float, float]:
        """The seconds and the CPU seconds for a backlog of `count` events, sent while the pipeline is frozen."""
        running.process.signal(signal.SIGSTOP)
        self._send_backlog(running, count, traced)
        cpu = running.cpu_seconds()
        started = time.monotonic()
        running.process.signal(signal.SIGCONT)
        running.process.wait_for(lambda: sum(self._broker.ends(running.predictions)) >= count, "the end", 3600)
        seconds = time.monotonic() - started
        spent = -1.0
        while running.cpu_seconds() - spent > 0.1:  # a refit or a version may still be under way
            spent = running.cpu_seconds()
            time.sleep(0.25)
        return seconds, running.cpu_seconds() - cpu

    def throughput(self, name: str, count: int, *flags: object, traced: bool = False) -> dict[str, float]:
        """From a backlog of `count` events."""
        with self.running(name, *flags) as running:
            seconds, cpu = self.work_off(running, count, traced)
            predicted = np.empty((count, len(self.schema.classes) if self.schema.task == "multiclass" else 1))
            for record in self._broker.read(running.predictions):
                answer = msgspec.json.decode(record.value())
                predicted[answer["source"]["offset"]] = [*answer.get("probabilities", {}).values()] or answer[
                    "prediction"
                ]
            return {
                "events/s": count / seconds,
                "CPU µs/event": cpu / count * 1e6,
                "peak MB": peak_megabytes(running.process.popen.pid),
                "loss": mean_loss(loss_of(self.schema), predicted, np.resize(self._labels, count)),
            }

    def delays(self, name: str, rate: float, seconds: float) -> np.ndarray:
        """Milliseconds from when each event was due to be sent to when its prediction was read."""
        count = min(int(rate * seconds), len(self.values) - 1)
        counts = VersionStore(self._directory / "snapshot").header(1).model["counts"]
        refit = counts["learned"] - counts["refitted_at"] + count // 2
        forced = ("--version-every-events", min(count // 2 + 1, 50_000), "--refit-every", refit)
        with self.running(name, *forced) as running:
            plan = [(n / rate, running.events, value) for n, value in enumerate(self.values[1 : 1 + count])]
            arrived, _ = play(self._broker, plan, running.predictions, count)
        return (arrived - np.arange(count) / rate) * 1000


def measure(bench: Bench, name: str, options: argparse.Namespace) -> dict[str, float]:
    count = min(len(bench.values), options.faust_events) if name == "faust" else len(bench.values)
    figures = bench.throughput(name, count)
    for load, rate in (
        (("100/s", 100), ("half", figures["events/s"] / 2)) if options.seconds and name in DELAYS_OF else ()
    ):
        p50, p99 = np.percentile(bench.delays(name, rate, options.seconds), [50, 99]).tolist()
        figures |= {f"p50 ms at {load}": p50, f"p99 ms at {load}": p99}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a 0/1 column `label`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=15, help="of each delay measurement; 0 skips them")
    parser.add_argument("--faust-events", type=int, default=40_000, help="the textbook agent stops after these")
    parser.add_argument("--delay-days", type=float, default=0, help="of the labels; it needs `id` and `event_time`")
    parser.add_argument("--only", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    options = parser.parse_args()
    if options.delay_days and (options.seconds or "faust" in options.only):
        parser.error("--delay-days needs --seconds 0, and --only without faust")
    results: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in options.only}
    with LocalKafka() as kafka, tempfile.TemporaryDirectory() as directory:
        table = pl.read_parquet(options.table)
        bench = Bench(Broker(kafka.address), table, Path(directory), timedelta(days=options.delay_days))
        bench.throughput("floor", len(bench.values))  # warms the broker's JVM
        for _ in range(options.rounds):
            for name in options.only:
                figures = measure(bench, name, options)
                for column, value in figures.items():
                    results[name][column].append(value)
                print(name, {column: round(value, 4) for column, value in figures.items()}, file=sys.stderr)

    def cell(values: list[Any], form: str) -> str:
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})" if values else ""

    rows = [[column, *(cell(results[name][column], form) for name in results)] for column, form in COLUMNS.items()]
    cpu = {name: statistics.median(results[name]["CPU µs/event"]) for name in results}
    for peer in filter(cpu.__contains__, ("vw", "faust")):
        rows.append(
            [
                f"events per CPU second, over {peer}'s",
                *(f"{cpu[peer] / microseconds:.2f}" for microseconds in cpu.values()),
            ]
        )
    if "vw" in results:
        pace = {name: statistics.median(results[name]["events/s"]) for name in results}
        rows.append(
            ["events per second, over vw's", *(f"{per_second / pace['vw']:.2f}" for per_second in pace.values())]
        )
    print_markdown(["median (range)", *map(PIPELINES.__getitem__, results)], rows)


if __name__ == "__main__":
    main()
