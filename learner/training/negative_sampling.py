"""--negative-rate: the model learns a share of the negatives, each weighted to stand for the others."""

from typing import Self

from ...model.arrays import State
from ...model.data.sampling import sample_negatives
from ...model.logged import LoggedPredictions
from ..stage import Context, Review, Stage


class NegativeSampling(Stage):
    name = "negative_sampling"

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The stage, or None unless the rate is below 1."""
        return cls(context, state) if context.model.settings.negative_rate < 1 else None

    def review(self, batch: LoggedPredictions) -> Review:
        """Leave out most negatives. The draw goes by an event's place in the stream, so batching has no effect."""
        outcomes = self.context.progress.outcomes
        events_before = outcomes["learned"] + outcomes["sampled_out"]
        sample, kept = sample_negatives(batch, self.context.model.settings.negative_rate, events_before)
        return Review(sample, sampled=kept)
