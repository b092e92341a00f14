"""Follows, in a model directory, the state that scorers should use.

A running learner writes deltas between its versions, and a head that names the latest and is renewed at every beat.
While those keep coming, scorers use its live model. Otherwise they use the pinned version, or else the latest that was
promoted, in either case decayed. If the columns have changed since that version, it gets the new ones.

A scorer is a process that only predicts. A version is a saved state of the model: a manifest, which names the segment
files of its arrays. A promoted one has passed the learner's checks, and a pinned one was chosen by an operator. A delta
holds the changes from one step, a numbered state of the live model, to a later one. In a decayed model the recent
statistics have faded. A file's stamp changes when the file does. Feature operators add features to rows.
"""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ..learner.stage import OperatorStates
from ..learner.stages import restore_operators
from ..model.arrays import State, section
from ..model.data.schema import Schema
from ..model.errors import DamagedVersionError, MissingVersionError, NewerFormatError
from ..model.model import Model
from ..store import deltas, segments
from ..store.directory import Loaded, VersionStore
from ..store.manifest import Manifest
from ..store.version import Header, Version
from .carried_version import carried_version

log = logging.getLogger(__name__)
_MISSED_BEATS = 5  # after which the live model counts as stale. Fewer notice a dead learner sooner, and err more often
_SHORTEST_PATIENCE_SECONDS = 5.0  # likewise, where the beats are quick
_OUTRUN_EVENTS = 1024  # learned for each delta, beyond which its recent statistics are stale on arrival


@dataclass(frozen=True)
class Served:
    """One state to predict with."""

    header: Header  # of the promoted version, which a live model is ahead of
    model: Model
    operators: OperatorStates


