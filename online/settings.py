"""Settings of a running learner. Unlike the model's, they are not saved in a version."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from ..model.durations import Duration
from ..model.settings import Settings


class LearnerSettings(Settings):
    """Learner"""

    batch_wait: Annotated[Duration, Field(ge=0)] = 2.0
    """How long a mini-batch may stay open before it is learned, full or not."""
    score_window: Annotated[int, Field(ge=1, le=1_000_000)] = 5000
    """The rolling scores cover this many of the latest labelled events."""


class JoinSettings(Settings):
    """Late labels"""

    label_wait: Annotated[Duration, Field(ge=0)] = 3600.0
    """How long an event waits for its label, by the records' times."""
    default_label: str | None = None
    """The label of an event whose wait ends. Every event is then learned when its wait ends."""
    corrections: bool = False
    """Labels may be corrected, so learn every event only when its wait ends, with its latest label."""
    join_check: bool = True
    """Promote nothing while the labels miss their events. --no-join-check only warns."""
    lateness: Annotated[Duration, Field(ge=0)] = 5.0
    """How far a record may be out of order, or slow to arrive, and still be joined as if it were not."""
    max_waiting: PositiveInt | None = None
    """Most events that wait; by default, as many as the disk holds. Beyond it the oldest are counted and dropped."""


class BacktestSettings(Settings):
    """Backtest"""

    warmup: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The first share of the rows, which is the offline data."""
    block: PositiveInt = 256
    """Rows that are predicted together before their labels are learned. 1 is how `run` meets a labelled topic."""
    peers: Literal["lightgbm", "none"] = "lightgbm"
    """What to compare with: LightGBM retrained 20 times, or nothing."""
