"""`deepgbm serve`: answer HTTP requests with a model, and follow its new versions."""

import asyncio
import sys
from typing import TYPE_CHECKING

from ..learner.settings import ChoiceSettings, JoinSettings, PolicySettings
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.threads import one_blas_thread
from ..online.records.codecs.formats import Formats
from ..online.records.router import InputSettings
from ..online.records.settings import RegistrySettings, TransformSettings
from ..store.directory import VersionStore
from ..stream.following import Following
from ..stream.http.server import ROLE, Server
from ..stream.http.settings import ServeSettings
from ..stream.settings import KafkaSettings
from . import logs
from .unused import refuse_unused_by_model

if TYPE_CHECKING:
    from ..stream.related.copies import RelatedCopies

_THREAD_SWITCH_SECONDS = 0.0001  # a request waits this long for the thread that loads a new state


def serve(directory: str, settings: Given) -> None:
    """Check the settings, and serve the model in `directory` until the process is stopped."""
    serving = ServeSettings.among(settings)
    uses_kafka = serving.events or serving.related
    if uses_kafka and "broker" not in settings:
        raise DeepGBMError(f"{'--events' if serving.events else '--related'} needs --broker")
    if serving.related:
        RegistrySettings.among(settings).refuse_unused(settings)
    else:
        settings.refuse_flags(RegistrySettings.model_fields, "needs --related, since requests are JSON")
    if not serving.events:
        reason = "needs --events, the topic to publish each answered event to"
        settings.refuse_flags(["replication_factor"] if serving.related else KafkaSettings.model_fields, reason)
        settings.refuse(["outbox_dir", "outbox_megabytes"], reason)  # no other command could be meant
    if serving.metrics_port in (None, serving.port):
        settings.refuse_flags(["metrics_host"], "needs a --metrics-port other than --port")
    store = VersionStore(directory)
    refuse_unused_by_model(settings, store)
    kafka = KafkaSettings.among(settings) if uses_kafka else None
    if serving.log_format == "json":
        logs.use_json()
    inputs = InputSettings(transform=TransformSettings.among(settings), choosing=ChoiceSettings.among(settings))
    following = Following(store, ROLE, inputs, PolicySettings.among(settings), related=serving.related_topics)
    related = _related_copies(following, serving, kafka, settings) if kafka and serving.related else None
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    with one_blas_thread():
        asyncio.new_event_loop().run_until_complete(Server(following, serving, kafka, related).run())


def _related_copies(
    following: Following, serving: ServeSettings, kafka: KafkaSettings, settings: Given
) -> "RelatedCopies":
    """What keeps the server's related sources up with their topics. A gap in one must not stop its answers."""
    from ..stream.related.copies import RelatedCopies  # a server without --related loads no Kafka consumer
    from ..stream.related.topics import RelatedTopics

    formats = Formats(RegistrySettings.among(settings))
    topics = RelatedTopics(kafka, serving.related_topics, formats, JoinSettings().lateness, serving.stall_seconds)
    return RelatedCopies(topics, following, accept_gap=True)
