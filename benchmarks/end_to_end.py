"""The main job with the real commands and default settings: a learner alone, and a learner with two scorers.

python -m benchmarks.end_to_end flights.parquet
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.model.losses import loss_for
from deepgbm.model.scores import mean_loss
from deepgbm.online import Predictor
from scripts.harness import DEEPGBM, Broker, Process, wait_until
from scripts.local_kafka import LocalKafka

from .tables import print_markdown

_SLOW_ROWS = 12_000


def through_kafka(
    broker: Broker, folder: Path, count: int, partitions: int, scorers: int, *pace: str
) -> tuple[np.ndarray, float]:
    """Each row's prediction, and the events per second from the start of `feed` to the last of them."""
    events = broker.topic(partitions)
    predictions = broker.topic(partitions)
    model = shutil.copytree(folder / "snapshot", folder / events)
    flags = model, "--broker", broker.address, "--events", events, "--predictions", predictions
    with ExitStack() as stack:
        learner_flags = ["--no-publish"] if scorers else []
        learner = stack.enter_context(Process(*DEEPGBM, "run", *flags, *learner_flags))
        learner.wait_for_log("learning from")
        for _ in range(scorers):
            stack.enter_context(Process(*DEEPGBM, "score", *flags)).wait_for_log("scoring partitions")
        started = time.monotonic()
        feed = "feed", folder / "stream.parquet", "--broker", broker.address, "--topic", events, "--id", "row"
        subprocess.run([*DEEPGBM, *feed, *pace], check=True, capture_output=True)
        wait_until(lambda: sum(broker.ends(predictions)) >= count, "every prediction", 600)
        seconds = time.monotonic() - started
    predicted = np.full((count, 1), np.nan)
    for answer in (json.loads(record.value()) for record in broker.read(predictions)):
        predicted[int(answer["id"])] = answer["prediction"]
    return predicted, count / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a 0/1 column `label`")
    table = pl.read_parquet(parser.parse_args().table)
    offline = table[: len(table) // 5]
    stream = table[len(table) // 5 :]
    labels = stream["label"].to_numpy()
    with LocalKafka() as kafka, tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        offline.with_row_index("row").write_parquet(folder / "offline.parquet")
        stream.with_row_index("row").write_parquet(folder / "stream.parquet")
        columns = "--label", "label", "--id", "row"
        bootstrap = *DEEPGBM, "bootstrap", folder / "offline.parquet", *columns, "--out", folder / "snapshot"
        print(subprocess.run(bootstrap, check=True, capture_output=True, text=True).stdout)
        frozen = Predictor(folder / "snapshot").predict(stream)["prediction"].to_numpy()[:, None]
        rows = [["frozen snapshot", f"{mean_loss(loss_for('binary'), frozen, labels):.4f}", ""]]
        for name, partitions, scorers, pace in (
            ("`run`, 1 partition", 1, 0, ()),
            ("`run`, 4 partitions", 4, 0, ()),
            ("two scorers, 4 partitions", 4, 2, ()),
            ("the same, `feed --rate 2000`", 4, 2, ("--rate", "2000")),
        ):
            predicted, rate = through_kafka(Broker(kafka.address), folder, len(stream), partitions, scorers, *pace)
            rows.append([name, f"{mean_loss(loss_for('binary'), predicted, labels):.4f}", f"{rate:,.0f}"])
        stream = stream[:_SLOW_ROWS]
        stream.with_row_index("row").write_parquet(folder / "stream.parquet")
        for name, scorers in (("`run`", 0), ("two scorers", 2)):
            predicted, rate = through_kafka(Broker(kafka.address), folder, len(stream), 4, scorers, "--rate", "200")
            first = mean_loss(loss_for("binary"), predicted, labels[:_SLOW_ROWS])
            rows.append([f"{name}, the first {len(stream):,} at `--rate 200`", f"{first:.4f}", f"{rate:,.0f}"])
        rows.append(
            [
                "frozen snapshot, the same",
                f"{mean_loss(loss_for('binary'), frozen[:_SLOW_ROWS], labels[:_SLOW_ROWS]):.4f}",
                "",
            ]
        )
    print_markdown(["", "log loss", "events/s, with `feed`"], rows)


if __name__ == "__main__":
    main()
