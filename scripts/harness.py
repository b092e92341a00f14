"""Runs the product as its users do, for tests and benchmarks: as processes, on topics of their own."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

T = TypeVar("T")
DEEPGBM = (sys.executable, "-m", "deepgbm.cli")
QUIET = {"log_level": 0}


def wait_until(check: Callable[[], T | None], what: str, seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (result := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.05)
    return result


def clean_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("DEEPGBM_")} | dict(extra or {})


def get(port: int, route: str) -> tuple[int, str]:
    return post(port, route, None)


def post(port: int, route: str, body: bytes | None, headers: Mapping[str, str] | None = None) -> tuple[int, str]:
    """The status and body of a route on loopback; status 0 if nothing listens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", body, dict(headers or {}))
    try:
        with opener.open(request, timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


class Process:
    """A child that is killed, by its id, when its `with` block ends."""

    def __init__(self, *command: object, env: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=clean_environment(env),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def log(self) -> str:
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    @property
    def running(self) -> bool:
        return self.popen.poll() is None

    def wait_for(self, check: Callable[[], T | None], what: str, seconds: float = 120) -> T:
        """As `wait_until`, but it fails at once, with the log, if the process ends first."""

        def checked() -> T | None:
            running = self.running
            result = check()
            if not result and not running:
                raise ChildProcessError(f"the process ended before {what}:\n{self.log[-3000:]}")
            return result

        try:
            return wait_until(checked, what, seconds)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.log[-3000:]}") from None

    def wait_for_log(self, text: str) -> None:
        self.wait_for(lambda: text in self.log, f"{text!r} in its log")

    def signal(self, number: signal.Signals) -> None:
        self.popen.send_signal(number)

    def stop(self) -> int:
        self.popen.terminate()
        return self.popen.wait(40)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


class Broker:
    """A cluster seen through librdkafka, a client that the product does not use."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.options: dict[str, Any] = {"bootstrap.servers": address, "reconnect.backoff.max.ms": 500} | QUIET
        self.admin = AdminClient(self.options)
        self._asker = self.consumer()

    def topic(self, partitions: int = 1, name: str | None = None, **config: str) -> str:
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        settings = {"retention.ms": "-1"} | {key.replace("_", "."): value for key, value in config.items()}
        self.admin.create_topics([NewTopic(name, partitions, -1, config=settings)])[name].result(60)
        wait_until(lambda: len(self.ends(name)) == partitions, "the topic")
        return name

    def producer(self, **options: Any) -> Producer:
        return Producer(self.options | {"enable.idempotence": True, "queue.buffering.max.messages": 0} | options)

    def consumer(self, **options: Any) -> Consumer:
        return Consumer(self.options | {"group.id": "harness", "enable.auto.commit": False} | options)

    def send(
        self,
        topic: str,
        values: Iterable[bytes | None],
        partitions: int = 1,
        traced: bool = False,
        times: Sequence[int] = (),
        **options: Any,
    ) -> None:
        """Deal `values` out over the first `partitions`, in turn. `traced` gives each a key and a trace header.

        `times` are their timestamps in milliseconds, and by default now.
        """
        producer = self.producer(**options)
        for index, value in enumerate(values):
            headers: Any = [("traceparent", b"00-%032x-%016x-01" % (index, index))] if traced else None
            key = b"%d" % index if traced else None
            timestamp = times[index] if times else 0
            producer.produce(topic, value, key, index % partitions, timestamp=timestamp, headers=headers)
        if producer.flush(120):
            raise TimeoutError("the broker did not take every record")

    def ends(self, topic: str) -> list[int]:
        """Empty while the broker cannot say."""
        try:
            partitions = sorted(self._asker.list_topics(timeout=5).topics[topic].partitions)
            return [self._asker.get_watermark_offsets(TopicPartition(topic, p), timeout=5)[1] for p in partitions]
        except (KafkaException, KeyError):
            return []

    def replicas(self, topic: str) -> list[Any]:
        """Each partition's `leader`, `replicas` and `isrs`. Empty while the cluster cannot say."""
        try:
            return [p for _, p in sorted(self.admin.list_topics(timeout=5).topics[topic].partitions.items())]
        except (KafkaException, KeyError):
            return []

    def committed(self, group: str, topic: str) -> list[int]:
        consumer = self.consumer(**{"group.id": group, "isolation.level": "read_uncommitted"})
        try:
            asked = [TopicPartition(topic, index) for index in range(len(self.ends(topic)))]
            return [max(0, found.offset) for found in consumer.committed(asked, timeout=10)]
        except KafkaException:
            return []
        finally:
            consumer.close()

    def read(self, topic: str) -> Iterator[Any]:
        """Every committed record that is in `topic` now."""
        open_partitions = set(range(len(wait_until(lambda: self.ends(topic), "the topic"))))
        consumer = self.consumer(
            **{"enable.partition.eof": True, "fetch.wait.max.ms": 10, "fetch.queue.backoff.ms": 10}
        )
        consumer.assign([TopicPartition(topic, index, -2) for index in open_partitions])
        deadline = time.monotonic() + 600
        try:
            while open_partitions:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"could not read {topic} to its end")
                records: Sequence[Any] = consumer.consume(10_000, 0.05)
                for record in records:
                    error = record.error()
                    if not error:
                        yield record
                    elif error.name() == "_PARTITION_EOF":
                        open_partitions.discard(record.partition())
        finally:
            consumer.close()
