"""The chaos run on three brokers, with scorers, keys, and the model on an object store that misbehaves.

python -m benchmarks.cluster_chaos [--events 1000000] [--faults 21] [--seed 0] [--at-least-once] [--broken]

It needs SeaweedFS's `weed`, and about 6 GB of memory.
"""

import argparse
import os
import random
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from scripts.flaky_s3 import Fault, FlakyS3
from scripts.harness import DEEPGBM, Process, wait_until
from scripts.local_kafka import LocalKafka, local_cluster
from scripts.local_s3 import BUCKET, local_s3

from .checker import Verdict
from .siege import PARTITIONS, Siege, parser

FAULTS = "kill_leader", "kill_coordinator", "restart_in_turn", "too_few_in_sync", "lose_store", "kill", "kill_scorer"
_STORE_FAULTS: dict[Fault, int] = {None: 88, "fail": 4, "lose": 4, "conflict": 3, "delay": 1}  # in 100 requests
_OUTAGE_SECONDS = 12


class ClusterChaos(Siege):
    def __init__(
        self, brokers: dict[int, LocalKafka], directory: Path, stack: ExitStack, options: argparse.Namespace
    ) -> None:
        super().__init__(",".join(broker.address for broker in brokers.values()), directory, stack, options)
        self._brokers = brokers
        self._model = f"s3://{BUCKET}/{uuid.uuid4().hex}"
        self._store = stack.enter_context(FlakyS3(os.environ["AWS_ENDPOINT_URL"]))
        draws = random.Random(options.seed)
        self._store.fault = lambda *_: draws.choices(list(_STORE_FAULTS), list(_STORE_FAULTS.values()))[0]
        self._variables["AWS_ENDPOINT_URL"] = self._store.endpoint
        self._flags += "--delta-seconds", 1
        self._scores = self._broker.topic(PARTITIONS)
        self._begin(time="at", entity=["user"])
        self._scorers = [self._start_scorer() for _ in range(2)]

    def _start_scorer(self) -> Process:
        command = *DEEPGBM, "score", self._model, "--events", self._events, "--predictions", self._scores
        return self._stack.enter_context(Process(*command, env=self._variables))

    def _revive(self) -> None:
        super()._revive()
        for place, scorer in enumerate(self._scorers):
            if not scorer.running:
                if "Traceback" in scorer.log:
                    raise ChildProcessError(scorer.log)
                if scorer.popen.returncode > 0:
                    print("  a scorer had stopped:", scorer.log.splitlines()[-1], file=sys.stderr)
                self._scorers[place] = self._start_scorer()

    def _caught_up(self, ends: dict[str, list[int]] | None = None) -> bool:
        last = self._broker.ends(self._events)
        return super()._caught_up(ends) and self._broker.committed(f"{self._group}-scorer", self._events) == last

    def _end(self) -> None:
        super()._end()
        for scorer in self._scorers:
            scorer.stop()

    def _trickle(self, seconds: float) -> None:
        for _ in range(int(10 * seconds)):
            self._send(20)
            time.sleep(0.1)

    def _bring_back(self, *numbers: int) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(LocalKafka.start, (self._brokers[number] for number in numbers)))
        for topic in (self._events, self._labels, self._predictions, self._scores, "__consumer_offsets"):
            wait_until(lambda t=topic: {len(p.isrs) for p in self._broker.replicas(t)} == {3}, "the replicas", 300)

    def _kill_leader_of(self, topic: str) -> None:
        leaders = wait_until(lambda: [p.leader for p in self._broker.replicas(topic) if p.leader > 0], "a leader")
        number = self._random.choice(leaders)
        self._brokers[number].kill()
        self._trickle(_OUTAGE_SECONDS)
        self._bring_back(number)

    def kill_leader(self) -> None:
        self._kill_leader_of(self._random.choice([self._events, self._labels, self._predictions]))

    def kill_coordinator(self) -> None:
        """Each of these topics has one partition, whose leader is the coordinator."""
        topics = ["__consumer_offsets", *([] if self._options.at_least_once else ["__transaction_state"])]
        self._kill_leader_of(self._random.choice(topics))

    def restart_in_turn(self) -> None:
        for number, broker in self._brokers.items():
            self._send(2000)
            broker.stop()
            self._send(2000)
            self._bring_back(number)

    def too_few_in_sync(self) -> None:
        first, second = self._random.sample(list(self._brokers), 2)
        self._brokers[first].stop()
        self._send(2000)
        self._brokers[second].kill()
        self._trickle(_OUTAGE_SECONDS)
        self._bring_back(first, second)

    def lose_store(self) -> None:
        """It refuses everything, or does what it is asked and loses every reply."""
        usual = self._store.fault
        fault = self._random.choice(["fail", "lose"])
        self._store.fault = lambda method, _: "fail" if fault == "fail" else "lose" if method == "PUT" else None
        self._trickle(_OUTAGE_SECONDS)
        self._store.fault = usual

    def kill_scorer(self) -> None:
        self._random.choice(self._scorers).kill()


def cluster_chaos(brokers: dict[int, LocalKafka], *arguments: str) -> tuple[Verdict, bool]:
    """The verdict, and whether every promise was kept. boto3's variables must point at `local_s3`."""
    options = parser(__doc__, FAULTS, 21).parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        verdict = ClusterChaos(brokers, Path(directory), stack, options).run()
    return verdict, verdict.holds(exactly_once=not options.at_least_once)


if __name__ == "__main__":
    parser(__doc__, FAULTS, 21).parse_args()
    with local_s3() as variables, local_cluster() as cluster:
        os.environ |= variables
        result, kept = cluster_chaos(cluster, *sys.argv[1:])
    print(result, "\nPASSED" if kept else "\nFAILED")
    sys.exit(not kept)
