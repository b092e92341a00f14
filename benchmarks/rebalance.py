"""How soon a partition with many waiting events is answered again, after its learner has left or died.

python -m benchmarks.rebalance [--waiting 1000000]

Two learners share two partitions of simulated payments, whose labels never come.
"""

import argparse
import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from deepgbm.learner.monitoring.status import latest_progress
from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, Broker, Process
from scripts.local_kafka import LocalKafka

from .several import prepare, send, wait_for_partitions
from .tables import print_markdown

_PARTITIONS = 2


def measure(broker: Broker, model: Path, waiting: int) -> dict[str, float]:
    """Seconds, by the way in which the learner goes. It is the trainer in the last."""
    stream = prepare("payments", _PARTITIONS * waiting, None, model)
    stream = stream.filter(~stream["is_offline"]).drop("label", "label_time", "is_offline")
    events, labels, predictions = (broker.topic(_PARTITIONS) for _ in range(3))
    flags = "--broker", broker.address, "--events", events, "--labels", labels, "--predictions", predictions
    command = *DEEPGBM, "run", model, *flags, "--distributed", "--label-wait", "1000d"
    send(broker, events, stream, stream["event_time"])
    seconds = {}
    with ExitStack() as stack:
        first = stack.enter_context(Process(*command))
        first.wait_for_log("is the trainer")
        for name, number in (
            ("Stopped", signal.SIGTERM),
            ("Killed", signal.SIGKILL),
            ("Killed trainer", signal.SIGKILL),
        ):
            second = stack.enter_context(Process(*command))
            second.wait_for_log("learning partitions")
            wait_for_partitions([first, second], model)
            first.wait_for(lambda: latest_progress(VersionStore(model)).waiting >= len(stream), "the events", 900)
            leaving, staying = (first, second) if name == "Killed trainer" else (second, first)
            time.sleep(3)
            began = time.monotonic()
            leaving.signal(number)
            leaving.popen.wait()
            before = broker.ends(predictions)
            broker.send(events, [b'{"id": "%s", "amount": 1}' % name.encode()] * _PARTITIONS, _PARTITIONS)
            staying.wait_for(lambda before=before: all(map(int.__gt__, broker.ends(predictions), before)), "answers")
            seconds[name] = time.monotonic() - began
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--waiting", type=int, default=1_000_000, help="events in each partition")
    options = parser.parse_args()
    with LocalKafka() as kafka, tempfile.TemporaryDirectory() as folder:
        seconds = measure(Broker(kafka.address), Path(folder, "model"), options.waiting)
    print_markdown(["The learner", "Seconds"], ([name, f"{taken:.1f}"] for name, taken in seconds.items()))


if __name__ == "__main__":
    main()
