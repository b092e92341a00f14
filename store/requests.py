"""Requests to whoever writes a model, left as files in its directory."""

import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

import msgspec

from ..model.data.column_change import ColumnChange
from .directory import VersionStore
from .manifest import Manifest, unpack
from .version import Version

Action = Literal["rollback", "pin", "unpin", "pause", "resume", "bootstrap", "columns"]
Subject = Version | ColumnChange | None
_NAME = re.compile(rf"request-\d+-[\da-f]+-({'|'.join(get_args(Action))})-(\d+)")


@dataclass(frozen=True)
class Request:
    name: str
    action: Action
    version: int  # for a rollback and a pin


def new_request(action: Action, version: int = 0) -> Request:
    return Request(f"request-{time.time_ns():020d}-{uuid.uuid4().hex[:8]}-{action}-{version}", action, version)


def leave(store: VersionStore, request: Request, enclosed: Subject = None) -> None:
    """`enclosed` is the new model of a bootstrap, or a change of columns."""
    packed = isinstance(enclosed, Version) and Manifest(enclosed.header).to_bytes(enclosed.arrays)
    with store.doing("leave a request in"):
        store.folder.create(request.name, packed or msgspec.json.encode(enclosed))


def waiting(store: VersionStore) -> list[Request]:
    """Oldest first."""
    return among(store.listing())


def among(names: Iterable[str]) -> list[Request]:
    """Those that these files are, oldest first."""
    matches = filter(None, map(_NAME.fullmatch, sorted(names)))
    return [Request(match[0], match[1], int(match[2])) for match in matches]  # pyright: ignore[reportArgumentType]


def subject(store: VersionStore, request: Request) -> Subject:
    """What a request is about."""
    if request.action in ("bootstrap", "columns"):
        with store.doing("read a request in"):
            data = store.folder.read(request.name)
        return unpack(data) if request.action == "bootstrap" else msgspec.json.decode(data, type=ColumnChange)
    return store.read(request.version) if request.version else None


def remove(store: VersionStore, request: Request) -> None:
    with store.doing("remove a request in"):
        store.folder.delete(request.name)
