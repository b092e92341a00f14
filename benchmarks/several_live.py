"""Several learners beside one, from Kafka to Kafka: the CPU of all their processes, and their loss.

python -m benchmarks.several_live flights.parquet [--learners 2 4]

The table's last 80% are a backlog in 4 partitions, so the learners run at full speed.
"""

import argparse
import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import psutil

from deepgbm.bootstrap import bootstrap
from deepgbm.learner.monitoring.status import latest_progress, status_of
from deepgbm.model.losses import loss_of
from deepgbm.model.scores import mean_loss
from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, Broker, Process, wait_until
from scripts.local_kafka import LocalKafka

from .tables import print_markdown

_PARTITIONS = 4


def measure(broker: Broker, model: Path, stream: pl.DataFrame, learners: int) -> tuple[float, float]:
    """CPU µs for an event, and the loss."""
    events = broker.topic(_PARTITIONS)
    predictions = broker.topic(_PARTITIONS)
    store = VersionStore(model)
    flags = "--broker", broker.address, "--events", events, "--predictions", predictions
    with ExitStack() as stack:
        distributed = ["--distributed"] if learners > 1 else []
        command = *DEEPGBM, "run", model, *flags, *distributed
        running = [stack.enter_context(Process(*command)) for _ in range(learners)]
        for learner in running:
            learner.wait_for_log("learning from")

        def working() -> int:
            return sum(bool(note["partitions"]) for note in status_of(store).get("learners", ()))

        def cpu_seconds() -> float:
            return sum(sum(psutil.Process(learner.popen.pid).cpu_times()[:4]) for learner in running)

        wait_until(lambda: learners == 1 or working() == learners, "each learner to have partitions")
        for learner in running:
            learner.signal(signal.SIGSTOP)
        broker.send(events, list(map(msgspec.json.encode, stream.iter_rows(named=True))), _PARTITIONS)
        before = cpu_seconds()
        for learner in running:
            learner.signal(signal.SIGCONT)
        wait_until(lambda: sum(broker.ends(predictions)) >= len(stream), "the predictions", 900)
        wait_until(lambda: latest_progress(store).outcomes["learned"] >= len(stream) - 256, "the learning", 900)
        spent = cpu_seconds() - before
    predicted = np.empty((len(stream), 1))
    for answer in (msgspec.json.decode(record.value()) for record in broker.read(predictions)):
        predicted[answer["source"]["offset"] * _PARTITIONS + answer["source"]["partition"]] = answer["prediction"]
    loss = mean_loss(loss_of(store.header(1).origin.schema), predicted, stream["label"].cast(float).to_numpy())
    return 1e6 * spent / len(stream), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a 0/1 column `label`")
    parser.add_argument("--learners", type=int, nargs="+", default=[2, 4], choices=range(2, _PARTITIONS + 1))
    options = parser.parse_args()
    table = pl.read_parquet(options.table)
    with LocalKafka() as kafka, tempfile.TemporaryDirectory() as folder:
        first = Path(folder, "first")
        bootstrap(table[: len(table) // 5], label="label", out=first)
        found = {
            count: measure(
                Broker(kafka.address), shutil.copytree(first, Path(folder, str(count))), table[len(table) // 5 :], count
            )
            for count in (1, *options.learners)
        }
    rows = (
        [str(count), f"{cpu:.1f}", f"{cpu / found[1][0]:.2f}", f"{loss:.4f}", f"{loss / found[1][1]:.3f}"]
        for count, (cpu, loss) in found.items()
    )
    print_markdown(["Learners", "CPU µs an event", "Over one's", "Log loss", "Over one's"], rows)


if __name__ == "__main__":
    main()
