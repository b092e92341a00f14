"""Sends events with late labels through Apache Kafka while faults hit the learner, and checks the result.

python -m benchmarks.chaos [--events 1000000] [--faults 56] [--seed 0] [--at-least-once] [--broken]

It needs Linux. The seed fixes the data and the faults' order and pauses; the machine decides what each meets.
"""

import argparse
import heapq
import itertools
import json
import random
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from deepgbm.bootstrap import bootstrap
from scripts.harness import Broker, Process, wait_until
from scripts.local_kafka import LocalKafka

from .checker import Verdict, check, versions

FAULTS = ("kill", "kill_in_write", "kill_in_transaction", "restart_broker", "freeze", "fill_disk", "damage_version")
_PARTITIONS, _LONGEST_DELAY = 4, 3000


def simulated(generator: random.Random) -> Iterator[tuple[dict[str, object], int]]:
    for number in itertools.count():
        user, price = generator.randrange(500), generator.random()
        yield (
            {"id": f"e{number}", "user": f"u{user}", "price": price},
            int(generator.random() < user / 1000 + price / 3),
        )


def traffic(generator: random.Random, count: int) -> Iterator[tuple[bool, bytes]]:
    """Whether each record is a label, and its value. Labels come late, early, twice or never."""
    due: list[tuple[int, bytes]] = []
    for number, (event, label) in enumerate(itertools.islice(simulated(generator), count)):
        for _ in range(generator.choices((0, 1, 2), (2, 96, 2))[0]):
            late = json.dumps({"id": event["id"], "label": label}).encode()
            heapq.heappush(due, (number + generator.randrange(-100, _LONGEST_DELAY), late))
        while due and due[0][0] <= number:
            yield True, heapq.heappop(due)[1]
        yield False, json.dumps(event).encode()
        if generator.random() < 0.001:
            yield False, b'{"id": '
    yield from ((True, late) for _, late in sorted(due))


