"""The commands that run until they are stopped."""

import asyncio
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..learner.settings import ChoiceSettings, JoinSettings, LearnerSettings, PolicySettings
from ..model.given import Given
from ..model.settings import OnlineSettings
from ..model.threads import one_blas_thread
from ..online.learning_session import LearningOptions
from ..online.records.router import InputSettings
from ..online.records.settings import RegistrySettings
from ..store.directory import VersionStore
from ..stream.agent import Agent
from ..stream.following import Following
from ..stream.learning import LearningAgent
from ..stream.scoring import ScoringAgent
from ..stream.settings import KafkaSettings, RunSettings, ScoreSettings, ServiceSettings
from . import logs
from .unused import refuse_join_flags, refuse_unused_by_model


def run(directory: str, settings: Given) -> None:
    kafka, service = KafkaSettings.among(settings), RunSettings.among(settings)
    feed = InputSettings.of(service.events, service.labels, settings)
    service = RunSettings.among(settings | {"labels": feed.label_topic})
    if not service.labels:  # shared ones too, since the learner would wait for labels in vain
        settings.refuse(["default_label", "corrections"], "needs --labels, the topic on which the labels come")
    refuse_join_flags(settings, but=["join_check", "lateness"])
    if not service.publish:
        of_answers = ["predictions_format", "explain", *ChoiceSettings.model_fields]
        settings.refuse_flags(of_answers, "shapes what --no-publish does not publish; give it to `score` or `serve`")
    store = VersionStore(directory)
    _refuse_unused(settings, service, store)
    if service.labels:  # each segment of waiting events is an open file
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS reports a limit that it does not allow
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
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


def score(directory: str, settings: Given) -> None:
    kafka, service = KafkaSettings.among(settings), ScoreSettings.among(settings)
    feed = InputSettings.of(service.events, service.labels, settings)
    store, policy = VersionStore(directory), PolicySettings.among(settings)
    _refuse_unused(settings, service, store)

    shared_group = "group" in settings.shared

    def scorer() -> Agent:
        return ScoringAgent(Following(store, ScoringAgent.role, feed, policy), kafka, service, feed, shared_group)

    _serve(service, scorer)


def _refuse_unused(given: Given, service: ServiceSettings, store: VersionStore) -> None:
    if not service.metrics_port:
        given.refuse_flags(["metrics_host"], "needs --metrics-port")
    RegistrySettings.among(given).refuse_unused(given)
    refuse_unused_by_model(given, store)


def _serve(settings: ServiceSettings, make_agent: Callable[[], Agent]) -> None:
    async def serve() -> None:
        await make_agent().run()

    if settings.log_format == "json":
        logs.use_json()
    sys.setswitchinterval(0.0002)  # an event crosses threads, and may wait this long at each crossing
    with one_blas_thread():
        asyncio.new_event_loop().run_until_complete(serve())
