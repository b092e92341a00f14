"""Opens the session with which a learner goes on from a model directory.

A session is a learner's state in memory, and a version is a saved one. A version also holds the events that wait for
their labels, and its offsets in the stream. An operator may pin a version, whose model then makes the predictions.
"""

import logging
from contextlib import suppress
from typing import TypeVar

from ..model.errors import DamagedVersionError, DeepGBMError, MissingVersionError
from ..model.model import Model
from ..store.directory import VersionStore
from ..store.models import model_of
from ..store.version import Header, Version
from .learning_session import LearningOptions, LearningSession

log = logging.getLogger(__name__)
S = TypeVar("S", bound=LearningSession)


def open_session(
    store: VersionStore,
    version: Version,
    options: LearningOptions,
    earlier: LearningSession | None = None,
    kind: type[S] = LearningSession,
) -> S:
    """A session that learns on from `version`, with the model that it pins. `earlier` is the session before it."""
    return kind(version, options, _pinned_model(store, version.header), earlier)


def _pinned_model(store: VersionStore, header: Header) -> Model | None:
    """The model of the version that `header` pins, ready to serve. None if nothing is pinned."""
    if not header.progress.pinned:
        return None
    try:
        return model_of(store.read_model(header.progress.pinned).version).for_serving()
    except (DamagedVersionError, MissingVersionError) as error:
        raise DeepGBMError(f"{error}, and it is pinned; `deepgbm unpin` goes on without it") from None


def resume(
    store: VersionStore, options: LearningOptions, accept_gap: bool, kind: type[S] = LearningSession
) -> tuple[Header, S]:
    """Open a session from the newest version that has all its waiting events. Returns that version's header too.

    If that is not the latest, the stream gives the later events again. With `accept_gap`, it takes the latest anyway.
    """
    latest = store.latest()
    progress = latest.header.progress
    if progress.erasures and progress.waiting and not (latest.logs or accept_gap):
        raise DeepGBMError(
            f"version {latest.header.version} of {store.directory} lost its waiting events to an erasure, and no later "
            "one can be read; restore that from a backup, or give --accept-gap to go on"
        )
    session = open_session(store, latest, options, kind=kind)
    damaged = session.damaged
    if not damaged:
        return latest.header, session
    loss = f"{sum(damaged.values()):,} waiting events or labels are damaged or missing in {', '.join(damaged)}"
    if accept_gap:
        log.warning("%s; going on without them", loss)
        return latest.header, session
    older_numbers = [number for number in store.numbers() if number < latest.header.version]
    for number in reversed(older_numbers):
        with suppress(DamagedVersionError, MissingVersionError):
            manifest = store.manifest(number)
            if not _stream_leads_from(manifest.header, latest.header):
                break
            if damaged.keys().isdisjoint(manifest.contents.names()):
                session = open_session(store, store.read(number), options, kind=kind)
                if not session.damaged:
                    log.warning("%s; going back to version %d, to read them again", loss, number)
                    return manifest.header, session
    raise DeepGBMError(f"{loss} of {store.directory}; restore that from a backup, or give --accept-gap to go on")


def _stream_leads_from(older: Header, latest: Header) -> bool:
    """Whether reading the stream again from `older` would lead to `latest`.

    The stream cannot give again what an operator did in between, nor say where a version without offsets stands.
    """
    return bool(older.progress.offsets) and older.progress.last_request == latest.progress.last_request
