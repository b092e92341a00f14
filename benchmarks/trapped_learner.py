"""The real `deepgbm` command with traps for the chaos run, which cannot time a kill from outside.

While the file `$TRAPS/write` or `$TRAPS/transaction` exists, the next version write or transaction deletes
it and is killed halfway. With `$TRAPS/broken`, the learner has a bug on purpose: it restarts from the
consumer group's offsets, as the usual recipe does.
"""

import os
import signal
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from deepgbm.cli.main import main
from deepgbm.stream.kafka import positions
from deepgbm.stream.kafka.publisher import Publisher

TRAPS = Path(os.environ["TRAPS"])
_link = os.link
_add_offsets = Publisher.add_offsets
_place = positions.place


def spring(trap: str) -> None:
    with suppress(FileNotFoundError):
        (TRAPS / trap).unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def link(partial: Any, version: Any) -> None:
    if version.suffix or zlib.crc32(version.name.encode()) % 4 == 0:  # at the manifest, unless at a segment before it
        spring("write")
    _link(partial, version)


async def add_offsets(publisher: Publisher, *arguments: Any) -> None:
    await _add_offsets(publisher, *arguments)
    if (TRAPS / "transaction").exists():
        await publisher.acknowledged()  # so that there are records to abort
        spring("transaction")


def place_by_group(progress: Any, cluster: Any, *arguments: Any) -> Any:
    offsets = _place(progress, cluster, *arguments)
    return offsets | cluster.committed(os.environ["DEEPGBM_GROUP"], offsets)


if __name__ == "__main__":
    os.link, Publisher.add_offsets = link, add_offsets  # pyright: ignore[reportAttributeAccessIssue]
    if (TRAPS / "broken").exists():
        positions.place = place_by_group
    main()