class Chaos:
    def __init__(self, kafka: LocalKafka, directory: Path, stack: ExitStack, options: argparse.Namespace) -> None:
        self._kafka, self._broker, self._stack, self._options = kafka, Broker(kafka.address), stack, options
        self._directory, self._model = directory, directory / "model"
        self._random = random.Random(options.seed)
        self._events, self._labels, self._predictions = (self._broker.topic(_PARTITIONS) for _ in range(3))
        self._group = f"{self._events}-group"
        table = [event | {"label": label} for event, label in itertools.islice(simulated(self._random), 3000)]
        bootstrap(table, label="label", id="id", out=self._model, distill_steps=50)
        if options.broken:
            (directory / "broken").touch()
        self._records = traffic(random.Random(options.seed + 1), options.events)
        self._producer = self._broker.producer()
        self._learner = self._start()

    def run(self) -> Verdict:
        options, kinds = self._options, self._options.kinds
        faults = [kinds[index % len(kinds)] for index in range(options.faults)]
        self._random.shuffle(faults)
        for number, fault in enumerate(faults, 1):
            self._revive()
            self._send(2 * options.events // (options.faults + 1))
            time.sleep(self._random.uniform(0, 1))
            print(f"fault {number}: {fault}", file=sys.stderr)
            getattr(self, fault)()
        self._send(None)
        self._producer.flush(300)
        wait_until(self._caught_up, "the learner to catch up", 900)
        if self._learner.stop():
            raise ChildProcessError(self._learner.log)
        return check(self._broker, str(self._model), self._events, self._predictions, self._labels)

    def _start(self) -> Process:
        topics = "--events", self._events, "--labels", self._labels, "--predictions", self._predictions
        flags = "--version-every-events", max(1000, self._options.events // 20), "--version-every-seconds", 3
        flags += (
            "--lease-seconds",
            3,
            "--label-wait",
            86_400,
            *(() if self._options.at_least_once else ["--exactly-once"]),
        )
        command = (
            sys.executable,
            "-m",
            "benchmarks.trapped_learner",
            "run",
            self._model,
            "--broker",
            self._kafka.address,
        )
        variables = {"TRAPS": str(self._directory), "DEEPGBM_GROUP": self._group}
        return self._stack.enter_context(Process(*command, *topics, *flags, env=variables))

    def _revive(self) -> None:
        """As a supervisor would."""
        for _ in range(5):
            wait_until(lambda: "learning from" in self._learner.log or not self._learner.running, "the learner")
            if self._learner.running:
                return
            if (log := self._learner.log).count("Traceback"):
                break
            if self._learner.popen.returncode > 0:
                print("  the learner had stopped:", log.splitlines()[-1], file=sys.stderr)
            self._learner = self._start()
        raise ChildProcessError(self._learner.log)

    def _send(self, count: int | None) -> bool:
        records = list(itertools.islice(self._records, count))
        for is_label, value in records:
            topic = self._labels if is_label else self._events
            self._producer.produce(topic, value, partition=self._random.randrange(_PARTITIONS))
        return bool(records)

    def _caught_up(self) -> bool:
        self._revive()
        ends = {topic: self._broker.ends(topic) for topic in (self._events, self._labels)}
        time.sleep(1)
        saved = versions(str(self._model))[-1]["offsets"]
        return all(own and sum(saved[topic].values()) == sum(own) for topic, own in ends.items())

    def _trickle_until(self, logged: Callable[[str], bool] = lambda log: False) -> None:
        """Keep the learner busy until its log is as wanted, or it ends."""

        def happened() -> bool:
            if not self._send(20):
                self._producer.produce(self._events, b"not JSON")
            return not self._learner.running or logged(self._learner.log)

        wait_until(happened, "the fault to strike")

    def kill(self) -> None:
        self._learner.kill()

    def kill_in_write(self) -> None:
        self._trap("write")

    def kill_in_transaction(self) -> None:
        self._trap("write" if self._options.at_least_once else "transaction")

    def _trap(self, name: str) -> None:
        (trap := self._directory / name).touch()
        while trap.exists():
            self._revive()
            self._trickle_until()

    def restart_broker(self) -> None:
        self._kafka.stop()
        self._kafka.start()

    def freeze(self) -> None:
        """The frozen learner wakes after a standby has taken over, and must give up."""
        zombie, self._learner = self._learner, self._start()
        self._learner.wait_for(lambda: "standby" in self._learner.log or not zombie.running, "the standby")
        self._send(2000)
        time.sleep(self._random.uniform(0, 0.1))
        zombie.signal(signal.SIGSTOP)
        self._revive()
        zombie.signal(signal.SIGCONT)
        if not zombie.popen.wait(60):
            raise ChildProcessError(f"a woken learner ended as if all were well:\n{zombie.log}")

    def fill_disk(self) -> None:
        """A limit on the size of its files fails the learner's writes halfway, as a full disk does."""
        pid, unlimited = self._learner.popen.pid, resource.RLIM_INFINITY
        failures = self._learner.log.count("cannot write version")
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (100_000, unlimited))
        self._trickle_until(lambda log: log.count("cannot write version") > failures)
        if self._learner.running:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    def damage_version(self) -> None:
        """The latest version's manifest, or one of the segments that were written for it."""
        self._learner.kill()
        manifest = max(self._model.glob("v*.safetensors"))
        latest = self._random.choice([manifest, *sorted(self._model.glob(f"segments/{manifest.stem}-*"))])
        print(f"  in {latest.name}", file=sys.stderr)
        data = bytearray(latest.read_bytes())
        place = self._random.randrange(len(data))
        data[place] ^= 0xFF
        latest.write_bytes(data[:place] if self._random.random() < 0.5 else data)


def chaos(kafka: LocalKafka, *arguments: str) -> tuple[Verdict, bool]:
    """The verdict, and whether every promise was kept."""
    options = _parser().parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        verdict = Chaos(kafka, Path(directory), stack, options).run()
    return verdict, verdict.holds(exactly_once=not options.at_least_once)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=56)
    parser.add_argument("--kinds", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-least-once", action="store_true", help="run without --exactly-once")
    parser.add_argument("--broken", action="store_true", help="use a learner with a bug, to see the checker fail")
    return parser


if __name__ == "__main__":
    _parser().parse_args()
    with LocalKafka() as local:
        result, kept = chaos(local, *sys.argv[1:])
    print(result, "\nPASSED" if kept else "\nFAILED")
    sys.exit(not kept)
