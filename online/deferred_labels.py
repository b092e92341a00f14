"""Labelled events that several calls on the join have given, to be learned in the order in which they became known."""

import numpy as np

from ..learner.labels.join import Joined
from ..learner.sources import Sources
from ..model.arrays import Array
from ..model.logged import LoggedPredictions


class DeferredLabels:
    """Each list has a piece for each call that gave labelled events."""

    def __init__(self) -> None:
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
        if joined.times is None or joined.learnable_at is None:  # they were held back, and come last
            self.times.append(np.full(len(logged), np.inf))
        else:
            self.times.append(joined.learnable_at)

    def in_time_order(self) -> tuple[LoggedPredictions, Sources, Array | None, Array]:
        """All the events, with their sources, the join's serial numbers and their times, as a learner absorbs them."""
        times = np.concatenate(self.times)
        order = times.argsort(kind="stable")
        all_have_serials = len(self._serials) == len(self.logged)
        serials = np.concatenate(self._serials)[order] if all_have_serials else None
        return LoggedPredictions.join(self.logged)[order], Sources.join(self._sources)[order], serials, times[order]
