"""The commands that run until they are stopped."""

import asyncio
import time
from typing import Any

from ..model.settings import OnlineSettings
from ..model.store import VersionStore
from ..online.learner import Learner
from ..online.settings import LearnerSettings
from ..stream.learning import LearningAgent
from ..stream.settings import KafkaSettings, RunSettings


def run(directory: str, settings: dict[str, Any]) -> None:
    kafka, service = KafkaSettings.among(settings), RunSettings.among(settings)
    own, changes = LearnerSettings.among(settings), OnlineSettings.among(settings).model_dump(exclude_unset=True)
    store = VersionStore(directory)

    async def learn() -> None:
        start = store.latest()
        learner = Learner.restore(start, own, time.monotonic())
        learner.model.settings = learner.model.settings.model_copy(update=changes)
        await LearningAgent(store, start, learner, kafka, service).run()

    with store.sole_writer():
        asyncio.new_event_loop().run_until_complete(learn())
