"""Labelled events that several calls on the join have given, to be learned in the order in which they became known."""

import numpy as np

from ..learner.labels.join import Joined
from ..learner.settings import JoinSettings
from ..learner.sources import Sources
from ..model.arrays import Array
from ..model.logged import LoggedPredictions


class DeferredLabels:
    """Each list has a piece for each call that gave labelled events."""

    def __init__(self, settings: JoinSettings) -> None:
        self._settings = settings
        self.logged: list[LoggedPredictions] = []
        self.times: list[Array] = []  # when each event became learnable
        self._sources: list[Sources] = []
        self._serials: list[Array] = []

    def add(self, joined: Joined) -> None:
        """Keep the labelled events of `joined`, if it has any."""
        if not joined.labelled:
            return
        logged, sources = joined.labelled
        self.logged.append(logged)
        self._sources.append(sources)
        if joined.serials is not None:
            self._serials.append(joined.serials)
        if joined.times is None:  # they were held back, and come last
            self.times.append(np.full(len(logged), np.inf))
            return
        happened, reported = joined.times
        sits_out_its_wait = self._settings.default_label is not None
        self.times.append(happened + self._settings.label_wait if sits_out_its_wait else reported)

    def in_time_order(self) -> tuple[LoggedPredictions, Sources, Array | None]:
        """All the events, with their sources and the join's serial numbers, as a learner absorbs them."""
        order = np.concatenate(self.times).argsort(kind="stable")
        all_have_serials = len(self._serials) == len(self.logged)
        serials = np.concatenate(self._serials)[order] if all_have_serials else None
        return LoggedPredictions.join(self.logged)[order], Sources.join(self._sources)[order], serials
