"""A learner's one way to the model directory: it claims the model, gathers what has changed, and writes it.

A version is noted, packed, written as segments, and last named by its manifest. Between versions, deltas pass the
model's changes on to scorers.

A version is a saved state of the learner. Its segments are the files of its content, and its manifest is the file that
makes it exist. To note is to take changes into the writer's copy in memory, and to pack is to turn them into bytes. A
scorer is a process that only predicts. A session is the learner's state in memory.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from ..model.changes import Changes, Coarse
from ..model.errors import DiskFullError
from .deltas import DeltaWriter, delete_deltas
from .directory import VersionStore
from .fencing import Fence, make_room, try_to_claim
from .lease import Lease
from .segment_writer import SegmentWriter, Written
from .version import Header, IncrementalVersion, Logs


class VersionWriter:
    """Its methods are slow, so they run off the event loop. It must note all changes that its session hands over.

    Once a version is packed, later changes may be noted and passed on as deltas while it is written.
    """

    def __init__(
        self,
        store: VersionStore,
        first: IncrementalVersion,
        delta_seconds: float,
        lease: Lease | None = None,
        keep: int = 10,
    ) -> None:
        """Begin from the version `first`, which is noted but not yet written.

        `delta_seconds` is the time between deltas, or 0 for none. Pruning keeps the latest `keep` versions.
        """
        self._store = store
        self._delta_seconds = delta_seconds
        self.fence = Fence(store, lease or Lease(store, 0), first.header, keep)
        self.start_anew(first)

    @classmethod
    def claim(
        cls,
        store: VersionStore,
        lease: Lease,
        prepare: Callable[[int], tuple[Header, IncrementalVersion]],
        delta_seconds: float,
        keep: int,
    ) -> "tuple[VersionWriter, IncrementalVersion, Logs] | None":
        """Write the next version, unless another learner holds the model. Also returns that, and its stored logs.

        `prepare` takes its number, and gives the version that it goes on from and the new one.
        """
        parents = []
        claimed = None

        def prepared(number: int) -> IncrementalVersion:
            parent, first = prepare(number)
            parents.append(parent)
            return first

        def write(first: IncrementalVersion) -> None:
            nonlocal claimed
            writer = cls(store, first, delta_seconds, lease, keep)
            claimed = writer, first, writer.write_first()

        def attempt() -> "tuple[VersionWriter, IncrementalVersion, Logs] | None":
            won = try_to_claim(store, lease, prepared, write)
            return claimed if won else None

        for versions_kept in (2, 1):  # on a full disk, it deletes ever more before it gives up
            try:
                return attempt()
            except DiskFullError:
                make_room(store, parents[-1], versions_kept)
        return attempt()

    def start_anew(self, first: IncrementalVersion) -> None:
        """Note the `first` version of another session, whose arrays owe nothing to the earlier ones."""
        self._writer = SegmentWriter(self._store.folder)
        self._first = first.header
        self._deltas_from = 0  # of the last version
        self.note_version(first)
        self._deltas = DeltaWriter(self._store, self._writer, self._delta_seconds) if self._delta_seconds else None

    def note_version(self, version: IncrementalVersion) -> None:
        self._writer.note_version(version.arrays, version.logs)

    def note_model(self, arrays: Changes) -> None:
        self._writer.note_model(arrays)

    def write_delta(self, model: dict[str, Any], coarse: Coarse, promotable: bool = True) -> None:
        """Pass the noted changes on to scorers, if deltas are written at all.

        `model` is the model's description, and `coarse` names the arrays that may be rounded.
        """
        if self._deltas:
            self._deltas.write(model, coarse, promotable)

    @property
    def delta_position(self) -> tuple[str, int]:
        """The name that its deltas go by, and the step that they have reached."""
        assert self._deltas
        return self._deltas.position

    def pack_version(self) -> None:
        self._writer.pack()

    def write_segments(self, header: Header) -> Written:
        """Write the segments of the version that was last noted."""
        return self._store.write_segments(header.version, self._writer)

    def write_manifest(self, header: Header, written: Written) -> None:
        """Make the version exist. If the disk is full, its segments are deleted to make room."""
        if header.reason == "shutdown":  # no delta will follow, so scorers need not wait to find that out
            written = replace(written, contents=msgspec.structs.replace(written.contents, deltas_from=None))
        try:
            self._store.write_manifest(header, written.contents)
        except DiskFullError:
            self._writer.discard(written.created)
            raise
        self._writer.note_named(written)
        self._deltas_from = written.contents.deltas_from or 0

    def write_first(self) -> Logs:
        """Write the version that the writer began with. Returns its logs as they are stored."""
        written = self.write_segments(self._first)
        self.write_manifest(self._first, written)
        return written.logs

    def prune_deltas(self, all_of_them: bool = False) -> None:
        """Delete the deltas that no scorer needs any more, or else `all_of_them`."""
        if self._deltas and not all_of_them:
            self._deltas.prune(self._deltas_from)
        else:
            delete_deltas(self._store)
