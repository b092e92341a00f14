"""Card fraud from raw transactions, by the protocol of the Fraud Detection Handbook.

python -m benchmarks.fraud TABLE [--week 2018-08-08 ...] [--kafka] [--no-memory] [--keep-frauds SHARE]

TABLE holds the handbook's simulated transactions (Le Borgne, Siblini, Lebichot and Bontempi, 2022) in Parquet, as the
columns id, event_time, customer, terminal, amount and label. The model sees the seven weeks before a test week and
that week, and each label comes seven days after its event.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.report import Observer
from deepgbm.model.arrays import Array
from deepgbm.model.losses import loss_for
from deepgbm.model.scores import score
from deepgbm.online.evaluation.replay import Replay
from deepgbm.online.evaluation.run import LEARNER, backtest
from scripts.harness import DEEPGBM, Broker, Process
from scripts.local_kafka import LocalKafka

from .speed import Running
from .tables import print_markdown

DAY = timedelta(days=1)
WEEK = timedelta(days=7)
HANDBOOK_WEEK = datetime(2018, 8, 8)
PARTITIONS = 4
COLUMNS = {"label": "label", "id": "id", "time": "event_time", "label_time": "label_time"}


def eight_weeks(table: pl.DataFrame, week: datetime) -> pl.DataFrame:
    rows = table.filter(pl.col("event_time").is_between(week - 7 * WEEK, week + WEEK, closed="left"))
    return rows.sort("event_time", maintain_order=True).with_columns(label_time=pl.col("event_time") + WEEK)


def scored(rows: pl.DataFrame, week: datetime) -> Array:
    """The test week's rows, but for cards that are known by that day to have been defrauded."""
    day = pl.col("event_time").dt.truncate("1d")
    first_fraud = day.filter((pl.col("label") == 1) & (day >= week - 2 * WEEK)).min().over("customer")
    return rows.select((day >= week) & (first_fraud > day - WEEK - DAY).fill_null(True)).to_series().to_numpy()


def by_backtest(rows: pl.DataFrame, memory: bool, seed: int = 0) -> tuple[Array, float]:
    """The predictions after the warm-up, and the CPU µs for each."""
    settings = COLUMNS | {"memory": memory, "seed": seed}
    result = backtest(Replay.read(rows, settings, Observer()), settings, Observer())
    predicted = result.predictions[LEARNER]
    return predicted, result.seconds / len(predicted) * 1e6


def through_kafka(rows: pl.DataFrame, broker: Broker, memory: bool) -> tuple[Array, float]:
    """As the backtest: a bootstrap on what was known after a fifth of the rows, and `run` from then on."""
    start = rows["event_time"][len(rows) // 5]
    known = pl.when(pl.col("label_time") < start).then(pl.col("label", "label_time"))
    offline = rows.filter(pl.col("event_time") < start).with_columns(known)
    events, labels, predictions = (broker.topic(PARTITIONS) for _ in range(3))
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        table = Path(folder, "rows.parquet")
        bootstrap(offline, out=model, memory=memory, **COLUMNS)
        rows.write_parquet(table)
        columns = [f"--{name.replace('_', '-')}={column}" for name, column in COLUMNS.items()]
        common = "--broker", broker.address, "--labels", labels
        subprocess.run([*DEEPGBM, "feed", table, "--topic", events, *common, *columns], check=True, capture_output=True)
        flags = "--events", events, "--predictions", predictions, "--label-wait", "8d"
        with Process(*DEEPGBM, "run", model, *common, *flags, "--start", start.isoformat()) as learner:
            learner.wait_for(lambda: sum(broker.ends(predictions)), "its first prediction")
            running = Running(learner, events, predictions)
            cpu = running.cpu_seconds()
            first = sum(broker.ends(predictions))
            learner.wait_for(lambda: sum(broker.ends(predictions)) >= len(rows) - len(offline), "the end", 1200)
            cost = (running.cpu_seconds() - cpu) / (len(rows) - len(offline) - first) * 1e6
    answers = (json.loads(record.value()) for record in broker.read(predictions))
    by_id = {answer["id"]: answer["prediction"] for answer in answers}
    return np.array([[by_id[name]] for name in rows["id"][len(offline) :]]), cost


def average_precision(rows: pl.DataFrame, week: datetime, predicted: Array) -> str:
    """`predicted` is of the last rows."""
    counted = scored(rows, week)[-len(predicted) :]
    labels = rows["label"].to_numpy()[-len(predicted) :]
    return f"{score(loss_for('binary'), predicted[counted], labels[counted])['pr_auc']:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--week", nargs="+", type=datetime.fromisoformat, default=[HANDBOOK_WEEK], help="first days")
    parser.add_argument("--seed", type=int, default=0, help="of the backtest")
    parser.add_argument("--kafka", action="store_true", help="also send the events and labels through Apache Kafka")
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="use no entity features")
    parser.add_argument("--keep-frauds", type=float, default=1.0, help="drop the others, to make them rarer")
    options = parser.parse_args()
    table = pl.read_parquet(options.table)
    lines = []
    draws = pl.Series(np.random.default_rng(0).random(len(table)))
    table = table.filter((table["label"] == 0) | (draws < options.keep_frauds))
    with ExitStack() as stack:
        broker = Broker(stack.enter_context(LocalKafka()).address) if options.kafka else None
        for week in options.week:
            rows = eight_weeks(table, week)
            test = rows.filter(scored(rows, week))
            if not test["label"].sum():
                parser.error(f"the table has no fraud in the week from {week:%Y-%m-%d}")
            predicted, cost = by_backtest(rows, options.memory, options.seed)
            live = through_kafka(rows, broker, options.memory) if broker else None
            through = (average_precision(rows, week, live[0]), f"{live[1]:.1f}") if live else ("", "")
            expected = predicted[scored(rows, week)[-len(predicted) :]].sum()
            sizes = f"{len(test):,}", str(test["label"].sum()), f"{expected:.0f}"
            lines.append(
                [f"{week:%Y-%m-%d}", *sizes, average_precision(rows, week, predicted), f"{cost:.1f}", *through]
            )
            print(*lines[-1], sep="  ", file=sys.stderr)
    counts = "week from", "rows", "frauds", "sum of the predictions"
    print_markdown([*counts, "average precision", "CPU µs an event", "through Kafka", "CPU µs there"], lines)


if __name__ == "__main__":
    main()
