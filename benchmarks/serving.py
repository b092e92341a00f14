"""The delay of `deepgbm serve` for single events, beside the same server with no model.

python -m benchmarks.serving flights.parquet

One caller asks again as soon as it has its answer. The two servers take turns, so that both meet the same machine.
"""

import argparse
import http.client
import itertools
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import psutil

from deepgbm.bootstrap import bootstrap
from scripts.harness import DEEPGBM, Broker, Process, get
from scripts.local_kafka import LocalKafka, free_port

from .tables import print_markdown

_TURN_SECONDS = 2.0
# The product's own command, with a handler that only parses the event.
NO_MODEL = """
import msgspec
from deepgbm.cli.main import main
from deepgbm.online.records.answers import Reply
from deepgbm.stream.http.handler import Handler, Replies

async def answer(self, values, explain, in_list):
    return Replies([Reply(msgspec.json.decode(value).get("id"), 0.5, 1) for value in values], None, 1)

Handler.answer = answer
main()
"""


def ask(port: int, events: Iterator[bytes], route: str = "/predict", seconds: float = _TURN_SECONDS) -> list[float]:
    """The delays of one turn, in milliseconds."""
    delays = []
    end = time.perf_counter() + seconds
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while (started := time.perf_counter()) < end:
            connection.request("POST", route, next(events), {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
            if answer and response.status != 200:
                raise RuntimeError(answer)
            delays.append(1000 * (time.perf_counter() - started))
    return delays


def measure(
    state: str, servers: dict[str, tuple[Process, int]], values: Sequence[bytes], turns: int
) -> list[list[str]]:
    delays = {name: [] for name in servers}
    cpu = dict.fromkeys(servers, 0.0)
    events = itertools.cycle(values)
    for _, (name, (process, port)) in itertools.product(range(turns), servers.items()):
        before = sum(psutil.Process(process.popen.pid).cpu_times()[:2])
        delays[name] += ask(port, events)
        cpu[name] += sum(psutil.Process(process.popen.pid).cpu_times()[:2]) - before
    floor = np.percentile(delays["no model"], 99)
    rows = []
    for name, milliseconds in delays.items():
        p50, p99 = np.percentile(milliseconds, [50, 99])
        rows.append(
            [state, name, f"{p50:.2f}", f"{p99:.2f}", f"{p99 / floor:.2f}", f"{len(milliseconds) / cpu[name]:,.0f}"]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a column `label`")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--rate", type=int, default=500, help="labelled events a second that the learner gets")
    options = parser.parse_args()
    table = pl.read_parquet(options.table)
    offline = table[: len(table) // 5]
    stream = table[len(table) // 5 :]
    values = [msgspec.json.encode(row) for row in stream[:50_000].drop("label").iter_rows(named=True)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bootstrap(offline, label="label", out=folder / "still")
        model = shutil.copytree(folder / "still", folder / "model")
        stream.write_parquet(folder / "stream.parquet")

        def start(*command: object) -> tuple[Process, int]:
            port = free_port()
            process = stack.enter_context(Process(*command, "--port", port))
            process.wait_for_log("serving version")
            return process, port

        servers = {
            "no model": start(sys.executable, "-c", NO_MODEL, "serve", folder / "still"),
            "deepgbm serve": start(*DEEPGBM, "serve", model),
        }
        rows = measure("at rest", servers, values, options.turns)
        broker = Broker(stack.enter_context(LocalKafka()).address)
        topic = broker.topic()
        common = ("--broker", broker.address)
        outbox = "--events", broker.topic(), "--outbox-dir", folder / "outbox"
        publishing = servers | {"deepgbm serve": start(*DEEPGBM, "serve", model, *common, *outbox)}
        rows += measure("at rest, with --events", publishing, values, options.turns)
        stack.enter_context(Process(*DEEPGBM, "run", model, *common, "--events", topic, "--no-publish"))
        stack.enter_context(
            Process(*DEEPGBM, "feed", folder / "stream.parquet", *common, "--topic", topic, "--rate", options.rate)
        )
        server, port = servers["deepgbm serve"]
        server.wait_for(lambda: "deepgbm_live 1" in get(port, "/metrics")[1], "the learner's deltas")
        rows += measure("being updated", servers, values, options.turns)
    print_markdown(["the model is", "server", "p50 ms", "p99 ms", "over no model's", "requests a CPU second"], rows)


if __name__ == "__main__":
    main()
