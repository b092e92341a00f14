"""How soon a label shows in a scorer's predictions, and how many bytes the scorer reads for that.

python -m benchmarks.freshness flights.parquet

The table gets a column `probe` of random categories. While it streams, a labelled event with a probe of its own is
slipped in now and then. Unlabelled twins of it are sent every 50 ms, each between two events whose probe is never
labelled. The label has arrived with the first twin that is predicted otherwise than both of them.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import psutil

from deepgbm.bootstrap import bootstrap
from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, Broker, Process
from scripts.local_kafka import LocalKafka

from .load import play
from .tables import print_markdown

_TRIAL_EVERY = 0.53
_TWIN_EVERY = 0.05
_TWINS = 60
_EVENTS_PER_RELOAD = 5000  # how often `run --no-publish` writes a version


def planned(stream: pl.DataFrame, rate: float) -> list[tuple[float, int | None, bytes]]:
    """When each event is due, the trial that it is a twin of, and its value."""
    encode = msgspec.json.encode
    example = stream.drop("label").row(0, named=True)
    plan: list[tuple[float, int | None, bytes]] = [
        (n / rate, None, encode(event)) for n, event in enumerate(stream.iter_rows(named=True))
    ]
    control = encode(example | {"probe": "never labelled"})
    for trial in range(int((len(stream) / rate - _TWINS * _TWIN_EVERY) / _TRIAL_EVERY) - 1):
        twin = example | {"probe": f"trial {trial}"}
        start = (trial + 1) * _TRIAL_EVERY
        plan.append((start, None, encode(twin | {"label": 1})))
        for due in (start + _TWIN_EVERY * np.arange(-3.5, _TWINS)).tolist():
            plan += [(due, None, control), (due, trial, encode(twin)), (due, None, control)]
    return sorted(plan, key=lambda step: step[0])


def delays(trials: list[int | None], arrived: np.ndarray, predictions: list[float]) -> np.ndarray:
    """Infinite for a label that did not show in any twin."""
    found = {trial: np.inf for trial in trials if trial is not None}
    for place, trial in enumerate(trials):
        if trial is not None:
            before, twin, after = predictions[place - 1 : place + 2]
            if abs(before - after) < 1e-6 and abs(twin - before) > 1e-4:
                found[trial] = min(found[trial], arrived[place] - (trial + 1) * _TRIAL_EVERY)
    if min(found.values()) < 0:
        raise ValueError("a twin differed before its label was sent; use a table of eight columns or more")
    return np.array(list(found.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a 0/1 column `label`")
    parser.add_argument("--rate", type=float, default=2000, help="events a second")
    options = parser.parse_args()
    table = pl.read_parquet(options.table)
    table = table.with_columns(probe=pl.Series(np.random.default_rng(0).integers(200, size=len(table))).cast(str))
    offline = table[: len(table) // 5]
    stream = table[len(table) // 5 :]
    with LocalKafka() as kafka, tempfile.TemporaryDirectory() as model:
        bootstrap(offline, label="label", out=model)
        broker = Broker(kafka.address)
        store = VersionStore(model)
        events = broker.topic()
        predictions = broker.topic()
        plan = planned(stream, options.rate)
        flags = model, "--broker", broker.address, "--events", events, "--predictions", predictions
        with Process(*DEEPGBM, "run", *flags, "--no-publish"), Process(*DEEPGBM, "score", *flags) as scorer:
            scorer.wait_for_log("scoring partitions")
            scorer.wait_for_log("deltas")
            counters = psutil.Process(scorer.popen.pid).io_counters
            before = counters().read_chars  # of files only: the client does not read its sockets as files
            arrived, answers = play(broker, [(due, events, value) for due, _, value in plan], predictions, len(plan))
            read = counters().read_chars - before
        whole = sum(array.nbytes for array in store.latest().arrays.values())
    seconds = delays([step[1] for step in plan], arrived, [msgspec.json.decode(a)["prediction"] for a in answers])
    figures = [f"{np.quantile(seconds, share, method='higher'):.2f}" for share in (0.5, 0.99, 1)]
    print(
        "Later than 2 s:", {int(n): round(float(seconds[n]), 2) for n in np.flatnonzero(seconds > 2)}, file=sys.stderr
    )
    reloads = len(stream) / _EVENTS_PER_RELOAD, float(arrived[-1])
    shares = [f"{read / (count * whole):.3f}" for count in reloads]
    print_markdown(
        ["Labels", "p50 s", "p99 s", "Most s", "KB/s read", "Over a version each 5,000 events", "Over one a second"],
        [[str(len(seconds)), *figures, f"{read / arrived[-1] / 1024:.0f}", *shares]],
    )


if __name__ == "__main__":
    main()
