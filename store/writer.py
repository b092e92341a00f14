"""Turns the captures of one session into versions, and into deltas for scorers."""

from dataclasses import replace
from typing import Any

import msgspec

from ..model.changes import Changes, Coarse
from ..model.errors import DiskFullError
from .deltas import DeltaWriter, delete_deltas
from .directory import VersionStore
from .segment_writer import SegmentWriter, Written
from .version import Header, IncrementalVersion, Logs


class VersionWriter:
    """Its methods are slow, so they run off the event loop. It must note every capture.

    Once a version is packed, later changes may be noted and passed on as deltas while it is written.
    """

    def __init__(self, store: VersionStore, first: IncrementalVersion, delta_seconds: float) -> None:
        self._store, self._writer, self._first = store, SegmentWriter(store.folder), first.header
        self._deltas_from = 0  # of the last version
        self.note_version(first)
        self._deltas = DeltaWriter(store, self._writer, delta_seconds) if delta_seconds else None

    def note_version(self, capture: IncrementalVersion) -> None:
        self._writer.note_version(capture.arrays, capture.logs)

    def note_model(self, arrays: Changes) -> None:
        self._writer.note_model(arrays)

    def write_delta(self, model: dict[str, Any], coarse: Coarse) -> None:
        if self._deltas:
            self._deltas.write(model, coarse)

    def pack_version(self) -> None:
        self._writer.pack()

    def write_segments(self, header: Header) -> Written:
        """For the version that was last noted."""
        return self._store.write_segments(header.version, self._writer)

    def write_manifest(self, header: Header, written: Written) -> None:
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
        """Returns the version's logs as they are stored."""
        self.write_manifest(self._first, written := self.write_segments(self._first))
        return written.logs

    def prune_deltas(self, all_of_them: bool = False) -> None:
        if self._deltas and not all_of_them:
            self._deltas.prune(self._deltas_from)
        else:
            delete_deltas(self._store)
