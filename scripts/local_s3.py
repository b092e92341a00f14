"""A real S3 server on loopback, for tests: SeaweedFS."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from .harness import Process

BUCKET = "models"


@contextmanager
def local_s3() -> Iterator[dict[str, str]]:
    """The variables that point boto3 at a server with the empty bucket `BUCKET`."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as probes:
        ports = {name: probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    client = boto3.client(
        "s3",
        endpoint_url=variables["AWS_ENDPOINT_URL"],
        aws_access_key_id="test",
        aws_secret_access_key="test",
        region_name="us-east-1",
        config=Config(retries={"max_attempts": 0}),
    )

    def writable() -> bool:
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            return bool(client.put_object(Bucket=BUCKET, Key="probe", Body=b"1"))
        except (BotoCoreError, ClientError):
            return False

    flags = ["-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"]
    flags += ["-master.volumeSizeLimitMB=256", "-volume.max=100", "-volume.minFreeSpace=0"]
    flags += [f"-{name}={port}" for name, port in ports.items()]
    with (
        tempfile.TemporaryDirectory() as home,
        Process("weed", "server", f"-dir={home}", *flags, env=variables) as server,
    ):
        server.wait_for(writable, "SeaweedFS")
        yield variables
