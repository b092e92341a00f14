"""A model directory on S3. The endpoint and the credentials are boto3's own settings."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..model.errors import DeepGBMError
from .folders import PARTIAL, Data

try:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
except ImportError:
    raise DeepGBMError("an s3:// directory needs the `s3` extra: pip install boto3") from None

_CONFLICT_PAUSES = 0.05, 0.2, 0.5, 1.0, 2.0  # seconds between tries, in which the other write may end


class _ConflictError(OSError):
    """Another request was writing the same name, perhaps an earlier try of this one. Either may yet fail."""


_ERRORS = {
    "NoSuchKey": FileNotFoundError,
    "PreconditionFailed": FileExistsError,
    "ConditionalRequestConflict": _ConflictError,
}


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Turn boto3's errors into the `OSError` that a disk would raise."""
    try:
        yield
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code", "")
        kind = _ERRORS.get(code, OSError)
        raise kind(str(error)) from None
    except (BotoCoreError, ValueError) as error:
        raise OSError(str(error)) from None


class S3Folder:
    bills_requests = True

    def __init__(self, location: str) -> None:
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        config = Config(connect_timeout=5, read_timeout=30, retries={"mode": "standard", "max_attempts": 3})
        with _as_os_errors():
            self._client: Any = boto3.Session().client("s3", config=config)

    @_as_os_errors()
    def listing(self, subfolder: str = "") -> dict[str, str]:
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=self._prefix + subfolder, Delimiter="/"
        )
        stamps = {}
        for page in pages:
            for file in page.get("Contents", ()):
                stamps[file["Key"].removeprefix(self._prefix)] = file["ETag"]
        return stamps

    @_as_os_errors()
    def read(self, name: str) -> bytes:
        return self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)["Body"].read()

    def open(self, name: str, content: bytes | None = None) -> int:
        """The descriptor of a local copy. The copy has no name, so that it goes when the process does."""
        with tempfile.TemporaryFile() as copy:
            copy.write(self.read(name) if content is None else content)
            return os.dup(copy.fileno())

    def create(self, name: str, data: Data) -> None:
        """Write a file unless it exists, trying again while another request is writing the same name."""
        try:
            for pause in _CONFLICT_PAUSES:
                try:
                    return self._put_if_absent(name, data)
                except _ConflictError:
                    time.sleep(pause)
            self._put_if_absent(name, data)
        except FileExistsError:
            if self.read(name) != data:  # else it is an earlier try, whose reply was lost
                raise

    @_as_os_errors()
    def _put_if_absent(self, name: str, data: Data) -> None:
        self._client.put_object(Bucket=self._bucket, Key=self._prefix + name, Body=bytes(data), IfNoneMatch="*")

    @_as_os_errors()
    def replace(self, name: str, data: bytes) -> None:
        self._client.put_object(Bucket=self._bucket, Key=self._prefix + name, Body=data)

    @_as_os_errors()
    def delete(self, name: str) -> None:
        self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def free_bytes(self) -> int:
        return shutil.disk_usage(tempfile.gettempdir()).free

    def check_writable(self) -> None:
        """Raise unless the server takes a file and refuses to create it again.

        One that ignores If-None-Match would let two learners overwrite each other.
        """
        probe = PARTIAL + uuid.uuid4().hex
        self.create(probe, b"1")
        try:
            self.create(probe, b"2")
        except FileExistsError:
            return
        finally:
            self.delete(probe)
        raise OSError("the server does not honour If-None-Match, which a single writer needs")
