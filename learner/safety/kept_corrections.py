"""Keeps the corrected labels that a rollback would lose, and has them learned again after it.

A correction is learned as the difference from the event's first label. So it is kept only if that first label is in the
last good state, the guard's copy of the model from when all was well. Otherwise a rollback takes both.
"""

from typing import Self

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.logged import LoggedPredictions
from ..labels.corrections import label_changes
from ..sources import Sources
from ..stage import Context, Review, Stage

_MOST_KEPT = 32_768  # corrections, the latest; it bounds the memory, and what each version writes
_MOST_UNNOTED = 64  # mini-batches; it bounds their memory
_NO_SOURCES = Sources.nowhere(0)


class KeptCorrections(Stage):
    name = "kept_corrections"
    immutable_state = True

    def __init__(self, context: Context, state: State) -> None:
        saved = section(state, "rows")
        self._kept = LoggedPredictions(**saved) if saved else None
        # By partition, the lowest offset that was learned since the last good state.
        self._lowest: dict[int, int] = dict(state["lowest"].tolist()) if "lowest" in state else {}
        self._unnoted: list[Sources] = []  # learned too. They are noted in bulk, or never if `keep` comes first
        self._lost: LoggedPredictions | None = None  # from a rollback until the review that follows it

        # A mini-batch's. They count only from its review, which comes after the guard's `keep`.
        self._sources = _NO_SOURCES

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The stage, or None without a guard, since nothing is then rolled back."""
        return cls(context, state) if context.model.settings.guard else None

    def state(self) -> State:
        self._note_learned()
        lowest = np.array(sorted(self._lowest.items()), np.int64).reshape(-1, 2)
        return nest(rows=self._kept.state() if self._kept else {}) | {"lowest": lowest}

    def note_sources(self, sources: Sources) -> None:
        self._sources = sources

    def review(self, batch: LoggedPredictions) -> Review:
        """Keep the batch's corrections of older events. After a rollback, ask for the lost ones to be learned again."""
        sources = self._sources
        self._sources = _NO_SOURCES
        self._unnoted.append(sources)
        places = label_changes(batch).places
        if len(places) or len(self._unnoted) >= _MOST_UNNOTED:
            self._note_learned()
        if len(places) and len(sources):  # those that are learned again have no sources, and all stay
            places = places[self._are_older(sources[places].corrections())]
        if len(places):
            pieces = [self._kept, batch[places]] if self._kept else [batch[places]]
            self._kept = LoggedPredictions.join(pieces)[-_MOST_KEPT:].without_forward()
        lost = self._lost
        self._lost = None
        return Review(batch, learn_again=lost)

    def _note_learned(self) -> None:
        sources = Sources.join([_NO_SOURCES, *self._unnoted])
        sources = sources[~sources.corrects]
        self._unnoted = []
        for partition in np.unique(sources.partitions).tolist():
            lowest = int(sources.offsets[sources.partitions == partition].min())
            self._lowest[partition] = min(lowest, self._lowest.get(partition, lowest))

    def _are_older(self, sources: Sources) -> Array:
        """bool [n]: which of these learned events are surely in the last good state."""
        older = np.ones(len(sources), bool)
        for partition, lowest in self._lowest.items():
            older &= (sources.partitions != partition) | (sources.offsets < lowest)
        return older

    def keep(self) -> None:
        self._kept = None
        self._lowest = {}
        self._unnoted = []

    def roll_back(self, undone: int) -> None:
        self._lost = self._kept
        self._kept = None
