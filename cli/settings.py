"""Settings that belong to one command alone."""

from typing import Annotated

from pydantic import Field, PositiveInt

from ..model.settings import Settings
from ..stream.settings import Start, Topic


class OutputSettings(Settings):
    """Output"""

    out: str
    """The directory for the model."""


class PredictSettings(Settings):
    """Predicting"""

    version: PositiveInt | None = None
    """The version to use. By default the latest."""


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


class TailSettings(Settings):
    """Reading"""

    topic: Topic
    """The topic to read."""
    start: Start = "earliest"
    """earliest, latest, or an ISO 8601 or Unix time."""
    count: PositiveInt | None = None
    """Stop after this many messages."""
    idle_seconds: Annotated[float, Field(gt=0)] | None = None
    """Stop when no message has come for this long."""
    headers: bool = False
    """Print each record as an object with its key and headers. Dead letters are always printed so."""
