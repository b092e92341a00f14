"""Settings that belong to one command alone. Each field is a flag, and its docstring is the flag's help."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from ..learner.settings import QuantileSettings
from ..model.data.schema import TaskName
from ..model.durations import Duration
from ..model.settings import Settings
from ..stream.settings import Start, Topic


class OutputSettings(Settings):
    """Output"""

    out: str
    """The directory for the model: a path, or s3://BUCKET/PREFIX."""
    replace: bool = False
    """If it holds a model, make this one its next version. The stream keeps its position."""
    force: bool = False
    """With --replace: do so even if this model is worse than the one in place."""


class BacktestOutputSettings(Settings):
    """Output"""

    predictions: Path | None = None
    """Write the learning model's prediction for each streamed row to this CSV file."""
    report: Path | None = None
    """Write an HTML page of charts to this file."""


class PredictSettings(QuantileSettings):
    """Predicting"""

    version: PositiveInt | None = None
    """The version to use. By default the latest."""
    explain: bool = False
    """Add `base` and `contribution_<column>`, which add up to the log odds, the value or its logarithm."""


class CompareSettings(Settings):
    """Comparing"""

    label: str | None = None
    """The label's column. By default the first model's."""
    id: str | None = None
    """The column that joins a topic's predictions with the labels. By default the first model's."""
    time: str | None = None
    """The column that puts the rows in time order. By default the first model's, or else they are in it."""
    time_format: str | None = None
    """A strptime format, if the times are neither ISO 8601 nor Unix times. By default the first model's."""
    task: TaskName | None = None
    """For two topics. By default inferred from the labels."""
    positive: str | None = None
    """For two topics: the class whose probability they hold, if binary labels are not 0/1, true/false or yes/no."""


class LabelTopicSettings(Settings):
    """Late labels"""

    labels: Topic | None = None
    """If the events are topic:NAME, the topic of their late labels."""


class FeedSettings(Settings):
    """Feeding"""

    topic: Topic
    """The topic to send to. It is created if it is missing."""
    rate: Annotated[float, Field(gt=0)] | None = None
    """Events per second. By default as fast as possible."""
    id: str | None = None
    """The column to use as each record's key."""
    time: str | None = None
    """Send in the order of this column."""
    time_format: str | None = None
    """A strptime format, if the times are neither ISO 8601 nor Unix times."""
    table_times: bool = False
    """Give each record its row's --time as its timestamp, and not the time of day. For a replay of related topics."""
    labels: Topic | None = None
    """Send the labels late, to this topic. Records then carry the table's own times."""
    label: str | None = None
    """With --labels: the label's column."""
    label_time: str | None = None
    """With --labels: the column that says when each label became known."""

    @model_validator(mode="after")
    def _whole_replay(self) -> Self:
        """Refuse some of the flags for sending labels late without the others."""
        if (self.labels or self.label_time) and not all((self.labels, self.label_time, self.label, self.id, self.time)):
            raise ValueError("late labels need all of --labels, --label, --label-time, --id and --time")
        return self


class TailSettings(Settings):
    """Reading"""

    topic: Topic
    """The topic to read."""
    start: Start = "earliest"
    """earliest, latest, or an ISO 8601 or Unix time."""
    count: PositiveInt | None = None
    """Stop after this many messages."""
    idle_seconds: Annotated[Duration, Field(gt=0)] | None = None
    """Stop when no message has come for this long."""
    headers: bool = False
    """Print each record as an object with its key and headers. Dead letters are always printed so."""
