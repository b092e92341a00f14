"""Settings of `deepgbm serve`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt, SecretStr, field_validator

from ...model.durations import Duration
from ...online.records.settings import fits_a_header
from ..settings import Port, ProcessSettings, Topic


class ServeSettings(ProcessSettings):
    """Serving"""

    port: Port
    """The port to listen on."""
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 is every one."""
    token: SecretStr | None = None
    """Callers must send it as a bearer token. Better given as DEEPGBM_TOKEN: other users can see a command line."""
    events: Topic | None = None
    """Also publish each event to this topic, so that the learner can join its label. It needs --broker."""
    outbox_dir: Path | None = None
    """Where answered events wait for Kafka. By default deepgbm/outbox in $XDG_STATE_HOME or ~/.local/state."""
    outbox_megabytes: PositiveInt = 1024
    """Most events that wait there. A request beyond that gets a 503."""
    max_body_megabytes: Annotated[float, Field(gt=0, le=1024)] = 4
    """The largest request."""
    max_requests: PositiveInt = 256
    """Most requests in hand. A further one gets a 503 at once."""
    reload_seconds: Annotated[Duration, Field(gt=0)] = 1.0
    """How often to look for a newly promoted version."""

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not fits_a_header(token):
            raise ValueError("it is empty, or has characters that a header cannot carry")
        return token
