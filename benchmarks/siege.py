"""What the chaos runs share: simulated traffic with late labels, a supervised learner, and the round of faults."""

import argparse
import heapq
import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from deepgbm.bootstrap import bootstrap
from scripts.harness import Broker, Process, wait_until

from .checker import Verdict, check, versions

PARTITIONS = 4
_LONGEST_DELAY = 3000


def parser(about: str | None, kinds: Sequence[str], faults: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=faults)
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-least-once", action="store_true", help="run without --exactly-once")
    parser.add_argument("--broken", action="store_true", help="use a learner with a bug, to see the checker fail")
    return parser


def simulated(generator: random.Random) -> Iterator[tuple[dict[str, object], int]]:
    for number in itertools.count():
        user = generator.randrange(500)
        price = generator.random()
        yield (
            {"id": f"e{number}", "at": 1_700_000_000 + number, "user": f"u{user}", "price": price},
            int(generator.random() < user / 1000 + price / 3),
        )


def traffic(generator: random.Random, count: int, correction_delay: int) -> Iterator[tuple[bool, bytes]]:
    """Whether each record is a label, and its value. Labels come late, early, twice, corrected or never."""
    due: list[tuple[int, bytes]] = []
    for number, (event, label) in enumerate(itertools.islice(simulated(generator), count)):
        copies = generator.choices((0, 1, 2), (2, 96, 2))[0]
        for _ in range(copies):
            late = json.dumps({"id": event["id"], "label": label}).encode()
            heapq.heappush(due, (number + generator.randrange(-100, _LONGEST_DELAY), late))
        corrected_at = number + 2 * _LONGEST_DELAY + correction_delay
        if copies == 1 and generator.random() < 0.01 and corrected_at < count:
            heapq.heappush(due, (corrected_at, json.dumps({"id": event["id"], "label": 1 - label}).encode()))
        while due and due[0][0] <= number:
            yield True, heapq.heappop(due)[1]
        yield False, json.dumps(event).encode()
        if generator.random() < 0.001:
            yield False, b'{"id": '
    yield from ((True, late) for _, late in sorted(due))


class Siege:
    """Each kind of fault is a method of a subclass."""

    def __init__(self, address: str, directory: Path, stack: ExitStack, options: argparse.Namespace) -> None:
        self._broker = Broker(address)
        self._stack = stack
        self._options = options
        self._directory = directory
        self._model = str(directory / "model")
        self._random = random.Random(options.seed)
        self._events, self._labels, self._predictions = (self._broker.topic(PARTITIONS) for _ in range(3))
        self._late: str | None = self._labels
        self._group = f"{self._events}-group"
        self._scores = ""
        self._related_topics: dict[str, str] = {}
        self._flags: list[object] = [] if options.at_least_once else ["--exactly-once"]
        self._variables = {"TRAPS": str(directory), "DEEPGBM_GROUP": self._group, "DEEPGBM_BROKER": address}
        if options.broken:
            (directory / "broken").touch()
        self._part_records = 2 * options.events // (options.faults + 1)  # between two faults; half are labels
        events_in_two_parts = self._part_records + 2000  # faults send some more
        self._records = traffic(random.Random(options.seed + 1), options.events, events_in_two_parts)
        self._earlier_ends: dict[str, list[int]] | None = None
        self._producer = self._broker.producer(**{"message.timeout.ms": 0})

    def _begin(self, **settings: Any) -> None:
        table = [event | {"label": label} for event, label in itertools.islice(simulated(self._random), 3000)]
        bootstrap(table, label="label", id="id", out=self._model, distill_steps=50, **settings)
        self._learner = self._start()

    def run(self) -> Verdict:
        options = self._options
        kinds = self._options.kinds
        faults = [kinds[index % len(kinds)] for index in range(options.faults)]
        self._random.shuffle(faults)
        for number, fault in enumerate(faults, 1):
            self._revive()
            self._send_part(self._part_records)
            time.sleep(self._random.uniform(0, 1))
            print(f"fault {number}: {fault}", file=sys.stderr)
            getattr(self, fault)()
        self._send_part(None)
        self._producer.flush(300)
        wait_until(self._caught_up, "the learner to catch up", 900)
        self._end()
        return check(
            self._broker, self._model, self._events, self._predictions, self._late, self._scores, self._related_topics
        )

    def _end(self) -> None:
        if self._learner.stop():
            raise ChildProcessError(self._learner.log)

    def _start(self) -> Process:
        late_labels = ("--labels", self._labels, "--label-wait", "1d") if self._late else ()
        topics = "--events", self._events, *late_labels, "--predictions", self._predictions
        flags = "--version-every-events", max(1000, self._options.events // 20), "--version-every-seconds", 3
        command = sys.executable, "-m", "benchmarks.trapped_learner", "run", self._model
        return self._stack.enter_context(Process(*command, *topics, *flags, *self._flags, env=self._variables))

    def _revive(self) -> None:
        """As a supervisor would."""
        for _ in range(5):
            wait_until(lambda: "learning from" in self._learner.log or not self._learner.running, "the learner")
            if self._learner.running:
                return
            log = self._learner.log
            if log.count("Traceback"):
                break
            if self._learner.popen.returncode > 0:
                print("  the learner had stopped:", log.splitlines()[-1], file=sys.stderr)
            self._learner = self._start()
        raise ChildProcessError(self._learner.log)

    def _send(self, count: int | None) -> bool:
        records = list(itertools.islice(self._records, count))
        for is_label, value in records:
            topic = self._labels if is_label else self._events
            self._producer.produce(topic, value, partition=self._random.randrange(PARTITIONS))
        return bool(records)

    def _send_part(self, count: int | None) -> None:
        """Send once a version has the part before the last, which holds the first labels of this part's corrections.

        A correction that overtakes its event or its first label is simply learned, and the checker cannot know that.
        """
        self._producer.flush(300)
        ends = self._earlier_ends
        self._earlier_ends = wait_until(self._known_ends, "the topics' end offsets")
        if ends and self._late and any(map(any, ends.values())):
            wait_until(lambda: self._caught_up(ends), "the learners to keep up", 300)
        self._send(count)

    def _ends(self) -> dict[str, list[int]]:
        topics = self._events, self._late, *self._related_topics.values()
        return {topic: self._broker.ends(topic) for topic in topics if topic}

    def _known_ends(self) -> dict[str, list[int]] | None:
        """None while a broker that has just restarted cannot say."""
        ends = self._ends()
        return ends if all(ends.values()) else None

    def _caught_up(self, ends: dict[str, list[int]] | None = None) -> bool:
        self._revive()
        ends = ends or self._ends()
        time.sleep(1)
        last = versions(self._model)[-1]
        saved = last["offsets"] | {place["topic"]: place["offsets"] for place in last["related"].values()}
        return all(
            topic_ends and all(saved.get(topic, {}).get(str(index), 0) >= end for index, end in enumerate(topic_ends))
            for topic, topic_ends in ends.items()
        )

    def _trickle_until(self, logged: Callable[[str], bool] = lambda log: False) -> None:
        """Keep the learner busy until its log is as wanted, or it ends."""

        def happened() -> bool:
            if not self._send(20):
                self._producer.produce(self._events, b"not JSON")
            return not self._learner.running or logged(self._learner.log)

        wait_until(happened, "the fault to strike")

    def kill(self) -> None:
        self._learner.kill()
