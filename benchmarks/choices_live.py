"""Choosing through Kafka and HTTP: its gain beside that in one process, and what a request costs the server.

python -m benchmarks.choices_live [--seeds 1] [--rate 100]
"""

import argparse
import http.client
import json
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import psutil

from deepgbm.bootstrap import bootstrap
from deepgbm.stream import Producer
from examples.callers import call
from examples.worlds import SIMULATED, World
from scripts.harness import DEEPGBM, Broker, Process
from scripts.local_kafka import LocalKafka, free_port

from .choices import play
from .tables import print_markdown

_LATE = "--label-wait", 4, "--default-label", 0, "--lateness", 0.5


def served(stack: ExitStack, world: World, *flags: object) -> tuple[Path, Process, int]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    port = free_port()
    bootstrap(world.log, out=folder / "model", seed=world.seed, **world.columns)
    flags += "--port", port, "--top", world.top, "--value", world.value or "prediction"
    if "--events" in flags:
        flags += "--outbox-dir", folder / "box"
    server = stack.enter_context(Process(*DEEPGBM, "serve", folder / "model", *flags))
    server.wait_for_log("serving version")
    return folder / "model", server, port


def live_gain(world: World, broker: Broker, rate: float) -> float:
    topics = ("--broker", broker.address, "--events", broker.topic())
    labels = broker.topic()
    with ExitStack() as stack, Producer(broker.address, labels) as clicks:
        model, _, port = served(stack, world, *topics)
        learner = stack.enter_context(
            Process(*DEEPGBM, "run", model, *topics, "--labels", labels, *_LATE, "--no-publish")
        )
        learner.wait_for_log("learning from")
        return float(world.gains(call(world, port, clicks, rate)).mean())


def costs(world: World) -> dict[str, float]:
    """The server's CPU for a request, in microseconds. The kinds of request take turns."""
    requests = world.requests[world.logged :][:500]
    products = [
        product | {"price": product["price"] + n / 100} for n in range(50) for product in requests[n]["candidates"]
    ]
    asked: dict[str, tuple[str, list[Any]]] = {
        "/predict": ("/predict", [world.shown(n, world.best[:1, :1])[0] for n in range(len(requests))]),
        "20 candidates, top 1": ("/choose", [request | {"top": 1} for request in requests]),
        "20 candidates, top 4": ("/choose", requests),
        "1,000 candidates, top 4": ("/choose", [request | {"candidates": products} for request in requests[:50]]),
    }
    spent = dict.fromkeys(asked, 0.0)
    turns = 6
    with ExitStack() as stack:
        _, process, port = served(stack, world)
        server = psutil.Process(process.popen.pid)
        connection = http.client.HTTPConnection("127.0.0.1", port)
        stack.enter_context(closing(connection))
        for name, (route, bodies) in [*asked.items()] * turns:
            before = sum(server.cpu_times()[:2])
            for body in bodies:
                connection.request("POST", route, json.dumps(body).encode())
                answer = connection.getresponse()
                if answer.read() and answer.status != 200:
                    raise RuntimeError(f"{name} got a {answer.status}")
            spent[name] += 1e6 * (sum(server.cpu_times()[:2]) - before) / len(bodies) / turns
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1, help="0 measures only the costs")
    parser.add_argument("--rate", type=float, default=100, help="requests a second")
    options = parser.parse_args()
    spent = costs(SIMULATED["shop"](0))
    rows = []
    lines = [[name, f"{cpu:,.0f}", f"{cpu / spent['/predict']:.2f}"] for name, cpu in spent.items()]
    print_markdown(["Request", "µs of CPU", "over /predict's"], lines)
    with LocalKafka() as kafka:
        for name, world in ((name, make(seed)) for name, make in SIMULATED.items() for seed in range(options.seeds)):
            alone = world.gains(play(world)).mean()
            live = live_gain(world, Broker(kafka.address), options.rate)
            rows.append([name, str(world.seed), f"{alone:.4f}", f"{live:.4f}", f"{live / alone:.3f}"])
    print_markdown(["Gain for each request", "seed", "in one process", "through Kafka and HTTP", "ratio"], rows)


if __name__ == "__main__":
    main()
