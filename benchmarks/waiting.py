"""What it costs to have millions of events wait for their labels, against a thousand.

python -m benchmarks.waiting flights.parquet    # 10 million events need about 4 GB in the temporary folder

The waiting events are put into the model directory first. `run` then gets events and labels at the same rate
through Apache Kafka, so that their number stays. Each label is for a waiting event that is drawn at random.
"""

import argparse
import random
import shutil
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import xxhash

from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.settings import TableSettings
from deepgbm.bootstrap.tables.source import read_table
from deepgbm.learner.labels.stamps import Stamps
from deepgbm.learner.sources import Sources
from deepgbm.model.threads import one_blas_thread
from deepgbm.online.learning_session import LearningSession
from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, Broker, Process
from scripts.local_kafka import LocalKafka

from .load import Planned, play
from .speed import peak_megabytes
from .tables import print_markdown

_PER_VERSION = 50_000
_BLOCK = 1000


def fill(store: VersionStore, stream: pl.DataFrame, count: int) -> None:
    """Events with the ids 0 to `count` - 1 wait, in as many segments as `run` would have written."""
    header = store.latest().header
    session = LearningSession(store.latest())
    rows = read_table(stream.drop("label"), TableSettings()).rows(session.schema, labelled=False)
    for first in range(0, count, _BLOCK):
        stop = min(first + _BLOCK, count)
        numbers = np.arange(first, stop)
        ids = np.array([xxhash.xxh3_64_intdigest(str(number).encode()) for number in numbers.tolist()], np.uint64)
        stamps = Stamps(ids, np.full(len(ids), time.time()))
        session.take_block(rows[numbers % len(rows)], Sources(0 * numbers, numbers), stamps)
        if stop % _PER_VERSION == 0 or stop == count:
            version = session.save(header, header.version + 1, "events")
            session.note_written(version, store.write(version))
            store.prune(1, ())
            header = version.header


def traffic(stream: pl.DataFrame, waiting: int, topics: list[str], rate: float, seconds: float) -> list[Planned]:
    generator = random.Random(0)
    plan = []
    labels = stream["label"].to_list()
    replaced: dict[int, int] = {}  # the pool of waiting ids, where it differs from 0, 1, 2, ...
    for n, event in enumerate(stream.drop("label")[: int(rate * seconds)].iter_rows(named=True)):
        place = generator.randrange(waiting)
        chosen = replaced.get(place, place)
        replaced[place] = waiting + n
        label = {"id": chosen, "label": labels[chosen % len(labels) if chosen < waiting else chosen - waiting]}
        plan += [(n / rate, topics[0], msgspec.json.encode(event | {"id": waiting + n}))]
        plan += [(n / rate, topics[1], msgspec.json.encode(label))]
    return plan


def measure(
    broker: Broker, filled: Path, stream: pl.DataFrame, waiting: int, options: argparse.Namespace
) -> list[float]:
    topics = [broker.topic() for _ in range(3)]
    model = filled.with_name("running")
    shutil.rmtree(model, ignore_errors=True)
    shutil.copytree(filled, model, copy_function=lambda source, link: Path(link).hardlink_to(source))
    flags = "--events", topics[0], "--labels", topics[1], "--predictions", topics[2], "--label-wait", "30d"
    plan = traffic(stream, waiting, topics, options.rate, options.seconds)
    started = time.monotonic()
    with Process(*DEEPGBM, "run", model, "--broker", broker.address, *flags, "--keep-versions", 999) as learner:
        learner.wait_for_log("learning from")
        start_up = time.monotonic() - started
        store = VersionStore(model)
        play(broker, [(0, topics[0], b'{"id": "first"}')], topics[2], 1)
        before = set(model.rglob("v*"))
        first = store.numbers()[-1]
        arrived, _ = play(broker, plan, topics[2], len(plan) // 2)
        peak = peak_megabytes(learner.popen.pid)
    last = store.numbers()[-1]
    progress = store.header(last).progress  # a version may end between a label and the event that follows it
    if progress.label_outcomes["joined"] < len(plan) // 4 or progress.waiting < 0.9 * waiting:
        raise RuntimeError(f"the load was not as planned: {progress}")
    written = sum(path.stat().st_size for path in set(model.rglob("v*")) - before)
    p50, p99 = np.percentile(arrived - np.arange(len(arrived)) / options.rate, [50, 99]) * 1000
    return [peak, written / (last - first) / 2**20, p50, p99, start_up]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a column `label`")
    parser.add_argument("--waiting", type=int, default=10_000_000)
    parser.add_argument("--rate", type=float, default=2000, help="events a second, and as many labels")
    parser.add_argument("--seconds", type=float, default=55)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    table = pl.read_parquet(options.table).with_row_index("id")
    offline = table[: len(table) // 5]
    stream = table[len(table) // 5 :]
    counts = (1000, options.waiting)
    with tempfile.TemporaryDirectory() as directory:
        snapshot = Path(directory, "snapshot")
        bootstrap(offline, label="label", id="id", out=snapshot)
        with one_blas_thread():
            for count in counts:
                fill(VersionStore(shutil.copytree(snapshot, Path(directory, str(count)))), stream, count)
        with LocalKafka() as kafka:
            broker = Broker(kafka.address)
            rounds = [
                [measure(broker, Path(directory, str(count)), stream, count, options) for count in counts]
                for _ in range(options.rounds)
            ]
    few, many = np.median(rounds, axis=0)
    rows = [
        [f"{count:,}", *(f"{figure:.1f}" for figure in figures)]
        for count, figures in zip(counts, (few, many), strict=True)
    ]
    rows.append(["Ratio", *(f"{ratio:.2f}" for ratio in many / few)])
    print_markdown(["Events waiting", "Peak MB", "MB a version", "p50 ms", "p99 ms", "Seconds to start"], rows)
    print("p99 of each round:", np.array(rounds)[:, :, 3].T.round(1).tolist())


if __name__ == "__main__":
    main()
