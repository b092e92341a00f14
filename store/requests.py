"""Requests to whoever writes a model, left as files in its directory."""

import re
import time
import uuid
from dataclasses import dataclass
from typing import Literal, get_args

from .directory import VersionStore
from .manifest import Manifest, unpack
from .version import Version

Action = Literal["rollback", "pin", "unpin", "pause", "resume", "bootstrap"]
_NAME = re.compile(rf"request-\d+-[\da-f]+-({'|'.join(get_args(Action))})-(\d+)")


@dataclass(frozen=True)
class Request:
    name: str
    action: Action
    version: int  # for a rollback and a pin


def new_request(action: Action, version: int = 0) -> Request:
    return Request(f"request-{time.time_ns():020d}-{uuid.uuid4().hex[:8]}-{action}-{version}", action, version)


def leave(store: VersionStore, request: Request, model: Version | None = None) -> None:
    """`model` is the new model of a bootstrap."""
    with store.doing("leave a request in"):
        store.folder.create(request.name, Manifest(model.header).to_bytes(model.arrays) if model else b"\n")


def waiting(store: VersionStore) -> list[Request]:
    """Oldest first."""
    with store.doing("list"):
        matches = filter(None, map(_NAME.fullmatch, sorted(store.folder.listing())))
    return [Request(match[0], match[1], int(match[2])) for match in matches]  # pyright: ignore[reportArgumentType]


def subject(store: VersionStore, request: Request) -> Version | None:
    """The version that a request is about."""
    if request.action == "bootstrap":
        with store.doing("read a request in"):
            return unpack(store.folder.read(request.name))
    return store.read(request.version) if request.version else None


def remove(store: VersionStore, request: Request) -> None:
    with store.doing("remove a request in"):
        store.folder.delete(request.name)
