"""Sends events through Apache Kafka to three learners with --distributed while faults hit them, and checks the result.

python -m benchmarks.distributed_chaos [--events 1000000] [--faults 21] [--prompt-labels] [--at-least-once]

The model has entities, and events wait for their labels unless --prompt-labels is given.
"""

import argparse
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from scripts.harness import Process, wait_until
from scripts.local_kafka import LocalKafka

from . import siege
from .checker import Verdict, versions

FAULTS = (
    "kill_trainer",
    "kill_other",
    "freeze_trainer",
    "freeze_other",
    "replace_one",
    "add_one",
    "kill_in_transaction",
)
_LEARNERS = 3
_FROZEN_SECONDS = 14  # beyond the group's session


class DistributedChaos(siege.Siege):
    def __init__(self, address: str, directory: Path, stack: ExitStack, options: argparse.Namespace) -> None:
        super().__init__(address, directory, stack, options)
        self._flags += "--distributed", "--lease-seconds", 5
        if options.prompt_labels:
            events = itertools.islice(siege.simulated(random.Random(options.seed + 1)), options.events)
            self._late = None
            self._records = ((False, json.dumps(event | {"label": y}).encode()) for event, y in events)
        self._begin(time="at", entity=["user"])
        self._learners = [self._learner, *(self._start() for _ in range(_LEARNERS - 1))]

    def _revive(self) -> None:
        for place, self._learner in enumerate(self._learners):  # noqa: B020
            super()._revive()
            self._learners[place] = self._learner

    def _send(self, count: int | None) -> bool:
        """With prompt labels an event is one record, and not two."""
        return super()._send(count and (count if self._late else count // 2 + 1))

    def _one(self, trains: bool) -> Process:
        def found() -> list[Process]:
            self._revive()
            return [learner for learner in self._learners if ("is the trainer" in learner.log) == trains]

        return self._random.choice(wait_until(found, "a trainer"))

    def kill_trainer(self) -> None:
        self._one(True).kill()

    def kill_other(self) -> None:
        self._one(False).kill()

    def freeze_trainer(self) -> None:
        self._freeze(self._one(True))

    def freeze_other(self) -> None:
        self._freeze(self._one(False))

    def _freeze(self, learner: Process) -> None:
        self._send(2000)
        time.sleep(self._random.uniform(0, 0.1))
        learner.signal(signal.SIGSTOP)
        time.sleep(_FROZEN_SECONDS)
        learner.signal(signal.SIGCONT)
        time.sleep(2)  # in which a trainer finds that it has been replaced

    def replace_one(self) -> None:
        self._stop(self._random.choice(self._learners))

    def add_one(self) -> None:
        """Two rebalances, with events on their way."""
        extra = self._start()
        extra.wait_for(lambda: "learning partitions" in extra.log, "its partitions")
        self._send(2000)
        self._stop(extra)

    def kill_in_transaction(self) -> None:
        trap = self._directory / ("write" if self._options.at_least_once else "transaction")
        trap.touch()

        def sprung() -> bool:
            if not self._send(20):
                self._producer.produce(self._events, b"not JSON")
            return not trap.exists()

        wait_until(sprung, "the fault to strike")

    def _end(self) -> None:
        """Labels that have been read may still be on their way to their joins."""
        labels = sum(self._broker.ends(self._labels))

        def are_joined() -> bool:
            self._revive()
            return sum(versions(self._model)[-1]["label_outcomes"].values()) >= labels

        wait_until(are_joined, "the last labels")
        for learner in self._learners:
            self._stop(learner)

    def _stop(self, learner: Process) -> None:
        if learner.stop():
            raise ChildProcessError(learner.log)


def distributed_chaos(kafka: LocalKafka, *arguments: str) -> tuple[Verdict, bool]:
    """The verdict, and whether every promise was kept."""
    options = parser().parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        verdict = DistributedChaos(kafka.address, Path(directory), stack, options).run()
    return verdict, verdict.holds(exactly_once=not options.at_least_once)


def parser() -> argparse.ArgumentParser:
    arguments = siege.parser(__doc__, FAULTS, 21)
    arguments.add_argument("--prompt-labels", action="store_true")
    return arguments


if __name__ == "__main__":
    parser().parse_args()
    with LocalKafka() as local:
        result, kept = distributed_chaos(local, *sys.argv[1:])
    print(result, "\nPASSED" if kept else "\nFAILED")
    sys.exit(not kept)
