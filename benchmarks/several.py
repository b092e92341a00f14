"""Several learners beside one, from Kafka to Kafka: the CPU of all their processes, the ceiling, and their loss.

python -m benchmarks.several payments [--events 5000000] [--learners 1 4]
python -m benchmarks.several card_fraud.parquet --delay-days 7
python -m benchmarks.several flights.parquet --delay-days 0

The stream is a backlog in 4 partitions, so the learners run at full speed. Events and labels are dealt out at random.
A table has a 0/1 column `label`. With --delay-days it also has `id` and `event_time`. Its first fifth is offline data.
"""

import argparse
import io
import shutil
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import psutil
from prometheus_client.parser import text_string_to_metric_families

from deepgbm.bootstrap import bootstrap
from deepgbm.learner.monitoring.status import latest_progress, status_of
from deepgbm.model.losses import loss_for
from deepgbm.model.scores import mean_loss
from deepgbm.store.directory import VersionStore
from deepgbm.stream.kafka.sender import Sender
from deepgbm.stream.settings import KafkaSettings
from scripts.harness import DEEPGBM, Broker, Process, get, wait_until
from scripts.local_kafka import LocalKafka, free_port

from .payments import DAILY, payments
from .tables import print_markdown

PARTITIONS = 4
_OFFLINE_DAYS = 8  # of the payments
_SENT_AT_ONCE = 100_000


class Result(NamedTuple):
    cpu: float  # µs for an event, in all processes
    serial: float | None  # of that, what further learners cannot share
    loss: float
    sampled: float  # the share of the learned events that the model has had
    seconds: float


def send(broker: Broker, topic: str, rows: pl.DataFrame, times: pl.Series | None) -> None:
    """Send rows as JSON, under random keys."""
    random = np.random.default_rng(len(rows.columns))
    with Sender(KafkaSettings(broker=broker.address), [topic]) as sender:
        for start in range(0, len(rows), _SENT_AT_ONCE):
            values = rows[start : start + _SENT_AT_ONCE].write_ndjson().encode().splitlines()
            keys = [b"%d" % key for key in random.integers(1000, size=len(values)).tolist()]
            if times is None:
                stamps = [1_700_000_000_000 + start + row for row in range(len(values))]
            else:
                stamps = times[start : start + _SENT_AT_ONCE].dt.epoch("ms").to_list()
            sender.send(topic, keys, [*values], stamps)


class Topics:
    """A stream's topics. An open transaction keeps their records from the learners, until `release`."""

    def __init__(self, broker: Broker, stream: pl.DataFrame) -> None:
        self._broker = broker
        self.events, self.predictions = broker.topic(PARTITIONS), broker.topic(PARTITIONS)
        self.group = f"{self.events}-group"
        self.flags = ["--broker", broker.address, "--events", self.events, "--predictions", self.predictions]
        self.flags += "--group", self.group
        self._inputs = [self.events]
        if "label_time" in stream.columns:
            self._inputs.append(broker.topic(PARTITIONS))
            self.flags += "--labels", self._inputs[1]
        self._gate = broker.producer(**{"transactional.id": uuid.uuid4().hex, "transaction.timeout.ms": 600_000})
        self._gate.init_transactions()
        self._gate.begin_transaction()
        for topic in self._inputs:
            for partition in range(PARTITIONS):
                self._gate.produce(topic, b"aborted", partition=partition)
        self._gate.flush()
        if "label_time" in stream.columns:
            events = stream.filter(~pl.col("is_offline"))
            send(broker, self.events, events.drop("label", "label_time", "is_offline"), events["event_time"])
            labels = stream.sort("label_time")
            send(broker, self._inputs[1], labels.select("id", "label"), labels["label_time"])
        else:
            send(broker, self.events, stream.drop("is_offline"), None)

    def release(self) -> None:
        self._gate.abort_transaction()

    def predicted(self) -> pl.DataFrame:
        """The id and the prediction of each answer."""
        lines = b"\n".join(record.value() for record in self._broker.read(self.predictions))
        return pl.read_ndjson(io.BytesIO(lines), schema={"id": pl.Int64, "prediction": pl.Float64})

    def delete(self) -> None:
        names = self._broker.admin.list_topics(timeout=10).topics
        ours = [name for name in names if name.startswith((*self._inputs, self.predictions))]
        for deleted in self._broker.admin.delete_topics(ours).values():
            deleted.result(60)


def metric(port: int, name: str) -> float:
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def cpu_seconds(learners: list[Process]) -> np.ndarray:
    return np.array([sum(psutil.Process(learner.popen.pid).cpu_times()[:4]) for learner in learners])


def wait_for_partitions(learners: list[Process], model: Path) -> None:
    def working() -> int:
        return sum(bool(note["partitions"]) for note in status_of(VersionStore(model)).get("learners", ()))

    learners[0].wait_for(lambda: working() == len(learners), "each learner to have partitions")


