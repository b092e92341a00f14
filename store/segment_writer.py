"""Writes the segments of one writer's versions, each with only what has changed."""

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

MODEL, LEARNER = "model", "learner"  # the groups of arrays: what predicts, and the rest
_LONGEST_CHAIN = 32
_SMALL_MODEL_BYTES = 2**23
_LARGEST_DELTA = 0.75  # of a base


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
        self._chains: list[dict[str, list[ArraySegment]]] = [{}, {}]  # the next version's first
        self._packed: tuple[Contents, dict[str, _Link]] | None = None

    def note_model(self, arrays: Changes) -> None:
        """Take a step, at which the arrays that predict are these."""
        self.step += 1
        self._copies[MODEL].note(arrays, self.step)

    def note_version(self, arrays: Changes, logs: Logs) -> None:
        """Take a step, at which the learner's whole state is this."""
        model = {name: array for name, array in arrays.items() if name.partition(".")[0] in PREDICTING}
        self.note_model(model)
        alive = nest(alive=nest(**{name: log.alive.state() for name, log in logs.items()}))
        self._copies[LEARNER].note({n: array for n, array in arrays.items() if n not in model} | alive, self.step)
        self._logs, self._packed = logs, None

    def model_since(self, step: int) -> Changes:
        return self._copies[MODEL].since(step)

    def pack(self) -> tuple[Contents, dict[str, _Link]]:
        """Make the bytes of the version that was last noted, so that further steps can be taken while it is written."""
        if not self._packed:
            contents = Contents(writer=self.name, step=self.step, deltas_from=self.deltas_from)
            self._packed = contents, {group: self._next_link(group) for group in self._copies}
        return self._packed

    def write(self, version: int) -> Written:
        """The segments for the version that was last noted. If one fails, the others are deleted."""
        created: list[str] = []
        contents, links = self.pack()

        def create(data: bytes | memoryview, holds: str) -> str:
            created.append(name := segments.new_name(version, holds))
            self._folder.create(name, data)
            return name

        def extended(group: str) -> list[ArraySegment]:
            chain, since, data = links[group]
            return [*chain, ArraySegment(create(data, group), segments.checksum(data), len(data), since, contents.step)]

        try:
            chains = {group: extended(group) for group in self._copies}
            logs = {n: write_log(log, self._folder, lambda data, n=n: create(data, n)) for n, log in self._logs.items()}
        except OSError:
            self.discard(created)
            raise
        named = {name: describe_log(log) for name, log in logs.items()}
        return Written(replace(contents, chains=chains, logs=named), logs, created)

    def discard(self, created: list[str]) -> None:
        with suppress(OSError):  # a later pruning deletes the rest
            for name in created:
                self._folder.delete(name)

    def _next_link(self, group: str) -> _Link:
        """One more link if the chain has room, or else one that replaces all after its base, or else a new base."""
        shadow, chain = self._copies[group], self._chains[0].get(group, [])
        whole = shadow.size
        room = min(2 * whole, whole // 2 + _SMALL_MODEL_BYTES)  # for what follows the base
        for kept, most in ((chain, room), (chain[:1], room // 2)):
            if 0 < len(kept) < _LONGEST_CHAIN:
                delta = segments.flattened(shadow.since(kept[-1].step))
                size = sum(array.nbytes for array in delta.values())
                if size < _LARGEST_DELTA * whole and size + sum(link.size for link in kept[1:]) < most:
                    return _Link(kept, kept[-1].step, segments.to_bytes(delta))
        return _Link([], 0, segments.to_bytes(shadow.since(0)))

    def note_named(self, written: Written) -> None:
        """A manifest names these segments, so later versions may build on them."""
        self._chains, self._logs, self._packed = [self._chains[1], written.contents.chains], {}, None
