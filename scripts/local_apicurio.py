"""A real schema registry on loopback, for tests: Apicurio, which Maven fetches. It keeps its schemas in memory."""

import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .harness import Process, get
from .local_kafka import free_port

_VERSION = "2.3.1.Final"
_CONFLUENT_API = "/apis/ccompat/v6"
_FETCH_SECONDS = 600  # for 100 MB, which Maven then keeps


@contextmanager
def local_apicurio() -> Iterator[str]:
    """The URL of its Confluent API."""
    with tempfile.TemporaryDirectory() as home:
        jar = _unpacked(Path(home))
        port = free_port()
        settings = "-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}"
        with Process("java", "-Xmx512m", "-XX:+UseSerialGC", *settings, "-jar", jar) as server:
            server.wait_for(lambda: get(port, f"{_CONFLUENT_API}/subjects")[0] == 200, "Apicurio")
            yield f"http://127.0.0.1:{port}{_CONFLUENT_API}"


def _unpacked(home: Path) -> Path:
    artifact = f"io.apicurio:apicurio-registry-app:{_VERSION}:tar.gz:all"
    command = "mvn", "-B", "-q", "dependency:copy", f"-Dartifact={artifact}", f"-DoutputDirectory={home}"
    subprocess.run(command, cwd=home, check=True, timeout=_FETCH_SECONDS)
    with tarfile.open(home / f"apicurio-registry-app-{_VERSION}-all.tar.gz") as archive:
        archive.extractall(home, filter="data")
    return home / f"apicurio-registry-app-{_VERSION}-runner.jar"
