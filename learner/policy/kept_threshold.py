"""Where scorers and servers keep a moving threshold over a restart. A learner has its own in its versions.

Scorers and servers only predict, so they write no version, which is a saved state of the model.
"""

import logging
from contextlib import suppress

from safetensors import SafetensorError
from safetensors.numpy import load, save

from ...model.arrays import State
from ...model.errors import StorageError
from ...store.directory import VersionStore

log = logging.getLogger(__name__)


class KeptThreshold:
    """Replicas share the file. They see like events, so the last one to write speaks for all."""

    def __init__(self, store: VersionStore, role: str, rate: float) -> None:
        self._store = store
        self._name = f"threshold-{role}-{rate:g}"
        self._failing = False

    def read(self) -> State:
        """The threshold's kept state. It is empty if there is none, or if the file is damaged."""
        with self._store.doing("read the threshold in"), suppress(FileNotFoundError):
            try:
                return load(self._store.folder.read(self._name))
            except SafetensorError:
                log.warning("%s in %s is damaged; the threshold starts afresh", self._name, self._store.directory)
        return {}

    def write(self, state: State) -> None:
        """Replace the kept state. A failure stops nothing, and is logged once until a write succeeds."""
        try:
            with self._store.doing("keep the threshold in"):
                self._store.folder.replace(self._name, save(state))
            self._failing = False
        except StorageError as error:
            if not self._failing:
                log.warning("%s; after a restart it starts afresh", error)
            self._failing = True
