"""Apache Kafka without Docker: one KRaft node on loopback, run from jars that Maven resolves.

`python scripts/local_kafka.py [PORT]` runs it in the foreground. Its data is deleted when it stops.
"""

import base64
import contextlib
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

POM = Path(__file__).parent / "kafka" / "pom.xml"
JARS = POM.parent / "libs"
START_SECONDS = 180


class KafkaUnavailableError(Exception):
    """Apache Kafka cannot be run on this machine; the message says why."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def resolve_jars() -> None:
    if not shutil.which("java"):
        raise KafkaUnavailableError("Apache Kafka needs Java 17 or later, and `java` is not on the PATH")
    stamp = JARS / "resolved.xml"
    if stamp.exists() and stamp.read_bytes() == POM.read_bytes():
        return
    if not shutil.which("mvn"):
        raise KafkaUnavailableError("Maven fetches Apache Kafka, and `mvn` is not on the PATH")
    print("Fetching Apache Kafka with Maven", file=sys.stderr)
    shutil.rmtree(JARS, ignore_errors=True)
    _run("mvn", "-B", "-q", "-f", str(POM), "dependency:copy-dependencies", f"-DoutputDirectory={JARS}")
    shutil.copy(POM, stamp)


def _run(*command: str) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise KafkaUnavailableError(f"{command[0]} failed:\n{result.stdout[-2000:]}")


def _java(main_class: str, *arguments: str) -> list[str]:
    # The serial collector leaves the other cores to the code under test.
    return ["java", "-Xmx1g", "-XX:+UseSerialGC", "-cp", f"{JARS}/*", main_class, *arguments]


def _new_cluster_id() -> str:
    return base64.b64encode(uuid.uuid4().bytes, b"AB").decode().rstrip("=")


class LocalKafka:
    """A broker that lives for a `with` block. `stop` and `start` restart it with its data."""

    def __init__(
        self, port: int | None = None, secured: Mapping[str, int] | None = None, cluster: str = "", **settings: object
    ) -> None:
        """`secured` are the ports of further listeners, such as SASL_SSL. `settings` are the broker's."""
        self._secured = secured or {}
        self._cluster = cluster or _new_cluster_id()
        self._extra = settings
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        resolve_jars()
        with contextlib.ExitStack() as cleanup:
            self._home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kafka-")))
            self._config = self._home / "server.properties"
            self._config.write_text("".join(f"{key}={value}\n" for key, value in self._settings().items()))
            _run(*_java("kafka.tools.StorageTool", "format", "-t", self._cluster, "-c", str(self._config)))
            cleanup.callback(self.stop)
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _settings(self) -> dict[str, object]:
        controller = f"127.0.0.1:{free_port()}"
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}"
            + "".join(f",{protocol}://127.0.0.1:{port}" for protocol, port in self._secured.items()),
            "listener.security.protocol.map": ",".join(
                ["CONTROLLER:PLAINTEXT", *(f"{protocol}:{protocol}" for protocol in ("PLAINTEXT", *self._secured))]
            ),
            "log.dirs": self._home / "data",
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
        } | self._extra

    def start(self) -> None:
        log = self._home / "server.log"
        with log.open("wb") as output:
            command = _java("kafka.Kafka", str(self._config))
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        deadline = time.monotonic() + START_SECONDS
        while "Kafka Server started" not in (text := log.read_text()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                errors = [line for line in text.splitlines() if "Exception" in line] or [text[-500:]]
                raise KafkaUnavailableError(f"Kafka did not start on {self.address}: {errors[0]}")
            time.sleep(0.1)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(30)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()


@contextlib.contextmanager
def local_cluster() -> Iterator[dict[int, LocalKafka]]:
    """Three brokers by their ids, with three replicas and two in sync. The controller is a process of its own."""
    cluster = _new_cluster_id()
    voter = f"127.0.0.1:{free_port()}"
    ports = {number: free_port() for number in (1, 2, 3)}
    common: dict[str, Any] = {
        "controller.quorum.voters": f"0@{voter}",
        "broker.heartbeat.interval.ms": 1000,
        "broker.session.timeout.ms": 5000,
        "min.insync.replicas": 2,
        "default.replication.factor": 3,
        "offsets.topic.replication.factor": 3,
        "transaction.state.log.replication.factor": 3,
        "transaction.state.log.min.isr": 2,
    }

    def node(number: int, role: str, listener: str) -> LocalKafka:
        of_node = {"node.id": number, "process.roles": role, "listeners": listener}
        return LocalKafka(ports.get(number), cluster=cluster, **common | of_node)

    controller = node(0, "controller", f"CONTROLLER://{voter}")
    brokers = {number: node(number, "broker", f"PLAINTEXT://127.0.0.1:{port}") for number, port in ports.items()}
    resolve_jars()
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(stack.enter_context, (controller, *brokers.values())))
        for each in (controller, *brokers.values()):
            stack.callback(each.kill)  # a broker that stops in good order waits for the others
        yield brokers


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with LocalKafka(int(sys.argv[1]) if sys.argv[1:] else 9092) as kafka:
            print(f"Apache Kafka is ready on {kafka.address}. Ctrl-C stops it and deletes its data.", flush=True)
            assert kafka.process
            sys.exit(kafka.process.wait())
    except KeyboardInterrupt:
        pass
    except KafkaUnavailableError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
