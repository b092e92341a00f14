"""`deepgbm serve`."""

import asyncio
import sys
from typing import Any

from ..learner.settings import ChoiceSettings, PolicySettings
from ..model.errors import DeepGBMError
from ..model.threads import one_blas_thread
from ..online.records.router import InputSettings
from ..online.records.settings import TransformSettings
from ..store.directory import VersionStore
from ..stream.following import Following
from ..stream.http.server import ROLE, Server
from ..stream.http.settings import ServeSettings
from ..stream.settings import KafkaSettings
from . import logs


def serve(directory: str, settings: dict[str, Any]) -> None:
    own = ServeSettings.among(settings)
    if own.events and "broker" not in settings:
        raise DeepGBMError("--events needs --broker")
    kafka = KafkaSettings.among(settings) if own.events else None
    if own.log_format == "json":
        logs.use_json()
    feed = InputSettings(transform=TransformSettings.among(settings), choosing=ChoiceSettings.among(settings))
    following = Following(VersionStore(directory), ROLE, feed, PolicySettings.among(settings))
    sys.setswitchinterval(0.0001)  # a request waits this long for the thread that loads a new state
    with one_blas_thread():
        asyncio.new_event_loop().run_until_complete(Server(following, own, kafka).run())
