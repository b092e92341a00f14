"""Plays a simulated shop against `deepgbm serve`: it asks POST /choose, shows the answer, and reports clicks late.

python -m examples.callers shop --log log.parquet
python -m examples.callers shop --port 8080 --broker HOST:PORT --labels clicks --chart gain.svg
"""

import argparse
import heapq
import http.client
import json
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl

from deepgbm.model.arrays import Array
from deepgbm.online.evaluation.charts import drawing
from deepgbm.stream import Producer

from .worlds import SIMULATED, World

DELAYS = 1.0, 3.0  # seconds, from an answer to its click


def call(world: World, port: int, labels: Producer, rate: float, count: int | None = None) -> Array:
    """Returns the indices that were chosen for each request."""
    random = np.random.default_rng(world.seed)
    choices = []
    clicks = []  # not reported yet: a heap of (when it is due, id)
    started = time.monotonic()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
        for place, request in enumerate(world.requests[world.logged :][:count]):
            time.sleep(max(0.0, started + place / rate - time.monotonic()))
            number = world.logged + place
            server.request("POST", "/choose", json.dumps(request | {"id": number}))
            chosen = json.load(server.getresponse())["chosen"]
            choices.append([candidate["index"] for candidate in chosen])
            for candidate, row in zip(chosen, world.shown(number, np.array(choices[-1:])), strict=True):
                if row["label"]:
                    heapq.heappush(clicks, (time.monotonic() + random.uniform(*DELAYS), candidate["id"]))
            while clicks and clicks[0][0] <= time.monotonic():
                _, clicked_id = heapq.heappop(clicks)
                labels.send({"id": clicked_id, "label": 1}, key=clicked_id)
    for _, clicked_id in clicks:
        labels.send({"id": clicked_id, "label": 1}, key=clicked_id)
    return np.array(choices)


def chart(world: World, choices: Array) -> str:
    gains = {"chosen": world.gains(choices), "best possible": world.gains(world.best[: len(choices)])}
    gains["the old rule, on average"] = np.full(len(choices), world.old_gain)
    ends = np.linspace(0, len(choices), 21).astype(int)
    lines = {}
    for name, by_request in gains.items():
        spans = np.split(by_request, ends[1:-1])
        lines[name] = ends[1:], np.array([span.mean() for span in spans])
    return drawing(lines, "request", "expected gain for each request", (8, 3.4), legend=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("world", choices=SIMULATED)
    parser.add_argument("--log", type=Path, help="only write what the old rule showed to this Parquet file")
    parser.add_argument("--port", type=int)
    parser.add_argument("--broker")
    parser.add_argument("--labels", help="the topic for clicks")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--rate", type=float, default=100, help="requests a second")
    parser.add_argument("--requests", type=int, help="by default all")
    options = parser.parse_args()
    world = SIMULATED[options.world](0)
    if options.log:
        return pl.DataFrame(world.log).write_parquet(options.log)
    with Producer(options.broker, options.labels) as labels:
        choices = call(world, options.port, labels, options.rate, options.requests)
    options.chart.write_text(chart(world, choices), "utf-8")
    gain = world.gains(choices).mean()
    best = world.gains(world.best[: len(choices)]).mean()
    print(
        f"A request gained {gain:.3f}. The old rule gained {world.old_gain:.3f}, and the best possible is {best:.3f}."
    )
    print(f"The chart is in {options.chart}")


if __name__ == "__main__":
    main()
