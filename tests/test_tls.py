"""Every client trusts a private authority on every Python, and still verifies certificates and host names."""

import asyncio
import contextlib
import functools
import socketserver
import ssl
import subprocess
import threading

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError

from deepgbm.model.errors import DeepGBMError
from deepgbm.model.tls import client_context
from deepgbm.online.records.codecs.registry import Registry
from deepgbm.online.records.oauth import granted
from deepgbm.online.records.settings import RegistrySettings
from deepgbm.store.s3 import S3Folder
from deepgbm.stream.kafka.cluster import Cluster
from deepgbm.stream.settings import KafkaSettings
from support import require

# As a private authority may write them: no key usage and no key identifiers, which strict verification demands.
EXTENSIONS = """
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = CA:TRUE
subjectKeyIdentifier = none
authorityKeyIdentifier = none
[here]
subjectAltName = IP:127.0.0.1
authorityKeyIdentifier = none
[elsewhere]
subjectAltName = DNS:elsewhere.invalid
"""


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A folder with NAME.pem and NAME.key."""
    require("openssl")
    folder = tmp_path_factory.mktemp("certificates")
    (folder / "extensions").write_text(EXTENSIONS)
    for name, extensions, issuer in (
        ("root", "authority", None),
        ("stranger", "authority", None),
        ("intermediate", "authority", "root"),
        ("server", "here", "root"),
        ("other-host", "elsewhere", "root"),
        ("under-intermediate", "here", "intermediate"),
    ):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -config extensions"
        command += f" -extensions {extensions} -subj /CN={name} -keyout {name}.key -out {name}.pem"
        if issuer:
            command += f" -CA {issuer}.pem -CAkey {issuer}.key"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(autouse=True)
def strict_defaults(monkeypatch):
    """Python 3.13's, so that an older one tests the same."""
    create = ssl.create_default_context

    @functools.wraps(create)
    def strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)
    monkeypatch.setattr(ssl, "_create_default_https_context", strict)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextlib.contextmanager
def tls_server(folder, name):
    """Yields its address, and a list of what clients have sent after a handshake. It refuses every request."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / f"{name}.pem", folder / f"{name}.key")
    requests = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.settimeout(10)
            with contextlib.suppress(OSError), context.wrap_socket(self.request, server_side=True) as connection:
                if request := connection.recv(2**16):
                    requests.append(request)
                    connection.sendall(b"HTTP/1.0 403 Forbidden\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", requests
        finally:
            server.shutdown()


def aiokafka(address, authority, monkeypatch):
    async def connect():
        producer = AIOKafkaProducer(**KafkaSettings(broker=address, tls_ca=authority).client_options())
        try:
            await producer.start()
        finally:
            await producer.stop()

    asyncio.run(connect())


def kafka_python(address, authority, monkeypatch):
    Cluster(KafkaSettings(broker=address, tls_ca=authority, broker_timeout=1))


def schema_registry(address, authority, monkeypatch):
    settings = RegistrySettings(schema_registry=f"https://{address}", schema_registry_ca=authority)
    Registry(settings).schema(bytes(4), "events-value")


def oauth(address, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    granted("--sasl-token-url", f"https://{address}", "client", "secret", None)


def boto3(address, authority, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"https://{address}")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(authority))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)  # between its tries
    S3Folder("s3://bucket/model").read("manifest")


@pytest.mark.parametrize("client", [aiokafka, kafka_python, schema_registry, oauth, boto3])
@pytest.mark.parametrize(
    ("server", "authority", "trusted"),
    [("server", "root", True), ("server", "stranger", False), ("other-host", "root", False)],
)
def test_a_client_talks_only_to_the_host_that_its_private_authority_names(
    certificates, monkeypatch, client, server, authority, trusted
):
    with tls_server(certificates, server) as (address, requests), pytest.raises((DeepGBMError, KafkaError, OSError)):
        client(address, certificates / f"{authority}.pem", monkeypatch)
    assert bool(requests) == trusted


def test_an_intermediate_authority_is_trusted_without_its_root(certificates, monkeypatch):
    with tls_server(certificates, "under-intermediate") as (address, _), pytest.raises(DeepGBMError, match="403"):
        schema_registry(address, certificates / "intermediate.pem", monkeypatch)


def test_files_that_cannot_be_loaded_are_named(certificates):
    with pytest.raises(DeepGBMError, match=r"cannot load the TLS files .*server\.pem, .*root\.key"):
        client_context(None, certificates / "server.pem", certificates / "root.key")
