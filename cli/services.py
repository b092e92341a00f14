"""The commands that run until they are stopped."""

import asyncio
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ..learner.settings import JoinSettings, LearnerSettings, PolicySettings
from ..model.errors import DeepGBMError
from ..model.settings import OnlineSettings
from ..model.threads import one_blas_thread
from ..online.learning_session import LearningOptions
from ..online.records.router import InputSettings
from ..store.directory import VersionStore
from ..stream.agent import Agent
from ..stream.following import Following
from ..stream.learning import LearningAgent
from ..stream.scoring import ScoringAgent
from ..stream.settings import KafkaSettings, RunSettings, ScoreSettings, ServiceSettings
from . import logs


def run(directory: str, settings: dict[str, Any]) -> None:
    kafka, service = KafkaSettings.among(settings), RunSettings.among(settings)
    feed = InputSettings.of(service.events, service.labels, settings)
    service = RunSettings.among(settings | {"labels": feed.label_topic})
    if "default_label" in settings and not service.labels:
        raise DeepGBMError("--default-label needs --labels, the topic on which the other labels come")
    if settings.get("corrections") and not service.labels:
        raise DeepGBMError("--corrections needs --labels, the topic on which they come")
    if service.labels:  # each segment of waiting events is an open file
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS reports a limit that it does not allow
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    store = VersionStore(directory)
    options = LearningOptions(
        LearnerSettings.among(settings),
        JoinSettings.among(settings),
        OnlineSettings.among(settings),
        feed,
        ThreadPoolExecutor(1, "refit"),
        policy=PolicySettings.among(settings),
    )
    kind = LearningAgent
    if service.distributed:
        from ..stream.distributed.agent import DistributedAgent as kind
    _serve(service, lambda: kind(store, kafka, service, options))


def score(directory: str, settings: dict[str, Any], shared_group: bool) -> None:
    kafka, service = KafkaSettings.among(settings), ScoreSettings.among(settings)
    feed = InputSettings.of(service.events, service.labels, settings)
    store, policy = VersionStore(directory), PolicySettings.among(settings)

    def scorer() -> Agent:
        return ScoringAgent(Following(store, ScoringAgent.role, feed, policy), kafka, service, feed, shared_group)

    _serve(service, scorer)


def _serve(settings: ServiceSettings, make_agent: Callable[[], Agent]) -> None:
    async def serve() -> None:
        await make_agent().run()

    if settings.log_format == "json":
        logs.use_json()
    sys.setswitchinterval(0.0002)  # an event crosses threads, and may wait this long at each crossing
    with one_blas_thread():
        asyncio.new_event_loop().run_until_complete(serve())
