"""The CPU that a learner takes for a related record, from Kafka into its tables, in each format.

python -m benchmarks.related_topics [--records 1000000] [--users 100000] [--rounds 3]

The data is simulated. Each run is a backlog of views, with an event after every hundred. The CPU of a run with the
same events and no views is taken off. Beside it is a bare consumer that only parses each JSON record.
"""

import argparse
import json
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from deepgbm.bootstrap import bootstrap
from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, Broker, Process
from scripts.local_kafka import LocalKafka
from scripts.local_registry import LocalRegistry
from scripts.serializers import schema_of, serializer

from .speed import Running
from .tables import print_markdown

_START = 1_700_000_000
_TABLE_VIEWS = 200_000
_VIEWS_PER_EVENT = 100
_VIEWS_PER_SECOND = 100
_PARTITIONS = 4


def simulated_views(count: int, users: int) -> pl.DataFrame:
    random = np.random.default_rng(0)
    user = random.integers(users, size=count)
    return pl.DataFrame(
        {
            "at": _START + np.arange(count) // _VIEWS_PER_SECOND,
            "user": user,
            "item": random.integers(1000, size=count),
            "action": random.choice(["view", "cart", "share"], count),
            "seconds": random.exponential(30, count).round(1),
        }
    )


def events_after(views: pl.DataFrame, step: int) -> pl.DataFrame:
    """An event a second after every `step`th view, whose label that view decides."""
    label = (pl.col("seconds") > 30) ^ (pl.col("action") == "cart")
    return views.gather_every(step).select(pl.col("at") + 1, "user", "item", label=label.cast(int))


def debezium(row: dict[str, Any]) -> bytes:
    source = {"connector": "postgresql", "db": "shop", "table": "views", "lsn": row["at"]}
    return json.dumps({"before": None, "after": row, "source": source, "op": "c", "ts_ms": 1000 * row["at"]}).encode()


def send(broker: Broker, topic: str, values: Sequence[bytes], seconds: Sequence[int], partitions: int) -> None:
    producer = broker.producer(**{"linger.ms": 100})
    for number, (value, at) in enumerate(zip(values, seconds, strict=True)):
        producer.produce(topic, value, partition=number % partitions, timestamp=1000 * at)
    producer.flush(300)


def cpu_seconds(broker: Broker, folder: Path, views: str, events: pl.DataFrame, *flags: str) -> float:
    """Of a learner, from its answer to a first event until it has answered the others."""
    model = shutil.copytree(folder / "snapshot", Path(tempfile.mkdtemp(dir=folder), "model"))
    topic = broker.topic()
    predictions = broker.topic()
    values = [json.dumps(row).encode() for row in events.drop("label").iter_rows(named=True)]
    send(broker, topic, values[:1], events["at"][:1].to_list(), 1)
    topics = "--events", topic, "--predictions", predictions, "--related", f"views={views}"
    with Process(*DEEPGBM, "run", model, "--broker", broker.address, *topics, "--lateness", 1, *flags) as learner:
        learner.wait_for(lambda: sum(broker.ends(predictions)), "its first prediction")
        learner.signal(signal.SIGSTOP)
        send(broker, topic, values[1:], events["at"][1:].to_list(), 1)
        running = Running(learner, topic, predictions)
        before = running.cpu_seconds()
        learner.signal(signal.SIGCONT)
        learner.wait_for(lambda: sum(broker.ends(predictions)) >= len(values), "the end", 3600)
        return running.cpu_seconds() - before


def bare_consumer_seconds(broker: Broker, topic: str) -> float:
    before = time.process_time()
    for record in broker.read(topic):
        json.loads(record.value())
    return time.process_time() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--users", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", default=["JSON", "Debezium", "avro", "protobuf"])
    options = parser.parse_args()
    views = simulated_views(_TABLE_VIEWS + options.records, options.users)
    table = views[:_TABLE_VIEWS]
    streamed = views[_TABLE_VIEWS:]
    events = events_after(streamed, _VIEWS_PER_EVENT)
    with LocalKafka() as kafka, LocalRegistry() as registry, tempfile.TemporaryDirectory() as directory:
        broker = Broker(kafka.address)
        folder = Path(directory)
        settings = {"time": "at", "categorical": ["user", "item"], "memory": False, "related": {"views": table}}
        bootstrap(events_after(table, 20), label="label", out=folder / "snapshot", **settings)
        [source] = VersionStore(folder / "snapshot").header(1).origin.schema.related
        print(f"{len(source.features)} features in {len(source.aggregates)} tables")
        writers: dict[str, Callable[[Any], bytes]] = {
            "JSON": lambda row: json.dumps(row).encode(),
            "Debezium": debezium,
        }
        writers |= {kind: serializer(kind, registry.url, kind, schema_of(kind, views)) for kind in ("avro", "protobuf")}
        without_views = cpu_seconds(broker, folder, broker.topic(_PARTITIONS), events)
        rows = []
        for name in options.formats:
            topic = broker.topic(_PARTITIONS)
            values = list(map(writers[name], streamed.iter_rows(named=True)))
            send(broker, topic, values, streamed["at"].to_list(), _PARTITIONS)
            flags = () if name in ("JSON", "Debezium") else ("--schema-registry", registry.url)
            runs = [cpu_seconds(broker, folder, topic, events, *flags) for _ in range(options.rounds)]
            rows.append([name, f"{(statistics.median(runs) - without_views) / len(streamed) * 1e6:.2f}"])
            if name == "JSON":
                bare = bare_consumer_seconds(broker, topic) / len(streamed)
                rows.append(["confluent-kafka and `json.loads` alone", f"{bare * 1e6:.2f}"])
    print_markdown(["", "CPU µs/record"], rows)


if __name__ == "__main__":
    main()