class Follower:
    """Its methods may run on another thread than the one that reads `current`."""

    current: Served
    _newest: Manifest

    def __init__(self, store: VersionStore, check: Callable[[Schema], None] = lambda schema: None) -> None:
        """Load the version to serve. `check` raises for a model that must not be served."""
        self._store = store
        self._check = check
        self.refused: set[int] = set()  # versions that were damaged or too new
        self._stamps: dict[int, str] = {}  # of the versions' files, as last listed
        self._is_up_to_date = False  # whether `current` is what those versions ask for
        self._segments: dict[str, str] | None = None  # their stamps, while a version lacks one or is damaged
        self._loaded: Loaded | None = None  # the version that was last read
        self._served_number = 0  # or 0 while `current` is not a version as it was saved
        self._live: Loaded | None = None  # it stands at the step from which its next delta leads on
        self._outrun = False  # whether the learner is so fast that its live model is served decayed
        self._dead_end = 0  # the version from which the deltas could not be followed
        self._head: deltas.Head | None = None
        self._fresh_until = -math.inf  # when the live model goes stale
        self.refresh()

    @property
    def live(self) -> bool:
        """Whether it is following a learner's deltas."""
        return self._live is not None

    @property
    def expects_deltas(self) -> bool:
        """Whether the newest version is one from which a learner's deltas may lead on."""
        return _leads_to_deltas(self._newest)

    # Versions

    def refresh(self) -> None:
        """List the versions, and work out anew what to serve if they have changed."""
        stamps = self._store.stamps()
        if stamps and stamps != self._stamps:
            if _was_replaced(self._stamps, stamps):
                self._forget_directory()
            self._stamps = stamps
            self._is_up_to_date = False
        # A copy into the directory may bring a manifest before its segments, so after damage those are watched too.
        segment_stamps = None if self._segments is None else self._segment_stamps()
        if stamps and self._is_up_to_date and segment_stamps == self._segments:
            return
        self._is_up_to_date = False  # in case the search raises
        if self._serve_newest_intact():
            self._segments = None
        else:
            self._segments = segment_stamps or {}
        self._is_up_to_date = True

    def _forget_directory(self) -> None:
        """Drop all that was read, since the same numbers may now name other versions."""
        self._leave_deltas()
        self._loaded = None
        self._served_number = 0
        self._dead_end = 0
        self._head = None

    def _segment_stamps(self) -> dict[str, str]:
        """For each file of arrays in the directory, a stamp that changes when it is rewritten."""
        with self._store.doing("list"):
            return self._store.folder.listing(segments.FOLDER)

    def _serve_newest_intact(self) -> bool:
        """Serve what the newest version asks for, or on damage an older one's. False if there was damage."""
        all_intact = True
        for number in reversed(self._store.numbers()):
            being_read = number
            try:
                newest = self._store.manifest(number)
                being_read = newest.header.serving
                self._serve_as_asked_by(newest)
                return all_intact
            except MissingVersionError:
                continue  # pruned since it was listed
            except NewerFormatError:
                self.refused.add(being_read)
                raise
            except DamagedVersionError as error:
                if being_read not in self.refused:
                    log.warning("refusing to load: %s", error)
                self.refused.add(being_read)
                all_intact = False
        raise DamagedVersionError(f"every promoted version in {self._store.directory} is damaged")

    def _serve_as_asked_by(self, newest: Manifest) -> None:
        """Serve the version that `newest` has promoted or pinned. A live model that is ahead takes only its header."""
        number = newest.header.serving
        if self._live and self._live.writer == newest.contents.writer and _leads_to_deltas(newest):
            header = _with_columns_of(self._store.header(number), newest.header)
            self.current = dataclasses.replace(self.current, header=header)
        else:
            self._serve_version(number, newest.header)
            if newest.header.progress.pinned and self.current.operators:
                self._use_operators_of(newest.header.last_promoted)
        self._newest = newest

    def _serve_version(self, number: int, newest: Header) -> None:
        """Load that version, with the columns of `newest`, and serve it decayed, unless it is being served already."""
        if number == self._served_number and self.current.header.snapshot == newest.snapshot:
            return
        self._loaded = self._store.read_model(number, self._loaded)
        version = carried_version(self._loaded.version, newest.origin.schema)
        model, operators = _restored(version.header.model, version.arrays)
        self._check(model.schema)
        self.current = Served(_with_columns_of(version.header, newest), model.for_serving(), operators)
        self._served_number = number
        self._live = None
        log.info("scoring with version %d", number)

    def _use_operators_of(self, number: int) -> None:
        """Serve the feature operators' state of that version, since a pin holds only the model still."""
        self._loaded = self._store.read_model(number, self._loaded)
        schema = self.current.model.schema
        operators = restore_operators(schema, carried_version(self._loaded.version, schema).arrays)
        self.current = Served(self.current.header, self.current.model, operators)

    # Deltas

    def follow(self, now: float) -> None:
        """Apply new deltas, or leave the live model if they have stopped. `now` is from a monotonic clock."""
        try:
            head = deltas.read_head(self._store) if self.expects_deltas else None
            if head and head.promotable and head != self._head:
                self._note_beat(head, now)
        except DamagedVersionError:
            self._dead_end = self._newest.header.version
            self._fresh_until = -math.inf
            raise
        finally:
            if now > self._fresh_until:
                self._leave_deltas()

    def _note_beat(self, head: deltas.Head, now: float) -> None:
        """Catch up with a head that has changed, and count the live model as fresh for some beats more."""
        is_beating = self._head is not None  # the first head may be a dead learner's last
        self._head = head
        if self._live and head.writer == self._live.writer and head.step < self._live.step:
            self._fresh_until = -math.inf  # a backup has been put in place
        elif is_beating and head.writer == self._newest.contents.writer and self._catch_up(head):
            patience = max(_MISSED_BEATS * head.seconds, _SHORTEST_PATIENCE_SECONDS)
            self._fresh_until = now + head.rest + patience

    def _leave_deltas(self) -> None:
        """Stop following the live model. It is decayed at once, since the version to go back to may be out of reach."""
        if self._live:
            self.current = Served(self.current.header, self.current.model.for_serving(), self.current.operators)
            self._live = None
            self._is_up_to_date = False

    def _catch_up(self, head: deltas.Head) -> bool:
        """Apply the deltas up to `head`, and serve the live model that results. False if none can be followed yet."""
        start = self._live or self._starting_point(head)
        if not start:
            return False
        reached, delta_count = deltas.with_deltas(self._store, start, head.step)
        if delta_count and not head.rest:  # more will follow, and must not pile up
            self._store.pace.note_work()
        if not self._live:
            log.info("following the learner's deltas")
        learned = _clock_of(reached.version) - _clock_of(start.version)
        outrun = self.live and learned > _OUTRUN_EVENTS * max(delta_count, 1)
        if not self._live or reached.step > start.step or outrun != self._outrun:
            self._serve_live(reached.version, outrun)
        self._live = reached
        return True

    def _serve_live(self, state: Version, outrun: bool) -> None:
        """Serve the learner's live model: decayed if the learner has `outrun` its deltas."""
        model, operators = _restored(state.header.model, state.arrays)
        self.current = Served(self.current.header, model.for_serving() if outrun else model, operators)
        self._served_number = 0
        self._outrun = outrun

    def _starting_point(self, head: deltas.Head) -> Loaded | None:
        """Load the newest version, to apply deltas to. None if the deltas of `head` do not lead on from it.

        A version that was not promoted must not be served as it is, so it needs at least one delta.
        """
        header = self._newest.header
        first_step = self._newest.contents.deltas_from or 0
        is_promoted = header.serving == header.version
        if header.version == self._dead_end or (not is_promoted and head.step <= first_step):
            return None
        self._loaded = loaded = self._store.read_model(header.version, self._loaded)
        return Loaded(loaded.version, loaded.writer, first_step) if loaded.writer == head.writer else None


def _clock_of(version: Version) -> int:
    """The age of the version's model, in events."""
    return version.header.model["counts"]["clock"]


def _with_columns_of(header: Header, newest: Header) -> Header:
    """The served version's header, with the snapshot and the schema that the stream has now."""
    return replace(header, snapshot=newest.snapshot, model=header.model | {"schema": newest.model["schema"]})


def _was_replaced(before: dict[int, str], after: dict[int, str]) -> bool:
    """Whether two listings of versions' stamps show that other contents were put in the directory, as from a backup.

    A learner never rewrites a version, and never prunes the first or the newest.
    """
    if not before:
        return False
    rewritten = any(after.get(number, stamp) != stamp for number, stamp in before.items())
    return rewritten or min(after) != min(before) or max(after) < max(before)


def _leads_to_deltas(manifest: Manifest) -> bool:
    """Whether this version's learner writes deltas, and no pin keeps scorers from following them."""
    return manifest.contents.deltas_from is not None and not manifest.header.progress.pinned


def _restored(description: dict[str, Any], arrays: State) -> tuple[Model, OperatorStates]:
    """The model and the feature operators' state in `arrays`. They never learn, so the arrays are not copied."""
    model = Model.restore(description, section(arrays, "model"))
    return model, restore_operators(model.schema, arrays)
