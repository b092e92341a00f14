import contextlib
import functools
import os
import shutil
import subprocess
import uuid

os.environ.setdefault("OMP_NUM_THREADS", "1")  # parallel tests already fill the cores
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")  # a broker lives too briefly to be optimised
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # else each of some 200 processes compiles the source again

import hypothesis
import pytest

from deepgbm.store.directory import VersionStore
from scripts.harness import DEEPGBM, Broker, Process
from scripts.local_kafka import KafkaUnavailableError, LocalKafka
from scripts.local_registry import LocalRegistry
from scripts.local_s3 import BUCKET, local_s3
from support import require, shown_items, table, trained, unavailable

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if "[s3" in item.name or {"local_kafka", "s3_server", "spawn"} & set(item.fixturenames):
            item.add_marker("integration")


@pytest.fixture(scope="session")
def snapshots():
    """The first version of a small model. It is shared, so tests must not change it."""
    return functools.cache(lambda task="binary", **settings: trained(table(1500, task), **settings).first_version())


@pytest.fixture(scope="session")
def snapshot(snapshots):
    return snapshots()


@pytest.fixture(scope="session")
def chooser():
    return trained(shown_items(4000), id=None, candidate=["item", "price"], position="slot").first_version()


@pytest.fixture
def model(snapshot, tmp_path):
    VersionStore(tmp_path / "model").write(snapshot)
    return str(tmp_path / "model")


@pytest.fixture(scope="session")
def s3_server():
    require("weed")
    with local_s3() as variables:
        yield variables


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An unused model directory on a real S3 server."""
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=["disk", "s3"])
def store(request, snapshot, tmp_path):
    store = VersionStore(request.getfixturevalue("s3") if request.param == "s3" else tmp_path / "stored")
    store.write(snapshot)
    return store


@pytest.fixture(scope="session")
def local_kafka():
    """Makes a broker from Maven, for tests that restart or secure it."""

    @contextlib.contextmanager
    def start(**options):
        try:
            with LocalKafka(**options) as kafka:
                yield kafka
        except KafkaUnavailableError as error:
            unavailable(str(error))

    return start


@pytest.fixture(scope="session")
def broker(local_kafka):
    if shutil.which("docker") and not subprocess.run(["docker", "info"], capture_output=True, timeout=60).returncode:
        from testcontainers.community.kafka import KafkaContainer

        with (
            KafkaContainer()
            .with_kraft()
            .with_env("KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR", "1")
            .with_env("KAFKA_TRANSACTION_STATE_LOG_MIN_ISR", "1") as container
        ):
            yield Broker(container.get_bootstrap_server())
    else:
        with local_kafka() as kafka:
            yield Broker(kafka.address)


@pytest.fixture
def registry():
    with LocalRegistry() as registry:
        yield registry


@pytest.fixture
def spawn():
    """Starts processes that end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *command, env=None: stack.enter_context(Process(*command, env=env))


class Pipeline:
    """Topics of a test's own, and agents on them."""

    def __init__(self, broker, spawn, partitions):
        self.broker, self._spawn = broker, spawn
        self.events, self.predictions = broker.topic(partitions), broker.topic(partitions)
        self.group = f"{self.events}-group"
        self.flags = "--broker", broker.address, "--events", self.events, "--predictions", self.predictions

    def start(self, command, directory, *flags, wait=True):
        group = self.group + ("" if command == "run" else "-scorers")
        process = self._spawn(*DEEPGBM, command, directory, *self.flags, "--group", group, *flags)
        if wait:
            process.wait_for_log("learning from" if command == "run" else "scoring partitions")
        return process

    def catch_up(self, process, topic=None):
        topic = topic or self.events
        ends = self.broker.ends(topic)
        process.wait_for(lambda: self.broker.committed(self.group, topic) == ends, "the end of the topic")

    def finish(self, process):
        self.catch_up(process)
        assert process.stop() == 0, process.log


@pytest.fixture
def pipeline(broker, spawn):
    return lambda partitions=1: Pipeline(broker, spawn, partitions)


@pytest.fixture(scope="module")
def own_kafka(local_kafka):
    with local_kafka() as kafka:
        yield kafka
