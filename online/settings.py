"""Settings of a running learner. Unlike the model's, they are not saved in a version."""

from typing import Annotated

from pydantic import Field

from ..model.settings import Settings


class LearnerSettings(Settings):
    """Learner"""

    batch_wait: Annotated[float, Field(ge=0)] = 2.0
    """Seconds after which a mini-batch is learned even if it is not full."""
    score_window: Annotated[int, Field(ge=1, le=1_000_000)] = 5000
    """The rolling scores cover this many of the latest labelled events."""
