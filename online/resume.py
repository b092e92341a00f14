"""Opens the session with which a learner goes on from a model directory."""

import logging
from contextlib import suppress

from ..model.errors import DamagedVersionError, DeepGBMError, MissingVersionError
from ..store.directory import VersionStore
from ..store.models import model_of
from ..store.version import Header, Version
from .learning_session import LearningOptions, LearningSession

log = logging.getLogger(__name__)


def open_session(
    store: VersionStore, version: Version, options: LearningOptions, earlier: LearningSession | None = None
) -> LearningSession:
    pinned = None
    if number := version.header.progress.pinned:
        try:
            pinned = model_of(store.read_model(number).version).for_serving()
        except (DamagedVersionError, MissingVersionError) as error:
            raise DeepGBMError(f"{error}, and it is pinned; `deepgbm unpin` goes on without it") from None
    return LearningSession(version, options, pinned, earlier)


def resume(store: VersionStore, options: LearningOptions, accept_gap: bool) -> tuple[Header, LearningSession]:
    """From the newest version that has all its waiting events. The stream then gives the later ones again."""
    latest = store.latest()
    session = open_session(store, latest, options)
    if not (damaged := session.damaged):
        return latest.header, session
    loss = f"{sum(damaged.values()):,} waiting events or labels are damaged or missing in {', '.join(damaged)}"
    if accept_gap:
        log.warning("%s; going on without them", loss)
        return latest.header, session
    for number in reversed([number for number in store.numbers() if number < latest.header.version]):
        with suppress(DamagedVersionError, MissingVersionError):
            progress = (manifest := store.manifest(number)).header.progress
            if not progress.offsets or progress.last_request != latest.header.progress.last_request:
                break  # the stream cannot give again what an operator did, nor say where the first run began
            if damaged.keys().isdisjoint(manifest.contents.names()):
                session = open_session(store, store.read(number), options)
                if not session.damaged:
                    log.warning("%s; going back to version %d, to read them again", loss, number)
                    return manifest.header, session
    raise DeepGBMError(f"{loss} of {store.directory}; restore that from a backup, or give --accept-gap to go on")
