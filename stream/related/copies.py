"""A scorer's or a server's own copies of the related sources.

Each starts as a version has it, and goes on from that version's offsets. So it counts the same records as the learner's
does, without waiting for the learner. The learner publishes the dead letters, and here they are only counted.
"""

import asyncio
import contextlib
import copy
import logging
import time

from ...learner.related import Related, sources_in_common
from ...model.arrays import copied, section
from ...model.data.schema import Schema
from ...model.errors import DeepGBMError
from ...model.features.related.source import SourceState
from ...store.version import Progress
from ..following import Following
from ..kafka.cluster import BrokerError
from .topics import IDLE_SECONDS, RelatedTopics

log = logging.getLogger(__name__)
_RETRY_SECONDS = 10.0  # after a server could not read its topics. Each try loads the sources anew


class RelatedCopies:
    def __init__(self, topics: RelatedTopics, following: Following, accept_gap: bool) -> None:
        self.topics = topics
        self._following = following
        self._store = following.store
        self._accept_gap = accept_gap
        self._has_told = False  # of an unusable record

    async def renew(self) -> None:
        """Start anew from the latest version, if there is a new session, as for another model."""
        session = self._following.session()
        if session is self.topics.session:
            return
        self.topics.close()
        states, progress = await asyncio.to_thread(self._load, session.schema, session.version)
        for name, state in states.items():
            session.pipeline.needed(Related).use(name, state)
        await asyncio.to_thread(self.topics.open, session, progress, self._accept_gap)

    def _load(self, schema: Schema, served: int) -> tuple[dict[str, SourceState], Progress]:
        """Copies of the sources that have topics, and their places in those. The latest version has least to read."""
        version = self._store.latest_model()
        if len(sources_in_common(version.header.origin.schema, schema)) < len(schema.related):
            version = self._store.read_model(served).version
        saved = sources_in_common(version.header.origin.schema, schema)
        states = {}
        progress = Progress(erased_at=version.header.progress.erased_at)
        for source in schema.related:
            if source.name in saved and source.name in self.topics.topics:
                arrays = section(version.arrays, f"{Related.name}.{source.name}")
                states[source.name] = SourceState(source, copied(arrays))
                if place := version.header.progress.related.get(source.name):
                    progress.related[source.name] = copy.deepcopy(place)
        return states, progress

    def drop_rejected(self) -> None:
        """Forget the unusable records. The first is logged."""
        rejected = self.topics.collect_rejected()
        if rejected and not self._has_told:
            record, reason = rejected[0]
            where = f"{record.topic}[{record.partition}] offset {record.offset}"
            log.warning("%s is left out, as will be others: %s", where, reason)
            self._has_told = True

    # For a server, which answers whatever becomes of Kafka

    async def read_backlog(self) -> None:
        """Read the topics to their ends, before the first request. A mistake in the settings is raised."""
        try:
            await self.renew()
            await self.topics.read_to_end()
        except BrokerError as error:
            self._give_up(error)

    async def follow(self) -> None:
        """For ever: count the records as they come."""
        while True:
            try:
                await self.renew()
                has_moved = self.topics.count_all()
                self.drop_rejected()
                await asyncio.sleep(0 if has_moved else IDLE_SECONDS)
            except DeepGBMError as error:
                self._give_up(error)
                await asyncio.sleep(_RETRY_SECONDS)

    def before_request(self) -> None:
        """Count the records that have come since the last look."""
        now = time.time()
        self.topics.note_events(now, now)
        with contextlib.suppress(DeepGBMError):  # `follow` meets it too
            self.topics.count_all()

    def _give_up(self, error: DeepGBMError) -> None:
        log.warning("%s; going on with the related rows at hand", error)
        self.topics.close()
