"""One of several learners that is not the trainer. Its stages follow the labels, and its model is the trainer's."""

from collections.abc import Sequence

from ..model.logged import LoggedPredictions
from ..model.model import Model
from .advice import ModelChange
from .entities import Entities
from .learner import Learner
from .sources import Sources


class Joiner(Learner):
    def follow(self, model: Model) -> None:
        """Predict from now on with a later state of the trainer's model."""
        self._context.model = model

    def publish_from(self, model: Model | None) -> None:
        """Publish the predictions of `model`, or with None those of the live one."""
        self._context.pinned = model

    def _review_and_update(self, batch: LoggedPredictions, sources: Sources) -> None:
        """Only the entities learn a mini-batch. Labels that the trainer's guard will take back are left out."""
        entities = self.stage(Entities)
        if entities and not self.progress.join.misleading:
            entities.review(batch)

    def _change_model(self, advice: Sequence[ModelChange] | None) -> None:
        """The trainer's stages give the same advice, and its deltas bring the result."""
