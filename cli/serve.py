"""`deepgbm serve`: answer HTTP requests with a model, and follow its new versions."""

import asyncio
import sys

from ..learner.settings import ChoiceSettings, PolicySettings
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.threads import one_blas_thread
from ..online.records.router import InputSettings
from ..online.records.settings import TransformSettings
from ..store.directory import VersionStore
from ..stream.following import Following
from ..stream.http.server import ROLE, Server
from ..stream.http.settings import ServeSettings
from ..stream.settings import KafkaSettings
from . import logs
from .unused import refuse_unused_by_model

_THREAD_SWITCH_SECONDS = 0.0001  # a request waits this long for the thread that loads a new state


def serve(directory: str, settings: Given) -> None:
    """Check the settings, and serve the model in `directory` until the process is stopped."""
    serving = ServeSettings.among(settings)
    if serving.events and "broker" not in settings:
        raise DeepGBMError("--events needs --broker")
    if not serving.events:
        reason = "needs --events, the topic to publish each answered event to"
        settings.refuse_flags(KafkaSettings.model_fields, reason)
        settings.refuse(["outbox_dir", "outbox_megabytes"], reason)  # no other command could be meant
    if serving.metrics_port in (None, serving.port):
        settings.refuse_flags(["metrics_host"], "needs a --metrics-port other than --port")
    store = VersionStore(directory)
    refuse_unused_by_model(settings, store)
    kafka = KafkaSettings.among(settings) if serving.events else None
    if serving.log_format == "json":
        logs.use_json()
    inputs = InputSettings(transform=TransformSettings.among(settings), choosing=ChoiceSettings.among(settings))
    following = Following(store, ROLE, inputs, PolicySettings.among(settings))
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    with one_blas_thread():
        asyncio.new_event_loop().run_until_complete(Server(following, serving, kafka).run())
