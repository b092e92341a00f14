"""The erasures that have begun and are not finished, each as a file in the model directory."""

import uuid
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from ..model.erasure import Erasure
from .damage import parsing
from .directory import VersionStore

_PREFIX = "erasing-"


def note(store: VersionStore, erasure: Erasure) -> None:
    with store.doing("note the erasure in"):
        store.folder.create(_PREFIX + uuid.uuid4().hex, msgspec.json.encode(erasure))


def any_unfinished(store: VersionStore) -> bool:
    return any(name.startswith(_PREFIX) for name in store.listing())


def unfinished(store: VersionStore) -> dict[str, Erasure]:
    """By the names of their files."""
    found = {}
    for name in store.listing():
        if name.startswith(_PREFIX):
            with store.doing("read an erasure in"), suppress(FileNotFoundError), parsing():
                found[name] = msgspec.json.decode(store.folder.read(name), type=Erasure)
    return found


def finish(store: VersionStore, names: Iterable[str]) -> None:
    with store.doing("tidy"):
        for name in names:
            store.folder.delete(name)
