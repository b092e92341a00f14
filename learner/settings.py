"""Settings of a running learner. Unlike the model's, they are not saved in a version."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from ..model.durations import Duration
from ..model.settings import Settings

_LEAST_GRACE_SECONDS = 86_400.0  # a producer that fails in the evening is mended the next day
_GRACE_WAITS = 4  # a job that reports slow outcomes runs seldom, and may miss a few turns


class LearnerSettings(Settings):
    """Learner"""

    batch_wait: Annotated[Duration, Field(ge=0)] = 2.0
    """How long a mini-batch may stay open before it is learned, full or not."""
    score_window: Annotated[int, Field(ge=1, le=1_000_000)] = 5000
    """The rolling scores cover this many of the latest labelled events."""


class JoinSettings(Settings):
    """Late labels"""

    label_wait: Annotated[Duration, Field(ge=0)] = 3600.0
    """How long an event waits for its label. A model from a table with --label-time has its own default."""
    default_label: str | None = None
    """The label of an event whose wait ends. Every event is then learned when its wait ends."""
    corrections: bool = False
    """Learn every event only when its wait ends, with its latest label. By default a correction is learned too."""
    join_check: bool = True
    """Promote nothing while the labels miss their events. --no-join-check only warns."""
    lateness: Annotated[Duration, Field(ge=0)] = 5.0
    """How far records are usually out of order or slow to arrive. A wait is held open for that long."""
    grace: Annotated[Duration, Field(ge=0)] | None = None
    """How late a record may be sent, and still be joined by its timestamp. By default a day, or 4 waits if longer."""
    max_waiting: PositiveInt | None = None
    """Most events that wait; by default, as many as the disk holds. Beyond it the oldest are counted and dropped."""

    @property
    def waits_are_sat_out(self) -> bool:
        """Whether every event is learned only when its wait ends, and not as soon as its label comes."""
        return self.default_label is not None or self.corrections

    @property
    def grace_seconds(self) -> float:
        """--grace if it was given, and else its default: a day, or some label waits if that is longer."""
        if self.grace is not None:
            return self.grace
        return max(_LEAST_GRACE_SECONDS, _GRACE_WAITS * self.label_wait)


class QuantileSettings(Settings):
    """Quantiles"""

    quantiles: Annotated[tuple[Annotated[float, Field(ge=0.001, le=0.999)], ...], Field(max_length=99)] = ()
    """Add these quantiles of a regression's label to each prediction, such as 0.1,0.9."""

    @field_validator("quantiles", mode="before")
    @classmethod
    def _one_or_many(cls, levels: object) -> object:
        """Accept the quantile levels as nothing, as one number, or as text with commas, as well as in a sequence."""
        if levels is None:
            return ()
        if isinstance(levels, str):
            return levels.split(",")
        if isinstance(levels, float):
            return (levels,)
        return levels

    @field_validator("quantiles")
    @classmethod
    def _in_order(cls, levels: tuple[float, ...]) -> tuple[float, ...]:
        """The quantile levels in rising order, rounded, and each once."""
        return tuple(sorted({round(level, 6) for level in levels}))


class ChoiceSettings(Settings):
    """Choosing among candidates"""

    top: Annotated[int, Field(ge=1, le=100)] = 1
    """How many candidates are chosen, unless a request has its own `top`."""
    value: str | None = None
    """What to rank by: SQL of `prediction` and the fields, such as "prediction * price". By default the prediction."""
    explore: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The largest share of the requests that may get other than the best predicted choice. 0 never explores."""
    holdout: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the requests that get the caller's own order: a control group, which shows what the model gains."""
    holdout_by: str | None = None
    """The column whose hash assigns a request to a group, such as the customer. By default the request's id."""

    @model_validator(mode="after")
    def _column_needs_a_share(self) -> Self:
        if self.holdout_by and "holdout" not in self.model_fields_set:
            raise ValueError("--holdout-by needs --holdout, the control group's share")
        return self


class PolicySettings(QuantileSettings):
    """Decisions, reasons and quantiles"""

    threshold: float | None = None
    """Add `decision`, which is true where the prediction is at least this."""
    alert_rate: Annotated[float, Field(ge=0.0001, le=0.9999)] | None = None
    """Add `decision`, and move the threshold so that it is true for this share of the events, such as 0.01."""
    explain: Annotated[int, Field(ge=0, le=1000)] = 0
    """Add `reasons`: this many columns that moved the score most. On a topic with decisions, for flagged events."""

    @model_validator(mode="after")
    def _one_way_to_decide(self) -> Self:
        if self.threshold is not None and self.alert_rate:
            raise ValueError("give --threshold or --alert-rate, and not both")
        return self

    @property
    def decides(self) -> bool:
        """Whether each prediction gets a decision."""
        return self.threshold is not None or bool(self.alert_rate)

    @property
    def given(self) -> bool:
        """Whether anything is asked for beside the prediction."""
        return self.decides or bool(self.explain or self.quantiles)