def measure(broker: Broker, first: Path, stream: pl.DataFrame, learners: int, flags: list[str]) -> Result:
    """Run the learners on the stream. Without --distributed, each gets a copy of the model and a part of the events."""
    shares = "--distributed" in flags
    parts = [stream] if shares else [stream.gather_every(learners, offset) for offset in range(learners)]
    events = int((~stream["is_offline"]).sum())
    to_settle = events + len(parts) * (len(stream) - events)  # each copy of the model awaits all the offline rows
    topics = [Topics(broker, part) for part in parts]
    ports = [free_port() for _ in range(learners)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        models = [shutil.copytree(first, folder / str(number)) for number in range(len(parts))]
        running = []
        for number, port in enumerate(ports):
            its = number % len(parts)
            command = *DEEPGBM, "run", models[its], *topics[its].flags, *flags, "--metrics-port", port
            running.append(stack.enter_context(Process(*command, "--stall-seconds", 600)))
        for learner in running:
            learner.wait_for_log("learning from")
        if shares:
            wait_for_partitions(running, models[0])
        before = cpu_seconds(running)
        began = time.monotonic()
        for each in topics:
            each.release()

        def progresses() -> list:
            time.sleep(0.5)
            assert all(learner.running for learner in running), [learner.log[-2000:] for learner in running]
            return [latest_progress(VersionStore(model)) for model in models]

        def is_done() -> bool:
            return sum(sum(progress.outcomes.values()) + progress.pending for progress in progresses()) >= to_settle

        wait_until(is_done, "the learning", 3600)
        spent = 1e6 * (cpu_seconds(running) - before) / events
        seconds = time.monotonic() - began
        unsampled = sum(progress.unsampled for progress in progresses())
        serial = None
        if shares and learners > 1:
            trains = np.array([bool(metric(port, "deepgbm_reducer")) for port in ports])
            by_all = np.array([metric(port, "deepgbm_examples_cpu_seconds_total") for port in ports])[~trains].mean()
            serial = spent[trains].sum() - spent[~trains].mean() + 1e6 * by_all / events
    scored = stream.join(pl.concat([each.predicted() for each in topics]).unique("id"), on="id")
    assert len(scored) == events
    for each in topics:
        each.delete()
    loss = mean_loss(loss_for("binary"), scored.select("prediction").to_numpy(), scored["label"].cast(float).to_numpy())
    return Result(spent.sum(), serial, loss, 1 - unsampled / len(stream), seconds)


def prepare(source: str, events: int, delay_days: float | None, model: Path) -> pl.DataFrame:
    """Bootstrap `model` on what was known at the start of the stream, and return the stream.

    That begins with the offline rows whose labels are still to come.
    """
    if source == "payments":
        offline_rows = _OFFLINE_DAYS * DAILY
        table = payments(_OFFLINE_DAYS + -(-events // DAILY))
    else:
        table = pl.read_parquet(source)
        table = table.with_columns(id=pl.int_range(len(table)))
        offline_rows = len(table) // 5
    if delay_days == 0:
        table = table.drop("event_time", "label_time", strict=False)
    elif delay_days:
        table = table.with_columns(label_time=pl.col("event_time") + timedelta(days=delay_days))
    offline = table[:offline_rows]
    times = {}
    if "label_time" in table.columns:
        times = {"time": "event_time", "label_time": "label_time"}
        known = pl.col("label_time") < table["event_time"][offline_rows]
        offline = offline.with_columns(pl.when(known).then(pl.col("label", "label_time")))
    if not model.exists():
        bootstrap(offline, label="label", id="id", out=model, **times)
    awaited = table[:offline_rows].filter(offline["label"].is_null())
    return pl.concat([awaited.with_columns(is_offline=True), table[offline_rows:].with_columns(is_offline=False)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="`payments`, or a Parquet table")
    parser.add_argument("--events", type=int, default=5_000_000, help="of the payments")
    parser.add_argument(
        "--delay-days", type=float, help="after which a table's labels come; 0 sends each with its event"
    )
    parser.add_argument("--learners", type=int, nargs="+", default=[1, 4], choices=range(1, PARTITIONS + 1))
    options = parser.parse_args()
    runs = {"One, without the flag": (1, [])}
    runs |= {f"{count} with --distributed": (count, ["--distributed"]) for count in options.learners}
    runs |= {f"{count} that share nothing": (count, []) for count in options.learners if count > 1}
    results = {}
    with LocalKafka() as kafka, tempfile.TemporaryDirectory() as folder:
        first = Path(folder, "first")
        stream = prepare(options.source, options.events, options.delay_days, first)
        for name, (count, flags) in runs.items():
            results[name] = measure(Broker(kafka.address), first, stream, count, flags)
            print(name, results[name], file=sys.stderr)
    one = next(iter(results.values()))
    rows = [
        [
            name,
            f"{result.cpu:.1f}",
            f"{result.cpu / one.cpu:.2f}",
            f"{one.cpu / result.serial:.1f}" if result.serial else "",
            f"{result.loss:.5f}",
            f"{result.loss / one.loss:.3f}",
            f"{result.sampled:.0%}",
        ]
        for name, result in results.items()
    ]
    print_markdown(["Learners", "CPU µs an event", "Over one's", "Ceiling", "Log loss", "Over one's", "Sampled"], rows)


if __name__ == "__main__":
    main()
