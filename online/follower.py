"""Follows the state that scorers should use.

While a learner's deltas keep coming, that is its live model. Otherwise it is the pinned version, or else the
latest that was promoted, decayed as `Predictor` decays it. If the columns have changed since, it gets the new ones.
"""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..model.arrays import State, section
from ..model.data.schema import Schema
from ..model.errors import DamagedVersionError, MissingVersionError, NewerFormatError
from ..model.features.entities import entity_features_of
from ..model.model import Model
from ..store import deltas, segments
from ..store.directory import Loaded, VersionStore
from ..store.manifest import Manifest
from ..store.segments import applied
from ..store.version import Header, Version
from .carried_version import carried_version

if TYPE_CHECKING:
    from ..model.features.entities.entity_features import EntityFeatures

log = logging.getLogger(__name__)
MERGED = "merged"  # in a delta's description of the model
_MISSED_BEATS = 5  # after which the live model counts as stale
_SHORTEST_PATIENCE = 5.0
_OUTRUN = 1024  # events learned for each delta, beyond which its recent statistics are stale on arrival


@dataclass(frozen=True)
class Served:
    header: Header  # of the promoted version, which a live model is ahead of
    model: Model
    entities: "EntityFeatures | None" = None
    live: "tuple[Model, dict[str, int]] | None" = None  # never decayed, and the contributions that it has merged


