"""The files by which several learners hand their work to the reducer. As with deltas, nothing is lost with them."""

from contextlib import suppress

from .directory import VersionStore
from .folders import PARTIAL

_FOLDER = "contributions/"
_RECEIPT = _FOLDER + "receipt"


def leave(store: VersionStore, run: str, number: int, data: bytes) -> None:
    with store.doing("leave a contribution in"):
        store.folder.replace(f"{_FOLDER}{run}-{number:010d}", data)


def take(store: VersionStore, most_bytes: int) -> list[tuple[str, bytes]]:
    """Some that wait, with their runs. Each run's are in order, and the runs take turns."""
    taken, turns, size = [], dict[str, list[str]](), 0
    with store.doing("read the contributions in"):
        for name in sorted(store.folder.listing(_FOLDER)):
            if name != _RECEIPT and not name.removeprefix(_FOLDER).startswith(PARTIAL):
                turns.setdefault(name.removeprefix(_FOLDER).rpartition("-")[0], []).append(name)
        for _, run, name in sorted((turn, run, name) for run, own in turns.items() for turn, name in enumerate(own)):
            if size < most_bytes:
                with suppress(FileNotFoundError):
                    taken.append((run, data := store.folder.read(name)))
                    size += len(data)
                store.folder.delete(name)
    return taken


def write_receipt(store: VersionStore, data: bytes) -> None:
    with store.doing("write the receipt in"):
        store.folder.replace(_RECEIPT, data)


def read_receipt(store: VersionStore) -> bytes | None:
    with store.doing("read the receipt in"), suppress(FileNotFoundError):
        return store.folder.read(_RECEIPT)
    return None


def delete_all(store: VersionStore) -> None:
    with store.doing("tidy"):
        for name in store.folder.listing(_FOLDER):
            store.folder.delete(name)
