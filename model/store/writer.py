"""Writes the segments of one writer's versions, each with only what has changed."""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from ..arrays import nest
from ..changes import Changes
from . import segments
from .folders import Folder
from .log_files import describe_log, write_log
from .manifest import ArraySegment, Contents
from .mirror import Mirror
from .version import PREDICTING, Logs

MODEL, LEARNER = "model", "learner"  # the groups of arrays: what predicts, and the rest
_LONGEST_CHAIN = 32
_HEAVIEST_CHAIN = 3  # in bases
_LARGEST_DELTA = 0.75  # of a base


@dataclass(frozen=True)
class Written:
    """Segments that no manifest names yet."""

    contents: Contents
    logs: Logs
    created: list[str]


class SegmentWriter:
    """Versions take turns on two chains that share no array segment, so one damaged file spares the version before."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.name = uuid.uuid4().hex[:12]
        self.step = 0
        self.deltas_from: int | None = None  # set by whoever writes deltas for scorers
        self._mirrors = {MODEL: Mirror(), LEARNER: Mirror()}
        self._logs: Logs = {}
        self._chains: list[dict[str, list[ArraySegment]]] = [{}, {}]  # the next version's first

    def note_model(self, arrays: Changes) -> None:
        """Take a step, at which the arrays that predict are these."""
        self.step += 1
        self._mirrors[MODEL].note(arrays, self.step)

    def note_version(self, arrays: Changes, logs: Logs) -> None:
        """Take a step, at which the learner's whole state is this."""
        model = {name: array for name, array in arrays.items() if name.partition(".")[0] in PREDICTING}
        self.note_model(model)
        alive = nest(alive=nest(**{name: log.alive.state() for name, log in logs.items()}))
        self._mirrors[LEARNER].note({n: array for n, array in arrays.items() if n not in model} | alive, self.step)
        self._logs = logs

    def model_since(self, step: int) -> Changes:
        return self._mirrors[MODEL].since(step)

    def write(self, version: int) -> Written:
        """The segments for the version that was last noted. If one fails, the others are deleted."""
        created: list[str] = []

        def create(data: bytes, holds: str) -> str:
            created.append(name := segments.new_name(version, holds))
            self._folder.create(name, data)
            return name

        def extended(group: str) -> list[ArraySegment]:
            chain, since, data = self._next_link(group)
            return [*chain, ArraySegment(create(data, group), segments.checksum(data), len(data), since, self.step)]

        try:
            chains = {group: extended(group) for group in self._mirrors}
            logs = {n: write_log(log, self._folder, lambda data, n=n: create(data, n)) for n, log in self._logs.items()}
        except OSError:
            self.discard(created)
            raise
        named = {name: describe_log(log) for name, log in logs.items()}
        contents = Contents(writer=self.name, step=self.step, chains=chains, logs=named, deltas_from=self.deltas_from)
        return Written(contents, logs, created)

    def discard(self, created: list[str]) -> None:
        with suppress(OSError):  # a later pruning deletes the rest
            for name in created:
                self._folder.delete(name)

    def _next_link(self, group: str) -> tuple[list[ArraySegment], int, bytes]:
        """The chain to add to, which is empty for a new base, and the step and bytes of what is added."""
        mirror, chain = self._mirrors[group], self._chains[0].get(group, [])
        if 0 < len(chain) < _LONGEST_CHAIN:
            delta = segments.flattened(mirror.since(chain[-1].step))
            size, whole = sum(array.nbytes for array in delta.values()), mirror.size
            if size < _LARGEST_DELTA * whole and size + sum(link.size for link in chain) < _HEAVIEST_CHAIN * whole:
                return chain, chain[-1].step, segments.to_bytes(delta)
        return [], 0, segments.to_bytes(mirror.since(0))

    def note_named(self, written: Written) -> None:
        """A manifest names these segments, so later versions may build on them."""
        self._chains, self._logs = [self._chains[1], written.contents.chains], {}
