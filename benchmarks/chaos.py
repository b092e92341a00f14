"""Sends events, late labels and related records through Kafka while faults hit the learner, and checks it all.

python -m benchmarks.chaos [--events 1000000] [--faults 56] [--seed 0] [--at-least-once] [--broken]

It needs Linux. The seed fixes the data and the faults' order and pauses; the machine decides what each meets.
"""

import argparse
import resource
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from scripts.local_kafka import LocalKafka

from .checker import Verdict
from .related_traffic import RelatedTraffic
from .siege import PARTITIONS, Siege, parser

FAULTS = ("kill", "kill_in_write", "kill_in_transaction", "restart_broker", "freeze", "fill_disk", "damage_version")


class Chaos(Siege):
    def __init__(self, kafka: LocalKafka, directory: Path, stack: ExitStack, options: argparse.Namespace) -> None:
        super().__init__(kafka.address, directory, stack, options)
        self._kafka = kafka
        self._flags += "--lease-seconds", 3
        self._related = RelatedTraffic(self._broker, PARTITIONS, options.seed)
        self._related_topics = self._related.topics
        self._flags += self._related.flags
        self._begin(time="at", memory=False, related=self._related.tables())
        self._related.require_use(self._model)

    def run(self) -> Verdict:
        """The verdict also covers what the related sources' tables hold in the end."""
        verdict = super().run()
        in_tables = self._related.miscounted(self._broker, self._model)
        return replace(verdict, related_miscounted=verdict.related_miscounted + in_tables)

    def _send(self, count: int | None) -> bool:
        self._related.send(self._producer, count or 0)
        return super()._send(count)

    def kill_in_write(self) -> None:
        self._trap("write")

    def kill_in_transaction(self) -> None:
        self._trap("write" if self._options.at_least_once else "transaction")

    def _trap(self, name: str) -> None:
        trap = self._directory / name
        trap.touch()
        while trap.exists():
            self._revive()
            self._trickle_until()

    def restart_broker(self) -> None:
        self._kafka.stop()
        self._kafka.start()

    def freeze(self) -> None:
        """The frozen learner wakes after a standby has taken over, and must give up."""
        zombie = self._learner
        self._learner = self._start()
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
        pid = self._learner.popen.pid
        unlimited = resource.RLIM_INFINITY
        failures = self._learner.log.count("cannot write version")
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (100_000, unlimited))
        self._trickle_until(lambda log: log.count("cannot write version") > failures)
        if self._learner.running:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    def damage_version(self) -> None:
        """The latest version's manifest, or one of the segments that were written for it."""
        self._learner.kill()
        manifest = max(Path(self._model).glob("v*.safetensors"))
        latest = self._random.choice([manifest, *sorted(Path(self._model).glob(f"segments/{manifest.stem}-*"))])
        print(f"  in {latest.name}", file=sys.stderr)
        data = bytearray(latest.read_bytes())
        place = self._random.randrange(len(data))
        data[place] ^= 0xFF
        latest.write_bytes(data[:place] if self._random.random() < 0.5 else data)


def chaos(kafka: LocalKafka, *arguments: str) -> tuple[Verdict, bool]:
    """The verdict, and whether every promise was kept."""
    options = parser(__doc__, FAULTS, 56).parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        verdict = Chaos(kafka, Path(directory), stack, options).run()
    return verdict, verdict.holds(exactly_once=not options.at_least_once)


if __name__ == "__main__":
    parser(__doc__, FAULTS, 56).parse_args()
    with LocalKafka() as local:
        result, kept = chaos(local, *sys.argv[1:])
    print(result, "\nPASSED" if kept else "\nFAILED")
    sys.exit(not kept)
