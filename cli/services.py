"""`deepgbm run` and `deepgbm score`, which work on topics until they are stopped."""

import asyncio
import importlib
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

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

_THREAD_SWITCH_SECONDS = 0.002  # an event may wait this long for a busy thread; with less, threads switch too often

_LIGHTGBMS_OPTIONAL_PACKAGES = "sklearn", "pandas", "pyarrow"  # about 150 MB


def run(directory: str, settings: Given) -> None:
    """Check the settings, and run a learner for the model in `directory`."""
    kafka = KafkaSettings.among(settings)
    service = RunSettings.among(settings)
    inputs = InputSettings.of(service.events, service.labels, settings)
    service = RunSettings.among(settings | {"labels": inputs.label_topic})  # --labels-where may imply the topic
    if not service.labels:  # shared ones too, since the learner would wait for labels in vain
        settings.refuse(["default_label", "corrections"], "needs --labels, the topic on which the labels come")
    refuse_join_flags(settings, but=["join_check", "lateness"])
    if not service.publish:
        of_answers = ["predictions_format", "explain", *ChoiceSettings.model_fields]
        settings.refuse_flags(of_answers, "shapes what --no-publish does not publish; give it to `score` or `serve`")
    store = VersionStore(directory)
    _refuse_unused(settings, service, store)
    if service.labels:  # each segment of waiting events is an open file
        _allow_most_open_files()
    _import_lightgbm_alone()
    options = LearningOptions(
        LearnerSettings.among(settings),
        JoinSettings.among(settings),
        OnlineSettings.among(settings),
        inputs,
        ThreadPoolExecutor(1, "refit"),
        policy=PolicySettings.among(settings),
    )
    agent_class = LearningAgent
    if service.distributed:
        from ..stream.distributed.agent import DistributedAgent as agent_class
    _serve(service, lambda: agent_class(store, kafka, service, options))


def _import_lightgbm_alone() -> None:
    """Import LightGBM without the packages that it takes wherever they are installed, and that no learner uses."""
    modules: dict[str, Any] = sys.modules
    hidden = [name for name in _LIGHTGBMS_OPTIONAL_PACKAGES if name not in modules]
    modules.update(dict.fromkeys(hidden))  # a module of None fails to import
    try:
        importlib.import_module("..learner.training.lightgbm_import", __package__)
    finally:
        for name in hidden:
            del modules[name]


def _allow_most_open_files() -> None:
    """Raise this process's limit on open files as far as it may."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a limit that it does not allow
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def score(directory: str, settings: Given) -> None:
    """Check the settings, and run a scorer that follows the model in `directory`."""
    kafka = KafkaSettings.among(settings)
    service = ScoreSettings.among(settings)
    inputs = InputSettings.of(service.events, service.labels, settings)
    store = VersionStore(directory)
    policy = PolicySettings.among(settings)
    _refuse_unused(settings, service, store)
    shared_group = "group" in settings.shared  # it may then be meant for the learner

    def scorer() -> Agent:
        following = Following(store, ScoringAgent.role, inputs, policy, related=service.related_topics)
        return ScoringAgent(following, kafka, service, inputs, shared_group)

    _serve(service, scorer)


def _refuse_unused(given: Given, service: ServiceSettings, store: VersionStore) -> None:
    """Refuse the flags that a learner or a scorer of the model in `store` would not use."""
    if not service.metrics_port:
        given.refuse_flags(["metrics_host", "model_name"], "needs --metrics-port")
    RegistrySettings.among(given).refuse_unused(given)
    refuse_unused_by_model(given, store)


def _serve(settings: ServiceSettings, make_agent: Callable[[], Agent]) -> None:
    """Make the agent inside a new event loop, and run it until it is stopped."""

    async def serve() -> None:
        await make_agent().run()

    if settings.log_format == "json":
        logs.use_json()
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    with one_blas_thread():
        asyncio.new_event_loop().run_until_complete(serve())
