"""Writes the segments of one writer's versions, each with only what has changed.

The writer numbers the states that it is given as steps, and keeps a shadow copy that knows when each row changed. A
version's arrays are a chain of segments: a base with everything, and links with the changes since an earlier step. A
version is first noted, then packed into bytes, then written, and last named by a manifest.

A version is a saved state of a learner, a segment is an immutable file of it, and the manifest is the file that makes
it exist. The arrays are in two groups, `MODEL` and `LEARNER`, each with its own chain. Logs are append-only lists of
records, such as the events that wait for labels.
"""

import functools
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ..model.arrays import nest
from ..model.changes import Changes
from . import segments
from .contents import ArraySegment, Contents
from .folders import Folder
from .log_files import describe_log, write_log
from .shadow_copy import ShadowCopy
from .version import PREDICTING, Logs

# the groups of arrays: what predicts, and the rest
MODEL = "model"
LEARNER = "learner"
# Longer chains make a version cheaper to write, and dearer to read and to keep.
_LONGEST_CHAIN = 32  # segments
_SMALL_MODEL_BYTES = 2**23  # links may add half of their base and this much, and at most twice the base
_LARGEST_DELTA = 0.75  # as a share of a base. A larger link would save little over a new base


@dataclass(frozen=True)
class Written:
    """Segments that no manifest names yet."""

    contents: Contents
    logs: Logs
    created: list[str]


class _Link(NamedTuple):
    chain: list[ArraySegment]  # to add to; empty for a new base
    since: int
    data: memoryview


class SegmentWriter:
    """Versions take turns on two chains that share no array segment, so one damaged file spares the version before."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.name = uuid.uuid4().hex[:12]
        self.step = 0
        self.deltas_from: int | None = None  # set by whoever writes deltas for scorers
        self._copies = {MODEL: ShadowCopy(), LEARNER: ShadowCopy()}
        self._logs: Logs = {}
        self._next_chains: dict[str, list[ArraySegment]] = {}  # by group: those of the version before the last
        self._last_chains: dict[str, list[ArraySegment]] = {}
        self._packed: tuple[Contents, dict[str, _Link]] | None = None

    def note_model(self, arrays: Changes) -> None:
        """Take a step, at which the arrays that predict are these."""
        self.step += 1
        self._copies[MODEL].note(arrays, self.step)

    def note_version(self, arrays: Changes, logs: Logs) -> None:
        """Take a step, at which the learner's whole state is this."""
        model = {name: array for name, array in arrays.items() if name.partition(".")[0] in PREDICTING}
        self.note_model(model)
        rest = {name: array for name, array in arrays.items() if name not in model}
        bitmaps = nest(**{name: log.alive.state() for name, log in logs.items()})
        self._copies[LEARNER].note(rest | nest(alive=bitmaps), self.step)
        self._logs = logs
        self._packed = None

    def model_since(self, step: int) -> Changes:
        """What has changed since `step` in the arrays that predict."""
        return self._copies[MODEL].since(step)

    def pack(self) -> tuple[Contents, dict[str, _Link]]:
        """Make the bytes of the version that was last noted, so that further steps can be taken while it is written."""
        if not self._packed:
            contents = Contents(writer=self.name, step=self.step, deltas_from=self.deltas_from)
            self._packed = contents, {group: self._next_link(group) for group in self._copies}
        return self._packed

    def write(self, version: int) -> Written:
        """Write the segments of the version that was last noted. If one fails, the others are deleted."""
        created: list[str] = []
        contents, links = self.pack()

        def create(data: bytes | memoryview, holds: str) -> str:
            name = segments.new_name(version, holds)
            created.append(name)
            self._folder.create(name, data)
            return name

        chains = {}
        logs = {}
        try:
            for group, link in links.items():
                name = create(link.data, group)
                segment = ArraySegment(name, segments.checksum(link.data), len(link.data), link.since, contents.step)
                chains[group] = [*link.chain, segment]
            for name, log in self._logs.items():
                logs[name] = write_log(log, self._folder, functools.partial(create, holds=name))
        except OSError:
            self.discard(created)
            raise
        described_logs = {name: describe_log(log) for name, log in logs.items()}
        return Written(replace(contents, chains=chains, logs=described_logs), logs, created)

    def discard(self, created: list[str]) -> None:
        """Delete segments that no manifest will name."""
        with suppress(OSError):  # a later pruning deletes the rest
            for name in created:
                self._folder.delete(name)

    def _next_link(self, group: str) -> _Link:
        """A group's next segment: one more link, or else one that replaces all after the base, or else a new base."""
        shadow = self._copies[group]
        chain = self._next_chains.get(group, [])
        base_bytes = shadow.size
        room_bytes = min(2 * base_bytes, base_bytes // 2 + _SMALL_MODEL_BYTES)  # for what follows the base
        for kept, limit_bytes in ((chain, room_bytes), (chain[:1], room_bytes // 2)):
            if 0 < len(kept) < _LONGEST_CHAIN:
                since = kept[-1].step
                delta = segments.flattened(shadow.since(since))
                delta_bytes = sum(array.nbytes for array in delta.values())
                links_bytes = delta_bytes + sum(link.size for link in kept[1:])
                if delta_bytes < _LARGEST_DELTA * base_bytes and links_bytes < limit_bytes:
                    return _Link(kept, since, segments.to_bytes(delta))
        return _Link([], 0, segments.to_bytes(shadow.since(0)))

    def note_named(self, written: Written) -> None:
        """A manifest names these segments, so later versions may build on them."""
        self._next_chains = self._last_chains
        self._last_chains = written.contents.chains
        self._logs = {}
        self._packed = None
