"""Follows the version that scorers should use: the pinned one, or else the latest that was promoted."""

import logging
from dataclasses import dataclass

from ..model.errors import DamagedVersionError, MissingVersionError
from ..model.model import Model
from ..model.store.directory import VersionStore
from ..model.store.version import Header, Version

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    header: Header
    model: Model


class Follower:
    """`refresh` may run on another thread than the one that reads `current`."""

    def __init__(self, store: VersionStore) -> None:
        self._store = store
        self._stamps = store.stamps()
        self.refused: set[int] = set()
        self.current = self._load(self._find())

    def refresh(self) -> None:
        if (stamps := self._store.stamps()) != self._stamps:
            if (version := self._find()).header.version != self.current.header.version:
                self.current = self._load(version)
            self._stamps = stamps

    def _find(self) -> Version:
        for number in reversed(self._store.numbers()):
            try:
                version = self._store.read(number)
                number = version.header.serving
                return version if number == version.header.version else self._store.read(number)
            except MissingVersionError:
                continue  # pruned since it was listed
            except DamagedVersionError as error:
                if number not in self.refused:
                    log.warning("refusing to load: %s", error)
                self.refused.add(number)
        raise DamagedVersionError(f"every promoted version in {self._store.directory} is damaged")

    @staticmethod
    def _load(version: Version) -> Served:
        model = Model.of(version).for_serving()
        log.info("scoring with version %d", version.header.version)
        return Served(version.header, model)
