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
        return cls(context, state) if context.model.settings.negative_rate < 1 else None

    def review(self, batch: LoggedPredictions) -> Review:
        outcomes, rate = self.context.progress.outcomes, self.context.model.settings.negative_rate
        return Review(*sample_negatives(batch, rate, outcomes["learned"] + outcomes["sampled_out"]))