class Follower:
    """Its methods may run on another thread than the one that reads `current`."""

    current: Served
    _newest: Manifest

    def __init__(self, store: VersionStore, check: Callable[[Schema], None] = lambda schema: None) -> None:
        """`check` raises for a model that must not be served."""
        self._store, self._check = store, check
        self.refused: set[int] = set()
        self._stamps: dict[int, str] = {}  # as last listed
        self._found = False  # whether `current` is what those versions ask for
        self._segments: dict[str, str] | None = None  # their stamps, while a version lacks one or is damaged
        self._loaded: Loaded | None = None  # the version that was last read
        self._served_number = 0  # or 0 while `current` is not a version as it was saved
        self._live: Loaded | None = None  # it stands at the step from which its next delta leads on
        self._outrun = False
        self._dead_end = 0  # the version from which the deltas could not be followed
        self._head: deltas.Head | None = None
        self._fresh_until = -math.inf
        self.refresh()

    @property
    def live(self) -> bool:
        return self._live is not None

    @property
    def expects_deltas(self) -> bool:
        return _leads_to_deltas(self._newest)

    def refresh(self) -> None:
        """Look for new versions."""
        if (stamps := self._store.stamps()) and stamps != self._stamps:
            if _replaced(self._stamps, stamps):
                self._leave_deltas()
                self._loaded, self._served_number, self._dead_end, self._head = None, 0, 0, None
            self._stamps, self._found = stamps, False
        # A copy into the directory may bring a manifest before its segments.
        listed = None if self._segments is None else self._segment_stamps()
        if not (stamps and self._found) or listed != self._segments:
            self._found = False
            self._segments = None if self._find() else listed or {}
            self._found = True

    def _segment_stamps(self) -> dict[str, str]:
        with self._store.doing("list"):
            return self._store.folder.listing(segments.FOLDER)

    def follow(self, now: float) -> None:
        """Look for new deltas. `now` is from a clock that never goes back."""
        try:
            if self.expects_deltas and (head := deltas.read_head(self._store)) and head != self._head:
                # The first head may be a dead learner's last, so only a change shows that one is running.
                self._head, beating = head, self._head is not None
                if self._live and head.writer == self._live.writer and head.step < self._live.step:
                    self._fresh_until = -math.inf  # a backup has been put in place
                elif beating and head.writer == self._newest.contents.writer and self._catch_up(head):
                    self._fresh_until = now + head.rest + max(_MISSED_BEATS * head.seconds, _SHORTEST_PATIENCE)
        except DamagedVersionError:
            self._dead_end, self._fresh_until = self._newest.header.version, -math.inf
            raise
        finally:
            if now > self._fresh_until:
                self._leave_deltas()

    def _leave_deltas(self) -> None:
        if self._live:  # decayed at once, since the version to go back to may be out of reach
            self.current = Served(self.current.header, self.current.model.for_serving(), self.current.entities)
            self._live, self._found = None, False

    def _find(self) -> bool:
        """False if it had to pass over a damaged version."""
        intact = True
        for number in reversed(self._store.numbers()):
            try:
                newest = self._store.manifest(number)
                number = newest.header.serving
                if self._live and self._live.writer == newest.contents.writer and _leads_to_deltas(newest):
                    header = _with_columns_of(self._store.header(number), newest.header)
                    self.current = dataclasses.replace(self.current, header=header)
                else:
                    self._serve_version(number, newest.header)
                    if newest.header.progress.pinned and self.current.entities:
                        self._remember_as(newest.header.last_promoted)
                self._newest = newest
                return intact
            except MissingVersionError:
                continue  # pruned since it was listed
            except NewerFormatError:
                self.refused.add(number)
                raise
            except DamagedVersionError as error:
                if number not in self.refused:
                    log.warning("refusing to load: %s", error)
                self.refused.add(number)
                intact = False
        raise DamagedVersionError(f"every promoted version in {self._store.directory} is damaged")

    def _serve_version(self, number: int, newest: Header) -> None:
        if number != self._served_number or self.current.header.snapshot != newest.snapshot:
            self._loaded = loaded = self._store.read_model(number, self._loaded)
            version = carried_version(loaded.version, newest.origin.schema)
            model, entities = _restored(version.header.model, version.arrays)
            self._check(model.schema)
            self.current = Served(_with_columns_of(version.header, newest), model.for_serving(), entities)
            self._served_number, self._live = number, None
            log.info("scoring with version %d", number)

    def _remember_as(self, number: int) -> None:
        """A pin holds the model still, and not what is known of the keys."""
        self._loaded = loaded = self._store.read_model(number, self._loaded)
        schema = self.current.model.schema
        entities = entity_features_of(schema, section(carried_version(loaded.version, schema).arrays, "entities"))
        self.current = Served(self.current.header, self.current.model, entities)

    def _catch_up(self, head: deltas.Head) -> bool:
        """False if the deltas cannot be followed yet."""
        if not (start := self._live or self._starting_point(head)):
            return False
        header, arrays, step = start.version.header, start.version.arrays, start.step
        count = 0
        while step < head.step:
            count += 1
            delta = deltas.read_delta(self._store, head.writer, step)
            header, arrays, step = replace(header, model=delta.model), applied(arrays, delta.changes), delta.step
        if count and not head.rest:  # more will follow, and must not pile up
            self._store.pace.note_work()
        if not self._live:
            log.info("following the learner's deltas")
        pace = header.model["counts"]["clock"] - start.version.header.model["counts"]["clock"]
        outrun = self.live and pace > _OUTRUN * max(count, 1)
        if not self._live or step > start.step or outrun != self._outrun:
            model, entities = _restored(header.model, arrays)
            live = model, header.model.get(MERGED, {})
            self.current = Served(self.current.header, model.for_serving() if outrun else model, entities, live)
            self._served_number, self._outrun = 0, outrun
        self._live = Loaded(Version(header, arrays), head.writer, step)
        return True

    def _starting_point(self, head: deltas.Head) -> Loaded | None:
        """The newest version. If that was not promoted, only once there is a delta that leads on from it."""
        header, since = self._newest.header, self._newest.contents.deltas_from or 0
        if header.version == self._dead_end or (header.serving != header.version and head.step <= since):
            return None
        self._loaded = loaded = self._store.read_model(header.version, self._loaded)
        return Loaded(loaded.version, loaded.writer, since) if loaded.writer == head.writer else None


def _with_columns_of(header: Header, newest: Header) -> Header:
    """The served version's header, with the origin that the stream has now."""
    return replace(header, snapshot=newest.snapshot, model=header.model | {"schema": newest.model["schema"]})


def _replaced(before: dict[int, str], after: dict[int, str]) -> bool:
    """A learner never rewrites a version, and never prunes the first or the newest."""
    rewritten = any(after.get(number, stamp) != stamp for number, stamp in before.items())
    return bool(before) and (rewritten or min(after) != min(before) or max(after) < max(before))


def _leads_to_deltas(manifest: Manifest) -> bool:
    return manifest.contents.deltas_from is not None and not manifest.header.progress.pinned


def _restored(description: dict[str, Any], arrays: State) -> "tuple[Model, EntityFeatures | None]":
    """They never learn, so they can share their arrays with the state before them."""
    model = Model.restore(description, section(arrays, "model"))
    return model, entity_features_of(model.schema, section(arrays, "entities"))
