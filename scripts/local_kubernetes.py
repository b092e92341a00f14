"""A real Kubernetes API server on loopback, for tests. It validates objects, and runs no pod."""

import secrets
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .harness import Process
from .local_kafka import free_port

PROGRAMS = "etcd", "kube-apiserver", "kubectl", "openssl"
Kubectl = Callable[..., subprocess.CompletedProcess[str]]


@contextmanager
def local_kubernetes() -> Iterator[Kubectl]:
    """Yields a function that runs `kubectl` on this server, whatever cluster the user's own settings name."""
    with tempfile.TemporaryDirectory() as folder, _etcd(Path(folder)) as etcd_url:
        home = Path(folder)
        port = free_port()
        token = secrets.token_hex()

        def kubectl(*arguments: str, text: str = "") -> subprocess.CompletedProcess[str]:
            command = [
                "kubectl",
                "--kubeconfig=/dev/null",
                f"--cache-dir={home}/cache",
                f"--server=https://127.0.0.1:{port}",
                f"--certificate-authority={home}/apiserver.crt",
                f"--token={token}",
                "--namespace=default",
                *arguments,
            ]
            return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)

        with _api_server(home, etcd_url, port, token) as server:
            server.wait_for(lambda: kubectl("get", "--raw=/readyz").returncode == 0, "the API server")
            server.wait_for(lambda: kubectl("get", "namespace", "default").returncode == 0, "its namespace")
            yield kubectl


@contextmanager
def _etcd(home: Path) -> Iterator[str]:
    client_url = f"http://127.0.0.1:{free_port()}"
    peer_url = f"http://127.0.0.1:{free_port()}"
    with Process(
        "etcd",
        f"--data-dir={home}/etcd",
        f"--listen-client-urls={client_url}",
        f"--advertise-client-urls={client_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ):
        yield client_url


def _api_server(home: Path, etcd_url: str, port: int, token: str) -> Process:
    (home / "tokens.csv").write_text(f"{token},tester,tester,system:masters\n")
    key = home / "accounts.key"  # it does not start without one
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    return Process(
        "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # the others refuse a loopback address
        f"--secure-port={port}",
        f"--cert-dir={home}",
        f"--token-auth-file={home}/tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=https://127.0.0.1",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    )
