"""The files by which learners with --distributed hand their work to the reducer, the one that writes the model.

A learner leaves numbered contributions under the name of its run, and the reducer answers all with one receipt. Nothing
is lost with these files: a learner reads the events of a missed contribution again.

A contribution is what one learner has done in a stretch of offsets. A run is a learner's work from one start in the
model's offsets. The receipt says what the reducer has merged.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from .directory import VersionStore
from .folders import PARTIAL

_FOLDER = "contributions/"
_RECEIPT = _FOLDER + "receipt"


def leave(store: VersionStore, run: str, number: int, data: bytes) -> None:
    """Write the contribution `number` of `run`, for the reducer to take."""
    with store.doing("leave a contribution in"):
        store.folder.replace(f"{_FOLDER}{run}-{number:010d}", data)


def take(store: VersionStore, most_bytes: int) -> list[tuple[str, bytes]]:
    """Read and delete waiting contributions until `most_bytes` are reached. Returns each with its run."""
    taken = []
    size = 0
    with store.doing("read the contributions in"):
        for run, name in _in_turns(store.folder.listing(_FOLDER)):
            if size >= most_bytes:
                break
            with suppress(FileNotFoundError):
                data = store.folder.read(name)
                taken.append((run, data))
                size += len(data)
            store.folder.delete(name)
    return taken


def _in_turns(names: Iterable[str]) -> list[tuple[str, str]]:
    """The run and the file of each contribution. Each run's are in order, and the runs take turns."""
    counts: Counter[str] = Counter()
    turns = []
    for name in sorted(names):
        stem = name.removeprefix(_FOLDER)
        if name != _RECEIPT and not stem.startswith(PARTIAL):
            run = stem.rpartition("-")[0]
            turns.append((counts[run], run, name))
            counts[run] += 1
    return [(run, name) for _, run, name in sorted(turns)]


def write_receipt(store: VersionStore, data: bytes) -> None:
    with store.doing("write the receipt in"):
        store.folder.replace(_RECEIPT, data)


def read_receipt(store: VersionStore) -> bytes | None:
    """The reducer's latest receipt, or None if there is none."""
    with store.doing("read the receipt in"), suppress(FileNotFoundError):
        return store.folder.read(_RECEIPT)
    return None


def delete_all(store: VersionStore) -> None:
    """Delete every contribution, and the receipt."""
    with store.doing("tidy"):
        for name in store.folder.listing(_FOLDER):
            store.folder.delete(name)
