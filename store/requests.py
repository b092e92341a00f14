"""Operators' requests to whoever writes a model, left as files in its directory. A file's name says what is asked.

A request asks for a rollback, a pin or the like. Its answer is the next version, which is a saved state of the model.
"""

import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

import msgspec

from ..model.data.column_change import ColumnChange
from ..model.erasure import Erasure
from .directory import VersionStore
from .manifest import Manifest, unpack
from .version import Version

Action = Literal["rollback", "pin", "unpin", "pause", "resume", "bootstrap", "replace", "columns", "forget"]
WITH_NEW_MODEL = "bootstrap", "replace"  # the actions whose file holds a model
_ENCLOSED_AS_JSON = {"columns": ColumnChange, "forget": Erasure}
Subject = Version | ColumnChange | Erasure | None
_NAME = re.compile(rf"request-\d+-[\da-f]+-({'|'.join(get_args(Action))})-(\d+)")


@dataclass(frozen=True)
class Request:
    name: str
    action: Action
    version: int  # for a rollback and a pin


def new_request(action: Action, version: int = 0) -> Request:
    return Request(f"request-{time.time_ns():020d}-{uuid.uuid4().hex[:8]}-{action}-{version}", action, version)


def leave(store: VersionStore, request: Request, enclosed: Subject = None) -> None:
    """Write the request's file. `enclosed` is a new model, a change of columns or an erasure."""
    if isinstance(enclosed, Version):
        data = Manifest(enclosed.header).to_bytes(enclosed.arrays)
    else:
        data = msgspec.json.encode(enclosed)
    with store.doing("leave a request in"):
        store.folder.create(request.name, data)


def waiting(store: VersionStore) -> list[Request]:
    """The requests in the directory, oldest first."""
    return among(store.listing())


def among(names: Iterable[str]) -> list[Request]:
    """The requests among the files with these `names`, oldest first."""
    matches = filter(None, map(_NAME.fullmatch, sorted(names)))
    return [Request(match[0], match[1], int(match[2])) for match in matches]  # pyright: ignore[reportArgumentType]


def subject(store: VersionStore, request: Request) -> Subject:
    """What a request is about: what is enclosed in its file, or the version that it names."""
    if request.action in (*WITH_NEW_MODEL, *_ENCLOSED_AS_JSON):
        with store.doing("read a request in"):
            data = store.folder.read(request.name)
        if request.action in WITH_NEW_MODEL:
            return unpack(data)
        return msgspec.json.decode(data, type=_ENCLOSED_AS_JSON[request.action])
    return store.read(request.version) if request.version else None


def remove(store: VersionStore, request: Request) -> None:
    with store.doing("remove a request in"):
        store.folder.delete(request.name)
