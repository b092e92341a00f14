"""The CPU for an event in each format, from Kafka to Kafka. Predictions are JSON.

python -m benchmarks.formats flights.parquet
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import polars as pl

from scripts.harness import Broker
from scripts.local_kafka import LocalKafka
from scripts.local_registry import LocalRegistry
from scripts.serializers import schema_of, serializer

from .speed import Bench
from .tables import print_markdown

_TRACED = "JSON with a record key and a trace header"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a 0/1 column `label`")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    table = pl.read_parquet(options.table).with_columns(pl.selectors.temporal().cast(pl.String))
    with LocalKafka() as kafka, LocalRegistry() as registry, tempfile.TemporaryDirectory() as directory:
        bench = Bench(Broker(kafka.address), table, Path(directory))
        cases: dict[str, tuple[list[bytes], tuple[str, ...]]] = {"JSON": (bench.values, ())}
        for kind in ("avro", "protobuf"):
            write = serializer(kind, registry.url, kind, schema_of(kind, table))
            cases[kind] = (
                list(map(write, table[len(table) // 5 :].iter_rows(named=True))),
                ("--schema-registry", registry.url),
            )
        enveloped = [b'{"type": "view", "data": %s}' % value for value in bench.values]
        cases["JSON with `--root` and `--where`"] = enveloped, ("--root", "data", "--where", "type = 'view'")
        extra = b', "trace_id": "%032x", "client": {"version": "4.2", "screen": [390, 844], "beta": false}}'
        more = [value[:-1] + extra % number for number, value in enumerate(bench.values)]
        cases["JSON with a trace id and a nested object"] = more, ()
        cases[_TRACED] = bench.values, ()
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in cases}
        for _ in range(options.rounds):
            for name, (bench.values, flags) in cases.items():
                runs[name].append(bench.throughput("deepgbm", len(bench.values), *flags, traced=name == _TRACED))
    cpu = {name: statistics.median(run["CPU µs/event"] for run in rounds) for name, rounds in runs.items()}
    rows = (
        [name, f"{cpu[name]:.1f}", f"{cpu[name] / cpu['JSON']:.2f}", f"{runs[name][0]['loss']:.4f}"] for name in cpu
    )
    print_markdown(["format", "CPU µs/event", "over JSON's", "log loss"], rows)


if __name__ == "__main__":
    main()
